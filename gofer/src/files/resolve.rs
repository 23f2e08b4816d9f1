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
    /// From the export's root. `None` if it came as a descriptor.
    pub route: Option<Vec<u8>>,
    /// In a layer, it still stands for its original.
    pub is_stub: bool,
}

/// Either may be empty.
pub fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    [directory, if directory.is_empty() || name.is_empty() { b"" } else { b"/" }, name].concat()
}

/// Into directory and name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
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
        Ok(self.marked_status(directory, name)?.0)
    }

    /// Also says whether it is a layer's stub.
    pub(super) fn marked_status(&self, directory: impl AsFd, name: &[u8]) -> SysResult<(Status, bool)> {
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
        let mark = status.mode & self.mark(status.kind());
        status.mode ^= mark;
        Ok((status, mark != 0))
    }

    pub(super) fn pin(&self, fd: OwnedFd, route: Option<Vec<u8>>) -> SysResult<Pinned<'_>> {
        let (status, is_stub) = self.marked_status(&fd, b"")?;
        let file = Pinned { export: self, fd, status, route, is_stub };
        if is_stub && file.is(FileKind::Directory) && file.route.is_some() {
            file.fill()?;
            return Ok(Pinned { status: self.status(&file.fd, b"")?, is_stub: false, ..file });
        }
        Ok(file)
    }

    /// Lists a directory of the host's, and not of the layer over it.
    pub(super) fn list_original(&self, path: &[u8]) -> SysResult<Vec<(Vec<u8>, Status)>> {
        self.layer.as_ref().map_or(self, |layer| layer.original()).follow(path)?.entries()
    }

    pub(super) fn open_root(&self) -> SysResult<Pinned<'_>> {
        self.pin(rustix::io::fcntl_dupfd_cloexec(&self.root, 0)?, Some(Vec::new()))
    }

    pub(super) fn follow(&self, path: &[u8]) -> SysResult<Pinned<'_>> {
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
        self.pin(rustix::fs::openat2(&self.root, path, PIN, Mode::empty(), confined)?, Some(path.into()))
    }

    /// Takes back a descriptor that was handed out. The Sentry holds others too, such as the caller's output.
    fn recognize(&self, fd: OwnedFd) -> SysResult<Pinned<'_>> {
        let same_mount = statx(&fd, b"")?.stx_mnt_id == statx(&self.root, b"")?.stx_mnt_id;
        Some(self.pin(fd, None)?).filter(|file| same_mount && file.is(FileKind::Regular)).ok_or(ESTALE)
    }
}

impl Server {
    pub(super) fn resolve(&self, place: &Place, fd: Option<OwnedFd>) -> SysResult<Pinned<'_>> {
        let export = self.exports.get(place.export.0 as usize).ok_or(EINVAL)?;
        let file = match &place.route {
            Route::Path(path) if self.is_private(place.identity.device) => self.follow(export, path),
            Route::Path(path) => export.follow(path),
            Route::Descriptor => export.recognize(fd.ok_or(EBADF)?),
        };
        match file {
            Ok(file) if self.screen(&file).is_some_and(|position| position.hidden.is_some()) => Err(ESTALE),
            Ok(file) if file.status.identity == place.identity => Ok(file),
            Ok(_) | Err(ENOENT | ENOTDIR | ELOOP) => Err(ESTALE),
            Err(EMFILE) => Err(ENFILE),
            Err(error) => Err(error),
        }
    }
}

impl<'a> Pinned<'a> {
    pub fn is(&self, kind: FileKind) -> bool {
        self.kind() == kind
    }

    pub fn kind(&self) -> FileKind {
        self.status.kind()
    }

    pub fn route(&self) -> &[u8] {
        self.route.as_deref().unwrap_or_default()
    }

    /// `None` if there is no such entry.
    pub fn kind_of_entry(&self, name: &[u8]) -> SysResult<Option<FileKind>> {
        match self.export.status(&self.fd, self.entry(name)?) {
            Err(ENOENT) => Ok(None),
            status => Ok(Some(status?.kind())),
        }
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
        let fd = rustix::fs::openat(&self.fd, self.entry(name)?, PIN, Mode::empty())?;
        self.export.pin(fd, Some(join(self.route(), name)))
    }

    /// Opens a regular file.
    pub fn open(&self, write: bool) -> SysResult<OwnedFd> {
        if write {
            self.fill()?;
        } else if let Some(original) = self.open_original() {
            return original;
        }
        self.open_as_it_is(write)
    }

    /// The same, even if it is a stub.
    pub fn open_as_it_is(&self, write: bool) -> SysResult<OwnedFd> {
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

    /// Opens a regular file of this directory for reading, in half the time that pinning it takes. If the host swaps
    /// it for a FIFO between the two looks, that is opened without waiting and closed again.
    pub fn open_entry(&self, name: &[u8], identity: Identity) -> SysResult<OwnedFd> {
        if self.export.layer.is_some() {
            return Some(self.child(name)?)
                .filter(|it| it.status.identity == identity)
                .ok_or(ESTALE)?
                .open(false);
        }
        let check = |status: Status| {
            let is_readable = !self.export.public || status.mode & WORLD_READ != 0;
            let is_wanted = status.identity == identity && status.kind() == FileKind::Regular;
            if is_wanted && is_readable { Ok(()) } else { Err(ESTALE) }
        };
        check(self.export.status(&self.fd, self.entry(name)?)?)?;
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let fd = rustix::fs::openat(&self.fd, name, flags, Mode::empty())?;
        check(self.export.status(&fd, b"")?).and(Ok(fd))
    }

    pub fn open_directory(&self) -> SysResult<OwnedFd> {
        self.require_public(WORLD_READ | WORLD_SEARCH)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.fd, c".", flags, Mode::empty())?)
    }
}
