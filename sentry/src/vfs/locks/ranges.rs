//! The record locks on one file.

use super::Owner;
use crate::vfs::LockKind;
use abi::Pid;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RangeLock {
    pub owner: Owner,
    /// What `F_GETLK` reports.
    pub pid: Pid,
    pub kind: LockKind,
    /// An end of `u64::MAX` means that the range is unbounded.
    pub range: Range<u64>,
}

/// Sorted by start. No two locks of one owner overlap, nor touch if they are of one kind.
#[derive(Default)]
pub struct RangeLocks(Vec<RangeLock>);

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl RangeLocks {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &RangeLock> {
        self.0.iter()
    }

    pub fn is_held_by(&self, owner: Owner) -> bool {
        self.0.iter().any(|lock| lock.owner == owner)
    }

    pub fn conflict(&self, wanted: &RangeLock) -> Option<&RangeLock> {
        self.0.iter().find(|lock| {
            lock.owner != wanted.owner
                && overlap(&lock.range, &wanted.range)
                && lock.kind.max(wanted.kind) == LockKind::Exclusive
        })
    }

    pub fn unlock(&mut self, owner: Owner, range: &Range<u64>) {
        let cut: Vec<_> =
            self.0.extract_if(.., |lock| lock.owner == owner && overlap(&lock.range, range)).collect();
        for lock in cut {
            for rest in [lock.range.start..range.start, range.end..lock.range.end] {
                if !rest.is_empty() {
                    self.insert(RangeLock { range: rest, ..lock });
                }
            }
        }
    }

    /// Replaces what the owner had in the range.
    pub fn lock(&mut self, mut new: RangeLock) {
        self.unlock(new.owner, &new.range);
        let Range { start, end } = new.range;
        let touches = |lock: &mut RangeLock| {
            (lock.owner, lock.kind) == (new.owner, new.kind)
                && (lock.range.end == start || lock.range.start == end)
        };
        for neighbour in self.0.extract_if(.., touches) {
            new.range = new.range.start.min(neighbour.range.start)..new.range.end.max(neighbour.range.end);
        }
        self.insert(new);
    }

    fn insert(&mut self, new: RangeLock) {
        self.0.insert(self.0.partition_point(|lock| lock.range.start <= new.range.start), new);
    }

    /// The parts of `range` that nobody has locked.
    pub fn gaps(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let (mut gaps, mut next) = (Vec::new(), range.start);
        for lock in self.0.iter().filter(|lock| overlap(&lock.range, range)) {
            gaps.push(next..lock.range.start);
            next = next.max(lock.range.end);
        }
        gaps.push(next..range.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use LockKind::*;

    fn table(number: usize) -> Owner {
        let ids = crate::base::ObjectIds::default();
        Owner::Table(std::iter::repeat_with(|| ids.next()).nth(number).unwrap())
    }

    fn lock(owner: usize, kind: LockKind, range: Range<u64>) -> RangeLock {
        RangeLock { owner: table(owner), pid: 0, kind, range }
    }

    #[test]
    fn locks_split_and_merge() {
        let mut locks = RangeLocks::default();
        locks.lock(lock(1, Shared, 0..30));
        locks.lock(lock(1, Exclusive, 10..20));
        assert_eq!(locks.0, [lock(1, Shared, 0..10), lock(1, Exclusive, 10..20), lock(1, Shared, 20..30)]);
        locks.lock(lock(1, Shared, 10..20));
        assert_eq!(locks.0, [lock(1, Shared, 0..30)]);
        locks.unlock(table(1), &(5..u64::MAX));
        assert_eq!(locks.0, [lock(1, Shared, 0..5)]);
    }

    #[test]
    fn only_another_owners_overlapping_writer_conflicts() {
        let mut locks = RangeLocks::default();
        locks.lock(lock(1, Shared, 10..20));
        assert_eq!(locks.conflict(&lock(1, Exclusive, 0..30)), None);
        assert_eq!(locks.conflict(&lock(2, Shared, 0..30)), None);
        assert_eq!(locks.conflict(&lock(2, Exclusive, 20..30)), None);
        assert_eq!(locks.conflict(&lock(2, Exclusive, 19..30)), Some(&lock(1, Shared, 10..20)));
    }

    #[test]
    fn gaps_are_what_no_owner_holds() {
        let mut locks = RangeLocks::default();
        locks.lock(lock(1, Shared, 10..40));
        locks.lock(lock(2, Shared, 20..30));
        locks.lock(lock(2, Shared, 50..70));
        assert_eq!(locks.gaps(&(0..60)), [0..10, 40..50]);
    }
}
