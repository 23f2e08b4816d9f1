//! A client's socket that outlasts the reply to its request. docs/use/library.md has the format of its events.

use crate::base::Notify;
use crate::prelude::*;
use abi::poll::Events;
use platform::runtime::HostWatch;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub struct Peer {
    _watch: HostWatch,
    socket: OwnedFd,
    has_hung_up: Arc<AtomicBool>,
    unsent: Vec<u8>,
}

impl Peer {
    /// `notify` is woken when the non-blocking `socket` reports one of `events`, or hangs up.
    pub fn new(socket: OwnedFd, events: Events, notify: &Arc<Notify>) -> SysResult<Self> {
        let has_hung_up = Arc::new(AtomicBool::new(false));
        let (flag, notify) = (has_hung_up.clone(), notify.clone());
        let watch = HostWatch::new(socket.as_fd(), events, move |events| {
            flag.fetch_or(events.intersects(Events::ALWAYS), SeqCst);
            notify.wake();
        })?;
        Ok(Self { _watch: watch, socket, has_hung_up, unsent: Vec::new() })
    }

    pub fn has_hung_up(&self) -> bool {
        self.has_hung_up.load(SeqCst)
    }

    pub fn read(&self, buffer: &mut [u8]) -> SysResult<usize> {
        Ok(rustix::io::retry_on_intr(|| rustix::io::read(&self.socket, &mut *buffer))?)
    }

    /// Queues an event for `flush`.
    pub fn push(&mut self, kind: u8, payload: &[u8]) {
        self.unsent.push(kind);
        self.unsent.extend((payload.len() as u32).to_le_bytes());
        self.unsent.extend_from_slice(payload);
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Sends what the socket has room for. False if the client has gone.
    pub fn flush(&mut self) -> bool {
        while !self.is_flushed() {
            match rustix::io::write(&self.socket, &self.unsent).map_err(Errno::from) {
                Ok(count) if count == self.unsent.len() => self.unsent = Vec::new(),
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(EINTR) => {}
                Err(EAGAIN) => break,
                Err(_) => return false,
            }
        }
        !self.has_hung_up()
    }
}
