//! Resolves the export and path in a request to a pinned file, which cannot lie outside that export.

use super::handle::Handle;
use super::{Export, Server};
use crate::protocol::*;
use abi::errno::*;
use abi::file::{FileKind, InodeFlags};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, Statx, StatxFlags, StatxTimestamp};
use rustix::path::DecInt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const NAME_MAX: usize = 255;
const PATH_MAX: usize = 4096;
pub const PIN: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
pub const WORLD_READ: u32 = 0o4;
pub const WORLD_SEARCH: u32 = 0o1;

/// A file of an export, held by an `O_PATH` descriptor so that it cannot be swapped for another.
pub struct PathFd<'a> {
    pub export: &'a Export,
    pub fd: Handle,
    pub status: FileStat,
    /// The path from the export's root. `None` if the request named the file by a descriptor.
    pub relative_path: Option<Vec<u8>>,
}

/// Joins a directory's path and a name, either of which may be empty.
pub fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    [directory, if directory.is_empty() || name.is_empty() { b"" } else { b"/" }, name].concat()
}

/// Splits a path into its directory and its last component.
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
    /// The status that guests see of an entry, or of `directory` itself if `name` is empty. It merges no directories.
    fn shown_status(&self, directory: impl AsFd, name: &[u8]) -> SysResult<FileStat> {
        let mut status = self.host_status(directory, name)?;
        status.removed_links = self.layer.as_ref().map_or(0, |layer| layer.removed_links(&status));
        self.identities.show(&mut status);
        Ok(status)
    }

    /// Like `shown_status`, but with the host's own device and inode numbers.
    pub(super) fn host_status(&self, directory: impl AsFd, name: &[u8]) -> SysResult<FileStat> {
        let host = statx(directory, name)?;
        let time = |time: StatxTimestamp| Time { seconds: time.tv_sec, nanos: time.tv_nsec };
        let device = rustix::fs::makedev(host.stx_dev_major, host.stx_dev_minor);
        let mut status = FileStat {
            identity: Identity { device, inode: host.stx_ino },
            mode: host.stx_mode.into(),
            uid: host.stx_uid,
            gid: host.stx_gid,
            links: host.stx_nlink,
            removed_links: 0,
            rdev: (host.stx_rdev_major, host.stx_rdev_minor),
            size: host.stx_size,
            blocks: host.stx_blocks,
            accessed: time(host.stx_atime),
            modified: time(host.stx_mtime),
            changed: time(host.stx_ctime),
            btime: (host.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(host.stx_btime)),
            flags: (host.stx_attributes.bits() & u64::from(InodeFlags::IN_STATX.bits())) as u8,
            is_copy: false,
        };
        self.owners.show(&mut status);
        Ok(status)
    }

    fn status(&self, file: &Handle) -> SysResult<FileStat> {
        let mut status = self.shown_status(file, b"")?;
        if let Some(lower) = file.lower().filter(|_| !file.is_lower() && status.kind() == FileKind::Directory)
        {
            super::layer::merge_status(&mut status, &self.host_status(lower, b"")?);
        }
        Ok(status)
    }

    pub(super) fn pin(&self, fd: impl Into<Handle>, relative_path: Option<Vec<u8>>) -> SysResult<PathFd<'_>> {
        let fd = fd.into();
        Ok(PathFd { export: self, status: self.status(&fd)?, fd, relative_path })
    }

    pub(super) fn open_root(&self) -> SysResult<PathFd<'_>> {
        match &self.layer {
            Some(layer) => layer.root(self),
            None => self.pin(rustix::io::fcntl_dupfd_cloexec(&self.root, 0)?, Some(Vec::new())),
        }
    }

    pub(super) fn follow(&self, path: &[u8]) -> SysResult<PathFd<'_>> {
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
        if let Some(layer) = &self.layer {
            return layer.follow(self, path);
        }
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        self.pin(rustix::fs::openat2(&self.root, path, PIN, Mode::empty(), confined)?, Some(path.into()))
    }

    /// Whether the file is on the export's own mount, and not on one below it.
    pub(super) fn is_on_own_mount(&self, file: impl AsFd) -> SysResult<bool> {
        Ok(statx(file, b"")?.stx_mnt_id == statx(&self.root, b"")?.stx_mnt_id)
    }

    /// Takes back a descriptor that was handed out. The Sentry holds others too, such as the caller's output.
    fn recognize(&self, fd: OwnedFd) -> SysResult<PathFd<'_>> {
        let mount = statx(&fd, b"")?.stx_mnt_id;
        let mut exports = [self].into_iter().chain(self.layer.as_ref().map(|layer| layer.original()));
        let same_mount = exports.any(|it| statx(&it.root, b"").is_ok_and(|root| root.stx_mnt_id == mount));
        Some(self.pin(fd, None)?).filter(|file| same_mount && file.is(FileKind::Regular)).ok_or(ESTALE)
    }
}

impl Server {
    pub(super) fn resolve(&self, file_ref: &FileRef, fd: Option<OwnedFd>) -> SysResult<PathFd<'_>> {
        let export = self.exports.get(file_ref.export.0 as usize).ok_or(EINVAL)?;
        let file = match &file_ref.locator {
            Locator::Path(path) if self.is_private(file_ref.identity.device) => self.follow(export, path),
            Locator::Path(path) => export.follow(path),
            Locator::Descriptor => export.recognize(fd.ok_or(EBADF)?),
        };
        match file {
            Ok(file)
                if self.hide_match_state(&file).is_some_and(|match_state| match_state.hidden.is_some()) =>
            {
                Err(ESTALE)
            }
            Ok(file) if file.status.identity == file_ref.identity => Ok(file),
            Ok(_) | Err(ENOENT | ENOTDIR | ELOOP) => Err(ESTALE),
            Err(EMFILE) => Err(ENFILE),
            Err(error) => Err(error),
        }
    }
}

impl<'a> PathFd<'a> {
    pub fn is(&self, kind: FileKind) -> bool {
        self.kind() == kind
    }

    pub fn kind(&self) -> FileKind {
        self.status.kind()
    }

    pub fn relative_path(&self) -> &[u8] {
        self.relative_path.as_deref().unwrap_or_default()
    }

    /// The file's status now. The field `status` is from when the file was pinned.
    pub fn current_status(&self) -> SysResult<FileStat> {
        self.export.status(&self.fd)
    }

    /// The directory that has the entry: in a layer, one of two.
    pub fn directory_with_entry(&self, name: &[u8]) -> SysResult<BorrowedFd<'_>> {
        self.layer().map_or(Ok(self.fd.as_fd()), |layer| layer.directory_holding(self, name))
    }

    pub fn entry_status(&self, name: &[u8]) -> SysResult<FileStat> {
        let side = self.directory_with_entry(self.entry(name)?)?;
        let status = self.export.shown_status(side, name)?;
        let may_be_merged = self.fd.lower().is_some_and(|lower| lower.as_raw_fd() != side.as_raw_fd());
        if may_be_merged && status.kind() == FileKind::Directory {
            Ok(self.child(name)?.status)
        } else {
            Ok(status)
        }
    }

    /// `None` if there is no such entry.
    pub fn kind_of_entry(&self, name: &[u8]) -> SysResult<Option<FileKind>> {
        match self.entry_status(name) {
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

    pub fn child(&self, name: &[u8]) -> SysResult<PathFd<'a>> {
        if !self.is(FileKind::Directory) {
            return Err(ENOTDIR);
        }
        if let Some(layer) = self.layer() {
            return layer.child(self, self.entry(name)?);
        }
        let fd = rustix::fs::openat(&self.fd, self.entry(name)?, PIN, Mode::empty())?;
        self.export.pin(fd, Some(join(self.relative_path(), name)))
    }

    /// Opens a regular file.
    pub fn open(&self, write: bool) -> SysResult<OwnedFd> {
        if write {
            self.ensure_upper()?;
        } else if let Some(layer) = self.layer() {
            layer.note_read(self);
        }
        self.open_without_copy_up(write)
    }

    /// Like `open`, but with no copy-up.
    pub fn open_without_copy_up(&self, write: bool) -> SysResult<OwnedFd> {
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
    /// it for a FIFO between the stat and the open, that is opened without waiting and closed again.
    pub fn open_entry(&self, name: &[u8], identity: Identity) -> SysResult<OwnedFd> {
        if self.export.layer.is_some() {
            return Some(self.child(name)?)
                .filter(|it| it.status.identity == identity)
                .ok_or(ESTALE)?
                .open(false);
        }
        let check = |status: FileStat| {
            let is_readable = !self.export.public || status.mode & WORLD_READ != 0;
            let is_wanted = status.identity == identity && status.kind() == FileKind::Regular;
            if is_wanted && is_readable { Ok(()) } else { Err(ESTALE) }
        };
        check(self.entry_status(name)?)?;
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let fd = rustix::fs::openat(&self.fd, name, flags, Mode::empty())?;
        check(self.export.shown_status(&fd, b"")?).and(Ok(fd))
    }

    pub fn open_directory(&self) -> SysResult<OwnedFd> {
        self.require_public(WORLD_READ | WORLD_SEARCH)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.fd, c".", flags, Mode::empty())?)
    }
}
