//! OCI images: the store, and the ways in and out of it.
//!
//! A layer is stored as a blob of its files' contents and the rest of its tar. An image adds an index: an EROFS file system
//! that merges its layers and points into their blobs. Only jailed processes decompress or parse a layer.
//!
//! The modules are declared lowest first.

mod digest;
mod limits;
mod reference;

mod manifest;

mod config;

mod layer;

mod index;

pub mod properties;

pub mod jailed;

mod store;

mod parallel;
pub mod progress;

mod import;

mod source;

mod registry;
mod save;

mod get;

pub use digest::{Digest, Hashing};
pub use get::Pull;
pub use manifest::Descriptor;

pub use reference::{Reference, Version, is_file};
pub use registry::{Artifact, Artifacts, push};
pub use save::save;
pub use store::{Image, Listed, Prune, Removed, Store};
