//! The flags of chattr(1), and the requests of ioctl(2) that get and set them.

use super::{AttributeChange, VfsCaller, VfsPath};
use crate::prelude::*;
use abi::file::InodeFlags;
use abi::raw::general::*;
use abi::raw::ioctl::{FS_IOC_FSGETXATTR, FS_IOC_FSSETXATTR, FS_IOC_GETFLAGS, FS_IOC_SETFLAGS};

/// `struct fsxattr`: flags, extent size, extent count, project, extent size for copies, and padding.
type FsXattr = [u32; 7];

const XFLAGS: [(u32, InodeFlags); 4] = [
    (FS_XFLAG_IMMUTABLE, InodeFlags::IMMUTABLE),
    (FS_XFLAG_APPEND, InodeFlags::APPEND),
    (FS_XFLAG_NODUMP, InodeFlags::NODUMP),
    (FS_XFLAG_NOATIME, InodeFlags::NOATIME),
];

fn set(task: &dyn VfsCaller, location: &VfsPath, current: InodeFlags, new: InodeFlags) -> SysResult<()> {
    location.mount.check_writable()?;
    let (who, inode) = (task.credentials(), location.inode());
    inode.permissions()?.require_owner(&who)?;
    if (current ^ new).intersects(InodeFlags::PROTECTING) {
        who.require(Caps::LINUX_IMMUTABLE)?;
    }
    if !inode.supported_flags().contains(new) {
        return err(EOPNOTSUPP);
    }
    inode.change(&AttributeChange { flags: Some(new), ..Default::default() })
}

/// For a regular file or a directory.
pub fn ioctl(task: &dyn VfsCaller, location: &VfsPath, request: u32, argument: UserAddr) -> SysResult<()> {
    if location.inode().supported_flags().is_empty() {
        return err(ENOTTY);
    }
    let current = super::attributes(location)?.flags;
    match request {
        FS_IOC_GETFLAGS => task.write(argument.cast(), &current.bits()),
        FS_IOC_SETFLAGS => {
            set(task, location, current, InodeFlags::from_bits_retain(task.read(argument.cast())?))
        }
        FS_IOC_FSGETXATTR => {
            let xflags =
                XFLAGS.iter().filter(|(_, flag)| current.contains(*flag)).map(|(xflag, _)| xflag).sum();
            task.write::<FsXattr>(argument.cast(), &[xflags, 0, 0, 0, 0, 0, 0])
        }
        FS_IOC_FSSETXATTR => {
            let [xflags, extent_size, _, project, copy_extent_size, ..] =
                task.read::<FsXattr>(argument.cast())?;
            let known: u32 = XFLAGS.iter().map(|(xflag, _)| xflag).sum();
            if xflags & !known | extent_size | project | copy_extent_size != 0 {
                return err(EOPNOTSUPP);
            }
            let new = XFLAGS.iter().filter(|(xflag, _)| xflags & xflag != 0).map(|(_, flag)| *flag).collect();
            set(task, location, current, new)
        }
        _ => err(ENOTTY),
    }
}
