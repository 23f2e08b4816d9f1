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

/// Versioned files that survive a crash.
pub mod state;

/// The operator's policy, which no request can raise.
pub mod ceiling;

/// What the operator has chosen.
pub mod settings;

/// A running sandbox, as the services below see it.
pub mod sandbox;

/// The proxy to guests' ports.
pub mod ports;

/// Processes and files, as E2B's agent serves them.
pub mod envd;

/// The code interpreter.
pub mod interpreter;

/// What sandboxes start from.
pub mod templates;

/// All that requests share.
pub mod server;

/// The control routes.
mod api;

/// Decides who answers a request, and checks its credentials.
mod router;

/// Accepts connections.
mod listener;

pub use error::{Error, Result, blocking};
pub use listener::run;
pub use sandbox::{Defaults, Ingress, Sandbox};
pub use server::Server;
pub use settings::Settings;
