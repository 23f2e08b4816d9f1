//! Copies a file under a temporary name, and renames the copy once it is complete.

use super::resolve::{PIN, PathFd};
use crate::protocol::Time;
use abi::{errno::*, file::FileKind};
use ring::digest::{Context, SHA256};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, XattrFlags};
use rustix::path::DecInt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const CHUNK: usize = 128 << 10;

/// A file under a temporary name. It is removed if it is dropped.
pub struct TempFile<'a> {
    directory: BorrowedFd<'a>,
    name: Option<String>,
}

/// Leaves holes where there are only zeros.
fn copy_contents(mut from: File, mut to: File, mut digest: Option<&mut Context>) -> SysResult<()> {
    let (mut buffer, mut size) = (vec![0; CHUNK], 0);
    while let count @ 1.. = from.read(&mut buffer)? {
        let chunk = &buffer[..count];
        digest.iter_mut().for_each(|digest| digest.update(chunk));
        if chunk.iter().any(|byte| *byte != 0) {
            to.seek(SeekFrom::Start(size))?;
            to.write_all(chunk)?;
        }
        size += count as u64;
    }
    Ok(fs::ftruncate(&to, size)?)
}

impl<'a> TempFile<'a> {
    fn make<T>(
        directory: BorrowedFd<'a>,
        make: impl Fn(&str) -> rustix::io::Result<T>,
    ) -> SysResult<(Self, T)> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        loop {
            let name = format!(".cloison-copy-{}", NEXT.fetch_add(1, Relaxed));
            match make(&name) {
                Err(rustix::io::Errno::EXIST) => {}
                made => return Ok(made.map(|made| (Self { directory, name: Some(name) }, made))?),
            }
        }
    }

    /// Copies a file with its group, ACL, mode, times and extended attributes. A directory's copy is empty. Also
    /// returns the SHA-256 of the contents or of the link's target, if `with_digest` is set.
    pub fn copy(
        file: &PathFd,
        directory: BorrowedFd<'a>,
        with_digest: bool,
    ) -> SysResult<(Self, Option<Vec<u8>>)> {
        let (kind, own) = (file.kind(), Mode::RWXU);
        let mut digest = (with_digest && kind != FileKind::Directory).then(|| Context::new(&SHA256));
        let special = |kind| Self::make(directory, |name| fs::mknodat(directory, name, kind, own, 0));
        let temp = match kind {
            FileKind::Regular => {
                let (from, flags) =
                    (file.open_without_copy_up(false)?, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL);
                let (temp, to) =
                    Self::make(directory, |name| fs::openat(directory, name, flags | OFlags::CLOEXEC, own))?;
                copy_contents(from.into(), to.into(), digest.as_mut()).and(Ok(temp))?
            }
            FileKind::Symlink => {
                let target = fs::readlinkat(&file.fd, c"", Vec::new())?;
                digest.iter_mut().for_each(|digest| digest.update(target.as_bytes()));
                Self::make(directory, |name| fs::symlinkat(&target, directory, name))?.0
            }
            FileKind::Directory => Self::make(directory, |name| fs::mkdirat(directory, name, own))?.0,
            FileKind::Fifo => special(FileType::Fifo)?.0,
            FileKind::Socket => special(FileType::Socket)?.0,
            _ => return Err(EPERM),
        };
        let copy = temp.pin()?;
        let path = || DecInt::from_fd(&copy);
        for (name, value) in file.xattrs() {
            match fs::setxattr(path(), name, &value, XattrFlags::empty()) {
                Ok(()) | Err(rustix::io::Errno::OPNOTSUPP) => {}
                Err(error) => return Err(error.into()),
            }
        }
        if kind != FileKind::Symlink {
            let mode = Mode::from_raw_mode(file.copy_access(copy.as_fd())?);
            fs::chmodat(CWD, path(), mode, AtFlags::empty())?;
        }
        let time = |time: Time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
        let times = Timestamps {
            last_access: time(file.status.accessed),
            last_modification: time(file.status.modified),
        };
        fs::utimensat(CWD, path(), &times, AtFlags::empty())?;
        Ok((temp, digest.map(|digest| digest.finish().as_ref().into())))
    }

    pub fn with_contents(contents: &[u8], directory: BorrowedFd<'a>) -> SysResult<Self> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let (temp, file) = Self::make(directory, |name| fs::openat(directory, name, flags, Mode::RUSR))?;
        File::from(file).write_all(contents)?;
        Ok(temp)
    }

    /// Makes a hard link to a copy, under a temporary name.
    pub fn link(copy: &OwnedFd, directory: BorrowedFd<'a>) -> SysResult<Self> {
        let link =
            |name: &str| fs::linkat(CWD, DecInt::from_fd(copy), directory, name, AtFlags::SYMLINK_FOLLOW);
        Ok(Self::make(directory, link)?.0)
    }

    /// Syncs a regular file. Without this, a crash of the host can leave an empty file under the final name.
    pub fn sync(&self) -> SysResult<()> {
        let pinned = self.pin()?;
        Ok(fs::fsync(fs::open(DecInt::from_fd(&pinned), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)?)
    }

    pub fn pin(&self) -> SysResult<OwnedFd> {
        Ok(fs::openat(self.directory, self.name.as_ref().ok_or(ENOENT)?, PIN, Mode::empty())?)
    }

    pub fn rename(mut self, directory: impl AsFd, name: &[u8], flags: RenameFlags) -> SysResult<()> {
        fs::renameat_with(self.directory, self.name.as_ref().ok_or(ENOENT)?, directory, name, flags)?;
        self.name = None;
        Ok(())
    }
}

impl Drop for TempFile<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let remove = |flags| fs::unlinkat(self.directory, name, flags);
            let _ = remove(AtFlags::empty()).or_else(|_| remove(AtFlags::REMOVEDIR));
        }
    }
}
