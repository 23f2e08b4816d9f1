//! Threads, processes, groups and sessions, and their lives.

mod credentials;

pub use credentials::{Credentials, Ids};

use crate::prelude::*;
use crate::vfs::{FdTable, FsContext};
use crate::wait::Bell;
use abi::resource::{Resource, Rlimit};
use abi::signal::{SigInfo, SignalSet};

/// A guest thread.
pub struct Task {
    pub kernel: &'static Kernel,
    pub process: Arc<Process>,
    pub(crate) bell: Arc<Bell>,
}

/// A thread group.
pub struct Process {
    pub pid: Pid,
}

impl Task {
    /// A task that runs no guest code and has no memory, with every privilege: for the kernel's own work.
    pub fn for_kernel(_kernel: &'static Kernel) -> Arc<Self> {
        todo!()
    }

    pub fn tid(&self) -> Pid {
        todo!()
    }

    pub fn credentials(&self) -> Arc<Credentials> {
        todo!()
    }

    pub fn files(&self) -> Arc<FdTable> {
        todo!()
    }

    pub fn set_files(&self, _files: Arc<FdTable>) {
        todo!()
    }

    pub fn fs(&self) -> Arc<FsContext> {
        todo!()
    }

    pub fn limit(&self, _resource: Resource) -> Rlimit {
        todo!()
    }

    /// Whether a wait must end so that a signal can be dealt with.
    pub fn is_interrupted(&self) -> bool {
        todo!()
    }

    pub(crate) async fn sleep(&self) {
        self.bell.rung().await
    }

    /// Sends a signal to this thread.
    pub fn send_signal(&self, _info: SigInfo) {
        todo!()
    }

    /// Sends this thread `SIGPIPE` or the like, from its own process.
    pub fn raise(&self, _signal: abi::signal::Signal) {
        todo!()
    }

    /// Blocks `mask` instead of the usual signals until this syscall has returned, as `ppoll` does.
    pub fn set_temporary_mask(&self, _mask: SignalSet) {
        todo!()
    }

    /// The deadline of a call that may end with `ERESTART_RESTARTBLOCK`: `timeout` from now, or the
    /// deadline that it had if this is its restart.
    pub fn restartable_deadline(&self, _timeout: std::time::Duration) -> platform::runtime::Instant {
        todo!()
    }

    /// Adds to the counts of /proc/PID/io, for one call of the read family.
    pub fn count_read(&self, _bytes: usize) {
        todo!()
    }

    pub fn count_write(&self, _bytes: usize) {
        todo!()
    }
}
