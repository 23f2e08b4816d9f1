//! The state of a git directory before a command, for the parts that the command changed.

use super::guarded::Paths;
use super::lost_refs::Value;
use super::refs::{GitDir, STASH, Target};
use super::reftable;
use anyhow::Result;
use gix_hash::ObjectId;
use gix_object::bstr::BString;
use gofer::git::index::Entry;
use gofer::git::journal::Change;
use gofer::git::layout::{self, STATES};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct PriorState {
    /// The guest created the git directory.
    pub is_new: bool,
    /// The values of each ref that has changed, oldest first and without the present one.
    pub refs: BTreeMap<BString, Vec<Option<Target>>>,
    pub stashes: Option<BTreeSet<ObjectId>>,
    /// Those of `STATES` that were written.
    pub states: BTreeSet<&'static str>,
    /// The index's entries for files that git runs or reads as configuration.
    pub staged: Option<Vec<Entry>>,
    /// When the command started, if the index has the stat data of a file that has changed since.
    pub refreshed: Option<u32>,
    /// The user's old values of refs, which may be unreachable now.
    pub values: BTreeSet<Value>,
    pub shallow: Option<Vec<u8>>,
    /// The directory's `tables.list`, if it has a reftable.
    tables: Option<Vec<u8>>,
}

fn id(text: &[u8]) -> Option<ObjectId> {
    ObjectId::from_hex(text).ok()
}

impl PriorState {
    pub fn take(&mut self, change: Change) {
        match change {
            Change::All => {
                self.is_new = true;
                self.states.extend(STATES);
                self.stashes.get_or_insert_default();
                self.staged.get_or_insert_default();
            }
            Change::Ref { name, old } => self.refs.entry(name.into()).or_default().push(Target::parse(&old)),
            Change::Stashes(ids) => {
                self.stashes.get_or_insert_with(|| ids.iter().filter_map(|it| id(it.as_bytes())).collect());
            }
            Change::Kept { name, id: text } => {
                self.values.extend(id(text.as_bytes()).map(|id| (name.into(), id)))
            }
            Change::Tables(list) => _ = self.tables.get_or_insert(list),
            Change::Shallow(old) => _ = self.shallow.get_or_insert(old),
            Change::State(name) => self.states.extend(layout::state_of(name.as_bytes())),
            Change::Staged(entries) => _ = self.staged.get_or_insert(entries),
            Change::Refreshed(start) => _ = self.refreshed.get_or_insert(start),
            Change::Pack(_) | Change::Proposed => {}
        }
    }

    /// Finds what has changed in a reftable, which the gofer cannot read.
    pub fn read_tables(&mut self, repo: &GitDir) -> Result<()> {
        let Some(tables) = self.tables.take() else { return Ok(()) };
        let (old, new) = (reftable::read_tables(&tables, &[&repo.common], repo.hash)?, repo.read()?);
        self.values.extend(old.all());
        self.stashes = Some(old.stashes.iter().map(|stash| stash.0).collect());
        self.states.extend(reftable::STATES);
        for name in old.targets.keys().chain(new.targets.keys()) {
            if old.targets.get(name) != new.targets.get(name) {
                self.refs.insert(name.clone(), vec![old.targets.get(name).cloned()]);
            }
        }
        Ok(())
    }
}

impl GitDir {
    /// What the gofer would record before these refs, and the files at these paths of the git directory, change.
    pub fn changes<'a>(
        &self,
        names: impl Iterator<Item = &'a BString>,
        paths: impl Iterator<Item = &'a [u8]>,
        guarded: &Paths,
    ) -> Result<Vec<Change>> {
        if !self.git_dir.join("HEAD").exists() {
            return Ok(vec![Change::All]);
        }
        let refs = self.read()?;
        let old = |name| match refs.targets.get(name) {
            Some(Target::Id(id)) => id.to_string().into(),
            Some(Target::Symbolic(other)) => [b"ref: ", &other[..]].concat(),
            None => Vec::new(),
        };
        let names = names.filter(|name| *name != STASH);
        let mut changes: Vec<_> =
            names.map(|name| Change::Ref { name: name.to_vec(), old: old(name) }).collect();
        changes.extend(paths.filter_map(layout::state_of).map(|name| Change::State(name.into())));
        if self.git_dir == self.common {
            changes.push(Change::Stashes(refs.stashes.iter().map(|stash| stash.0.to_string()).collect()));
        }
        changes.push(Change::Staged(
            self.index().map(|(index, _)| index.select(|it| guarded.covers(it))).unwrap_or_default(),
        ));
        Ok(changes)
    }
}
