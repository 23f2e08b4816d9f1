//! The protocols between the Sentry and the gofers, and the Sentry's clients. This crate has none of the gofers' server
//! code, so the Sentry cannot call any.
//!
//! Modules are declared lowest first, and each uses only those before it.
#![forbid(unsafe_code)]

/// The framing of messages and descriptors.
pub mod wire;

/// One stream of requests and replies.
pub mod channel;

/// The file gofer's requests and replies.
pub mod files;

/// The Sentry's client of the file gofer.
mod client;

/// The network gofer's protocol and client.
pub mod net;

pub use client::Client;
pub use files::ExportId;
