//! File leases (`F_SETLEASE`): a holder is signalled before another guest opens the file. Opens on the host break no
//! lease.

use super::signalling::FileOwner;
use super::{File, InodeId, LockKind, VfsPath};
use crate::base::WaitQueue;
use crate::checkpoint::{Deserialize, Loader, Saver, Serialize};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::{FileKind, OpenFlags};
use platform::runtime::Instant;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// `fs.lease-break-time`
pub const BREAK_TIME: Duration = Duration::from_secs(45);

#[derive(Default)]
pub struct Leases {
    /// At most one for each open file.
    all: Mutex<Vec<Lease>>,
    /// The length of `all`, so that open and close take no lock while there is no lease.
    count: AtomicUsize,
    changes: WaitQueue,
}

struct Lease {
    inode: InodeId,
    /// Who is signalled. Also identifies the open file that holds the lease.
    owner: Arc<FileOwner>,
    kind: LockKind,
    /// While the lease is being broken: the kind that it must be downgraded to (`None` to release it), and the deadline.
    breaking: Option<(Option<LockKind>, Instant)>,
}

#[derive(Serialize, Deserialize)]
pub struct LeaseRecord {
    is_exclusive: bool,
    /// While it is being broken: whether it may stay as a read lease, and the deadline.
    breaking: Option<(bool, i64)>,
}

impl Lease {
    fn is_of(&self, file: &File) -> bool {
        file.owner.get().is_some_and(|owner| Arc::ptr_eq(owner, &self.owner))
    }
}

/// Whether another open file keeps `file` from having such a lease.
fn is_contested(task: &dyn VfsCaller, file: &Arc<File>, kind: LockKind) -> bool {
    let id = file.location.inode().id();
    if kind == LockKind::Shared {
        return task.vfs().is_written(id);
    }
    super::flush_deferred_closes(task).iter().flat_map(|table| table.list()).any(|(_, other, _)| {
        !Arc::ptr_eq(&other, file)
            && other.location.inode().id() == id
            && !other.flags().contains(OpenFlags::PATH)
    })
}

impl Leases {
    fn change<T>(&self, work: impl FnOnce(&mut Vec<Lease>) -> T) -> T {
        let mut all = self.all.lock();
        let result = work(&mut all);
        self.count.store(all.len(), SeqCst);
        result
    }

    pub(super) fn save(&self, file: &File, saver: &Saver) -> Option<LeaseRecord> {
        let all = self.all.lock();
        let Lease { kind, breaking, .. } = all.iter().find(|lease| lease.is_of(file))?;
        let breaking = breaking.map(|(target, deadline)| (target.is_some(), saver.instant(deadline)));
        Some(LeaseRecord { is_exclusive: *kind == LockKind::Exclusive, breaking })
    }

    pub(super) fn restore(&'static self, file: &File, record: LeaseRecord, loader: &mut Loader) {
        let kind = if record.is_exclusive { LockKind::Exclusive } else { LockKind::Shared };
        let (inode, owner) = (file.location.inode().id(), file.owner().clone());
        let lease = Lease { inode, owner: owner.clone(), kind, breaking: None };
        self.change(|all| all.push(lease));
        let Some((may_read, due)) = record.breaking else { return };
        loader.when_clocks_start(move |_, epoch| {
            for lease in self.all.lock().iter_mut().filter(|lease| Arc::ptr_eq(&lease.owner, &owner)) {
                lease.breaking = Some((may_read.then_some(LockKind::Shared), epoch.instant(due)));
            }
        });
    }

    /// `F_GETLEASE`
    pub fn get(&self, file: &File) -> Option<LockKind> {
        let all = self.all.lock();
        let lease = all.iter().find(|lease| lease.is_of(file))?;
        lease.breaking.map_or(Some(lease.kind), |(target, _)| target)
    }

    /// `F_SETLEASE`
    pub fn set(
        &self,
        task: &dyn VfsCaller,
        fd: Fd,
        file: &Arc<File>,
        kind: Option<LockKind>,
    ) -> SysResult<()> {
        let (who, inode) = (task.credentials(), file.location.inode());
        if inode.permissions()?.uid != who.uid.fs && !who.has(Caps::LEASE) {
            return err(EACCES);
        }
        if file.location.kind() != FileKind::Regular {
            return err(EINVAL);
        }
        let Some(kind) = kind else { return if self.release(file) { Ok(()) } else { err(EAGAIN) } };
        if is_contested(task, file, kind) {
            return err(EAGAIN);
        }
        file.vfs.get_or_init(|| task.vfs());
        let (inode, owner) = (inode.id(), file.owner().clone());
        owner.prepare(task, fd);
        self.change(|all| {
            let mut others = all.iter().filter(|lease| lease.inode == inode && !lease.is_of(file));
            if others.any(|other| kind == LockKind::Exclusive || matches!(other.breaking, Some((None, _)))) {
                return err(EAGAIN);
            }
            let old = all.extract_if(.., |lease| lease.is_of(file)).next();
            let breaking = old.and_then(|old| old.breaking).filter(|(target, _)| *target < Some(kind));
            all.push(Lease { inode, owner, kind, breaking });
            Ok(())
        })?;
        self.changes.notify_all();
        Ok(())
    }

    /// Says whether the file had a lease.
    pub(super) fn release(&self, file: &File) -> bool {
        let had = self.count.load(SeqCst) > 0
            && self.change(|all| all.extract_if(.., |it| it.is_of(file)).count() > 0);
        if had {
            self.changes.notify_all();
        }
        had
    }

    pub fn exist(&self) -> bool {
        self.count.load(SeqCst) > 0
    }

    /// Signals the holders of the leases that conflict with an open, and waits until they release them or the break
    /// time has passed.
    pub async fn break_for(
        &self,
        task: &dyn VfsCaller,
        location: &VfsPath,
        writes: bool,
        wait: bool,
    ) -> SysResult<()> {
        let (inode, target) = (location.inode().id(), (!writes).then_some(LockKind::Shared));
        let _watch = self.changes.watch(abi::poll::Events::all(), task.watcher());
        loop {
            let (mut told, now) = (Vec::new(), Instant::now());
            let deadline = self.change(|all| {
                all.retain_mut(|lease| match lease.breaking.take_if(|(_, deadline)| *deadline <= now) {
                    Some((target, _)) => target.map(|kind| lease.kind = kind).is_some(),
                    None => true,
                });
                let obstacles =
                    all.iter_mut().filter(|lease| lease.inode == inode && Some(lease.kind) > target);
                let deadlines = obstacles.map(|lease| match lease.breaking {
                    Some((earlier, deadline)) if earlier <= target => deadline,
                    _ => {
                        told.push(lease.owner.clone());
                        lease.breaking.insert((target, Instant::after(BREAK_TIME))).1
                    }
                });
                deadlines.min()
            });
            told.iter().for_each(|owner| owner.send_message());
            match deadline {
                None => return Ok(()),
                Some(_) if !wait => return err(EAGAIN),
                Some(_) => {
                    let mut has_slept = false;
                    let woken = || std::mem::replace(&mut has_slept, true).then_some(());
                    if task.wait_until(deadline, woken).await == Err(crate::base::WaitError::Interrupted) {
                        return err(ERESTARTSYS);
                    }
                }
            }
        }
    }
}
