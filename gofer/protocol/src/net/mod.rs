//! The network gofer's protocol, and the Sentry's client of it. A sandbox without that gofer uses `dns` and `Refusals` itself.

mod block;
mod client;
pub mod dns;
pub mod event;
pub mod protocol;
mod refusal;
mod topology;

pub use block::Cidr;
pub use client::Client;
pub use refusal::{Refusal, Refusals};
pub use topology::{Interface, InterfaceAddress, Route, Topology};
