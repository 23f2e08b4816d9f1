//! Threads, processes, process groups and sessions, and their lifecycles.
//!
//! Lock order: `TaskSet`, then one `Process::relations` or a group's members, then one `Process::state`, then
//! `Task::signals` and the signal actions. The task set is held for every change to the process tree.

mod access;
mod caller;
mod checkpoint;
mod children;
mod clone;
mod exec;
mod exit;
mod group;
mod limits;
mod load;
mod pidfd;
mod process;
mod run_state;
mod sleep;
mod task_set;
mod task_work;
mod thread;
mod usage;

pub use checkpoint::{
    CpuRecord, ParkedTasks, RestoreTerminal, RestoredTask, RestoredTasks, SavedThread, StatusRecord,
    TaskSetRecord,
};
pub use children::{Report, Selector, reap_child};
pub use clone::{CloneRequest, NewTask, VforkWait};
pub use exec::Binprm;
pub use group::{ControllingTerminal, ProcessGroup, Session};
pub use limits::Limits;
pub use load::Load;
pub use pidfd::PidFd;
pub use process::{Process, ProcessState};
pub use run_state::{RunState, Syscall, SyscallWork, Unwound};
pub use sleep::TaskState;
pub use task_set::{MAX_TASKS, TaskSet};
pub use thread::{AddressSpace, DEFAULT_TIMER_SLACK, Resources, Scheduling, Task, WorkFlags};
pub use usage::Usage;
