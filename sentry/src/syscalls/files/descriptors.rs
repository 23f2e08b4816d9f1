//! Closing and duplicating descriptors.

use crate::kernel::prelude::*;
use abi::file::OpenFlags;

const CLOSE_RANGE_UNSHARE: u32 = 2;
const CLOSE_RANGE_CLOEXEC: u32 = 4;

pub fn close(task: &Task, fd: Fd) -> SysResult<()> {
    task.files().close(fd)
}

pub fn close_range(task: &Task, first: u32, last: u32, flags: u32) -> SysResult<()> {
    if flags & !(CLOSE_RANGE_UNSHARE | CLOSE_RANGE_CLOEXEC) != 0 || first > last {
        return err(EINVAL);
    }
    if flags & CLOSE_RANGE_UNSHARE != 0 {
        task.unshare_files()?;
    }
    let files = task.files();
    let range = first as usize..=last as usize;
    if flags & CLOSE_RANGE_CLOEXEC != 0 {
        files.mark_close_on_exec(range);
    } else {
        files.close_range(range);
    }
    Ok(())
}

pub fn dup(task: &Task, fd: Fd) -> SysResult<Fd> {
    let files = task.files();
    files.insert(task, files.get_any(fd)?, false)
}

pub fn dup2(task: &Task, old: Fd, new: Fd) -> SysResult<Fd> {
    if old == new { task.files().get_any(old).map(|_| old) } else { dup3(task, old, new, OpenFlags::empty()) }
}

pub fn dup3(task: &Task, old: Fd, new: Fd, flags: OpenFlags) -> SysResult<Fd> {
    if !OpenFlags::CLOEXEC.contains(flags) || old == new {
        return err(EINVAL);
    }
    let files = task.files();
    files.replace(task, new, files.get_any(old)?, !flags.is_empty()).map(|()| new)
}
