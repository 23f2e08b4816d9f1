//! Runs programs on a kernel of their own.
//!
//! A `Policy` or an OCI bundle becomes a `Plan`. A supervisor process starts the gofers and the Sentry for it, each of
//! which jails itself, and then serves the sandbox's clients.
//!
//! Another program fills a [`Policy`], starts it with a [`Launcher`], and drives it with a [`client::Client`].
//!
//! The modules are declared in layer order, lowest first. Each may use only those before it.

/// The error that names a cause and carries an exit status.
pub mod failure;

/// Escaping, timestamps and digests.
mod text;

/// The transcript of messages for the user, and the relay of jailed processes' messages.
mod messages;

/// Facts about the host and this process: limits, privileges, directories and signals.
mod host;

/// Tar streams of the host's files.
mod archive;

/// What a sandbox is granted, as plain data.
pub mod policy;

/// Snapshots as files: the store, export and import.
pub mod snapshot;

/// Everything that is decided about a sandbox before it starts.
mod plan;

/// Namespaces, mounts, capabilities, Landlock and seccomp for the Sentry and the gofers.
mod jail;

/// OCI images: the store, registries and archives.
mod image;

/// A sandbox's cgroup on the host.
mod cgroup;

/// Git repositories on the host, before and after a guest has used them.
mod git;

/// Changes that wait in a copy-on-write layer until they are applied.
mod review;

/// The audit log.
mod audit;

/// The report of files that are lost when a sandbox ends.
mod unsaved;

/// The messages between the supervisor and the processes that it starts.
mod control;

/// The main functions of the Sentry's and the gofers' processes.
mod roles;

/// Connects a guest process to a host process's streams, terminal and signals.
mod proxy;

/// Starts a sandbox, serves its clients and ends it.
mod supervisor;

/// Sandboxes that have a name and a state directory.
mod container;

/// Turns a policy into a plan.
mod planner;

/// Turns an OCI bundle into a plan.
mod oci;

/// Starts sandboxes for another program, and finds them again.
mod launcher;

/// Builds an image from a Dockerfile.
mod build;

/// A server for E2B's SDKs.
mod serve;

/// A server for clients of the Model Context Protocol.
mod mcp;

/// The command line, the logger and the exit status.
pub mod cli;

/// The properties that each parser must satisfy, for the fuzzers.
#[doc(hidden)]
pub mod properties {
    pub use crate::build::properties::*;
    pub use crate::image::properties::*;
}

pub use client;
/// For the tests that forge a broken Sentry's reports.
#[doc(hidden)]
pub use control::Report;
pub use launcher::Launcher;
pub use platform::Backend;
pub use policy::Policy;
