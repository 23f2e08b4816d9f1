//! A copy-on-write layer on disk, for changes that are to be reviewed.
//!
//! The export is a tree of its own that starts as a *stub* of the original's root. A stub directory is empty, and gets
//! a stub for each of the original's entries when it is first entered. A stub file is a hole with the original's size,
//! mode and times: reading it reads the original, and it gets the contents before anything changes it. All that moves
//! is filled first, so a stub always has its original's path. Removal needs no whiteout, a file keeps its identity, and
//! the host needs neither overlayfs nor extended attributes.
//!
//! A stub is marked by a mode bit that means nothing for its kind, and that guests neither see nor set. A journal has the
//! state of each original as the layer took it.

use super::Export;
use super::resolve::{Pinned, join};
use crate::protocol::*;
use crate::wire;
use abi::{errno::*, file::FileKind};
use parking_lot::Mutex;
use ring::digest::{Context, SHA256};
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, Timespec, Timestamps};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;

const CHUNK: usize = 128 << 10;

/// The mode bit that marks a stub of this kind.
pub fn stub_mark(kind: FileKind) -> u32 {
    match kind {
        FileKind::Directory => 0o4000,
        FileKind::Regular => 0o1000,
        _ => 0,
    }
}

pub struct Layer {
    original: Box<Export>,
    /// Held while a stub is filled.
    journal: Mutex<File>,
}

/// An original as the layer took it. The journal is these in frames, and a later one replaces an earlier.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Base {
    pub path: Vec<u8>,
    /// With the kind of file. Zero says that there is none.
    pub mode: u32,
    pub stamp: Stamp,
    /// SHA-256 of the contents or the link's target, if the layer has read them.
    pub digest: Option<Vec<u8>>,
}

/// What differs once a file has been written or replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified: (i64, u32),
    pub changed: (i64, u32),
}

impl Base {
    fn new(path: Vec<u8>, status: &Status, digest: Option<ring::digest::Digest>) -> Self {
        let [modified, changed] = [status.modified, status.changed].map(|time| (time.seconds, time.nanos));
        let stamp = Stamp { inode: status.identity.inode, size: status.size, modified, changed };
        Self { path, mode: status.mode, stamp, digest: digest.map(|digest| digest.as_ref().into()) }
    }

    /// Adds its frame to `journal`.
    pub fn encode(&self, journal: &mut Vec<u8>) -> SysResult<()> {
        let mut frame = Vec::new();
        wire::encode(self, &mut frame)?;
        journal.append(&mut frame);
        Ok(())
    }

    /// Takes the next whole frame from `journal`.
    pub fn decode(journal: &mut &[u8]) -> Option<Self> {
        let (header, rest) = journal.split_first_chunk()?;
        let (body, rest) = rest.split_at_checked(wire::body_length(*header).ok()?)?;
        wire::decode(body).ok().inspect(|_| *journal = rest)
    }
}

fn times_of(status: &Status) -> Timestamps {
    let time = |time: Time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
    Timestamps { last_access: time(status.accessed), last_modification: time(status.modified) }
}

fn append(journal: &mut File, records: &[u8]) -> SysResult<()> {
    let end = journal.seek(SeekFrom::End(0))?;
    // Half a frame would make all later ones unreadable.
    Ok(journal.write_all(records).inspect_err(|_| _ = fs::ftruncate(&*journal, end))?)
}

impl Layer {
    /// `original` is read-only, and `journal` is open for writing.
    pub fn new(original: Export, journal: File) -> Self {
        Self { original: Box::new(original), journal: Mutex::new(journal) }
    }

    pub fn original(&self) -> &Export {
        &self.original
    }

    fn fill_directory(&self, stub: &Pinned, journal: &mut File) -> SysResult<()> {
        // An attempt that was cut short may have left some.
        for (name, status) in stub.entries()? {
            let is_directory = status.kind() == FileKind::Directory;
            fs::unlinkat(
                &stub.fd,
                &name[..],
                if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() },
            )?;
        }
        let original = match self.original.follow(stub.route()) {
            Ok(original) if original.is(FileKind::Directory) => original,
            Ok(_) | Err(ENOENT | ENOTDIR | ELOOP) => return Ok(()),
            Err(error) => return Err(error),
        };
        let mut records = Vec::new();
        for (name, status) in original.entries()? {
            let (name, kind, mut digest) = (&name[..], status.kind(), None);
            let mode = Mode::from_raw_mode(stub.export.permit_mode(status.mode, kind) | stub_mark(kind));
            match kind {
                FileKind::Directory => {
                    fs::mkdirat(&stub.fd, name, mode)?;
                    fs::chmodat(&stub.fd, name, mode, AtFlags::empty())?;
                }
                FileKind::Regular => {
                    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                    fs::ftruncate(fs::openat(&stub.fd, name, flags, mode)?, status.size)?;
                }
                FileKind::Symlink => {
                    let target = fs::readlinkat(&original.fd, name, Vec::new())?;
                    digest = Some(ring::digest::digest(&SHA256, target.as_bytes()));
                    fs::symlinkat(&target, &stub.fd, name)?;
                }
                // It would lead to no host process.
                _ => continue,
            }
            fs::utimensat(&stub.fd, name, &times_of(&status), AtFlags::SYMLINK_NOFOLLOW)?;
            Base::new(join(stub.route(), name), &status, digest).encode(&mut records)?;
        }
        append(journal, &records)?;
        Ok(fs::utimensat(CWD, stub.path(), &times_of(&original.status), AtFlags::empty())?)
    }

    fn fill_file(&self, stub: &Pinned, journal: &mut File) -> SysResult<()> {
        let original = self.original.follow(stub.route())?;
        let (mut from, mut to) = (File::from(original.open(false)?), File::from(stub.open_as_it_is(true)?));
        let (mut buffer, mut digest, mut size) = (vec![0; CHUNK], Context::new(&SHA256), 0);
        fs::ftruncate(&to, 0)?;
        while let count @ 1.. = from.read(&mut buffer)? {
            let chunk = &buffer[..count];
            digest.update(chunk);
            if chunk.iter().any(|byte| *byte != 0) {
                to.seek(SeekFrom::Start(size))?;
                to.write_all(chunk)?;
            }
            size += count as u64;
        }
        fs::ftruncate(&to, size)?;
        let mut record = Vec::new();
        Base::new(stub.route().into(), &original.status, Some(digest.finish())).encode(&mut record)?;
        append(journal, &record)?;
        fs::utimensat(CWD, stub.path(), &times_of(&original.status), AtFlags::empty())?;
        let mode = stub.export.permit_mode(original.status.mode, FileKind::Regular);
        Ok(fs::chmodat(CWD, stub.path(), Mode::from_raw_mode(mode), AtFlags::empty())?)
    }
}

impl<'a> Pinned<'a> {
    /// Its layer, if it was a stub when it was pinned.
    fn stub_of(&self) -> Option<&'a Layer> {
        self.export.layer.as_ref().filter(|_| self.is_stub && self.route.is_some())
    }

    /// Gives a stub what it stands for.
    pub(super) fn fill(&self) -> SysResult<()> {
        let Some(layer) = self.stub_of() else { return Ok(()) };
        let mut journal = layer.journal.lock();
        let (status, is_still_stub) = self.export.marked_status(&self.fd, b"")?;
        if !is_still_stub {
            return Ok(());
        }
        if self.is(FileKind::Regular) {
            return layer.fill_file(self, &mut journal);
        }
        layer.fill_directory(self, &mut journal)?;
        Ok(fs::chmodat(CWD, self.path(), Mode::from_raw_mode(status.mode), AtFlags::empty())?)
    }

    /// Fills it and all below it, before it moves.
    pub(super) fn fill_all(&self) -> SysResult<()> {
        let mut pending = vec![self.route().to_vec()];
        while let Some(path) = pending.pop() {
            let file = self.export.follow(&path)?;
            file.fill()?;
            if file.is(FileKind::Directory) {
                pending.extend(file.entries()?.iter().map(|(name, _)| join(&path, name)));
            }
        }
        Ok(())
    }

    /// Opens the original, if this is a stub.
    pub(super) fn open_original(&self) -> Option<SysResult<OwnedFd>> {
        Some(self.stub_of()?.original.follow(self.route()).and_then(|original| original.open(false)))
    }

    /// The status of the file whose contents it has.
    pub(super) fn original_status(&self) -> SysResult<Status> {
        self.stub_of().map_or(Ok(self.status), |layer| Ok(layer.original.follow(self.route())?.status))
    }
}
