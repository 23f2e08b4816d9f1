//! A process's timers: the three of setitimer(2), POSIX timers, and the one behind `RLIMIT_CPU`.

use super::{Clock, IntervalTimer, Setting};
use crate::base::Charge;
use crate::kernel::prelude::*;
use crate::kernel::task::Process;
use crate::pid::PidNamespace;
use abi::resource::{Resource, UNLIMITED};
use abi::signal::{SigInfo, Signal};
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Default)]
pub struct ProcessTimers(pub(super) Mutex<Timers>);

#[derive(Default)]
pub(super) struct Timers {
    pub interval: [Option<Arc<IntervalTimer>>; 3],
    pub posix: BTreeMap<i32, PosixTimer>,
    pub next_id: i32,
    cpu_limit: Option<Arc<IntervalTimer>>,
}

pub(super) struct PosixTimer {
    pub timer: Arc<IntervalTimer>,
    pub notification: Option<Notification>,
    /// The overrun count of this timer's last dequeued signal, for timer_getoverrun(2).
    pub overruns: i32,
    /// Counts this timer against the sandbox's limit on timers.
    pub _charge: Charge,
}

/// The signal that a POSIX timer sends.
#[derive(Clone)]
pub struct Notification {
    pub signal: Signal,
    /// The signal's `si_value`. `None` means the timer's id.
    pub value: Option<u64>,
    pub thread: Option<Weak<Task>>,
}

impl ProcessTimers {
    pub fn clear(&self) {
        let _old = std::mem::take(&mut *self.0.lock());
    }

    pub fn posix(&self, id: i32) -> SysResult<Arc<IntervalTimer>> {
        self.0.lock().posix.get(&id).map(|entry| entry.timer.clone()).or_errno(EINVAL)
    }

    pub fn overruns(&self, id: i32) -> SysResult<i32> {
        self.0.lock().posix.get(&id).map(|entry| entry.overruns).or_errno(EINVAL)
    }

    /// Called for every dequeued signal. Records the overrun count if a POSIX timer sent it.
    pub fn note_taken(&self, info: &SigInfo) {
        if let Some(id) = info.timer_id() {
            self.0.lock().posix.entry(id).and_modify(|entry| entry.overruns = info.overruns());
        }
    }
}

impl Process {
    fn cpu_clock(self: &Arc<Self>, user_only: bool) -> Clock {
        Clock::Process { process: Arc::downgrade(self), user_only }
    }

    fn timer_that(
        self: &Arc<Self>,
        clock: Clock,
        act: impl Fn(&Self, u64) + Send + Sync + 'static,
    ) -> Arc<IntervalTimer> {
        let process = Arc::downgrade(self);
        IntervalTimer::new(clock, move |expiries| {
            process.upgrade().into_iter().for_each(|process| act(&process, expiries))
        })
    }

    /// `which` is an `ITIMER_*` number.
    pub fn interval_timer(self: &Arc<Self>, which: u32) -> SysResult<Arc<IntervalTimer>> {
        let (clock, signal) = match which {
            0 => (Clock::monotonic(self.kernel), Signal::ALRM),
            1 => (self.cpu_clock(true), Signal::VTALRM),
            2 => (self.cpu_clock(false), Signal::PROF),
            _ => return err(EINVAL),
        };
        let create =
            || self.timer_that(clock, move |process, _| _ = process.send_signal(SigInfo::kernel(signal)));
        Ok(self.timers.0.lock().interval[which as usize].get_or_insert_with(create).clone())
    }

    pub fn create_timer(
        self: &Arc<Self>,
        clock: Clock,
        notification: Option<Notification>,
    ) -> SysResult<i32> {
        let limit = self.limits.read().get(Resource::PendingSignals).soft;
        let timers = &mut *self.timers.0.lock();
        if timers.posix.len() as u64 >= limit {
            return err(EAGAIN);
        }
        let id = (timers.next_id..=i32::MAX)
            .chain(0..)
            .find(|id| !timers.posix.contains_key(id))
            .or_errno(EAGAIN)?;
        timers.posix.insert(id, self.new_posix_timer(id, clock, notification)?);
        timers.next_id = id.checked_add(1).unwrap_or(0);
        Ok(id)
    }

    pub(super) fn new_posix_timer(
        self: &Arc<Self>,
        id: i32,
        clock: Clock,
        notification: Option<Notification>,
    ) -> SysResult<PosixTimer> {
        let (charge, sent) = (self.kernel.posix_timers.charge(1).or_errno(EAGAIN)?, notification.clone());
        let timer = self.timer_that(clock, move |process, expiries| {
            let Some(Notification { signal, value, thread }) = &sent else { return };
            let info = SigInfo::timer(
                *signal,
                id,
                (expiries - 1).try_into().unwrap_or(i32::MAX),
                value.unwrap_or(id as u64),
            );
            let info = SigInfo { padding: crate::kernel::signal::FROM_TIMER, ..info };
            let _ = match thread {
                Some(thread) => thread.upgrade().map_or(Ok(()), |thread| thread.try_send_signal(info)),
                None => process.send_signal(info),
            };
        });
        Ok(PosixTimer { timer, notification, overruns: 0, _charge: charge })
    }

    /// /proc/PID/timers
    pub fn describe_timers(&self, viewer: &PidNamespace) -> String {
        let timers = self.timers.0.lock();
        let describe = |(id, entry): (&i32, &PosixTimer)| {
            let (how, signal, value, thread) = match &entry.notification {
                Some(it) => {
                    ("signal", it.signal.number(), it.value.unwrap_or(*id as u64), it.thread.as_ref())
                }
                None => ("none", 0, 0, None),
            };
            let (kind, target) = match thread {
                Some(thread) => ("tid", thread.upgrade().map_or(0, |thread| thread.tid())),
                None => ("pid", self.pid),
            };
            let (target, clock) = (viewer.show(target), entry.timer.clock.id_for(self));
            format!(
                "ID: {id}\nsignal: {signal}/{value:016x}\nnotify: {how}/{kind}.{target}\nClockID: {clock}\n"
            )
        };
        timers.posix.iter().rev().map(describe).collect()
    }

    pub fn delete_timer(&self, id: i32) -> SysResult<()> {
        self.timers.0.lock().posix.remove(&id).or_errno(EINVAL)?;
        self.state.lock().discard_timer_signals(Some(id));
        Ok(())
    }

    /// For execve(2), which keeps the process's other timers.
    pub fn delete_posix_timers(&self) {
        if !std::mem::take(&mut self.timers.0.lock().posix).is_empty() {
            self.state.lock().discard_timer_signals(None);
        }
    }

    /// Applies `RLIMIT_CPU` as it now stands: `SIGXCPU` each second past the soft limit, death at the hard one.
    pub fn enforce_cpu_limit(self: &Arc<Self>) {
        let limit = self.limits.read().get(Resource::Cpu);
        let timer = (limit.soft != UNLIMITED).then(|| {
            self.timer_that(self.cpu_clock(false), move |process, _| {
                let signal =
                    if process.cpu_total().as_secs() >= limit.hard { Signal::KILL } else { Signal::XCPU };
                let _ = process.send_signal(SigInfo::kernel(signal));
            })
        });
        if let Some(timer) = &timer {
            let value = Duration::from_secs(limit.soft).max(Duration::from_nanos(1));
            timer.set(Setting { value, interval: Duration::from_secs(1) }, true);
        }
        self.timers.0.lock().cpu_limit = timer;
    }
}
