//! Extended attributes: their namespaces, and who may use each.

use super::*;
use crate::vfs::VfsCaller;
use abi::capability::{self, FileCaps};
use abi::file::{FileKind, InodeFlags, InotifyMask, mode};

fn check_writable(location: &VfsPath) -> SysResult<()> {
    location.mount.check_writable()?;
    permission::forbid(&**location.inode(), InodeFlags::PROTECTING)
}

fn attributes_of<'a>(
    task: &dyn VfsCaller,
    location: &'a VfsPath,
    name: &[u8],
    access: Access,
) -> SysResult<&'a dyn Xattrs> {
    let (who, inode, writes) = (task.credentials(), location.inode(), access == Access::WRITE);
    let denied = if writes { EPERM } else { ENODATA };
    if writes {
        check_writable(location)?;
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
        b"security." if name == capability::XATTR_NAME => inode
            .permissions()?
            .is_overridden_by_capability(&who, Caps::SETFCAP)
            .then_some(())
            .or_errno(EPERM)?,
        b"security." => who.require_in(location.mount.owner(), Caps::SYS_ADMIN)?,
        b"system." => return err(EOPNOTSUPP),
        _ => return permission::check(&who, &**inode, access).and(err(EOPNOTSUPP)),
    }
    let attributes = inode.as_xattrs().or_errno(EOPNOTSUPP)?;
    if rest.is_empty() { err(EINVAL) } else { Ok(attributes) }
}

pub fn get(task: &dyn VfsCaller, location: &VfsPath, name: &[u8]) -> SysResult<Vec<u8>> {
    if abi::acl::is_name(name) {
        return acl::get(task, location, name);
    }
    let value = attributes_of(task, location, name, Access::READ)?.get(name)?;
    if name == capability::XATTR_NAME { file_caps::to_user(task, &value) } else { Ok(value) }
}

pub fn set(task: &dyn VfsCaller, location: &VfsPath, name: &[u8], value: &[u8], flags: u32) -> SysResult<()> {
    let attributes = || attributes_of(task, location, name, Access::WRITE);
    if abi::acl::is_name(name) {
        let list = acl::from_user(task, value)?;
        check_writable(location)?;
        acl::set(task, location, name, list)?;
    } else if name == capability::XATTR_NAME {
        let capabilities = FileCaps::parse(value).or_errno(EINVAL)?;
        attributes()?.set(name, &file_caps::from_user(task, capabilities)?, flags)?;
    } else {
        attributes()?.set(name, value, flags)?;
    }
    task.vfs().watches.notify_with_parent(location, InotifyMask::ATTRIB);
    Ok(())
}

pub fn remove(task: &dyn VfsCaller, location: &VfsPath, name: &[u8]) -> SysResult<()> {
    if abi::acl::is_name(name) {
        return set(task, location, name, &[], 0);
    }
    attributes_of(task, location, name, Access::WRITE)?.remove(name)?;
    task.vfs().watches.notify_with_parent(location, InotifyMask::ATTRIB);
    Ok(())
}

/// The names that the task may see, each followed by a NUL.
pub fn list(task: &dyn VfsCaller, location: &VfsPath) -> SysResult<Vec<u8>> {
    let Some(attributes) = location.inode().as_xattrs() else { return Ok(Vec::new()) };
    let trusted = task.credentials().has(Caps::SYS_ADMIN);
    let is_visible = |name: &Vec<u8>| match abi::acl::is_name(name) {
        true => attributes.exposes_acls(),
        false => !name.starts_with(b"system.") && (trusted || !name.starts_with(b"trusted.")),
    };
    Ok(attributes
        .names()?
        .into_iter()
        .filter(is_visible)
        .flat_map(|name| name.into_iter().chain([0]))
        .collect())
}
