//! Directory listings. In a review layer, a listing merges the upper and the lower directory.

use super::resolve::{PathFd, WORLD_READ, WORLD_SEARCH, join};
use abi::errno::*;
use rustix::fs::{self, Mode, OFlags, RawDir, SeekFrom};
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Marks a cursor as being in the upper of two directories. The host's own are never negative.
const IN_UPPER: u64 = 1 << 63;

/// Gives each name but `.` and `..`, with the cursor of what follows it.
pub struct Names<'a> {
    directory: &'a PathFd<'a>,
    fd: OwnedFd,
    /// Whether `fd` is the lower directory, which comes first.
    is_in_lower: bool,
    batch: VecDeque<(Vec<u8>, u64)>,
}

fn open(directory: BorrowedFd<'_>) -> SysResult<OwnedFd> {
    Ok(fs::openat(directory, c".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

impl PathFd<'_> {
    /// Lists every name, hidden or not, from `cursor`, which is zero at first.
    pub(super) fn names(&self, cursor: u64) -> SysResult<Names<'_>> {
        self.require_public(WORLD_READ | WORLD_SEARCH)?;
        let lower = self.fd.lower().filter(|_| cursor & IN_UPPER == 0);
        let fd = open(lower.or(self.upper()).unwrap_or(self.fd.as_fd()))?;
        let position = if self.layer().is_some() { cursor & !IN_UPPER } else { cursor };
        if position != 0 {
            fs::seek(&fd, SeekFrom::Start(position))?;
        }
        Ok(Names { directory: self, fd, is_in_lower: lower.is_some(), batch: VecDeque::new() })
    }
}

impl Names<'_> {
    /// A name that both directories have is given with the lower, so that a copy made meanwhile does not repeat it.
    fn is_listed_from_this_side(&self, name: &[u8]) -> bool {
        let directory = self.directory;
        let Some((layer, lower)) = directory.layer().zip(directory.fd.lower()) else { return true };
        let is_of_lower = !layer.is_removed(&join(directory.relative_path(), name))
            && (self.is_in_lower || directory.export.host_status(lower, name).is_ok());
        is_of_lower == self.is_in_lower
    }

    /// Returns whether there may be more.
    fn read_batch(&mut self) -> SysResult<bool> {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut reader = RawDir::new(&self.fd, &mut buffer);
        let mark = if self.directory.layer().is_some() && !self.is_in_lower { IN_UPPER } else { 0 };
        while let Some(entry) = reader.next() {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") && self.is_listed_from_this_side(name) {
                self.batch.push_back((name.into(), entry.next_entry_cookie() | mark));
            }
            if reader.is_buffer_empty() {
                return Ok(true);
            }
        }
        let Some(upper) = self.directory.upper().filter(|_| self.is_in_lower) else { return Ok(false) };
        (self.fd, self.is_in_lower) = (open(upper)?, false);
        Ok(true)
    }
}

impl Iterator for Names<'_> {
    type Item = SysResult<(Vec<u8>, u64)>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.batch.is_empty() {
            match self.read_batch() {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => return Some(Err(error)),
            }
        }
        self.batch.pop_front().map(Ok)
    }
}
