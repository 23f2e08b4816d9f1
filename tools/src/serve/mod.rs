//! `cloison serve`: a server for E2B's SDKs. docs/use/serve.md describes it.
//!
//! Each sandbox is a detached supervisor, so the server holds nothing that a restart would lose. `Client` blocks, so calls
//! go through `blocking`.
//!
//! The modules are declared lowest first.

/// The error that a request is answered with.
pub mod error;

/// The key, tokens and ids.
pub mod tokens;

/// The server's log.
pub mod logging;

/// What the server has done, for Prometheus.
mod counters;

/// Versioned files that survive a crash.
pub mod state;

/// The operator's policy, which no request can raise.
pub mod ceiling;

/// Signed URLs.
mod signature;

/// The other replicas: where they are, and how to ask them.
pub mod peers;

/// What replicas keep in the registry.
pub mod registry;

/// What the operator has chosen.
pub mod settings;

/// A running sandbox, as the services below see it.
pub mod sandbox;

/// What every proxy does to a request and its reply.
mod relay;

/// The proxy to guests' ports.
pub mod ports;

/// Processes and files, as E2B's agent serves them.
pub mod envd;

/// The code interpreter.
pub mod interpreter;

/// What sandboxes start from.
pub mod templates;

/// A sandbox's network settings.
mod network;

/// What the server stores of a sandbox.
mod record;

/// The recent samples of what a sandbox uses.
mod usage;

/// Starts the sandboxes' supervisors, and notices their ends.
mod supervisors;

/// One sandbox, from its creation through its pauses to its end.
mod lifecycle;

/// All of the server's sandboxes.
mod sandboxes;

/// All that requests share.
pub mod server;

/// The control routes.
mod api;

/// Which sandbox a request is for.
mod target;

/// The server as one of several replicas.
mod replicas;

/// Decides who answers a request, and checks its credentials.
mod router;

/// Accepts connections.
mod listener;

pub use error::{Error, Result, blocking};
pub use listener::{Listeners, load_tls, run};
pub use sandbox::{Defaults, Ingress, Sandbox};
pub use server::Server;
pub use settings::Settings;
