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
use std::collections::{BTreeMap, BTreeSet};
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

/// An original as the layer took it. The journal is these in frames.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Base {
    pub path: Vec<u8>,
    /// With the kind of file. Zero takes back the path's earlier records.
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

impl Stamp {
    fn of(status: &Status) -> Self {
        let [modified, changed] = [status.modified, status.changed].map(|time| (time.seconds, time.nanos));
        Self { inode: status.identity.inode, size: status.size, modified, changed }
    }
}

impl Base {
    fn new(path: Vec<u8>, status: &Status, digest: Option<ring::digest::Digest>) -> Self {
        Self {
            path,
            mode: status.mode,
            stamp: Stamp::of(status),
            digest: digest.map(|digest| digest.as_ref().into()),
        }
    }

    pub fn absent(path: Vec<u8>) -> Self {
        Self { path, mode: 0, stamp: Stamp::default(), digest: None }
    }

    /// Adds its frame to `journal`.
    pub fn encode(&self, journal: &mut Vec<u8>) -> SysResult<()> {
        let mut frame = Vec::new();
        wire::encode(self, &mut frame)?;
        journal.append(&mut frame);
        Ok(())
    }

    /// Takes every whole frame from `journal`, and gives each path's record. A file that the host changed between its
    /// stub and its copy keeps its first, since the guest may have read it then.
    pub fn latest(journal: &mut &[u8]) -> BTreeMap<Vec<u8>, Self> {
        let mut bases = BTreeMap::<_, Self>::new();
        while let Some(base) = Self::decode(journal) {
            if base.mode == 0 {
                bases.remove(&base.path);
            } else if bases.get(&base.path).is_none_or(|known| known.stamp == base.stamp) {
                bases.insert(base.path.clone(), base);
            }
        }
        bases
    }

    fn decode(journal: &mut &[u8]) -> Option<Self> {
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

/// Makes a stub in `directory` for an entry of `original`, and adds its record.
fn make_stub(
    directory: &Pinned,
    original: &Pinned,
    name: &[u8],
    status: &Status,
    records: &mut Vec<u8>,
) -> SysResult<()> {
    let (kind, mut digest) = (status.kind(), None);
    let mode = Mode::from_raw_mode(directory.export.permit_mode(status.mode, kind) | stub_mark(kind));
    match kind {
        FileKind::Directory => {
            fs::mkdirat(&directory.fd, name, mode)?;
            fs::chmodat(&directory.fd, name, mode, AtFlags::empty())?;
        }
        FileKind::Regular => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            fs::ftruncate(fs::openat(&directory.fd, name, flags, mode)?, status.size)?;
        }
        FileKind::Symlink => {
            let target = fs::readlinkat(&original.fd, name, Vec::new())?;
            digest = Some(ring::digest::digest(&SHA256, target.as_bytes()));
            fs::symlinkat(&target, &directory.fd, name)?;
        }
        // It would lead to no host process.
        _ => return Ok(()),
    }
    fs::utimensat(&directory.fd, name, &times_of(status), AtFlags::SYMLINK_NOFOLLOW)?;
    Base::new(join(directory.route(), name), status, digest).encode(records)
}

impl Layer {
    /// `original` is read-only, and `journal` is open for reading and writing.
    pub fn new(original: Export, journal: File) -> Self {
        Self { original: Box::new(original), journal: Mutex::new(journal) }
    }

    pub fn original(&self) -> &Export {
        &self.original
    }

    /// `None` if the host has no such directory.
    fn original_directory(&self, path: &[u8]) -> SysResult<Option<Pinned<'_>>> {
        match self.original.follow(path) {
            Err(ENOENT | ENOTDIR | ELOOP) => Ok(None),
            original => Ok(Some(original?).filter(|original| original.is(FileKind::Directory))),
        }
    }

    fn fill_directory(&self, stub: &Pinned, journal: &mut File) -> SysResult<()> {
        // An attempt that was cut short may have left some.
        for (name, status) in stub.entries()? {
            stub.remove(&name, status.kind() == FileKind::Directory)?;
        }
        let Some(original) = self.original_directory(stub.route())? else { return Ok(()) };
        let mut records = Vec::new();
        for (name, status) in original.entries()? {
            make_stub(stub, &original, &name, &status, &mut records)?;
        }
        append(journal, &records)?;
        Ok(fs::utimensat(CWD, stub.path(), &times_of(&original.status), AtFlags::empty())?)
    }

    /// Brings what earlier guests left alone up to date with the host. `export` is this layer's.
    pub(super) fn refresh(&self, export: &Export) -> SysResult<()> {
        let (mut journal, mut frames) = (self.journal.lock(), Vec::new());
        journal.read_to_end(&mut frames)?;
        let bases = Base::latest(&mut &frames[..]);
        let mut pending = Vec::from_iter((!export.marked_status(&export.root, b"")?.1).then(Vec::new));
        while let Some(path) = pending.pop() {
            let (directory, original) = (export.follow(&path)?, self.original_directory(&path)?);
            let entries = original.as_ref().map(Pinned::entries).transpose()?;
            let (mut wanted, mut records) = (BTreeMap::from_iter(entries.unwrap_or_default()), Vec::new());
            let mut outdated = BTreeSet::new();
            for (name, own) in directory.entries()? {
                let (path, now) = (join(&path, &name), wanted.get(&name));
                let (is_stub, is_directory) =
                    (export.marked_status(&directory.fd, &name)?.1, own.kind() == FileKind::Directory);
                let is_current = now.zip(bases.get(&path)).is_some_and(|(now, base)| {
                    now.mode == base.mode && (is_directory || Stamp::of(now) == base.stamp)
                });
                if is_stub && !is_current && directory.remove(&name, is_directory).is_ok() {
                    Base::absent(path).encode(&mut records)?;
                    outdated.insert(name);
                } else {
                    pending.extend((is_directory && !is_stub).then_some(path));
                    wanted.remove(&name);
                }
            }
            // Any other that the layer once had, a guest removed.
            wanted.retain(|name, _| outdated.contains(name) || !bases.contains_key(&join(&path, name)));
            for (original, (name, status)) in original.iter().cycle().zip(&wanted) {
                make_stub(&directory, original, name, status, &mut records)?;
            }
            append(&mut journal, &records)?;
        }
        Ok(())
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
        let layer = self.stub_of()?;
        Some(layer.original.follow(self.route()).and_then(|original| {
            // The host has changed it, and a reader must not be told another size than it finds.
            if (original.status.size, original.status.modified) != (self.status.size, self.status.modified) {
                let _filling = layer.journal.lock();
                if self.export.marked_status(&self.fd, b"")?.1 {
                    fs::ftruncate(self.open_as_it_is(true)?, original.status.size)?;
                    fs::utimensat(CWD, self.path(), &times_of(&original.status), AtFlags::empty())?;
                }
            }
            original.open(false)
        }))
    }

    /// The status of the file whose contents it has.
    pub(super) fn original_status(&self) -> SysResult<Status> {
        self.stub_of().map_or(Ok(self.status), |layer| Ok(layer.original.follow(self.route())?.status))
    }
}
