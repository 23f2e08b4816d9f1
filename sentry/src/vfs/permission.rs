//! File permission checks.

use super::{Inode, Mount, Permissions, acl};
use crate::auth::Credentials;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::{FileKind, InodeFlags, mode};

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

    fn is_overridden(&self, who: &Credentials, is_directory: bool, access: Access) -> bool {
        let only_looks = if is_directory { !access.contains(Access::WRITE) } else { access == Access::READ };
        let can_override =
            is_directory || !access.contains(Access::EXECUTE) || self.mode & mode::ANY_EXECUTE != 0;
        only_looks && self.is_overridden_by_capability(who, Caps::DAC_READ_SEARCH)
            || can_override && self.is_overridden_by_capability(who, Caps::DAC_OVERRIDE)
    }

    /// `inode` is the file that has these.
    fn check(self, who: &Credentials, inode: &dyn Inode, access: Access) -> SysResult<()> {
        if access.contains(Access::WRITE) {
            forbid(inode, InodeFlags::IMMUTABLE)?;
        }
        let grants = |shift: u32| Access::from_bits_truncate(self.mode >> shift).contains(access);
        let is_overridden = || self.is_overridden(who, inode.kind() == FileKind::Directory, access);
        let is_allowed = if who.uid.fs == self.uid {
            grants(6) || is_overridden()
        } else {
            let by_mode = || grants(if who.in_group(self.gid) { 3 } else { 0 });
            is_overridden() || acl::verdict(who, inode, self, access)?.unwrap_or_else(by_mode)
        };
        if is_allowed { Ok(()) } else { err(EACCES) }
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

/// `EPERM` if the inode has any of these flags.
pub fn forbid(inode: &dyn Inode, flags: InodeFlags) -> SysResult<()> {
    if inode.flags().intersects(flags) { err(EPERM) } else { Ok(()) }
}

pub fn check(who: &Credentials, inode: &dyn Inode, access: Access) -> SysResult<()> {
    inode.permissions()?.check(who, inode, access)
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
    permissions.check(who, directory, Access::WRITE | Access::EXECUTE)?;
    forbid(directory, InodeFlags::APPEND)?;
    forbid(victim, InodeFlags::PROTECTING)?;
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
    parent.check(&who, directory, Access::WRITE | Access::EXECUTE)?;
    let mut gid = who.gid.fs;
    if parent.mode & mode::SET_GID != 0 {
        gid = parent.gid;
        if kind == FileKind::Directory {
            mode |= mode::SET_GID;
        } else if mode & mode::GROUP_EXECUTE != 0 && !parent.allows_set_gid(&who) {
            mode &= !mode::SET_GID;
        }
    }
    let umask = match kind {
        FileKind::Symlink => 0,
        _ => match acl::of(directory, abi::acl::DEFAULT_NAME)? {
            Some(default) => !default.mode() & 0o777,
            None => task.fs().umask(),
        },
    };
    Ok(Permissions { mode: mode & mode::ALL & !umask, uid: who.uid.fs, gid })
}
