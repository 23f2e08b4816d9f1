//! OCI bundles: their configuration, its translation into a plan, and the state of containers on disk.

mod mounts;
mod network;
mod spec;
pub mod state;
mod translate;

pub use translate::plan_bundle;
