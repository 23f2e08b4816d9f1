//! The network gofer: it makes every host socket for the sandbox, and enforces the network policy.

mod broker;
mod filter;
mod http;
pub(crate) mod inspect;
mod policy;
mod proxy;
mod resolver;
mod rtnetlink;
mod rule;
mod secret;
mod sniff;
mod tls;

pub use broker::{Broker, ControlMessage, NetnsMode, Published, Settings};
pub use filter::{Filter, HeaderRule};
pub use gofer_protocol::net::{
    Cidr, Client, Interface, InterfaceAddress, Refusal, Refusals, Route, Topology, dns, event, protocol,
};
pub use http::can_be_masked;
pub use policy::{Policy, Reach};
pub use proxy::Proxies;
pub use resolver::Resolver;
pub use rtnetlink::RouteSocket;
pub use rule::Rule;
pub use secret::{PLACEHOLDER_PREFIX, SavedSecrets, Secret, SecretConfig};
