//! OCI bundles: their configuration, and its translation into a container to launch.

mod mounts;
mod namespaces;
mod network;
mod offer;
mod policy;
mod process;
mod seccomp;
mod spec;
mod translate;

pub use mounts::parse_size;
pub use offer::{example, features};
pub use process::load_process;
pub use spec::load_resources;
pub use translate::load_bundle;

/// Of the runtime specification.
pub const VERSION: &str = "1.2.1";
