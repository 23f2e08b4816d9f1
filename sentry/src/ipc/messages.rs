//! System V message queues.

use super::table::{Entry, is_privileged};
use super::{Ipc, now};
use crate::base::{Charge, WaitQueue};
use crate::ipc::IpcCaller;
use crate::prelude::*;
use crate::vfs::Access;
use abi::ipc::*;
use abi::poll::Events;
use std::collections::VecDeque;

pub(super) const MESSAGE_COST: u64 = 96;

#[derive(Default)]
pub struct Queue {
    pub(super) messages: VecDeque<Message>,
    /// The message count, the permissions and the change time are kept elsewhere, not in this field.
    pub(super) status: QueueStatus,
    pub(super) waiters: WaitQueue,
}

pub struct Message {
    /// As a guest has it: the type, then the text.
    pub(super) bytes: Vec<u8>,
    pub(super) kind: i64,
    pub(super) _charge: Charge,
}

impl Message {
    pub fn read(task: &dyn IpcCaller, address: UserAddr, size: u64) -> SysResult<Self> {
        let kind = task.read(address.cast())?;
        if size > task.ipc().limits().msgmax || kind < 1 {
            return err(EINVAL);
        }
        let charge = task.budget().charge(MESSAGE_COST + size).or_errno(ENOMEM)?;
        let mut bytes = task.read_array(address.cast(), size_of::<i64>() + size as usize)?;
        bytes[..size_of::<i64>()].copy_from_slice(&i64::to_ne_bytes(kind));
        Ok(Self { bytes, kind, _charge: charge })
    }

    fn size(&self) -> u64 {
        (self.bytes.len() - size_of::<i64>()) as u64
    }
}

impl Entry<Queue> {
    pub fn status(&self, task: &dyn IpcCaller) -> QueueStatus {
        let Queue { messages, status, .. } = &self.object;
        QueueStatus {
            permissions: self.permissions_to_user(task),
            changed: self.changed,
            messages: messages.len() as u64,
            sender: task.pid_to_user(status.sender),
            receiver: task.pid_to_user(status.receiver),
            ..*status
        }
    }
}

impl Queue {
    fn find(&self, kind: i64, flags: u32) -> Option<usize> {
        let mut kinds = self.messages.iter().map(|message| message.kind);
        match kind {
            _ if flags & MSG_COPY != 0 => usize::try_from(kind).ok().filter(|index| *index < kinds.len()),
            0 => kinds.position(|_| true),
            1.. => kinds.position(|found| (found == kind) == (flags & MSG_EXCEPT == 0)),
            _ => {
                let low_enough = kinds.enumerate().filter(|(_, found)| *found <= kind.saturating_neg());
                low_enough.min_by_key(|(_, found)| *found).map(|(index, _)| index)
            }
        }
    }
}

impl Ipc {
    /// msgget(2)
    pub fn get_queue(&self, task: &dyn IpcCaller, key: i32, flags: u32) -> SysResult<i32> {
        let limits = self.limits();
        let status = QueueStatus { capacity: limits.msgmnb, ..QueueStatus::default() };
        let make = |_: &_| Ok(Queue { status, ..Queue::default() });
        self.messages.lock().find_or_make(task, (key, flags), limits.msgmni, |_| true, make)
    }

    /// Repeats `attempt` until it gives a value. `None` if it may not wait for one.
    async fn with_queue<T>(
        &self,
        task: &dyn IpcCaller,
        (id, flags): (i32, u32),
        access: Access,
        mut attempt: impl FnMut(&mut Queue) -> SysResult<Option<T>> + Send,
    ) -> SysResult<Option<T>> {
        let _watch = {
            let mut table = self.messages.lock();
            let queue = &mut table.access(task, id, access)?.object;
            match attempt(queue)? {
                None if flags & NOWAIT == 0 => {}
                outcome => return Ok(outcome),
            }
            let events = if access == Access::READ { Events::IN } else { Events::OUT };
            queue.waiters.watch(events, task.watcher())
        };
        let retry = || {
            let mut table = self.messages.lock();
            let entry = table
                .access(task, id, access)
                .map_err(|error| if error == EINVAL { errno(EIDRM) } else { error });
            entry.and_then(|entry| attempt(&mut entry.object)).transpose()
        };
        task.wait_until(None, retry).await.or_errno(ERESTARTNOHAND)?.map(Some)
    }

    /// msgsnd(2)
    pub async fn send(&self, task: &dyn IpcCaller, id: i32, message: Message, flags: u32) -> SysResult<()> {
        let (size, mut message) = (message.size(), Some(message));
        let attempt = |Queue { messages, status, waiters }: &mut Queue| {
            if status.bytes + size > status.capacity || messages.len() as u64 >= status.capacity {
                return Ok(None);
            }
            messages.extend(message.take());
            (status.bytes, status.sender, status.sent) = (status.bytes + size, task.pid(), now());
            waiters.notify(Events::IN);
            Ok(Some(()))
        };
        self.with_queue(task, (id, flags), Access::WRITE, attempt).await?.or_errno(EAGAIN)
    }

    /// msgrcv(2). Returns the type and at most `room` bytes of text.
    pub async fn receive(
        &self,
        task: &dyn IpcCaller,
        id: i32,
        room: u64,
        kind: i64,
        flags: u32,
    ) -> SysResult<Vec<u8>> {
        let attempt = |queue: &mut Queue| {
            let Some(index) = queue.find(kind, flags) else { return Ok(None) };
            let size = queue.messages[index].size();
            if size > room && flags & MSG_NOERROR == 0 {
                return err(E2BIG);
            }
            if flags & MSG_COPY != 0 {
                return if size > room { err(EINVAL) } else { Ok(Some(queue.messages[index].bytes.clone())) };
            }
            let status = &mut queue.status;
            (status.bytes, status.receiver, status.received) = (status.bytes - size, task.pid(), now());
            queue.waiters.notify(Events::OUT);
            Ok(queue.messages.remove(index).map(|message| message.bytes))
        };
        let mut bytes = self.with_queue(task, (id, flags), Access::READ, attempt).await?.or_errno(ENOMSG)?;
        bytes.truncate((room as usize).saturating_add(size_of::<i64>()));
        Ok(bytes)
    }

    pub fn change_queue(&self, task: &dyn IpcCaller, id: i32, new: &QueueStatus) -> SysResult<()> {
        let (usual, mut table) = (self.limits().msgmnb, self.messages.lock());
        let entry = table.control(task, id)?;
        if new.capacity > usual && !is_privileged(task, Caps::SYS_RESOURCE) {
            return err(EPERM);
        }
        entry.set_permissions(task, &new.permissions)?;
        entry.object.status.capacity = new.capacity;
        entry.object.waiters.notify_all();
        Ok(())
    }

    pub fn remove_queue(&self, task: &dyn IpcCaller, id: i32) -> SysResult<()> {
        let mut table = self.messages.lock();
        table.control(task, id)?.object.waiters.notify_all();
        table.remove(id);
        Ok(())
    }
}
