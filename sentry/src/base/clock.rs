//! The host's clocks.

use rustix::time::ClockId;
use std::time::Duration;

pub fn host_time(id: ClockId) -> Duration {
    let now = rustix::time::clock_gettime(id);
    Duration::new(now.tv_sec.max(0) as u64, now.tv_nsec as u32)
}

/// The wall clock at the resolution of a tick, as file times use it.
pub fn file_time() -> abi::time::Timespec {
    host_time(ClockId::RealtimeCoarse).into()
}
