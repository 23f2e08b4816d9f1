//! Threads that copy between the caller's streams and the sandbox's.

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::JoinHandle;
use std::time::Duration;

const BUFFER_SIZE: usize = 64 << 10;
/// Nothing tells a job that it has come to the foreground, so one in the background looks this often.
const BACKGROUND_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Copies until either side ends, and then drops both. The thread gives false if it lost what a reader waited for.
pub fn start(from: impl AsFd + Send + 'static, to: impl AsFd + Send + 'static) -> Result<JoinHandle<bool>> {
    let copy = move || {
        crate::host::signals::never_stop_for_input();
        let (from, to) = (from.as_fd(), to.as_fd());
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            match when_ready(from, PollFlags::IN, || rustix::io::read(from, &mut buffer[..])) {
                Ok(count @ 1..) => match write_all(to, &buffer[..count]) {
                    Ok(()) => {}
                    // The reader has gone, or its terminal has, which the writer learns as it would from them.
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

/// The caller's descriptors may be non-blocking, and their mode is not ours to change.
fn when_ready(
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
