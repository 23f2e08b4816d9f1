//! The network gofer: the way out of the sandbox, and the policy that it enforces.

mod broker;
mod greeting;
mod http;
pub(crate) mod inspect;
mod policy;
mod proxy;
mod resolver;
mod rule;
mod secret;
mod survey;
mod tls;

pub use broker::{Broker, ControlMessage, Published, Settings, Site};
pub use gofer_protocol::net::{
    Assignment, Block, Client, Link, Refusal, Refusals, Route, Topology, dns, event, protocol,
};
pub use http::can_be_masked;
pub use policy::{Policy, Reach};
pub use proxy::Proxies;
pub use resolver::Resolver;
pub use rule::Rule;
pub use secret::{Secret, Vault};
pub use survey::Survey;
