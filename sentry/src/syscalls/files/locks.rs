//! flock(2), and the lock commands of fcntl(2).

use crate::kernel::prelude::*;
use crate::vfs::locks::{Owner, RangeLock};
use crate::vfs::{self, File, LockKind};
use abi::file::{Flock, MAX_OFFSET};
use abi::raw::general::*;
use std::ops::Range;

pub async fn flock(task: &Task, fd: Fd, operation: u32) -> SysResult<()> {
    let kind = match operation & !LOCK_NB {
        LOCK_SH => Some(LockKind::Shared),
        LOCK_EX => Some(LockKind::Exclusive),
        LOCK_UN => None,
        _ => return err(EINVAL),
    };
    let file = task.files().get(fd)?;
    task.kernel.vfs.locks.set_whole(task, &file, kind, operation & LOCK_NB == 0).await
}

fn range_of(file: &File, request: &Flock) -> SysResult<Range<u64>> {
    let base = match request.whence as u32 {
        SEEK_SET => 0,
        SEEK_CUR => file.position(),
        SEEK_END => vfs::attributes(&file.location)?.size,
        _ => return err(EINVAL),
    };
    let start = (base as i64).checked_add(request.start).or_errno(EOVERFLOW)?;
    let start = super::non_negative(start)?;
    match start.checked_add_signed(request.length).or_errno(EINVAL)? {
        end if end < start => Ok(end..start),
        end if end > MAX_OFFSET + 1 => err(EOVERFLOW),
        end if end == start || end == MAX_OFFSET + 1 => Ok(start..u64::MAX),
        end => Ok(start..end),
    }
}

pub fn kind_of(kind: u32) -> SysResult<Option<LockKind>> {
    match kind {
        F_RDLCK => Ok(Some(LockKind::Shared)),
        F_WRLCK => Ok(Some(LockKind::Exclusive)),
        F_UNLCK => Ok(None),
        _ => err(EINVAL),
    }
}

fn owner_of(task: &Task, file: &File, command: u32, request: &Flock) -> SysResult<(Owner, Pid)> {
    match command {
        F_GETLK | F_SETLK | F_SETLKW => Ok((Owner::table(&task.files()), task.process.pid)),
        _ if request.pid == 0 => Ok((Owner::file(file), -1)),
        _ => err(EINVAL),
    }
}

pub fn test(task: &Task, file: &File, command: u32, pointer: UserPtr<Flock>) -> SysResult<()> {
    let request = task.read(pointer)?;
    let (kind, range) = (kind_of(request.kind as u32)?.or_errno(EINVAL)?, range_of(file, &request)?);
    let (owner, pid) = owner_of(task, file, command, &request)?;
    let answer = match task.kernel.vfs.locks.conflict(file, &RangeLock { owner, pid, kind, range })? {
        None => Flock { kind: F_UNLCK as i16, ..request },
        Some(RangeLock { pid, kind, range, .. }) => Flock {
            kind: if kind == LockKind::Shared { F_RDLCK } else { F_WRLCK } as i16,
            whence: SEEK_SET as i16,
            start: range.start as i64,
            length: if range.end == u64::MAX { 0 } else { range.end.saturating_sub(range.start) as i64 },
            pid: if pid > 0 { task.pid_to_user(pid) } else { pid },
            ..request
        },
    };
    task.write(pointer, &answer)
}

pub async fn set(
    task: &Task,
    fd: Fd,
    file: &Arc<File>,
    command: u32,
    pointer: UserPtr<Flock>,
) -> SysResult<()> {
    let (request, locks) = (task.read(pointer)?, &task.kernel.vfs.locks);
    let (range, kind) = (range_of(file, &request)?, kind_of(request.kind as u32)?);
    if kind == Some(LockKind::Shared) && !file.flags().readable()
        || kind == Some(LockKind::Exclusive) && !file.flags().writable()
    {
        return err(EBADF);
    }
    let (owner, pid) = owner_of(task, file, command, &request)?;
    let Some(kind) = kind else { return locks.unlock_range(file, owner, range) };
    let wait = matches!(command, F_SETLKW | F_OFD_SETLKW);
    locks.lock_range(task, file, RangeLock { owner, pid, kind, range }, wait).await?;
    // If another thread closed the descriptor meanwhile, nothing would ever release the lock.
    if matches!(owner, Owner::Table(_)) && !task.files().get(fd).is_ok_and(|now| Arc::ptr_eq(&now, file)) {
        return locks.unlock_range(file, owner, 0..u64::MAX).and(err(EBADF));
    }
    Ok(())
}
