//! Clocks and timers.

/// The wall clock at the resolution of a tick, as file times use it.
pub fn file_time() -> abi::time::Timespec {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    abi::time::Timespec { seconds: now.tv_sec, nanos: now.tv_nsec }
}
