//! An LRU cache of host descriptors for files that no guest has open.
//!
//! Open descriptors have effects on the host: a deleted file keeps its space, and no write lease can be had on it. So few
//! are kept, and none stays unused for long.

use super::HostFiles;
use super::node::{Name, Node, State};
use crate::prelude::*;
use platform::runtime::{self, Instant, Timer};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

const MAX_KEPT: usize = 1024;
/// In a writable mount, where files come and go, a larger one is closed with its last user.
const MAX_KEPT_SIZE: u64 = 1 << 20;
/// A descriptor is closed once a whole period has passed without its use.
const PERIOD: Duration = Duration::from_millis(500);

/// The nodes that hold an idle descriptor.
#[derive(Default)]
pub struct IdleFds {
    /// Oldest first.
    nodes: VecDeque<Weak<Node>>,
    /// Runs only while `nodes` is not empty.
    timer: Option<Timer>,
}

/// A node's flags for eviction from `IdleFds`.
#[derive(Default)]
pub struct LruFlags {
    /// The node is in `IdleFds`.
    is_queued: bool,
    /// The file was opened again since eviction last passed over it.
    is_reused: bool,
    /// The file was opened in this period.
    is_recent: bool,
}

impl LruFlags {
    pub fn note_use(&mut self) {
        (self.is_reused, self.is_recent) = (true, true);
    }
}

impl Node {
    pub(super) fn may_keep_descriptor(&self, state: &State) -> bool {
        self.shares_descriptors(state) && (!self.tree.is_writable || state.status.size <= MAX_KEPT_SIZE)
    }

    pub(super) fn keep(&self, fd: Arc<OwnedFd>) {
        let (files, mut state) = (self.files(), self.state.lock());
        (state.descriptors.kept, state.descriptors.lru.is_recent) = (Some(fd), true);
        if !std::mem::replace(&mut state.descriptors.lru.is_queued, true) {
            drop(state);
            files.trim_idle_fds(MAX_KEPT - 1);
            let mut idle_fds = files.idle_fds.lock();
            idle_fds.nodes.push_back(self.this.clone());
            idle_fds.timer.get_or_insert_with(|| files.start_period());
        }
    }
}

impl HostFiles {
    fn start_period(&'static self) -> Timer {
        Timer::new(Instant::after(PERIOD), || runtime::spawn(async { self.end_period() }))
    }

    fn end_period(&'static self) {
        let count = self.idle_fds.lock().nodes.len();
        for _ in 0..count {
            // A file without a name is about to be opened, and can be only through its descriptor.
            self.evict_or_requeue_oldest(|state| {
                std::mem::take(&mut state.descriptors.lru.is_recent)
                    || state.descriptors.kept.is_some() && matches!(state.name, Name::Lost)
            });
        }
        let mut idle_fds = self.idle_fds.lock();
        idle_fds.timer = (!idle_fds.nodes.is_empty()).then(|| self.start_period());
    }

    /// Closes kept descriptors, those that were not used lately first, until `limit` are left.
    pub(super) fn trim_idle_fds(&self, limit: usize) {
        while self.idle_fds.lock().nodes.len() > limit {
            self.evict_or_requeue_oldest(|state| std::mem::take(&mut state.descriptors.lru.is_reused));
        }
    }

    /// Closes the oldest descriptor, or moves it to the back of the queue if it was reused.
    fn evict_or_requeue_oldest(&self, stays: impl FnOnce(&mut State) -> bool) {
        let oldest = self.idle_fds.lock().nodes.pop_front();
        let Some(node) = oldest.as_ref().and_then(Weak::upgrade) else { return };
        let mut state = node.state.lock();
        if stays(&mut state) {
            drop(state);
            self.idle_fds.lock().nodes.extend(oldest);
        } else {
            (state.descriptors.kept, state.descriptors.lru) = (None, LruFlags::default());
        }
    }
}
