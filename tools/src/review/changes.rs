//! What a guest changed, from three states of each path: as it was at copy-up, as the layer has it, and as the
//! host has it now.
//!
//! Whatever the host already has as the layer does is no change. That is why an `apply` can simply be run again.

use super::Review;
use super::times::Time;
use super::tree::{Entry, Tree, ancestors, kind_of, significant_mode};
use abi::file::FileKind;
use anyhow::{Context, Result};
use gofer::Xattrs;
use gofer::layer::{Base, Records};
use std::collections::{BTreeMap, BTreeSet};
use std::io;

/// A change to a regular file or a symbolic link. Directories have lists of their own in `Changes`.
#[derive(Clone)]
pub struct Change {
    pub path: Vec<u8>,
    /// The file as the host has it now.
    pub old: Option<Entry>,
    pub new: Option<Entry>,
    /// The host changed the file too, or has another entry that blocks its path.
    pub is_conflict: bool,
}

/// A change to a directory's own mode or extended attributes.
pub struct Attributes {
    pub path: Vec<u8>,
    /// Before and after.
    pub mode: Option<[u32; 2]>,
    /// All of the extended attributes that the directory is to have.
    pub xattrs: Option<Xattrs>,
}

pub struct Changes {
    pub host: Tree,
    /// The upper tree. Where it has no entry the guest saw the host's, unless `records` says that it was removed.
    pub layer: Tree,
    pub records: Records,
    /// In the order of their paths, as the other lists are.
    pub files: Vec<Change>,
    /// Files of which only the time or the extended attributes change.
    pub metadata_only: Vec<Change>,
    pub changed_directories: Vec<Attributes>,
    pub(super) directory_times: Vec<(Vec<u8>, Time)>,
    /// By inode number, the layer's files with several names that the host has already, each with such a name.
    pub(super) linked: BTreeMap<u64, Vec<u8>>,
    /// The directories to create, each with its mode.
    pub new_directories: Vec<(Vec<u8>, u32)>,
    pub removed_directories: Vec<Vec<u8>>,
    /// What was changed but is never applied: FIFOs and sockets.
    pub left_out: BTreeSet<Vec<u8>>,
}

fn is_file(mode: u32) -> bool {
    matches!(kind_of(mode), FileKind::Regular | FileKind::Symlink)
}

impl Review {
    /// The review's changes, except those in git directories, which `imports` returns.
    pub fn changes(&self) -> Result<Changes> {
        self.changes_in(|path| super::git::dot_git_of(path).is_none())
    }

    pub(super) fn no_changes(&self) -> Result<Changes> {
        Ok(Changes {
            host: Tree::open(self.workspace())?,
            layer: Tree::open(&self.upper())?,
            records: self.records()?.0,
            files: Vec::new(),
            metadata_only: Vec::new(),
            changed_directories: Vec::new(),
            directory_times: Vec::new(),
            linked: BTreeMap::new(),
            new_directories: Vec::new(),
            removed_directories: Vec::new(),
            left_out: BTreeSet::new(),
        })
    }

    pub(super) fn changes_in(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Result<Changes> {
        let mut changes = self.no_changes()?;
        let (present, records) =
            (changes.layer.all().context("cannot read the review")?, changes.records.clone());
        let removed = records.iter().filter(|(_, record)| record.is_removed).map(|(path, _)| path);
        for path in removed.chain(present.keys()).filter(|path| is_wanted(path)).collect::<BTreeSet<_>>() {
            let context = || format!("cannot compare {}", String::from_utf8_lossy(path));
            let base = records.get(path).and_then(|record| record.base.as_ref());
            changes.compare(path, base, present.get(path)).with_context(context)?;
        }
        changes.keep_nonempty_directories()?;
        changes.find_obstacles()?;
        Ok(changes)
    }
}

impl Changes {
    fn base_xattrs(&self, path: &[u8]) -> Xattrs {
        self.records
            .get(path)
            .and_then(|record| Some(record.base.as_ref()?.xattrs.clone()))
            .unwrap_or_default()
    }

    pub(super) fn changes_xattrs(&self, path: &[u8], new: &Entry) -> io::Result<bool> {
        Ok(self.layer.xattrs(path, new)? != self.base_xattrs(path))
    }

    /// The host's extended attributes, with the guest's changes applied.
    pub(super) fn merged_xattrs(&self, path: &[u8], old: Option<&Entry>, new: &Entry) -> io::Result<Xattrs> {
        let (base, own) = (self.base_xattrs(path), self.layer.xattrs(path, new)?);
        let Some(old) = old else { return Ok(own) };
        let mut merged = match self.host.xattrs(path, old) {
            // A user can replace a file without the right to read it.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Xattrs::new(),
            merged => merged?,
        };
        merged.retain(|name, _| own.contains_key(name) || !base.contains_key(name));
        merged.extend(own.into_iter().filter(|(name, value)| base.get(name) != Some(value)));
        Ok(merged)
    }

    /// Compares a directory of the layer. `base` and `now` must be directories too, if they exist.
    fn compare_directory(
        &mut self,
        path: &[u8],
        base: Option<&Base>,
        new: &Entry,
        now: Option<Entry>,
    ) -> io::Result<()> {
        if base.is_some() && now.is_none() {
            return Ok(());
        }
        // The host keeps each bit that the guest left alone, and others do not get to write.
        let mode = base.zip(now).map(|(base, now)| {
            let changed = (base.mode ^ new.mode) & 0o1777 & !(new.mode & 0o2);
            [now.mode, now.mode & !changed | new.mode & changed].map(|mode| mode & 0o7777)
        });
        let (mode, mut xattrs) = (mode.filter(|[old, new]| old != new), None);
        if self.changes_xattrs(path, new)? {
            let current = now.map(|now| self.host.xattrs(path, &now)).transpose()?;
            xattrs =
                Some(self.merged_xattrs(path, now.as_ref(), new)?).filter(|it| Some(it) != current.as_ref());
        }
        if mode.is_some() || xattrs.is_some() {
            self.changed_directories.push(Attributes { path: path.into(), mode, xattrs });
        }
        if base.map(|base| base.stamp.modified) == now.map(|now| now.stamp.modified) {
            self.directory_times.push((path.into(), new.stamp.modified));
        }
        Ok(())
    }

    /// Compares the time, attributes and links of a file whose mode and contents need no writing. `is_alike` says that
    /// those are known to equal the host's.
    fn compare_attributes(
        &mut self,
        path: &[u8],
        base: Option<&Base>,
        [old, new]: [Entry; 2],
        is_alike: bool,
    ) -> io::Result<()> {
        // If the host has changed the file since, that wins over the guest's change of its time or attributes.
        let is_untouched = base.is_some_and(|base| old.is_untouched_since(base));
        if is_untouched && (old.stamp.modified != new.stamp.modified || self.changes_xattrs(path, &new)?) {
            self.metadata_only.push(Change {
                path: path.into(),
                old: Some(old),
                new: Some(new),
                is_conflict: false,
            });
        } else if new.links > 1 && (is_untouched || is_alike) {
            self.linked.insert(new.stamp.inode, path.into());
        }
        Ok(())
    }

    fn compare(&mut self, path: &[u8], base: Option<&Base>, new: Option<&Entry>) -> io::Result<()> {
        let is_directory = |mode: Option<u32>| mode.is_some_and(|mode| kind_of(mode) == FileKind::Directory);
        let (was_directory, will_be_directory) =
            (is_directory(base.map(|it| it.mode)), is_directory(new.map(|it| it.mode)));
        let (base_file, new_file) = (base.filter(|it| is_file(it.mode)), new.filter(|it| is_file(it.mode)));
        let is_unchanged = match (base_file, new_file) {
            (Some(base), Some(new)) => self.layer.matches_base(path, new, base)?,
            _ => was_directory && will_be_directory || base.is_none() && new.is_none(),
        };
        let now = self.host.entry(path)?;
        let old = now.filter(Entry::is_file);
        if let Some(new) = new.filter(|_| will_be_directory) {
            let now = now.filter(|now| now.kind() == FileKind::Directory);
            self.compare_directory(path, base.filter(|_| was_directory), new, now)?;
        }
        if is_unchanged {
            let files = old.zip(new_file);
            return files
                .map_or(Ok(()), |(old, new)| self.compare_attributes(path, base, [old, *new], false));
        }
        match (new, is_directory(now.map(|it| it.mode))) {
            (Some(new), false) if will_be_directory => self.new_directories.push((path.into(), new.mode)),
            (_, true) if was_directory => self.removed_directories.push(path.into()),
            _ => {}
        }
        let is_special = |mode: u32| !is_file(mode) && !is_directory(Some(mode));
        self.left_out.extend(
            new.map(|it| it.mode)
                .or(base.map(|it| it.mode))
                .filter(|it| is_special(*it))
                .map(|_| path.into()),
        );
        let is_applied = match (&old, new_file) {
            (Some(old), Some(new)) => {
                (significant_mode(old.mode), old.stamp.size) == (significant_mode(new.mode), new.stamp.size)
                    && self.host.digest(path, old)? == self.layer.digest(path, new)?
            }
            (old, new) => new.is_none() && (old.is_none() || base_file.is_none()),
        };
        if !is_applied {
            let is_conflict = match (base_file, &old) {
                (Some(base), Some(old)) => {
                    !old.is_untouched_since(base) && !self.host.matches_base(path, old, base)?
                }
                (base, old) => base.is_some() || old.is_some(),
            };
            self.files.push(Change { path: path.into(), old, new: new_file.copied(), is_conflict });
        } else if let Some((old, new)) = old.zip(new_file) {
            self.compare_attributes(path, base, [old, *new], true)?;
        }
        Ok(())
    }

    /// A removed directory stays if it holds anything that stays.
    fn keep_nonempty_directories(&mut self) -> io::Result<()> {
        let removals = self.files.iter().filter(|change| change.new.is_none());
        let mut going: BTreeSet<_> = removals.map(|change| &change.path[..]).collect();
        for path in self.removed_directories.iter().rev() {
            if self.host.list(path)?.iter().all(|(entry, _)| going.contains(&entry[..])) {
                going.insert(path);
            }
        }
        let kept = self.removed_directories.iter().filter(|path| going.contains(&path[..]));
        self.removed_directories = kept.cloned().collect();
        Ok(())
    }

    /// Marks as conflicts the new files whose paths a host entry blocks, even once the removals are done.
    fn find_obstacles(&mut self) -> io::Result<()> {
        let removals = self.files.iter().filter(|change| change.new.is_none()).map(|change| &change.path);
        let removed: BTreeSet<_> = removals.chain(&self.removed_directories).cloned().collect();
        for change in self.files.iter_mut().filter(|change| change.old.is_none()) {
            for above in ancestors(&change.path).filter(|above| !removed.contains(*above)) {
                change.is_conflict |=
                    self.host.entry(above)?.is_some_and(|it| it.kind() != FileKind::Directory);
            }
            let mut in_its_place =
                Vec::from_iter(self.host.entry(&change.path)?.map(|it| (change.path.clone(), it)));
            while let Some((path, entry)) = in_its_place.pop().filter(|_| !change.is_conflict) {
                change.is_conflict = !removed.contains(&path);
                if entry.kind() == FileKind::Directory {
                    in_its_place.extend(self.host.list(&path)?);
                }
            }
        }
        Ok(())
    }

    /// Keeps only what is at or below these paths.
    pub fn narrow(&mut self, paths: &[Vec<u8>]) -> Result<()> {
        let covers =
            |top: &[u8], path: &[u8]| top.is_empty() || top == path || ancestors(path).any(|it| it == top);
        for top in paths {
            let mut all =
                self.files.iter().map(|it| &it.path).chain(self.new_directories.iter().map(|it| &it.0));
            // A path that has been applied already has no change either, and naming it again is no mistake.
            let is_known = all.any(|path| covers(top, path))
                || self.removed_directories.contains(top)
                || self.layer.entry(top)?.is_some()
                || self.host.entry(top)?.is_some();
            if !is_known {
                log::warn!("no change waits at {}", String::from_utf8_lossy(top));
            }
        }
        let is_chosen = |path: &[u8]| paths.iter().any(|top| covers(top, path));
        // The removal of a file that a directory replaces is applied together with that directory's contents.
        let is_in_the_way = |path: &[u8]| paths.iter().any(|top| covers(path, top));
        self.files.retain(|it| is_chosen(&it.path) || it.new.is_none() && is_in_the_way(&it.path));
        self.new_directories.retain(|(path, _)| is_chosen(path) || is_in_the_way(path));
        self.removed_directories.retain(|path| is_chosen(path));
        self.metadata_only.retain(|it| is_chosen(&it.path));
        self.changed_directories.retain(|it| is_chosen(&it.path));
        self.directory_times.retain(|(path, _)| is_chosen(path));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.new_directories.is_empty() && self.removed_directories.is_empty()
    }
}
