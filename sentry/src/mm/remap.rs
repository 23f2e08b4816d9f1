//! mremap(2).

use super::{LOWEST_ADDRESS, MemoryManager, extent};
use crate::mm::MmCaller;
use crate::prelude::*;
use abi::memory::{MapFlags, RemapFlags, is_page_aligned};
use platform::{GUEST_TOP, InjectedCall, Mapping};
use std::ops::Range;

impl MemoryManager {
    /// `old` and `size` are whole pages, and the flags are consistent. Returns the new address.
    pub async fn remap(
        &self,
        task: &dyn MmCaller,
        mut old: Range<u64>,
        size: u64,
        flags: RemapFlags,
        target: u64,
    ) -> SysResult<u64> {
        let _changing = self.changing.lock().await;
        self.unpatch(task, &old, false).await?;
        if flags.contains(RemapFlags::FIXED) {
            self.unpatch(task, &(target..target.saturating_add(size)), true).await?;
        }
        let (whole, mut vma) = self
            .state
            .read()
            .map
            .find(old.start)
            .map(|(range, vma)| (range, vma.clone()))
            .or_errno(EFAULT)?;
        let (must_move, keep_old) = (
            flags.intersects(RemapFlags::FIXED | RemapFlags::DONTUNMAP),
            flags.contains(RemapFlags::DONTUNMAP),
        );
        if must_move {
            let end = target
                .checked_add(size)
                .filter(|end| *end <= GUEST_TOP && is_page_aligned(target))
                .or_errno(EINVAL)?;
            if target < old.end && old.start < end || keep_old && vma.file.is_some() {
                return err(EINVAL);
            }
        }
        if size < old.end - old.start {
            self.unmap_locked(task, old.start + size..old.end.min(GUEST_TOP), None).await?;
            self.finish_injected_calls(task).await?;
            old.end = old.start + size;
        }
        let growth = size - (old.end - old.start);
        if growth == 0 && !must_move {
            return Ok(old.start);
        }
        if old.is_empty() && !vma.is_shared() {
            return err(EINVAL);
        }
        if old.end > whole.end {
            return err(EFAULT);
        }
        let start = {
            let state = self.state.read();
            state.check_growth(task, if keep_old { size } else { growth }, &vma)?;
            if flags.contains(RemapFlags::FIXED) {
                Some(target).filter(|target| *target >= LOWEST_ADDRESS).or_errno(EPERM)?
            } else if !must_move && state.map.is_free(old.end..old.end.saturating_add(growth)) {
                old.start
            } else if flags.contains(RemapFlags::MAYMOVE) {
                state.place(if keep_old { target } else { 0 }, size, MapFlags::empty())?
            } else {
                return err(ENOMEM);
            }
        };
        let mut calls = match vma.file.as_ref().zip(vma.extent()) {
            Some((file, extent)) => {
                let mapping = Mapping {
                    shared: vma.is_shared(),
                    may_keep_file: true,
                    ..Mapping::anonymous(vma.protection)
                };
                extent::remap(old.clone(), start..start + size, &mapping, file.offset_of(old.start), extent)
            }
            None => vec![InjectedCall::remap(old.clone(), start..start + size)],
        };
        calls.extend(keep_old.then(|| InjectedCall::map(old.clone(), Mapping::anonymous(vma.protection))));
        task.execute(&calls).await?;
        let map = &mut self.state.write().map;
        if !keep_old {
            map.remove(old.clone());
        }
        if let Some(file) = &mut vma.file {
            file.shift = file.offset_of(old.start).wrapping_sub(start);
        }
        map.insert(start..start + size, vma);
        Ok(start)
    }
}
