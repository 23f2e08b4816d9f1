//! A regular file's bytes: in the Sentry's heap, until the file is first mapped and moves to a memfd.

use super::extents::{Extents, in_steps};
use crate::base::{Budget, Charge, Sink, Source, with_scratch};
use crate::prelude::*;
use abi::memory::{PAGE_SIZE, page_down};
use rustix::fs::{FallocateFlags, MemfdFlags, SeekFrom};
use std::ops::Range;
use std::os::fd::OwnedFd;

/// Offsets and sizes are below 2^63.
pub(super) struct Data {
    size: u64,
    storage: Storage,
    charge: Charge,
}

enum Storage {
    Heap(Extents),
    /// Pages that guests touch through mappings are charged when the Sentry next changes the file.
    Memfd(Arc<OwnedFd>),
}

fn allocated(memfd: &OwnedFd) -> u64 {
    rustix::fs::fstat(memfd).map_or(0, |status| status.st_blocks as u64 * 512)
}

/// Runs `change`, which may give pages to `range`, if there is room for them.
fn within_budget<T>(
    memfd: &OwnedFd,
    charge: &mut Charge,
    range: Range<u64>,
    change: impl FnOnce() -> SysResult<T>,
) -> SysResult<T> {
    let has_pages =
        || rustix::fs::seek(memfd, SeekFrom::Hole(range.start)).is_ok_and(|hole| hole >= range.end);
    let most = range.end.next_multiple_of(PAGE_SIZE) - page_down(range.start);
    if !charge.resize(charge.bytes().saturating_add(most)) && !has_pages() {
        return err(ENOSPC);
    }
    let result = change();
    let _ = charge.resize(allocated(memfd));
    result
}

impl Data {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { size: 0, storage: Storage::Heap(Extents::default()), charge: budget.open() }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The bytes of its pages.
    pub fn allocated(&self) -> u64 {
        match &self.storage {
            Storage::Heap(_) => self.charge.bytes(),
            Storage::Memfd(memfd) => allocated(memfd),
        }
    }

    pub fn read(&self, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let length = sink.free_space().min(self.size.saturating_sub(offset) as usize);
        match &self.storage {
            Storage::Heap(extents) => extents.read(offset, length, sink),
            Storage::Memfd(memfd) => in_steps(length, |done| {
                with_scratch(length - done, |buffer| {
                    let count = rustix::io::pread(memfd, &mut *buffer, offset + done as u64)?;
                    sink.put(&buffer[..count])
                })
            }),
        }
    }

    pub fn write(&mut self, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        let count = match &mut self.storage {
            Storage::Heap(extents) => extents.write(offset, source, &mut self.charge)?,
            Storage::Memfd(memfd) => in_steps(source.remaining(), |done| {
                with_scratch(source.remaining(), |buffer| {
                    let (at, count) = (offset + done as u64, source.peek(buffer)?);
                    let write = || Ok(platform::host::write_at(&*memfd, &buffer[..count], at)?);
                    within_budget(memfd, &mut self.charge, at..at + count as u64, write)
                        .inspect(|count| source.advance(*count))
                })
            })?,
        };
        if count > 0 {
            self.size = self.size.max(offset + count as u64);
        }
        Ok(count)
    }

    pub fn resize(&mut self, size: u64) -> SysResult<()> {
        match &mut self.storage {
            Storage::Heap(_) if size > self.size => {}
            Storage::Heap(extents) => extents.punch(size..u64::MAX, &mut self.charge),
            Storage::Memfd(memfd) => {
                rustix::fs::ftruncate(&*memfd, size)?;
                let _ = self.charge.resize(allocated(memfd));
            }
        }
        self.size = size;
        Ok(())
    }

    /// Leaves the size as it is.
    pub fn allocate(&mut self, range: Range<u64>) -> SysResult<()> {
        match &mut self.storage {
            Storage::Heap(extents) => extents.allocate(range, &mut self.charge),
            Storage::Memfd(memfd) => within_budget(memfd, &mut self.charge, range.clone(), || {
                Ok(rustix::fs::fallocate(
                    &*memfd,
                    FallocateFlags::KEEP_SIZE,
                    range.start,
                    range.end - range.start,
                )?)
            }),
        }
    }

    pub fn punch(&mut self, range: Range<u64>) -> SysResult<()> {
        match &mut self.storage {
            Storage::Heap(extents) => extents.punch(range, &mut self.charge),
            Storage::Memfd(memfd) => {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(&*memfd, flags, range.start, range.end - range.start)?;
                let _ = self.charge.resize(allocated(memfd));
            }
        }
        Ok(())
    }

    /// `SEEK_HOLE` or else `SEEK_DATA`.
    pub fn next_extent(&self, offset: u64, hole: bool) -> SysResult<u64> {
        match &self.storage {
            _ if offset >= self.size => err(ENXIO),
            Storage::Heap(extents) if hole => Ok(extents.next_hole(offset).min(self.size)),
            Storage::Heap(extents) => {
                Some(extents.next_data(offset)).filter(|data| *data < self.size).or_errno(ENXIO)
            }
            Storage::Memfd(memfd) => Ok(rustix::fs::seek(
                memfd,
                if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) },
            )?),
        }
    }

    /// The memfd that holds the bytes from now on.
    pub fn memfd(&mut self) -> SysResult<Arc<OwnedFd>> {
        let extents = match &self.storage {
            Storage::Heap(extents) => extents,
            Storage::Memfd(memfd) => return Ok(memfd.clone()),
        };
        let memfd = Arc::new(rustix::fs::memfd_create(c"tmpfs", MemfdFlags::CLOEXEC).or_errno(ENOMEM)?);
        for (start, bytes) in extents.iter() {
            let write = |done| Ok(platform::host::write_at(&memfd, &bytes[done..], start + done as u64)?);
            if in_steps(bytes.len(), write)? < bytes.len() {
                return err(ENOMEM);
            }
        }
        rustix::fs::ftruncate(&memfd, self.size)?;
        self.storage = Storage::Memfd(memfd.clone());
        Ok(memfd)
    }
}
