//! The way out of the sandbox: the protocol, its client, and the broker with the policy that it enforces.

mod block;
mod client;
pub mod dns;
pub mod protocol;
mod refusal;
mod topology;

pub use block::Block;
pub use client::Client;
pub use refusal::{Refusal, Refusals};
pub use topology::{Assignment, Link, Route, Topology};
