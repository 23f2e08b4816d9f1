//! Syscalls that create, remove and rename directory entries.

use super::{locate_at, lookup_for};
use crate::kernel::prelude::*;
use crate::vfs::{Lookup, NewNode, RenameMode, names};
use abi::file::{AtFlags, DeviceId, FileKind, mode};
use abi::raw::general::{RENAME_EXCHANGE, RENAME_NOREPLACE, RENAME_WHITEOUT};

fn create(task: &Task, at: Fd, path: UserPath, node: NewNode, mode: u32) -> SysResult<()> {
    names::create(task, at, &task.read_path(path)?, node, mode).map(drop)
}

pub fn mkdir(task: &Task, path: UserPath, mode: u32) -> SysResult<()> {
    mkdirat(task, Fd::CWD, path, mode)
}

pub fn mkdirat(task: &Task, at: Fd, path: UserPath, mode: u32) -> SysResult<()> {
    create(task, at, path, NewNode::Directory, mode & (0o777 | mode::STICKY))
}

pub fn mknod(task: &Task, path: UserPath, mode: u32, device: u32) -> SysResult<()> {
    mknodat(task, Fd::CWD, path, mode, device)
}

pub fn mknodat(task: &Task, at: Fd, path: UserPath, mode: u32, device: u32) -> SysResult<()> {
    let node = match FileKind::from_mode(mode) {
        None if mode & FileKind::MASK == 0 => NewNode::Regular,
        Some(FileKind::Regular) => NewNode::Regular,
        Some(kind @ (FileKind::Fifo | FileKind::Socket)) => NewNode::Special(kind, DeviceId::default()),
        Some(kind @ (FileKind::CharDevice | FileKind::BlockDevice)) => {
            NewNode::Special(kind, DeviceId::decode(device.into()))
        }
        Some(FileKind::Directory) => return err(EPERM),
        _ => return err(EINVAL),
    };
    create(task, at, path, node, mode)
}

pub fn symlink(task: &Task, target: UserPath, path: UserPath) -> SysResult<()> {
    symlinkat(task, target, Fd::CWD, path)
}

pub fn symlinkat(task: &Task, target: UserPath, at: Fd, path: UserPath) -> SysResult<()> {
    let target = task.read_path(target)?;
    if target.is_empty() { err(ENOENT) } else { create(task, at, path, NewNode::Symlink(&target), 0o777) }
}

pub fn link(task: &Task, old: UserPath, new: UserPath) -> SysResult<()> {
    linkat(task, Fd::CWD, old, Fd::CWD, new, AtFlags::empty())
}

pub fn linkat(
    task: &Task,
    old_at: Fd,
    old: UserPath,
    new_at: Fd,
    new: UserPath,
    flags: AtFlags,
) -> SysResult<()> {
    let mut lookup = lookup_for(flags, AtFlags::SYMLINK_FOLLOW | AtFlags::EMPTY_PATH)?;
    lookup.set(Lookup::NO_FOLLOW, !flags.contains(AtFlags::SYMLINK_FOLLOW));
    names::link(task, &locate_at(task, old_at, old, lookup)?, new_at, &task.read_path(new)?)
}

pub fn unlink(task: &Task, path: UserPath) -> SysResult<()> {
    unlinkat(task, Fd::CWD, path, AtFlags::empty())
}

pub fn rmdir(task: &Task, path: UserPath) -> SysResult<()> {
    unlinkat(task, Fd::CWD, path, AtFlags::REMOVEDIR)
}

pub fn unlinkat(task: &Task, at: Fd, path: UserPath, flags: AtFlags) -> SysResult<()> {
    if !AtFlags::REMOVEDIR.contains(flags) {
        return err(EINVAL);
    }
    names::remove(task, at, &task.read_path(path)?, !flags.is_empty())
}

pub fn rename(task: &Task, old: UserPath, new: UserPath) -> SysResult<()> {
    renameat(task, Fd::CWD, old, Fd::CWD, new)
}

pub fn renameat(task: &Task, old_at: Fd, old: UserPath, new_at: Fd, new: UserPath) -> SysResult<()> {
    renameat2(task, old_at, old, new_at, new, 0)
}

pub fn renameat2(
    task: &Task,
    old_at: Fd,
    old: UserPath,
    new_at: Fd,
    new: UserPath,
    flags: u32,
) -> SysResult<()> {
    let mode = match flags {
        0 => RenameMode::Replace,
        RENAME_NOREPLACE => RenameMode::NoReplace,
        RENAME_EXCHANGE => RenameMode::Exchange,
        RENAME_WHITEOUT => return Err(unsupported("RENAME_WHITEOUT", EINVAL)),
        _ => return err(EINVAL),
    };
    names::rename(task, (old_at, &task.read_path(old)?), (new_at, &task.read_path(new)?), mode)
}
