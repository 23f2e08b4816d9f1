//! A Unix socket's receive queue.

use super::{Rights, UnixSocket};
use crate::base::{Budget, Charge, Sink, Source};
use crate::fd::ByteQueue;
use crate::net::control::Ancillary;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::socket::PeerCredentials;
use std::collections::VecDeque;
use std::time::Duration;

/// What Linux counts against the sender's buffer for each message, beside its data.
pub const MESSAGE_OVERHEAD: usize = 768;
/// The bytes that a message may use in a queue that grows by doubling.
const MESSAGE_COST: usize = 2 * size_of::<Message>();

/// All of a message but its bytes. Dropping it frees its space in the sender's buffer.
pub struct Message {
    pub sender: Arc<UnixSocket>,
    pub credentials: PeerCredentials,
    /// With the pid in `credentials`, it makes a `ProcessKey`.
    pub serial: u64,
    pub rights: Option<Arc<Rights>>,
    pub arrival: Option<Duration>,
    pub unread: usize,
    pub(super) length: usize,
}

impl Drop for Message {
    fn drop(&mut self) {
        self.sender.release(self.length + MESSAGE_OVERHEAD);
    }
}

/// Messages that have left an inbox, to be dropped once its lock is released.
pub type ConsumedMessages = smallvec::SmallVec<[Message; 2]>;

pub struct Inbox {
    pub(super) bytes: ByteQueue,
    messages: VecDeque<Message>,
    charge: Charge,
}

impl Inbox {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { bytes: ByteQueue::new(budget), messages: VecDeque::new(), charge: budget.open() }
    }

    pub fn unread_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn messages(&self) -> &VecDeque<Message> {
        &self.messages
    }

    pub fn rights(&self) -> impl Iterator<Item = &Arc<Rights>> {
        self.messages.iter().filter_map(|message| message.rights.as_ref())
    }

    /// Adds a message of at most `limit` bytes, and takes the rights from `ancillary` if that works.
    pub fn push(
        &mut self,
        task: &dyn VfsCaller,
        sender: &Arc<UnixSocket>,
        data: &mut dyn Source,
        limit: usize,
        ancillary: &mut Ancillary,
        arrival: Option<Duration>,
    ) -> SysResult<usize> {
        let length = self.append_bytes(data, limit)?;
        let key = task.process_key();
        let credentials = ancillary.credentials.unwrap_or_else(|| {
            let own = task.credentials();
            PeerCredentials { pid: key.pid, uid: own.uid.real, gid: own.gid.real }
        });
        let (sender, rights) = (sender.clone(), ancillary.rights.take());
        let serial = if credentials.pid == key.pid { key.serial } else { 0 };
        self.append(Message { sender, credentials, serial, rights, arrival, unread: length, length });
        Ok(length)
    }

    /// Adds the bytes of a message, which must then be given to `append`.
    pub(super) fn append_bytes(&mut self, data: &mut dyn Source, limit: usize) -> SysResult<usize> {
        if !self.charge.resize(((self.messages.len() + 1) * MESSAGE_COST) as u64) {
            return err(ENOBUFS);
        }
        self.bytes.fill(data, limit)
    }

    pub(super) fn append(&mut self, message: Message) {
        message.sender.reserve(message.length + MESSAGE_OVERHEAD);
        self.messages.push_back(message);
    }

    /// Takes back the message that was just pushed.
    pub fn retract(&mut self) -> Option<Message> {
        let message = self.messages.pop_back()?;
        self.bytes.truncate(self.bytes.len() - message.length);
        Some(message)
    }

    pub fn peek(&self, limit: usize, sink: &mut dyn Sink) -> SysResult<usize> {
        self.bytes.peek(0, limit, sink)
    }

    /// Removes the first message.
    pub fn pop(&mut self) -> Option<Message> {
        let message = self.messages.pop_front()?;
        self.bytes.consume(message.unread);
        if self.messages.is_empty() && self.charge.resize(0) {
            self.messages.shrink_to(4);
        }
        Some(message)
    }

    /// Removes bytes of a stream. The caller has a reference to any rights that came with them.
    pub fn consume(&mut self, mut count: usize, consumed: &mut ConsumedMessages) {
        while let Some(first) = self.messages.front_mut().filter(|_| count > 0) {
            if count < first.unread {
                first.unread -= count;
                first.rights = None;
                return self.bytes.consume(count);
            }
            count -= first.unread;
            consumed.extend(self.pop());
        }
    }

    pub fn take_all(&mut self) -> ConsumedMessages {
        std::iter::from_fn(|| self.pop()).collect()
    }
}
