//! The chmod, chown and utime families.

use super::{LOOKUP_FLAGS, locate_at, lookup_for};
use crate::auth::IdKind;
use crate::kernel::prelude::*;
use crate::vfs::{NewTime, VfsPath, metadata};
use abi::file::AtFlags;
use abi::raw::general::{UTIME_NOW, UTIME_OMIT};
use abi::time::{NANOS_PER_SECOND, Timespec, Timeval};

const NOW: Timespec = Timespec { seconds: 0, nanos: UTIME_NOW as i64 };

fn find(task: &Task, at: Fd, path: UserPath, flags: AtFlags) -> SysResult<VfsPath> {
    locate_at(task, at, path, lookup_for(flags, LOOKUP_FLAGS)?)
}

pub fn chmod(task: &Task, path: UserPath, mode: u32) -> SysResult<()> {
    fchmodat(task, Fd::CWD, path, mode)
}

pub fn fchmod(task: &Task, fd: Fd, mode: u32) -> SysResult<()> {
    metadata::change_mode(task, &task.files().get(fd)?.location, mode)
}

pub fn fchmodat(task: &Task, at: Fd, path: UserPath, mode: u32) -> SysResult<()> {
    fchmodat2(task, at, path, mode, AtFlags::empty())
}

pub fn fchmodat2(task: &Task, at: Fd, path: UserPath, mode: u32, flags: AtFlags) -> SysResult<()> {
    metadata::change_mode(task, &find(task, at, path, flags)?, mode)
}

/// An id of -1 stays as it is.
fn change_owner(task: &Task, location: &VfsPath, uid: Uid, gid: Gid) -> SysResult<()> {
    let given = |kind, id| (id != u32::MAX).then(|| task.id_from_user(kind, id)).transpose();
    metadata::change_owner(task, location, given(IdKind::User, uid)?, given(IdKind::Group, gid)?)
}

pub fn chown(task: &Task, path: UserPath, uid: Uid, gid: Gid) -> SysResult<()> {
    fchownat(task, Fd::CWD, path, uid, gid, AtFlags::empty())
}

pub fn lchown(task: &Task, path: UserPath, uid: Uid, gid: Gid) -> SysResult<()> {
    fchownat(task, Fd::CWD, path, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
}

pub fn fchown(task: &Task, fd: Fd, uid: Uid, gid: Gid) -> SysResult<()> {
    change_owner(task, &task.files().get(fd)?.location, uid, gid)
}

pub fn fchownat(task: &Task, at: Fd, path: UserPath, uid: Uid, gid: Gid, flags: AtFlags) -> SysResult<()> {
    change_owner(task, &find(task, at, path, flags)?, uid, gid)
}

pub fn utime(task: &Task, path: UserPath, times: UserPtr<[i64; 2]>) -> SysResult<()> {
    let times = task.read_optional(times)?.map(|times| times.map(|seconds| Timespec { seconds, nanos: 0 }));
    change_times(task, Fd::CWD, path, times, AtFlags::empty())
}

pub fn utimes(task: &Task, path: UserPath, times: UserPtr<[Timeval; 2]>) -> SysResult<()> {
    futimesat(task, Fd::CWD, path, times)
}

pub fn futimesat(task: &Task, at: Fd, path: UserPath, times: UserPtr<[Timeval; 2]>) -> SysResult<()> {
    let times = task.read_optional(times)?;
    if times.iter().flatten().any(|time| !(0..1_000_000).contains(&time.micros)) {
        return err(EINVAL);
    }
    let precise = |time: Timeval| Timespec { seconds: time.seconds, nanos: time.micros * 1000 };
    change_times(task, at, path, times.map(|times| times.map(precise)), AtFlags::empty())
}

pub fn utimensat(
    task: &Task,
    at: Fd,
    path: UserPath,
    times: UserPtr<[Timespec; 2]>,
    flags: AtFlags,
) -> SysResult<()> {
    change_times(task, at, path, task.read_optional(times)?, flags)
}

fn change_times(
    task: &Task,
    at: Fd,
    path: UserPath,
    times: Option<[Timespec; 2]>,
    flags: AtFlags,
) -> SysResult<()> {
    let [accessed, modified] = times.unwrap_or([NOW; 2]).map(|time| match time.nanos {
        0..NANOS_PER_SECOND => Ok(Some(NewTime::At(time))),
        nanos if nanos == UTIME_NOW.into() => Ok(Some(NewTime::Now)),
        nanos if nanos == UTIME_OMIT.into() => Ok(None),
        _ => err(EINVAL),
    });
    if matches!((accessed, modified), (Ok(None), Ok(None))) {
        return Ok(());
    }
    let location = match path.0.is_null() && at != Fd::CWD {
        true if !flags.is_empty() => return err(EINVAL),
        true => task.files().get(at)?.location.clone(),
        false => find(task, at, path, flags)?,
    };
    metadata::change_times(task, &location, accessed?, modified?)
}
