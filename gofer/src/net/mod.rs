//! The way out of the sandbox: the protocol, its client, and the broker with the policy that it enforces.
//!
//! The Sentry uses the protocol, the client, and for a sandbox without a gofer `dns` and `Refusals`. The rest runs
//! in the network gofer, which believes nothing that the Sentry says.

mod block;
mod broker;
mod client;
pub mod dns;
pub mod event;
mod greeting;
mod http;
pub(crate) mod inspect;
mod policy;
pub mod protocol;
mod proxy;
mod refusal;
mod resolver;
mod rule;
mod secret;
mod survey;
mod tls;
mod topology;

pub use block::Block;
pub use broker::{Broker, Order, Published, Settings, Site};
pub use client::Client;
pub use http::can_be_masked;
pub use policy::{Policy, Reach};
pub use proxy::Proxies;
pub use refusal::{Refusal, Refusals};
pub use resolver::Resolver;
pub use rule::Rule;
pub use secret::{Secret, Vault};
pub use survey::Survey;
pub use topology::{Assignment, Link, Route, Topology};
