//! The records of locks. They are taken again on the host, too.

use super::{Locks, Owner, RangeLock};
use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::checkpoint::{cannot_restore, kernel_task};
use crate::vfs::{File, LockKind};
use std::ops::Range;

#[derive(Serialize, Deserialize)]
pub struct LockRecord {
    /// `None` for a lock of flock(2).
    range: Option<Range<u64>>,
    is_exclusive: bool,
    pid: Pid,
}

impl Locks {
    /// The locks that an owner has on a file.
    pub(in crate::vfs) fn save(&self, file: &File, owner: Owner) -> Vec<LockRecord> {
        let record = |range, kind, pid| LockRecord { range, is_exclusive: kind == LockKind::Exclusive, pid };
        let entry = (!self.is_idle()).then(|| self.files.lock().get(&file.location.inode().id()).cloned());
        let Some(entry) = entry.flatten() else { return Vec::new() };
        let state = entry.state.lock();
        let whole =
            state.whole.iter().filter(|held| held.0 == owner).map(|&(_, kind, pid)| record(None, kind, pid));
        let ranges = state.ranges.iter().filter(|lock| lock.owner == owner);
        whole.chain(ranges.map(|lock| record(Some(lock.range.clone()), lock.kind, lock.pid))).collect()
    }

    pub(in crate::vfs) fn restore(
        &self,
        file: &File,
        owner: Owner,
        locks: Vec<LockRecord>,
        loader: &Loader,
    ) -> Result<()> {
        let task = kernel_task(loader);
        let take = |LockRecord { range, is_exclusive, pid }| {
            let kind = if is_exclusive { LockKind::Exclusive } else { LockKind::Shared };
            let handle = self.handle(&*task, file);
            let state = &mut *handle.entry.as_ref().or_errno(ENOLCK)?.state.lock();
            state.reserve()?;
            let Some(range) = range else {
                handle.host.map(|host| host.set_whole(Some(kind))).transpose()?;
                state.whole.push((owner, kind, pid));
                return Ok(());
            };
            let lock = RangeLock { owner, pid, kind, range };
            if lock.range.is_empty() || state.ranges.conflict(&lock).is_some() {
                return err(EINVAL);
            }
            if let Some(host) = handle.host {
                host.lock_range(
                    lock.range.clone(),
                    kind,
                    &mut state.ranges.iter().map(|held| held.range.clone()),
                )?;
            }
            state.ranges.lock(lock);
            Ok(())
        };
        locks
            .into_iter()
            .try_for_each(take)
            .map_err(|error| cannot_restore("lock", &file.location, error, loader))
    }
}
