//! Reading a directory tree without following any link in it.

use abi::file::FileKind;
use anyhow::{Context, Result};
use gofer::layer::{Stamp, stub_mark};
use ring::digest::{Context as Digest, SHA256};
use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

pub struct Tree(OwnedFd);

#[derive(Clone, Copy)]
pub struct Entry {
    /// With the kind of file.
    pub mode: u32,
    pub stamp: Stamp,
}

pub fn kind_of(mode: u32) -> FileKind {
    FileKind::from_mode(mode).unwrap_or(FileKind::Anonymous)
}

/// Into directory and name.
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
        Self { mode: status.st_mode, stamp }
    }

    pub fn kind(&self) -> FileKind {
        kind_of(self.mode)
    }

    /// It means something only in a layer.
    pub fn is_stub(&self) -> bool {
        self.mode & stub_mark(self.kind()) != 0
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

    /// `None` too if something that is not a directory is on the way.
    pub fn entry(&self, path: &[u8]) -> io::Result<Option<Entry>> {
        let (above, name) = split(path);
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        match self.directory(above).and_then(|above| fs::statat(above, name, flags)) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            status => Ok(Some(Entry::new(status?))),
        }
    }

    /// Each entry with its whole path.
    pub fn list(&self, path: &[u8]) -> io::Result<Vec<(Vec<u8>, Entry)>> {
        let (directory, mut entries) = (self.directory(path)?, Vec::new());
        for entry in fs::Dir::read_from(&directory)? {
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
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(Box::new(File::from(fs::openat(self.directory(above)?, name, flags, Mode::empty())?)))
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
