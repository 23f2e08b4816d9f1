//! Enforces `cpu.max` and `memory.max`. The host schedules and pages guests, so the kernel samples what they have used.

use super::{Cgroup, EventFile};
use crate::base::Notify;
use crate::kernel::prelude::*;
use crate::kernel::task::Process;
use abi::process::WaitStatus;
use abi::signal::Signal;
use hashbrown::HashSet;
use platform::runtime::{self, Instant, Timer};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// In microseconds.
pub const DEFAULT_PERIOD: u64 = 100_000;
/// The time between samples while a limited group runs, and while all are asleep.
const BUSY_INTERVAL: Duration = Duration::from_millis(10);
const IDLE_INTERVAL: Duration = Duration::from_millis(50);
/// Sampling may take one part in this many of a core, which lengthens the interval up to a point.
const DUTY: u32 = 10;
const MAX_INTERVAL: Duration = Duration::from_millis(250);
/// An `oom_score_adj` that exempts a process.
const NEVER_KILLED: i32 = -1000;

/// The CPU time that may be used in each period, in microseconds.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Bandwidth {
    pub quota: Option<u64>,
    pub period: u64,
}

impl Default for Bandwidth {
    fn default() -> Self {
        Self { quota: None, period: DEFAULT_PERIOD }
    }
}

impl Bandwidth {
    pub fn is_valid(self) -> bool {
        (1000..=1_000_000).contains(&self.period) && self.quota.is_none_or(|it| (1000..1 << 44).contains(&it))
    }
}

#[derive(Default)]
pub(super) struct Meter {
    /// The time of the last sample, and the CPU time that had been used by then.
    last: Option<(Instant, Duration)>,
    /// Microseconds that were used beyond the quota. It is negative by up to one period's quota, as it is at first.
    debt: Option<f64>,
}

impl Meter {
    pub fn is_throttled(&self) -> bool {
        self.debt.is_some_and(|debt| debt > 0.0)
    }
}

impl Kernel {
    /// Starts to sample, if this group or one above it has a limit. The task set is locked.
    pub(super) fn monitor_cgroups(&'static self, group: &Arc<Cgroup>) {
        if group.ancestry().any(|it| it.is_limited()) && !self.cgroups.is_monitored.swap(true, Relaxed) {
            runtime::spawn(self.monitor());
        }
    }

    /// The groups that have a limit and a process. If there is none, the monitor is to end.
    fn limited_cgroups(&self) -> Option<Vec<Arc<Cgroup>>> {
        let (task_set, mut seen, mut found) = (self.tasks.lock(), HashSet::new(), Vec::new());
        for group in self.cgroups.root.living(&task_set).map(|process| process.cgroup()) {
            found.extend(
                group.ancestry().take_while(|it| seen.insert(it.id)).filter(|it| it.is_limited()).cloned(),
            );
        }
        self.cgroups.is_monitored.store(!found.is_empty(), Relaxed);
        Some(found).filter(|found| !found.is_empty())
    }

    async fn monitor(&'static self) {
        while let Some(groups) = self.limited_cgroups() {
            let (start, mut interval) = (Instant::now(), IDLE_INTERVAL);
            for group in groups.iter().filter(|_| !self.freezer.is_active()) {
                if group.meter_cpu(self) {
                    group.limit_memory(self);
                    interval = BUSY_INTERVAL;
                }
            }
            let (alarm, spent) = (Arc::<Notify>::default(), Instant::now().0.saturating_sub(start.0));
            let (due, bell) = (Instant::after(interval.max(MAX_INTERVAL.min(spent * DUTY))), alarm.clone());
            let _timer = Timer::new(due, move || bell.wake());
            alarm.notified().await;
        }
    }
}

impl Cgroup {
    fn is_limited(&self) -> bool {
        let settings = self.settings();
        settings.cpu_max.quota.or(settings.memory_max).is_some()
    }

    /// Throttles the group or lets it go on. Returns whether it has run since the last sample, or is waiting to.
    fn meter_cpu(&self, kernel: &Kernel) -> bool {
        let task_set = kernel.tasks.lock();
        let (now, used) = (Instant::now(), self.cpu_time(&task_set).total());
        let mut state = self.state.lock();
        let Some((then, used_then)) = state.meter.last.replace((now, used)) else { return true };
        let (elapsed, ran) = (now.0.saturating_sub(then.0), used.saturating_sub(used_then));
        let was_throttled = state.meter.is_throttled();
        if let Bandwidth { quota: Some(quota), period } = state.settings.cpu_max {
            let earned = elapsed.as_micros() as f64 * quota as f64 / period as f64;
            let least = -(quota as f64);
            state.meter.debt =
                Some((state.meter.debt.unwrap_or(least) + ran.as_micros() as f64 - earned).max(least));
        }
        let (is_throttled, counts) = (state.meter.is_throttled(), &mut state.counts);
        if was_throttled {
            counts.throttled_microseconds =
                counts.throttled_microseconds.saturating_add(elapsed.as_micros() as u64);
        } else if is_throttled {
            counts.throttles = counts.throttles.saturating_add(1);
        }
        drop(state);
        if is_throttled != was_throttled {
            self.update_holds(&task_set);
        }
        was_throttled || !ran.is_zero()
    }

    /// A thread of each address space here and below, unless it is exiting.
    fn address_spaces(&self, kernel: &Kernel) -> Vec<Arc<Task>> {
        let mut seen = HashSet::new();
        let is_new = |task: &&Arc<Task>| {
            !task.is_exiting() && task.with_space(|_, memory| seen.insert(memory.id)).unwrap_or(false)
        };
        self.tasks(&kernel.tasks.lock()).filter(is_new).cloned().collect()
    }

    /// The bytes of private memory here and below.
    pub fn memory_use(&self, kernel: &Kernel) -> u64 {
        self.address_spaces(kernel).iter().map(|task| task.proportional_private_memory()).sum()
    }

    /// Kills the largest process if the group is over `memory.max`.
    fn limit_memory(self: &Arc<Self>, kernel: &Kernel) {
        let Some(limit) = self.settings().memory_max else { return };
        let tasks = self.address_spaces(kernel);
        // This figure is cheap, but too high while forks share pages.
        if kernel.private_memory(&tasks) <= limit {
            return;
        }
        let sizes = Vec::from_iter(tasks.iter().map(|it| (&it.process, it.proportional_private_memory())));
        if sizes.iter().map(|(_, size)| size).sum::<u64>() <= limit || kernel.freezer.is_active() {
            return;
        }
        let adjustment = |process: &Process| process.oom_score_adjustment.load(Relaxed);
        let candidates = sizes.into_iter().filter(|(process, _)| adjustment(process) != NEVER_KILLED);
        let score = |(process, size): &(&Arc<Process>, u64)| {
            i128::from(*size) + i128::from(adjustment(process)) * i128::from(limit / 1000)
        };
        let Some((victim, _)) = candidates.max_by_key(score) else { return };
        let (task_set, home) = (kernel.tasks.lock(), victim.cgroup());
        if !home.is_within(self) {
            return;
        }
        self.count(kernel, EventFile::Memory, |counts| &mut counts.ooms);
        let whole = home.ancestry().filter(|it| it.is_within(self) && it.settings().memory_oom_group).last();
        whole.inspect(|group| group.count(kernel, EventFile::Memory, |counts| &mut counts.oom_group_kills));
        let victims = whole.map_or(vec![victim], |group| group.living(&task_set).collect());
        for process in victims.into_iter().filter(|process| adjustment(process) != NEVER_KILLED) {
            process.cgroup().count(kernel, EventFile::Memory, |counts| &mut counts.oom_kills);
            process.state.lock().begin_exit(WaitStatus::Killed(Signal::KILL));
        }
    }
}
