//! POSIX access control lists.
//!
//! A file system keeps them as extended attributes, with the kernel's ids. The mode is the authority for the three entries
//! of an access list that it mirrors, so chmod(2) need not touch the list.

use super::{Access, AclOdds, AttributeChange, Inode, Permissions, VfsCaller, VfsPath, Xattrs};
use crate::auth::{Credentials, IdKind};
use crate::prelude::*;
use abi::acl::{ACCESS_NAME, Acl, DEFAULT_NAME, Entry, Tag, UNDEFINED_ID};
use abi::file::{FileKind, mode};

fn load(attributes: &dyn Xattrs, name: &[u8]) -> SysResult<Option<Acl>> {
    if attributes.acl_odds() == AclOdds::None {
        return Ok(None);
    }
    match attributes.get(name) {
        // A host file that has been removed can no longer be asked.
        Err(ENODATA | EOPNOTSUPP | ENOENT) => Ok(None),
        // An image can hold any bytes under these names.
        value => Acl::parse(&value?).ok().filter(|acl| acl.as_ref().is_none_or(Acl::is_valid)).or_errno(EIO),
    }
}

/// One of an inode's two lists, by the name of its attribute.
pub fn of(inode: &dyn Inode, name: &[u8]) -> SysResult<Option<Acl>> {
    match inode.as_xattrs().map_or(Ok(None), |attributes| load(attributes, name))? {
        Some(acl) if name == ACCESS_NAME => Ok(Some(acl.with_mode(inode.permissions()?.mode))),
        acl => Ok(acl),
    }
}

/// The attributes that a new file takes from its directory.
pub fn inherited(directory: &dyn Xattrs, kind: FileKind) -> SysResult<Vec<(Vec<u8>, Vec<u8>)>> {
    let Some(acl) = load(directory, DEFAULT_NAME)?.filter(|_| kind != FileKind::Symlink) else {
        return Ok(Vec::new());
    };
    let names =
        [acl.is_extended().then_some(ACCESS_NAME), (kind == FileKind::Directory).then_some(DEFAULT_NAME)];
    Ok(names.into_iter().flatten().map(|name| (name.to_vec(), acl.encode())).collect())
}

/// What the inode's access list says of someone who is not its owner. `None` leaves it to the mode.
pub(super) fn verdict(
    who: &Credentials,
    inode: &dyn Inode,
    Permissions { mode, gid, .. }: Permissions,
    access: Access,
) -> SysResult<Option<bool>> {
    let covers = |rights: u32| Access::from_bits_truncate(rights).contains(access);
    let is_open_to_all = !access.contains(Access::WRITE) && covers(mode) && covers(mode >> 3);
    let acl = match inode.as_xattrs() {
        // Linux does not look at a list whose mask is empty.
        _ if mode & 0o070 == 0 => None,
        Some(attributes) if is_open_to_all && attributes.acl_odds() < AclOdds::Possible => None,
        Some(attributes) => load(attributes, ACCESS_NAME)?,
        None => None,
    };
    let Some(Acl(entries)) = acl else { return Ok(None) };
    let grants = |entry: &Entry| covers(u32::from(entry.rights) & mode >> 3);
    if let Some(entry) = entries.iter().find(|entry| entry.tag == Tag::User && entry.id == who.uid.fs) {
        return Ok(Some(grants(entry)));
    }
    let is_member = |entry: &&Entry| match entry.tag {
        Tag::OwningGroup => who.in_group(gid),
        tag => tag == Tag::Group && who.in_group(entry.id),
    };
    Ok(entries.iter().filter(is_member).map(grants).max())
}

fn id_kind(entry: &Entry) -> IdKind {
    if entry.tag == Tag::User { IdKind::User } else { IdKind::Group }
}

fn attributes_of(location: &VfsPath) -> SysResult<&dyn Xattrs> {
    let attributes = location.inode().as_xattrs().filter(|_| location.kind() != FileKind::Symlink);
    attributes.filter(|attributes| attributes.exposes_acls()).or_errno(EOPNOTSUPP)
}

/// getxattr(2)
pub(super) fn get(task: &dyn VfsCaller, location: &VfsPath, name: &[u8]) -> SysResult<Vec<u8>> {
    attributes_of(location)?;
    let (who, mut acl) = (task.credentials(), of(&**location.inode(), name)?.or_errno(ENODATA)?);
    for entry in acl.named_entries() {
        entry.id = who.namespace.map(id_kind(entry)).to_namespace_id(entry.id).unwrap_or(UNDEFINED_ID);
    }
    Ok(acl.encode())
}

/// Reads the value of a setxattr(2).
pub(super) fn from_user(task: &dyn VfsCaller, value: &[u8]) -> SysResult<Option<Acl>> {
    let (who, mut acl) = (task.credentials(), Acl::parse(value)?);
    for entry in acl.iter_mut().flat_map(Acl::named_entries) {
        entry.id = who.namespace.map(id_kind(entry)).to_kernel_id(entry.id).or_errno(EINVAL)?;
    }
    Ok(acl)
}

/// Gives a file a list, or takes it away.
pub(super) fn set(task: &dyn VfsCaller, location: &VfsPath, name: &[u8], acl: Option<Acl>) -> SysResult<()> {
    let (who, inode, attributes) = (task.credentials(), location.inode(), attributes_of(location)?);
    if name == DEFAULT_NAME && !location.is_directory() {
        return if acl.is_some() { err(EACCES) } else { Ok(()) };
    }
    let current = inode.permissions()?;
    current.require_owner(&who)?;
    if acl.as_ref().is_some_and(|acl| !acl.is_valid()) {
        return err(EINVAL);
    }
    let is_stored = |acl: &&Acl| name == DEFAULT_NAME || acl.is_extended();
    let stored =
        acl.as_ref().filter(is_stored).map(|acl| attributes.set(name, &acl.encode(), 0)).transpose()?;
    if let Some(acl) = acl.filter(|_| name == ACCESS_NAME) {
        let lost = if current.allows_set_gid(&who) { 0o777 } else { 0o777 | mode::SET_GID };
        inode.change(&AttributeChange {
            mode: Some(current.mode & !lost | acl.mode()),
            ..Default::default()
        })?;
    }
    if stored.is_some() || matches!(load(attributes, name), Ok(None)) {
        return Ok(());
    }
    attributes.remove(name).or_else(|error| if error == ENODATA { Ok(()) } else { Err(error) })
}
