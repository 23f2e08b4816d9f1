//! What threads and processes have used, as getrusage(2) and wait4(2) report it.

use crate::config::Resident;
use crate::kernel::prelude::*;
use abi::resource::Rusage;
use platform::CpuTime;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Asking the supervisor about memory takes a fraction of a millisecond, which is negligible for a process this old.
const MEASURED_AGE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu: CpuTime,
    pub(super) sleeps: u64,
    /// The peak resident size, in bytes. Adding two usages keeps the larger.
    pub(super) peak: u64,
    pub minor_faults: u64,
    pub major_faults: u64,
}

impl std::ops::Add for Usage {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            cpu: self.cpu + other.cpu,
            sleeps: self.sleeps + other.sleeps,
            peak: self.peak.max(other.peak),
            minor_faults: self.minor_faults + other.minor_faults,
            major_faults: self.major_faults + other.major_faults,
        }
    }
}

impl From<Resident> for Usage {
    fn from(Resident { peak, minor_faults, major_faults, .. }: Resident) -> Self {
        Self { peak, minor_faults, major_faults, ..Self::default() }
    }
}

impl From<Usage> for Rusage {
    fn from(usage: Usage) -> Self {
        Self {
            user_time: usage.cpu.user.into(),
            system_time: usage.cpu.system.into(),
            max_rss_kib: (usage.peak >> 10) as i64,
            minor_faults: usage.minor_faults as i64,
            major_faults: usage.major_faults as i64,
            voluntary_switches: usage.sleeps as i64,
            ..Self::default()
        }
    }
}

impl super::Process {
    /// Like `usage`, with the figures of memory.
    pub fn measured_usage(&self) -> Usage {
        let measured = self.kernel.measure_threads(self.threads().iter().map(Arc::as_ref));
        measured.into_iter().fold(self.usage(), |sum, thread| sum + thread.into())
    }
}

impl Task {
    /// All but the figures of memory, which have to be measured.
    pub fn usage(&self) -> Usage {
        Usage { cpu: self.cpu_time(), sleeps: self.sleeps(), ..Usage::default() }
    }

    /// Keeps an exiting process's figures of memory for its parent, if they are awaited or cheap by comparison.
    pub(super) fn record_memory_use(&self) {
        let is_old = || self.kernel.start_time().saturating_sub(self.start_time) >= MEASURED_AGE;
        let is_awaited = || self.process.parent().is_some_and(|parent| parent.awaits_usage.load(Relaxed));
        if self.is_leader() && (is_old() || is_awaited()) {
            let (used, state) = (Usage::from(self.resident()), &mut *self.process.state.lock());
            state.exited_threads = state.exited_threads + used;
        }
    }
}
