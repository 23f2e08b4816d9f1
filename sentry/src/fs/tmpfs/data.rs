//! A regular file's bytes: in the Sentry's heap or on a layer's disk, until the file is first mapped and moves to a host
//! file of its own.

use super::Store;
use super::disk::write_all;
use super::disk_extents::DiskExtents;
use super::extents::Extents;
use super::mappable::{Charging, Mappable};
use crate::base::{Charge, Sink, Source};
use crate::prelude::*;
use rustix::fs::MemfdFlags;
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
    Disk(DiskExtents),
    Mappable(Mappable),
}

impl Data {
    pub fn new(store: &Store) -> Self {
        let storage = match &store.disk {
            Some(disk) => Storage::Disk(DiskExtents::new(disk.clone(), store.overhead.open())),
            None => Storage::Heap(Extents::default()),
        };
        Self { size: 0, storage, charge: store.space.open() }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The bytes of its pages.
    pub fn allocated(&self) -> u64 {
        if let Storage::Mappable(file) = &self.storage { file.allocated() } else { self.charge.bytes() }
    }

    pub fn read(&self, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let length = sink.free_space().min(self.size.saturating_sub(offset) as usize);
        match &self.storage {
            Storage::Heap(extents) => extents.read(offset, length, sink),
            Storage::Disk(extents) => extents.read(offset, length, sink),
            Storage::Mappable(file) => file.read(offset, length, sink),
        }
    }

    pub fn write(&mut self, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        let count = match &mut self.storage {
            Storage::Heap(extents) => extents.write(offset, source, &mut self.charge),
            Storage::Disk(extents) => extents.write(offset, source, &mut self.charge),
            Storage::Mappable(file) => file.write(offset, source, &mut self.charge),
        }?;
        if count > 0 {
            self.size = self.size.max(offset + count as u64);
        }
        Ok(count)
    }

    pub fn resize(&mut self, size: u64) -> SysResult<()> {
        match &self.storage {
            Storage::Mappable(file) => file.resize(size, &mut self.charge)?,
            _ if size > self.size => {}
            _ => self.punch(size..u64::MAX)?,
        }
        self.size = size;
        Ok(())
    }

    /// Leaves the size as it is.
    pub fn allocate(&mut self, range: Range<u64>) -> SysResult<()> {
        match &mut self.storage {
            Storage::Heap(extents) => extents.allocate(range, &mut self.charge),
            Storage::Disk(extents) => extents.allocate(range, &mut self.charge),
            Storage::Mappable(file) => file.allocate(range, &mut self.charge),
        }
    }

    pub fn punch(&mut self, range: Range<u64>) -> SysResult<()> {
        match &mut self.storage {
            Storage::Heap(extents) => extents.punch(range, &mut self.charge),
            Storage::Disk(extents) => extents.punch(range, &mut self.charge)?,
            Storage::Mappable(file) => file.punch(range, &mut self.charge)?,
        }
        Ok(())
    }

    /// `SEEK_HOLE` or else `SEEK_DATA`.
    pub fn next_extent(&self, offset: u64, hole: bool) -> SysResult<u64> {
        let found = match &self.storage {
            _ if offset >= self.size => return err(ENXIO),
            Storage::Heap(extents) if hole => extents.next_hole(offset),
            Storage::Heap(extents) => extents.next_data(offset),
            Storage::Disk(extents) if hole => extents.next_hole(offset),
            Storage::Disk(extents) => extents.next_data(offset),
            Storage::Mappable(file) => return file.next_extent(offset, hole),
        };
        if hole || found < self.size { Ok(found.min(self.size)) } else { err(ENXIO) }
    }

    /// The host file that holds the bytes from now on.
    pub fn host_file(&mut self, shared_writable: bool) -> SysResult<Arc<OwnedFd>> {
        let (fd, charging) = match &mut self.storage {
            Storage::Heap(extents) => {
                let memfd = rustix::fs::memfd_create(c"tmpfs", MemfdFlags::CLOEXEC).or_errno(ENOMEM)?;
                extents
                    .iter()
                    .try_for_each(|(start, bytes)| write_all(&memfd, start, bytes))
                    .or_errno(ENOMEM)?;
                (memfd, Charging::InMemory)
            }
            Storage::Disk(extents) => {
                let file = extents.disk().new_file()?;
                extents.copy_to(&file).or_errno(ENOMEM)?;
                (file, Charging::OnDisk)
            }
            Storage::Mappable(file) => {
                if shared_writable && file.charging == Charging::OnDisk {
                    Mappable::cover(self.size, &mut self.charge).or_errno(ENOMEM)?;
                    file.charging = Charging::WithHoles;
                }
                return Ok(file.fd.clone());
            }
        };
        rustix::fs::ftruncate(&fd, self.size)?;
        self.storage = Storage::Mappable(Mappable { fd: fd.into(), charging });
        self.host_file(shared_writable)
    }
}
