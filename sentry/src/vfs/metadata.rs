//! Changing a file's mode, owner, times and size.

use super::usage::Use;
use super::*;
use crate::vfs::VfsCaller;
use abi::file::{FileKind, InodeFlags, InotifyMask, mode};
use abi::{resource::Resource, signal::Signal};
use std::sync::atomic::Ordering::Relaxed;

fn apply(
    task: &dyn VfsCaller,
    location: &VfsPath,
    change: AttributeChange,
    mask: InotifyMask,
) -> SysResult<()> {
    location.inode().change(&change)?;
    task.vfs().watches.notify_with_parent(location, mask);
    Ok(())
}

pub fn change_mode(task: &dyn VfsCaller, location: &VfsPath, mut mode: u32) -> SysResult<()> {
    location.mount.check_writable()?;
    permission::forbid(&**location.inode(), InodeFlags::PROTECTING)?;
    if location.kind() == FileKind::Symlink {
        return err(EOPNOTSUPP);
    }
    let (who, current) = (task.credentials(), location.inode().permissions()?);
    current.require_owner(&who)?;
    if !current.allows_set_gid(&who) {
        mode &= !mode::SET_GID;
    }
    apply(
        task,
        location,
        AttributeChange { mode: Some(mode & mode::ALL), ..Default::default() },
        InotifyMask::ATTRIB,
    )?;
    if mode & (mode::SET_UID | mode::SET_GID) != 0 {
        task.vfs().set_id_grants.fetch_add(1, Relaxed);
    }
    Ok(())
}

pub fn change_owner(
    task: &dyn VfsCaller,
    location: &VfsPath,
    uid: Option<Uid>,
    gid: Option<Gid>,
) -> SysResult<()> {
    location.mount.check_writable()?;
    let (who, current) = (task.credentials(), location.inode().permissions()?);
    if uid.or(gid).is_some() {
        permission::forbid(&**location.inode(), InodeFlags::PROTECTING)?;
    }
    let owns = who.uid.fs == current.uid;
    if uid.is_some_and(|uid| !owns || uid != current.uid)
        || gid.is_some_and(|gid| !owns || gid != current.gid && !who.in_group(gid))
    {
        current.is_overridden_by_capability(&who, Caps::CHOWN).then_some(()).or_errno(EPERM)?;
    }
    let mode =
        Some(current.without_set_id(&who)).filter(|mode| *mode != current.mode && !location.is_directory());
    if mode.is_some() {
        current.require_owner(&who)?;
    }
    apply(task, location, AttributeChange { uid, gid, mode, ..Default::default() }, InotifyMask::ATTRIB)
}

pub fn change_times(
    task: &dyn VfsCaller,
    location: &VfsPath,
    accessed: Option<NewTime>,
    modified: Option<NewTime>,
) -> SysResult<()> {
    location.mount.check_writable()?;
    let ownership = location.inode().permissions()?.require_owner(&task.credentials());
    match (accessed, modified) {
        (Some(NewTime::Now), Some(NewTime::Now)) => {
            permission::forbid(&**location.inode(), InodeFlags::IMMUTABLE)?;
            ownership.or_else(|_| location.check_access(task, Access::WRITE))?
        }
        _ => permission::forbid(&**location.inode(), InodeFlags::PROTECTING).and(ownership)?,
    }
    let mask = match (accessed, modified) {
        (Some(_), None) => InotifyMask::ACCESS,
        (None, Some(_)) => InotifyMask::MODIFY,
        _ => InotifyMask::ATTRIB,
    };
    apply(task, location, AttributeChange { accessed, modified, ..Default::default() }, mask)
}

/// truncate(2)
pub fn truncate(task: &dyn VfsCaller, location: &VfsPath, size: u64) -> SysResult<()> {
    match location.kind() {
        FileKind::Regular => location.check_access(task, Access::WRITE)?,
        FileKind::Directory => return err(EISDIR),
        _ => return err(EINVAL),
    }
    permission::forbid(&**location.inode(), InodeFlags::APPEND)?;
    landlock::files::check(&task.credentials(), location, abi::landlock::AccessFs::TRUNCATE)?;
    let _usage_guard = task.vfs().usage.acquire(location, Use::Write)?;
    check_growth(task, size, || Ok(location.inode().attributes()?.size))?;
    drop_set_id(task, location)?;
    apply(task, location, AttributeChange { size: Some(size), ..Default::default() }, InotifyMask::MODIFY)
}

/// Applies `RLIMIT_FSIZE` to a file that is to have this size.
pub(super) fn check_growth(
    task: &dyn VfsCaller,
    size: u64,
    current: impl FnOnce() -> SysResult<u64>,
) -> SysResult<()> {
    if size > task.limit(Resource::FileSize).soft && size > current()? {
        Err(over_limit(task))
    } else {
        Ok(())
    }
}

pub(super) fn over_limit(task: &dyn VfsCaller) -> Errno {
    task.raise(Signal::XFSZ);
    EFBIG
}

/// Takes the set-id bits from a file whose contents the task changes, unless it may keep them.
pub(super) fn drop_set_id(task: &dyn VfsCaller, location: &VfsPath) -> SysResult<()> {
    let who = task.credentials();
    if who.has(Caps::FSETID) {
        return Ok(());
    }
    let current = location.inode().permissions()?;
    let mode = current.without_set_id(&who);
    if mode == current.mode {
        return Ok(());
    }
    apply(task, location, AttributeChange { mode: Some(mode), ..Default::default() }, InotifyMask::ATTRIB)
}
