//! mremap(2).

use super::saved::Part;
use super::{LOWEST_ADDRESS, MemoryManager, Vma, extent};
use crate::mm::MmCaller;
use crate::prelude::*;
use abi::memory::{MapFlags, PAGE_SIZE, RemapFlags, is_page_aligned};
use platform::{GUEST_TOP, InjectedCall, Mapping};
use std::ops::Range;

type Vmas = Vec<(Range<u64>, Vma)>;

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
        self.state.read().check_unsealed(old.start..old.end.max(old.start.saturating_add(PAGE_SIZE)))?;
        self.unpatch(task, &old, false).await?;
        if flags.contains(RemapFlags::FIXED) {
            self.state.read().check_unsealed(target..target.saturating_add(size))?;
            self.unpatch(task, &(target..target.saturating_add(size)), true).await?;
        }
        let (whole, vma) = self
            .state
            .read()
            .map
            .find_whole(old.start)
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
        let (mut calls, parts) = self.plan_remap(&old, start..start + size)?;
        calls.extend(keep_old.then(|| InjectedCall::map(old.clone(), Mapping::anonymous(vma.protection))));
        task.execute(&calls).await?;
        let map = &mut self.state.write().map;
        if keep_old {
            map.change(old, |vma| vma.part = None);
        } else {
            map.remove(old);
        }
        parts.into_iter().for_each(|(range, vma)| map.insert(range, vma));
        Ok(start)
    }

    /// The calls that move and grow `old`, one part of its VMA at a time, and the VMAs that result.
    fn plan_remap(&self, old: &Range<u64>, new: Range<u64>) -> SysResult<(Vec<InjectedCall>, Vmas)> {
        let (distance, mut calls, mut parts) = (new.start.wrapping_sub(old.start), Vec::new(), Vec::new());
        // An empty range stands for a second mapping of what is there.
        for (from, mut vma) in self.vmas_within(old.start..old.end.max(old.start + PAGE_SIZE)) {
            let (from, saved) = (from.start..from.end.min(old.end), vma.saved_pages(from.start));
            // Saved pages must not grow into those that follow them in their file.
            let end = if from.end == old.end && saved.is_none() {
                new.end
            } else {
                from.end.wrapping_add(distance)
            };
            let to = from.start.wrapping_add(distance)..end;
            match vma.file.as_ref().zip(vma.extent()) {
                _ if from == to => {}
                Some((file, extent)) => {
                    let mapping = Mapping {
                        shared: vma.is_shared(),
                        may_keep_file: true,
                        ..Mapping::anonymous(vma.protection)
                    };
                    calls.extend(extent::remap(
                        from.clone(),
                        to.clone(),
                        &mapping,
                        file.offset_of(from.start),
                        extent,
                    ))
                }
                None => calls.push(InjectedCall::remap(from.clone(), to.clone())),
            }
            vma.file.iter_mut().for_each(|file| file.shift = file.shift.wrapping_sub(distance));
            vma.part = vma.part.map(|_| Part::new(to.start, saved.as_ref()));
            if from.end == old.end && to.end < new.end {
                let (growth, more) = vma.new_part(to.end..new.end, None)?;
                calls.extend(more);
                parts.push((to.end..new.end, growth));
            }
            parts.push((to, vma));
        }
        Ok((calls, parts))
    }
}
