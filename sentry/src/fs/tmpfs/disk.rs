//! The host files that hold the data of a layer on disk. They have no names, so nothing is left when the sandbox ends.
//!
//! Guests' files share the pages of one host file. A file that is mapped needs a host file of its own, which the
//! supervisor makes.

use super::extents::ZEROS;
use crate::config::DiskFiles;
use crate::prelude::*;
use gofer_protocol::wire;
use rustix::fs::FallocateFlags;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;

/// Freed pages are kept for reuse up to this many bytes, since punching a hole is slow, and may first write them out.
const MAX_KEPT: u64 = 256 << 20;

pub struct Disk {
    pub file: OwnedFd,
    supervisor: Mutex<OwnedFd>,
    free: Mutex<FreePages>,
}

/// Offsets and lengths are whole pages.
#[derive(Default)]
struct FreePages {
    /// Pages that hold old data.
    kept: Ranges,
    punched: Ranges,
    /// Every page from here on is free too.
    end: u64,
}

/// Ranges that do not touch, as their ends by their starts.
#[derive(Default)]
struct Ranges {
    ends: BTreeMap<u64, u64>,
    total: u64,
}

impl Ranges {
    fn add(&mut self, Range { mut start, mut end }: Range<u64>) {
        self.total += end - start;
        end = self.ends.remove(&end).unwrap_or(end);
        if let Some((earlier, _)) = self.ends.range(..start).next_back().filter(|(_, end)| **end == start) {
            start = *earlier;
        }
        self.ends.insert(start, end);
    }

    /// Takes from the range that starts at `wanted`, or else from the lowest.
    fn take(&mut self, wanted: Option<u64>, length: u64) -> Option<Range<u64>> {
        let (start, end) =
            wanted.and_then(|it| self.ends.remove_entry(&it)).or_else(|| self.ends.pop_first())?;
        let taken = start..end.min(start + length);
        self.ends.extend((taken.end < end).then_some((taken.end, end)));
        self.total -= taken.end - start;
        Some(taken)
    }
}

/// What a host's refusal means to a guest, whose file is not what is too large.
pub fn no_space(error: rustix::io::Errno) -> Errno {
    match error.into() {
        EFBIG | EDQUOT => ENOSPC,
        error => error,
    }
}

impl Disk {
    pub fn new(DiskFiles { file, supervisor }: DiskFiles) -> Arc<Self> {
        Arc::new(Self { file, supervisor: Mutex::new(supervisor), free: Mutex::default() })
    }

    /// From one page up to `length` bytes of whole pages, at `wanted` if that is free. They may hold old data.
    pub fn allocate(&self, wanted: Option<u64>, length: u64) -> Range<u64> {
        let FreePages { kept, punched, end } = &mut *self.free.lock();
        kept.take(wanted, length).or_else(|| punched.take(wanted, length)).unwrap_or_else(|| {
            *end += length;
            *end - length..*end
        })
    }

    pub fn free(&self, range: Range<u64>) {
        let mut free = self.free.lock();
        free.kept.add(range);
        if free.kept.total <= MAX_KEPT {
            return;
        }
        let kept = std::mem::take(&mut free.kept);
        drop(free);
        for (start, end) in kept.ends {
            // Where the host cannot punch holes, the pages are reused all the same.
            let _ = self.punch(start..end);
            self.free.lock().punched.add(start..end);
        }
    }

    fn punch(&self, range: Range<u64>) -> rustix::io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, flags, range.start, range.end - range.start)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> SysResult<()> {
        write_all(&self.file, offset, bytes)
    }

    /// Makes a range read as zeros, and has the host reserve its space.
    pub fn zero(&self, range: Range<u64>) -> SysResult<()> {
        let length = range.end - range.start;
        if length > 16 * ZEROS.len() as u64 && self.punch(range.clone()).is_ok() {
            return rustix::fs::fallocate(&self.file, FallocateFlags::empty(), range.start, length)
                .map_err(no_space);
        }
        let mut starts = range.clone().step_by(ZEROS.len());
        starts
            .try_for_each(|start| self.write(start, &ZEROS[..ZEROS.len().min((range.end - start) as usize)]))
    }

    /// Another empty host file.
    pub fn new_file(&self) -> SysResult<OwnedFd> {
        let supervisor = self.supervisor.lock();
        wire::send(&*supervisor, &(), &[])?;
        let ((), mut files) = wire::receive(&*supervisor)?;
        files.pop().or_errno(ENFILE)
    }
}

pub fn write_all(file: &OwnedFd, mut offset: u64, mut bytes: &[u8]) -> SysResult<()> {
    while !bytes.is_empty() {
        let count = Some(platform::host::write_at(file, bytes, offset).map_err(no_space)?);
        let count = count.filter(|count| *count > 0).or_errno(ENOSPC)?;
        (offset, bytes) = (offset + count as u64, &bytes[count..]);
    }
    Ok(())
}
