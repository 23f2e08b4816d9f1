//! The bytes of a file that has been mapped, in a host file of its own: a memfd, or a file on a layer's disk.

use super::disk::no_space;
use crate::base::{Charge, Sink, Source, in_steps, with_scratch};
use crate::prelude::*;
use abi::memory::{PAGE_SIZE, page_down};
use rustix::fs::{FallocateFlags, SeekFrom};
use std::ops::Range;
use std::os::fd::OwnedFd;

pub struct Mappable {
    pub fd: Arc<OwnedFd>,
    pub charging: Charging,
    /// It has had a shared writable mapping, and so may have changed at any time.
    pub is_shared_writable: bool,
    /// Where a snapshot has all of it, until it is changed.
    pub last_saved: Option<super::saved::SavedExtents>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Charging {
    /// Pages that guests touch through mappings are charged when the Sentry next changes the file. Until then the memory
    /// limit covers them.
    InMemory,
    OnDisk,
    /// The file is on disk and has had a shared writable mapping, through which a guest can fill its holes unseen.
    WithHoles,
}

impl Mappable {
    pub fn allocated(&self) -> u64 {
        rustix::fs::fstat(&self.fd).map_or(0, |status| status.st_blocks as u64 * 512)
    }

    /// Charges for every page up to `end`.
    pub fn cover(end: u64, charge: &mut Charge) -> SysResult<()> {
        charge.resize(charge.bytes().max(end.next_multiple_of(PAGE_SIZE))).then_some(()).or_errno(ENOSPC)
    }

    /// Runs `change`, which may give pages to `range`, if there is room for them.
    fn within_budget<T>(
        &self,
        charge: &mut Charge,
        range: Range<u64>,
        change: impl FnOnce() -> rustix::io::Result<T>,
    ) -> SysResult<T> {
        if self.charging == Charging::WithHoles {
            return Self::cover(range.end, charge).and_then(|()| change().map_err(no_space));
        }
        let has_pages = || self.next_extent(range.start, true).is_ok_and(|hole| hole >= range.end);
        let most = range.end.next_multiple_of(PAGE_SIZE) - page_down(range.start);
        if !charge.resize(charge.bytes().saturating_add(most)) && !has_pages() {
            return err(ENOSPC);
        }
        let result = change();
        let _ = charge.resize(self.allocated());
        Ok(result?)
    }

    pub fn read(&self, offset: u64, length: usize, sink: &mut dyn Sink) -> SysResult<usize> {
        in_steps(length, |done| {
            with_scratch(length - done, |buffer| {
                let count = rustix::io::pread(&self.fd, &mut *buffer, offset + done as u64)?;
                sink.put(&buffer[..count])
            })
        })
    }

    pub fn write(&self, offset: u64, source: &mut dyn Source, charge: &mut Charge) -> SysResult<usize> {
        in_steps(source.remaining(), |done| {
            with_scratch(source.remaining(), |buffer| {
                let (at, count) = (offset + done as u64, source.peek(buffer)?);
                let write = || platform::host::write_at(&self.fd, &buffer[..count], at);
                self.within_budget(charge, at..at + count as u64, write)
                    .inspect(|count| source.advance(*count))
            })
        })
    }

    pub fn resize(&self, size: u64, charge: &mut Charge) -> SysResult<()> {
        let has_charged_holes = self.charging == Charging::WithHoles;
        if has_charged_holes {
            Self::cover(size, charge)?;
        }
        rustix::fs::ftruncate(&self.fd, size)?;
        let least = if has_charged_holes { size.next_multiple_of(PAGE_SIZE) } else { 0 };
        let _ = charge.resize(self.allocated().max(least));
        Ok(())
    }

    pub fn allocate(&self, range: Range<u64>, charge: &mut Charge) -> SysResult<()> {
        let (start, length) = (range.start, range.end - range.start);
        self.within_budget(charge, range, || {
            rustix::fs::fallocate(&self.fd, FallocateFlags::KEEP_SIZE, start, length)
        })
    }

    pub fn punch(&self, range: Range<u64>, charge: &mut Charge) -> SysResult<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.fd, flags, range.start, range.end - range.start)?;
        if self.charging != Charging::WithHoles {
            let _ = charge.resize(self.allocated());
        }
        Ok(())
    }

    /// `SEEK_HOLE` or else `SEEK_DATA`.
    pub fn next_extent(&self, offset: u64, hole: bool) -> SysResult<u64> {
        Ok(rustix::fs::seek(&self.fd, if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) })?)
    }
}
