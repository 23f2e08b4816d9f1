//! OCI bundles: their configuration, and its translation into a container to launch.

mod checkpoint;
mod features;
mod labels;
mod mount_options;
mod mounts;
mod namespaces;
mod network;
mod pod;
mod policy;
mod process;
mod seccomp;
mod spec;
mod translate;

pub use checkpoint::use_checkpoint;
pub use features::{example, features};
pub use process::load_process;
pub use spec::load_resources;
pub use translate::load_bundle;

use crate::plan::SentryOptions;
use std::path::PathBuf;

/// The runtime's own settings, which apply to every bundle.
#[derive(Default)]
pub struct Options {
    pub sentry: SentryOptions,
    /// The directory of the policies that an annotation may name, if not the default one.
    pub policy_directory: Option<PathBuf>,
    pub systemd_cgroup: bool,
    /// Containers get no network, whatever their bundles ask for.
    pub no_network: bool,
}
