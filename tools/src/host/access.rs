//! Giving a copy of a file its owners, ACL and security labels.
//!
//! A user namespace maps none of the caller's other groups, and no other user. So the gofer and `apply` send the two files
//! to a thread or process that has stayed outside theirs.

use abi::errno::SysResult;
use gofer::{KeptAccess, wire};
use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, Gid, Uid, XattrFlags};
use rustix::io::Errno;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`
const MAX_SIZE: usize = 1 << 16;
const ACLS: [&[u8]; 3] = [b"system.posix_acl_access", b"system.posix_acl_default", b"system.nfs4_acl"];
/// These attributes apply only to the old contents.
const NOT_COPIED: [&[u8]; 3] = [b"security.capability", b"security.ima", b"security.evm"];

/// Either descriptor may be an `O_PATH` one.
pub fn copy(files @ [from, to]: [BorrowedFd<'_>; 2]) -> SysResult<KeptAccess> {
    let (old, new) = (fs::fstat(from)?, fs::fstat(to)?);
    let chown = |uid, gid| fs::chownat(to, c"", uid, gid, AtFlags::EMPTY_PATH).is_ok();
    let has_group = old.st_gid == new.st_gid || chown(None, Some(Gid::from_raw(old.st_gid)));
    let [from, to] = files.map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
    let (mut names, mut value) = (Vec::with_capacity(MAX_SIZE), Vec::with_capacity(MAX_SIZE));
    match fs::listxattr(&from, spare_capacity(&mut names)) {
        Ok(_) | Err(Errno::OPNOTSUPP) => {}
        Err(error) => return Err(error.into()),
    }
    // The copy may have inherited an ACL from its directory.
    for acl in &ACLS[..2] {
        match fs::removexattr(&to, *acl) {
            Ok(()) | Err(Errno::NODATA | Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let mut kept = if has_group { KeptAccess::All } else { KeptAccess::NoGroup };
    let is_copied =
        |name: &&[u8]| !name.is_empty() && !name.starts_with(b"user.") && !NOT_COPIED.contains(name);
    for name in names.split(|byte| *byte == 0).filter(is_copied) {
        value.clear();
        let is_acl = ACLS.contains(&name);
        // An ACL's entry for the owning group must not pass to another group.
        let is_set = (has_group || !is_acl)
            && fs::getxattr(&from, name, spare_capacity(&mut value)).is_ok()
            && fs::setxattr(&to, name, &value, XattrFlags::empty()).is_ok();
        // NFS shows an ACL for every file, which a local file system cannot take.
        if is_acl && !is_set && (name != ACLS[2] || old.st_dev == new.st_dev) {
            kept = KeptAccess::NoAcl;
        }
    }
    // Only root can give the copy to another user.
    let _ = old.st_uid == new.st_uid || chown(Some(Uid::from_raw(old.st_uid)), None);
    Ok(kept)
}

/// Answers `ask` until the other end is closed.
pub fn serve(socket: OwnedFd) {
    while let Ok((true, fds)) = wire::receive::<bool>(&socket)
        && let [from, to] = &fds[..]
        && wire::send(&socket, &copy([from.as_fd(), to.as_fd()]).map_err(|error| error.raw()), &[]).is_ok()
    {
    }
}

/// Has the other end of `socket` do `copy`.
pub fn ask(socket: &OwnedFd, files: [BorrowedFd<'_>; 2]) -> SysResult<KeptAccess> {
    wire::send(socket, &true, &files)?;
    let (outcome, _) = wire::receive::<Result<KeptAccess, i32>>(socket)?;
    Ok(outcome.map_err(Errno::from_raw_os_error)?)
}
