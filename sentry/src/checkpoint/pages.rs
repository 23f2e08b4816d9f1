//! The files of pages, which hold a snapshot's memory and the contents of its files.
//!
//! Each save makes one, and may point into those of earlier saves. The supervisor writes it, and the Sentry only ever
//! gets a read-only descriptor. So it never changes, and a sandbox and all its clones can map it.

use super::{Deserialize, Error, Result, Serialize, damaged};
use crate::snapshot::{MAX_CHUNK, MemoryRange, MemoryReply, MemoryRun, PagesRequest, UsedPages};
use abi::errno::*;
use abi::memory::{PAGE_SIZE, is_page_aligned};
use gofer_protocol::wire;
use hashbrown::HashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

/// A save points into at most this many earlier files. It copies what it needs from the others.
const MAX_EARLIER_FILES: usize = 7;
/// How many ranges go in one request.
const MAX_RANGES: usize = 4096;

pub struct PagesFile {
    number: u32,
    /// With its size. Set when the save that writes it has finished.
    fd: OnceLock<(Arc<OwnedFd>, u64)>,
    /// How many of its bytes the last save pointed to.
    used: AtomicU64,
}

/// A page in a file of pages, and those after it.
#[derive(Clone)]
pub struct Pages {
    pub file: Arc<PagesFile>,
    pub offset: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PagesRecord {
    file: u32,
    offset: u64,
}

impl PagesFile {
    pub fn number(&self) -> u32 {
        self.number
    }

    /// `EIO` for the file of a save that has not finished.
    pub fn fd(&self) -> SysResult<&Arc<OwnedFd>> {
        self.fd.get().map(|(fd, _)| fd).or_errno(EIO)
    }

    fn size(&self) -> u64 {
        self.fd.get().map_or(0, |(_, size)| *size)
    }

    fn set_fd(&self, fd: OwnedFd) -> SysResult<()> {
        let size = rustix::fs::fstat(&fd)?.st_size as u64;
        self.fd.set((fd.into(), size)).or_errno(EIO)
    }
}

impl PartialEq for Pages {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && self.offset == other.offset
    }
}

impl Pages {
    pub fn after(&self, bytes: u64) -> Self {
        Self { file: self.file.clone(), offset: self.offset + bytes }
    }

    pub fn read(&self, mut buffer: &mut [u8]) -> SysResult<()> {
        let mut offset = self.offset;
        while !buffer.is_empty() {
            let count = Some(rustix::io::pread(self.file.fd()?, &mut *buffer, offset)?);
            let count = count.filter(|count| *count > 0).or_errno(EIO)?;
            (offset, buffer) = (offset + count as u64, &mut buffer[count..]);
        }
        Ok(())
    }
}

/// The files of the snapshot that is being restored.
pub struct RestoredPagesFiles(BTreeMap<u32, Arc<PagesFile>>);

impl RestoredPagesFiles {
    pub fn new(files: Vec<(u32, OwnedFd)>) -> SysResult<Self> {
        let open = |(number, fd)| {
            let file = PagesFile { number, fd: OnceLock::new(), used: u64::MAX.into() };
            file.set_fd(fd).map(|()| (number, Arc::new(file)))
        };
        files.into_iter().map(open).collect::<SysResult<_>>().map(Self)
    }

    pub(super) fn find(&self, PagesRecord { file, offset }: PagesRecord, length: u64) -> Result<Pages> {
        let is_within =
            |file: &&Arc<PagesFile>| offset.checked_add(length).is_some_and(|end| end <= file.size());
        let file = self.0.get(&file).filter(is_within).filter(|_| is_page_aligned(offset));
        Ok(Pages {
            file: file.ok_or_else(|| damaged("a file of pages is missing or cut short"))?.clone(),
            offset,
        })
    }

    pub fn downgrade(&self) -> Vec<Weak<PagesFile>> {
        self.0.values().map(Arc::downgrade).collect()
    }
}

/// The Sentry's end of a save: it has the supervisor add to the new file of pages, and to the state.
pub struct PagesWriter {
    socket: OwnedFd,
    file: Arc<PagesFile>,
    end: u64,
    /// The earlier files that this save may point into.
    kept: Vec<Arc<PagesFile>>,
    /// Where ranges of the other earlier files have been copied to.
    copied: HashMap<(u32, Range<u64>), u64>,
    used: BTreeMap<u32, (Arc<PagesFile>, Vec<Range<u64>>)>,
}

fn lost(error: Errno) -> Error {
    Error(format!("the supervisor has stopped the save: {error}"))
}

impl PagesWriter {
    /// `number` is that of the new file, and `earlier` are those that the sandbox has read from or written.
    pub fn new(socket: OwnedFd, number: u32, earlier: &[Weak<PagesFile>]) -> Self {
        // A file that is mostly unused would take more space than a copy of the rest.
        let is_dense = |file: &Arc<PagesFile>| file.used.load(Relaxed) >= file.size() / 4;
        let mut kept = Vec::from_iter(earlier.iter().filter_map(Weak::upgrade).filter(is_dense));
        if kept.len() > MAX_EARLIER_FILES {
            kept.sort_by_key(|file| std::cmp::Reverse(file.size()));
            kept.truncate(MAX_EARLIER_FILES / 2);
        }
        let file = Arc::new(PagesFile { number, fd: OnceLock::new(), used: 0.into() });
        Self { socket, file, end: 0, kept, copied: HashMap::new(), used: BTreeMap::new() }
    }

    pub fn file(&self) -> &Arc<PagesFile> {
        &self.file
    }

    fn send(&self, request: &PagesRequest, fds: &[BorrowedFd<'_>]) -> Result<()> {
        wire::send(&self.socket, request, fds).map_err(lost)
    }

    fn advance(&mut self, length: u64) -> Pages {
        let pages = Pages { file: self.file.clone(), offset: self.end };
        self.end += length.next_multiple_of(PAGE_SIZE);
        pages
    }

    /// Appends bytes, and zeros up to the next page. What is appended next follows it directly.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Pages> {
        bytes
            .chunks(MAX_CHUNK)
            .try_for_each(|chunk| self.send(&PagesRequest::Write(chunk.to_vec().into()), &[]))?;
        Ok(self.advance(bytes.len() as u64))
    }

    /// Like `write`, for a range of a regular host file or a memfd.
    pub fn copy(&mut self, file: impl AsFd, range: Range<u64>) -> Result<Pages> {
        self.send(&PagesRequest::Copy(range.clone()), &[file.as_fd()])?;
        Ok(self.advance(range.end - range.start))
    }

    /// Appends the private pages that a stub has in these ranges. Each run is within one range. `None` stands for zeros.
    pub fn copy_memory(
        &mut self,
        stub: i32,
        ranges: &[MemoryRange],
    ) -> Result<Vec<(Range<u64>, Option<Pages>)>> {
        let mut all = Vec::new();
        for ranges in ranges.chunks(MAX_RANGES) {
            self.send(&PagesRequest::Memory { stub, ranges: ranges.into() }, &[])?;
            self.end = loop {
                match wire::receive(&self.socket).map_err(lost)?.0 {
                    MemoryReply::Runs(runs) => {
                        all.extend(runs.into_iter().map(|MemoryRun { addresses, offset }| {
                            (addresses, offset.map(|offset| Pages { file: self.file.clone(), offset }))
                        }))
                    }
                    MemoryReply::Done { end } => break end,
                    MemoryReply::Failed(cause) => return Err(Error(cause)),
                }
            };
        }
        Ok(all)
    }

    /// Pages with the same contents that this save may point to: these, or else a copy. An object that gets a copy is to
    /// use it once the save has succeeded, so that the older file can go.
    pub fn keep(&mut self, pages: &Pages, length: u64) -> Result<Pages> {
        if self.kept.iter().chain([&self.file]).any(|file| Arc::ptr_eq(file, &pages.file)) {
            return Ok(pages.clone());
        }
        let key = (pages.file.number, pages.offset..pages.offset + length);
        if let Some(offset) = self.copied.get(&key) {
            return Ok(Pages { file: self.file.clone(), offset: *offset });
        }
        let copy = self.copy(pages.file.fd()?, key.1.clone())?;
        self.copied.insert(key, copy.offset);
        Ok(copy)
    }

    /// For pages that one of the methods above has given.
    pub fn record(&mut self, Pages { file, offset }: &Pages, length: u64) -> PagesRecord {
        let (_, ranges) = self.used.entry(file.number).or_insert_with(|| (file.clone(), Vec::new()));
        let end = offset + length.next_multiple_of(PAGE_SIZE);
        match ranges.last_mut().filter(|last| last.end == *offset) {
            Some(last) => last.end = end,
            None => ranges.push(*offset..end),
        }
        PagesRecord { file: file.number, offset: *offset }
    }

    pub(super) fn send_state(&self, bytes: &[u8]) -> Result<()> {
        bytes
            .chunks(MAX_CHUNK)
            .try_for_each(|chunk| self.send(&PagesRequest::State(chunk.to_vec().into()), &[]))
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        for (number, (file, mut ranges)) in std::mem::take(&mut self.used) {
            ranges.sort_unstable_by_key(|range| range.start);
            ranges.dedup_by(|next, last| {
                let touches = next.start <= last.end;
                last.end = if touches { last.end.max(next.end) } else { last.end };
                touches
            });
            file.used.store(ranges.iter().map(|range| range.end - range.start).sum(), Relaxed);
            let mut requests =
                ranges.chunks(MAX_RANGES).map(|it| UsedPages { file: number, ranges: it.into() });
            requests.try_for_each(|used| self.send(&PagesRequest::Used(used), &[]))?;
        }
        self.send(&PagesRequest::Finish, &[])?;
        let (outcome, mut fds) =
            wire::receive::<std::result::Result<(), String>>(&self.socket).map_err(lost)?;
        outcome.map_err(Error)?;
        Ok(self.file.set_fd(fds.pop().or_errno(EMFILE)?)?)
    }
}
