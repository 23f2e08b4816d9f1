//! The bytes of a sparse file, in pages of a `Disk`.

use super::disk::{self, Disk};
use super::extents::ZEROS;
use crate::base::{Charge, SCRATCH_SIZE, Sink, Source, in_steps, with_scratch};
use crate::prelude::*;
use abi::memory::{PAGE_SIZE, page_down};
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;

/// What an extent is charged in memory, with the free range that may follow it.
const EXTENT_COST: u64 = 64;

/// Offsets are below 2^63. A page is written whole when it is allocated, since it may hold another file's old data.
pub struct DiskExtents {
    disk: Arc<Disk>,
    /// The pages on the disk, by the offset in the file of the first.
    extents: BTreeMap<u64, Range<u64>>,
    overhead: Charge,
}

/// What is at an offset, up to the next change.
struct Run {
    /// `None` for a hole.
    on_disk: Option<u64>,
    length: u64,
}

fn whole_pages(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE_SIZE)
}

impl DiskExtents {
    pub fn new(disk: Arc<Disk>, overhead: Charge) -> Self {
        Self { disk, extents: BTreeMap::new(), overhead }
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    /// Each offset in the file, with the pages on the disk that start there.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Range<u64>)> {
        self.extents.iter().map(|(start, pages)| (*start, pages.clone()))
    }

    fn run_at(&self, offset: u64) -> Run {
        if let Some((start, pages)) = self.extents.range(..=offset).next_back()
            && offset - start < pages.end - pages.start
        {
            let on_disk = pages.start + (offset - start);
            return Run { on_disk: Some(on_disk), length: pages.end - on_disk };
        }
        let next = self.extents.range(offset..).next().map_or(u64::MAX, |(start, _)| *start);
        Run { on_disk: None, length: next - offset }
    }

    fn read_disk(&self, offset: u64, buffer: &mut [u8]) -> SysResult<usize> {
        Some(rustix::io::pread(&self.disk.file, buffer, offset)?).filter(|count| *count > 0).or_errno(EIO)
    }

    pub fn read(&self, offset: u64, length: usize, sink: &mut dyn Sink) -> SysResult<usize> {
        in_steps(length, |done| {
            let run = self.run_at(offset + done as u64);
            let wanted = run.length.min((length - done) as u64) as usize;
            let Some(on_disk) = run.on_disk else { return sink.put(&ZEROS[..wanted.min(ZEROS.len())]) };
            with_scratch(wanted, |buffer| {
                self.read_disk(on_disk, buffer).and_then(|count| sink.put(&buffer[..count]))
            })
        })
    }

    pub fn write(&mut self, offset: u64, source: &mut dyn Source, charge: &mut Charge) -> SysResult<usize> {
        in_steps(source.remaining(), |done| {
            let offset = offset + done as u64;
            let run = self.run_at(offset);
            let wanted = run.length.min(source.remaining() as u64) as usize;
            let count = match run.on_disk {
                Some(on_disk) => with_scratch(wanted, |buffer| {
                    let count = source.peek(buffer)?;
                    self.disk.write(on_disk, &buffer[..count]).map(|()| count)
                }),
                None => self.write_hole(offset, wanted, source, charge),
            }?;
            source.advance(count);
            Ok(count)
        })
    }

    /// Writes up to `length` bytes, which must all be in a hole. It does not advance the source.
    fn write_hole(
        &mut self,
        offset: u64,
        length: usize,
        source: &mut dyn Source,
        charge: &mut Charge,
    ) -> SysResult<usize> {
        let front = (offset % PAGE_SIZE) as usize;
        let size = whole_pages((front + length.min(SCRATCH_SIZE)) as u64).min(page_down(charge.free_space()));
        with_scratch(size as usize, |buffer| {
            let room = buffer.get_mut(front..).filter(|room| !room.is_empty()).or_errno(ENOSPC)?;
            let wanted = room.len().min(length);
            let end = front + source.peek(&mut room[..wanted])?;
            let buffer = &mut buffer[..whole_pages(end as u64) as usize];
            buffer[..front].fill(0);
            buffer[end..].fill(0);
            let write = |disk: &Disk, pages: Range<u64>| {
                disk.write(pages.start, &buffer[..(pages.end - pages.start) as usize])
            };
            let filled = self.fill(page_down(offset), buffer.len() as u64, charge, write)?;
            Ok(end.min(filled as usize) - front)
        })
    }

    /// Gives the start of a hole up to `length` bytes of pages, which `write` must write whole. Returns how many.
    fn fill(
        &mut self,
        offset: u64,
        length: u64,
        charge: &mut Charge,
        write: impl FnOnce(&Disk, Range<u64>) -> SysResult<()>,
    ) -> SysResult<u64> {
        let held = charge.bytes();
        if !self.overhead.resize((self.extents.len() as u64 + 1) * EXTENT_COST)
            || !charge.resize(held + length)
        {
            return err(ENOSPC);
        }
        let previous = self.extents.range_mut(..offset).next_back();
        let previous =
            previous.filter(|(start, it)| **start + (it.end - it.start) == offset).map(|(_, it)| it);
        let pages = self.disk.allocate(previous.as_ref().map(|it| it.end), length);
        if let Err(error) = write(&self.disk, pages.clone()) {
            self.disk.free(pages);
            let _ = charge.resize(held);
            return Err(error);
        }
        let filled = pages.end - pages.start;
        let _ = charge.resize(held + filled);
        match previous.filter(|previous| previous.end == pages.start) {
            Some(previous) => previous.end = pages.end,
            None => _ = self.extents.insert(offset, pages),
        }
        Ok(filled)
    }

    /// The holes of a range, if they are not too large to fill.
    fn holes(&self, range: Range<u64>, room: u64) -> Option<Vec<Range<u64>>> {
        let (mut offset, mut missing, mut holes) = (range.start, 0, Vec::new());
        while offset < range.end {
            let run = self.run_at(offset);
            let end = offset + run.length.min(range.end - offset);
            if run.on_disk.is_none() {
                missing += end - offset;
                holes.push(offset..end);
            }
            offset = end;
        }
        (missing <= room).then_some(holes)
    }

    /// Gives pages to the holes in a range.
    pub fn allocate(&mut self, range: Range<u64>, charge: &mut Charge) -> SysResult<()> {
        let holes = self.holes(page_down(range.start)..whole_pages(range.end), charge.free_space());
        for mut hole in holes.or_errno(ENOSPC)? {
            while !hole.is_empty() {
                hole.start += self.fill(hole.start, hole.end - hole.start, charge, Disk::zero)?;
            }
        }
        Ok(())
    }

    /// Makes a range read as zeros, and frees its whole pages.
    pub fn punch(&mut self, range: Range<u64>, charge: &mut Charge) -> SysResult<()> {
        let start = whole_pages(range.start).min(range.end);
        let end = page_down(range.end).max(start);
        for edge in [range.start..start, end..range.end].into_iter().filter(|edge| !edge.is_empty()) {
            if let Some(on_disk) = self.run_at(edge.start).on_disk {
                self.disk.zero(on_disk..on_disk + (edge.end - edge.start))?;
            }
        }
        if start == end {
            return Ok(());
        }
        let splits = self.run_at(start).on_disk.is_some() && self.run_at(start).length > end - start;
        if splits && !self.overhead.resize((self.extents.len() as u64 + 1) * EXTENT_COST) {
            return err(ENOSPC);
        }
        self.split_at(start);
        self.split_at(end);
        for (_, pages) in self.extents.extract_if(start..end, |_, _| true) {
            let _ = charge.resize(charge.bytes() - (pages.end - pages.start));
            self.disk.free(pages);
        }
        let _ = self.overhead.resize(self.extents.len() as u64 * EXTENT_COST);
        Ok(())
    }

    fn split_at(&mut self, offset: u64) {
        if let Some((start, pages)) = self.extents.range_mut(..offset).next_back()
            && offset - start < pages.end - pages.start
        {
            let tail = pages.start + (offset - start)..pages.end;
            pages.end = tail.start;
            self.extents.insert(offset, tail);
        }
    }

    /// The first offset from `offset` on that has a page. `u64::MAX` if there is none.
    pub fn next_data(&self, offset: u64) -> u64 {
        let run = self.run_at(offset);
        if run.on_disk.is_some() { offset } else { offset + run.length }
    }

    /// The first offset from `offset` on that has no page.
    pub fn next_hole(&self, mut offset: u64) -> u64 {
        while let Run { on_disk: Some(_), length } = self.run_at(offset) {
            offset += length;
        }
        offset
    }

    /// Writes the pages to a host file, at their own offsets.
    pub fn copy_to(&self, file: &OwnedFd) -> SysResult<()> {
        for (start, pages) in &self.extents {
            let mut next = pages.start;
            while next < pages.end {
                next += with_scratch((pages.end - next) as usize, |buffer| {
                    let count = self.read_disk(next, buffer)?;
                    disk::write_all(file, start + (next - pages.start), &buffer[..count])
                        .map(|()| count as u64)
                })?;
            }
        }
        Ok(())
    }
}

impl Drop for DiskExtents {
    fn drop(&mut self) {
        std::mem::take(&mut self.extents).into_values().for_each(|pages| self.disk.free(pages));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Budget;
    use crate::config::DiskFiles;
    use rustix::fs::MemfdFlags;

    const PAGE: usize = PAGE_SIZE as usize;

    fn new_disk() -> Arc<Disk> {
        let file = || rustix::fs::memfd_create(c"disk", MemfdFlags::CLOEXEC).unwrap();
        Disk::new(DiskFiles { file: file(), supervisor: file() })
    }

    fn new_file(disk: &Arc<Disk>) -> DiskExtents {
        DiskExtents::new(disk.clone(), Budget::new(u64::MAX).open())
    }

    #[test]
    fn files_that_reuse_each_others_pages_match_plain_arrays() {
        const SIZE: usize = 400 * PAGE;
        let (disk, budget) = (new_disk(), Budget::new(u64::MAX));
        let mut files =
            [(); 3].map(|()| (new_file(&disk), budget.open(), vec![0u8; SIZE], [false; SIZE / PAGE]));
        let mut seed = 1usize;
        let mut random = |below: usize| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (seed >> 33) % below
        };
        for round in 0..900 {
            let (file, charge, model, has_page) = &mut files[random(3)];
            let (start, scale) = (random(SIZE), [100, 3 * PAGE, 400 * PAGE][random(3)]);
            let end = SIZE.min(start + 1 + random(scale));
            let choice = random(5);
            if choice < 2 {
                file.punch(start as u64..end as u64, charge).unwrap();
                model[start..end].fill(0);
                (start.div_ceil(PAGE)..end / PAGE).for_each(|page| has_page[page] = false);
            } else {
                if choice == 2 {
                    file.allocate(start as u64..end as u64, charge).unwrap();
                } else {
                    model[start..end].fill(round as u8 | 1);
                    assert_eq!(file.write(start as u64, &mut &model[start..end], charge), Ok(end - start));
                }
                has_page[start / PAGE..end.div_ceil(PAGE)].fill(true);
            }
            let mut read = vec![0xaa; SIZE];
            assert_eq!(file.read(0, SIZE, &mut &mut read[..]), Ok(SIZE));
            assert!(read == *model, "contents differ in round {round}");
            assert_eq!(charge.bytes(), has_page.iter().filter(|it| **it).count() as u64 * PAGE_SIZE);
            let offset = random(SIZE);
            assert_eq!(file.next_data(offset as u64) == offset as u64, has_page[offset / PAGE]);
            assert_eq!(file.next_hole(offset as u64) == offset as u64, !has_page[offset / PAGE]);
        }
        assert!(
            rustix::fs::fstat(&disk.file).unwrap().st_size as usize <= 3 * SIZE,
            "freed pages were not reused"
        );
    }

    #[test]
    fn a_full_budget_gives_a_short_write_and_then_no_space() {
        let (mut file, mut charge) = (new_file(&new_disk()), Budget::new(2 * PAGE_SIZE).open());
        let bytes = [7; 5 * PAGE];
        assert_eq!(file.allocate(0..3 * PAGE_SIZE, &mut charge), Err(ENOSPC));
        assert_eq!(file.write(10, &mut &bytes[..], &mut charge), Ok(2 * PAGE - 10));
        assert_eq!(file.write(2 * PAGE_SIZE, &mut &bytes[..], &mut charge), Err(ENOSPC));
        assert_eq!(file.write(0, &mut &bytes[..PAGE], &mut charge), Ok(PAGE));
        file.punch(0..u64::MAX, &mut charge).unwrap();
        assert_eq!(charge.bytes(), 0);
    }
}
