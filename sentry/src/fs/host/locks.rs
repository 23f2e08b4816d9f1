//! The sandbox's locks on a host file, which hold against host processes.

use super::node::Node;
use crate::prelude::*;
use crate::vfs::{HostLocks, LockKind};
use platform::host::lock::{RangeLock, conflicting_lock, set_range_lock};
use rustix::fs::{FlockOperation, flock};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

/// The descriptors that own the locks. Each kind needs a single owner, or the sandbox would be in its own way.
#[derive(Default)]
pub struct LockHolders {
    opens: usize,
    whole: Option<Arc<OwnedFd>>,
    ranges: Option<Arc<OwnedFd>>,
}

fn to_host(kind: LockKind) -> RangeLock {
    match kind {
        LockKind::Shared => RangeLock::Shared,
        LockKind::Exclusive => RangeLock::Exclusive,
    }
}

impl Node {
    pub(super) fn count_open(&self) {
        self.locks.lock().opens += 1;
    }

    /// No lock outlives the last open file, though a descriptor may.
    pub(super) fn count_close(&self) {
        let mut holders = self.locks.lock();
        holders.opens -= 1;
        if holders.opens == 0 {
            holders.whole.take().map(|fd| flock(fd, FlockOperation::Unlock));
            holders.ranges.take().map(|fd| set_range_lock(fd.as_fd(), 0..u64::MAX, None));
        }
    }

    fn any_descriptor(&self) -> SysResult<Arc<OwnedFd>> {
        let known = self.state.lock().descriptors.any();
        known.map_or_else(|| self.descriptor(false), Ok)
    }
}

impl HostLocks for Node {
    fn set_whole(&self, kind: Option<LockKind>) -> SysResult<()> {
        let mut holders = self.locks.lock();
        let operation = match kind {
            Some(LockKind::Shared) => FlockOperation::NonBlockingLockShared,
            Some(LockKind::Exclusive) => FlockOperation::NonBlockingLockExclusive,
            None => return holders.whole.take().map_or(Ok(()), |fd| Ok(flock(fd, FlockOperation::Unlock)?)),
        };
        let fd = holders.whole.clone().map_or_else(|| self.any_descriptor(), Ok)?;
        Ok(flock(holders.whole.insert(fd), operation)?)
    }

    fn set_range(&self, range: Range<u64>, kind: Option<LockKind>) -> SysResult<()> {
        let mut holders = self.locks.lock();
        let fd = match holders.ranges.clone() {
            Some(fd) => fd,
            None if kind.is_none() => return Ok(()),
            // Writable if possible, since an exclusive lock may follow.
            None => self.descriptor(true).or_else(|_| self.descriptor(false))?,
        };
        set_range_lock(holders.ranges.insert(fd).as_fd(), range, kind.map(to_host))
    }

    fn conflict(&self, range: Range<u64>, kind: LockKind) -> SysResult<Option<(Range<u64>, LockKind)>> {
        let holder = self.locks.lock().ranges.clone();
        let fd = holder.map_or_else(|| self.any_descriptor(), Ok)?;
        Ok(conflicting_lock(fd.as_fd(), range, to_host(kind))?.map(|(range, lock)| {
            (range, if lock == RangeLock::Shared { LockKind::Shared } else { LockKind::Exclusive })
        }))
    }
}
