//! Limits on the memory that guests can make the Sentry hold.

use abi::Uid;
use hashbrown::HashMap;
use platform::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

pub struct Budget {
    limit: AtomicU64,
    used: AtomicU64,
    parent: Option<Arc<Budget>>,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), used: AtomicU64::new(0), parent: None })
    }

    /// A budget whose charges also count against this one.
    pub fn part(self: &Arc<Self>, limit: u64) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), used: AtomicU64::new(0), parent: Some(self.clone()) })
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// How much more could be charged now.
    pub fn free_space(&self) -> u64 {
        let own = self.limit().saturating_sub(self.used());
        self.parent.as_ref().map_or(own, |parent| own.min(parent.free_space()))
    }

    /// An empty charge, to be resized.
    pub fn open(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), bytes: 0 }
    }

    /// `None` if there is no room.
    pub fn charge(self: &Arc<Self>, bytes: u64) -> Option<Charge> {
        let mut charge = self.open();
        charge.resize(bytes).then_some(charge)
    }

    fn take(&self, bytes: u64) -> bool {
        let within_limit = |used: u64| used.checked_add(bytes).filter(|total| *total <= self.limit());
        if self.used.fetch_update(Relaxed, Relaxed, within_limit).is_err() {
            return false;
        }
        let taken = self.parent.as_ref().is_none_or(|parent| parent.take(bytes));
        if !taken {
            self.used.fetch_sub(bytes, Relaxed);
        }
        taken
    }

    fn give_back(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
        if let Some(parent) = &self.parent {
            parent.give_back(bytes);
        }
    }
}

/// Bytes counted against a budget until this is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What all charges to its budget come to.
    pub fn total(&self) -> u64 {
        self.budget.used()
    }

    /// Takes over another charge to the same budget.
    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// How much it could grow now.
    pub fn free_space(&self) -> u64 {
        self.budget.free_space()
    }

    /// False, with nothing changed, if there is no room. Shrinking always works.
    #[must_use]
    pub fn resize(&mut self, bytes: u64) -> bool {
        if bytes < self.bytes {
            self.budget.give_back(self.bytes - bytes);
        } else if bytes > self.bytes && !self.budget.take(bytes - self.bytes) {
            return false;
        }
        self.bytes = bytes;
        true
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.give_back(self.bytes);
    }
}

/// An unlimited budget for each user who has been charged, to count what they hold.
#[derive(Default)]
pub struct PerUser(Mutex<HashMap<Uid, Weak<Budget>>>);

impl PerUser {
    pub fn of(&self, user: Uid) -> Arc<Budget> {
        let mut budgets = self.0.lock();
        if let Some(budget) = budgets.get(&user).and_then(Weak::upgrade) {
            return budget;
        }
        if budgets.len() == budgets.capacity() {
            budgets.retain(|_, budget| budget.strong_count() > 0);
            let in_use = budgets.len();
            budgets.reserve(in_use);
        }
        let budget = Budget::new(u64::MAX);
        budgets.insert(user, Arc::downgrade(&budget));
        budget
    }
}

/// A charge for a number of like things, of which the first `FREE` count as part of their owner.
#[derive(Default)]
pub struct Quota<const FREE: usize, const COST: u64>(Option<Charge>);

impl<const FREE: usize, const COST: u64> Quota<FREE, COST> {
    /// Charges for `count` of them. False, with nothing changed, if there is no room.
    #[must_use]
    pub fn cover(&mut self, budget: &Arc<Budget>, count: usize) -> bool {
        if count <= FREE {
            self.0 = None;
            return true;
        }
        self.0.get_or_insert_with(|| budget.open()).resize(Self::cost(count))
    }

    /// Gives back what is charged for more than `count`.
    pub fn shrink(&mut self, count: usize) {
        if let Some(charge) = &mut self.0 {
            let _ = charge.resize(charge.bytes.min(Self::cost(count)));
        }
    }

    fn cost(count: usize) -> u64 {
        (count.saturating_sub(FREE) as u64).saturating_mul(COST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_is_held_to_both_limits_and_drop_refunds() {
        let whole = Budget::new(100);
        let part = whole.part(80);
        let other = whole.charge(30).unwrap();
        assert!(part.charge(81).is_none());
        assert!(part.charge(71).is_none());
        assert_eq!((part.used(), whole.used()), (0, 30));
        drop(other);
        let charge = part.charge(80).unwrap();
        assert_eq!(whole.used(), 80);
        drop(charge);
        assert_eq!((part.used(), whole.used()), (0, 0));
    }
}
