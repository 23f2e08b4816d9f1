//! Containers: sandboxes that have a name, and that other commands can reach. Nothing here knows of config.json.
//!
//! A container's supervisor writes its state file and serves its socket. Other processes read the one and connect to
//! the other.

mod control;
pub mod hooks;
mod launch;
mod mirror;
mod named;
mod oom_score;
mod record;
mod state;

pub use launch::{Creator, Launch, Mode};
pub use oom_score::OomScore;
pub use record::{OCI_VERSION, Origin};
pub use state::{Container, StateRoot};
