//! File permission checks.

use super::{Inode, Mount, Permissions};
use crate::auth::Credentials;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::{FileKind, mode};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        const EXECUTE = 1;
        const WRITE = 2;
        const READ = 4;
    }
}

impl Permissions {
    /// Whether `who` has a capability that counts for this file.
    pub(super) fn is_overridden_by_capability(&self, who: &Credentials, capability: Caps) -> bool {
        who.has_over(self.uid, self.gid, capability)
    }

    pub(super) fn allows_set_gid(&self, who: &Credentials) -> bool {
        who.in_group(self.gid) || self.is_overridden_by_capability(who, Caps::FSETID)
    }

    fn allow(&self, who: &Credentials, is_directory: bool, access: Access) -> bool {
        let granted = if who.uid.fs == self.uid {
            self.mode >> 6
        } else if who.in_group(self.gid) {
            self.mode >> 3
        } else {
            self.mode
        };
        if Access::from_bits_truncate(granted).contains(access) {
            return true;
        }
        let only_looks = if is_directory { !access.contains(Access::WRITE) } else { access == Access::READ };
        let can_override =
            is_directory || !access.contains(Access::EXECUTE) || self.mode & mode::ANY_EXECUTE != 0;
        only_looks && self.is_overridden_by_capability(who, Caps::DAC_READ_SEARCH)
            || can_override && self.is_overridden_by_capability(who, Caps::DAC_OVERRIDE)
    }

    /// `EPERM` unless `who` owns the file or may act as if they did.
    pub fn require_owner(&self, who: &Credentials) -> SysResult<()> {
        let may_override =
            || who.effective.contains(Caps::FOWNER) && who.namespace.uids.to_namespace_id(self.uid).is_some();
        if who.uid.fs == self.uid || may_override() { Ok(()) } else { err(EPERM) }
    }

    /// The mode that is left when `who` changes the file's contents or owner.
    pub(super) fn without_set_id(&self, who: &Credentials) -> u32 {
        let keeps_group = self.mode & mode::GROUP_EXECUTE == 0 && self.allows_set_gid(who);
        self.mode & !mode::SET_UID & if keeps_group { !0 } else { !mode::SET_GID }
    }
}

pub fn check(who: &Credentials, inode: &dyn Inode, access: Access) -> SysResult<()> {
    let is_directory = inode.kind() == FileKind::Directory;
    if inode.permissions()?.allow(who, is_directory, access) { Ok(()) } else { err(EACCES) }
}

/// `check`, and `EROFS` for a write that would change a read-only mount.
pub(super) fn check_mounted(
    who: &Credentials,
    mount: &Mount,
    inode: &dyn Inode,
    access: Access,
) -> SysResult<()> {
    let is_stored = || matches!(inode.kind(), FileKind::Regular | FileKind::Directory | FileKind::Symlink);
    if access.contains(Access::WRITE) && is_stored() {
        mount.check_writable()?;
    }
    check(who, inode, access)
}

/// Checks that `who` may unlink `victim` from `directory`.
pub fn check_removal(who: &Credentials, directory: &dyn Inode, victim: &dyn Inode) -> SysResult<()> {
    let permissions = directory.permissions()?;
    if !permissions.allow(who, true, Access::WRITE | Access::EXECUTE) {
        return err(EACCES);
    }
    if permissions.mode & mode::STICKY == 0 || permissions.uid == who.uid.fs {
        return Ok(());
    }
    let victim = victim.permissions()?;
    if victim.uid == who.uid.fs || victim.is_overridden_by_capability(who, Caps::FOWNER) {
        Ok(())
    } else {
        err(EPERM)
    }
}

/// Checks that the task may make a file in `directory`, and gives that file's owner and mode.
pub fn for_new_file(
    task: &dyn VfsCaller,
    directory: &dyn Inode,
    kind: FileKind,
    mut mode: u32,
) -> SysResult<Permissions> {
    let (who, parent) = (task.credentials(), directory.permissions()?);
    if !parent.allow(&who, true, Access::WRITE | Access::EXECUTE) {
        return err(EACCES);
    }
    let mut gid = who.gid.fs;
    if parent.mode & mode::SET_GID != 0 {
        gid = parent.gid;
        if kind == FileKind::Directory {
            mode |= mode::SET_GID;
        } else if mode & mode::GROUP_EXECUTE != 0 && !parent.allows_set_gid(&who) {
            mode &= !mode::SET_GID;
        }
    }
    let umask = if kind == FileKind::Symlink { 0 } else { task.fs().umask() };
    Ok(Permissions { mode: mode & mode::ALL & !umask, uid: who.uid.fs, gid })
}
