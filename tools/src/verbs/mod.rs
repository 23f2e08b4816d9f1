//! One module a verb. Each `run` returns the exit status.

pub mod completions;
pub mod delete;
pub mod do_command;
pub mod doctor;
pub mod policy;
pub mod review;
pub mod run;
