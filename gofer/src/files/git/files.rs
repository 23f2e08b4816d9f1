//! Reads and atomically writes the small files of a git directory, for the gofer's own use.

use crate::files::resolve::PathFd;
use crate::files::{Export, Owners, Server};
use crate::git::{config, programs::Files};
use crate::protocol::{FileStat, RenameMode, Time};
use abi::{errno::*, file::FileKind};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

impl<'a> PathFd<'a> {
    /// `None` if there is no such entry.
    pub(super) fn status_of(&self, name: &[u8]) -> SysResult<Option<FileStat>> {
        match self.entry_status(name) {
            Err(ENOENT) => Ok(None),
            status => status.map(Some),
        }
    }

    pub(super) fn duplicate(&self) -> SysResult<Self> {
        Ok(Self { fd: self.fd.try_clone()?, relative_path: self.relative_path.clone(), ..*self })
    }

    pub(super) fn has(&self, name: &str) -> bool {
        matches!(self.status_of(name.as_bytes()), Ok(Some(_)))
    }

    fn first_bytes(&self, count: u64) -> SysResult<Vec<u8>> {
        let mut contents = Vec::with_capacity(self.status.size.min(count) as usize + 1);
        std::fs::File::from(self.open(false)?).take(count).read_to_end(&mut contents)?;
        Ok(contents)
    }

    pub(super) fn contents(&self, limit: u64) -> SysResult<Vec<u8>> {
        if self.status.size > limit {
            return Err(EFBIG);
        }
        Some(self.first_bytes(limit + 1)?).filter(|contents| contents.len() as u64 <= limit).ok_or(EFBIG)
    }

    /// Returns no bytes if there is no such entry.
    pub(super) fn contents_of(&self, name: &[u8], limit: u64) -> SysResult<Vec<u8>> {
        match self.child(name) {
            Err(ENOENT) => Ok(Vec::new()),
            file => file?.contents(limit),
        }
    }

    /// Only a container's files have owners of their own, and only its gofer may give them.
    fn chown_like(&self, name: &[u8], model: &FileStat) {
        if self.export.owners == Owners::Unchanged {
            let (uid, gid) = (Uid::from_raw(model.uid), Gid::from_raw(model.gid));
            let _ = fs::chownat(&self.fd, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW);
        }
    }

    /// Creates a file for which no guest has a descriptor. `EEXIST` if `temp` exists, so the file also serves as a lock.
    pub(super) fn create_temp<'d>(&'d self, temp: &'d [u8]) -> SysResult<TempFile<'a, 'd>> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        self.copy_up_for_create(temp)?;
        let file = fs::openat(&self.fd, temp, flags, Mode::RUSR | Mode::WUSR)?.into();
        Ok(TempFile { directory: self, name: Some(temp), file })
    }

    pub(super) fn ensure_directory(&self, name: &[u8]) -> SysResult<Self> {
        let mode = Mode::from_raw_mode(self.status.mode & 0o777);
        match self.copy_up_for_create(name).and_then(|()| Ok(fs::mkdirat(&self.fd, name, mode)?)) {
            Ok(()) => self.chown_like(name, &self.status),
            Err(EEXIST) => {}
            Err(error) => return Err(error),
        }
        self.child(name)
    }
}

/// A file under a temporary name, which serves as git's lock files do. It is removed unless it is finished.
pub(super) struct TempFile<'a, 'd> {
    directory: &'d PathFd<'a>,
    name: Option<&'d [u8]>,
    file: std::fs::File,
}

impl TempFile<'_, '_> {
    /// Writes `contents` and renames the file to `name`, with the mode, owners and times of `model`.
    pub fn finish(mut self, name: &[u8], contents: &[u8], model: &FileStat) -> SysResult<()> {
        let (directory, temp) = (self.directory, self.name.ok_or(EINVAL)?);
        self.file.write_all(contents)?;
        let time = |time: Time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
        let times = Timestamps { last_access: time(model.accessed), last_modification: time(model.modified) };
        let fd_path = rustix::path::DecInt::from_fd(&self.file);
        fs::utimensat(fs::CWD, fd_path.as_c_str(), &times, AtFlags::empty())?;
        fs::chmodat(fs::CWD, fd_path, Mode::from_raw_mode(model.mode & 0o775), AtFlags::empty())?;
        directory.chown_like(temp, model);
        directory.rename(temp, directory, name, RenameMode::Replace)?;
        self.name = None;
        Ok(())
    }
}

impl Drop for TempFile<'_, '_> {
    fn drop(&mut self) {
        self.name.inspect(|name| _ = self.directory.remove(name, false));
    }
}

impl super::Git {
    /// Atomically creates or replaces the file `name`.
    pub(super) fn install(
        &self,
        directory: &PathFd,
        name: &[u8],
        contents: &[u8],
        model: &FileStat,
    ) -> SysResult<()> {
        loop {
            // Git ignores a name with this suffix in every directory.
            let temp = format!(".cloison-{}.lock", self.number());
            match directory.create_temp(temp.as_bytes()) {
                Err(EEXIST) => {}
                temp => return temp?.finish(name, contents, model),
            }
        }
    }
}

impl Server {
    /// The innermost export that shows a host path, and the path within it.
    pub(super) fn export_of<'p>(&self, path: &'p Path) -> Option<(&Export, &'p [u8])> {
        let holders = self.exports.iter().filter(|export| export.guards_git);
        let holders = holders.filter_map(|export| Some((export, path.strip_prefix(&export.source).ok()?)));
        holders.map(|(export, rest)| (export, rest.as_os_str().as_bytes())).min_by_key(|(_, rest)| rest.len())
    }

    pub(super) fn pin_host_path(&self, path: &Path) -> Option<PathFd<'_>> {
        let (export, rest) = self.export_of(path)?;
        export.follow(rest).ok()
    }
}

impl Files for Server {
    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        self.pin_host_path(path)?.first_bytes(config::MAX_SIZE + 1).ok()
    }

    fn list(&self, path: &Path) -> Option<Vec<OsString>> {
        let entries = self.pin_host_path(path)?.entries().ok()?;
        Some(entries.into_iter().map(|(name, _)| OsString::from_vec(name)).collect())
    }

    fn read_link(&self, path: &Path) -> Option<PathBuf> {
        let directory = self.pin_host_path(path.parent()?).filter(|it| it.is(FileKind::Directory))?;
        let name = path.file_name()?.as_bytes();
        let target = fs::readlinkat(directory.directory_with_entry(name).ok()?, name, Vec::new()).ok()?;
        Some(OsString::from_vec(target.into_bytes()).into())
    }
}
