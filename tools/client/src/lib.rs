//! The protocol of a sandbox's supervisor, and a blocking client for it. docs/use/library.md describes both.
//!
//! The modules are declared in layer order, lowest first. Each may use only those before it.
#![forbid(unsafe_code)]

/// Strings that need not be UTF-8.
mod bytes;

/// Why a request failed.
mod error;

/// The requests, results and events, as they are sent.
pub mod protocol;

/// Framing, and the matching of replies to requests.
mod connection;

/// The descriptors that a new process starts with.
mod streams;

/// The output of held processes, and the changes that a watch finds.
mod events;

/// A method for each request.
mod client;

pub use bytes::Bytes;
pub use client::{Client, Download, Files, Held, Process, Upload};
pub use connection::{Pending, receive_frame, send_frame};
pub use error::{Error, ErrorKind, Result};
pub use events::{Change, EventStream, Output, WatchEvent};
pub use oci_spec::runtime::LinuxResources;
pub use streams::{Pipes, Streams};
