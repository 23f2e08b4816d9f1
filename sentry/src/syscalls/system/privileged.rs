//! Calls that only a privileged host could serve, or that read what a sandbox has none of.

use crate::kernel::prelude::*;

/// For a call whose first check in Linux is of a capability that would reach beyond the sandbox.
pub fn forbidden(_task: &Task) -> SysResult<()> {
    err(EPERM)
}

pub fn iopl(_task: &Task, level: u32) -> SysResult<()> {
    match level {
        0 => Ok(()),
        1..=3 => err(EPERM),
        _ => err(EINVAL),
    }
}

pub fn ioperm(_task: &Task, first: u64, count: u64, on: i32) -> SysResult<()> {
    first.checked_add(count).filter(|end| count > 0 && *end <= 1 << 16).or_errno(EINVAL)?;
    if on == 0 { Ok(()) } else { err(EPERM) }
}

/// The kernel's log, in which nothing is ever written.
pub async fn syslog(task: &Task, action: i32, buffer: UserAddr, length: i32) -> SysResult<i32> {
    const READ: i32 = 2;
    const READ_ALL: i32 = 3;
    const READ_AND_CLEAR: i32 = 4;
    const SET_LEVEL: i32 = 8;
    const GET_SIZE: i32 = 10;
    if !matches!(action, READ_ALL | GET_SIZE) {
        task.credentials().require(Caps::SYSLOG)?;
    }
    match action {
        READ..=READ_AND_CLEAR if buffer.is_null() || length < 0 => err(EINVAL),
        READ if length > 0 => Ok(task.wait_until(None, || None).await?),
        SET_LEVEL if !(1..=8).contains(&length) => err(EINVAL),
        GET_SIZE => Ok(1 << 17),
        0..GET_SIZE => Ok(0),
        _ => err(EINVAL),
    }
}
