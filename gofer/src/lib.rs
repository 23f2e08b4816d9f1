//! Brokers host files for the Sentry.
#![forbid(unsafe_code)]

/// The Sentry's end of the connection to the file gofer.
pub struct Client;

/// One of the host trees or files that the gofer serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct ExportId(pub u32);
