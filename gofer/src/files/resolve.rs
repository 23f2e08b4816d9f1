//! From a place that the Sentry names to a file that lies within an export.

use super::{Export, Server};
use crate::protocol::*;
use abi::{errno::*, file::FileKind};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, Statx, StatxFlags, StatxTimestamp};
use rustix::path::DecInt;
use std::os::fd::{AsFd, OwnedFd};

const NAME_MAX: usize = 255;
const PATH_MAX: usize = 4096;
const PIN: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
pub const WORLD_READ: u32 = 0o4;
pub const WORLD_SEARCH: u32 = 0o1;

/// A file of an export, held so that it cannot be swapped for another.
pub struct Pinned<'a> {
    pub export: &'a Export,
    pub fd: OwnedFd,
    pub status: Status,
}

/// Refuses all but a single component that leads downwards.
pub fn check_name(name: &[u8]) -> SysResult<&[u8]> {
    match name {
        b"" | b"." | b".." => Err(EINVAL),
        _ if name.contains(&b'/') => Err(EINVAL),
        _ if name.len() > NAME_MAX => Err(ENAMETOOLONG),
        _ => Ok(name),
    }
}

pub fn kind_of(status: &Status) -> Option<FileKind> {
    FileKind::from_mode(status.mode)
}

fn statx(directory: impl AsFd, name: &[u8]) -> SysResult<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    Ok(rustix::fs::statx(
        directory,
        name,
        flags,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID,
    )?)
}

impl Export {
    /// Of `directory` itself if `name` is empty.
    pub(super) fn status(&self, directory: impl AsFd, name: &[u8]) -> SysResult<Status> {
        let host = statx(directory, name)?;
        let time = |time: StatxTimestamp| Time { seconds: time.tv_sec, nanos: time.tv_nsec };
        let device = rustix::fs::makedev(host.stx_dev_major, host.stx_dev_minor);
        let mut status = Status {
            identity: Identity { device, inode: host.stx_ino },
            mode: host.stx_mode.into(),
            uid: host.stx_uid,
            gid: host.stx_gid,
            links: host.stx_nlink,
            represents: (host.stx_rdev_major, host.stx_rdev_minor),
            size: host.stx_size,
            blocks: host.stx_blocks,
            accessed: time(host.stx_atime),
            modified: time(host.stx_mtime),
            changed: time(host.stx_ctime),
            born: (host.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(host.stx_btime)),
        };
        self.owners.show(&mut status);
        Ok(status)
    }

    pub(super) fn pin(&self, fd: OwnedFd) -> SysResult<Pinned<'_>> {
        Ok(Pinned { export: self, status: self.status(&fd, b"")?, fd })
    }

    pub(super) fn open_root(&self) -> SysResult<Pinned<'_>> {
        self.pin(rustix::io::fcntl_dupfd_cloexec(&self.root, 0)?)
    }

    fn follow(&self, path: &[u8]) -> SysResult<Pinned<'_>> {
        if path.is_empty() {
            return self.open_root();
        }
        if path.len() > MAX_PATH {
            return Err(ENAMETOOLONG);
        }
        let mut names = path.split(|byte| *byte == b'/');
        if self.public || path.len() >= PATH_MAX {
            return names.try_fold(self.open_root()?, |directory, name| directory.child(name));
        }
        // With no directory on the way to check, the host can take all the steps in one call.
        names.try_for_each(|name| check_name(name).map(drop))?;
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        self.pin(rustix::fs::openat2(&self.root, path, PIN, Mode::empty(), confined)?)
    }

    /// Takes back a descriptor that was handed out. The Sentry holds others too, such as the caller's output.
    fn recognize(&self, fd: OwnedFd) -> SysResult<Pinned<'_>> {
        let same_mount = statx(&fd, b"")?.stx_mnt_id == statx(&self.root, b"")?.stx_mnt_id;
        Some(self.pin(fd)?).filter(|file| same_mount && file.is(FileKind::Regular)).ok_or(ESTALE)
    }
}

impl Server {
    pub(super) fn resolve(&self, place: &Place, fd: Option<OwnedFd>) -> SysResult<Pinned<'_>> {
        let export = self.exports.get(place.export.0 as usize).ok_or(EINVAL)?;
        let file = match &place.route {
            Route::Path(path) => export.follow(path),
            Route::Descriptor => export.recognize(fd.ok_or(EBADF)?),
        };
        match file {
            Ok(file) if file.status.identity == place.identity => Ok(file),
            Ok(_) | Err(ENOENT | ENOTDIR | ELOOP) => Err(ESTALE),
            Err(EMFILE) => Err(ENFILE),
            Err(error) => Err(error),
        }
    }
}

impl<'a> Pinned<'a> {
    pub fn is(&self, kind: FileKind) -> bool {
        kind_of(&self.status) == Some(kind)
    }

    /// A path to this very file, even if it is a symbolic link: its number in /proc/self/fd.
    pub fn path(&self) -> DecInt {
        DecInt::from_fd(&self.fd)
    }

    /// In a public export, `EACCES` unless the mode gives everybody these rights.
    pub fn require_public(&self, rights: u32) -> SysResult<()> {
        if self.export.public && self.status.mode & rights != rights { Err(EACCES) } else { Ok(()) }
    }

    /// Checks that `name` may be looked up in this directory.
    pub fn entry<'n>(&self, name: &'n [u8]) -> SysResult<&'n [u8]> {
        self.require_public(WORLD_SEARCH)?;
        check_name(name)
    }

    pub fn child(&self, name: &[u8]) -> SysResult<Pinned<'a>> {
        if !self.is(FileKind::Directory) {
            return Err(ENOTDIR);
        }
        self.export.pin(rustix::fs::openat(&self.fd, self.entry(name)?, PIN, Mode::empty())?)
    }

    /// Opens a regular file.
    pub fn open(&self, write: bool) -> SysResult<OwnedFd> {
        if !self.is(FileKind::Regular) {
            return Err(ENXIO);
        }
        self.require_public(WORLD_READ)?;
        let open = |access| Ok(rustix::fs::open(self.path(), access | OFlags::CLOEXEC, Mode::empty())?);
        match open(if write { OFlags::RDWR } else { OFlags::RDONLY }) {
            Err(EACCES) if write => open(OFlags::WRONLY),
            result => result,
        }
    }

    pub fn open_directory(&self) -> SysResult<OwnedFd> {
        self.require_public(WORLD_READ | WORLD_SEARCH)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.fd, c".", flags, Mode::empty())?)
    }
}
