//! The VMAs of an address space and the gaps between them. Nothing here touches the host.

use super::vma::Vma;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// `vm.mmap_min_addr`
pub const LOWEST_ADDRESS: u64 = 0x1_0000;

#[derive(Clone)]
pub struct Map {
    /// By start, with their ends.
    vmas: BTreeMap<u64, (u64, Entry)>,
    /// The ends of the free ranges, by start. There are far fewer of them than VMAs.
    gaps: BTreeMap<u64, u64>,
    size: u64,
    /// The most that `size` has been.
    pub peak: u64,
}

/// A VMA that is in a map, and so counts in its file's `mapping_count`. A copy that a reader of /proc holds does not.
struct Entry(Vma);

impl Entry {
    fn new(vma: Vma) -> Self {
        let entry = Self(vma);
        entry.count().inspect(|count| _ = count.fetch_add(1, Relaxed));
        entry
    }

    fn count(&self) -> Option<&AtomicU32> {
        self.0.file.as_ref().filter(|_| self.0.is_shared())?.file.ops().mapping_count()
    }
}

impl Clone for Entry {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.count().inspect(|count| _ = count.fetch_sub(1, Relaxed));
    }
}

impl Default for Map {
    fn default() -> Self {
        Self { vmas: BTreeMap::new(), gaps: BTreeMap::from([(0, platform::GUEST_TOP)]), size: 0, peak: 0 }
    }
}

impl Map {
    /// The bytes that are mapped.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn count(&self) -> usize {
        self.vmas.len()
    }

    pub fn find(&self, address: u64) -> Option<(Range<u64>, &Vma)> {
        let (&start, (end, vma)) = self.vmas.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, &vma.0))
    }

    /// The VMAs within `range`, cut to it, lowest first.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Vma)> {
        let first = self.find(range.start).map_or(range.start, |(found, _)| found.start);
        (self.vmas.range(first..range.end.max(first)))
            .map(move |(&start, (end, vma))| (start.max(range.start)..range.end.min(*end), &vma.0))
            .filter(|(part, _)| !part.is_empty())
    }

    pub fn all(&self) -> impl Iterator<Item = (Range<u64>, &Vma)> {
        self.vmas.iter().map(|(&start, (end, vma))| (start..*end, &vma.0))
    }

    /// Where the first hole in `range` starts, or its end if it has none.
    pub fn mapped_until(&self, range: Range<u64>) -> u64 {
        match self.gaps.range(..=range.start).next_back() {
            _ if range.start >= platform::GUEST_TOP => range.start,
            Some((_, &end)) if range.start < end => range.start,
            _ => {
                self.gaps.range(range.start..).next().map_or(platform::GUEST_TOP, |gap| *gap.0).min(range.end)
            }
        }
    }

    pub fn is_free(&self, range: Range<u64>) -> bool {
        self.gaps.range(..=range.start).next_back().is_some_and(|(_, &end)| range.end <= end)
    }

    /// The highest aligned address at which `size` bytes are free within `bounds`.
    pub fn highest_gap(&self, size: u64, alignment: u64, bounds: Range<u64>) -> Option<u64> {
        self.gaps.range(..bounds.end).rev().find_map(|(&start, &end)| {
            let place = end.min(bounds.end).checked_sub(size)? & !(alignment - 1);
            (place >= start.max(bounds.start)).then_some(place)
        })
    }

    /// Replaces what was there.
    pub fn insert(&mut self, range: Range<u64>, vma: Vma) {
        self.remove(range.clone());
        if let Some((&start, &end)) = self.gaps.range(..=range.start).next_back() {
            self.gaps.remove(&start);
            self.gaps.extend(
                [(start, range.start), (range.end, end)].into_iter().filter(|(start, end)| start < end),
            );
        }
        self.size += range.end - range.start;
        self.peak = self.peak.max(self.size);
        self.vmas.insert(range.start, (range.end, Entry::new(vma)));
        self.join_at(range.end);
        self.join_at(range.start);
    }

    pub fn remove(&mut self, range: Range<u64>) {
        if range.is_empty() || self.is_free(range.clone()) {
            return;
        }
        self.split_at(range.start);
        self.split_at(range.end);
        self.size -= self
            .vmas
            .extract_if(range.clone(), |_, _| true)
            .map(|(start, (end, _))| end - start)
            .sum::<u64>();
        let before = self.gaps.range(..range.start).next_back().filter(|(_, end)| **end >= range.start);
        let start = before.map_or(range.start, |(&start, _)| start);
        let end = self
            .gaps
            .extract_if(start..=range.end, |_, _| true)
            .fold(range.end, |all, (_, end)| all.max(end));
        self.gaps.insert(start, end);
    }

    pub fn change(&mut self, range: Range<u64>, change: impl Fn(&mut Vma)) {
        self.split_at(range.start);
        self.split_at(range.end);
        let mut edges = smallvec::SmallVec::<[u64; 4]>::new();
        for (&start, (_, vma)) in self.vmas.range_mut(range.clone()) {
            change(&mut vma.0);
            edges.push(start);
        }
        edges.into_iter().chain([range.end]).for_each(|edge| self.join_at(edge));
    }

    fn split_at(&mut self, address: u64) {
        if let Some((_, (end, vma))) =
            self.vmas.range_mut(..address).next_back().filter(|(_, (end, _))| *end > address)
        {
            let upper = (std::mem::replace(end, address), vma.clone());
            self.vmas.insert(address, upper);
        }
    }

    fn join_at(&mut self, address: u64) {
        let mut neighbours = self.vmas.range_mut(..=address);
        if let (Some((&start, upper)), Some((_, lower))) = (neighbours.next_back(), neighbours.next_back())
            && (start, lower.0) == (address, address)
            && lower.1.0.can_merge_with(&upper.1.0)
        {
            lower.0 = upper.0;
            self.vmas.remove(&address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mm::VmFlags;
    use abi::memory::Protection;

    /// Random changes to 64 units of address, beside an array that says what each one is.
    #[test]
    fn agrees_with_a_flat_model() {
        let (mut map, mut model, mut seed) = (Map::default(), [None; 64], 1u64);
        let mut random = |limit: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % limit
        };
        for _ in 0..20_000 {
            let start = random(63);
            let range = start..start + 1 + random(12).min(62 - start);
            let protection = Protection::from_bits_retain(random(2) as u32);
            let units = &mut model[range.start as usize..range.end as usize];
            let hole = units.iter().position(Option::is_none).map_or(range.end, |index| start + index as u64);
            assert_eq!(map.mapped_until(range.clone()), hole);
            assert_eq!(map.is_free(range.clone()), units.iter().all(Option::is_none));
            match random(3) {
                0 => {
                    (
                        map.insert(range, Vma::anonymous(protection, VmFlags::empty())),
                        units.fill(Some(protection)),
                    )
                        .0
                }
                1 => (map.remove(range), units.fill(None)).0,
                _ => {
                    map.change(range, |vma| vma.protection = protection);
                    units.iter_mut().flatten().for_each(|unit| *unit = protection);
                }
            }
            assert!(
                (0..64).all(|unit| map.find(unit).map(|found| found.1.protection) == model[unit as usize])
            );
            assert_eq!(map.size(), model.iter().flatten().count() as u64);
            assert_eq!(map.count(), model.chunk_by(|a, b| a == b).filter(|run| run[0].is_some()).count());
            let highest = model.windows(3).rposition(|units| units.iter().all(Option::is_none));
            assert_eq!(map.highest_gap(3, 1, 0..64), highest.map(|index| index as u64));
        }
    }
}
