//! How long a cached reply of the gofer's is valid: until an inotify event, or for one path walk.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each thread numbers its walks from a range of this size.
const WALKS_PER_THREAD: u64 = 1 << 44;

thread_local! {
    static WALK: Cell<u64> = {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        Cell::new(THREADS.fetch_add(1, Relaxed).wrapping_mul(WALKS_PER_THREAD) | 1)
    };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Validity(u64);

impl Validity {
    pub const NONE: Self = Self(0);
    /// Valid until an inotify event invalidates it.
    pub const WATCHED: Self = Self(u64::MAX);

    /// A reply that no watch covers is still valid for the walk that fetched it, so that a walk needs one request.
    pub fn new(watched: bool) -> Self {
        if watched { Self::WATCHED } else { Self(WALK.get()) }
    }

    pub fn is_valid(self) -> bool {
        self == Self::WATCHED || self.is_of_this_walk()
    }

    pub fn is_of_this_walk(self) -> bool {
        self.0 == WALK.get()
    }
}

/// Invalidates, for this thread, the cached replies that no inotify watch covers.
pub fn begin_walk() {
    WALK.set(WALK.get() + 1);
}
