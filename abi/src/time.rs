//! Clocks and the structures that carry times.

use crate::errno::*;
use std::time::Duration;

pub const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// `USER_HZ`: the unit of `times` and of /proc.
pub const TICKS_PER_SECOND: u64 = 100;

crate::wire_structs! {
    #[derive(Default, PartialOrd, Ord)]
    pub struct Timespec {
        pub seconds: i64,
        pub nanos: i64,
    }

    #[derive(Default)]
    pub struct Timeval {
        pub seconds: i64,
        pub micros: i64,
    }

    #[derive(Default)]
    pub struct Itimerspec {
        pub interval: Timespec,
        pub value: Timespec,
    }

    #[derive(Default)]
    pub struct Itimerval {
        pub interval: Timeval,
        pub value: Timeval,
    }
}

impl Timespec {
    /// `EINVAL` if negative or not normalised. Like Linux, saturates at 292 years.
    pub fn to_duration(self) -> SysResult<Duration> {
        if self.seconds < 0 || !(0..NANOS_PER_SECOND).contains(&self.nanos) {
            return err(EINVAL);
        }
        Ok(Duration::from_nanos(
            self.seconds.saturating_mul(NANOS_PER_SECOND).saturating_add(self.nanos) as u64
        ))
    }
}

impl Timeval {
    /// `EINVAL` if negative or not normalised.
    pub fn to_duration(self) -> SysResult<Duration> {
        Timespec { seconds: self.seconds, nanos: self.micros.checked_mul(1000).or_errno(EINVAL)? }
            .to_duration()
    }
}

impl From<Duration> for Timespec {
    fn from(time: Duration) -> Self {
        Self { seconds: time.as_secs().try_into().unwrap_or(i64::MAX), nanos: time.subsec_nanos().into() }
    }
}

impl From<Duration> for Timeval {
    fn from(time: Duration) -> Self {
        Self { seconds: Timespec::from(time).seconds, micros: time.subsec_micros().into() }
    }
}

/// A duration in `USER_HZ` ticks.
pub fn to_ticks(time: Duration) -> u64 {
    (time.as_millis() / u128::from(1000 / TICKS_PER_SECOND)) as u64
}
