//! Private memory that a snapshot's pages back. The host maps them over the VMA's own backing, so a sandbox and its
//! clones share each page until they write it.
//!
//! The guest must not notice. A discard has to bring the VMA's own backing back, and not the saved bytes. And one mremap(2)
//! of the host's cannot span two of its mappings, so each is a VMA of its own here: a `Part` of the guest's.

use super::map::Map;
use super::{MAX_MAP_COUNT, MemoryManager, Vma, extent};
use crate::base::with_scratch;
use crate::checkpoint::{Pages, PagesFile};
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::Backing;
use abi::memory::Protection;
use platform::{Advice, InjectedCall, Mapping, Thread};
use smallvec::SmallVec;
use std::ops::Range;

/// VMAs merge only if they have the same one, or none.
pub struct Part {
    /// The file of pages, and what to add to an address, wrapping, to get the offset. `None` for the VMA's own backing.
    saved: Option<(Arc<PagesFile>, u64)>,
}

impl Part {
    pub fn new(address: u64, pages: Option<&Pages>) -> Arc<Self> {
        Arc::new(Self { saved: pages.map(|pages| (pages.file.clone(), pages.offset.wrapping_sub(address))) })
    }
}

impl Vma {
    pub(super) fn saved_pages(&self, address: u64) -> Option<Pages> {
        let (file, shift) = self.part.as_ref()?.saved.as_ref()?;
        Some(Pages { file: file.clone(), offset: address.wrapping_add(*shift) })
    }

    /// How the host maps `address` and what follows it.
    pub(super) fn host_mapping(&mut self, address: u64) -> SysResult<Mapping> {
        let mut mapping =
            Mapping { shared: self.is_shared(), reserve: false, ..Mapping::anonymous(self.protection) };
        if let Some(Pages { file, offset }) = self.saved_pages(address) {
            mapping.file = Some((file.fd()?.clone(), offset));
        } else if let Some(mapped) = &mut self.file {
            let (ops, is_writable) = (mapped.file.ops(), self.allowed.contains(Protection::WRITE));
            let backing = if mapping.shared { ops.backing(is_writable) } else { ops.private_backing() };
            let Backing::Host { fd, guard, extent } = backing? else {
                return err(ENODEV);
            };
            (mapped.guard, mapped.extent) = (guard, extent);
            (mapping.file, mapping.may_keep_file) =
                (Some((fd, mapped.offset_of(address))), mapped.may_be_kept());
        }
        Ok(mapping)
    }

    /// A new part of this VMA, which maps `pages` or else the VMA's own backing, and the calls that map it.
    pub(super) fn new_part(
        &self,
        range: Range<u64>,
        pages: Option<&Pages>,
    ) -> SysResult<(Self, SmallVec<[InjectedCall; 3]>)> {
        let mut vma = Self { part: Some(Part::new(range.start, pages)), ..self.clone() };
        let mapping = vma.host_mapping(range.start)?;
        let calls = extent::map(range, mapping, vma.extent());
        Ok((vma, calls))
    }
}

impl Map {
    /// The VMA at an address as the guest knows it, with all of its parts.
    pub(super) fn find_whole(&self, address: u64) -> Option<(Range<u64>, &Vma)> {
        let (mut whole, vma) = self.find(address)?;
        let part_at =
            |address| self.find(address).filter(|(_, other)| vma.continues(other)).map(|(range, _)| range);
        while let Some(below) = whole.start.checked_sub(1).and_then(part_at) {
            whole.start = below.start;
        }
        while let Some(above) = part_at(whole.end) {
            whole.end = above.end;
        }
        Some((whole, vma))
    }
}

/// Copies to private memory whatever its protection. `fill` gets an offset in `range` and a buffer for the bytes there.
pub(super) async fn overwrite(
    thread: &Thread,
    range: Range<u64>,
    protection: Protection,
    fill: impl Fn(u64, &mut [u8]) -> SysResult<()>,
) -> SysResult<()> {
    let is_writable = protection.contains(Protection::WRITE);
    if !is_writable {
        thread.execute(&[InjectedCall::protect(range.clone(), protection | Protection::WRITE)]).await?;
    }
    let (mut address, mut outcome) = (range.start, Ok(()));
    while address < range.end && outcome.is_ok() {
        outcome = with_scratch((range.end - address) as usize, |buffer| {
            fill(address - range.start, buffer)?;
            let count = thread.write(address, buffer);
            address += count as u64;
            if count < buffer.len() { err(EFAULT) } else { Ok(()) }
        });
    }
    if !is_writable {
        thread.execute(&[InjectedCall::protect(range, protection)]).await?;
    }
    outcome
}

impl MemoryManager {
    /// The parts of `range` that a snapshot's pages back, lowest first.
    pub fn saved_within(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let is_saved = |vma: &Vma| vma.part.as_ref().is_some_and(|part| part.saved.is_some());
        self.state.read().map.within(range).filter(|(_, vma)| is_saved(vma)).map(|(part, _)| part).collect()
    }

    /// `MADV_DONTNEED` or `MADV_FREE`. `thread` must be in this address space, and nothing else may change its map.
    pub(super) async fn discard(
        &self,
        task: &dyn MmCaller,
        thread: &Thread,
        range: Range<u64>,
        advice: Advice,
    ) -> SysResult<()> {
        let (saved, is_crowded) = {
            let map = &self.state.read().map;
            let saved = map.within(range.clone()).filter(|(part, vma)| vma.saved_pages(part.start).is_some());
            (Vec::from_iter(saved.map(|(part, vma)| (part, vma.clone()))), map.count() > MAX_MAP_COUNT / 2)
        };
        let mut next = range.start;
        for (part, vma) in saved {
            let before = (next < part.start).then(|| InjectedCall::advise(next..part.start, advice));
            next = part.end;
            // The host reports a hole after it has discarded the rest.
            thread
                .execute(before.as_slice())
                .await
                .or_else(|it| if it == ENOMEM { Ok(()) } else { Err(it) })?;
            if is_crowded {
                // One more mapping for each discard would use up the guest's. This frees no memory, but reads the same.
                let fill = |offset, buffer: &mut [u8]| {
                    buffer.fill(0);
                    let read = |it: &super::MappedFile| {
                        it.file.read_at(task, it.offset_of(part.start + offset), buffer)
                    };
                    vma.file.as_ref().map(read).transpose().map(drop)
                };
                overwrite(thread, part.clone(), vma.protection, fill).await?;
            } else {
                let (vma, calls) = vma.new_part(part.clone(), None)?;
                thread.execute(&calls).await?;
                self.state.write().map.insert(part, vma);
            }
        }
        thread
            .execute((next < range.end).then(|| InjectedCall::advise(next..range.end, advice)).as_slice())
            .await
    }
}
