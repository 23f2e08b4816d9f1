//! Tracks where an address space maps patched text in place of a file's own. Patching is for speed only, and is undone
//! before the guest does anything that would reveal it: changing the text, or using the trampolines' addresses or the
//! GS base.

use super::map::Map;
use super::text::{MAX_TEXT, Text, Version, version_of};
use super::{LOWEST_ADDRESS, MappedFile, MemoryManager, VmFlags, Vma, extent};
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::Backing;
use abi::memory::Protection;
use platform::{InjectedCall, Mapping, TRAMPOLINES_SIZE};
use std::ops::Range;

const MAX_PATCHABLE: usize = 256;

/// Mapped text with room kept for its trampolines, just below the file's first mapping.
/// Those of its VMAs that the guest has not replaced since are marked `PATCHABLE`.
#[derive(Clone)]
pub struct Patchable {
    range: Range<u64>,
    trampolines: Range<u64>,
    file: MappedFile,
    text: Arc<Text>,
    /// The copy is what is mapped.
    is_patched: bool,
}

#[derive(Clone, Default)]
pub struct Patches {
    all: Vec<Patchable>,
    forbidden: bool,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// The version of the file, if the VMA is text that may be patched. It may ask the gofer, so call it with no lock held.
pub(super) fn text_version(task: &dyn MmCaller, vma: &Vma) -> Option<Version> {
    let is_text = vma.protection == Protection::READ_EXEC && !vma.is_shared() && task.platform().can_patch();
    version_of(&vma.file.as_ref().filter(|mapped| is_text && !mapped.file.flags().writable())?.file)
}

impl Patches {
    /// For a VMA that is about to be mapped. Unless it `will_run`, it stays as the file has it until it traps: Tools
    /// such as Valgrind map text in order to read and translate it.
    pub(super) fn consider(
        &self,
        task: &dyn MmCaller,
        map: &Map,
        range: &Range<u64>,
        vma: &Vma,
        version: Version,
        will_run: bool,
    ) -> Option<Patchable> {
        let file = vma.file.as_ref().filter(|_| !self.forbidden && self.all.len() < MAX_PATCHABLE)?;
        let is_ours = |(_, below): &(_, &Vma)| {
            below.file.as_ref().is_some_and(|other| Arc::ptr_eq(&other.file, &file.file))
        };
        let lower_start = |start: &u64| map.find(start - 1).filter(is_ours).map(|(below, _)| below.start);
        let first = std::iter::successors(Some(range.start), lower_start).take(8).last()?;
        let trampolines = first - TRAMPOLINES_SIZE..first;
        if trampolines.start < LOWEST_ADDRESS
            || range.start - first > 1 << 30
            || !map.is_free(trampolines.clone())
        {
            return None;
        }
        let range = range.start..range.end.min(range.start + MAX_TEXT);
        let text = task.texts().get(
            &file.file,
            version,
            file.offset_of(range.start)..file.offset_of(range.end),
            range.start - trampolines.start,
        )?;
        let is_patched = will_run && text.copy().is_some();
        Some(Patchable { is_patched, range, trampolines, file: file.clone(), text })
    }

    /// Once the VMA is in the map.
    pub(super) fn add(&mut self, map: &mut Map, patchable: Patchable) {
        map.change(patchable.range.clone(), |vma| vma.vm_flags |= VmFlags::PATCHABLE);
        map.insert(
            patchable.trampolines.clone(),
            Vma { allowed: Protection::empty(), ..Vma::anonymous(Protection::empty(), VmFlags::TRAMPOLINES) },
        );
        self.all.push(patchable);
    }
}

impl Patchable {
    pub(super) fn is_patched(&self) -> bool {
        self.is_patched
    }

    /// The calls to inject in place of `original`, which maps all of `range` from the file.
    pub(super) fn calls(
        this: Option<&Self>,
        range: Range<u64>,
        vma: &Vma,
        original: Mapping,
    ) -> smallvec::SmallVec<[InjectedCall; 3]> {
        let patched = this.filter(|this| this.is_patched);
        let original = patched
            .is_none_or(|this| this.range != range)
            .then(|| extent::map(range, original, vma.extent()));
        original
            .into_iter()
            .flatten()
            .chain(patched.into_iter().flat_map(|this| this.map_copy([this.range.clone()].into_iter())))
            .collect()
    }

    /// The trampolines first, since other threads may be running.
    fn map_copy(&self, parts: impl Iterator<Item = Range<u64>>) -> Vec<InjectedCall> {
        let Some(copy) = self.text.copy() else { return Vec::new() };
        let parts = parts.map(|part| (TRAMPOLINES_SIZE + part.start - self.range.start, part));
        let map = |(offset, part)| {
            let mapping = Mapping::private(Protection::READ_EXEC, copy.file().clone(), offset);
            InjectedCall::map(part, Mapping { may_keep_file: true, ..mapping })
        };
        [(0, self.trampolines.clone())].into_iter().chain(parts).map(map).collect()
    }

    fn parts(&self, map: &Map) -> Vec<Range<u64>> {
        map.within(self.range.clone())
            .filter(|(_, vma)| vma.vm_flags.contains(VmFlags::PATCHABLE))
            .map(|(part, _)| part)
            .collect()
    }
}

impl MemoryManager {
    /// Records a trap at the `syscall` instruction that ends at `end`.
    pub async fn note_trap(&self, task: &dyn MmCaller, end: u64) {
        let find = |patches: &Patches| patches.all.iter().position(|each| each.range.contains(&end));
        let (text, file, offset, is_patched) = {
            let patches = &self.state.read().patches;
            let Some(found) = find(patches).map(|index| &patches.all[index]) else { return };
            (found.text.clone(), found.file.file.clone(), end - found.range.start, found.is_patched)
        };
        let Some(copy) = text.note_trap(task, &file) else { return };
        copy.patch(offset);
        if !is_patched {
            let _changing = self.changing.lock().await;
            let calls = {
                let state = &mut *self.state.write();
                let Some(found) = find(&state.patches).map(|index| &mut state.patches.all[index]) else {
                    return;
                };
                if !Arc::ptr_eq(&found.text, &text) || std::mem::replace(&mut found.is_patched, true) {
                    return;
                }
                found.map_copy(found.parts(&state.map).into_iter())
            };
            // If it stops half-way, what is mapped is still consistent.
            let _ = task.execute(&calls).await;
        }
    }

    /// Translates an address in a trampoline, or in the padding that leads to one, to the guest's original one, at which the thread can equally resume.
    pub fn original_address(&self, address: u64) -> Option<u64> {
        let state = self.state.read();
        let all = &state.patches.all;
        if let Some(found) = all.iter().find(|each| each.trampolines.contains(&address)) {
            return Some(
                found.range.start + found.text.copy()?.original_of(address - found.trampolines.start)?,
            );
        }
        // Where the guest has replaced part of a text, the part is not marked, or is a later text's.
        state.map.find(address).filter(|(_, vma)| vma.vm_flags.contains(VmFlags::PATCHABLE))?;
        let found =
            all.iter().rfind(|each| each.range.contains(&address)).filter(|found| found.is_patched)?;
        Some(found.range.start + found.text.copy()?.function_after(address - found.range.start)?)
    }

    /// Undoes every patch, and forbids new ones.
    pub async fn forbid_patches(&self, task: &dyn MmCaller) {
        if !self.state.read().patches.forbidden {
            let _changing = self.changing.lock().await;
            let undone = self.unpatch(task, &(0..platform::GUEST_TOP), false).await;
            self.state.write().patches.forbidden = undone.is_ok();
        }
    }

    /// Gives up the patches that stand in the way of a change to `range`, with `changing` held.
    /// Text that `is_replaced` only in part keeps its patches in the rest.
    pub(super) async fn unpatch(
        &self,
        task: &dyn MmCaller,
        range: &Range<u64>,
        is_replaced: bool,
    ) -> SysResult<()> {
        // Earlier changes may have taken the rest of it.
        let is_gone = |each: &Patchable, map: &Map| {
            let is_within = |part: &Range<u64>| range.start <= part.start && part.end <= range.end;
            is_replaced && overlap(&each.range, range) && each.parts(map).iter().all(is_within)
        };
        let is_in_the_way = |each: &Patchable, map: &Map| {
            overlap(&each.trampolines, range)
                || is_gone(each, map)
                || !is_replaced && overlap(&each.range, range)
        };
        loop {
            let (found, parts, is_gone) = {
                let state = self.state.read();
                let Some(found) = state.patches.all.iter().find(|each| is_in_the_way(each, &state.map))
                else {
                    return Ok(());
                };
                (found.clone(), found.parts(&state.map), is_gone(found, &state.map))
            };
            if found.is_patched {
                let Backing::Host { fd, extent, .. } = found.file.file.ops().private_backing()? else {
                    return err(ENODEV);
                };
                let restore = |part: &Range<u64>| {
                    extent::map(
                        part.clone(),
                        Mapping::private(Protection::READ_EXEC, fd.clone(), found.file.offset_of(part.start)),
                        extent.as_deref(),
                    )
                };
                // A thread may still be in a trampoline of text that stays, so those are left on the host.
                let unmap = is_gone.then(|| InjectedCall::unmap(found.trampolines.clone()));
                task.execute(&parts.iter().flat_map(restore).chain(unmap).collect::<Vec<_>>()).await?;
            }
            let state = &mut *self.state.write();
            state.map.change(found.range, |vma| vma.vm_flags -= VmFlags::PATCHABLE);
            state.map.remove(found.trampolines.clone());
            state.patches.all.retain(|each| each.trampolines != found.trampolines);
        }
    }
}
