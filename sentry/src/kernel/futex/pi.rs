//! Priority-inheriting futexes: locks whose word names the owner, and which the kernel hands from one to the
//! next. The host does the scheduling, so there are no priorities to inherit and waiters go in order.

use super::{BUCKETS, Futex, Futexes, Key, update_word};
use crate::base::{Notify, WaitError};
use crate::kernel::prelude::*;
use abi::raw::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS};
use hashbrown::HashMap;
use platform::runtime::Instant;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

/// How long a chain of owners is followed in search of a deadlock.
const MAX_CHAIN: usize = 1024;

#[derive(Default)]
pub(super) struct Locks {
    /// Held from reading a futex word until the table agrees with it. Async, because a stub performs the write to the
    /// word.
    serializers: [async_lock::Mutex<()>; BUCKETS],
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    contended: HashMap<Key, Contended>,
    awaited_by: HashMap<Pid, Key>,
}

struct Contended {
    owner: Pid,
    /// The lock was handed to a waiter that has yet to wake.
    is_handing_off: bool,
    waiters: VecDeque<Waiter>,
}

struct Waiter {
    tid: Pid,
    /// The thread id that this waiter writes to the futex word.
    own_tid: u32,
    notify: Arc<Notify>,
}

impl Table {
    fn would_deadlock(&self, waiter: Pid, owner: Pid) -> bool {
        let next = |owner: &Pid| Some(self.contended.get(self.awaited_by.get(owner)?)?.owner);
        std::iter::successors(Some(owner), next).take(MAX_CHAIN).any(|owner| owner == waiter)
    }

    /// Gives a lock to its first waiter, or forgets it if it has none.
    fn hand_on(&mut self, key: Key) {
        let Some(lock) = self.contended.get_mut(&key) else { return };
        let Some(next) = lock.waiters.pop_front() else { return drop(self.contended.remove(&key)) };
        (lock.owner, lock.is_handing_off) = (next.tid, true);
        self.awaited_by.remove(&next.tid);
        next.notify.wake();
    }

    /// For a task that has stopped waiting. Returns whether it was given the lock.
    fn leave(&mut self, key: Key, tid: Pid) -> bool {
        let is_owner = self.awaited_by.remove(&tid).is_none();
        if let Some(lock) = self.contended.get_mut(&key) {
            lock.waiters.retain(|waiter| waiter.tid != tid);
            lock.is_handing_off &= !is_owner;
            // A new owner keeps the lock in the table until it has written its thread id to the word.
            if lock.waiters.is_empty() && !lock.is_handing_off {
                self.contended.remove(&key);
            }
        }
        is_owner
    }
}

impl Futexes {
    /// Takes the lock if it is free, and otherwise queues for it if `waits`. Returns whether the lock was taken.
    async fn take_or_queue(&self, task: &Task, futex: Futex, waits: bool) -> SysResult<bool> {
        let (own_tid, table) = (task.own_tid() as u32, &self.locks.table);
        let _guard = self.locks.serializers[self.index(futex.key)].lock().await;
        loop {
            let is_contended = table.lock().contended.contains_key(&futex.key);
            let claim = |word: u32| match word & FUTEX_TID_MASK {
                0 if !is_contended => Some(word & FUTEX_OWNER_DIED | own_tid),
                owner => (owner != own_tid && word & FUTEX_WAITERS == 0).then_some(word | FUTEX_WAITERS),
            };
            let named = match update_word(task, futex.address, claim).await? & FUTEX_TID_MASK {
                0 if !is_contended => return Ok(true),
                named if named == own_tid => return err(EDEADLK),
                named => named,
            };
            let named_task =
                task.pid_from_user(named as Pid).and_then(|tid| task.kernel.tasks.lock().task(tid));
            let mut table = table.lock();
            let owner = match (table.contended.get(&futex.key), named_task) {
                (Some(lock), _) => lock.owner,
                (None, Ok(owner)) if !owner.has_left_futexes.load(Relaxed) => owner.tid(),
                // The owner has exited meanwhile, and may have marked the word as it did.
                _ if is_contended || task.read(futex.address)? & FUTEX_TID_MASK != named => continue,
                _ => return err(ESRCH),
            };
            if !waits {
                return err(EAGAIN);
            }
            if table.would_deadlock(task.tid(), owner) {
                return err(EDEADLK);
            }
            table.awaited_by.insert(task.tid(), futex.key);
            let lock = table.contended.entry(futex.key).or_insert(Contended {
                owner,
                is_handing_off: false,
                waiters: VecDeque::new(),
            });
            lock.waiters.push_back(Waiter { tid: task.tid(), own_tid, notify: task.notify.clone() });
            return Ok(false);
        }
    }

    /// `FUTEX_TRYLOCK_PI`
    pub async fn try_lock(&self, task: &Task, futex: Futex) -> SysResult<()> {
        self.take_or_queue(task, futex, false).await.map(drop)
    }

    /// `FUTEX_LOCK_PI`
    pub async fn lock(&self, task: &Task, futex: Futex, deadline: Option<Instant>) -> SysResult<()> {
        if self.take_or_queue(task, futex, true).await? {
            return Ok(());
        }
        let (own_tid, table) = (task.own_tid() as u32, &self.locks.table);
        let is_ours = || (!table.lock().awaited_by.contains_key(&task.tid())).then_some(());
        let outcome = task.wait_until(deadline, is_ours).await;
        let _guard = self.locks.serializers[self.index(futex.key)].lock().await;
        if !table.lock().leave(futex.key, task.tid()) {
            return err(if outcome == Err(WaitError::TimedOut) { ETIMEDOUT } else { ERESTARTNOINTR });
        }
        // An owner that died has left the word for the next owner to update.
        let inherit =
            |word| (word & FUTEX_TID_MASK != own_tid).then_some(own_tid | FUTEX_WAITERS | FUTEX_OWNER_DIED);
        update_word(task, futex.address, inherit).await.map(drop)
    }

    /// `FUTEX_UNLOCK_PI`
    pub async fn unlock(&self, task: &Task, futex: Futex) -> SysResult<()> {
        let is_ours = |word: u32| word & FUTEX_TID_MASK == task.own_tid() as u32;
        let _guard = self.locks.serializers[self.index(futex.key)].lock().await;
        let heir = match self.locks.table.lock().contended.get(&futex.key) {
            Some(lock) if lock.owner == task.tid() => Ok(lock.waiters.front().map(|next| next.own_tid)),
            Some(_) => err(EINVAL),
            None => Ok(None),
        };
        let new = heir.ok().map(|heir| heir.map_or(0, |tid| tid | FUTEX_WAITERS));
        if !is_ours(update_word(task, futex.address, |word| new.filter(|_| is_ours(word))).await?) {
            return err(EPERM);
        }
        heir.map(|_| self.locks.table.lock().hand_on(futex.key))
    }

    /// Hands on the contended locks of a task that is leaving its address space, after its robust list.
    pub fn abandon_locks(&self, task: &Task) {
        let mut table = self.locks.table.lock();
        task.has_left_futexes.store(true, Relaxed);
        let owned = table.contended.iter().filter(|(_, lock)| lock.owner == task.tid());
        for key in owned.map(|(key, _)| *key).collect::<Vec<_>>() {
            table.hand_on(key);
        }
    }
}
