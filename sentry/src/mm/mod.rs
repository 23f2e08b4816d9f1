//! Guest memory: the authoritative map of each address space, and copying in and out of it.
//!
//! The host does the paging. A change is checked against the map, ordered of the calling task's stub, and then
//! recorded. Lock order: `MemoryManager::changing` (held across orders), then `MemoryManager::state`.

mod advise;
mod budget;
mod copy;
mod data;
mod deferred;
mod foreign;
mod map;
mod mapping;
mod memory_stats;
mod patching;
mod populate;
mod remap;
mod renew;
mod residence;
mod space;
mod text;
mod vma;

pub use budget::{Budget, Charge, Quota};
pub use data::{SCRATCH_SIZE, Sink, Source, UserBuffer, with_scratch, with_whole_buffer};
pub use map::LOWEST_ADDRESS;
pub use mapping::{MAX_MAP_COUNT, MapRequest, page_range};
pub use memory_stats::MemoryStats;
pub use space::{MemoryManager, MmBuilder, MmLayout};
pub use text::Texts;
pub use vma::{MappedFile, VmFlags, Vma};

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
