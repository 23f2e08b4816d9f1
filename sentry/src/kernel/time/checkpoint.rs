//! The records of timers. A restored kernel's monotonic and CPU clocks go on from where they were, and the wall clock does not.

use super::interval::State;
use super::process::PosixTimer;
use super::{Clock, IntervalTimer, Notification, TimerFd};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::kernel::signal::restore_signal;
use crate::kernel::task::Process;
use rustix::time::ClockId;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ClockRecord {
    /// A `clockid_t`.
    System(u32),
    /// These have `None` for a process or a thread that is gone.
    Process {
        process: Option<Ref>,
        user_only: bool,
    },
    Thread {
        task: Option<Ref>,
        user_only: bool,
    },
}

impl ClockRecord {
    fn new(clock: &Clock, saver: &mut Saver) -> Self {
        match clock {
            Clock::Host(id, _) => Self::System(*id as u32),
            Clock::Process { process, user_only } => {
                Self::Process { process: saver.weak(process), user_only: *user_only }
            }
            Clock::Thread { task, user_only } => {
                Self::Thread { task: saver.weak(task), user_only: *user_only }
            }
        }
    }

    fn restore(self, loader: &mut Loader) -> Result<Clock> {
        Ok(match self {
            Self::System(id) => {
                let ids = [ClockId::Realtime, ClockId::Monotonic, ClockId::Boottime, ClockId::Tai];
                let id = ids.into_iter().find(|known| *known as u32 == id);
                Clock::of_host(Kernel::of(loader), id.ok_or_else(|| damaged("a timer's clock is not valid"))?)
            }
            Self::Process { process, user_only } => {
                Clock::Process { process: loader.weak(process)?, user_only }
            }
            Self::Thread { task, user_only } => Clock::Thread { task: loader.weak(task)?, user_only },
        })
    }
}

#[derive(Serialize, Deserialize)]
struct SettingRecord {
    /// The time on its clock.
    due: Option<Duration>,
    interval: Duration,
    /// For a relative timer on a wall clock, which must not notice that clock jump: the time at the save.
    saved_at: Option<Duration>,
}

impl IntervalTimer {
    fn save(&self) -> SettingRecord {
        let is_wall = matches!(self.clock, Clock::Host(ClockId::Realtime | ClockId::Tai, _));
        let (now, state) = (is_wall.then(|| self.clock.now().ok()).flatten(), self.state.lock());
        SettingRecord {
            due: state.due,
            interval: state.interval,
            saved_at: now.filter(|_| !state.is_absolute),
        }
    }

    fn restore(
        self: &Arc<Self>,
        SettingRecord { due, interval, saved_at }: SettingRecord,
        loader: &mut Loader,
    ) {
        let timer = self.clone();
        loader.when_clocks_start(move |_, _| {
            let now = || timer.clock.now().unwrap_or_default();
            let due =
                due.map(|due| saved_at.map_or(due, |then| now().saturating_add(due.saturating_sub(then))));
            *timer.state.lock() = State { due, interval, is_absolute: saved_at.is_none(), wake_up: None };
            timer.process_expirations();
        });
    }
}

#[derive(Serialize, Deserialize)]
pub struct TimersRecord {
    /// By their `ITIMER_*` numbers.
    itimers: [Option<SettingRecord>; 3],
    posix: Vec<PosixTimerRecord>,
    next_id: i32,
}

#[derive(Serialize, Deserialize)]
struct PosixTimerRecord {
    id: i32,
    clock: ClockRecord,
    setting: SettingRecord,
    overruns: i32,
    /// `None` if it sends nothing.
    signal: Option<i32>,
    value: Option<u64>,
    thread: Option<Ref>,
}

impl Process {
    pub(in crate::kernel) fn save_timers(&self, saver: &mut Saver) -> TimersRecord {
        let timers = self.timers.0.lock();
        let save_posix = |(id, PosixTimer { timer, overruns, notification, .. }): (&i32, &PosixTimer)| {
            let thread = notification.as_ref().and_then(|it| it.thread.as_ref()).map(|it| saver.weak(it));
            PosixTimerRecord {
                id: *id,
                clock: ClockRecord::new(&timer.clock, saver),
                setting: timer.save(),
                overruns: *overruns,
                signal: notification.as_ref().filter(|_| thread != Some(None)).map(|it| it.signal.number()),
                value: notification.as_ref().and_then(|it| it.value),
                thread: thread.flatten(),
            }
        };
        TimersRecord {
            posix: timers.posix.iter().map(save_posix).collect(),
            itimers: timers.interval.each_ref().map(|timer| timer.as_ref().map(|timer| timer.save())),
            next_id: timers.next_id,
        }
    }

    pub(in crate::kernel) fn restore_timers(
        self: &Arc<Self>,
        record: TimersRecord,
        loader: &mut Loader,
    ) -> Result<()> {
        for (which, setting) in (0..).zip(record.itimers).filter_map(|(which, it)| Some((which, it?))) {
            self.interval_timer(which)?.restore(setting, loader);
        }
        for PosixTimerRecord { id, clock, setting, overruns, signal, value, thread } in record.posix {
            let thread = loader.optional::<Task>(thread)?.as_ref().map(Arc::downgrade);
            let notification =
                signal.map(restore_signal).transpose()?.map(|signal| Notification { signal, value, thread });
            let entry = self
                .new_posix_timer(id, clock.restore(loader)?, notification)
                .map_err(|_| out_of_memory())?;
            entry.timer.restore(setting, loader);
            self.timers.0.lock().posix.insert(id, PosixTimer { overruns, ..entry });
        }
        self.timers.0.lock().next_id = record.next_id.max(0);
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct TimerFdRecord {
    clock: ClockRecord,
    setting: SettingRecord,
    ticks: u64,
}

impl TimerFd {
    pub const KIND: &str = "timerfd";

    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let clock = ClockRecord::new(&self.timer.clock, saver);
        saver.record(
            Self::KIND,
            &TimerFdRecord { clock, setting: self.timer.save(), ticks: self.unread.load(Relaxed) },
        )
    }

    pub fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        let TimerFdRecord { clock, setting, ticks } = loader.record(number, Self::KIND)?;
        let file = Self::new(clock.restore(loader)?);
        file.unread.store(ticks, Relaxed);
        file.timer.restore(setting, loader);
        Ok(file)
    }
}
