//! Relays a socket or a block device that is standard input, and takes from it only what a guest has read.
//!
//! The bytes are copied into the guest's pipe without being consumed, so the rest is left for the caller's next command.

use super::relay::when_ready;
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{OFlags, SeekFrom};
use rustix::io::ioctl_fionread;
use rustix::net::RecvFlags;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const BUFFER_SIZE: usize = 256 << 10;
/// A pipe of one page is writable only once it is empty, which tells that the guest has read it all.
const PIPE_SIZE: usize = 4096;

/// Dropping it consumes what the guest has read since the last time, and ends the relay.
pub struct PeekedInput(Arc<Mutex<State>>);

#[derive(Clone, Copy)]
struct Source {
    fd: BorrowedFd<'static>,
    is_socket: bool,
}

struct State {
    source: Source,
    /// `None` once the relay has ended.
    pipe: Option<Arc<OwnedFd>>,
    /// The bytes that have been put in the pipe and are still in the source.
    offered: usize,
}

impl Source {
    fn peek(self, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        when_ready(self.fd, PollFlags::IN, || match self.is_socket {
            true => Ok(rustix::net::recv(self.fd, &mut *buffer, RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0),
            false => rustix::io::pread(self.fd, &mut *buffer, rustix::fs::tell(self.fd)?),
        })
    }

    /// Takes `count` bytes from the source. That fails only if another process has taken them.
    fn consume(self, count: usize) {
        let _ = match self.is_socket {
            _ if count == 0 => Ok(()),
            true => rustix::net::recv(self.fd, &mut vec![0; count][..], RecvFlags::DONTWAIT).map(drop),
            false => rustix::fs::seek(self.fd, SeekFrom::Current(count as i64)).map(drop),
        };
    }
}

impl State {
    fn end(&mut self) {
        if let Some(pipe) = self.pipe.take() {
            let unread = ioctl_fionread(&pipe).map_or(0, |count| count as usize);
            self.source.consume(self.offered.saturating_sub(unread));
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `None` if the pipe has no reader left.
fn wait_until_read(pipe: &OwnedFd) -> Option<()> {
    loop {
        let mut polled = [PollFd::new(pipe, PollFlags::OUT)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None)).ok()?;
        if ioctl_fionread(pipe).ok()? == 0 {
            return Some(());
        }
        (!polled[0].revents().contains(PollFlags::ERR)).then_some(())?;
        // The guest has enlarged the pipe.
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

fn relay(state: &Mutex<State>, source: Source, pipe: &OwnedFd) -> Option<()> {
    let mut buffer = vec![0; BUFFER_SIZE];
    loop {
        let count = source.peek(&mut buffer).ok().filter(|count| *count > 0)?;
        for piece in buffer[..count].chunks(PIPE_SIZE) {
            let mut state = lock(state);
            state.pipe.as_ref()?;
            // The pipe is empty, so it takes the whole piece.
            state.offered += rustix::io::write(pipe, piece).ok()?;
            drop(state);
            wait_until_read(pipe)?;
        }
        let mut state = lock(state);
        state.pipe.as_ref()?;
        source.consume(std::mem::take(&mut state.offered));
    }
}

impl PeekedInput {
    /// `pipe` is the write end of the guest's standard input.
    pub fn start(fd: BorrowedFd<'static>, is_socket: bool, pipe: OwnedFd) -> Result<Self> {
        rustix::pipe::fcntl_setpipe_size(&pipe, PIPE_SIZE)?;
        rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        let (source, pipe) = (Source { fd, is_socket }, Arc::new(pipe));
        let state = Arc::new(Mutex::new(State { source, pipe: Some(pipe.clone()), offered: 0 }));
        let shared = state.clone();
        let run = move || {
            relay(&shared, source, &pipe);
            lock(&shared).end();
        };
        std::thread::Builder::new().spawn(run).context("cannot start a thread")?;
        Ok(Self(state))
    }
}

impl Drop for PeekedInput {
    fn drop(&mut self) {
        lock(&self.0).end();
    }
}
