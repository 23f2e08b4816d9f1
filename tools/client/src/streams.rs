//! The descriptors that a new process starts with.

use crate::error::Result;
use crate::protocol::{Stream, Terminal, WindowSize};
use std::io::{PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

#[derive(Debug, Default)]
pub struct Streams {
    /// Descriptor 0 first.
    pub kinds: Vec<Stream>,
    pub terminal: Option<Terminal>,
    /// One for each `Stream::Descriptor`, and then one for the terminal.
    pub fds: Vec<OwnedFd>,
}

/// The caller's ends of a process's standard streams. They block.
#[derive(Debug)]
pub struct Pipes {
    pub stdin: PipeWriter,
    pub stdout: PipeReader,
    pub stderr: PipeReader,
}

/// Makes the sandbox's end of a pipe or socket non-blocking, as the Sentry needs it.
pub(crate) fn for_sandbox(end: impl Into<OwnedFd>) -> Result<OwnedFd> {
    let end = end.into();
    rustix::io::ioctl_fionbio(&end, true)?;
    Ok(end)
}

impl Streams {
    /// /dev/null for all three standard streams.
    pub fn null() -> Self {
        Self { kinds: vec![Stream::Null; 3], ..Self::default() }
    }

    /// A pipe for each standard stream.
    pub fn pipes() -> Result<(Self, Pipes)> {
        let ((input, stdin), (stdout, output), (stderr, errors)) =
            (std::io::pipe()?, std::io::pipe()?, std::io::pipe()?);
        let fds = vec![for_sandbox(input)?, for_sandbox(output)?, for_sandbox(errors)?];
        Ok((
            Self { kinds: vec![Stream::Descriptor; 3], terminal: None, fds },
            Pipes { stdin, stdout, stderr },
        ))
    }

    /// A terminal on all three. The caller writes keys to the socket and reads output from it. Closing it hangs up.
    pub fn terminal(size: WindowSize) -> Result<(Self, UnixStream)> {
        let (own, far) = UnixStream::pair()?;
        let terminal = Some(Terminal { size, ..Terminal::default() });
        Ok((Self { kinds: vec![Stream::Terminal; 3], terminal, fds: vec![for_sandbox(far)?] }, own))
    }
}
