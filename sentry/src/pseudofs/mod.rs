//! The file systems whose files are generated as they are read.

pub mod cgroup;
pub mod proc;
mod synthetic;
pub mod sys;
