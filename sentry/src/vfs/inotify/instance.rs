//! An inotify descriptor: its watches and its queue of events.

use super::{Mark, Watches};
use crate::base::{Charge, Sink, Source, WaitQueue, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{ByteStream, File, FileOps, Inode, Io, Pollable, VfsCaller};
use abi::{file::InotifyMask, poll::Events};
use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// `fs.inotify.max_queued_events`
pub const MAX_EVENTS: usize = 16384;
/// `fs.inotify.max_user_instances`
pub const MAX_INSTANCES: u32 = 1024;
pub const WATCH_COST: u64 = 256;
/// The size of `struct inotify_event`, to a multiple of which names are padded.
pub(super) const HEADER_SIZE: usize = 16;
/// The part of a mask that fdinfo shows.
const SHOWN: u32 = 0xfff | InotifyMask::ONESHOT.bits() | InotifyMask::EXCL_UNLINK.bits();

pub struct Inotify {
    pub(super) watches: &'static Watches,
    pub(super) queue: Arc<Queue>,
}

pub(super) struct Queue {
    pub state: Mutex<State>,
    readers: WaitQueue,
}

pub(super) struct State {
    /// Each event is encoded as read(2) returns it.
    pub events: VecDeque<Vec<u8>>,
    pub queued_bytes: usize,
    /// Holding an inode keeps its number from being reused.
    pub watched: BTreeMap<i32, Arc<dyn Inode>>,
    pub last_descriptor: i32,
    charge: Charge,
}

fn encode(descriptor: i32, event_mask: InotifyMask, cookie: u32, name: &[u8]) -> Vec<u8> {
    let padded = if name.is_empty() { 0 } else { (name.len() + 1).next_multiple_of(HEADER_SIZE) };
    let mut event = [[descriptor as u32, event_mask.bits(), cookie, padded as u32].as_bytes(), name].concat();
    event.resize(HEADER_SIZE + padded, 0);
    event
}

impl State {
    /// Resizes the memory charge to cover the queued events, the watches and `more` bytes. False if the budget refuses.
    pub fn reserve(&mut self, more: u64) -> bool {
        self.charge.resize(self.queued_bytes as u64 + self.watched.len() as u64 * WATCH_COST + more)
    }
}

impl Queue {
    pub(super) fn push(&self, descriptor: i32, event_mask: InotifyMask, cookie: u32, name: &[u8]) {
        let mut event = encode(descriptor, event_mask, cookie, name);
        let mut state = self.state.lock();
        if state.events.len() >= MAX_EVENTS || !state.reserve(event.len() as u64) {
            event = encode(-1, InotifyMask::Q_OVERFLOW, 0, b"");
        }
        if state.events.back() != Some(&event) {
            state.queued_bytes += event.len();
            state.events.push_back(event);
            drop(state);
            self.readers.notify(Events::READABLE);
        }
    }

    /// Returns the inode, to be dropped with no lock held.
    pub(super) fn end_watch(&self, descriptor: i32) -> Option<Arc<dyn Inode>> {
        self.push(descriptor, InotifyMask::IGNORED, 0, b"");
        self.state.lock().watched.remove(&descriptor)
    }
}

impl Inotify {
    pub fn new(task: &dyn VfsCaller) -> SysResult<Self> {
        let watches = &task.vfs().watches;
        let one_more = |count| (count < MAX_INSTANCES).then_some(count + 1);
        watches.instances.try_update(Relaxed, Relaxed, one_more).or_errno(EMFILE)?;
        let state = State {
            events: VecDeque::new(),
            queued_bytes: 0,
            watched: BTreeMap::new(),
            last_descriptor: 0,
            charge: task.budget().open(),
        };
        Ok(Self {
            watches,
            queue: Arc::new(Queue { state: Mutex::new(state), readers: WaitQueue::default() }),
        })
    }

    pub(super) fn owns(&self, mark: &Mark) -> bool {
        Arc::ptr_eq(&mark.queue, &self.queue)
    }

    pub fn add_watch(&self, inode: &Arc<dyn Inode>, mask: InotifyMask) -> SysResult<i32> {
        let id = inode.id();
        let mut by_inode = self.watches.by_inode.lock();
        if let Some(mark) =
            by_inode.get_mut(&id).and_then(|marks| marks.iter_mut().find(|mark| self.owns(mark)))
        {
            if mask.contains(InotifyMask::MASK_CREATE) {
                return err(EEXIST);
            }
            mark.mask = if mask.contains(InotifyMask::MASK_ADD) { mark.mask | mask } else { mask };
            return Ok(mark.descriptor);
        }
        let mut state = self.queue.state.lock();
        let descriptor =
            state.last_descriptor.checked_add(1).filter(|_| state.reserve(WATCH_COST)).or_errno(ENOSPC)?;
        state.last_descriptor = descriptor;
        state.watched.insert(descriptor, inode.clone());
        by_inode.entry(id).or_default().push(Mark { queue: self.queue.clone(), descriptor, mask });
        self.watches.watched.store(by_inode.len(), Relaxed);
        Ok(descriptor)
    }

    pub fn queued_bytes(&self) -> usize {
        self.queue.state.lock().queued_bytes
    }

    pub fn remove_watch(&self, descriptor: i32) -> SysResult<()> {
        let id = self.queue.state.lock().watched.get(&descriptor).or_errno(EINVAL)?.id();
        self.watches.retain(id, |mark| !self.owns(mark));
        Ok(())
    }
}

impl Drop for Inotify {
    fn drop(&mut self) {
        let watched = std::mem::take(&mut self.queue.state.lock().watched);
        for inode in watched.values() {
            self.watches.retain(inode.id(), |mark| !self.owns(mark));
        }
        self.watches.instances.fetch_sub(1, Relaxed);
    }
}

impl FileOps for Inotify {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn ioctl(&self, task: &dyn VfsCaller, _: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        if request != abi::raw::ioctl::FIONREAD {
            return err(ENOTTY);
        }
        task.write(argument.cast(), &(self.queued_bytes() as i32)).map(|()| 0)
    }

    fn describe(&self, text: &mut String) {
        let by_inode = self.watches.by_inode.lock();
        for (descriptor, inode) in self.queue.state.lock().watched.iter().rev() {
            let id = inode.id();
            let Some(mark) = by_inode.get(&id).into_iter().flatten().find(|mark| self.owns(mark)) else {
                continue;
            };
            let (device, mask) = (id.device.major << 20 | id.device.minor, mark.mask.bits() & SHOWN);
            let _ = writeln!(
                text,
                "inotify wd:{descriptor:x} ino:{:x} sdev:{device:x} mask:{mask:x} ignored_mask:0",
                id.number
            );
        }
    }
}

impl ByteStream for Inotify {
    fn read(&self, _: &dyn VfsCaller, _: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        let mut state = self.queue.state.lock();
        if state.events.is_empty() {
            return err(EAGAIN);
        }
        let mut bytes = Vec::new();
        while let Some(event) =
            state.events.pop_front_if(|event| bytes.len() + event.len() <= sink.free_space())
        {
            bytes.extend(event);
        }
        state.queued_bytes -= bytes.len();
        state.reserve(0);
        match bytes.len() {
            0 => err(EINVAL),
            count if sink.put(&bytes)? == count => Ok(count),
            _ => err(EFAULT),
        }
    }

    fn write(&self, _: &dyn VfsCaller, _: &File, _: &mut dyn Source) -> SysResult<usize> {
        err(EINVAL)
    }
}

impl Pollable for Inotify {
    fn readiness(&self, _: &dyn VfsCaller) -> Events {
        if self.queue.state.lock().events.is_empty() { Events::empty() } else { Events::READABLE }
    }

    fn watch(&self, _: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.queue.readers.watch(events, watcher)
    }
}
