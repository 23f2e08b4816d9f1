//! Clocks and timers. The wall and monotonic clocks are the host's, plus `config::ClockOffsets`.
//!
//! A timer's callback runs on the monitor thread, with none of the timer's locks held.

mod checkpoint;
mod clock;
mod interval;
mod process;
mod timerfd;

pub use checkpoint::TimersRecord;
pub use clock::Clock;
pub use interval::{IntervalTimer, Setting};
pub use process::{Notification, ProcessTimers};
pub use timerfd::TimerFd;

use crate::kernel::prelude::*;
use rustix::time::ClockId;
use std::time::Duration;

impl Kernel {
    /// The time since boot, as /proc/uptime and sysinfo(2) give it.
    pub fn uptime(&'static self) -> Duration {
        Clock::of_host(self, ClockId::Boottime).now().unwrap_or_default()
    }

    /// The clock of `Task::start_time`.
    pub(super) fn start_time(&self) -> Duration {
        crate::base::clock::shift(
            platform::runtime::Instant::now().0,
            self.clock_offsets.of(ClockId::Boottime),
        )
    }

    /// No guest may have run yet.
    pub fn set_clock_offsets(&self, offsets: crate::config::ClockOffsets) {
        self.clock_offsets.set(offsets);
        for id in [ClockId::Monotonic, ClockId::MonotonicRaw, ClockId::MonotonicCoarse, ClockId::Boottime] {
            self.platform.set_clock_offset(id, self.clock_offsets.of(id));
        }
    }
}
