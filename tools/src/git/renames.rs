//! Finding the files that a merge could take for earlier names of a hook.
//!
//! When the base of a merge lacks a hook and has a file much like it, git treats that file as renamed, and carries the
//! other side's changes to it into the hook. `git stash pop`, `cherry-pick` and `rebase` merge in the same way.

use super::history::Objects;
use gix_hash::ObjectId;
use gix_object::bstr::ByteSlice;
use gix_object::tree::EntryKind;
use std::collections::{BTreeMap, BTreeSet};

/// Git's default is 50. It counts a little differently, so this leaves a margin.
const SIMILAR_PERCENT: u64 = 40;
/// Git compares files by their lines, and by pieces of this size of longer ones.
const PIECE: usize = 64;
/// The most entries that are read from the trees that differ between two commits.
const MAX_ENTRIES: usize = 4_000_000;

/// How many bytes a file has in each different piece.
struct Pieces(BTreeMap<Vec<u8>, u64>);

impl Pieces {
    fn of(contents: &[u8]) -> Self {
        let mut pieces = BTreeMap::<_, u64>::new();
        for piece in contents.replace("\r\n", "\n").lines_with_terminator().flat_map(|it| it.chunks(PIECE)) {
            *pieces.entry(piece.to_vec()).or_default() += piece.len() as u64;
        }
        Self(pieces)
    }

    fn shared_with(&self, other: &Self) -> u64 {
        self.0.iter().filter_map(|(piece, bytes)| other.0.get(piece).map(|it| *it.min(bytes))).sum()
    }
}

pub struct Hook {
    pub path: Vec<u8>,
    size: u64,
    pieces: Pieces,
}

impl Hook {
    pub fn read(objects: &Objects, path: Vec<u8>, id: ObjectId) -> Option<Self> {
        let contents = objects.blob(id).filter(|contents| !contents.is_empty())?;
        Some(Self { path, size: contents.len() as u64, pieces: Pieces::of(&contents) })
    }

    pub fn resembles(&self, objects: &Objects, id: ObjectId) -> bool {
        // A partial clone lacks most old files.
        let Some(size) = objects.size(id) else { return false };
        let is_enough = |bytes: u64| bytes.saturating_mul(100) / size.max(self.size) >= SIMILAR_PERCENT;
        is_enough(size.min(self.size))
            && objects.blob(id).is_none_or(|it| is_enough(Pieces::of(&it).shared_with(&self.pieces)))
    }
}

/// The old and new contents of the regular files that `new` adds to `old` or changes, at the paths that are `wanted`.
/// `None` if they cannot be read.
pub fn changed_files(
    objects: &Objects,
    old: Option<ObjectId>,
    new: ObjectId,
    wanted: impl Fn(&[u8]) -> bool,
) -> Option<BTreeSet<ObjectId>> {
    let (mut pending, mut files, mut budget) = (vec![(Vec::new(), old, new)], BTreeSet::new(), MAX_ENTRIES);
    while let Some((above, old, new)) = pending.pop() {
        let old = old.map_or(Some(Vec::new()), |old| objects.tree(old))?;
        budget = budget.checked_sub(old.len())?;
        let old = BTreeMap::from_iter(old.into_iter().map(|(name, kind, id)| (name, (kind, id))));
        for (name, kind, id) in objects.tree(new)? {
            let (path, before) = ([&above[..], &name].concat(), old.get(&name));
            budget = budget.checked_sub(1 + path.len() / PIECE)?;
            let before = before.filter(|it| (it.0 == EntryKind::Tree) == (kind == EntryKind::Tree));
            let before = before.filter(|it| it.0 != EntryKind::Commit).map(|it| it.1);
            match kind {
                _ if before == Some(id) => {}
                EntryKind::Tree => pending.push(([&path[..], b"/"].concat(), before, id)),
                EntryKind::Blob | EntryKind::BlobExecutable if wanted(&path) => {
                    files.extend(before.into_iter().chain([id]))
                }
                _ => {}
            }
        }
    }
    Some(files)
}
