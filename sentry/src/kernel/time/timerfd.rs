//! timerfd_create(2): a timer whose expiries are read from a descriptor.

use super::{Clock, IntervalTimer, Setting};
use crate::base::{Sink, Source, WaitQueue, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::prelude::*;
use crate::vfs::{ByteStream, File, FileOps, Io, Pollable};
use abi::poll::Events;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub struct TimerFd {
    pub timer: Arc<IntervalTimer>,
    pub(super) unread: Arc<AtomicU64>,
    readers: WaitQueue,
}

impl TimerFd {
    pub fn new(clock: Clock) -> Self {
        let (unread, readers) = (Arc::<AtomicU64>::default(), WaitQueue::default());
        let (count, queue) = (unread.clone(), readers.clone());
        let timer = IntervalTimer::new(clock, move |expiries| {
            count.fetch_add(expiries, Relaxed);
            queue.notify(Events::READABLE);
        });
        Self { timer, unread, readers }
    }

    pub fn set(&self, setting: Setting, absolute: bool) -> Setting {
        let old = self.timer.set(Setting::default(), false);
        self.unread.store(0, Relaxed);
        self.timer.set(setting, absolute);
        old
    }
}

impl FileOps for TimerFd {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }
}

impl ByteStream for TimerFd {
    fn read(&self, _task: &dyn VfsCaller, _file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        if sink.free_space() < size_of::<u64>() {
            return err(EINVAL);
        }
        self.timer.process_expirations();
        match self.unread.swap(0, Relaxed) {
            0 => err(EAGAIN),
            count => sink.put(&count.to_ne_bytes()),
        }
    }

    fn write(&self, _task: &dyn VfsCaller, _file: &File, _source: &mut dyn Source) -> SysResult<usize> {
        err(EINVAL)
    }

    fn ignores_seeks(&self) -> bool {
        true
    }
}

impl Pollable for TimerFd {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        if self.unread.load(Relaxed) > 0 { Events::IN } else { Events::empty() }
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.readers.watch(events, watcher)
    }
}
