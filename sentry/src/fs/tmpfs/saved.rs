//! The pages of a file that are in a snapshot. A sandbox and its clones read them from there until they change them.

use crate::checkpoint::Pages;
use std::collections::BTreeMap;
use std::ops::Range;

/// Runs of whole pages, with their lengths, by their offsets in the file.
#[derive(Clone, Default)]
pub struct SavedExtents {
    runs: BTreeMap<u64, (Pages, u64)>,
    total: u64,
}

impl SavedExtents {
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, &Pages)> {
        self.runs.iter().map(|(start, (pages, length))| (*start..start + length, pages))
    }

    /// The range must be a hole.
    pub fn insert(&mut self, range: Range<u64>, pages: Pages) {
        let added = range.end - range.start;
        self.total += added;
        match self.runs.range_mut(..range.start).next_back() {
            Some((start, (earlier, length)))
                if start + *length == range.start && earlier.after(*length) == pages =>
            {
                *length += added
            }
            _ => _ = self.runs.insert(range.start, (pages, added)),
        }
    }

    /// The first run that ends after `offset`, without what is before that.
    pub fn next(&self, offset: u64) -> Option<(Range<u64>, Pages)> {
        let around =
            self.runs.range(..=offset).next_back().filter(|(start, (_, length))| offset - *start < *length);
        let (start, (pages, length)) = around.or_else(|| self.runs.range(offset..).next())?;
        let from = offset.max(*start);
        Some((from..start + length, pages.after(from - start)))
    }

    /// `range` is whole pages.
    pub fn remove(&mut self, range: Range<u64>) {
        self.split_at(range.start);
        self.split_at(range.end);
        self.total -= self.runs.extract_if(range, |_, _| true).map(|(_, (_, length))| length).sum::<u64>();
    }

    fn split_at(&mut self, offset: u64) {
        if let Some((start, (pages, length))) = self.runs.range_mut(..offset).next_back()
            && offset - start < *length
        {
            let tail = (pages.after(offset - start), *length - (offset - start));
            *length = offset - start;
            self.runs.insert(offset, tail);
        }
    }
}
