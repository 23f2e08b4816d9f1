//! An overlay on a host directory: private entries replace some of the host's, and whiteouts hide others.
//!
//! If the host changes an entry that is overlaid, the guest sees the host's again.

use super::scope::Scope;
use super::{FileId, Git};
use crate::files::resolve::{PathFd, join, split};
use crate::files::{Export, Server};
use crate::git::layout::Class;
use crate::protocol::{FileStat, MAX_PATH, Time};
use abi::{errno::*, file::FileKind};
use rustix::fs::{self, Mode, OFlags};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The memory that all overlay entries may take.
const MAX_BYTES: usize = 128 << 20;
const ENTRY_OVERHEAD: usize = 160;

/// The attributes that change when a file is written or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Version(u64, u32, u64, Time);

impl Version {
    pub fn of(status: &FileStat) -> Self {
        Self(status.identity.inode, status.mode, status.size, status.modified)
    }
}

/// A private entry or a whiteout, which the guest sees in place of the host's entry.
#[derive(Clone)]
pub struct OverlayEntry {
    /// The version of the host's entry, if there is one.
    pub host: Option<Version>,
    /// Otherwise the guest has a private entry.
    pub is_whiteout: bool,
    /// What a private file of settings held when it was last published to the host.
    pub published: Arc<[u8]>,
    /// The version of the entry that the last check after a command has handled.
    pub checked_version: Option<Version>,
}

impl OverlayEntry {
    pub fn new(host: Option<&FileStat>, is_whiteout: bool) -> Self {
        Self { host: host.map(Version::of), is_whiteout, published: Arc::default(), checked_version: None }
    }

    fn cost(&self, name: &[u8]) -> usize {
        ENTRY_OVERHEAD + name.len() + self.published.len()
    }
}

pub struct Overlay {
    /// The name of this overlay's directory in the tmpfs.
    number: u64,
    /// Where the host's directory was last seen.
    pub path: Vec<u8>,
    pub entries: BTreeMap<Vec<u8>, OverlayEntry>,
}

#[derive(Default)]
pub struct Overlays {
    /// By the number of the export, and the host's directory.
    pub all: BTreeMap<(usize, FileId), Overlay>,
    bytes: usize,
}

/// A host directory under the git guard, with what is needed to classify its entries and to find their overlay.
pub struct GuardedDirectory<'a, 'd> {
    pub(super) server: &'a Server,
    pub(super) git: &'a Git,
    /// The host's directory.
    pub(super) directory: &'d PathFd<'a>,
    pub(super) scope: Arc<Scope>,
}

impl Server {
    pub(super) fn number_of(&self, export: &Export) -> usize {
        self.exports.iter().position(|known| std::ptr::eq(known, export)).unwrap_or_default()
    }

    /// `None` where git is not guarded, and in a private directory.
    pub(in crate::files) fn guarded_directory<'a, 'd>(
        &'a self,
        directory: &'d PathFd<'a>,
    ) -> SysResult<Option<GuardedDirectory<'a, 'd>>> {
        let is_guarded = directory.export.guards_git && directory.is(FileKind::Directory);
        match &self.policy.git {
            Some(git) if is_guarded && !self.is_private(directory.status.identity.device) => {
                Ok(Some(GuardedDirectory {
                    server: self,
                    git,
                    directory,
                    scope: self.scope_of(git, directory)?,
                }))
            }
            _ => Ok(None),
        }
    }

    /// The directory that has the guest's entry, if that is not `directory`. `ENOENT` if the guest has none.
    pub(in crate::files) fn directory_holding<'a>(
        &'a self,
        directory: &PathFd<'a>,
        name: &[u8],
    ) -> SysResult<Option<PathFd<'a>>> {
        self.guarded_directory(directory)?.map_or(Ok(None), |guarded_dir| guarded_dir.directory_holding(name))
    }

    /// The guest's entry.
    pub(in crate::files) fn child<'a>(
        &'a self,
        directory: &PathFd<'a>,
        name: &[u8],
    ) -> SysResult<PathFd<'a>> {
        self.directory_holding(directory, name)?.as_ref().unwrap_or(directory).child(name)
    }

    /// Follows a path that may lead to a private file.
    pub(in crate::files) fn follow<'a>(&'a self, export: &'a Export, path: &[u8]) -> SysResult<PathFd<'a>> {
        if path.len() > MAX_PATH {
            return Err(ENAMETOOLONG);
        }
        let (above, name) = split(path);
        let names = above.split(|byte| *byte == b'/').filter(|_| !above.is_empty());
        let step = |directory, name| self.child(&directory, name);
        // Most private files lie directly over a directory of the host's.
        let direct = export.follow(above).and_then(|directory| self.child(&directory, name));
        direct.or_else(|_| names.chain([name]).try_fold(export.open_root()?, step))
    }
}

impl<'a> GuardedDirectory<'a, '_> {
    fn key(&self) -> (usize, FileId) {
        (self.server.number_of(self.directory.export), FileId::of(&self.directory.status))
    }

    fn with_overlay<T>(&self, work: impl FnOnce(&mut Overlay, &mut usize) -> SysResult<T>) -> SysResult<T> {
        let Overlays { all, bytes } = &mut *self.git.overlays.lock();
        let path = self.directory.relative_path();
        if *bytes > MAX_BYTES && !all.contains_key(&self.key()) {
            return Err(ENOSPC);
        }
        let overlay = all.entry(self.key()).or_insert_with(|| {
            *bytes += ENTRY_OVERHEAD + path.len();
            Overlay { number: self.git.number(), path: Vec::new(), entries: BTreeMap::new() }
        });
        *bytes = (*bytes + path.len()).saturating_sub(overlay.path.len());
        overlay.path = path.into();
        work(overlay, bytes)
    }

    /// The tmpfs directory that holds this directory's private entries.
    pub(super) fn upper(&self) -> SysResult<PathFd<'a>> {
        let name = self.with_overlay(|overlay, _| Ok(overlay.number.to_string()))?;
        let open = || fs::openat(&self.git.tmpfs, &name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let fd = open().or_else(|_| match fs::mkdirat(&self.git.tmpfs, &name, Mode::RWXU) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => open(),
            Err(error) => Err(error),
        });
        self.directory.export.pin(fd?, Some(self.directory.relative_path().into()))
    }

    pub(super) fn overlay_entry(&self, name: &[u8]) -> Option<OverlayEntry> {
        self.git.overlays.lock().all.get(&self.key())?.entries.get(name).cloned()
    }

    pub(super) fn has_overlay_entries(&self) -> bool {
        self.git.overlays.lock().all.get(&self.key()).is_some_and(|overlay| !overlay.entries.is_empty())
    }

    pub(super) fn set_overlay_entry(&self, name: &[u8], overlay_entry: OverlayEntry) -> SysResult<()> {
        self.with_overlay(|overlay, bytes| {
            if *bytes > MAX_BYTES {
                return Err(ENOSPC);
            }
            *bytes += overlay_entry.cost(name);
            *bytes -= overlay.entries.insert(name.into(), overlay_entry).map_or(0, |old| old.cost(name));
            Ok(())
        })
    }

    /// Gives the guest a private file in place of the host's entry.
    pub(super) fn overlay_with(&self, name: &[u8], contents: &[u8], model: &FileStat) -> SysResult<()> {
        self.git.install(&self.upper()?, name, contents, model)?;
        self.set_overlay_entry(name, OverlayEntry::new(self.directory.status_of(name)?.as_ref(), false))
    }

    /// Shows the host's entry again, and returns whether it was covered. Any private file is deleted.
    pub(super) fn uncover(&self, name: &[u8]) -> bool {
        let mut overlays = self.git.overlays.lock();
        let Some(old) = overlays.all.get_mut(&self.key()).and_then(|it| it.entries.remove(name)) else {
            return false;
        };
        overlays.bytes -= old.cost(name);
        drop(overlays);
        if !old.is_whiteout {
            let _ = self
                .upper()
                .and_then(|upper| upper.remove(name, false).or_else(|_| upper.remove(name, true)));
        }
        true
    }

    /// Drops the overlay of a directory that was removed from the host.
    pub(super) fn drop_overlay(&self) {
        let mut overlays = self.git.overlays.lock();
        if let Some(overlay) = overlays.all.remove(&self.key()) {
            let bytes: usize =
                overlay.entries.iter().map(|(name, overlay_entry)| overlay_entry.cost(name)).sum();
            overlays.bytes = overlays.bytes.saturating_sub(bytes + ENTRY_OVERHEAD + overlay.path.len());
            let _ = fs::unlinkat(&self.git.tmpfs, overlay.number.to_string(), fs::AtFlags::REMOVEDIR);
        }
    }

    /// For a directory that has moved from `name` to the path `to`.
    pub(super) fn note_move(&self, name: &[u8], to: &[u8]) {
        let (export, from) = (self.directory.export, join(self.directory.relative_path(), name));
        [&from[..], to].iter().for_each(|path| self.git.forget_scopes(export, path));
        for (_, overlay) in self.git.overlays.lock().all.iter_mut().filter(|(key, _)| key.0 == self.key().0) {
            if let Some(rest @ ([] | [b'/', ..])) = overlay.path.strip_prefix(&from[..]) {
                overlay.path = [to, rest].concat();
            }
        }
    }

    /// The host's entry, unless guests may not know of it.
    pub(super) fn host_entry(&self, name: &[u8]) -> SysResult<Option<(FileStat, Class)>> {
        let entry = self.directory.status_of(name)?.map(|status| (status, self.class(name, status.kind())));
        Ok(entry.filter(|(_, class)| *class != Class::Invisible))
    }

    /// Whether the guest sees the host's entry of this name, with no need to look at that.
    pub(in crate::files) fn is_transparent(&self, name: &[u8]) -> bool {
        self.scope.is_plain()
            && self.class(name, FileKind::Directory) != Class::Invisible
            && !self.has_overlay_entries()
    }

    /// As `Server::directory_holding`.
    pub(in crate::files) fn directory_holding(&self, name: &[u8]) -> SysResult<Option<PathFd<'a>>> {
        if self.is_transparent(name) {
            return Ok(None);
        }
        // Two lookups of one file must not each make a copy.
        let _copying = self.git.copying.lock();
        let host = self.host_entry(name)?;
        match self.overlay_entry(name) {
            Some(overlay_entry) if overlay_entry.host != host.map(|(status, _)| Version::of(&status)) => {
                _ = self.uncover(name)
            }
            Some(OverlayEntry { is_whiteout: true, .. }) => return Err(ENOENT),
            Some(_) => return self.upper().map(Some),
            None => {}
        }
        let (status, class) = host.ok_or(ENOENT)?;
        if status.kind() == FileKind::Regular && self.copy_up(name, class)? {
            self.upper().map(Some)
        } else {
            Ok(None)
        }
    }

    /// The names of the private entries that cover none of the host's.
    pub(in crate::files) fn private_names(&self) -> Vec<Vec<u8>> {
        let overlays = self.git.overlays.lock();
        let entries = overlays.all.get(&self.key()).into_iter().flat_map(|overlay| &overlay.entries);
        entries
            .filter(|(_, overlay_entry)| overlay_entry.host.is_none() && !overlay_entry.is_whiteout)
            .map(|it| it.0.clone())
            .collect()
    }

    /// Whether the guest has an entry, and the host one of that name that the guest may know of.
    pub(in crate::files) fn listed_directory_holding(&self, name: &[u8]) -> SysResult<Option<PathFd<'a>>> {
        let directory_holding = self.directory_holding(name)?;
        if directory_holding.is_some()
            && self.overlay_entry(name).is_some_and(|overlay_entry| overlay_entry.host.is_none())
        {
            Err(ENOENT)
        } else {
            Ok(directory_holding)
        }
    }

    pub(super) fn is_empty(&self) -> SysResult<bool> {
        let is_shown = |name: &[u8]| !matches!(self.directory_holding(name), Err(ENOENT));
        Ok(!self.directory.entries()?.iter().any(|(name, _)| is_shown(name))
            && self.private_names().is_empty())
    }
}
