//! The host's clocks, and the offsets that are added to them for guests. Timers and deadlines are in the host's time.

use crate::config::ClockOffsets;
use rustix::time::ClockId;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

pub fn host_time(id: ClockId) -> Duration {
    let now = rustix::time::clock_gettime(id);
    Duration::new(now.tv_sec.max(0) as u64, now.tv_nsec as u32)
}

/// The wall clock at the resolution of a tick, as file times use it.
pub fn file_time() -> abi::time::Timespec {
    host_time(ClockId::RealtimeCoarse).into()
}

/// A kernel's `ClockOffsets`. They change only before any guest runs.
#[derive(Default)]
pub struct Offsets {
    monotonic: AtomicI64,
    monotonic_raw: AtomicI64,
    boottime: AtomicI64,
}

impl Offsets {
    pub fn set(&self, offsets: ClockOffsets) {
        self.monotonic.store(offsets.monotonic, Relaxed);
        self.monotonic_raw.store(offsets.monotonic_raw, Relaxed);
        self.boottime.store(offsets.boottime, Relaxed);
    }

    /// In nanoseconds.
    pub fn of(&self, id: ClockId) -> i64 {
        match id {
            ClockId::Monotonic | ClockId::MonotonicCoarse => self.monotonic.load(Relaxed),
            ClockId::MonotonicRaw => self.monotonic_raw.load(Relaxed),
            ClockId::Boottime => self.boottime.load(Relaxed),
            _ => 0,
        }
    }
}

/// Adds a signed offset to `time`, saturating at zero.
pub fn shift(time: Duration, nanoseconds: i64) -> Duration {
    let distance = Duration::from_nanos(nanoseconds.unsigned_abs());
    if nanoseconds < 0 { time.saturating_sub(distance) } else { time.saturating_add(distance) }
}
