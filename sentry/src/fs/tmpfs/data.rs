//! A regular file's bytes: the pages that it has of its own, and those that it shares with a snapshot.

use super::Store;
use super::disk::write_all;
use super::mappable::{Charging, Mappable};
use super::saved::SavedExtents;
use super::storage::Storage;
use crate::base::{Charge, Sink, Source, in_steps, with_scratch};
use crate::prelude::*;
use crate::vfs::Extent;
use abi::memory::{PAGE_SIZE, page_down};
use std::ops::Range;
use std::os::fd::OwnedFd;

/// Offsets and sizes are below 2^63.
pub(super) struct Data {
    pub size: u64,
    pub storage: Storage,
    pub charge: Charge,
    /// No page is both here and in `storage`, and a `Storage::Mappable` has them all.
    pub saved: Option<Box<(SavedExtents, Charge)>>,
}

fn whole_pages(range: Range<u64>) -> Range<u64> {
    page_down(range.start)..range.end.checked_next_multiple_of(PAGE_SIZE).unwrap_or(page_down(u64::MAX))
}

impl Data {
    pub fn new(store: &Store) -> Self {
        Self { size: 0, storage: Storage::new(store), charge: store.space.open(), saved: None }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The bytes of its pages.
    pub fn allocated(&self) -> u64 {
        match &self.storage {
            Storage::Mappable(file) => file.allocated(),
            _ => self.charge.bytes() + self.saved.as_ref().map_or(0, |saved| saved.0.total()),
        }
    }

    pub fn read(&self, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let length = sink.free_space().min(self.size.saturating_sub(offset) as usize);
        let Some(saved) = &self.saved else { return self.storage.read(offset, length, sink) };
        in_steps(length, |done| {
            let (offset, rest) = (offset + done as u64, (length - done) as u64);
            match saved.0.next(offset) {
                Some((run, pages)) if run.start == offset => {
                    with_scratch(rest.min(run.end - offset) as usize, |buffer| {
                        pages.read(buffer).and_then(|()| sink.put(buffer))
                    })
                }
                next => self.storage.read(
                    offset,
                    next.map_or(rest, |(run, _)| rest.min(run.start - offset)) as usize,
                    sink,
                ),
            }
        })
    }

    fn charge_saved(&mut self, bytes: u64) {
        self.saved.iter_mut().for_each(|saved| _ = saved.1.resize(bytes));
    }

    fn forget_saved(&mut self, pages: Range<u64>) {
        if let Some((saved, charge)) = self.saved.as_deref_mut() {
            saved.remove(pages);
            let _ = charge.resize(charge.bytes().min(saved.total()));
        }
        self.saved.take_if(|saved| saved.0.total() == 0);
    }

    /// Makes the pages that a range touches the file's own, before they are changed.
    fn unshare(&mut self, range: Range<u64>) -> SysResult<()> {
        if let Storage::Mappable(file) = &mut self.storage {
            file.last_saved = None;
        }
        let range = if range.is_empty() { 0..0 } else { whole_pages(range) };
        while let Some((run, pages)) =
            self.saved.as_ref().and_then(|it| it.0.next(range.start)).filter(|(run, _)| run.start < range.end)
        {
            // Not the scratch buffer, which the storage needs.
            let mut buffer = vec![0; (run.end.min(range.end) - run.start).min(64 << 10) as usize];
            pages.read(&mut buffer)?;
            // The copy takes over the charge, or a full file system would refuse to overwrite.
            let held = self.saved.as_ref().map_or(0, |saved| saved.1.bytes());
            self.charge_saved(held.saturating_sub(buffer.len() as u64));
            let written = self.storage.write(run.start, &mut &buffer[..], &mut self.charge);
            let count = page_down(*written.as_ref().unwrap_or(&0) as u64);
            self.charge_saved(held.saturating_sub(count));
            self.forget_saved(run.start..run.start + count);
            if written? < buffer.len() {
                return err(ENOSPC);
            }
        }
        Ok(())
    }

    pub fn write(&mut self, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        self.unshare(offset..offset + source.remaining() as u64)?;
        let count = self.storage.write(offset, source, &mut self.charge)?;
        if count > 0 {
            self.size = self.size.max(offset + count as u64);
        }
        Ok(count)
    }

    pub fn resize(&mut self, size: u64) -> SysResult<()> {
        match &mut self.storage {
            Storage::Mappable(file) => {
                file.last_saved = None;
                file.resize(size, &mut self.charge)?
            }
            _ if size > self.size => {}
            _ => self.punch(size..page_down(u64::MAX))?,
        }
        self.size = size;
        Ok(())
    }

    /// Leaves the size as it is.
    pub fn allocate(&mut self, range: Range<u64>) -> SysResult<()> {
        self.unshare(range.clone())?;
        self.storage.allocate(range, &mut self.charge)
    }

    pub fn punch(&mut self, range: Range<u64>) -> SysResult<()> {
        let start = range.start.next_multiple_of(PAGE_SIZE).min(range.end);
        let end = page_down(range.end).max(start);
        self.unshare(range.start..start).and_then(|()| self.unshare(end..range.end))?;
        if start < end {
            self.forget_saved(start..end);
        }
        self.storage.punch(range, &mut self.charge)
    }

    /// `SEEK_HOLE` or else `SEEK_DATA`.
    pub fn next_extent(&self, offset: u64, hole: bool) -> SysResult<u64> {
        if offset >= self.size {
            return err(ENXIO);
        }
        let next_saved =
            |offset| self.saved.as_ref().and_then(|saved| saved.0.next(offset)).map(|(run, _)| run);
        let mut found = self.storage.next_extent(offset, hole);
        if !hole {
            let found = next_saved(offset).map_or(found, |run| found.min(run.start));
            return Some(found).filter(|found| *found < self.size).or_errno(ENXIO);
        }
        while let Some(run) = next_saved(found).filter(|run| run.start == found) {
            found = self.storage.next_extent(run.end, true);
        }
        Ok(found.min(self.size))
    }

    /// The part of a snapshot that is all of this file, if it is a program or a library. Clones can map that and share it.
    /// Any other file is copied when it is mapped, since even a private mapping shows later writes.
    pub fn saved_program(&self) -> Option<Extent> {
        let (_, pages) =
            self.saved.as_ref()?.0.next(0).filter(|(run, _)| *run == whole_pages(0..self.size))?;
        let mut magic = [0; 4];
        pages.read(&mut magic).ok().filter(|()| magic == abi::elf::MAGIC)?;
        Some(Extent { fd: pages.file.fd().ok()?.clone(), start: pages.offset, size: self.size })
    }

    /// The host file that holds the bytes from now on.
    pub fn host_file(&mut self, shared_writable: bool) -> SysResult<Arc<OwnedFd>> {
        if let Some(file) = self.storage.copy_to_host_file()? {
            for (run, pages) in self.saved.iter().flat_map(|saved| saved.0.iter()) {
                let length = (run.end - run.start) as usize;
                let copy = |done| {
                    with_scratch(length - done, |buffer| {
                        pages.after(done as u64).read(buffer)?;
                        write_all(&file.fd, run.start + done as u64, buffer).map(|()| buffer.len())
                    })
                };
                in_steps(length, copy).ok().filter(|count| *count == length).or_errno(ENOMEM)?;
            }
            rustix::fs::ftruncate(&file.fd, self.size)?;
            let is_all_saved = self.charge.bytes() == 0;
            let saved = self.saved.take().map(|saved| {
                self.charge.absorb(saved.1);
                saved.0
            });
            self.storage = Storage::Mappable(Mappable { last_saved: saved.filter(|_| is_all_saved), ..file });
        }
        let Storage::Mappable(file) = &mut self.storage else { return err(EIO) };
        if shared_writable && file.charging == Charging::OnDisk {
            Mappable::cover(self.size, &mut self.charge).or_errno(ENOMEM)?;
            file.charging = Charging::WithHoles;
        }
        file.is_shared_writable |= shared_writable;
        Ok(file.fd.clone())
    }
}
