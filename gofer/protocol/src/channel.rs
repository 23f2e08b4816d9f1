//! A synchronous RPC channel between a Sentry thread and a gofer thread: one request and one reply at a time.
//!
//! Messages go through pipes, which switch between threads in half the time that a socket takes. A socket
//! beside them carries the descriptors that some messages have.

use crate::wire::{self, HEADER};
use abi::errno::*;
use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Serialize, de::DeserializeOwned};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The size of one read. Nearly every message fits.
const USUAL_SIZE: usize = 4096;
/// A buffer that has grown past this is not kept.
const LARGE_SIZE: usize = 128 << 10;
/// Room for the longest write, two paths, and the watches to be removed. Each channel may hold one, decoded.
const MAX_REQUEST: usize = 1 << 20;

pub struct Channel {
    incoming: OwnedFd,
    outgoing: OwnedFd,
    descriptors: OwnedFd,
    buffer: Vec<u8>,
    /// The size limit for an incoming message.
    max_size: usize,
}

impl Channel {
    /// Returns the gofer's end of a channel, and the three descriptors of the Sentry's end.
    pub fn new() -> SysResult<(Self, [OwnedFd; 3])> {
        let (incoming, far_outgoing) = pipe_with(PipeFlags::CLOEXEC)?;
        let (far_incoming, outgoing) = pipe_with(PipeFlags::CLOEXEC)?;
        let (descriptors, far_descriptors) = wire::pair()?;
        Ok((
            Self { max_size: MAX_REQUEST, ..Self::from_parts([incoming, outgoing, descriptors]) },
            [far_incoming, far_outgoing, far_descriptors],
        ))
    }

    pub fn from_parts([incoming, outgoing, descriptors]: [OwnedFd; 3]) -> Self {
        Self { incoming, outgoing, descriptors, buffer: Vec::new(), max_size: usize::MAX }
    }

    pub fn send(&mut self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> SysResult<()> {
        wire::encode(&(message, !fds.is_empty()), &mut self.buffer)?;
        if !fds.is_empty() {
            wire::send_bytes(self.descriptors.as_fd(), &[0], fds)?;
        }
        wire::write_all(self.outgoing.as_fd(), &self.buffer)
    }

    /// The last descriptors are missing if this process had no room for them.
    pub fn receive<T: DeserializeOwned>(&mut self) -> SysResult<(T, Vec<OwnedFd>)> {
        if self.buffer.capacity() > LARGE_SIZE {
            self.buffer = Vec::new();
        }
        self.buffer.clear();
        self.buffer.reserve(USUAL_SIZE);
        let count = rustix::io::retry_on_intr(|| {
            rustix::io::read(&self.incoming, rustix::buffer::spare_capacity(&mut self.buffer))
        })?;
        let end = HEADER + wire::body_length(*self.buffer.first_chunk().ok_or(EPIPE)?)?;
        if end > self.max_size {
            return Err(EPROTO);
        }
        self.buffer.resize(end, 0);
        wire::read_exact(self.incoming.as_fd(), self.buffer.get_mut(count..).ok_or(EPROTO)?)?;
        let (message, has_fds): (T, bool) =
            postcard::from_bytes(&self.buffer[HEADER..]).map_err(|_| EPROTO)?;
        let fds = if has_fds { wire::receive_bytes(self.descriptors.as_fd(), &mut [0])? } else { Vec::new() };
        Ok((message, fds))
    }
}
