//! Guest memory: the authoritative map of each address space, and copying in and out of it.
//!
//! The host does the paging. A change is checked against the map, injected into the calling task's stub as host calls,
//! and then recorded. Lock order: `MemoryManager::changing` (held across injected calls), then `MemoryManager::state`.

mod advise;
mod checkpoint;
mod copy_up;
mod deferred;
mod extent;
mod forced_write;
mod map;
mod mapping;
mod patching;
mod policy;
mod populate;
mod premap;
mod remap;
mod saved;
mod space;
mod text;
mod vma;
mod write_execute;

pub use checkpoint::{HostChanges, Stubs};
pub use map::LOWEST_ADDRESS;
pub use mapping::{MAX_MAP_COUNT, MapRequest, page_range};
pub use populate::{populate, populate_locked};
pub use premap::Premaps;
pub use space::{MAX_AUXILIARY_ENTRIES, MemoryManager, MmBuilder, MmLayout, MmUser};
pub use text::Texts;
pub use vma::{MappedFile, VmFlags, Vma};
pub use write_execute::Mdwe;

use crate::prelude::*;
use crate::vfs::VfsCaller;
use platform::{InjectedCall, Platform, Thread};

/// What changing an address space needs of the calling task.
pub trait MmCaller: VfsCaller {
    /// `ESRCH` once the task has exited.
    fn memory(&self) -> SysResult<Arc<MemoryManager>>;

    /// `ESRCH` once the task has exited.
    fn thread(&self) -> SysResult<Arc<Thread>>;

    fn platform(&self) -> &'static Platform;

    fn texts(&self) -> &Texts;

    fn premaps(&self) -> &Premaps;

    fn instruction_pointer(&self) -> u64;

    /// Whether it is to exit instead of returning to the guest.
    fn is_exiting(&self) -> bool;
}

impl dyn MmCaller {
    /// Has the task's own stub make these calls.
    async fn execute(&self, calls: &[InjectedCall]) -> SysResult<()> {
        self.thread()?.execute(calls).await
    }
}
