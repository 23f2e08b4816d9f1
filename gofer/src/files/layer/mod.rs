//! A copy-on-write layer on disk, for changes that are to be reviewed.
//!
//! The export is the *upper* tree, which holds only what guests have changed, laid over the host's directory, which is
//! the *lower* one. Directories of the same path are merged, and any other upper entry covers the lower. The journal
//! says which lower entries were removed. So the host needs neither overlayfs nor extended attributes, and nothing here
//! grows with files that guests leave alone.

mod change;
mod journal;
mod originals;

pub use journal::{Base, Record, Records, Stamp};
pub use originals::{GUARDED_PATHS, MOVED_INODES, ORIGINALS, name_of_original};

use super::Export;
use super::handle::{Handle, Side};
use super::inotify_filter::InotifyFilter;
use super::links::Links;
use super::resolve::{PIN, PathFd, join};
use crate::protocol::*;
use abi::{errno::*, file::FileKind};
use journal::Journal;
use parking_lot::{Mutex, RwLock};
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// In a layer's directory: the upper tree,
pub const UPPER: &str = "upper";
/// and where a copy is until it is whole.
pub const WORK: &str = "work";

pub struct Layer {
    original: Box<Export>,
    /// The mount that holds the upper tree and `work`, so that a rename can go from one to the other.
    _mount: OwnedFd,
    work: OwnedFd,
    originals: OwnedFd,
    journal: Mutex<Journal>,
    /// Each lower file as it was when this run first read it. What the guest writes later may stem from that.
    first_reads: Mutex<BTreeMap<Vec<u8>, (u32, Stamp)>>,
    /// The hard links of the lower tree.
    links: Links,
    /// How many copies have reached the upper tree.
    copies: AtomicU64,
    pub(super) inotify_filter: OnceLock<Arc<InotifyFilter>>,
    /// A request that changes anything holds this lock exclusively, since it takes several steps to copy a file.
    request_lock: RwLock<()>,
}

/// `None` for a name that is not there.
fn optional<T>(outcome: SysResult<T>) -> SysResult<Option<T>> {
    match outcome {
        Err(ENOENT) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn pin_entry(directory: BorrowedFd<'_>, name: &[u8]) -> SysResult<Option<OwnedFd>> {
    optional(fs::openat(directory, name, PIN, Mode::empty()).map_err(Errno::from))
}

impl Export {
    /// Lays a layer over this export, which is read-only. `mount` has `UPPER`, `WORK` and `ORIGINALS`, and `journal` is
    /// open for reading and writing.
    pub fn under_layer(self, mount: OwnedFd, journal: std::fs::File) -> SysResult<Self> {
        let open = |name| fs::openat(&mount, name, PIN | OFlags::DIRECTORY, Mode::empty());
        let mut export = Self::new(open(UPPER)?, self.source.clone(), self.public, self.owners);
        let devices = [&export, &self].map(|it| it.host_status(&it.root, b"").map(|it| it.identity.device));
        export.identities = super::identity::Identities::joining(devices[0]?, devices[1]?);
        export.layer = Some(Layer {
            original: Box::new(self),
            work: open(WORK)?,
            originals: open(ORIGINALS)?,
            _mount: mount,
            journal: Mutex::new(Journal::open(journal)?),
            first_reads: Mutex::default(),
            links: Links::default(),
            copies: AtomicU64::new(0),
            inotify_filter: OnceLock::new(),
            request_lock: RwLock::new(()),
        });
        Ok(export)
    }
}

impl Layer {
    pub fn original(&self) -> &Export {
        &self.original
    }

    pub fn work(&self) -> BorrowedFd<'_> {
        self.work.as_fd()
    }

    pub fn originals(&self) -> BorrowedFd<'_> {
        self.originals.as_fd()
    }

    /// To be held for the whole of a request.
    pub(super) fn lock_request(&self, operation: &Operation) -> Option<impl Sized + '_> {
        use Operation::*;
        match operation {
            Inspect { .. } | Watch | Walk { .. } | List { .. } | Open { write: false } | OpenMany(_) => {
                Some(Ok(self.request_lock.read()))
            }
            GetXattr { .. } | ListXattrs | LackXattrs(_) => Some(Ok(self.request_lock.read())),
            Open { .. } | Write { .. } | Create { .. } | Link { .. } | Remove { .. } | Rename { .. } => {
                Some(Err(self.request_lock.write()))
            }
            Change(_) | SetXattr { .. } | RemoveXattr { .. } => Some(Err(self.request_lock.write())),
            // These may take long, and any directory of the layer serves them.
            _ => None,
        }
    }

    pub(super) fn is_removed(&self, path: &[u8]) -> bool {
        self.journal.lock().is_removed(path)
    }

    /// How many names of a lower file no longer lead to it. `status` has the host's numbers.
    pub(super) fn removed_links(&self, status: &FileStat) -> u32 {
        if status.links < 2 || status.kind() == FileKind::Directory {
            return 0;
        }
        let paths = self.journal.lock().paths_of(status.identity.inode);
        let is_link = |path: &&Vec<u8>| {
            self.original.follow(path).is_ok_and(|it| it.status.identity == status.identity)
        };
        paths.iter().filter(is_link).count() as u32
    }

    /// `lower` is asked for only if it can show.
    fn merge<'a>(
        &self,
        export: &'a Export,
        path: Vec<u8>,
        upper: Option<OwnedFd>,
        lower: impl FnOnce() -> SysResult<Option<OwnedFd>>,
    ) -> SysResult<PathFd<'a>> {
        let is_directory =
            |fd: &OwnedFd| export.host_status(fd, b"").map(|it| it.kind() == FileKind::Directory);
        let handle = match upper {
            Some(upper) if is_directory(&upper)? => {
                let lower =
                    lower().or_else(|it| if matches!(it, ENOTDIR | ELOOP) { Ok(None) } else { Err(it) })?;
                Handle::new(upper, Side::Upper { lower: lower.filter(|it| is_directory(it) == Ok(true)) })
            }
            Some(upper) => Handle::new(upper, Side::Upper { lower: None }),
            None if self.is_removed(&path) => return Err(ENOENT),
            None => Handle::new(lower()?.ok_or(ENOENT)?, Side::Lower { copies: self.copies.load(Relaxed) }),
        };
        export.pin(handle, Some(path))
    }

    pub(super) fn root<'a>(&self, export: &'a Export) -> SysResult<PathFd<'a>> {
        let open = |export: &Export| SysResult::Ok(Some(rustix::io::fcntl_dupfd_cloexec(&export.root, 0)?));
        self.merge(export, Vec::new(), open(export)?, || open(&self.original))
    }

    /// For a path whose names are checked, and which the host can take in one call.
    pub(super) fn follow<'a>(&self, export: &'a Export, path: &[u8]) -> SysResult<PathFd<'a>> {
        if (0..path.len()).any(|at| path[at] == b'/' && self.is_removed(&path[..at])) {
            return path.split(|byte| *byte == b'/').try_fold(self.root(export)?, |it, name| it.child(name));
        }
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let open = |it: &Export| {
            optional(fs::openat2(&it.root, path, PIN, Mode::empty(), confined).map_err(Errno::from))
        };
        self.merge(export, path.into(), open(export)?, || open(&self.original))
    }

    pub(super) fn child<'a>(&self, directory: &PathFd<'a>, name: &[u8]) -> SysResult<PathFd<'a>> {
        let open = |side: Option<BorrowedFd<'_>>| side.map_or(Ok(None), |side| pin_entry(side, name));
        let path = join(directory.relative_path(), name);
        self.merge(directory.export, path, open(directory.upper())?, || open(directory.fd.lower()))
    }

    /// Which of a merged directory's two has the entry that shows, if there is one.
    pub(super) fn directory_holding<'d>(
        &self,
        directory: &'d PathFd,
        name: &[u8],
    ) -> SysResult<BorrowedFd<'d>> {
        let Some(lower) = directory.fd.lower() else { return Ok(directory.fd.as_fd()) };
        match directory.upper() {
            Some(upper) if optional(directory.export.host_status(upper, name))?.is_some() => Ok(upper),
            _ if self.is_removed(&join(directory.relative_path(), name)) => Err(ENOENT),
            _ => Ok(lower),
        }
    }

    pub(super) fn note_read(&self, file: &PathFd) {
        if file.upper().is_none() {
            let state = (file.status.mode, self.stamp(file));
            self.first_reads.lock().entry(file.relative_path().into()).or_insert(state);
        }
    }

    /// The stamp of a lower file, with the inode number that the host knows it by.
    fn stamp(&self, file: &PathFd) -> Stamp {
        Stamp::of(&self.original.host_status(&file.fd, b"").unwrap_or(file.status))
    }

    pub(super) fn sync(&self) -> SysResult<()> {
        let journal = self.journal.lock().duplicate()?;
        Ok(fs::fsync(journal)?)
    }
}

/// Adds to the status of an upper directory what the lower one contributes.
pub(super) fn merge_status(upper: &mut FileStat, lower: &FileStat) {
    let order = |time: Time| (time.seconds, time.nanos);
    if order(lower.changed) > order(upper.changed) {
        (upper.modified, upper.changed) = (lower.modified, lower.changed);
    }
    (upper.size, upper.blocks) = (upper.size.max(lower.size), upper.blocks.max(lower.blocks));
    // As on overlayfs, this says that the number of subdirectories is unknown.
    upper.links = upper.links.min(1);
}

impl<'a> PathFd<'a> {
    /// The layer through which this file was found.
    pub(super) fn layer(&self) -> Option<&'a Layer> {
        self.export.layer.as_ref().filter(|_| !matches!(self.fd.side, Side::Plain))
    }

    /// `None` while a layer has only the host's file.
    pub(super) fn upper(&self) -> Option<BorrowedFd<'_>> {
        if let (Side::Lower { copies }, Some(layer)) = (&self.fd.side, self.layer())
            && self.fd.is_lower()
            && *copies != layer.copies.load(Relaxed)
            && let Ok(now) = self.export.follow(self.relative_path())
            && !now.fd.is_lower()
            && now.kind() == self.kind()
        {
            // The request has already copied the file up through another handle.
            self.fd.replace(now.fd.into());
        }
        (!self.fd.is_lower()).then(|| self.fd.as_fd())
    }
}
