//! eventfd(2): a counter that can be waited on.

use crate::base::{Sink, Source, WaitQueue, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{ByteStream, File, FileOps, Io, Pollable, VfsCaller};
use abi::{file::OpenFlags, poll::Events};

pub(super) struct EventFd {
    pub(super) count: Mutex<u64>,
    pub(super) is_semaphore: bool,
    queue: WaitQueue,
}

impl EventFd {
    pub(super) fn new(count: u64, is_semaphore: bool) -> Self {
        Self { count: Mutex::new(count), is_semaphore, queue: WaitQueue::default() }
    }
}

pub fn new(task: &dyn VfsCaller, count: u64, is_semaphore: bool, flags: OpenFlags) -> Arc<File> {
    File::anonymous(task, "anon_inode:[eventfd]", flags | OpenFlags::RDWR, EventFd::new(count, is_semaphore))
}

pub fn is_one(file: &File) -> bool {
    file.downcast::<EventFd>().is_some()
}

/// Adds one on the kernel's behalf.
pub(super) fn signal(file: &File) {
    let Some(counter) = file.downcast::<EventFd>() else { return };
    let mut count = counter.count.lock();
    *count = count.saturating_add(1);
    drop(count);
    counter.queue.notify(Events::READABLE);
}

impl FileOps for EventFd {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn describe(&self, text: &mut String) {
        let (count, is_semaphore) = (*self.count.lock(), u8::from(self.is_semaphore));
        *text += &format!("eventfd-count: {count:16x}\neventfd-semaphore: {is_semaphore}\n");
    }
}

impl ByteStream for EventFd {
    fn read(&self, _task: &dyn VfsCaller, _file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        if sink.free_space() < size_of::<u64>() {
            return err(EINVAL);
        }
        let taken = {
            let mut count = self.count.lock();
            let taken = if self.is_semaphore { 1.min(*count) } else { *count };
            *count -= taken;
            taken
        };
        if taken == 0 {
            return err(EAGAIN);
        }
        self.queue.notify(Events::WRITABLE);
        if sink.put(&taken.to_ne_bytes())? == size_of::<u64>() { Ok(size_of::<u64>()) } else { err(EFAULT) }
    }

    fn write(&self, _task: &dyn VfsCaller, _file: &File, source: &mut dyn Source) -> SysResult<usize> {
        let mut bytes = [0; size_of::<u64>()];
        if source.remaining() != bytes.len() {
            return err(EINVAL);
        }
        if source.peek(&mut bytes)? < bytes.len() {
            return err(EFAULT);
        }
        let added = u64::from_ne_bytes(bytes);
        if added == u64::MAX {
            return err(EINVAL);
        }
        let mut count = self.count.lock();
        *count = count.checked_add(added).filter(|sum| *sum < u64::MAX).or_errno(EAGAIN)?;
        drop(count);
        source.advance(bytes.len());
        self.queue.notify(Events::READABLE);
        Ok(bytes.len())
    }

    fn ignores_seeks(&self) -> bool {
        true
    }
}

impl Pollable for EventFd {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        let count = *self.count.lock();
        let mut events = Events::empty();
        events.set(Events::IN, count > 0);
        events.set(Events::OUT, count < u64::MAX - 1);
        events
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.queue.watch(events, watcher)
    }
}
