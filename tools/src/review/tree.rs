//! Reading a directory tree without following any link in it.

use abi::file::FileKind;
use anyhow::{Context, Result};
use gofer::Xattrs;
use gofer::layer::{Base, Stamp};
use ring::digest::{Context as Digest, SHA256};
use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

pub struct Tree(OwnedFd);

#[derive(Clone, Copy)]
pub struct Entry {
    /// As `st_mode`, with the kind of file.
    pub mode: u32,
    pub stamp: Stamp,
    pub links: u32,
    pub accessed: (i64, u32),
}

/// Kind and permissions, without the bits that a layer drops.
pub fn significant_mode(mode: u32) -> u32 {
    mode & !0o7000
}

/// Reads the extended attributes whose names start with `prefix`.
pub fn read_xattrs(file: impl AsFd, prefix: &[u8]) -> io::Result<Xattrs> {
    // `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`
    let mut buffer = Vec::with_capacity(1 << 16);
    match fs::flistxattr(&file, rustix::buffer::spare_capacity(&mut buffer)) {
        Err(Errno::OPNOTSUPP) => 0,
        listed => listed?,
    };
    let (names, mut all) = (buffer.clone(), Xattrs::new());
    for name in names.split(|byte| *byte == 0).filter(|name| name.starts_with(prefix)) {
        buffer.clear();
        fs::fgetxattr(&file, name, rustix::buffer::spare_capacity(&mut buffer))?;
        all.insert(name.into(), buffer.clone());
    }
    Ok(all)
}

pub fn kind_of(mode: u32) -> FileKind {
    FileKind::from_mode(mode).unwrap_or(FileKind::Anonymous)
}

/// Splits a path into its directory and its last component.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
}

/// The directories above a path, nearest first, but for the root.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    (0..path.len()).rev().filter(|at| path[*at] == b'/').map(|at| &path[..at])
}

impl Entry {
    fn new(status: Stat) -> Self {
        let stamp = Stamp {
            inode: status.st_ino,
            size: status.st_size as u64,
            modified: (status.st_mtime, status.st_mtime_nsec as u32),
            changed: (status.st_ctime, status.st_ctime_nsec as u32),
        };
        let accessed = (status.st_atime, status.st_atime_nsec as u32);
        Self { mode: status.st_mode, stamp, links: status.st_nlink as u32, accessed }
    }

    pub fn kind(&self) -> FileKind {
        kind_of(self.mode)
    }

    /// Whether the entry is a regular file or a symbolic link, which is what a patch can hold.
    pub fn is_file(&self) -> bool {
        matches!(self.kind(), FileKind::Regular | FileKind::Symlink)
    }

    pub fn as_base(&self) -> Base {
        Base { mode: self.mode, links: self.links, stamp: self.stamp, digest: None, xattrs: Xattrs::new() }
    }

    /// Whether nothing has touched the host's file since its copy-up.
    pub fn is_untouched_since(&self, base: &Base) -> bool {
        // Making or removing another of its links changes its ctime.
        let changed = if base.links.max(self.links) > 1 { base.stamp.changed } else { self.stamp.changed };
        self.mode == base.mode && Stamp { changed, ..self.stamp } == base.stamp
    }
}

impl Tree {
    pub fn open(path: &Path) -> Result<Self> {
        let root = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        Ok(Self(root.with_context(|| format!("cannot open {}", path.display()))?))
    }

    pub fn directory(&self, path: &[u8]) -> rustix::io::Result<OwnedFd> {
        let open = |from: &OwnedFd, path: &[u8]| {
            let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
            fs::openat2(from, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), confined)
        };
        match open(&self.0, if path.is_empty() { b"." } else { path }) {
            Err(Errno::NAMETOOLONG) => path
                .split(|byte| *byte == b'/')
                .try_fold(open(&self.0, b".")?, |above, name| open(&above, name)),
            outcome => outcome,
        }
    }

    /// `None` if the path does not exist, or passes through something that is not a directory.
    pub fn entry(&self, path: &[u8]) -> io::Result<Option<Entry>> {
        let (above, name) = split(path);
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        match self.directory(above).and_then(|above| fs::statat(above, name, flags)) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            status => Ok(Some(Entry::new(status?))),
        }
    }

    /// A directory's entries, each with its path from the tree's root.
    pub fn list(&self, path: &[u8]) -> io::Result<Vec<(Vec<u8>, Entry)>> {
        self.list_some(path, usize::MAX)
    }

    /// Every entry, the root among them.
    pub fn all(&self) -> io::Result<BTreeMap<Vec<u8>, Entry>> {
        let (mut all, mut pending) =
            (BTreeMap::new(), Vec::from_iter(self.entry(b"")?.map(|it| (Vec::new(), it))));
        while let Some((path, entry)) = pending.pop() {
            if entry.kind() == FileKind::Directory {
                pending.extend(self.list(&path)?);
            }
            all.insert(path, entry);
        }
        Ok(all)
    }

    pub fn list_some(&self, path: &[u8], limit: usize) -> io::Result<Vec<(Vec<u8>, Entry)>> {
        let (directory, mut entries) = (self.directory(path)?, Vec::new());
        for entry in fs::Dir::read_from(&directory)? {
            if entries.len() == limit {
                break;
            }
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            match fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                _ if matches!(name, b"." | b"..") => {}
                Err(Errno::NOENT) => {}
                status => {
                    let slash = if path.is_empty() { "" } else { "/" };
                    entries.push(([path, slash.as_bytes(), name].concat(), Entry::new(status?)));
                }
            }
        }
        Ok(entries)
    }

    /// A regular file's contents, or a link's target.
    pub fn reader(&self, path: &[u8], entry: &Entry) -> io::Result<Box<dyn Read>> {
        let (above, name) = split(path);
        if entry.kind() == FileKind::Symlink {
            return Ok(Box::new(io::Cursor::new(
                fs::readlinkat(self.directory(above)?, name, Vec::new())?.into_bytes(),
            )));
        }
        Ok(Box::new(self.file(path)?))
    }

    /// Opens a file with `O_PATH`, which needs no permission on the file.
    pub fn pin(&self, path: &[u8]) -> io::Result<OwnedFd> {
        let (flags, (above, name)) = (OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, split(path));
        Ok(fs::openat(self.directory(above)?, name, flags, Mode::empty())?)
    }

    /// Opens a file without updating its atime, which shows whether anything else has read it.
    pub fn file(&self, path: &[u8]) -> io::Result<File> {
        let (directory, name) = (self.directory(split(path).0)?, split(path).1);
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = |more| fs::openat(&directory, name, flags | more, Mode::empty());
        Ok(open(OFlags::NOATIME).or_else(|_| open(OFlags::empty()))?.into())
    }

    /// A file's `user.*` attributes, which are all that guests can see or set.
    pub fn xattrs(&self, path: &[u8], entry: &Entry) -> io::Result<Xattrs> {
        match entry.kind() {
            FileKind::Regular => read_xattrs(self.file(path)?, b"user."),
            FileKind::Directory => read_xattrs(self.directory(path)?, b"user."),
            _ => Ok(Xattrs::new()),
        }
    }

    /// Whether the file has the mode and contents that it had at copy-up.
    pub fn matches_base(&self, path: &[u8], entry: &Entry, base: &Base) -> io::Result<bool> {
        let is_alike = significant_mode(entry.mode) == significant_mode(base.mode)
            && entry.stamp.size == base.stamp.size;
        Ok(is_alike && base.digest.is_some() && Some(self.digest(path, entry)?) == base.digest)
    }

    pub fn digest(&self, path: &[u8], entry: &Entry) -> io::Result<Vec<u8>> {
        let (mut reader, mut digest, mut buffer) =
            (self.reader(path, entry)?, Digest::new(&SHA256), [0; 32 << 10]);
        while let count @ 1.. = reader.read(&mut buffer)? {
            digest.update(&buffer[..count]);
        }
        Ok(digest.finish().as_ref().into())
    }
}
