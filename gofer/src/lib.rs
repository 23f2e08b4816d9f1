//! The gofers: the brokers of host files and of host sockets, with the policy that each enforces. They believe nothing
//! that the Sentry says.
//!
//! The file gofer keeps no handles. A request names its file by export, path and identity, so its descriptors do not grow
//! with the files that a guest touches, and every rule is checked at each use.
//!
//! Modules are declared lowest first, and each uses only those before it.
#![forbid(unsafe_code)]

use gofer_protocol::channel;
pub use gofer_protocol::{Client, ExportId, files as protocol, wire};

/// Git's formats, and which changes to them are safe. No I/O.
pub mod git;

/// The file gofer.
mod files;

/// The network gofer.
pub mod net;

/// What must hold of each parser, for the fuzzers.
#[doc(hidden)]
pub mod properties;

pub use files::{
    Action, CopyAccess, Event, Export, KeptAccess, Owners, Server, ServerPolicy, Xattrs, git_guard, layer,
    rules,
};
