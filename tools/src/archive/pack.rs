//! Writes host files as a tar stream.

use super::shown;
use abi::file::{DeviceId, FileKind};
use abi::time::Timespec;
use anyhow::{Context, Result, ensure};
use ring::digest;
use rustix::fs::{AtFlags, Dir, Mode, OFlags, Stat};
use rustix::io::Errno;
use sentry::archive::{END, Entry, Kind, join, padding};
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The most that Linux allows for a list of extended attributes, and for one's value.
const XATTR_MAX: usize = 64 << 10;

/// Each leaves out more than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selection {
    Included,
    /// Left out, unless it is a directory in which something is included.
    Searched,
    Excluded,
}

pub struct Packer<W: Write> {
    output: BufWriter<W>,
    /// If set, it is given all of the stream but owners and times.
    pub digest: Option<digest::Context>,
    /// Whether host files are written as root's, whoever owns them.
    pub force_root_owner: bool,
    /// The first path of each file that has several, by device and inode.
    first_paths: HashMap<(u64, u64), Vec<u8>>,
    buffer: Vec<u8>,
}

struct OpenDirectory {
    fd: OwnedFd,
    /// From the top of the tree.
    path: Vec<u8>,
    /// Last first.
    names: Vec<Vec<u8>>,
    /// The directory's own entry, until something in it is included.
    withheld: Option<Entry>,
}

/// The names in a directory, in order.
pub fn names_in(directory: impl AsFd) -> rustix::io::Result<Vec<Vec<u8>>> {
    let fd = rustix::fs::openat(directory, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let names = Dir::new(fd)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
    let mut names = names.collect::<rustix::io::Result<Vec<_>>>()?;
    names.retain(|name| name != b"." && name != b"..");
    names.sort_unstable();
    Ok(names)
}

impl OpenDirectory {
    fn new(fd: OwnedFd, path: Vec<u8>, withheld: Option<Entry>) -> Result<Self> {
        Ok(Self { names: names_in(&fd)?.into_iter().rev().collect(), fd, path, withheld })
    }
}

fn kind_of(status: &Stat) -> Option<FileKind> {
    FileKind::from_mode(status.st_mode)
}

impl<W: Write> Packer<W> {
    pub fn new(output: W) -> Self {
        let output = BufWriter::with_capacity(64 << 10, output);
        Self {
            output,
            digest: None,
            force_root_owner: false,
            first_paths: HashMap::new(),
            buffer: vec![0; XATTR_MAX],
        }
    }

    /// Adds an entry, and as many bytes of `data` as it has.
    pub fn put(&mut self, entry: &Entry, data: impl Read) -> Result<()> {
        self.output.write_all(&entry.encode())?;
        if let Some(digest) = &mut self.digest {
            digest.update(&Entry { uid: 0, gid: 0, modified: Timespec::default(), ..entry.clone() }.encode());
        }
        let mut data = data.take(entry.size());
        while data.limit() > 0 {
            let count = data.read(&mut self.buffer)?;
            ensure!(count > 0, "it ended before its size");
            self.output.write_all(&self.buffer[..count])?;
            self.digest.iter_mut().for_each(|digest| digest.update(&self.buffer[..count]));
        }
        Ok(self.output.write_all(&END[..padding(entry.size())])?)
    }

    /// The attributes that mean the same on another system: a user's own, and file capabilities.
    fn xattrs(&mut self, file: &OwnedFd) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let length = match rustix::fs::flistxattr(file, &mut self.buffer[..]) {
            Err(Errno::OPNOTSUPP) => 0,
            length => length?,
        };
        let names = self.buffer[..length].split(|byte| *byte == 0);
        let mut names: Vec<_> = names
            .filter(|name| name.starts_with(b"user.") || *name == b"security.capability")
            .map(Vec::from)
            .collect();
        names.sort_unstable();
        let with_value = |name: Vec<u8>| {
            let length = rustix::fs::fgetxattr(file, &name[..], &mut self.buffer[..])?;
            Ok((name, self.buffer[..length].to_vec()))
        };
        names.into_iter().map(with_value).collect()
    }

    /// A file's entry, with its descriptor if it is a directory or a regular file. `None` for a socket.
    fn describe(
        &mut self,
        directory: BorrowedFd<'_>,
        name: &[u8],
        path: Vec<u8>,
    ) -> Result<Option<(Entry, Option<OwnedFd>)>> {
        let mut status = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let (mut file, mut xattrs) = (None, Vec::new());
        if let kind @ Some(FileKind::Regular | FileKind::Directory) = kind_of(&status) {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let opened = file.insert(rustix::fs::openat(directory, name, flags, Mode::empty())?);
            status = rustix::fs::fstat(&opened)?;
            ensure!(kind_of(&status) == kind, "it was replaced while it was being read");
            xattrs = self.xattrs(opened)?;
        }
        let mut kind = match kind_of(&status) {
            None | Some(FileKind::Socket | FileKind::Anonymous) => return Ok(None),
            Some(FileKind::Regular) => Kind::Regular(status.st_size as u64),
            Some(FileKind::Directory) => Kind::Directory,
            Some(FileKind::Symlink) => {
                Kind::Symlink(rustix::fs::readlinkat(directory, name, [])?.into_bytes())
            }
            Some(kind) => Kind::Special(kind, DeviceId::decode(status.st_rdev)),
        };
        if kind != Kind::Directory && status.st_nlink > 1 {
            let first =
                self.first_paths.entry((status.st_dev, status.st_ino)).or_insert_with(|| path.clone());
            if *first != path {
                (kind, xattrs) = (Kind::HardLink(first.clone()), Vec::new());
            }
        }
        let modified = Timespec { seconds: status.st_mtime, nanos: status.st_mtime_nsec as i64 };
        let (uid, gid) = if self.force_root_owner { (0, 0) } else { (status.st_uid, status.st_gid) };
        let mode = status.st_mode & 0o7777;
        Ok(Some((Entry { path, kind, mode, uid, gid, modified, xattrs }, file)))
    }

    /// Adds the file or tree that is `name` in `directory`, under the path `top`. With an empty one, it adds a directory's
    /// contents alone. `select` is given each path from the top of the tree.
    pub fn add(
        &mut self,
        directory: BorrowedFd<'_>,
        name: &[u8],
        top: &[u8],
        select: &dyn Fn(&[u8]) -> Selection,
    ) -> Result<()> {
        let mut open = Vec::new();
        match self.describe(directory, name, top.into())?.context("a socket cannot be copied")? {
            (entry @ Entry { kind: Kind::Directory, .. }, Some(fd)) => {
                if !top.is_empty() {
                    self.put(&entry, std::io::empty())?;
                }
                open.push(OpenDirectory::new(fd, Vec::new(), None)?);
            }
            (entry, file) => self.put_file(&entry, file)?,
        }
        while let Some(directory) = open.last_mut() {
            let Some(name) = directory.names.pop() else {
                open.pop();
                continue;
            };
            let path = join(&directory.path, &name);
            self.visit(&mut open, &name, &path, top, select(&path)).with_context(|| shown(&path))?;
        }
        Ok(())
    }

    fn put_file(&mut self, entry: &Entry, file: Option<OwnedFd>) -> Result<()> {
        match file {
            Some(file) => self.put(entry, File::from(file)),
            None => self.put(entry, std::io::empty()),
        }
    }

    fn visit(
        &mut self,
        open: &mut Vec<OpenDirectory>,
        name: &[u8],
        path: &[u8],
        top: &[u8],
        selection: Selection,
    ) -> Result<()> {
        let Some(parent) = open.last().map(|parent| parent.fd.as_fd()) else { return Ok(()) };
        let is_directory = || {
            rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)
                .map(|it| kind_of(&it) == Some(FileKind::Directory))
        };
        if selection == Selection::Excluded || selection == Selection::Searched && !is_directory()? {
            return Ok(());
        }
        let (entry, file) = match self.describe(parent, name, join(top, path)) {
            // A directory is often left out because it is another user's.
            Err(error)
                if selection == Selection::Searched && error.downcast_ref() == Some(&Errno::ACCESS) =>
            {
                return Ok(());
            }
            Ok(None) => return Ok(()),
            Ok(Some(described)) => described,
            Err(error) => return Err(error),
        };
        if selection == Selection::Included {
            for withheld in open.iter_mut().filter_map(|directory| directory.withheld.take()) {
                self.put(&withheld, std::io::empty())?;
            }
        }
        match file {
            Some(fd) if entry.kind == Kind::Directory => {
                if selection == Selection::Included {
                    self.put(&entry, std::io::empty())?;
                }
                open.push(OpenDirectory::new(
                    fd,
                    path.into(),
                    (selection == Selection::Searched).then_some(entry),
                )?);
            }
            file if selection == Selection::Included => self.put_file(&entry, file)?,
            _ => {}
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<W> {
        self.output.write_all(&END)?;
        Ok(self.output.into_inner().map_err(|error| error.into_error())?)
    }
}
