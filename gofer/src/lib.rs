//! Brokers host files, and in `net` host sockets, for the Sentry: the protocol, its client, and the server with the policy it enforces.
//!
//! The server keeps no handles. A request names its file by export, path and identity, so the server's
//! descriptors do not grow with the files that a guest touches, and every rule is checked at each use.
#![forbid(unsafe_code)]

mod channel;
mod client;
mod files;
pub mod git;
pub mod net;
#[doc(hidden)]
pub mod properties;
pub mod protocol;
pub mod wire;

pub use client::Client;
pub use files::{Act, Event, Export, Oversight, Owners, Server, Xattrs, guard_git, layer, rules};

/// One of the host trees or files that the gofer serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct ExportId(pub u32);
