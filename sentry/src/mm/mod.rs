//! Guest memory: the authoritative map of each address space, and copying in and out of it.

mod budget;
mod copy;
mod data;

pub use budget::{Budget, Charge};
pub use data::{Sink, Source, UserBuffer, with_scratch};

use std::{any::Any, os::fd::OwnedFd, sync::Arc};

/// What a file offers to `mmap`.
#[derive(Clone)]
pub enum Backing {
    /// Fresh zeroed pages, as /dev/zero gives.
    Anonymous,
    Host {
        /// A host file or memfd with the same contents at the same offsets.
        fd: Arc<OwnedFd>,
        /// Dropped when the last mapping made from this request goes.
        guard: Option<Arc<dyn Any + Send + Sync>>,
    },
}
