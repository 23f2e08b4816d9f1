//! Forced writes for debuggers, like Linux's `FOLL_FORCE`: they reach private pages whatever their protection.

use super::MemoryManager;
use crate::mm::MmCaller;
use crate::prelude::*;
use abi::memory::{PAGE_SIZE, Protection};
use platform::InjectedCall;

impl MemoryManager {
    /// Writes as much as lies in the first VMA, and says how much. It runs as task work on `task`, which must be in
    /// this address space.
    pub async fn overwrite(&self, task: &dyn MmCaller, address: u64, bytes: &[u8]) -> SysResult<usize> {
        let _changing = self.changing.lock().await;
        let end = address
            .checked_add(bytes.len() as u64)
            .filter(|end| *end <= platform::GUEST_TOP)
            .or_errno(EIO)?;
        self.unpatch(task, &(address..end), false).await?;
        let (end, protection) = match self.state.read().map.find(address) {
            Some((range, vma)) if !vma.is_shared() => (end.min(range.end), vma.protection),
            _ => return err(EIO),
        };
        let pages = address - address % PAGE_SIZE..end.next_multiple_of(PAGE_SIZE);
        self.state.write().map.change(pages.clone(), |vma| vma.vm_flags -= super::VmFlags::UNWRITTEN);
        // Other threads may be running this very code.
        task.execute(&[InjectedCall::protect(pages.clone(), protection | Protection::WRITE)]).await?;
        let count = task.thread()?.write(address, &bytes[..(end - address) as usize]);
        task.execute(&[InjectedCall::protect(pages, protection)]).await?;
        if count == 0 { err(EIO) } else { Ok(count) }
    }
}
