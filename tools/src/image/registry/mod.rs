//! Registries, by the OCI distribution specification. The modules are declared lowest first.

mod url;

mod settings;

mod http;

mod auth;

mod repository;

mod pull;
mod push;

mod artifacts;

pub use artifacts::{Artifact, Artifacts};
pub use pull::pull;
pub use push::push;
