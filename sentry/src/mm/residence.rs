//! Which pages are in memory, and marks on areas that the host need not know of.

use super::{MemoryManager, VmFlags};
use crate::fs::tmpfs::MemoryFile;
use crate::prelude::*;
use crate::vfs::Io;
use abi::memory::PAGE_SIZE;
use std::ops::Range;

/// Where `VmFlags` holds the memory policy of mbind(2).
const POLICY_SHIFT: u32 = 16;

impl VmFlags {
    pub fn policy(self) -> u16 {
        (self.bits() >> POLICY_SHIFT) as u16
    }

    pub fn set_policy(&mut self, policy: u16) {
        *self = Self::from_bits_retain(
            self.bits() & !(u32::MAX << POLICY_SHIFT) | u32::from(policy) << POLICY_SHIFT,
        );
    }
}

impl MemoryManager {
    /// `ENOMEM`, with nothing changed, unless all of `range` is mapped.
    pub async fn mark(&self, task: &Task, range: Range<u64>, change: impl Fn(&mut VmFlags)) -> SysResult<()> {
        let _changing = self.changing.lock().await;
        let mut state = self.state.write();
        if state.map.mapped_until(range.clone()) != range.end || state.is_full(task) {
            return Err(ENOMEM);
        }
        state.map.change(range, |vma| change(&mut vma.vm_flags));
        Ok(())
    }
}

impl Task {
    /// For each page, 1 if it is in memory. The caller must have bounded `range`. `ENOMEM` if it has a hole.
    pub fn residence(&self, range: Range<u64>) -> SysResult<Vec<u8>> {
        let memory = Some(self.memory()?).filter(|memory| memory.is_mapped(range.clone())).ok_or(ENOMEM)?;
        let mut pages = self.present_pages(range.clone()).ok_or(EAGAIN)?;
        let files: Vec<_> = {
            let map = &memory.state.read().map;
            map.within(range.clone()).filter_map(|(part, vma)| Some((part, vma.file.clone()?))).collect()
        };
        // What a file in memory holds is there whether or not this process has touched it.
        for (part, mapped) in files {
            let Io::Content(content) = mapped.file.ops().io() else { continue };
            if mapped.file.downcast::<MemoryFile>().is_none() {
                continue;
            }
            let mut data = 0..0;
            for address in part.step_by(PAGE_SIZE as usize) {
                let offset = mapped.offset_of(address);
                if offset >= data.end {
                    let Ok(start) = content.next_extent(offset, false) else { break };
                    data = start..content.next_extent(start, true)?;
                }
                pages[((address - range.start) / PAGE_SIZE) as usize] |= u8::from(data.contains(&offset));
            }
        }
        Ok(pages)
    }
}
