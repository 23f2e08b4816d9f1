//! Checking an index, and changing its entries and their flags.
//!
//! Git leaves a file with the skip-worktree flag alone. So a file that a guest cannot see as it is on the host is not
//! committed as deleted or changed.

use gix_hash::ObjectId;
use gix_index::entry::{Flags, Mode, Stat};
use gix_index::{File, State, decode, write};
use gix_ref::bstr::ByteSlice;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::UNIX_EPOCH;

pub const MAX_SIZE: u64 = 256 << 20;
/// The greatest depth of the cache tree extension, which gitoxide reads by recursion.
const MAX_DEPTH: usize = 64;
/// An entry's times, numbers, mode and size.
const STAT_SIZE: usize = 40;

/// With either, git does not look for changes to a file.
const IGNORE_CHANGES_FLAGS: Flags = Flags::ASSUME_VALID.union(Flags::SKIP_WORKTREE);

/// What an index stages. The path of a sparse index's directory ends in a slash.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    pub path: Vec<u8>,
    pub flags: u32,
    pub mode: u32,
    pub id: String,
}

/// Whether one path is the other or lies below it, on a file system that may ignore case.
pub fn overlaps(one: &[u8], other: &[u8]) -> bool {
    let (short, long) = if one.len() < other.len() { (one, other) } else { (other, one) };
    let (start, rest) = long.split_at(short.len());
    start.eq_ignore_ascii_case(short) && (matches!(rest, [] | [b'/', ..]) || matches!(short, [] | [.., b'/']))
}

fn options() -> decode::Options {
    decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(MAX_SIZE as usize),
        ..Default::default()
    }
}

fn take_number(bytes: &mut &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.split_off(..4)?.first_chunk()?) as usize)
}

fn take_through<'a>(bytes: &mut &'a [u8], end: u8) -> Option<&'a [u8]> {
    bytes.split_off(..=bytes.find_byte(end)?)?.strip_suffix(&[end])
}

/// What follows the entries.
fn extensions(mut rest: &[u8], hash_size: usize) -> Option<&[u8]> {
    let [_, version, count] = [(); 3].map(|()| take_number(&mut rest));
    for _ in 0..count? {
        let start = rest.len();
        let flags =
            usize::from(u16::from_be_bytes(*rest.split_off(..STAT_SIZE + hash_size + 2)?.last_chunk()?));
        rest.split_off(..if flags & 0x4000 == 0 { 0 } else { 2 })?;
        if version? == 4 {
            rest.split_off(..=rest.iter().position(|byte| byte & 0x80 == 0)?)?;
        }
        let length = take_through(&mut rest, 0)?.len();
        if version? != 4 {
            (length.min(0xfff) == flags & 0xfff).then_some(())?;
            let size = start - rest.len();
            rest.split_off(..size.next_multiple_of(8) - size)?;
        }
    }
    Some(rest)
}

fn is_shallow_tree(mut rest: &[u8], hash_size: usize) -> Option<()> {
    let mut unread = vec![1usize];
    while let Some(siblings) = unread.pop() {
        if siblings > 0 {
            take_through(&mut rest, 0)?;
            let (entries, subtrees) = take_through(&mut rest, b'\n')?.to_str().ok()?.split_once(' ')?;
            rest.split_off(..if entries.parse::<i32>().ok()? < 0 { 0 } else { hash_size })?;
            unread.extend([siblings - 1, subtrees.parse().ok()?]);
            (unread.len() <= MAX_DEPTH).then_some(())?;
        }
    }
    rest.is_empty().then_some(())
}

/// An index with only the extensions that are needed here, and whether it had one that says where its entries are.
pub fn strip_optional_extensions(bytes: &[u8], hash: gix_hash::Kind) -> Option<(Vec<u8>, bool)> {
    let (body, checksum) = bytes.split_at_checked(bytes.len().checked_sub(hash.len_in_bytes())?)?;
    let mut rest = extensions(body, checksum.len())?;
    let (mut kept, mut has_offsets) = (body[..body.len() - rest.len()].to_vec(), false);
    while !rest.is_empty() {
        let (whole, name) = (rest, rest.split_off(..4)?);
        let size = take_number(&mut rest)?;
        let contents = rest.split_off(..size)?;
        // An extension whose name starts with a lower-case letter is mandatory.
        if name[0].is_ascii_lowercase()
            || name == b"TREE" && is_shallow_tree(contents, checksum.len()).is_some()
        {
            kept.extend(&whole[..whole.len() - rest.len()]);
        }
        has_offsets |= matches!(name, b"IEOT" | b"EOIE");
    }
    kept.extend(checksum);
    Some((kept, has_offsets))
}

pub struct Index {
    state: State,
    /// The index must be serialized again: it was edited, or git could find other entries in the original bytes.
    is_changed: bool,
}

impl Index {
    pub fn parse(bytes: &[u8], hash: gix_hash::Kind) -> Option<Self> {
        let (bytes, is_changed) = strip_optional_extensions(bytes, hash)?;
        Some(Self {
            state: State::from_bytes(&bytes, UNIX_EPOCH.into(), hash, options()).ok()?.0,
            is_changed,
        })
    }

    /// For a split index: the name of the file beside it that has the rest.
    pub fn shared_part(&self) -> Option<String> {
        self.state.link().map(|link| format!("sharedindex.{}", link.shared_index_checksum))
    }

    /// Reads both parts of a split index. Each must be the output of `strip_optional_extensions`.
    pub fn join(path: &Path, hash: gix_hash::Kind) -> Option<Self> {
        Some(Self { state: File::at(path, hash, true, options()).ok()?.into(), is_changed: true })
    }

    pub fn entries(&self) -> impl Iterator<Item = (&[u8], ObjectId)> {
        self.state.entries().iter().map(|entry| (&**entry.path(&self.state), entry.id))
    }

    /// Whether each path stays in the worktree and out of git directories. Git checks out whatever an index has.
    pub fn has_valid_paths(&self) -> bool {
        let has_valid_paths =
            |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.eq_ignore_ascii_case(b".git");
        // A directory of a sparse index ends in a slash.
        let mut paths = self.entries().map(|(path, _)| path.strip_suffix(b"/").unwrap_or(path));
        self.state.link().is_none()
            && paths.all(|path| !path.contains(&0) && path.split_str("/").all(has_valid_paths))
    }

    /// Whether two indexes differ only in stat data, which git refreshes whenever it looks at the files.
    pub fn stages_the_same(&self, other: &Self) -> bool {
        let [own, other] = [&self.state, &other.state].map(|state| {
            let meant = Flags::STAGE_MASK | Flags::ASSUME_VALID | Flags::SKIP_WORKTREE | Flags::INTENT_TO_ADD;
            state.entries().iter().map(move |it| (it.path(state), it.id, it.mode, it.flags & meant))
        });
        own.eq(other)
    }

    /// The files whose changes git does not look for, each with its assume-unchanged and skip-worktree flags.
    pub fn ignore_changes_flags(&self) -> BTreeMap<&[u8], Flags> {
        let entries =
            self.state.entries().iter().filter(|entry| entry.flags.intersects(IGNORE_CHANGES_FLAGS));
        entries.map(|entry| (&**entry.path(&self.state), entry.flags & IGNORE_CHANGES_FLAGS)).collect()
    }

    /// Sets each entry's assume-unchanged and skip-worktree flags to what `choose` returns for its present ones.
    pub fn set_ignore_changes_flags(&mut self, mut choose: impl FnMut(&[u8], Flags) -> Flags) {
        for (entry, path) in self.state.entries_mut_with_paths() {
            // A conflict must stay one, and a directory of a sparse index must keep its skip-worktree flag.
            if entry.stage_raw() == 0 && !entry.mode.is_sparse() {
                let (old, new) =
                    (entry.flags & IGNORE_CHANGES_FLAGS, choose(path, entry.flags & IGNORE_CHANGES_FLAGS));
                self.is_changed |= old != new;
                entry.flags = (entry.flags - IGNORE_CHANGES_FLAGS) | new;
                let is_extended = entry.flags.intersects(Flags::SKIP_WORKTREE | Flags::INTENT_TO_ADD);
                entry.flags.set(Flags::EXTENDED, is_extended);
            }
        }
    }

    /// The entries whose paths are `wanted`.
    pub fn select(&self, wanted: impl Fn(&[u8]) -> bool) -> Vec<Entry> {
        let entries = self.state.entries().iter().filter(|entry| wanted(entry.path(&self.state)));
        let meant = Flags::STAGE_MASK | IGNORE_CHANGES_FLAGS | Flags::INTENT_TO_ADD | Flags::EXTENDED;
        let describe = |it: &gix_index::Entry| Entry {
            path: it.path(&self.state).to_vec(),
            flags: (it.flags & meant).bits(),
            mode: it.mode.bits(),
            id: it.id.to_string(),
        };
        entries.map(describe).collect()
    }

    /// Puts `entries` in place of those whose paths are `unwanted`.
    pub fn replace<'a>(
        &mut self,
        unwanted: impl Fn(&[u8]) -> bool,
        entries: impl Iterator<Item = &'a Entry>,
    ) {
        self.state.remove_entries(|_, path, _| unwanted(path));
        for Entry { path, flags, mode, id } in entries {
            let (flags, mode) = (Flags::from_bits_retain(*flags), Mode::from_bits_retain(*mode));
            if let Ok(id) = ObjectId::from_hex(id.as_bytes()) {
                self.state.dangerously_push_entry(Stat::default(), id, flags, mode, path.as_bstr());
            }
        }
        self.state.sort_entries();
        self.state.remove_tree();
        self.is_changed = true;
    }

    /// The first path that is `wanted` and that the two stage differently.
    pub fn first_difference(&self, other: &Self, wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<u8>> {
        let [own, other] = [&self.state, &other.state].map(|state| {
            BTreeSet::from_iter(
                state.entries().iter().map(|it| (it.path(state), it.stage_raw(), it.mode.bits(), it.id)),
            )
        });
        own.symmetric_difference(&other).map(|it| it.0).find(|path| wanted(path)).map(|path| path.to_vec())
    }

    /// Whether an entry's stat data is of a file that has changed since the second `start`.
    pub fn has_status_since(&self, start: u32) -> bool {
        self.state.entries().iter().any(|it| it.stat.ctime.secs.max(it.stat.mtime.secs) >= start)
    }

    /// Clears the stat data of each entry that has changed since `start` and for whose path, id and size `is_false`
    /// holds, so that git reads the file.
    pub fn invalidate_stat(&mut self, start: u32, mut is_false: impl FnMut(&[u8], ObjectId, u32) -> bool) {
        for (entry, path) in self.state.entries_mut_with_paths() {
            if entry.stat.ctime.secs.max(entry.stat.mtime.secs) >= start
                && is_false(path, entry.id, entry.stat.size)
            {
                (entry.stat, self.is_changed) = (Stat::default(), true);
            }
        }
    }

    /// Invalidates the cached trees for whose paths `is_stale` holds. Git commits a cached tree whatever the entries are.
    pub fn forget_trees(&mut self, is_stale: impl Fn(&[u8]) -> bool) {
        let mut pending = Vec::from_iter(self.state.tree_mut().map(|top| (Vec::new(), top)));
        while let Some((path, tree)) = pending.pop() {
            if is_stale(&path) {
                self.is_changed |= tree.num_entries.take().is_some();
                pending.extend(tree.children.iter_mut().map(|it| ([&path[..], &it.name, b"/"].concat(), it)));
            }
        }
    }

    pub fn has(&self, path: &[u8]) -> bool {
        self.state.entry_range(path.as_bstr()).is_some()
    }

    /// Whether some entry is a whole directory.
    pub fn is_sparse(&self) -> bool {
        self.entries().any(|(path, _)| path.ends_with(b"/"))
    }

    /// Gives these paths the entries that `other` has for them, or none.
    pub fn take_from(&mut self, other: &Self, paths: &BTreeSet<Vec<u8>>) {
        self.state.remove_entries(|_, path, _| paths.contains(path.as_bytes()));
        self.state.remove_tree();
        self.complete(other, |path| paths.contains(path));
        self.is_changed = true;
    }

    /// Gives skip-worktree entries the stat data that `find` returns for their path and id. Git does not refresh those.
    pub fn refresh_skipped(&mut self, mut find: impl FnMut(&[u8], ObjectId) -> Option<Stat>) {
        for (entry, path) in self.state.entries_mut_with_paths() {
            if let Some(stat) =
                entry.flags.contains(Flags::SKIP_WORKTREE).then(|| find(path, entry.id)).flatten()
            {
                (entry.stat, self.is_changed) = (stat, true);
            }
        }
    }

    /// Adds the entries of `other` that this index lacks, if they are `wanted`.
    pub fn complete(&mut self, other: &Self, wanted: impl Fn(&[u8]) -> bool) {
        let is_missing = |path| wanted(path) && self.state.entry_range(path.as_bstr()).is_none();
        let entries = other.state.entries().iter().map(|entry| (entry, entry.path(&other.state)));
        for (entry, path) in entries.filter(|(_, path)| is_missing(path)).collect::<Vec<_>>() {
            self.state.dangerously_push_entry(entry.stat, entry.id, entry.flags, entry.mode, path);
            self.state.remove_tree();
            self.is_changed = true;
        }
        self.state.sort_entries();
    }

    /// Serializes the index. `original` is the bytes that it was parsed from.
    pub fn into_bytes(self, original: Vec<u8>) -> Option<Vec<u8>> {
        if !self.is_changed {
            return Some(original);
        }
        let extensions =
            write::Extensions::Given { tree_cache: true, untracked_cache: false, end_of_index_entry: false };
        let (file, mut bytes) = (File::from_state(self.state, ""), Vec::new());
        file.write_to(&mut bytes, write::Options { extensions, skip_hash: false }).ok().and(Some(bytes))
    }
}
