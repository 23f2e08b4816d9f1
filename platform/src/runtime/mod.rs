//! The Sentry's executor and its view of host time and readiness.

use abi::{errno::*, poll::Events};
use std::{os::fd::BorrowedFd, time::Duration};

/// Runs a future to its end on the workers.
pub fn spawn(_future: impl Future<Output = ()> + Send + 'static) {
    todo!()
}

/// Runs a host call that is known to be slow (`fsync`), after giving this core to another worker.
/// A call that is only sometimes slow needs no wrapper: the monitor replaces a worker that is stuck.
pub fn blocking<T>(call: impl FnOnce() -> T) -> T {
    call()
}

/// Lets other tasks run.
pub async fn yield_now() {
    todo!()
}

/// The host core that the calling thread is on. Workers are pinned.
pub fn current_cpu() -> usize {
    rustix::thread::sched_getcpu()
}

/// A reading of the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub Duration);

impl Instant {
    pub fn now() -> Self {
        todo!()
    }

    /// The instant `delay` from now.
    pub fn after(delay: Duration) -> Self {
        Self(Self::now().0.saturating_add(delay))
    }

    /// The time until this instant; zero once it has passed.
    pub fn remaining(self) -> Duration {
        self.0.saturating_sub(Self::now().0)
    }
}

/// A call that is due at some instant. Dropping it cancels the call, unless that has begun.
pub struct Timer;

impl Timer {
    /// `callback` runs on the monitor and must not wait for anything but short locks.
    pub fn new(_due: Instant, _callback: impl FnOnce() + Send + 'static) -> Self {
        todo!()
    }
}

/// Edge-triggered interest in a host descriptor. Drop it before the descriptor is closed.
pub struct HostWatch;

impl HostWatch {
    /// `callback` runs on the monitor and must not wait for anything but short locks. `EPERM` if the
    /// descriptor cannot be polled.
    pub fn new(
        _fd: BorrowedFd<'_>,
        _events: Events,
        _callback: impl Fn(Events) + Send + Sync + 'static,
    ) -> SysResult<Self> {
        todo!()
    }
}

/// Waits until a host descriptor reports one of `events`.
pub async fn ready(_fd: BorrowedFd<'_>, _events: Events) -> SysResult<()> {
    todo!()
}
