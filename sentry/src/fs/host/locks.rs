//! Mirrors guests' file locks on the host file, so that they also exclude host processes.

use super::node::Node;
use crate::prelude::*;
use crate::vfs::locks::WHOLE_FILE;
use crate::vfs::{HostLocks, LockKind};
use std::ops::Range;
use std::os::fd::OwnedFd;

/// The descriptors that own the locks. Each kind needs a single owner, or the sandbox would conflict with its own
/// locks.
#[derive(Default)]
pub struct LockHolders {
    opens: usize,
    whole: Option<Arc<OwnedFd>>,
    ranges: Option<Arc<OwnedFd>>,
    /// `ranges` is open for writing, as an exclusive lock needs.
    is_writer: bool,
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
            holders.whole.take().map(|fd| fd.set_whole(None));
            holders.ranges.take().map(|fd| fd.unlock_range(WHOLE_FILE));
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
        if kind.is_none() {
            return holders.whole.take().map_or(Ok(()), |fd| fd.set_whole(None));
        }
        let fd = holders.whole.clone().map_or_else(|| self.any_descriptor(), Ok)?;
        fd.set_whole(kind).map(|()| holders.whole = Some(fd))
    }

    fn lock_range(
        &self,
        range: Range<u64>,
        kind: LockKind,
        held: &mut dyn Iterator<Item = Range<u64>>,
    ) -> SysResult<()> {
        let mut holders = self.locks.lock();
        if let Some(fd) = holders.ranges.as_ref().filter(|_| holders.is_writer || kind == LockKind::Shared) {
            return fd.lock_range(range, kind, held);
        }
        // A shared lock must not open the file for writing. An exclusive one comes from a guest that has.
        let writer = self.state.lock().descriptors.writer();
        let is_writer = writer.is_some() || kind == LockKind::Exclusive;
        let fd = match writer {
            Some(fd) => fd,
            None if is_writer => self.descriptor(true)?,
            None => self.any_descriptor()?,
        };
        let lock = |range, kind| fd.lock_range(range, kind, &mut std::iter::empty());
        let Some(reader) = holders.ranges.clone() else {
            return lock(range, kind).map(|()| (holders.ranges, holders.is_writer) = (Some(fd), is_writer));
        };
        if !Arc::ptr_eq(&reader, &fd) {
            // The writer takes the shared locks before the reader gives them up, so no host process gets between.
            for range in held {
                lock(range, LockKind::Shared).inspect_err(|_| _ = fd.unlock_range(WHOLE_FILE))?;
            }
            reader.unlock_range(WHOLE_FILE)?;
        }
        (holders.ranges, holders.is_writer) = (Some(fd.clone()), true);
        lock(range, kind)
    }

    fn unlock_range(&self, range: Range<u64>) -> SysResult<()> {
        let mut holders = self.locks.lock();
        let fd = if range == WHOLE_FILE { holders.ranges.take() } else { holders.ranges.clone() };
        fd.map_or(Ok(()), |fd| fd.unlock_range(range))
    }

    fn conflict(&self, range: Range<u64>, kind: LockKind) -> SysResult<Option<(Range<u64>, LockKind)>> {
        let holder = self.locks.lock().ranges.clone();
        holder.map_or_else(|| self.any_descriptor(), Ok)?.conflict(range, kind)
    }
}
