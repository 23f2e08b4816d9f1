//! A one-shot or periodic timer on any clock.

use super::Clock;
use crate::kernel::prelude::*;
use abi::time::Itimerspec;
use platform::runtime::Timer;
use std::time::Duration;

/// Expiries that come faster than this are reported together.
const SHORTEST_WAKE_UP: Duration = Duration::from_micros(100);

/// A value of zero means disarmed; an interval of zero, one shot.
#[derive(Clone, Copy, Default)]
pub struct Setting {
    pub value: Duration,
    pub interval: Duration,
}

impl TryFrom<Itimerspec> for Setting {
    type Error = Errno;
    fn try_from(times: Itimerspec) -> SysResult<Self> {
        Ok(Self { value: times.value.to_duration()?, interval: times.interval.to_duration()? })
    }
}

impl From<Setting> for Itimerspec {
    fn from(setting: Setting) -> Self {
        Self { value: setting.value.into(), interval: setting.interval.into() }
    }
}

pub struct IntervalTimer {
    pub(super) clock: Clock,
    pub(super) state: Mutex<State>,
    /// Called with the number of expiries since its last call.
    on_expiry: Box<dyn Fn(u64) + Send + Sync>,
}

#[derive(Default)]
pub(super) struct State {
    pub due: Option<Duration>,
    pub interval: Duration,
    pub is_absolute: bool,
    pub wake_up: Option<Timer>,
}

impl IntervalTimer {
    pub fn new(clock: Clock, on_expiry: impl Fn(u64) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { clock, state: Mutex::default(), on_expiry: Box::new(on_expiry) })
    }

    pub fn get(self: &Arc<Self>) -> Setting {
        let (now, state) = (self.process_expirations(), self.state.lock());
        let remaining = state.due.map(|due| due.saturating_sub(now).max(Duration::from_nanos(1)));
        Setting { value: remaining.unwrap_or_default(), interval: state.interval }
    }

    /// Returns the previous setting.
    pub fn set(self: &Arc<Self>, setting: Setting, absolute: bool) -> Setting {
        let old = self.get();
        let start = if absolute { Duration::ZERO } else { self.clock.now().unwrap_or_default() };
        let due = (!setting.value.is_zero()).then(|| start.saturating_add(setting.value));
        *self.state.lock() = State { due, interval: setting.interval, is_absolute: absolute, wake_up: None };
        self.process_expirations();
        old
    }

    /// Calls `on_expiry` for the expiries that are due, and schedules a wake-up for the next. Returns the clock's time.
    pub fn process_expirations(self: &Arc<Self>) -> Duration {
        let Ok(now) = self.clock.now() else { return Duration::ZERO };
        let mut state = self.state.lock();
        let mut expiries = 0;
        if let Some(late) = state.due.and_then(|due| now.checked_sub(due)) {
            let (late, interval) = (late.as_nanos(), state.interval.as_nanos());
            expiries = late.checked_div(interval).map_or(1, |missed| missed as u64 + 1);
            state.due = late
                .checked_rem(interval)
                .map(|into| now.saturating_add(Duration::from_nanos((interval - into) as u64)));
            state.wake_up = None;
        }
        if let (Some(due), None) = (state.due, &state.wake_up) {
            let (timer, shortest) =
                (Arc::downgrade(self), if expiries > 0 { SHORTEST_WAKE_UP } else { Duration::ZERO });
            state.wake_up =
                Some(Timer::new(self.clock.next_check(due.saturating_sub(now).max(shortest)), move || {
                    if let Some(timer) = timer.upgrade() {
                        timer.state.lock().wake_up = None;
                        timer.process_expirations();
                    }
                }));
        }
        drop(state);
        if expiries > 0 {
            (self.on_expiry)(expiries);
        }
        now
    }
}
