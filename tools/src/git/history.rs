//! Reading a repository's refs and commits. A guest may have written any of them.

use super::HostFiles;
use anyhow::{Context, Result};
use gix_hash::ObjectId;
use gix_object::bstr::{BStr, BString};
use gix_object::{Exists, Find, Kind};
use gofer::git::{config, programs::Files};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Of one object.
const MAX_ALLOCATION: usize = 64 << 20;
/// How many commits one question may read.
const MAX_WALK: usize = 100_000;
const MAX_TAG_DEPTH: usize = 16;
/// How much older than its parent a commit may say that it is.
const CLOCK_SKEW: i64 = 24 * 3600;
pub const STASH: &str = "refs/stash";

pub struct Objects(gix_odb::Handle);

pub struct Commit {
    pub id: ObjectId,
    pub parents: Vec<ObjectId>,
    pub time: i64,
}

/// What a git directory and its common one name.
#[derive(Default)]
pub struct Refs {
    /// With `HEAD`, if that is detached. Symbolic refs are left out.
    pub values: BTreeMap<BString, ObjectId>,
    /// The branch that `HEAD` is on.
    pub branch: Option<BString>,
    /// Oldest first, each with its message.
    pub stashes: Vec<(ObjectId, BString)>,
}

pub fn settings(common: &Path) -> Vec<config::Setting> {
    HostFiles.read(&common.join("config")).and_then(|text| config::parse(&text)).unwrap_or_default()
}

impl Refs {
    pub fn read(own: &Path, common: &Path, hash: gix_hash::Kind) -> Result<Self> {
        let store = match own == common {
            true => gix_ref::file::Store::at(own.into(), hash),
            false => gix_ref::file::Store::for_linked_worktree(own.into(), common.into(), hash),
        };
        let (mut refs, all) = (Self::default(), store.iter()?);
        let head = store.try_find("HEAD").ok().flatten();
        refs.branch = head.as_ref().and_then(|head| Some(head.target.try_name()?.as_bstr().into()));
        for reference in all.all()?.flatten().chain(head) {
            refs.values
                .extend(reference.target.try_id().map(|id| (reference.name.as_bstr().into(), id.into())));
        }
        let log = HostFiles.read(&common.join("logs").join(STASH)).unwrap_or_default();
        let entries = gix_ref::file::log::iter::forward(&log).flatten();
        refs.stashes = entries.map(|entry| (entry.new_oid(), entry.message.into())).collect();
        // Without its log, the ref is still one.
        match refs.values.remove(BStr::new(STASH)) {
            Some(top) if refs.stashes.last().is_none_or(|last| last.0 != top) => {
                refs.stashes.push((top, "".into()))
            }
            Some(_) => {}
            None => refs.stashes.clear(),
        }
        Ok(refs)
    }
}

impl Objects {
    pub fn open(directory: &Path, hash: gix_hash::Kind) -> Result<Self> {
        let options = gix_odb::store::init::Options {
            alloc_limit_bytes: Some(MAX_ALLOCATION),
            current_dir: Some("/".into()),
            ..Default::default()
        };
        let handle = gix_odb::at_opts(directory, hash, None, options);
        Ok(Self(handle.with_context(|| format!("cannot read {}", directory.display()))?))
    }

    pub fn has(&self, id: ObjectId) -> bool {
        self.0.exists(&id)
    }

    /// A tag is followed.
    pub fn commit(&self, mut id: ObjectId) -> Option<Commit> {
        let mut buffer = Vec::new();
        for _ in 0..MAX_TAG_DEPTH {
            let data = self.0.try_find(&id, &mut buffer).ok()??;
            if data.kind != Kind::Tag {
                let commit = data.decode().ok()?.into_commit()?;
                return Some(Commit {
                    id,
                    parents: commit.parents().collect(),
                    time: commit.time().map_or(0, |time| time.seconds),
                });
            }
            id = data.try_into_tag_iter()?.target_id().ok()?;
        }
        None
    }

    /// Whether `wanted` is in the history of one of the tips. When in doubt, it is not.
    pub fn reaches(&self, tips: impl IntoIterator<Item = ObjectId>, wanted: ObjectId) -> bool {
        let mut seen = BTreeSet::from_iter(tips);
        if seen.contains(&wanted) {
            return true;
        }
        let Some(wanted) = self.commit(wanted).filter(|commit| commit.id == wanted) else { return false };
        let mut pending = Vec::from_iter(seen.iter().copied());
        while let Some(id) = pending.pop().filter(|_| seen.len() < MAX_WALK) {
            let Some(commit) = self.commit(id).filter(|it| it.time.saturating_add(CLOCK_SKEW) >= wanted.time)
            else {
                continue;
            };
            if commit.id == wanted.id || commit.parents.contains(&wanted.id) {
                return true;
            }
            pending.extend(commit.parents.into_iter().filter(|parent| seen.insert(*parent)));
        }
        false
    }
}
