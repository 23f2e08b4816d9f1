//! Advisory locks: flock(2), and the record locks of fcntl(2). Guests are arbitrated here, and the union of
//! their locks on a host file is held on the host too.
//!
//! Lock order: a file's state, then `Locks::files` or `Locks::waits`.

mod checkpoint;
mod host;
mod ranges;

pub use checkpoint::LockRecord;
pub use ranges::RangeLock;

use super::{FdTable, File, HostLocks, InodeId, LockKind};
use crate::base::{Charge, ObjectId, WaitError, WaitQueue};
use crate::pid::PidNamespace;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::poll::Events;
use hashbrown::HashMap;
use platform::runtime::Instant;
use ranges::RangeLocks;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

pub const WHOLE_FILE: Range<u64> = 0..u64::MAX;
const LOCK_COST: u64 = 64;
/// The host does not report when a lock is released, so a waiter polls, at growing intervals.
const FIRST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL: Duration = Duration::from_millis(100);
/// The longest cycle of waiters that deadlock detection finds.
const MAX_CYCLE: usize = 64;

/// The owner of a lock, by its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    Table(ObjectId),
    File(ObjectId),
    /// A process outside the sandbox.
    Host,
}

impl Owner {
    pub fn table(table: &FdTable) -> Self {
        Self::Table(table.id)
    }

    pub fn file(file: &File) -> Self {
        Self::File(file.id)
    }
}

#[derive(Default)]
pub struct Locks {
    files: Mutex<HashMap<InodeId, Arc<FileLocks>>>,
    /// The length of `files`, so that close takes no lock while no file is locked.
    locked_files: AtomicUsize,
    /// For each task that waits for a record lock: the owner that waits, and the owner that blocks it.
    waits: Mutex<HashMap<Pid, (Owner, Owner)>>,
}

struct FileLocks {
    state: Mutex<State>,
    waiters: WaitQueue,
}

struct State {
    whole: Vec<(Owner, LockKind, Pid)>,
    ranges: RangeLocks,
    charge: Charge,
}

enum Blocker {
    Guest(Owner),
    Host,
}

/// The locks of one file, which are forgotten once none is held and nobody has a `Handle`.
struct Handle<'a> {
    locks: &'a Locks,
    id: InodeId,
    host: Option<&'a dyn HostLocks>,
    /// `None` only while this is dropped.
    entry: Option<Arc<FileLocks>>,
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        let mut files = self.locks.files.lock();
        // Drop the reference under the lock, so that exactly one of two last holders sees the other gone.
        self.entry = None;
        let unshared = files.get_mut(&self.id).and_then(Arc::get_mut);
        if unshared.is_some_and(|entry| entry.state.get_mut().count() == 0) {
            files.remove(&self.id);
            self.locks.locked_files.store(files.len(), SeqCst);
        }
    }
}

impl State {
    fn count(&self) -> usize {
        self.whole.len() + self.ranges.count()
    }

    /// Charges memory for a change, which adds at most two locks.
    fn reserve(&mut self) -> SysResult<()> {
        if self.charge.resize((self.count() as u64 + 2) * LOCK_COST) { Ok(()) } else { err(ENOLCK) }
    }

    fn unlock_whole(&mut self, host: Option<&dyn HostLocks>, owner: Owner) -> SysResult<()> {
        let Some(index) = self.whole.iter().position(|(holder, ..)| *holder == owner) else { return Ok(()) };
        self.whole.swap_remove(index);
        host.filter(|_| self.whole.is_empty()).map_or(Ok(()), |host| host.set_whole(None))
    }

    fn unlock_range(
        &mut self,
        host: Option<&dyn HostLocks>,
        owner: Owner,
        range: &Range<u64>,
    ) -> SysResult<()> {
        if !self.ranges.is_held_by(owner) {
            return Ok(());
        }
        self.ranges.unlock(owner, range);
        let Some(host) = host else { return Ok(()) };
        if self.ranges.count() == 0 {
            return host.unlock_range(WHOLE_FILE);
        }
        self.ranges.gaps(range).into_iter().try_for_each(|gap| host.unlock_range(gap))
    }
}

/// Turns the host's refusal into a `Blocker`.
fn on_host(result: Option<SysResult<()>>) -> SysResult<Option<Blocker>> {
    match result {
        Some(Err(EAGAIN)) => Ok(Some(Blocker::Host)),
        result => result.transpose().map(|_| None),
    }
}

impl Locks {
    pub fn is_idle(&self) -> bool {
        self.locked_files.load(SeqCst) == 0
    }

    /// Runs `work` on a file's locks if it has any, and then wakes those who wait for them.
    fn with_existing<T>(
        &self,
        file: &File,
        work: impl FnOnce(&mut State, Option<&dyn HostLocks>) -> T,
    ) -> Option<T> {
        if self.is_idle() {
            return None;
        }
        let inode = file.location.inode();
        let (id, host) = (inode.id(), inode.as_host_locks());
        let entry = self.files.lock().get(&id)?.clone();
        let handle = Handle { locks: self, id, host, entry: Some(entry) };
        let entry = handle.entry.as_ref()?;
        let result = work(&mut entry.state.lock(), host);
        entry.waiters.notify_all();
        Some(result)
    }

    fn handle<'a>(&'a self, task: &dyn VfsCaller, file: &'a File) -> Handle<'a> {
        file.vfs.get_or_init(|| task.vfs());
        let inode = file.location.inode();
        let (id, host) = (inode.id(), inode.as_host_locks());
        let mut files = self.files.lock();
        let entry = files.entry(id).or_insert_with(|| {
            let state =
                State { whole: Vec::new(), ranges: RangeLocks::default(), charge: task.budget().open() };
            Arc::new(FileLocks { state: Mutex::new(state), waiters: WaitQueue::default() })
        });
        let entry = Some(entry.clone());
        self.locked_files.store(files.len(), SeqCst);
        Handle { locks: self, id, host, entry }
    }

    /// Repeats `attempt` until it meets no conflicting lock. `asker` is `None` if it must not wait.
    async fn acquire(
        &self,
        task: &dyn VfsCaller,
        file: &File,
        asker: Option<Owner>,
        mut attempt: impl FnMut(&mut State, Option<&dyn HostLocks>) -> SysResult<Option<Blocker>>,
    ) -> SysResult<()> {
        let handle = self.handle(task, file);
        let entry = handle.entry.as_ref().or_errno(ENOLCK)?;
        let _watch = asker.map(|_| entry.waiters.watch(Events::all(), task.watcher()));
        let mut poll = FIRST_POLL;
        let result = loop {
            let deadline = {
                let mut state = entry.state.lock();
                match (state.reserve().and_then(|()| attempt(&mut state, handle.host)), asker) {
                    (Err(error), _) => break Err(error),
                    (Ok(None), _) => break Ok(()),
                    (Ok(Some(_)), None) => break err(EAGAIN),
                    (Ok(Some(Blocker::Guest(holder))), Some(asker))
                        if self.deadlocks(task, asker, holder) =>
                    {
                        break err(EDEADLK);
                    }
                    (Ok(Some(Blocker::Guest(_))), _) => None,
                    (Ok(Some(Blocker::Host)), _) => Some(Instant::after(poll)),
                }
            };
            poll = SLOWEST_POLL.min(poll * 2);
            let mut has_slept = false;
            let woken = || std::mem::replace(&mut has_slept, true).then_some(());
            if task.wait_until(deadline, woken).await == Err(WaitError::Interrupted) {
                break err(ERESTARTSYS);
            }
        };
        if asker.is_some() {
            self.waits.lock().remove(&task.tid());
        }
        if result.is_ok() {
            // The new lock may have replaced a stronger one.
            entry.waiters.notify_all();
        }
        result
    }

    /// Records that `asker` is about to wait for `holder`, and says whether that closes a cycle.
    fn deadlocks(&self, task: &dyn VfsCaller, asker: Owner, holder: Owner) -> bool {
        if matches!(asker, Owner::File(_)) {
            return false;
        }
        let mut waits = self.waits.lock();
        waits.insert(task.tid(), (asker, holder));
        let awaited_by =
            |owner: &Owner| waits.values().find(|(waiter, _)| waiter == owner).map(|wait| wait.1);
        std::iter::successors(Some(holder), awaited_by).take(MAX_CYCLE).any(|owner| owner == asker)
    }

    /// Removes the records of waits for `holder`, whose locks have changed. Waiters that still conflict add theirs again.
    fn forget_waits_for(&self, holder: Owner) {
        self.waits.lock().retain(|_, (_, awaited)| *awaited != holder);
    }

    /// flock(2). As in Linux, a lock that changes its kind is given up first.
    pub async fn set_whole(
        &self,
        task: &dyn VfsCaller,
        file: &File,
        kind: Option<LockKind>,
        wait: bool,
    ) -> SysResult<()> {
        let owner = Owner::file(file);
        let give_up = |state: &mut State, host: Option<&dyn HostLocks>| match kind {
            Some(kind) if state.whole.iter().any(|held| (held.0, held.1) == (owner, kind)) => Ok(()),
            _ => state.unlock_whole(host, owner),
        };
        self.with_existing(file, give_up).transpose()?;
        let Some(kind) = kind else { return Ok(()) };
        self.acquire(task, file, wait.then_some(owner), |state, host| {
            let mut others = state.whole.iter().filter(|(holder, ..)| *holder != owner);
            if let Some((holder, ..)) = others.find(|(_, held, _)| kind.max(*held) == LockKind::Exclusive) {
                return Ok(Some(Blocker::Guest(*holder)));
            }
            let blocker = on_host(host.map(|host| host.set_whole(Some(kind))))?;
            if blocker.is_none() {
                state.whole.retain(|(holder, ..)| *holder != owner);
                state.whole.push((owner, kind, task.pid()));
            }
            Ok(blocker)
        })
        .await
    }

    pub async fn lock_range(
        &self,
        task: &dyn VfsCaller,
        file: &File,
        lock: RangeLock,
        wait: bool,
    ) -> SysResult<()> {
        self.acquire(task, file, wait.then_some(lock.owner), |state, host| {
            if let Some(held) = state.ranges.conflict(&lock) {
                return Ok(Some(Blocker::Guest(held.owner)));
            }
            // No other guest holds a stronger lock on this range, so the host's lock can be of this kind.
            let blocker = on_host(host.map(|host| {
                let mut held = state.ranges.iter().map(|lock| lock.range.clone());
                host.lock_range(lock.range.clone(), lock.kind, &mut held)
            }))?;
            if blocker.is_none() {
                state.ranges.lock(lock.clone());
            }
            Ok(blocker)
        })
        .await
    }

    pub fn unlock_range(&self, file: &File, owner: Owner, range: Range<u64>) -> SysResult<()> {
        let unlock = |state: &mut State, host: Option<&dyn HostLocks>| {
            self.forget_waits_for(owner);
            state.unlock_range(host, owner, &range)
        };
        self.with_existing(file, unlock).unwrap_or(Ok(()))
    }

    /// A lock that conflicts with `wanted`. A host process's lock is reported without a pid.
    pub fn conflict(&self, file: &File, wanted: &RangeLock) -> SysResult<Option<RangeLock>> {
        let held = self.with_existing(file, |state, _| state.ranges.conflict(wanted).cloned()).flatten();
        let (None, Some(host)) = (&held, file.location.inode().as_host_locks()) else { return Ok(held) };
        let held = host.conflict(wanted.range.clone(), wanted.kind)?;
        Ok(held.map(|(range, kind)| RangeLock { owner: Owner::Host, pid: 0, kind, range }))
    }

    /// /proc/locks
    pub fn describe(&self, pids: &PidNamespace) -> String {
        let ids: Vec<_> = self.files.lock().keys().copied().collect();
        let lines = ids.into_iter().flat_map(|id| self.lines(id, pids, |_| true));
        lines.zip(1..).map(|(line, number)| format!("{number}: {line}")).collect()
    }

    /// The lines of /proc/PID/fdinfo for the locks on a file that it or `table` holds.
    pub fn describe_held(&self, file: &File, table: &FdTable, pids: &PidNamespace) -> String {
        let owners = [Owner::file(file), Owner::table(table)];
        let lines = self.lines(file.location.inode().id(), pids, |owner| owners.contains(&owner));
        lines.iter().zip(1..).map(|(line, number)| format!("lock:\t{number}: {line}")).collect()
    }

    fn lines(&self, id: InodeId, pids: &PidNamespace, is_wanted: impl Fn(Owner) -> bool) -> Vec<String> {
        let handle = Handle { locks: self, id, host: None, entry: self.files.lock().get(&id).cloned() };
        let Some(state) = handle.entry.as_ref().map(|entry| entry.state.lock()) else { return Vec::new() };
        let whole = state.whole.iter().map(|&(owner, kind, pid)| (owner, "FLOCK ", kind, pid, WHOLE_FILE));
        let ranges = state.ranges.iter().map(|lock| {
            (
                lock.owner,
                if lock.pid < 0 { "OFDLCK" } else { "POSIX " },
                lock.kind,
                lock.pid,
                lock.range.clone(),
            )
        });
        let file = format!("{:02x}:{:02x}:{}", id.device.major, id.device.minor, id.number);
        let mut lines = Vec::new();
        for (owner, class, kind, pid, Range { start, end }) in whole.chain(ranges) {
            let pid = if pid < 0 { pid } else { pids.show(pid) };
            let kind = if kind == LockKind::Shared { "READ" } else { "WRITE" };
            let last = if end == u64::MAX { "EOF".into() } else { (end - 1).to_string() };
            if pid != 0 && is_wanted(owner) {
                lines.push(format!("{class} ADVISORY  {kind} {pid} {file} {start} {last}\n"));
            }
        }
        lines
    }

    /// Gives up all of an owner's locks on a file.
    pub(super) fn release(&self, file: &File, owner: Owner) {
        self.with_existing(file, |state, host| {
            if state.ranges.is_held_by(owner) {
                self.forget_waits_for(owner);
            }
            if let Err(error) =
                state.unlock_whole(host, owner).and(state.unlock_range(host, owner, &WHOLE_FILE))
            {
                log::warn!("cannot give up a lock on the host: {error}");
            }
        });
    }
}
