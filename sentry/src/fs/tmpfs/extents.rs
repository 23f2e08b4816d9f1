//! The bytes of a sparse file.

use crate::base::{Charge, Sink, Source, in_steps};
use abi::errno::*;
use abi::memory::{PAGE_SIZE, page_down};
use std::collections::BTreeMap;
use std::ops::Range;

/// Large enough to make a copy to a guest worth its host call, small enough to move when it grows.
const MAX_EXTENT: u64 = 256 << 10;
pub static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// Runs of pages, by their page-aligned offsets. A run's last page may be cut short, and reads as zeros from
/// there. Offsets are below 2^63.
#[derive(Default)]
pub struct Extents(BTreeMap<u64, Vec<u8>>);

fn whole_pages(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE_SIZE)
}

fn end_of(start: u64, bytes: &[u8]) -> u64 {
    start + whole_pages(bytes.len() as u64)
}

impl Extents {
    pub fn iter(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.0.iter().map(|(start, bytes)| (*start, bytes.as_slice()))
    }

    /// The last run that starts at or before `offset`.
    fn before(&self, offset: u64) -> Option<(u64, &[u8])> {
        self.0.range(..=offset).next_back().map(|(start, bytes)| (*start, bytes.as_slice()))
    }

    fn next_start(&self, offset: u64) -> u64 {
        self.0.range(offset + 1..).next().map_or(u64::MAX, |(start, _)| *start)
    }

    pub fn read(&self, offset: u64, length: usize, sink: &mut dyn Sink) -> SysResult<usize> {
        in_steps(length, |done| {
            let at = offset + done as u64;
            let stored = self.before(at).and_then(|(start, bytes)| bytes.get((at - start) as usize..));
            let bytes = stored
                .filter(|bytes| !bytes.is_empty())
                .unwrap_or_else(|| &ZEROS[..ZEROS.len().min((self.next_start(at) - at) as usize)]);
            sink.put(&bytes[..bytes.len().min(length - done)])
        })
    }

    pub fn write(&mut self, offset: u64, source: &mut dyn Source, charge: &mut Charge) -> SysResult<usize> {
        in_steps(source.remaining(), |done| {
            self.fill(offset + done as u64, source.remaining(), charge, |bytes| source.take(bytes))
        })
    }

    /// Gives pages to the holes in a range, to all of them or to none.
    pub fn allocate(&mut self, range: Range<u64>, charge: &mut Charge) -> SysResult<()> {
        let (start, end) = (page_down(range.start), whole_pages(range.end));
        let first = self.before(start).map_or(start, |(first, _)| first);
        let overlap =
            |(at, bytes): (&u64, &Vec<u8>)| end_of(*at, bytes).min(end).saturating_sub(start.max(*at));
        let (held, missing) =
            (charge.bytes(), end - start - self.0.range(first..end).map(overlap).sum::<u64>());
        if !(charge.resize(held.saturating_add(missing)) && charge.resize(held)) {
            return err(ENOSPC);
        }
        let length = (end - start) as usize;
        let done = in_steps(length, |done| {
            self.fill(start + done as u64, length - done, charge, |it| Ok(it.len()))
        })?;
        if done == length { Ok(()) } else { err(ENOSPC) }
    }

    /// Offers `put` storage for up to `length` bytes at `offset`, within one run.
    fn fill(
        &mut self,
        offset: u64,
        length: usize,
        charge: &mut Charge,
        put: impl FnOnce(&mut [u8]) -> SysResult<usize>,
    ) -> SysResult<usize> {
        let continues = |(start, bytes): &(u64, &[u8])| {
            page_down(offset) <= end_of(*start, bytes) && offset - start < MAX_EXTENT
        };
        let start = self.before(offset).filter(continues).map_or(page_down(offset), |(start, _)| start);
        let limit = MAX_EXTENT.min(self.next_start(offset) - start) as usize;
        let bytes = self.0.entry(start).or_default();
        let (from, old_length) = ((offset - start) as usize, bytes.len());
        let others = charge.bytes() - whole_pages(old_length as u64);
        let mut to = limit.min(from.saturating_add(length));
        while to > from && !charge.resize(others + whole_pages(to.max(old_length) as u64)) {
            to = page_down(to as u64 - 1) as usize;
        }
        let result = if to > from {
            if to > bytes.capacity() {
                bytes.reserve_exact(to.max(limit.min(2 * old_length)) - old_length);
            }
            bytes.resize(to.max(old_length), 0);
            put(&mut bytes[from..to])
        } else {
            err(ENOSPC)
        };
        let reached = result.ok().filter(|count| *count > 0).map_or(0, |count| from + count);
        if reached.max(old_length) < bytes.len() {
            bytes.truncate(reached.max(old_length));
            bytes.shrink_to_fit();
        }
        let _ = charge.resize(others + whole_pages(bytes.len() as u64));
        if bytes.is_empty() {
            self.0.remove(&start);
        }
        result
    }

    /// Makes a range read as zeros, and frees its whole pages.
    pub fn punch(&mut self, range: Range<u64>, charge: &mut Charge) {
        let freed = whole_pages(range.start)..page_down(range.end);
        let first = self.before(range.start).map_or(range.start, |(first, _)| first);
        let starts: Vec<_> = self.0.range(first..range.end).map(|(start, _)| *start).collect();
        for start in starts {
            let Some(mut bytes) = self.0.remove(&start) else { continue };
            let length = bytes.len();
            let within = |offset: u64| length.min(offset.saturating_sub(start) as usize);
            let mut tail = Vec::new();
            if freed.is_empty() {
                bytes[within(range.start)..within(range.end)].fill(0);
            } else {
                bytes[within(range.start)..within(freed.start)].fill(0);
                bytes[within(freed.end)..within(range.end)].fill(0);
                tail = bytes.split_off(within(freed.end));
                bytes.truncate(within(freed.start));
                bytes.shrink_to_fit();
            }
            let kept = whole_pages(bytes.len() as u64) + whole_pages(tail.len() as u64);
            let _ = charge.resize(charge.bytes() - whole_pages(length as u64) + kept);
            let parts = [(start, bytes), (start.max(freed.end), tail)];
            self.0.extend(parts.into_iter().filter(|(_, bytes)| !bytes.is_empty()));
        }
    }

    /// The first offset from `offset` on that has a page. `u64::MAX` if there is none.
    pub fn next_data(&self, offset: u64) -> u64 {
        let has_page = self.before(offset).is_some_and(|(start, bytes)| offset < end_of(start, bytes));
        if has_page { offset } else { self.next_start(offset) }
    }

    /// The first offset from `offset` on that has no page.
    pub fn next_hole(&self, mut offset: u64) -> u64 {
        while let Some(end) =
            self.before(offset).map(|(start, bytes)| end_of(start, bytes)).filter(|end| *end > offset)
        {
            offset = end;
        }
        offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Budget;

    const PAGE: usize = PAGE_SIZE as usize;

    #[test]
    fn writes_and_holes_match_a_plain_array() {
        const SIZE: usize = 200 * PAGE;
        let (mut extents, mut charge) = (Extents::default(), Budget::new(u64::MAX).open());
        let (mut model, mut has_page) = (vec![0u8; SIZE], [false; SIZE / PAGE]);
        let mut seed = 1usize;
        let mut random = |below: usize| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (seed >> 33) % below
        };
        for round in 0..600 {
            let (start, scale) = (random(SIZE), [100, 3 * PAGE, 100 * PAGE][random(3)]);
            let end = SIZE.min(start + 1 + random(scale));
            match random(5) {
                0 | 1 => {
                    extents.punch(start as u64..end as u64, &mut charge);
                    model[start..end].fill(0);
                    (start.div_ceil(PAGE)..end / PAGE).for_each(|page| has_page[page] = false);
                }
                choice => {
                    if choice == 2 {
                        extents.allocate(start as u64..end as u64, &mut charge).unwrap();
                    } else {
                        model[start..end].fill(round as u8 | 1);
                        assert_eq!(
                            extents.write(start as u64, &mut &model[start..end], &mut charge),
                            Ok(end - start)
                        );
                    }
                    has_page[start / PAGE..end.div_ceil(PAGE)].fill(true);
                }
            }
            let mut read = vec![0xaa; SIZE];
            assert_eq!(extents.read(0, SIZE, &mut &mut read[..]), Ok(SIZE));
            assert!(read == model, "contents differ in round {round}");
            assert_eq!(charge.bytes(), has_page.iter().filter(|it| **it).count() as u64 * PAGE_SIZE);
            let offset = random(SIZE);
            assert_eq!(extents.next_data(offset as u64) == offset as u64, has_page[offset / PAGE]);
            assert_eq!(extents.next_hole(offset as u64) == offset as u64, !has_page[offset / PAGE]);
        }
    }

    #[test]
    fn a_full_budget_gives_a_short_write_and_then_no_space() {
        let (mut extents, mut charge) = (Extents::default(), Budget::new(2 * PAGE_SIZE).open());
        let bytes = [7; 5 * PAGE];
        assert_eq!(extents.allocate(0..3 * PAGE_SIZE, &mut charge), Err(ENOSPC));
        assert_eq!(extents.write(10, &mut &bytes[..], &mut charge), Ok(2 * PAGE - 10));
        assert_eq!(extents.write(2 * PAGE_SIZE, &mut &bytes[..], &mut charge), Err(ENOSPC));
        assert_eq!(extents.write(0, &mut &bytes[..PAGE], &mut charge), Ok(PAGE));
        extents.punch(0..u64::MAX, &mut charge);
        assert_eq!(charge.bytes(), 0);
    }
}
