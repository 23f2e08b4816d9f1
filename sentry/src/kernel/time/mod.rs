//! Clocks and timers. The wall and monotonic clocks are the host's.
//!
//! A timer's callback runs on the monitor, with no lock of the timer's held.

mod clock;
mod interval;
mod process;
mod timerfd;

pub use clock::Clock;
pub use interval::{IntervalTimer, Setting};
pub use process::{Notification, ProcessTimers};
pub use timerfd::TimerFd;

/// The time since boot, as /proc/uptime and sysinfo(2) give it.
pub fn uptime() -> std::time::Duration {
    Clock::Host(rustix::time::ClockId::Boottime).now().unwrap_or_default()
}
