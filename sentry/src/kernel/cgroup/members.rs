//! The processes of a group: moving them, counting them, and what they have used.

use super::{Cgroup, EventFile};
use crate::kernel::prelude::*;
use crate::kernel::task::{Process, TaskSet};
use abi::process::WaitStatus;
use abi::signal::Signal;
use platform::CpuTime;

#[derive(Clone)]
pub struct Membership {
    pub(super) group: Arc<Cgroup>,
    /// How much of the process's CPU time was used elsewhere, or is counted as departed.
    pub(super) settled: CpuTime,
}

/// What `cgroup.events` says.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Status {
    pub is_populated: bool,
    pub is_frozen: bool,
}

impl From<Arc<Cgroup>> for Membership {
    fn from(group: Arc<Cgroup>) -> Self {
        Self { group, settled: CpuTime::default() }
    }
}

fn since(earlier: CpuTime, now: CpuTime) -> CpuTime {
    CpuTime { user: now.user.saturating_sub(earlier.user), system: now.system.saturating_sub(earlier.system) }
}

impl Process {
    pub fn cgroup(&self) -> Arc<Cgroup> {
        self.membership.lock().group.clone()
    }

    /// Adds the CPU time that it has used in its group to the group's own count.
    fn settle(&self) {
        let used = self.usage().cpu;
        let Membership { group, settled } = self.membership.lock().clone();
        self.membership.lock().settled = used;
        for group in group.ancestry() {
            let departed = &mut group.state.lock().departed;
            *departed = *departed + since(settled, used);
        }
    }

    /// It has just become a zombie.
    pub(in crate::kernel) fn leave_cgroup(&self, task_set: &TaskSet) {
        let group = self.cgroup();
        if !group.is_root() {
            self.settle();
            group.report_status(self.kernel, task_set);
        }
    }
}

impl Cgroup {
    /// The threads here and below, with the zombies.
    pub fn tasks<'a>(&'a self, task_set: &'a TaskSet) -> impl Iterator<Item = &'a Arc<Task>> {
        task_set.tasks().filter(|task| task.process.cgroup().is_within(self))
    }

    /// The processes here and below that have not ended.
    pub fn living<'a>(&'a self, task_set: &'a TaskSet) -> impl Iterator<Item = &'a Arc<Process>> {
        task_set.processes().filter(|it| it.cgroup().is_within(self) && it.exit_status().is_none())
    }

    pub fn status(self: &Arc<Self>, task_set: &TaskSet) -> Status {
        Status {
            is_populated: self.living(task_set).next().is_some(),
            is_frozen: self.must_freeze() && self.tasks(task_set).all(|task| task.is_still()),
        }
    }

    /// Tells the watchers of `cgroup.events`, here and above, if it has changed.
    pub(in crate::kernel) fn report_status(self: &Arc<Self>, kernel: &Kernel, task_set: &TaskSet) {
        for group in self.ancestry().filter(|group| !group.is_root()) {
            let status = group.status(task_set);
            if std::mem::replace(&mut group.state.lock().reported, status) != status {
                group.announce(kernel, EventFile::Cgroup);
            }
        }
    }

    /// The CPU time that has been used here and below.
    pub fn cpu_time(&self, task_set: &TaskSet) -> CpuTime {
        if self.is_root() {
            return task_set.cpu_time();
        }
        let departed = self.state.lock().departed;
        self.living(task_set).fold(departed, |sum, process| {
            let settled = process.membership.lock().settled;
            sum + since(settled, process.usage().cpu)
        })
    }

    /// Whether it may hold processes. The task set is locked.
    pub(in crate::kernel) fn check_destination(&self) -> SysResult<()> {
        match &*self.state.lock() {
            state if state.is_removed => err(ENODEV),
            state if !state.subtree_control.is_empty() && !self.is_root() => err(EBUSY),
            _ => Ok(()),
        }
    }

    /// Applies `pids.max` to a new task.
    pub(in crate::kernel) fn make_room(
        self: &Arc<Self>,
        kernel: &Kernel,
        task_set: &TaskSet,
    ) -> SysResult<()> {
        let is_full = |group: &&Arc<Self>| {
            let is_reached = |most| task_set.tasks().len() >= most && group.tasks(task_set).count() >= most;
            !group.is_root() && group.settings().pids_max.is_some_and(|most| is_reached(most as usize))
        };
        let Some(full) = self.ancestry().find(is_full) else { return Ok(()) };
        full.count(kernel, EventFile::Pids, |counts| &mut counts.refused_forks);
        err(EAGAIN)
    }

    /// A process has come here from another group, or has been made here by a process of another.
    pub(in crate::kernel) fn note_arrival(self: &Arc<Self>, kernel: &'static Kernel, task_set: &TaskSet) {
        self.report_status(kernel, task_set);
        kernel.monitor_cgroups(self);
    }

    /// Moves a process here, if `check` accepts the group that it is in.
    pub fn admit(
        self: &Arc<Self>,
        process: &Process,
        check: impl FnOnce(&Arc<Self>) -> SysResult<()>,
    ) -> SysResult<()> {
        let (task_set, old) = (process.kernel.tasks.lock(), process.cgroup());
        check(&old)?;
        self.check_destination()?;
        if process.exit_status().is_none() {
            process.settle();
            process.membership.lock().group = self.clone();
            process.threads().iter().for_each(|task| self.update_hold(task));
            old.report_status(process.kernel, &task_set);
            self.note_arrival(process.kernel, &task_set);
        }
        Ok(())
    }

    /// Kills every process here and below. None can fork meanwhile.
    pub fn kill(&self, task_set: &TaskSet) {
        for process in self.living(task_set) {
            process.state.lock().begin_exit(WaitStatus::Killed(Signal::KILL));
        }
    }
}
