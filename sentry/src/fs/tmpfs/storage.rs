//! Where the pages are that a regular file has of its own: in the Sentry's heap or on a layer's disk, until the file is
//! first mapped and moves to a host file of its own.

use super::Store;
use super::disk::write_all;
use super::disk_extents::DiskExtents;
use super::extents::Extents;
use super::mappable::{Charging, Mappable};
use crate::base::{Charge, Sink, Source};
use crate::prelude::*;
use rustix::fs::MemfdFlags;
use std::ops::Range;

pub enum Storage {
    Heap(Extents),
    Disk(DiskExtents),
    Mappable(Mappable),
}

impl Storage {
    pub(super) fn new(store: &Store) -> Self {
        match &store.disk {
            Some(disk) => Self::Disk(DiskExtents::new(disk.clone(), store.overhead.open())),
            None => Self::Heap(Extents::default()),
        }
    }

    pub fn read(&self, offset: u64, length: usize, sink: &mut dyn Sink) -> SysResult<usize> {
        match self {
            Self::Heap(extents) => extents.read(offset, length, sink),
            Self::Disk(extents) => extents.read(offset, length, sink),
            Self::Mappable(file) => file.read(offset, length, sink),
        }
    }

    pub fn write(&mut self, offset: u64, source: &mut dyn Source, charge: &mut Charge) -> SysResult<usize> {
        match self {
            Self::Heap(extents) => extents.write(offset, source, charge),
            Self::Disk(extents) => extents.write(offset, source, charge),
            Self::Mappable(file) => file.write(offset, source, charge),
        }
    }

    pub fn allocate(&mut self, range: Range<u64>, charge: &mut Charge) -> SysResult<()> {
        match self {
            Self::Heap(extents) => extents.allocate(range, charge),
            Self::Disk(extents) => extents.allocate(range, charge),
            Self::Mappable(file) => file.allocate(range, charge),
        }
    }

    pub fn punch(&mut self, range: Range<u64>, charge: &mut Charge) -> SysResult<()> {
        match self {
            Self::Heap(extents) => extents.punch(range, charge),
            Self::Disk(extents) => extents.punch(range, charge)?,
            Self::Mappable(file) => file.punch(range, charge)?,
        }
        Ok(())
    }

    /// The first offset from `offset` on that has no page, or else that has one. `u64::MAX` if there is none.
    pub fn next_extent(&self, offset: u64, hole: bool) -> u64 {
        match self {
            Self::Heap(extents) if hole => extents.next_hole(offset),
            Self::Heap(extents) => extents.next_data(offset),
            Self::Disk(extents) if hole => extents.next_hole(offset),
            Self::Disk(extents) => extents.next_data(offset),
            Self::Mappable(file) => {
                file.next_extent(offset, hole).unwrap_or(if hole { offset } else { u64::MAX })
            }
        }
    }

    /// A new host file with the same pages. `None` if they are in one already.
    pub fn copy_to_host_file(&self) -> SysResult<Option<Mappable>> {
        let (fd, charging) = match self {
            Self::Heap(extents) => {
                let memfd = rustix::fs::memfd_create(c"tmpfs", MemfdFlags::CLOEXEC).or_errno(ENOMEM)?;
                extents
                    .iter()
                    .try_for_each(|(start, bytes)| write_all(&memfd, start, bytes))
                    .or_errno(ENOMEM)?;
                (memfd, Charging::InMemory)
            }
            Self::Disk(extents) => {
                let file = extents.disk().new_file()?;
                extents.copy_to(&file).or_errno(ENOMEM)?;
                (file, Charging::OnDisk)
            }
            Self::Mappable(_) => return Ok(None),
        };
        Ok(Some(Mappable { fd: fd.into(), charging, is_shared_writable: false, last_saved: None }))
    }
}
