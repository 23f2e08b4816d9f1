//! A POSIX message queue.

use crate::base::{Charge, Sink, WaitQueue, Watch, Watcher};
use crate::caller::SignalTarget;
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{
    AttributeChange, Attributes, Content, File, FileOps, Inode, InodeId, Io, Pollable, VfsCaller,
};
use abi::file::{FileKind, OpenFlags};
use abi::ipc::QueueAttributes;
use abi::poll::Events;
use abi::raw::general::{SIGEV_NONE, SIGEV_SIGNAL, SIGEV_THREAD};
use abi::signal::{SigInfo, Signal, code};
use platform::runtime::Instant;
use std::collections::{BTreeMap, VecDeque};

/// The last byte of a cookie says why it is sent back.
const WOKEN_UP: u8 = 1;
const REMOVED: u8 = 2;

pub struct Queue {
    pub(super) id: InodeId,
    pub(super) attributes: Mutex<Attributes>,
    pub max_messages: u64,
    pub max_size: u64,
    /// Whose `RLIMIT_MSGQUEUE` it counts against.
    pub(super) creator: Uid,
    pub(super) state: Mutex<State>,
    pub(super) waiters: WaitQueue,
    /// For a full queue.
    pub(super) charge: Charge,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) by_priority: BTreeMap<u32, VecDeque<Vec<u8>>>,
    pub(super) count: u64,
    pub(super) waiting_receivers: u64,
    pub(super) subscriber: Option<Subscriber>,
}

pub(super) struct Subscriber {
    pub(super) process: Weak<dyn SignalTarget>,
    /// Closing it ends the subscription.
    pub(super) file: Weak<File>,
    pub(super) notice: Notice,
}

/// How a process wants to hear that the queue is no longer empty.
pub enum Notice {
    Nothing,
    Signal(Signal, u64),
    /// The C library has a thread that waits for the cookie on a netlink socket.
    Cookie(Arc<File>, [u8; 32]),
}

impl Notice {
    fn return_cookie(&self, reason: u8) {
        if let Self::Cookie(socket, cookie) = self {
            let mut cookie = *cookie;
            cookie[31] = reason;
            crate::net::netlink::send_from_kernel(socket, &cookie);
        }
    }
}

impl Subscriber {
    fn process(&self) -> Option<Arc<dyn SignalTarget>> {
        self.process.upgrade().filter(|process| self.file.strong_count() > 0 && !process.has_exited())
    }

    fn tell(self, sender: &dyn VfsCaller) {
        let Some(process) = self.process() else { return self.notice.return_cookie(REMOVED) };
        self.notice.return_cookie(WOKEN_UP);
        if let Notice::Signal(signal, value) = self.notice {
            let info = SigInfo::new(signal, code::MESSAGE_QUEUE, &[0, value]);
            // As in Linux, it is lost if too many signals are queued.
            process.signal_if(info.with_sender(sender.pid(), sender.credentials().uid.real), None, &|_| true);
        }
    }
}

/// An open queue.
pub struct OpenQueue(pub Arc<Queue>);

async fn wait<T>(
    task: &dyn VfsCaller,
    file: &File,
    events: Events,
    deadline: Option<Instant>,
    mut attempt: impl FnMut() -> Option<T> + Send,
) -> SysResult<T> {
    match attempt() {
        Some(value) => return Ok(value),
        None if file.flags().contains(OpenFlags::NONBLOCK) => return err(EAGAIN),
        None => {}
    }
    let _watch = file.watch(task, events, task.watcher());
    Ok(task.wait_until(deadline, attempt).await?)
}

impl Queue {
    pub async fn send(
        &self,
        task: &dyn VfsCaller,
        file: &File,
        mut message: Vec<u8>,
        priority: u32,
        deadline: Option<Instant>,
    ) -> SysResult<()> {
        let attempt = || {
            let mut state = Some(self.state.lock()).filter(|state| state.count < self.max_messages)?;
            state.by_priority.entry(priority).or_default().push_back(std::mem::take(&mut message));
            state.count += 1;
            // No notification is sent if a receiver is already waiting.
            let is_first = state.count == state.waiting_receivers + 1;
            Some(state.subscriber.take_if(|_| is_first))
        };
        let subscriber = wait(task, file, Events::OUT, deadline, attempt).await?;
        self.waiters.notify(Events::READABLE);
        subscriber.into_iter().for_each(|subscriber| subscriber.tell(task));
        Ok(())
    }

    /// The oldest message of the highest priority.
    pub async fn receive(
        &self,
        task: &dyn VfsCaller,
        file: &File,
        deadline: Option<Instant>,
    ) -> SysResult<(Vec<u8>, u32)> {
        let mut is_counted = false;
        let attempt = || {
            let state = &mut *self.state.lock();
            let Some(mut highest) = state.by_priority.last_entry() else {
                state.waiting_receivers += u64::from(!std::mem::replace(&mut is_counted, true));
                return None;
            };
            let found = (highest.get_mut().pop_front()?, *highest.key());
            if highest.get().is_empty() {
                highest.remove();
            }
            state.count -= 1;
            state.waiting_receivers -= u64::from(std::mem::take(&mut is_counted));
            Some(found)
        };
        let outcome = wait(task, file, Events::IN, deadline, attempt).await;
        match outcome {
            Ok(_) => self.waiters.notify(Events::WRITABLE),
            Err(_) => self.state.lock().waiting_receivers -= 1,
        }
        outcome
    }

    /// mq_notify(3)
    pub fn subscribe(&self, task: &dyn VfsCaller, file: &Arc<File>, notice: Option<Notice>) -> SysResult<()> {
        let mut state = self.state.lock();
        let current = state.subscriber.as_ref().and_then(Subscriber::process);
        match (current, &notice) {
            (Some(_), Some(_)) => return err(EBUSY),
            (Some(process), None) if process.id() != task.pid() => return Ok(()),
            _ => {}
        }
        let (process, file) = (task.process_as_target(), Arc::downgrade(file));
        let old = std::mem::replace(
            &mut state.subscriber,
            notice.map(|notice| Subscriber { process, file, notice }),
        );
        drop(state);
        old.inspect(|old| old.notice.return_cookie(REMOVED));
        Ok(())
    }

    pub fn describe(&self, file: &File) -> QueueAttributes {
        QueueAttributes {
            flags: (file.flags() & OpenFlags::NONBLOCK).bits().into(),
            max_messages: self.max_messages as i64,
            max_size: self.max_size as i64,
            messages: self.state.lock().count as i64,
            padding: [0; 4],
        }
    }
}

impl Inode for Queue {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        self.id
    }

    fn kind(&self) -> FileKind {
        FileKind::Regular
    }

    fn attributes(&self) -> SysResult<Attributes> {
        Ok(*self.attributes.lock())
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        self.attributes.lock().apply(change);
        Ok(())
    }

    fn open(self: Arc<Self>, _: &dyn VfsCaller, _: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        Ok(Box::new(OpenQueue(self)))
    }
}

impl Drop for OpenQueue {
    fn drop(&mut self) {
        let ended = self.0.state.lock().subscriber.take_if(|subscriber| subscriber.file.strong_count() == 0);
        ended.inspect(|subscriber| subscriber.notice.return_cookie(REMOVED));
    }
}

impl FileOps for OpenQueue {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        crate::vfs::save_reopened(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }
}

impl Content for OpenQueue {
    fn read_at(&self, task: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let state = self.0.state.lock();
        let bytes: usize = state.by_priority.values().flatten().map(Vec::len).sum();
        let subscription = state.subscriber.as_ref().and_then(|subscriber| {
            let (kind, signal) = match subscriber.notice {
                Notice::Nothing => (SIGEV_NONE, 0),
                Notice::Signal(signal, _) => (SIGEV_SIGNAL, signal.number()),
                Notice::Cookie(..) => (SIGEV_THREAD, 0),
            };
            Some((kind, signal, task.pid_to_user(subscriber.process()?.id())))
        });
        drop(state);
        let (kind, signal, pid) = subscription.unwrap_or_default();
        let text = format!("QSIZE:{bytes:<10} NOTIFY:{kind:<5} SIGNO:{signal:<5} NOTIFY_PID:{pid:<6}\n");
        sink.put(text.as_bytes().get(offset as usize..).unwrap_or_default())
    }

    fn size(&self) -> SysResult<u64> {
        Ok(self.0.attributes.lock().size)
    }
}

impl Pollable for OpenQueue {
    fn readiness(&self, _: &dyn VfsCaller) -> Events {
        let (count, mut events) = (self.0.state.lock().count, Events::empty());
        events.set(Events::READABLE, count > 0);
        events.set(Events::WRITABLE, count < self.0.max_messages);
        events
    }

    fn watch(&self, _: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.0.waiters.watch(events, watcher)
    }
}
