//! Short sleeps and waits for a private futex stay in the stub, where a sibling's stub can end a wait with no hand-off.
//!
//! A waiter writes the futex's address in its slot, and sleeps on that word. After `MAX_STUB_WAIT_NANOS`, or at an
//! interrupt, it makes the same call in the Sentry, which checks the value again. To a guest that is a thread that was slow
//! to make its call. So a wake that follows a change of the value cannot be lost. What a guest writes here can change results
//! only in its own address space.
//!
//! A stub serves a wake only while `Globals::futex_queues` shows that the futex has no waiter in the Sentry.

use super::SeccompStub;
use crate::layout::{
    FUTEX_HASH_BITS, FUTEX_HASH_FACTOR, Globals, MAX_STUB_WAIT_NANOS, Slot, futex_word, set_bits,
};
use crate::runtime::spin::ticks;
use rustix::thread::futex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

/// While it exists, stubs hand each wake of one futex to the Sentry. Make it before reading the futex's value.
pub struct FutexQueueMark(&'static AtomicU32);

/// Forks have their futexes at the same addresses.
fn salt(space: u64) -> u32 {
    (space.wrapping_mul(FUTEX_HASH_FACTOR) >> 32) as u32 | 1
}

/// The stub computes the same.
fn futex_hash(space: u64, address: u64) -> usize {
    (address.wrapping_add(salt(space).into()).wrapping_mul(FUTEX_HASH_FACTOR) >> (64 - FUTEX_HASH_BITS))
        as usize
}

impl FutexQueueMark {
    pub(crate) fn new(globals: &'static Globals, space: u64, address: u64) -> Self {
        let count = &globals.futex_queues[futex_hash(space, address)];
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for FutexQueueMark {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Returns whether the slot's thread was waiting for `address`. It may still be asleep.
fn end_wait(slot: &Slot, address: u64, outcome: u64) -> bool {
    let word = &slot.futex.address;
    address > futex_word::RECALLED
        && word.load(SeqCst) == address
        && word.compare_exchange(address, outcome, SeqCst, Relaxed).is_ok()
}

fn low_half(word: &AtomicU64) -> &AtomicU32 {
    // SAFETY: the reference lives as long, is aligned, and is only handed to the host, which does not write through it.
    unsafe { AtomicU32::from_ptr(word.as_ptr().cast()) }
}

impl SeccompStub {
    pub fn allow_short_waits(&self, space: u64, timed: Option<(u32, Duration)>) {
        let shared = &self.slot().futex;
        if let Some((operation, now)) = timed {
            // A tick is at most a nanosecond, so the stub's idea of the time is never behind.
            let margin = (now.as_nanos() as u64).wrapping_add(MAX_STUB_WAIT_NANOS).wrapping_sub(ticks());
            shared.deadline_margin.store(margin, Relaxed);
            shared.timed_operation.store(operation, Relaxed);
        }
        if shared.salt.load(Relaxed) != salt(space) {
            shared.salt.store(salt(space), Relaxed);
        }
    }

    /// Ends up to `limit` waits in the stubs of this address space, and returns how many.
    pub fn end_futex_waits(&self, address: u64, limit: usize, outcome: u64) -> usize {
        let words = self.slot_handle.first.futex_waiters.iter().enumerate();
        let positions =
            words.flat_map(|(index, word)| set_bits(word.load(SeqCst)).map(move |bit| index * 64 + bit));
        let ended = positions
            .filter_map(|position| self.slot_handle.slot_set.slot_at(position))
            .filter(|slot| end_wait(slot, address, outcome))
            .take(limit);
        ended.inspect(|slot| _ = futex::wake(low_half(&slot.futex.address), futex::Flags::empty(), 1)).count()
    }

    /// How many threads of this address space say that they wait in their stubs.
    pub(super) fn waiting_siblings(&self) -> u32 {
        self.slot_handle.first.futex_waiters.iter().map(|word| word.load(Relaxed).count_ones()).sum()
    }

    pub fn is_in_short_wait(&self) -> bool {
        let shared = &self.slot().futex;
        shared.address.load(SeqCst) > futex_word::RECALLED && shared.is_short.load(Relaxed) != 0
    }

    pub fn take_sleeps(&self) -> u32 {
        self.slot().futex.sleeps.swap(0, Relaxed)
    }

    pub fn time_waited(&self) -> Duration {
        Duration::from_nanos(if self.stub_state.lock().has_waited { MAX_STUB_WAIT_NANOS } else { 0 })
    }

    /// For an interrupt, whose signal does nothing if it comes just before the stub sleeps.
    pub(super) fn recall_futex_wait(&self) {
        end_wait(self.slot(), self.slot().futex.address.load(SeqCst), futex_word::RECALLED);
    }
}
