//! Threads that copy between the caller's streams and the sandbox's.

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::JoinHandle;
use std::time::Duration;

const BUFFER_SIZE: usize = 64 << 10;
/// No signal tells a running job that it has moved to the foreground, so a background job checks this often.
const BACKGROUND_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Starts a thread that copies until either side ends, and then drops both. The thread returns false if a write failed
/// while there was still a reader.
pub fn start(from: impl AsFd + Send + 'static, to: impl AsFd + Send + 'static) -> Result<JoinHandle<bool>> {
    let copy = move || {
        crate::host::signals::never_stop_for_input();
        let (from, to) = (from.as_fd(), to.as_fd());
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            match when_ready(from, PollFlags::IN, || rustix::io::read(from, &mut buffer[..])) {
                Ok(count @ 1..) => match write_all(to, &buffer[..count]) {
                    Ok(()) => {}
                    // The reader or its terminal has gone. Closing `from` tells the writer, as a direct write would
                    // have.
                    Err(Errno::PIPE | Errno::CONNRESET | Errno::IO) => return true,
                    Err(error) => {
                        log::warn!("cannot write the command's output: {error}");
                        return false;
                    }
                },
                Err(Errno::IO) if super::terminal::is_in_background(from) => {
                    std::thread::sleep(BACKGROUND_POLL_INTERVAL)
                }
                _ => return true,
            }
        }
    };
    std::thread::Builder::new().spawn(copy).context("cannot start a thread")
}

fn write_all(to: BorrowedFd<'_>, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[when_ready(to, PollFlags::OUT, || rustix::io::write(to, bytes))?..];
    }
    Ok(())
}

/// Polls and retries on EAGAIN. The caller's descriptors may be non-blocking, and we must not change that.
pub fn when_ready(
    fd: BorrowedFd<'_>,
    events: PollFlags,
    mut attempt: impl FnMut() -> rustix::io::Result<usize>,
) -> rustix::io::Result<usize> {
    loop {
        match attempt() {
            Err(Errno::AGAIN) => {
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&fd, events)], None))?
            }
            Err(Errno::INTR) => continue,
            result => return result,
        };
    }
}
