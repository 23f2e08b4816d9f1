//! Threads, processes, groups and sessions, and their lives.
//!
//! Lock order: `Registry`, then one `Process::family` or a group's members, then one `Process::state`, then
//! `Task::signals` and the signal actions. The registry is held for every change of who is related to whom.

mod children;
mod clone;
mod credentials;
mod errand;
mod exit;
mod group;
mod limits;
mod load;
mod pidfd;
mod process;
mod registry;
mod sleep;
mod thread;
mod usage;

pub use children::{Report, Selector, reap_child};
pub use clone::{CloneRequest, Newborn};
pub use credentials::{Credentials, Ids, secure};
pub use group::{ProcessGroup, Session};
pub use limits::Limits;
pub use load::Load;
pub use pidfd::PidFd;
pub use process::{Process, ProcessState};
pub use registry::{FIRST_REUSED_PID, MAX_TASKS, PID_LIMIT, Registry};
pub use sleep::Activity;
pub use thread::{Hooks, Resources, Scheduling, Space, Task};
pub use usage::Usage;
