//! Adding, removing and protecting mappings.

use super::patching::{Patchable, text_version};
use super::space::{FREE_VMAS, State};
use super::{LOWEST_ADDRESS, MappedFile, MemoryManager, VmFlags, Vma};
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::Backing;
use crate::vfs::File;
use abi::memory::{MapFlags, PAGE_SIZE, Protection, is_page_aligned, page_down, page_up};
use abi::raw::auxvec::AT_BASE;
use abi::resource::{Resource, UNLIMITED};
use platform::{GUEST_TOP, InjectedCall, Mapping};
use std::ops::Range;

/// `vm.max_map_count`, less what the stub needs.
pub const MAX_MAP_COUNT: usize = 65_000;
const HUGE_PAGE: u64 = 2 << 20;
const LOW_MAPPINGS: Range<u64> = 1 << 30..2 << 30;
/// The room that a growing stack leaves to the mapping below it.
const STACK_GUARD: u64 = 1 << 20;
const STACK_STEP: u64 = 128 << 10;

pub struct MapRequest {
    pub address: u64,
    /// Whole pages.
    pub size: u64,
    pub protection: Protection,
    pub flags: MapFlags,
    /// With a page-aligned offset.
    pub file: Option<(Arc<File>, u64)>,
}

/// The pages of a range that a guest gave. `EINVAL` if it is not aligned, `ENOMEM` if it wraps.
pub fn page_range(address: UserAddr, length: u64) -> SysResult<Range<u64>> {
    if !is_page_aligned(address.0) {
        return err(EINVAL);
    }
    Ok(address.0..page_up(length).and_then(|size| address.0.checked_add(size)).or_errno(ENOMEM)?)
}

impl MapRequest {
    /// Checks the request against its file. `shift` is still to be corrected for the address.
    fn resolve(self, task: &dyn MmCaller) -> SysResult<(Vma, Mapping)> {
        let Self { protection, flags, .. } = self;
        let shared = flags.contains(MapFlags::SHARED);
        let mut vma = Vma::anonymous(protection, VmFlags::empty());
        vma.vm_flags.set(VmFlags::SHARED, shared);
        vma.vm_flags.set(VmFlags::GROWS_DOWN, flags.contains(MapFlags::GROWSDOWN));
        vma.vm_flags.set(VmFlags::LOCKED, flags.contains(MapFlags::LOCKED));
        let mut mapping = Mapping {
            shared,
            reserve: !flags.contains(MapFlags::NORESERVE),
            populate: flags.intersects(MapFlags::POPULATE | MapFlags::LOCKED)
                && !flags.contains(MapFlags::NONBLOCK),
            ..Mapping::anonymous(protection)
        };
        if vma.vm_flags.contains(VmFlags::GROWS_DOWN) && (shared || self.file.is_some()) {
            return err(EINVAL);
        }
        if flags.contains(MapFlags::DROPPABLE) {
            vma.vm_flags |= VmFlags::DROPPABLE | VmFlags::WIPE_ON_FORK | VmFlags::DONT_DUMP;
            mapping.reserve = false;
        }
        let mut source = None;
        if let Some((file, offset)) = self.file {
            let writable = file.flags().writable();
            if !file.flags().readable() || shared && !writable && protection.contains(Protection::WRITE) {
                return err(EACCES);
            }
            if shared && writable && file.location.inode().flags().contains(abi::file::InodeFlags::APPEND) {
                return err(EACCES);
            }
            vma.allowed.set(Protection::WRITE, writable || !shared);
            vma.allowed.set(Protection::EXEC, !file.location.forbids_exec());
            if !vma.allowed.contains(protection) {
                return err(EPERM);
            }
            let backing =
                match if shared { file.ops().backing(writable) } else { file.ops().private_backing() } {
                    // A file that is sealed against writing can still be mapped for reading.
                    Err(EPERM) if !protection.contains(Protection::WRITE) => {
                        vma.allowed -= Protection::WRITE;
                        file.ops().backing(false)
                    }
                    result => result,
                };
            source = Some((backing?, file, offset)).filter(|source| !matches!(source.0, Backing::Anonymous));
        }
        if shared && source.is_none() {
            let file = task.vfs().shared_memory(task, self.size)?;
            source = Some((file.ops().backing(true)?, file, 0));
        }
        if let Some((Backing::Host { fd, guard, extent }, file, offset)) = source {
            let file = MappedFile { file, shift: offset, guard, extent };
            (mapping.file, mapping.may_keep_file) = (Some((fd, offset)), file.may_be_kept());
            vma.file = Some(file);
            vma.vm_flags.set(VmFlags::UNWRITTEN, !shared && !protection.contains(Protection::WRITE));
        }
        Ok((vma, mapping))
    }
}

impl State {
    /// Where a mapping without a fixed address goes.
    pub(super) fn place(&self, hint: u64, size: u64, flags: MapFlags) -> SysResult<u64> {
        let start = page_down(hint).max(LOWEST_ADDRESS);
        if hint != 0 && start.checked_add(size).is_some_and(|end| self.map.is_free(start..end)) {
            return Ok(start);
        }
        if flags.contains(MapFlags::BIT32) {
            return self.map.highest_gap(size, PAGE_SIZE, LOW_MAPPINGS).or_errno(ENOMEM);
        }
        let huge = flags.contains(MapFlags::ANONYMOUS) && size.is_multiple_of(HUGE_PAGE);
        let below = |top, alignment| self.map.highest_gap(size, alignment, LOWEST_ADDRESS..top);
        below(self.layout.mapping_top, if huge { HUGE_PAGE } else { PAGE_SIZE })
            .or_else(|| below(GUEST_TOP, PAGE_SIZE))
            .or_errno(ENOMEM)
    }

    /// `ENOMEM` unless the limits allow `growth` more bytes of a VMA like this one.
    pub(super) fn check_growth(&self, task: &dyn MmCaller, growth: u64, vma: &Vma) -> SysResult<()> {
        let is_data = |vma: &Vma| {
            vma.protection.contains(Protection::WRITE)
                && !vma.vm_flags.intersects(VmFlags::SHARED | VmFlags::STACK)
        };
        let data_limit = task.limit(Resource::Data).soft;
        let too_much_data = data_limit != UNLIMITED
            && is_data(vma)
            && self.size_of(is_data).saturating_add(growth) > data_limit;
        let too_large = self.map.size().saturating_add(growth) > task.limit(Resource::AddressSpace).soft;
        if too_much_data || too_large || self.is_full(task) {
            return err(ENOMEM);
        }
        if vma.vm_flags.contains(VmFlags::LOCKED) && !self.may_lock(task, growth) {
            err(EAGAIN)
        } else {
            Ok(())
        }
    }

    /// Whether the address is in the program's ELF interpreter.
    pub(super) fn is_in_loader(&self, address: u64) -> bool {
        let file_at = |address| Some(Arc::as_ptr(&self.map.find(address)?.1.file.as_ref()?.file));
        let base = self.layout.auxiliary_vector.iter().find(|[key, _]| *key == u64::from(AT_BASE));
        base.and_then(|[_, base]| file_at(*base)).is_some_and(|loader| file_at(address) == Some(loader))
    }

    /// Whether `range` already shows the pages of a file that `vma` would. A loader maps a library whole, and then its
    /// segments over that.
    fn is_mapped_as(&self, range: &Range<u64>, vma: &Vma) -> bool {
        let is_same = |(whole, old): (Range<u64>, &Vma)| range.end <= whole.end && old.can_merge_with(vma);
        vma.vm_flags == VmFlags::UNWRITTEN && self.map.find(range.start).is_some_and(is_same)
    }

    /// Whether there may be no more VMAs. It charges for those that there are.
    pub(super) fn is_full(&self, task: &dyn MmCaller) -> bool {
        self.map.count() > MAX_MAP_COUNT || !self.quota.lock().cover(task.budget(), self.map.count())
    }

    /// `ENOMEM` if there is no room for the VMA that a change to `range` would split off.
    fn check_split(&self, task: &dyn MmCaller, range: &Range<u64>) -> SysResult<()> {
        let surrounds = |(vma, _): (Range<u64>, _)| vma.start < range.start && range.end < vma.end;
        let splits = self.is_full(task) && self.map.find(range.start).is_some_and(surrounds);
        if splits { err(ENOMEM) } else { Ok(()) }
    }

    /// `EPERM` if any of `range` is sealed.
    pub(super) fn check_unsealed(&self, range: Range<u64>) -> SysResult<()> {
        if self.map.within(range).any(|(_, vma)| vma.vm_flags.contains(VmFlags::SEALED)) {
            err(EPERM)
        } else {
            Ok(())
        }
    }

    pub(super) fn size_of(&self, counts: impl Fn(&Vma) -> bool) -> u64 {
        self.map.all().filter(|(_, vma)| counts(vma)).map(|(range, _)| range.end - range.start).sum()
    }
}

impl MemoryManager {
    /// mmap(2)
    pub async fn map(&self, task: &dyn MmCaller, request: MapRequest) -> SysResult<u64> {
        let MapRequest { address, size, flags, .. } = request;
        let must_close = |file: &File| file.flags().writable() || !file.ops().may_stay_open();
        let must_close = request.file.as_ref().is_some_and(|(file, _)| must_close(file));
        let (mut vma, mapping) = request.resolve(task)?;
        let _changing = self.changing.lock().await;
        if flags.intersects(MapFlags::FIXED | MapFlags::FIXED_NOREPLACE) {
            self.unpatch(task, &(address..address.saturating_add(size)), true).await?;
        }
        let range = {
            let state = self.state.read();
            let start = match flags.intersects(MapFlags::FIXED | MapFlags::FIXED_NOREPLACE) {
                false => state.place(address, size, flags)?,
                true if address.checked_add(size).is_none_or(|end| end > GUEST_TOP) => return err(ENOMEM),
                true if !is_page_aligned(address) => return err(EINVAL),
                true if address < LOWEST_ADDRESS => return err(EPERM),
                true => address,
            };
            let replaced: u64 =
                state.map.within(start..start + size).map(|(part, _)| part.end - part.start).sum();
            if replaced > 0 && flags.contains(MapFlags::FIXED_NOREPLACE) {
                return err(EEXIST);
            }
            state.check_unsealed(start..start + size)?;
            if state.mdwe.refuses(vma.protection, vma.protection) {
                return err(EACCES);
            }
            if state.locks_new_vmas {
                vma.set_locked(true);
            }
            state.check_growth(task, size - replaced, &vma)?;
            if let Some(mapped) = vma.file.as_ref().filter(|_| state.map.count() > FREE_VMAS) {
                mapped.file.charge(task)?;
            }
            start..start + size
        };
        if let Some(file) = &mut vma.file {
            file.shift = file.shift.wrapping_sub(range.start);
        }
        // A descriptor left open in the stub would keep the file busy on the host, or its memory in use.
        let release = mapping.file.is_some() && !mapping.may_keep_file && (must_close || mapping.shared);
        let (patchable, is_unchanged) = {
            let (caller, version) = (task.instruction_pointer(), text_version(task, &vma));
            let state = self.state.read();
            let is_loader = vma.file.is_some() && state.is_in_loader(caller);
            let will_run = is_loader && vma.protection.contains(Protection::EXEC);
            let may_skip = is_loader && !mapping.populate && task.platform().has_fast_paths();
            let patchable = version.and_then(|version| {
                state.patches.consider(task, &state.map, &range, &vma, version, will_run)
            });
            (patchable, may_skip && state.is_mapped_as(&range, &vma))
        };
        let file = vma.file.as_ref().map(|mapped| &mapped.file);
        let mut calls = Patchable::calls(patchable.as_ref(), range.clone(), &vma, mapping);
        calls.extend(
            (release && !patchable.as_ref().is_some_and(Patchable::is_patched))
                .then(InjectedCall::release_file),
        );
        let is_made =
            is_unchanged && patchable.is_none() || self.claim_premapped(task, &range, file, &calls).await;
        if !is_made && patchable.is_some() {
            task.execute(&calls).await?;
        } else if !is_made {
            self.inject_on_resume(task, &calls, range.clone(), None).await?;
        }
        let State { map, patches, .. } = &mut *self.state.write();
        map.insert(range.clone(), vma);
        patchable.into_iter().for_each(|patchable| patches.add(map, patchable));
        Ok(range.start)
    }

    /// munmap(2)
    pub async fn unmap(&self, task: &dyn MmCaller, range: Range<u64>) -> SysResult<()> {
        let _changing = self.changing.lock().await;
        self.unmap_locked(task, range.start..range.end.min(GUEST_TOP), None).await
    }

    /// See `inject_on_resume`.
    pub(super) async fn unmap_locked(
        &self,
        task: &dyn MmCaller,
        range: Range<u64>,
        old_break: Option<u64>,
    ) -> SysResult<()> {
        self.unpatch(task, &range, true).await?;
        let is_mapped = {
            let state = self.state.read();
            state.check_unsealed(range.clone())?;
            state.check_split(task, &range)?;
            state.map.within(range.clone()).next().is_some()
        };
        if is_mapped {
            self.inject_on_resume(task, &[InjectedCall::unmap(range.clone())], range.clone(), old_break)
                .await?;
            let State { map, quota, .. } = &mut *self.state.write();
            map.remove(range);
            quota.get_mut().shrink(map.count());
        }
        Ok(())
    }

    /// mprotect(2). As in Linux, what lies before a hole or a refusal is changed all the same.
    pub async fn protect(
        &self,
        task: &dyn MmCaller,
        mut range: Range<u64>,
        wanted: Protection,
    ) -> SysResult<()> {
        let protection = wanted & Protection::ACCESS;
        let _changing = self.changing.lock().await;
        self.unpatch(task, &range, false).await?;
        let (outcome, needed) = {
            let state = self.state.read();
            let map = &state.map;
            if wanted.intersects(Protection::GROWSDOWN | Protection::GROWSUP) {
                let (stack, vma) = map.find_whole(range.start).or_errno(ENOMEM)?;
                if wanted.contains(Protection::GROWSUP) || !vma.vm_flags.contains(VmFlags::GROWS_DOWN) {
                    return err(EINVAL);
                }
                range.start = stack.start;
            }
            let end = map.mapped_until(range.clone());
            let mut outcome = if end < range.end { err(ENOMEM) } else { Ok(()) };
            range.end = end;
            let allows = |vma: &Vma| {
                vma.allowed.contains(protection) && !state.mdwe.refuses(vma.protection, protection)
            };
            let refuses = |vma: &Vma| !allows(vma) || vma.vm_flags.contains(VmFlags::SEALED);
            if let Some((part, vma)) = map.within(range.clone()).find(|(_, vma)| refuses(vma)) {
                (range.end, outcome) = (part.start, err(if allows(vma) { EPERM } else { EACCES }));
            }
            let needed = map.within(range.clone()).any(|(_, vma)| vma.protection != protection);
            let cuts = |edge| map.find(edge).is_some_and(|(vma, _)| vma.start < edge);
            if needed && state.is_full(task) && (cuts(range.start) || cuts(range.end)) {
                return err(ENOMEM);
            }
            (outcome, needed)
        };
        if needed {
            self.inject_on_resume(
                task,
                &[InjectedCall::protect(range.clone(), protection)],
                range.clone(),
                None,
            )
            .await?;
            self.state.write().map.change(range, |vma| {
                vma.protection = protection;
                if protection.contains(Protection::WRITE) {
                    vma.vm_flags -= VmFlags::UNWRITTEN;
                }
            });
        }
        outcome
    }

    /// brk(2): moves the break if it can, and returns where it is.
    pub async fn set_break(&self, task: &dyn MmCaller, wanted: u64) -> u64 {
        let _changing = self.changing.lock().await;
        let heap = self.state.read().layout.heap.clone();
        let (Some(old_end), Some(new_end)) = (page_up(heap.end), page_up(wanted)) else { return heap.end };
        let moved = if wanted < heap.start || new_end >= GUEST_TOP {
            err(ENOMEM)
        } else if new_end > old_end {
            let vma = Vma::anonymous(Protection::READ_WRITE, VmFlags::HEAP);
            self.extend(task, old_end..new_end, old_end..new_end + PAGE_SIZE, vma, Some(heap.end)).await
        } else {
            self.unmap_locked(task, new_end..old_end, Some(heap.end)).await
        };
        let heap = &mut self.state.write().layout.heap;
        if moved.is_ok() {
            heap.end = wanted;
        }
        heap.end
    }

    /// Adds zeroed pages, if all of `clearance` is free.
    async fn extend(
        &self,
        task: &dyn MmCaller,
        range: Range<u64>,
        clearance: Range<u64>,
        vma: Vma,
        old_break: Option<u64>,
    ) -> SysResult<()> {
        {
            let state = self.state.read();
            state.check_growth(task, range.end - range.start, &vma)?;
            if !state.map.is_free(clearance) {
                return err(ENOMEM);
            }
        }
        let mapping =
            Mapping { reserve: !vma.vm_flags.contains(VmFlags::STACK), ..Mapping::anonymous(vma.protection) };
        self.inject_on_resume(task, &[InjectedCall::map(range.clone(), mapping)], range.clone(), old_break)
            .await?;
        self.state.write().map.insert(range, vma);
        Ok(())
    }

    /// Grows the stack above a fault at an unmapped address. False if there is none that may grow so far.
    pub async fn grow_stack(&self, task: &dyn MmCaller, address: u64) -> bool {
        let _changing = self.changing.lock().await;
        let above = {
            let map = &self.state.read().map;
            let next = map.within(address..GUEST_TOP).next().map(|(range, _)| range.start);
            let whole = |start| {
                map.find_whole(start)
                    .map(|(whole, vma)| (start..whole.end, Vma { part: None, ..vma.clone() }))
            };
            next.and_then(whole)
        };
        let Some((stack, vma)) = above.filter(|(_, vma)| vma.vm_flags.contains(VmFlags::GROWS_DOWN)) else {
            return false;
        };
        let floor = page_up(stack.end.saturating_sub(task.limit(Resource::Stack).soft))
            .unwrap_or(0)
            .max(LOWEST_ADDRESS);
        if address < floor {
            return false;
        }
        let step = if vma.vm_flags.contains(VmFlags::STACK) { STACK_STEP } else { 0 };
        let start = page_down(address.saturating_sub(step)).max(floor);
        let clearance = start.saturating_sub(STACK_GUARD)..stack.start;
        stack.start == address
            || self.extend(task, start..stack.start, clearance, vma, None).await.is_ok()
                && self.finish_injected_calls(task).await.is_ok()
    }
}
