//! One module a verb. Each `run` returns the exit status.

pub mod audit;
pub mod build;
pub mod checkpoint;
pub mod completions;
pub mod cp;
pub mod create;
pub mod delete;
pub mod do_command;
pub mod doctor;
pub mod events;
pub mod exec;
pub mod features;
pub mod fork;
pub mod image;
pub mod install;
pub mod kill;
pub mod list;
pub mod mcp;
mod output;
pub mod pause;
pub mod policy;
pub mod ps;
pub mod quarantine;
pub mod review;
pub mod reviews;
pub mod run;
pub mod serve;
pub mod snapshot;
pub mod spec;
pub mod start;
pub mod supervise;
pub mod update;
pub mod verify;

#[derive(clap::Args)]
pub struct Target {
    /// The container
    id: String,
}
