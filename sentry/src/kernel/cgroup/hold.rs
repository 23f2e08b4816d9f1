//! Keeping a group's tasks from running: for `cgroup.freeze`, and while they have used up `cpu.max`.
//!
//! A frozen task unwinds its wait, as for the sandbox's freezer. A throttled one stops only as it is about to run guest code.

use super::Cgroup;
use crate::kernel::prelude::*;
use crate::kernel::task::{TaskSet, TaskState, WorkFlags};
use std::sync::atomic::Ordering::SeqCst;

impl Cgroup {
    pub(super) fn must_freeze(self: &Arc<Self>) -> bool {
        self.ancestry().any(|group| group.settings().freeze)
    }

    /// Has a member stop or go on, as this group and those above it say. The task set is locked.
    pub(in crate::kernel) fn update_hold(self: &Arc<Self>, task: &Task) {
        let mut wanted = WorkFlags::empty();
        wanted.set(WorkFlags::FROZEN, self.must_freeze());
        wanted.set(WorkFlags::THROTTLED, self.ancestry().any(|it| it.state.lock().meter.is_throttled()));
        if (task.work_flags() & WorkFlags::HELD).bits() != wanted.bits() {
            task.set_work_flags(wanted, true);
            task.set_work_flags(WorkFlags::HELD - wanted, false);
            task.alert();
        }
    }

    pub(super) fn update_holds(&self, task_set: &TaskSet) {
        self.tasks(task_set).for_each(|task| task.process.cgroup().update_hold(task));
    }
}

impl Task {
    /// Whether it runs no more guest code until its group is thawed.
    pub(super) fn is_still(&self) -> bool {
        self.is_exiting() || self.task_state() == TaskState::Exited || self.is_held.load(SeqCst)
    }

    /// Sleeps for as long as one of `holds` is set, or until the sandbox's freezer wants the task.
    pub async fn wait_while_held(&self, holds: WorkFlags) {
        let (mut is_reported, resting) = (false, self.task_state());
        let resting = if resting == TaskState::Running { TaskState::Sleeping } else { resting };
        self.is_held.store(true, SeqCst);
        while self.work_flags().intersects(holds) && !self.is_exiting() && !self.kernel.freezer.is_unwinding()
        {
            let is_frozen = self.work_flags().contains(WorkFlags::FROZEN);
            if is_frozen && !is_reported {
                self.process.cgroup().report_status(self.kernel, &self.kernel.tasks.lock());
            }
            is_reported = is_frozen;
            self.sleep_as(resting).await;
        }
        self.is_held.store(false, SeqCst);
    }
}
