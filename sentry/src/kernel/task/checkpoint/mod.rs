//! The records of tasks, processes, groups and sessions.
//!
//! Files can lead back to a task or a process, so each is first made empty, and gets its resources later.

mod process;
mod run_state;
mod thread;

pub use process::{RestoreTerminal, StatusRecord};
pub use thread::{ParkedTasks, RestoredTask, RestoredTasks, SavedThread};

use super::{MAX_TASKS, TaskSet};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::pid::PID_LIMIT;
use platform::CpuTime;
use std::time::Duration;

/// In nanoseconds.
#[derive(Serialize, Deserialize)]
pub struct CpuRecord {
    user: u64,
    system: u64,
}

impl From<CpuTime> for CpuRecord {
    fn from(time: CpuTime) -> Self {
        Self { user: nanoseconds(time.user), system: nanoseconds(time.system) }
    }
}

impl From<CpuRecord> for CpuTime {
    fn from(record: CpuRecord) -> Self {
        Self { user: Duration::from_nanos(record.user), system: Duration::from_nanos(record.system) }
    }
}

/// Counts are cut to this, so that adding to them cannot overflow.
const MAX_COUNT: u64 = 1 << 48;

#[derive(Serialize, Deserialize)]
pub struct TaskSetRecord {
    /// Those that have an id in use, zombies included.
    tasks: Vec<Ref>,
    last_pid: Pid,
    has_wrapped: bool,
    forks: u64,
    exited_cpu: CpuRecord,
    exited_switches: u64,
}

impl TaskSet {
    pub fn save(&self, saver: &mut Saver) -> TaskSetRecord {
        TaskSetRecord {
            tasks: self.tasks().map(|task| saver.object(task)).collect(),
            last_pid: self.last_pid,
            has_wrapped: self.has_wrapped,
            forks: self.created,
            exited_cpu: self.departed.0.into(),
            exited_switches: self.departed.1,
        }
    }

    /// Fills the empty set of the loader's kernel.
    pub fn restore(record: TaskSetRecord, loader: &mut Loader) -> Result<()> {
        check(
            record.tasks.len() <= MAX_TASKS && (0..PID_LIMIT).contains(&record.last_pid),
            "the tasks are not valid",
        )?;
        let tasks =
            record.tasks.into_iter().map(|task| loader.object::<Task>(task)).collect::<Result<Vec<_>>>()?;
        let kernel = Kernel::of(loader);
        let mut set = kernel.tasks.lock();
        if let Some(limit) = set.limit.filter(|limit| tasks.len() as u64 > *limit) {
            return Err(Error(format!(
                "the snapshot has {} processes and threads, and --pids is {limit}",
                tasks.len()
            )));
        }
        set.quota.cover(&kernel.budget, tasks.len()).then_some(()).ok_or_else(out_of_memory)?;
        for task in tasks {
            if task.is_leader() {
                task.process.state.lock().leader = Arc::downgrade(&task);
                set.join_group(&task.process, task.process.group());
            }
            check(
                task.tid() > 0 && set.tasks.insert(task.tid(), task).is_none(),
                "a thread id is used twice",
            )?;
        }
        (set.last_pid, set.has_wrapped, set.created) =
            (record.last_pid, record.has_wrapped, record.forks.min(MAX_COUNT));
        // A later pid must not be given out again.
        set.has_wrapped |= set.tasks.last_key_value().is_some_and(|(tid, _)| *tid > record.last_pid.max(1));
        set.departed = (record.exited_cpu.into(), record.exited_switches.min(MAX_COUNT));
        Ok(())
    }
}
