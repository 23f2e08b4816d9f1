//! Open file description locks (`F_OFD_SETLK`) on host files.

use abi::errno::*;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RangeLock {
    Shared,
    Exclusive,
}

fn call(
    fd: BorrowedFd<'_>,
    command: i32,
    range: Range<u64>,
    lock: Option<RangeLock>,
) -> SysResult<libc::flock> {
    let kind = match lock {
        None => libc::F_UNLCK,
        Some(RangeLock::Shared) => libc::F_RDLCK,
        Some(RangeLock::Exclusive) => libc::F_WRLCK,
    };
    let mut request = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start.try_into().map_err(|_| EINVAL)?,
        l_len: if range.end > i64::MAX as u64 { 0 } else { range.end.saturating_sub(range.start) as i64 },
        l_pid: 0,
    };
    // SAFETY: both commands read and write one `flock`, which `request` is.
    match unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut request) } {
        0 => Ok(request),
        _ => Err(std::io::Error::last_os_error().into()),
    }
}

/// Locks or unlocks without waiting: a conflict is `EAGAIN`. A range that ends at `u64::MAX` has no end.
pub fn set_range_lock(fd: BorrowedFd<'_>, range: Range<u64>, lock: Option<RangeLock>) -> SysResult<()> {
    call(fd, libc::F_OFD_SETLK, range, lock).map(drop)
}

/// Another owner's lock that is in the way of this one.
pub fn conflicting_lock(
    fd: BorrowedFd<'_>,
    range: Range<u64>,
    lock: RangeLock,
) -> SysResult<Option<(Range<u64>, RangeLock)>> {
    let found = call(fd, libc::F_OFD_GETLK, range, Some(lock))?;
    let start = found.l_start as u64;
    let range = start..if found.l_len == 0 { u64::MAX } else { start.saturating_add(found.l_len as u64) };
    Ok(match found.l_type.into() {
        libc::F_RDLCK => Some((range, RangeLock::Shared)),
        libc::F_WRLCK => Some((range, RangeLock::Exclusive)),
        _ => None,
    })
}
