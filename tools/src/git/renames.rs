//! Finding the files that a merge could take for earlier names of a hook.
//!
//! When the base of a merge lacks a hook and has a file much like it, git treats that file as renamed, and carries the
//! other side's changes to it into the hook. `git stash pop`, `cherry-pick` and `rebase` merge in the same way.
//! Git also moves a new file along with its directory, if that was renamed to the directory of the hooks.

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

/// Git takes two pieces for equal if their hashes are, modulo this.
const BUCKETS: u32 = 107_927;

/// The hash by which git knows a piece. Any other would miss the pieces that collide in git's.
fn bucket(piece: &[u8]) -> u32 {
    let step = |state: u64, byte: &u8| {
        let state = state.rotate_left(7);
        state >> 32 << 32 | u64::from((state as u32).wrapping_add((*byte).into()))
    };
    let state = piece.iter().fold(0, step);
    (state as u32).wrapping_add(((state >> 32) as u32).wrapping_mul(0x61)) % BUCKETS
}

/// How many bytes a file has in each bucket: as text, where CRLF counts as LF, and as a binary file. Attributes can make
/// it either.
struct Pieces([BTreeMap<u32, u64>; 2]);

impl Pieces {
    fn of(contents: &[u8]) -> Self {
        Self([&contents.replace("\r\n", "\n")[..], contents].map(|contents| {
            let mut buckets = BTreeMap::<_, u64>::new();
            for piece in contents.lines_with_terminator().flat_map(|it| it.chunks(PIECE)) {
                *buckets.entry(bucket(piece)).or_default() += piece.len() as u64;
            }
            buckets
        }))
    }

    fn shared_with(&self, other: &Self) -> u64 {
        let shared = |one: &BTreeMap<u32, u64>, other: &BTreeMap<u32, u64>| {
            one.iter().filter_map(|(bucket, bytes)| other.get(bucket).map(|it| *it.min(bytes))).sum()
        };
        self.0.iter().flat_map(|one| other.0.iter().map(move |other| shared(one, other))).max().unwrap_or(0)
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

/// The paths and the old and new contents of the files that `new` adds to `old` or changes, at the paths that are
/// `wanted`.
/// `None` if they cannot be read.
pub fn changed_files(
    objects: &Objects,
    old: Option<ObjectId>,
    new: ObjectId,
    wanted: impl Fn(&[u8]) -> bool,
) -> Option<BTreeSet<(Vec<u8>, ObjectId)>> {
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
                EntryKind::Blob | EntryKind::BlobExecutable | EntryKind::Link if wanted(&path) => {
                    files.extend(before.into_iter().chain([id]).map(|id| (path.clone(), id)))
                }
                _ => {}
            }
        }
    }
    Some(files)
}
