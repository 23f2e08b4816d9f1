//! The skip-worktree bits of an index.
//!
//! Git leaves a file with that bit alone. So one that a guest cannot see as it is on the host is not committed as
//! deleted or changed.

use gix_index::{File, State, decode, entry::Flags, write};
use std::collections::BTreeSet;
use std::path::Path;
use std::time::UNIX_EPOCH;

pub const MAX_SIZE: u64 = 256 << 20;

fn options() -> decode::Options {
    decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(MAX_SIZE as usize),
        ..Default::default()
    }
}

pub struct Index(State);

impl Index {
    pub fn parse(bytes: &[u8], hash: gix_hash::Kind) -> Option<Self> {
        Some(Self(State::from_bytes(bytes, UNIX_EPOCH.into(), hash, options()).ok()?.0))
    }

    /// For a split index: the name of the file beside it that has the rest.
    pub fn shared_part(&self) -> Option<String> {
        self.0.link().map(|link| format!("sharedindex.{}", link.shared_index_checksum))
    }

    /// Reads both parts of a split index.
    pub fn join(path: &Path, hash: gix_hash::Kind) -> Option<Self> {
        Some(Self(File::at(path, hash, true, options()).ok()?.into()))
    }

    pub fn skipped(&self) -> BTreeSet<&[u8]> {
        let entries = self.0.entries().iter().filter(|entry| entry.flags.contains(Flags::SKIP_WORKTREE));
        entries.map(|entry| &**entry.path(&self.0)).collect()
    }

    /// Sets or clears the bit of each path for which `choose` says which. `None` if that changes nothing.
    pub fn with_skipped(mut self, mut choose: impl FnMut(&[u8]) -> Option<bool>) -> Option<Vec<u8>> {
        let mut has_changed = false;
        for (entry, path) in self.0.entries_mut_with_paths() {
            // A conflict must stay one, and a directory of a sparse index must keep its bit.
            let is_file = entry.stage_raw() == 0 && !entry.mode.is_sparse();
            if let Some(is_skipped) = choose(path).filter(|_| is_file) {
                has_changed |= is_skipped != entry.flags.contains(Flags::SKIP_WORKTREE);
                entry.flags.set(Flags::SKIP_WORKTREE, is_skipped);
                let is_extended = entry.flags.intersects(Flags::SKIP_WORKTREE | Flags::INTENT_TO_ADD);
                entry.flags.set(Flags::EXTENDED, is_extended);
            }
        }
        // The cache of untracked files is of those that one side sees.
        let extensions =
            write::Extensions::Given { tree_cache: true, untracked_cache: false, end_of_index_entry: false };
        let mut bytes = Vec::new();
        let file = has_changed.then(|| File::from_state(self.0, ""))?;
        file.write_to(&mut bytes, write::Options { extensions, skip_hash: false }).ok().and(Some(bytes))
    }
}
