//! Remaps a file's VMAs after its `backing` has changed, as it does on a copy-up.

use super::{MemoryManager, VmFlags, Vma};
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::Backing;
use crate::vfs::InodeId;
use abi::memory::Protection;
use platform::{InjectedCall, Mapping};

/// Whether the VMA maps this file and has no private copy of any page.
fn maps_unmodified(vma: &Vma, id: InodeId) -> bool {
    let is_plain = vma.vm_flags.contains(VmFlags::UNWRITTEN)
        && !vma.vm_flags.contains(VmFlags::PATCHABLE)
        && !vma.protection.contains(Protection::EXEC);
    (vma.is_shared() || is_plain)
        && vma
            .file
            .as_ref()
            .is_some_and(|it| !it.file.flags().writable() && it.file.location.inode().id() == id)
}

impl MemoryManager {
    /// Whether `remap_after_copy_up` has anything to do.
    pub fn needs_remap_after_copy_up(&self, id: InodeId) -> bool {
        self.state.read().map.all().any(|(_, vma)| maps_unmodified(vma, id))
    }

    /// Maps the file again from its present backing. `task` must be in this address space.
    pub async fn remap_after_copy_up(&self, task: &dyn MmCaller, id: InodeId) -> SysResult<()> {
        let _changing = self.changing.lock().await;
        let mut calls = Vec::new();
        for (range, vma) in self.state.read().map.all().filter(|(_, vma)| maps_unmodified(vma, id)) {
            let Some(mapped) = &vma.file else { continue };
            let Backing::Host { fd, extent: None, .. } = mapped.file.ops().backing(false)? else { continue };
            let file = Some((fd, mapped.offset_of(range.start)));
            calls.push(InjectedCall::map(
                range,
                Mapping { shared: vma.is_shared(), file, ..Mapping::anonymous(vma.protection) },
            ));
        }
        calls.push(InjectedCall::release_file());
        task.execute(&calls).await
    }
}
