//! Sending and receiving on Unix sockets.

use super::inbox::{ConsumedMessages, Message};
use super::names::Name;
use super::{MAX_QUEUED_DATAGRAMS, Phase, State, UnixSocket};
use crate::base::Sink;
use crate::caller::ProcessKey;
use crate::net::control::Ancillary;
use crate::net::{Outgoing, Received};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::poll::Events;
use abi::raw::net::{SO_PASSCRED, SO_PASSPIDFD};
use abi::socket::{MessageFlags, Shutdown, SocketKind};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

/// A write of up to this much to a stream is never split, if the send buffer is twice as large.
const SEGMENT: usize = 36 << 10;
/// A datagram must be this much smaller than the send buffer.
const DATAGRAM_MARGIN: usize = 32;

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl UnixSocket {
    fn send_buffer(&self) -> usize {
        self.common.options.lock().send_buffer
    }

    pub(super) fn has_send_space(&self) -> bool {
        self.unread_by_peers.load(SeqCst) <= self.send_buffer() / 4
    }

    pub(super) fn reserve(&self, cost: usize) {
        self.unread_by_peers.fetch_add(cost, SeqCst);
    }

    pub(super) fn release(&self, cost: usize) {
        self.unread_by_peers.fetch_sub(cost, SeqCst);
        if self.has_send_space() {
            self.common.queue.notify(Events::WRITABLE | Events::WRBAND);
        }
    }

    /// Whether a socket in this state has too many datagrams to take one from `self`.
    pub(super) fn is_receiver_full(&self, target: &State) -> bool {
        target.inbox.messages().len() > MAX_QUEUED_DATAGRAMS && !target.is_connected_to(self)
    }

    pub(super) fn send_stream(&self, task: &dyn VfsCaller, message: &mut Outgoing<'_>) -> SysResult<usize> {
        let peer = {
            let state = self.state.lock();
            if let Phase::Outside(stream) = &state.phase {
                return stream.send(state.shut, message);
            }
            match (state.peer(), message.to) {
                (Some(_), Some(_)) => return err(EISCONN),
                (None, Some(_)) => return err(EOPNOTSUPP),
                (None, None) => return err(ENOTCONN),
                _ if state.shut.contains(Shutdown::WRITE) => return err(EPIPE),
                (Some(peer), None) => peer.clone(),
            }
        };
        if message.data.remaining() == 0 {
            return Ok(0);
        }
        let (this, buffer) = (self.this()?, self.send_buffer());
        let room = buffer.saturating_sub(self.unread_by_peers.load(SeqCst));
        let mut target = peer.state.lock();
        if target.shut.contains(Shutdown::READ) {
            return err(EPIPE);
        }
        if room == 0 {
            return err(EAGAIN);
        }
        let segment = SEGMENT.min(buffer / 2 - 64);
        // Room comes back only when a whole message has been read, so the writer can refill half the buffer
        // while the reader empties the other.
        let limit = room.min(buffer / 2).max(segment);
        let count = target.inbox.push(task, &this, message.data, limit, &mut message.ancillary, None)?;
        drop(target);
        peer.common.queue.notify(Events::READABLE);
        Ok(count)
    }

    pub(super) fn send_datagram(&self, task: &dyn VfsCaller, message: &mut Outgoing<'_>) -> SysResult<usize> {
        let is_sequenced = self.common.kind == SocketKind::Sequenced;
        let to = message.to.filter(|_| !is_sequenced);
        self.common.take_error()?;
        self.name_if_passing_credentials(task)?;
        let (peer, shut) = {
            let state = self.state.lock();
            (state.peer().cloned(), state.shut)
        };
        let peer = match to {
            Some(address) => self.domain().find(task, address, self)?,
            None => peer.or_errno(ENOTCONN)?,
        };
        let (this, length, buffer) = (self.this()?, message.data.remaining(), self.send_buffer());
        if length > buffer - DATAGRAM_MARGIN {
            return err(EMSGSIZE);
        }
        if shut.contains(Shutdown::WRITE) {
            return err(EPIPE);
        }
        let arrival = peer.common.options.lock().timestamps.map(|_| wall_clock());
        let mut target = peer.state.lock();
        match target.phase {
            Phase::Closed if !is_sequenced => {
                drop(target);
                if to.is_none() {
                    self.set_datagram_peer(None);
                }
                return err(ECONNREFUSED);
            }
            Phase::Connected(_) if !target.is_connected_to(self) => return err(EPERM),
            _ if target.shut.contains(Shutdown::READ) => return err(EPIPE),
            _ if self.unread_by_peers.load(SeqCst) >= buffer => return err(EAGAIN),
            _ if self.is_receiver_full(&target) => return Err(self.wait_for_peer_space(&peer)),
            _ => {}
        }
        let count = target.inbox.push(task, &this, message.data, length, &mut message.ancillary, arrival)?;
        let faulted = if count < length { target.inbox.retract() } else { None };
        drop(target);
        if faulted.is_some() {
            return err(EFAULT);
        }
        peer.common.queue.notify(Events::READABLE);
        Ok(count)
    }

    /// What a receiver learns of a message beside its bytes.
    fn ancillary_of(&self, message: &Message) -> Ancillary {
        let options = self.common.options.lock();
        let timestamps = options.timestamps.filter(|_| self.common.kind != SocketKind::Stream);
        Ancillary {
            rights: message.rights.clone(),
            credentials: options.is_on(SO_PASSCRED).then_some(message.credentials),
            sender: options
                .is_on(SO_PASSPIDFD)
                .then_some(ProcessKey { pid: message.credentials.pid, serial: message.serial }),
            time: timestamps.map(|unit| (message.arrival.unwrap_or_else(wall_clock), unit)),
            others: Vec::new(),
        }
    }

    fn address_as_sender(&self) -> crate::net::Address {
        self.name.get().map(|name| Name::address(Some(name))).unwrap_or_default()
    }

    /// A read joins messages, up to and including one that carries descriptors. If the reader asks who wrote,
    /// it joins only those of one writer.
    pub(super) fn receive_stream(&self, sink: &mut dyn Sink, flags: MessageFlags) -> SysResult<Received> {
        let (mut received, mut consumed) = (Received::default(), ConsumedMessages::new());
        let mut state = self.state.lock();
        if let State { phase: Phase::Outside(stream), shut, .. } = &mut *state {
            return stream.receive(&self.common, *shut, sink, flags);
        }
        state.peer().or_errno(EINVAL)?;
        let Some(first) = state.inbox.messages().front() else {
            self.common.take_error()?;
            return if state.shut.contains(Shutdown::READ) { Ok(received) } else { err(EAGAIN) };
        };
        let mut ancillary = self.ancillary_of(first);
        let names_writer = ancillary.credentials.is_some() || ancillary.sender.is_some();
        let (mut reach, mut last) = (0, first);
        for message in state.inbox.messages() {
            if names_writer && (first.credentials, first.serial) != (message.credentials, message.serial) {
                break;
            }
            (reach, last) = (reach + message.unread, message);
            if reach >= sink.free_space() || message.rights.is_some() {
                break;
            }
        }
        ancillary.rights = last.rights.clone();
        let last_start = reach - last.unread;
        received.from = first.sender.address_as_sender();
        let copied = state.inbox.peek(reach, sink);
        if let (Ok(count), false) = (copied, flags.contains(MessageFlags::PEEK)) {
            state.inbox.consume(count, &mut consumed);
        }
        drop(state);
        received.count = copied?;
        ancillary.rights.take_if(|_| received.count <= last_start);
        Ok(Received { ancillary, ..received })
    }

    pub(super) fn receive_datagram(&self, sink: &mut dyn Sink, flags: MessageFlags) -> SysResult<Received> {
        let is_sequenced = self.common.kind == SocketKind::Sequenced;
        let mut state = self.state.lock();
        if is_sequenced && state.peer().is_none() {
            return err(ENOTCONN);
        }
        self.common.take_error()?;
        let Some(message) = state.inbox.messages().front() else {
            let has_ended = state.shut.contains(Shutdown::READ)
                && (is_sequenced || !flags.contains(MessageFlags::DONTWAIT));
            return if has_ended { Ok(Received::default()) } else { err(EAGAIN) };
        };
        let (length, fitting) = (message.unread, message.unread.min(sink.free_space()));
        let received = Received {
            count: if flags.contains(MessageFlags::TRUNC) { length } else { fitting },
            from: message.sender.address_as_sender(),
            ancillary: self.ancillary_of(message),
            flags: if fitting < length { MessageFlags::TRUNC } else { MessageFlags::empty() },
        };
        let copied = state.inbox.peek(fitting, sink);
        let consumed = if flags.contains(MessageFlags::PEEK) { None } else { state.inbox.pop() };
        let made_room = consumed.is_some() && state.inbox.messages().len() == MAX_QUEUED_DATAGRAMS;
        drop(state);
        if made_room {
            self.room.notify_all();
        }
        if copied == Ok(fitting) { Ok(received) } else { err(EFAULT) }
    }
}
