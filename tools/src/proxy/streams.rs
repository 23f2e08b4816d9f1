//! Connecting a process to the caller's standard streams.
//!
//! The Sentry gets a regular file's own descriptor. A pipe is reopened, so that the Sentry can make it non-blocking
//! without affecting the caller, and so that input is consumed only when a guest reads. An input pipe that cannot be
//! reopened is passed as it is. Anything else is relayed through a pipe by a thread.

use super::input::PeekedInput;
use super::relay;
use super::terminal::{self, TerminalInput};
use crate::host::signals::group_and_session;
use crate::plan::TerminalUse;
use anyhow::{Context, Result, bail};
use client::Streams;
use client::protocol::{Stream, Terminal, WindowSize};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::isatty;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const NAMES: [&str; 3] = ["standard input", "standard output", "standard error"];

/// The host process's side of a guest process's streams.
#[derive(Default)]
pub struct HostStreams {
    /// Where the sandbox's terminal, if it has one, is shown.
    screen: Option<BorrowedFd<'static>>,
    /// Kept open, since closing it would hang up the sandbox's terminal.
    terminal_relay: Option<OwnedFd>,
    pub keyboard: Option<TerminalInput>,
    peeked_input: Option<PeekedInput>,
    output_relays: Vec<JoinHandle<bool>>,
}

/// The socket of the sandbox's terminal, for input that is no terminal. Dropping it ends the guest's input.
struct TerminalWriter(OwnedFd);

impl AsFd for TerminalWriter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for TerminalWriter {
    fn drop(&mut self) {
        // This fails only if the terminal has gone.
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Write);
    }
}

fn is_same_file(a: &Stat, b: &Stat) -> bool {
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino)
}

fn is_null(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode).is_char_device() && status.st_rdev == rustix::fs::makedev(1, 3)
}

/// Whether this is /dev/zero, /dev/full, /dev/random or /dev/urandom, from which no reader misses what another took.
fn is_endless(status: &Stat) -> bool {
    [5, 7, 8, 9].iter().any(|minor| status.st_rdev == rustix::fs::makedev(1, *minor))
}

/// Whether this is the controlling terminal, which /dev/tty is under another inode.
fn is_controlling(stream: BorrowedFd<'_>) -> bool {
    rustix::termios::tcgetsid(stream).is_ok_and(|it| it.as_raw_pid() == group_and_session().1)
}

fn has_hung_up(pipe: BorrowedFd<'_>) -> Result<bool> {
    Ok(rustix::event::poll(&mut [PollFd::new(&pipe, PollFlags::empty())], Some(&Timespec::default()))? > 0)
}

impl HostStreams {
    /// `preserved` become the descriptors from 3 up.
    pub fn new(terminal_use: TerminalUse, preserved: &[BorrowedFd<'static>]) -> Result<(Self, Streams)> {
        let streams = [stdin(), stdout(), stderr()];
        let status =
            [rustix::fs::fstat(stdin())?, rustix::fs::fstat(stdout())?, rustix::fs::fstat(stderr())?];
        let (screen, on_terminal) = match terminal_use {
            TerminalUse::Never => (None, [false; 3]),
            TerminalUse::Always => (Some(1), [true; 3]),
            TerminalUse::AsCaller => {
                let screen = [1, 2, 0].into_iter().find(|index| isatty(streams[*index]));
                let is_same = |one: usize, other: usize| {
                    is_same_file(&status[one], &status[other])
                        || is_controlling(streams[one]) && is_controlling(streams[other])
                };
                (screen, [0, 1, 2].map(|index| screen.is_some_and(|at| is_same(index, at))))
            }
        };
        // In a pipeline, the terminal's mode and keys may be another command's, such as a pager's.
        let is_shared = !on_terminal[0] || !on_terminal[1];
        let keys = screen.map(|at| terminal::open_keys(streams[at], on_terminal[0], is_shared));
        let keys = keys.transpose()?.flatten();

        let (mut host, mut guest) = (Self::default(), Streams::default());
        for (index, stream) in streams.into_iter().enumerate() {
            let file_type = FileType::from_raw_mode(status[index].st_mode);
            let kind = match file_type {
                _ if on_terminal[index] => Stream::Terminal,
                _ if is_null(&status[index]) => Stream::Null,
                FileType::Directory => bail!("{} is a directory", NAMES[index]),
                // A container without a terminal takes its caller's keys as they come, as under runc.
                FileType::CharacterDevice
                    if index == 0
                        && !is_endless(&status[0])
                        && (terminal_use == TerminalUse::AsCaller || !isatty(stream)) =>
                {
                    bail!(
                        "standard input is a device, of which what the command leaves unread would be lost: \
                        to accept that, write `cat | cloison ...`"
                    )
                }
                // One open file description keeps output and errors in order. A regular file's descriptors share theirs
                // already.
                _ if index == 2
                    && file_type != FileType::RegularFile
                    && is_same_file(&status[1], &status[2]) =>
                {
                    Stream::SameAs(1)
                }
                _ => {
                    let fd = host.open_for_guest(stream, file_type, index == 0);
                    guest.fds.push(fd.with_context(|| format!("cannot connect {}", NAMES[index]))?);
                    Stream::Descriptor
                }
            };
            guest.kinds.push(kind);
        }
        for fd in preserved {
            let failed = || format!("cannot preserve descriptor {}", fd.as_raw_fd());
            let kept = host.preserve(*fd).with_context(failed)?;
            guest.kinds.push(if kept.is_some() { Stream::Descriptor } else { Stream::Null });
            guest.fds.extend(kept);
        }
        if let Some(screen) = screen {
            let (size, has_keys) = (terminal::window_size(streams[screen]), keys.is_some());
            guest.terminal = Some(Terminal {
                size,
                is_shared: has_keys && is_shared,
                is_job: has_keys && terminal::is_job(),
                is_redirected: !isatty(streams[screen]),
            });
            guest.fds.push(host.relay_terminal(streams[screen], keys, on_terminal[0], is_shared)?);
        }
        Ok((host, guest))
    }

    /// The descriptor to pass to the Sentry for one of `--preserve-fds`, or `None` for /dev/null.
    fn preserve(&mut self, fd: BorrowedFd<'static>) -> Result<Option<OwnedFd>> {
        let (status, access) = (rustix::fs::fstat(fd)?, rustix::fs::fcntl_getfl(fd)? & OFlags::RWMODE);
        match FileType::from_raw_mode(status.st_mode) {
            _ if is_null(&status) => Ok(None),
            file_type @ (FileType::RegularFile | FileType::Fifo) => {
                self.open_for_guest(fd, file_type, access == OFlags::RDONLY).map(Some)
            }
            _ => bail!("it is not a regular file or a pipe"),
        }
    }

    fn open_for_guest(
        &mut self,
        stream: BorrowedFd<'static>,
        file_type: FileType,
        is_input: bool,
    ) -> Result<OwnedFd> {
        if file_type == FileType::RegularFile {
            return Ok(stream.try_clone_to_owned()?);
        }
        let access = if is_input { OFlags::RDONLY } else { OFlags::WRONLY };
        let held = rustix::fs::fcntl_getfl(stream)? & (OFlags::RWMODE | OFlags::PATH);
        if file_type == FileType::Fifo && (held == access || held == OFlags::RDWR) {
            let path = format!("/proc/self/fd/{}", stream.as_raw_fd());
            // This fails for another user's pipe.
            match rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) {
                // A named FIFO that is opened after its last writer has gone never reports its end.
                Ok(fd) if !is_input || !has_hung_up(stream)? => return Ok(fd),
                _ if held == OFlags::RDONLY => return Ok(stream.try_clone_to_owned()?),
                _ => {}
            }
        }
        let (reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        let guest = if is_input && matches!(file_type, FileType::Socket | FileType::BlockDevice) {
            self.peeked_input = Some(PeekedInput::start(stream, file_type == FileType::Socket, writer)?);
            reader
        } else if is_input {
            relay::start(stream, writer)?;
            reader
        } else {
            self.output_relays.push(relay::start(reader, stream)?);
            writer
        };
        rustix::fs::fcntl_setfl(&guest, OFlags::NONBLOCK)?;
        Ok(guest)
    }

    fn relay_terminal(
        &mut self,
        screen: BorrowedFd<'static>,
        keys: Option<OwnedFd>,
        is_input: bool,
        is_shared: bool,
    ) -> Result<OwnedFd> {
        let (own, guest) = gofer::wire::pair()?;
        rustix::fs::fcntl_setfl(&guest, OFlags::NONBLOCK)?;
        if let Some(keys) = keys {
            self.keyboard = Some(TerminalInput::start(keys, own.try_clone()?, is_shared)?);
        } else if is_input {
            relay::start(stdin(), TerminalWriter(own.try_clone()?))?;
        }
        self.output_relays.push(relay::start(own.try_clone()?, screen)?);
        (self.screen, self.terminal_relay) = (Some(screen), Some(own));
        Ok(guest)
    }

    /// `None` if the sandbox has no terminal.
    pub fn window_size(&self) -> Option<WindowSize> {
        self.screen.map(terminal::window_size)
    }

    /// Waits briefly for the terminal's pending output, including what programs print as they stop.
    pub fn wait_for_output(&self) {
        const STEP: Duration = Duration::from_millis(10);
        let is_empty = || self.terminal_relay.iter().all(|own| rustix::io::ioctl_fionread(own) == Ok(0));
        for _ in 0..50 {
            let was_empty = is_empty();
            std::thread::sleep(STEP);
            if was_empty && is_empty() {
                return;
            }
        }
    }

    /// Waits for the last output to reach the caller. The process must have ended. False if it could not be written.
    pub fn finish(self, timeout: Option<Duration>) -> bool {
        drop(self.peeked_input);
        if !self.keyboard.as_ref().is_some_and(TerminalInput::is_raw) {
            // The caller may never read the output, and no guest is left to forward signals to, so let them end this
            // process.
            crate::host::signals::unblock_all();
        }
        let end = timeout.map(|timeout| Instant::now() + timeout);
        let mut is_written = true;
        for relay in self.output_relays {
            let Some(end) = end else {
                is_written &= relay.join().unwrap_or(false);
                continue;
            };
            while !relay.is_finished() && Instant::now() < end {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        is_written
    }
}
