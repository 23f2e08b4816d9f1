//! Takes locks on a host file, through an open file description of the host's.

use crate::prelude::*;
use crate::vfs::{HostLocks, LockKind};
use platform::host::lock::{RangeLock, conflicting_lock, set_range_lock};
use rustix::fs::{FlockOperation, flock};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

fn to_host(kind: LockKind) -> RangeLock {
    match kind {
        LockKind::Shared => RangeLock::Shared,
        LockKind::Exclusive => RangeLock::Exclusive,
    }
}

impl HostLocks for OwnedFd {
    fn set_whole(&self, kind: Option<LockKind>) -> SysResult<()> {
        let operation = match kind {
            Some(LockKind::Shared) => FlockOperation::NonBlockingLockShared,
            Some(LockKind::Exclusive) => FlockOperation::NonBlockingLockExclusive,
            None => FlockOperation::Unlock,
        };
        Ok(flock(self, operation)?)
    }

    fn lock_range(
        &self,
        range: Range<u64>,
        kind: LockKind,
        _held: &mut dyn Iterator<Item = Range<u64>>,
    ) -> SysResult<()> {
        set_range_lock(self.as_fd(), range, Some(to_host(kind)))
    }

    fn unlock_range(&self, range: Range<u64>) -> SysResult<()> {
        set_range_lock(self.as_fd(), range, None)
    }

    fn conflict(&self, range: Range<u64>, kind: LockKind) -> SysResult<Option<(Range<u64>, LockKind)>> {
        Ok(conflicting_lock(self.as_fd(), range, to_host(kind))?.map(|(range, lock)| {
            (range, if lock == RangeLock::Shared { LockKind::Shared } else { LockKind::Exclusive })
        }))
    }
}
