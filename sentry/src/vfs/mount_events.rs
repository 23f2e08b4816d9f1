//! Polling /proc/PID/mounts and mountinfo, by which programs hear that their mounts have changed.

use super::{Mount, Pollable};
use crate::base::{WaitQueue, Watch, Watcher};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::poll::Events;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const CHANGED: Events = Events::PRI.union(Events::ERR);

/// The mount events of one namespace. They are created on first use, and stored in the namespace's base mount.
#[derive(Default)]
pub(super) struct MountEvents {
    count: AtomicU64,
    waiters: WaitQueue,
}

struct Listener {
    events: Arc<MountEvents>,
    seen: AtomicU64,
}

impl Mount {
    /// Wakes the pollers of the namespace that this mount is in.
    pub(super) fn announce_change(self: &Arc<Self>) {
        if let Some(events) = self.ancestry().last().and_then(|base| base.events.get().cloned()) {
            events.count.fetch_add(1, SeqCst);
            events.waiters.notify(Events::READABLE | CHANGED);
        }
    }

    pub(super) fn listen(&self) -> Box<dyn Pollable> {
        let events = self.events.get_or_init(Arc::default).clone();
        Box::new(Listener { seen: events.count.load(SeqCst).into(), events })
    }
}

impl Pollable for Listener {
    /// As in Linux, polling consumes the event.
    fn readiness(&self, _: &dyn VfsCaller) -> Events {
        let count = self.events.count.load(SeqCst);
        if self.seen.swap(count, SeqCst) == count { Events::READABLE } else { Events::READABLE | CHANGED }
    }

    fn watch(&self, _: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.events.waiters.watch(events, watcher)
    }
}
