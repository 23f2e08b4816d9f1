//! What a guest changed, from three states of each path: as the layer took it, as the layer has it, and as the
//! host has it now.
//!
//! Whatever the host already has as the layer does is no change. That is why an `apply` can simply be run again.

use super::Review;
use super::tree::{Entry, Tree, ancestors, kind_of, split};
use abi::file::FileKind;
use anyhow::{Context, Result};
use gofer::layer::Base;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

/// Of a regular file or a symbolic link. A directory is there for the files in it.
pub struct Change {
    pub path: Vec<u8>,
    /// On the host now.
    pub old: Option<Entry>,
    pub new: Option<Entry>,
    /// The host changed it too, or has something in its way.
    pub is_conflict: bool,
}

pub struct Changes {
    pub host: Tree,
    pub layer: Tree,
    /// In the order of their paths, as the next two are.
    pub files: Vec<Change>,
    /// Each with its mode.
    pub new_directories: Vec<(Vec<u8>, u32)>,
    pub removed_directories: Vec<Vec<u8>>,
    /// What was changed but is never applied: `.git` directories, FIFOs and sockets.
    pub left_out: BTreeSet<Vec<u8>>,
}

fn is_file(mode: u32) -> bool {
    matches!(kind_of(mode), FileKind::Regular | FileKind::Symlink)
}

/// Kind and permissions, without the bits that a layer drops.
pub fn essence(mode: u32) -> u32 {
    mode & !0o7000
}

/// The `.git` that it is or lies in.
fn repository_of(path: &[u8]) -> Option<&[u8]> {
    [path]
        .into_iter()
        .chain(ancestors(path))
        .filter(|path| split(path).1.eq_ignore_ascii_case(b".git"))
        .last()
}

/// Whether the file has what the layer took.
fn is_as_taken(tree: &Tree, entry: &Entry, base: &Base) -> io::Result<bool> {
    let is_alike = essence(entry.mode) == essence(base.mode) && entry.stamp.size == base.stamp.size;
    Ok(is_alike && base.digest.is_some() && Some(tree.digest(&base.path, entry)?) == base.digest)
}

impl Review {
    pub fn changes(&self) -> Result<Changes> {
        let (host, layer) = (Tree::open(self.workspace())?, Tree::open(&self.tree())?);
        let (mut present, mut pending) = (BTreeMap::new(), Vec::new());
        let is_untouched = layer.entry(b"")?.is_some_and(|root| root.is_stub());
        pending.extend((!is_untouched).then(Vec::new));
        while let Some(directory) = pending.pop() {
            for (path, entry) in layer.list(&directory).context("cannot read the review")? {
                pending
                    .extend((entry.kind() == FileKind::Directory && !entry.is_stub()).then(|| path.clone()));
                present.insert(path, entry);
            }
        }
        let bases = if is_untouched { BTreeMap::new() } else { self.bases()?.0 };
        let mut changes = Changes {
            host,
            layer,
            files: Vec::new(),
            new_directories: Vec::new(),
            removed_directories: Vec::new(),
            left_out: BTreeSet::new(),
        };
        let is_stub = |path: &[u8]| present.get(path).is_some_and(Entry::is_stub);
        for path in bases.keys().chain(present.keys()).collect::<BTreeSet<_>>() {
            if !is_stub(path) && !ancestors(path).any(is_stub) {
                let context = || format!("cannot compare {}", String::from_utf8_lossy(path));
                changes.compare(path, bases.get(path), present.get(path)).with_context(context)?;
            }
        }
        changes.find_obstacles()?;
        Ok(changes)
    }
}

impl Changes {
    fn compare(&mut self, path: &[u8], base: Option<&Base>, new: Option<&Entry>) -> io::Result<()> {
        let is_directory = |mode: Option<u32>| mode.is_some_and(|mode| kind_of(mode) == FileKind::Directory);
        let (was_directory, will_be_directory) =
            (is_directory(base.map(|it| it.mode)), is_directory(new.map(|it| it.mode)));
        let (base_file, new_file) = (base.filter(|it| is_file(it.mode)), new.filter(|it| is_file(it.mode)));
        let is_unchanged = match (base_file, new_file) {
            (Some(base), Some(new)) => is_as_taken(&self.layer, new, base)?,
            _ => was_directory && will_be_directory,
        };
        if is_unchanged {
            return Ok(());
        }
        if let Some(repository) = repository_of(path) {
            // Git refreshes its index when it is merely asked for the status.
            self.left_out.extend((!path.ends_with(b".git/index")).then(|| repository.into()));
            return Ok(());
        }
        let now = self.host.entry(path)?;
        match (new, is_directory(now.map(|it| it.mode))) {
            (Some(new), false) if will_be_directory => self.new_directories.push((path.into(), new.mode)),
            (_, true) if was_directory => self.removed_directories.push(path.into()),
            _ => {}
        }
        self.left_out
            .extend((new.is_some() && new_file.is_none() && !will_be_directory).then(|| path.into()));
        let old = now.filter(|it| is_file(it.mode));
        let is_applied = match (&old, new_file) {
            (Some(old), Some(new)) => {
                (essence(old.mode), old.stamp.size) == (essence(new.mode), new.stamp.size)
                    && self.host.digest(path, old)? == self.layer.digest(path, new)?
            }
            (old, new) => new.is_none() && (old.is_none() || base_file.is_none()),
        };
        if !is_applied {
            let is_conflict = match (base_file, &old) {
                (Some(base), Some(old)) => old.stamp != base.stamp && !is_as_taken(&self.host, old, base)?,
                (base, old) => base.is_some() || old.is_some(),
            };
            self.files.push(Change { path: path.into(), old, new: new_file.copied(), is_conflict });
        }
        Ok(())
    }

    /// Marks the new files for which the host has no room, even once the removals are done.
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
            // One that is applied already has no change either, and to ask again is no mistake.
            let is_known = all.any(|path| covers(top, path))
                || self.removed_directories.contains(top)
                || self.layer.entry(top)?.is_some();
            if !is_known {
                log::warn!("no change waits at {}", String::from_utf8_lossy(top));
            }
        }
        let is_chosen = |path: &[u8]| paths.iter().any(|top| covers(top, path));
        // A file that gives way to a directory goes with what is put in that.
        let is_in_the_way = |path: &[u8]| paths.iter().any(|top| covers(path, top));
        self.files.retain(|it| is_chosen(&it.path) || it.new.is_none() && is_in_the_way(&it.path));
        self.new_directories.retain(|(path, _)| is_chosen(path) || is_in_the_way(path));
        self.removed_directories.retain(|path| is_chosen(path));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.new_directories.is_empty() && self.removed_directories.is_empty()
    }
}
