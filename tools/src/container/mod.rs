//! Containers: sandboxes that have a name, and that other commands can reach. Nothing here knows of config.json.
//!
//! A container's supervisor writes its state and serves its socket. Every other verb is a client, but for `delete`.

mod client;
pub mod detach;
mod facade;
pub mod hooks;
mod launch;
mod named;
mod record;
mod state;

pub use launch::{Handover, Launch, Mode};
pub use named::run_named;
pub use record::Origin;
pub use state::{Container, possible_roots};
