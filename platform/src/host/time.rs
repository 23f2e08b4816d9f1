//! The host's monotonic clock.

use rustix::time::ClockId;
use std::time::Duration;

/// A reading of the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub Duration);

impl Instant {
    pub fn now() -> Self {
        let now = rustix::time::clock_gettime(ClockId::Monotonic);
        Self(Duration::new(now.tv_sec as u64, now.tv_nsec as u32))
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
