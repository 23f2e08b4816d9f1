//! Migrates a review from format 1 to format 2.
//!
//! A tree of format 1 had an entry for everything in each directory that a guest had entered: a *stub*, marked by a mode
//! bit, if the guest had left it alone. So a path that was in the journal and not in the tree had been removed.
//!
//! The new journal and version are on disk before anything is removed, and the old journal goes last. So an attempt that
//! is cut short leaves a whole review, and the next goes on from there.

use super::tree::{Entry, Tree, ancestors, split};
use super::{Review, VERSION, describe, write_atomically};
use abi::file::FileKind;
use anyhow::Result;
use gofer::layer::{Base, Record, Stamp, WORK};
use rustix::fs::{AtFlags, Mode};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

const OLD_TREE: &str = "tree";
const OLD_JOURNAL: &str = "journal";
const DIRECTORY_MARK: u32 = 0o4000;
const FILE_MARK: u32 = 0o1000;

type Bases = BTreeMap<Vec<u8>, Base>;

fn is_stub(entry: &Entry) -> bool {
    match entry.kind() {
        FileKind::Directory => entry.mode & DIRECTORY_MARK != 0,
        FileKind::Regular => entry.mode & FILE_MARK != 0,
        _ => false,
    }
}

/// Reads a journal of format 1. A mode of zero cancels a path's earlier records. Of two records with different stamps,
/// the first counts.
fn decode(mut journal: &[u8]) -> Bases {
    let mut bases = Bases::new();
    while let Some((path, mode, stamp, digest)) =
        gofer::wire::take_frame::<(Vec<u8>, u32, Stamp, _)>(&mut journal)
    {
        if mode == 0 {
            bases.remove(&path);
        } else if bases.get(&path).is_none_or(|known| known.stamp == stamp) {
            bases.insert(path, Base { mode, links: 1, stamp, digest, xattrs: Default::default() });
        }
    }
    bases
}

/// Whether the path is a stub or lies in one.
fn stands_for_original(entries: &BTreeMap<Vec<u8>, Entry>, path: &[u8]) -> bool {
    [path, b""].into_iter().chain(ancestors(path)).any(|path| entries.get(path).is_some_and(is_stub))
}

/// A record for each path that differs from its base, and for the directories above all that differ.
fn translate(tree: &Tree, bases: &Bases) -> Result<Vec<u8>> {
    let (entries, mut kept) = (tree.all()?, BTreeSet::new());
    for path in bases.keys().chain(entries.keys()).filter(|path| !stands_for_original(&entries, path)) {
        let is_unchanged = match bases.get(path).zip(entries.get(path)) {
            Some((base, entry)) if entry.kind() == FileKind::Directory => entry.mode == base.mode,
            Some((base, entry)) if entry.kind() == FileKind::Symlink => {
                tree.matches_base(path, entry, base)?
            }
            _ => false,
        };
        if !is_unchanged {
            kept.extend(ancestors(path).chain([&path[..]]));
        }
    }
    let mut journal = Vec::new();
    for (path, base) in bases.iter().filter(|(path, _)| kept.contains(&path[..])) {
        Record { base: Some(base.clone()), is_removed: !entries.contains_key(path) }
            .encode(path, &mut journal)?;
    }
    if let Some(root) = entries.get(&b""[..]) {
        let base = Base { mode: root.mode & !DIRECTORY_MARK, ..root.as_base() };
        Record { base: Some(base), is_removed: false }.encode(b"", &mut journal)?;
    }
    Ok(journal)
}

impl Review {
    pub(super) fn needs_migration(&self) -> bool {
        self.directory.join(OLD_JOURNAL).exists()
    }

    /// The lock must be held.
    pub(super) fn migrate(&mut self) -> Result<()> {
        let (old_tree, old_journal) = (self.directory.join(OLD_TREE), self.directory.join(OLD_JOURNAL));
        let bases = decode(&fs::read(&old_journal)?);
        if self.description.version != VERSION {
            write_atomically(&self.journal(), &translate(&Tree::open(&old_tree)?, &bases)?)?;
            self.description.version = VERSION;
            describe(&self.directory, &self.description)?;
        }
        fs::create_dir_all(self.layer().join(WORK))?;
        if old_tree.exists() {
            fs::rename(old_tree, self.upper())?;
        }
        let (tree, records) = (Tree::open(&self.upper())?, self.records()?.0);
        let entries = tree.all()?;
        for (path, entry) in entries.iter().rev() {
            if path.is_empty() {
                rustix::fs::fchmod(tree.directory(b"")?, Mode::from_raw_mode(entry.mode & !DIRECTORY_MARK))?;
            } else if stands_for_original(&entries, path)
                || bases.contains_key(path) && !records.contains_key(path)
            {
                let flags =
                    if entry.kind() == FileKind::Directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                rustix::fs::unlinkat(tree.directory(split(path).0)?, split(path).1, flags)?;
            }
        }
        // A stub that came back after a crash of the host would be taken for a file of zeros.
        rustix::fs::syncfs(&self.handle)?;
        Ok(fs::remove_file(old_journal)?)
    }
}
