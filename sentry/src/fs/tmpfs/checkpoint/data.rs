//! The record of a regular file's bytes.

use crate::checkpoint::*;
use crate::fs::tmpfs::Store;
use crate::fs::tmpfs::data::Data;
use crate::fs::tmpfs::saved::SavedExtents;
use crate::fs::tmpfs::storage::Storage;
use abi::file::MAX_OFFSET;
use abi::memory::{PAGE_SIZE, is_page_aligned};
use std::os::fd::OwnedFd;

#[derive(Serialize, Deserialize)]
pub struct DataRecord {
    size: u64,
    /// The offset, the length and the pages of each run. They are whole pages, and ascend.
    extents: Vec<(u64, u64, PagesRecord)>,
    /// How many of those bytes were not charged, since a guest had written them through a mapping.
    uncharged: u64,
}

fn keep(earlier: &SavedExtents, all: &mut SavedExtents, saver: &mut Saver) -> Result<()> {
    for (run, pages) in earlier.iter() {
        let kept = saver.pages.keep(pages, run.end - run.start)?;
        all.insert(run, kept);
    }
    Ok(())
}

/// Copies all but the holes of a host file.
fn copy_host_file(file: &OwnedFd, all: &mut SavedExtents, saver: &mut Saver) -> Result<()> {
    use rustix::fs::{SeekFrom, seek};
    let mut offset = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            found => found.map_err(abi::errno::Errno::from)?,
        };
        let end = seek(file, SeekFrom::Hole(start)).map_err(abi::errno::Errno::from)?;
        let run = start - start % PAGE_SIZE..end.next_multiple_of(PAGE_SIZE);
        offset = run.end;
        all.insert(run.clone(), saver.pages.copy(file, run)?);
    }
}

impl DataRecord {
    fn new(size: u64, all: &SavedExtents, saver: &mut Saver) -> Self {
        let length = |run: &std::ops::Range<u64>| run.end - run.start;
        let extents =
            all.iter().map(|(run, pages)| (run.start, length(&run), saver.pages.record(pages, length(&run))));
        Self { size, extents: extents.collect(), uncharged: 0 }
    }

    pub fn of_host_file(file: &OwnedFd, size: u64, saver: &mut Saver) -> Result<Self> {
        let mut all = SavedExtents::default();
        copy_host_file(file, &mut all, saver).map(|()| Self::new(size, &all, saver))
    }
}

impl Data {
    /// Also gives what `share` is to be called with.
    pub(super) fn save(&self, saver: &mut Saver) -> Result<(DataRecord, SavedExtents)> {
        let mut all = SavedExtents::default();
        self.saved.iter().try_for_each(|saved| keep(&saved.0, &mut all, saver))?;
        match &self.storage {
            Storage::Heap(extents) => {
                for (start, bytes) in extents.iter() {
                    all.insert(
                        start..start + (bytes.len() as u64).next_multiple_of(PAGE_SIZE),
                        saver.pages.write(bytes)?,
                    );
                }
            }
            Storage::Disk(extents) => {
                for (start, pages) in extents.iter() {
                    all.insert(
                        start..start + (pages.end - pages.start),
                        saver.pages.copy(&extents.disk().file, pages)?,
                    );
                }
            }
            Storage::Mappable(file) => match file.last_saved.as_ref().filter(|_| !file.is_shared_writable) {
                Some(earlier) => keep(earlier, &mut all, saver)?,
                None => copy_host_file(&file.fd, &mut all, saver)?,
            },
        }
        let charged = self.charge.bytes() + self.saved.as_ref().map_or(0, |saved| saved.1.bytes());
        let uncharged = all.total().saturating_sub(charged);
        Ok((DataRecord { uncharged, ..DataRecord::new(self.size, &all, saver) }, all))
    }

    /// Gives up the file's own pages for those of the snapshot that has just been made.
    pub(super) fn share(&mut self, all: SavedExtents, store: &Store) {
        if let Storage::Mappable(file) = &mut self.storage {
            file.last_saved = Some(all).filter(|_| !file.is_shared_writable);
            return;
        }
        let mut charge = std::mem::replace(&mut self.charge, store.space.open());
        self.saved.take().into_iter().for_each(|saved| charge.absorb(saved.1));
        self.storage = Storage::new(store);
        self.saved = (all.total() > 0).then(|| Box::new((all, charge)));
    }

    pub(super) fn restore(
        DataRecord { size, extents, uncharged }: DataRecord,
        store: &Store,
        loader: &Loader,
    ) -> Result<Self> {
        let (mut all, mut floor) = (SavedExtents::default(), 0);
        for (start, length, pages) in extents {
            let is_valid = floor <= start && length > 0 && is_page_aligned(start | length);
            let end = start.checked_add(length).filter(|end| is_valid && *end <= MAX_OFFSET + 1);
            floor = end.ok_or_else(|| damaged("a file's pages are not valid"))?;
            all.insert(start..floor, loader.pages(pages, length)?);
        }
        check(size <= MAX_OFFSET, "a file's size is not valid")?;
        let too_large = || match store.disk {
            Some(_) => Error("the snapshot's files need a larger --disk".into()),
            None => out_of_memory(),
        };
        // The limit on memory covers such pages, but nothing else would on disk.
        let charged = all.total().saturating_sub(if store.disk.is_none() { uncharged } else { 0 });
        let charge = store.space.charge(charged).ok_or_else(too_large)?;
        Ok(Self { size, saved: (all.total() > 0).then(|| Box::new((all, charge))), ..Self::new(store) })
    }
}
