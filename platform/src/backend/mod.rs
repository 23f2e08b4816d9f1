//! The host processes of guest threads, and the two back ends that drive one.
//!
//! Lock order: a stub's `known` or `state` and its process's `life` (either first, and both only in
//! `HostProcess::wait_for`), then the tables in `Stubs`, then the runtime's.

pub mod process;
pub mod ptrace;
pub mod reaper;
pub mod seccomp;

use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};
use process::HostProcess;
use seccomp::{approver::PendingClones, inherited_fds::FdPopularity, slots::SlotFile};
use std::sync::Arc;

/// What the stubs of one sandbox share.
pub struct Stubs {
    /// The processes that have not been reaped, by host pid.
    living: RwLock<HashMap<i32, Arc<HostProcess>>>,
    pub slots: SlotFile,
    pending_clones: PendingClones,
    pub popularity: Mutex<FdPopularity>,
    /// Traced children whose first stop came before their parent's report of the clone.
    stopped_early: Mutex<Vec<i32>>,
}

impl Stubs {
    /// The result lives as long as the Sentry.
    pub fn new(slots: SlotFile) -> &'static Self {
        let (living, pending_clones, popularity, stopped_early) = Default::default();
        Box::leak(Box::new(Self { living, slots, pending_clones, popularity, stopped_early }))
    }

    fn find(&self, pid: i32) -> Option<Arc<HostProcess>> {
        self.living.read().get(&pid).cloned()
    }
}
