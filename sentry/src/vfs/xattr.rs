//! Extended attributes: their namespaces, and who may use each.

use super::*;
use crate::vfs::VfsCaller;
use abi::capability::{self, FileCaps};
use abi::file::{FileKind, InotifyMask, mode};

fn attributes_of<'a>(
    task: &dyn VfsCaller,
    location: &'a VfsPath,
    name: &[u8],
    access: Access,
) -> SysResult<&'a dyn Xattrs> {
    let (who, inode, writes) = (task.credentials(), location.inode(), access == Access::WRITE);
    let denied = if writes { EPERM } else { ENODATA };
    if writes {
        location.mount.check_writable()?;
    }
    let (namespace, rest) =
        name.split_at(name.iter().position(|byte| *byte == b'.').map_or(0, |dot| dot + 1));
    match namespace {
        b"user." => {
            if !matches!(location.kind(), FileKind::Regular | FileKind::Directory) {
                return Err(denied);
            }
            let permissions = inode.permissions()?;
            if writes && location.is_directory() && permissions.mode & mode::STICKY != 0 {
                permissions.require_owner(&who)?;
            }
            permission::check(&who, &**inode, access)?;
        }
        b"trusted." => who.require(Caps::SYS_ADMIN).or(Err(denied))?,
        b"security." if !writes => {}
        b"security." => who.require(if rest == b"capability" { Caps::SETFCAP } else { Caps::SYS_ADMIN })?,
        b"system." => return Err(unsupported("access control lists", EOPNOTSUPP)),
        _ => return permission::check(&who, &**inode, access).and(err(EOPNOTSUPP)),
    }
    let attributes = inode.as_xattrs().or_errno(EOPNOTSUPP)?;
    if rest.is_empty() { err(EINVAL) } else { Ok(attributes) }
}

pub fn get(task: &dyn VfsCaller, location: &VfsPath, name: &[u8]) -> SysResult<Vec<u8>> {
    attributes_of(task, location, name, Access::READ)?.get(name)
}

pub fn set(task: &dyn VfsCaller, location: &VfsPath, name: &[u8], value: &[u8], flags: u32) -> SysResult<()> {
    if name == capability::XATTR_NAME && FileCaps::parse(value).is_none() {
        return err(EINVAL);
    }
    attributes_of(task, location, name, Access::WRITE)?.set(name, value, flags)?;
    task.vfs().watches.notify_with_parent(location, InotifyMask::ATTRIB);
    Ok(())
}

pub fn remove(task: &dyn VfsCaller, location: &VfsPath, name: &[u8]) -> SysResult<()> {
    attributes_of(task, location, name, Access::WRITE)?.remove(name)?;
    task.vfs().watches.notify_with_parent(location, InotifyMask::ATTRIB);
    Ok(())
}

/// The names that the task may see, each followed by a NUL.
pub fn list(task: &dyn VfsCaller, location: &VfsPath) -> SysResult<Vec<u8>> {
    let Some(attributes) = location.inode().as_xattrs() else { return Ok(Vec::new()) };
    let trusted = task.credentials().has(Caps::SYS_ADMIN);
    let is_visible =
        |name: &Vec<u8>| !name.starts_with(b"system.") && (trusted || !name.starts_with(b"trusted."));
    Ok(attributes
        .names()?
        .into_iter()
        .filter(is_visible)
        .flat_map(|name| name.into_iter().chain([0]))
        .collect())
}
