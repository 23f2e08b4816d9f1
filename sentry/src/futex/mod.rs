//! Futexes. Lock order: buckets, the lower first, then a waiter's own key.

mod robust;

pub use robust::release_robust_list;

use crate::prelude::*;
use crate::vfs::InodeId;
use crate::wait::{Bell, WaitError};
use hashbrown::HashMap;
use parking_lot::MutexGuard;
use platform::runtime::Instant;
use std::collections::VecDeque;
use std::hash::BuildHasher;

const BUCKETS: usize = 32;
pub const MATCH_ANY: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    /// By the address of its `Memory`, which outlives every waiter in it.
    Private {
        memory: usize,
        address: u64,
    },
    Shared {
        file: InodeId,
        offset: u64,
    },
}

struct Waiter {
    /// Where it is queued; `None` once it is woken.
    key: Mutex<Option<Key>>,
    bits: u32,
    bell: Arc<Bell>,
}

#[derive(Default)]
struct Bucket(HashMap<Key, VecDeque<Arc<Waiter>>>);

#[derive(Default)]
pub struct Futexes {
    buckets: [Mutex<Bucket>; BUCKETS],
    hasher: hashbrown::DefaultHashBuilder,
}

/// A futex word as one task names it.
#[derive(Clone, Copy)]
pub struct Futex {
    pub address: UserPtr<u32>,
    key: Key,
}

impl Futex {
    pub fn new(task: &Task, address: UserAddr, private: bool) -> SysResult<Self> {
        if !address.0.is_multiple_of(4) {
            return Err(EINVAL);
        }
        let key = task.with_space(|_, memory| {
            let own = Key::Private { memory: std::ptr::from_ref(memory).addr(), address: address.0 };
            if private {
                return (address.0 < 1 << 47).then_some(own);
            }
            memory.with_area(address.0, |area| match &area.file {
                _ if area.protection.is_empty() => None,
                Some(mapped) if area.is_shared() => Some(Key::Shared {
                    file: mapped.file.location.inode().id(),
                    offset: mapped.offset_of(address.0),
                }),
                _ => Some(own),
            })?
        });
        Ok(Self { address: address.cast(), key: key.flatten().ok_or(EFAULT)? })
    }

    fn check_value(self, task: &Task, expected: u32) -> SysResult<()> {
        if task.read(self.address)? == expected { Ok(()) } else { Err(EAGAIN) }
    }
}

impl Bucket {
    /// Removes up to `limit` waiters that have one of `bits`, oldest first.
    fn take(&mut self, key: Key, bits: u32, limit: usize, mut each: impl FnMut(Arc<Waiter>)) -> usize {
        let Some(queue) = self.0.get_mut(&key) else { return 0 };
        let (mut taken, mut index) = (0, 0);
        while let Some(waiter) = queue.get(index).filter(|_| taken < limit) {
            if waiter.bits & bits == 0 {
                index += 1;
            } else {
                queue.remove(index).into_iter().for_each(&mut each);
                taken += 1;
            }
        }
        if queue.is_empty() {
            self.0.remove(&key);
        }
        taken
    }

    fn wake(&mut self, key: Key, bits: u32, limit: usize) -> usize {
        self.take(key, bits, limit, |waiter| {
            *waiter.key.lock() = None;
            waiter.bell.ring();
        })
    }
}

impl Futexes {
    fn index(&self, key: Key) -> usize {
        (self.hasher.hash_one(key) >> 32) as usize % BUCKETS
    }

    fn bucket(&self, key: Key) -> MutexGuard<'_, Bucket> {
        self.buckets[self.index(key)].lock()
    }

    /// `EAGAIN` unless the word is `expected`.
    pub async fn wait(
        &self,
        task: &Task,
        futex: Futex,
        expected: u32,
        bits: u32,
        deadline: Option<Instant>,
    ) -> SysResult<()> {
        let waiter = {
            let mut bucket = self.bucket(futex.key);
            futex.check_value(task, expected)?;
            let waiter = Arc::new(Waiter { key: Some(futex.key).into(), bits, bell: task.bell.clone() });
            bucket.0.entry(futex.key).or_default().push_back(waiter.clone());
            waiter
        };
        match task.wait_until(deadline, || waiter.key.lock().is_none().then_some(())).await {
            Err(WaitError::Interrupted) if deadline.is_some() && self.cancel(&waiter) => {
                Err(ERESTART_RESTARTBLOCK)
            }
            Err(error) if self.cancel(&waiter) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// False if the waiter was woken first.
    fn cancel(&self, waiter: &Arc<Waiter>) -> bool {
        loop {
            let Some(key) = *waiter.key.lock() else { return false };
            let mut bucket = self.bucket(key);
            // It may have been requeued before the bucket was ours.
            if *waiter.key.lock() == Some(key) {
                bucket.0.entry(key).and_replace_entry_with(|_, mut queue| {
                    queue.retain(|other| !Arc::ptr_eq(other, waiter));
                    (!queue.is_empty()).then_some(queue)
                });
                return true;
            }
        }
    }

    pub fn wake(&self, futex: Futex, bits: u32, limit: usize) -> usize {
        self.bucket(futex.key).wake(futex.key, bits, limit)
    }

    /// Wakes some waiters and moves some more. Returns how many of both.
    pub fn requeue(
        &self,
        task: &Task,
        [from, to]: [Futex; 2],
        expected: Option<u32>,
        to_wake: usize,
        to_move: usize,
    ) -> SysResult<usize> {
        let (from_index, to_index) = (self.index(from.key), self.index(to.key));
        let mut lower = self.buckets[from_index.min(to_index)].lock();
        let mut higher = (from_index != to_index).then(|| self.buckets[from_index.max(to_index)].lock());
        expected.map_or(Ok(()), |expected| from.check_value(task, expected))?;
        let source = higher.as_deref_mut().filter(|_| from_index > to_index).unwrap_or(&mut lower);
        let mut moving = Vec::new();
        let count = source.wake(from.key, MATCH_ANY, to_wake)
            + source.take(from.key, MATCH_ANY, to_move, |waiter| moving.push(waiter));
        let target = higher.as_deref_mut().filter(|_| to_index > from_index).unwrap_or(&mut lower);
        for waiter in moving {
            *waiter.key.lock() = Some(to.key);
            target.0.entry(to.key).or_default().push_back(waiter);
        }
        Ok(count)
    }
}

/// Wakes one waiter on a word that the kernel has changed for an exiting task.
pub fn wake_one(task: &Task, address: UserAddr) {
    if let Ok(futex) = Futex::new(task, address, false) {
        task.kernel.futexes.wake(futex, MATCH_ANY, 1);
    }
}

/// Atomically replaces a word with what `change` makes of it, unless that is `None`. Returns what it was.
pub async fn update_word(
    task: &Task,
    word: UserPtr<u32>,
    change: impl Fn(u32) -> Option<u32>,
) -> SysResult<u32> {
    let (thread, mut seen) = (task.thread()?, task.read(word)?);
    while let Some(new) = change(seen) {
        let found = thread.compare_exchange(word.addr().0, seen, new).await?;
        if std::mem::replace(&mut seen, found) == found {
            break;
        }
    }
    Ok(seen)
}
