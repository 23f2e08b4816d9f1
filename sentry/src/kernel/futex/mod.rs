//! Futexes. Lock order: buckets, the lower first, then a waiter's own key. For priority-inheriting futexes: the lock
//! that serialises their operations, then their table.

mod pi;
mod robust;

pub use robust::release_robust_list;

use crate::base::{Notify, ObjectId, WaitError};
use crate::kernel::prelude::*;
use crate::vfs::InodeId;
use hashbrown::HashMap;
use platform::FutexQueueMark;
use platform::runtime::Instant;
use platform::sync::MutexGuard;
use std::collections::VecDeque;
use std::hash::BuildHasher;

const BUCKETS: usize = 32;
pub const MATCH_ANY: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    Private { memory: ObjectId, address: u64 },
    Shared { file: InodeId, offset: u64 },
}

struct Waiter {
    /// The futex on which the waiter is queued; `None` once it is woken.
    key: Mutex<Option<Key>>,
    /// The wait's bitset. 0 if the waiter has a `lock`, so that no plain wake-up matches.
    bits: u32,
    /// The priority-inheriting futex that the waiter is to be requeued to.
    lock: Option<Key>,
    notify: Arc<Notify>,
}

/// The waiters for one futex, oldest first.
struct Queue {
    waiters: VecDeque<Arc<Waiter>>,
    _mark: Option<FutexQueueMark>,
}

#[derive(Default)]
struct Bucket(HashMap<Key, Queue>);

#[derive(Default)]
pub struct Futexes {
    buckets: [Mutex<Bucket>; BUCKETS],
    locks: pi::Locks,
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
            return err(EINVAL);
        }
        let key = task.memory().map(|memory| {
            let own = Key::Private { memory: memory.id, address: address.0 };
            if private {
                return (address.0 < crate::arch::USER_ADDRESS_END).then_some(own);
            }
            memory.with_vma(address.0, |vma| match &vma.file {
                _ if vma.protection.is_empty() => None,
                Some(mapped) if vma.is_shared() => Some(Key::Shared {
                    file: mapped.file.location.inode().id(),
                    offset: mapped.offset_of(address.0),
                }),
                _ => Some(own),
            })?
        });
        Ok(Self { address: address.cast(), key: key.ok().flatten().or_errno(EFAULT)? })
    }

    /// `EFAULT` for a word beyond the end of a shared file, which the map cannot tell.
    pub fn check_backed(self, task: &Task) -> SysResult<()> {
        if let Key::Shared { .. } = self.key { task.read(self.address).map(drop) } else { Ok(()) }
    }

    /// Keeps stubs from serving a wake that a new waiter would miss. Call it before `check_value`.
    fn mark(self, task: &Task) -> Option<FutexQueueMark> {
        let Key::Private { memory, address } = self.key else { return None };
        Some(task.kernel.platform.mark_futex_queue(memory.into(), address))
    }

    /// The thread through which to reach those that wait for a private futex in their stubs.
    fn thread(self, task: &Task) -> Option<Arc<platform::Thread>> {
        task.thread().ok().filter(|_| matches!(self.key, Key::Private { .. }))
    }

    fn check_value(self, task: &Task, expected: u32) -> SysResult<()> {
        if task.read(self.address)? == expected { Ok(()) } else { err(EAGAIN) }
    }
}

impl Waiter {
    fn wake(self: Arc<Self>) {
        *self.key.lock() = None;
        self.notify.wake();
    }

    fn is_woken(&self) -> bool {
        self.key.lock().is_none()
    }
}

impl Bucket {
    fn queue(&mut self, key: Key, mark: Option<FutexQueueMark>) -> &mut VecDeque<Arc<Waiter>> {
        &mut self.0.entry(key).or_insert_with(|| Queue { waiters: VecDeque::new(), _mark: mark }).waiters
    }

    /// Removes up to `limit` waiters that are `wanted`, oldest first.
    fn take(
        &mut self,
        key: Key,
        wanted: impl Fn(&Waiter) -> bool,
        limit: usize,
        mut each: impl FnMut(Arc<Waiter>),
    ) -> usize {
        let Some(Queue { waiters: queue, .. }) = self.0.get_mut(&key) else { return 0 };
        let (mut taken, mut index) = (0, 0);
        while let Some(waiter) = queue.get(index).filter(|_| taken < limit) {
            if !wanted(waiter) {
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
        self.take(key, |waiter| waiter.bits & bits != 0, limit, Waiter::wake)
    }
}

impl Futexes {
    fn index(&self, key: Key) -> usize {
        (self.hasher.hash_one(key) >> 32) as usize % BUCKETS
    }

    fn bucket(&self, key: Key) -> MutexGuard<'_, Bucket> {
        self.buckets[self.index(key)].lock()
    }

    fn enqueue(
        &self,
        task: &Task,
        futex: Futex,
        expected: u32,
        bits: u32,
        lock: Option<Key>,
    ) -> SysResult<Arc<Waiter>> {
        let (mut bucket, mark) = (self.bucket(futex.key), futex.mark(task));
        futex.check_value(task, expected)?;
        let waiter =
            Arc::new(Waiter { key: Some(futex.key).into(), bits, lock, notify: task.notify.clone() });
        bucket.queue(futex.key, mark).push_back(waiter.clone());
        Ok(waiter)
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
        let waiter = self.enqueue(task, futex, expected, bits, None)?;
        match task.wait_until(deadline, || waiter.is_woken().then_some(())).await {
            Err(WaitError::Interrupted) if deadline.is_some() && self.cancel(&waiter) => {
                err(ERESTART_RESTARTBLOCK)
            }
            Err(error) if self.cancel(&waiter) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// futex_waitv(2). Returns the index of a futex that was woken.
    pub async fn wait_for_any(
        &self,
        task: &Task,
        futexes: &[(Futex, u32)],
        deadline: Option<Instant>,
    ) -> SysResult<usize> {
        let mut waiters = Vec::new();
        let mut outcome = futexes.iter().try_for_each(|&(futex, expected)| {
            self.enqueue(task, futex, expected, MATCH_ANY, None).map(|waiter| waiters.push(waiter))
        });
        if outcome.is_ok() {
            let any_is_woken = || waiters.iter().any(|waiter| waiter.is_woken()).then_some(());
            outcome = task.wait_until(deadline, any_is_woken).await.map_err(Errno::from);
        }
        let woken =
            waiters.iter().enumerate().filter(|(_, waiter)| !self.cancel(waiter)).map(|(index, _)| index);
        woken.max().ok_or(outcome.err().unwrap_or(EAGAIN))
    }

    /// `FUTEX_WAIT_REQUEUE_PI`. Once it is requeued, the waiter itself goes on to take `lock`.
    pub async fn wait_then_lock(
        &self,
        task: &Task,
        [futex, lock]: [Futex; 2],
        expected: u32,
        deadline: Option<Instant>,
    ) -> SysResult<()> {
        if futex.key == lock.key {
            return err(EINVAL);
        }
        // The restart block's progress is 1 once the first wait is over.
        let restart = task.restart_block();
        if restart.progress() == 0 {
            let waiter = self.enqueue(task, futex, expected, 0, Some(lock.key))?;
            match task.wait_until(deadline, || waiter.is_woken().then_some(())).await {
                Err(WaitError::TimedOut) if self.cancel(&waiter) => return err(ETIMEDOUT),
                Err(WaitError::Interrupted) if self.cancel(&waiter) => return err(ERESTARTNOINTR),
                _ => {}
            }
        }
        restart.set_progress(0);
        match self.lock(task, lock, deadline).await {
            Err(error) if error.is_restart() && restart.is_unwound() => {
                restart.set_progress(1);
                Err(error)
            }
            // After a signal the call would start from the first wait.
            Err(error) if error.is_restart() => err(EAGAIN),
            result => result,
        }
    }

    /// `FUTEX_CMP_REQUEUE_PI`
    pub fn requeue_to_lock(
        &self,
        task: &Task,
        [from, lock]: [Futex; 2],
        expected: u32,
        limit: usize,
    ) -> SysResult<usize> {
        if from.key == lock.key {
            return err(EINVAL);
        }
        let mut bucket = self.bucket(from.key);
        from.check_value(task, expected)?;
        if bucket
            .0
            .get(&from.key)
            .into_iter()
            .flat_map(|queue| &queue.waiters)
            .take(limit)
            .any(|waiter| waiter.lock != Some(lock.key))
        {
            return err(EINVAL);
        }
        Ok(bucket.take(from.key, |_| true, limit, Waiter::wake))
    }

    /// False if the waiter was woken first.
    fn cancel(&self, waiter: &Arc<Waiter>) -> bool {
        loop {
            let Some(key) = *waiter.key.lock() else { return false };
            let mut bucket = self.bucket(key);
            // The waiter may have been requeued before the bucket was locked.
            if *waiter.key.lock() == Some(key) {
                bucket.0.entry(key).and_replace_entry_with(|_, mut queue| {
                    queue.waiters.retain(|other| !Arc::ptr_eq(other, waiter));
                    (!queue.waiters.is_empty()).then_some(queue)
                });
                return true;
            }
        }
    }

    pub fn wake(&self, task: &Task, futex: Futex, bits: u32, limit: usize) -> usize {
        let woken = self.bucket(futex.key).wake(futex.key, bits, limit);
        let thread = (woken < limit).then(|| futex.thread(task)).flatten();
        woken + thread.map_or(0, |thread| thread.wake_stub_waiters(futex.address.addr().0, limit - woken))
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
        let mark = to.mark(task);
        expected.map_or(Ok(()), |expected| from.check_value(task, expected))?;
        let source = higher.as_deref_mut().filter(|_| from_index > to_index).unwrap_or(&mut lower);
        let mut moving = Vec::new();
        let mut woken = source.wake(from.key, MATCH_ANY, to_wake);
        if let Some(thread) = from.thread(task) {
            woken += thread.wake_stub_waiters(from.address.addr().0, to_wake - woken);
            // A stub cannot wait for another futex than its call names.
            thread.recall_stub_waiters(from.address.addr().0);
        }
        let count = woken
            + source.take(from.key, |waiter| waiter.lock.is_none(), to_move, |waiter| moving.push(waiter));
        let target = higher.as_deref_mut().filter(|_| to_index > from_index).unwrap_or(&mut lower);
        if !moving.is_empty() {
            moving.iter().for_each(|waiter| *waiter.key.lock() = Some(to.key));
            target.queue(to.key, mark).extend(moving);
        }
        Ok(count)
    }
}

/// Wakes one waiter on a word that the kernel has changed for an exiting task.
pub fn wake_one(task: &Task, address: UserAddr) {
    if let Ok(futex) = Futex::new(task, address, false) {
        task.kernel.futexes.wake(task, futex, MATCH_ANY, 1);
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
