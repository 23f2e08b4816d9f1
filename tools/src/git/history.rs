//! Reading a repository's commits. A guest may have written any of them.

use anyhow::{Context, Result};
use gix_hash::ObjectId;
use gix_object::bstr::{BString, ByteSlice};
use gix_object::{Exists, Find, FindHeader, Kind, tree::EntryKind};
use gofer::git::index::Index;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::path::PathBuf;

/// The most memory for reading one object.
const MAX_ALLOCATION: usize = 64 << 20;
/// The most commits that one walk reads.
const MAX_WALK: usize = 100_000;
const MAX_TREES: usize = 1000;
const MAX_PATH: usize = 4096;
const MAX_LINE: usize = 200;
const MAX_TAG_DEPTH: usize = 16;
/// How much older than its parent a commit may say that it is.
pub const CLOCK_SKEW: i64 = 24 * 3600;

pub struct Objects(Vec<gix_odb::Handle>);

pub struct Commit {
    pub id: ObjectId,
    pub tree: ObjectId,
    pub parents: Vec<ObjectId>,
    pub time: i64,
    pub author: BString,
    pub subject: BString,
}

fn first_line(text: &[u8]) -> BString {
    text.lines().next().unwrap_or_default().iter().copied().take(MAX_LINE).collect::<Vec<_>>().into()
}

impl Objects {
    /// Opens object databases. An object is looked up in each of the directories in turn.
    pub fn open(directories: &[PathBuf], hash: gix_hash::Kind) -> Result<Self> {
        let open = |directory: &PathBuf| {
            let options = gix_odb::store::init::Options {
                alloc_limit_bytes: Some(MAX_ALLOCATION),
                current_dir: Some("/".into()),
                ..Default::default()
            };
            gix_odb::at_opts(directory, hash, None, options)
                .with_context(|| format!("cannot read {}", directory.display()))
        };
        directories.iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn has(&self, id: ObjectId) -> bool {
        self.0.iter().any(|store| store.exists(&id))
    }

    fn find<'a>(&self, id: ObjectId, buffer: &'a mut Vec<u8>) -> Option<gix_object::Data<'a>> {
        self.0.iter().find(|store| store.exists(&id))?.try_find(&id, buffer).ok()?
    }

    pub fn size(&self, id: ObjectId) -> Option<u64> {
        self.0.iter().find_map(|store| Some(store.try_header(&id).ok()??.size))
    }

    pub fn blob(&self, id: ObjectId) -> Option<Vec<u8>> {
        self.find(id, &mut Vec::new()).filter(|it| it.kind == Kind::Blob).map(|it| it.data.to_vec())
    }

    /// A tree's entries by name, each with its mode and id.
    fn entries(&self, tree: Option<ObjectId>) -> BTreeMap<BString, (gix_object::tree::EntryMode, ObjectId)> {
        let mut buffer = Vec::new();
        let entries =
            tree.and_then(|tree| self.find(tree, &mut buffer)?.try_into_tree_iter()).into_iter().flatten();
        entries
            .map_while(Result::ok)
            .map(|entry| (entry.filename.into(), (entry.mode, entry.oid.into())))
            .collect()
    }

    /// All of a tree's entries, even two of the same name. `None` if it is missing or malformed.
    pub fn tree(&self, id: ObjectId) -> Option<Vec<(Vec<u8>, EntryKind, ObjectId)>> {
        if id.is_empty_tree() {
            return Some(Vec::new());
        }
        let mut buffer = Vec::new();
        let entries = self.find(id, &mut buffer)?.try_into_tree_iter()?;
        entries.map(|it| it.ok().map(|it| (it.filename.to_vec(), it.mode.kind(), it.oid.into()))).collect()
    }

    /// Follows tags, and returns the object that they lead to.
    pub fn peel(&self, mut id: ObjectId) -> Option<(ObjectId, Kind)> {
        let mut buffer = Vec::new();
        for _ in 0..MAX_TAG_DEPTH {
            match self.find(id, &mut buffer)? {
                data if data.kind == Kind::Tag => id = data.try_into_tag_iter()?.target_id().ok()?,
                data => return Some((id, data.kind)),
            }
        }
        None
    }

    /// Expands an abbreviated id. `None` if it is unknown or ambiguous.
    pub fn complete(&self, digits: &[u8]) -> Option<ObjectId> {
        let prefix = gix_hash::Prefix::from_hex(digits.to_str().ok()?).ok()?;
        self.0.iter().find_map(|store| store.lookup_prefix(prefix, None).ok()??.ok())
    }

    /// The id of what a commit has at a path.
    pub fn entry_at(&self, commit: ObjectId, path: &[u8]) -> Option<ObjectId> {
        let step = |tree, name: &[u8]| self.entries(Some(tree)).get(name.as_bstr()).map(|entry| entry.1);
        path.split_str("/").try_fold(self.commit(commit)?.tree, step)
    }

    /// The paths at which an index differs from a commit. `None` if that cannot be told.
    pub fn staged(&self, commit: Option<ObjectId>, index: &Index) -> Option<BTreeSet<Vec<u8>>> {
        let mut files: BTreeMap<_, _> = index.entries().map(|(path, id)| (path.to_vec(), id)).collect();
        let top = commit.map(|commit| self.commit(commit).ok_or(())).transpose().ok()?;
        let (mut pending, mut staged) =
            (Vec::from_iter(top.map(|top| (Vec::new(), top.tree))), BTreeSet::new());
        let mut budget = 2 * files.len() + MAX_WALK;
        while let Some((above, tree)) = pending.pop() {
            for (name, (mode, id)) in self.entries(Some(tree)) {
                budget = budget.checked_sub(1 + above.len() / MAX_PATH)?;
                let path = [&above[..], &name, if mode.is_tree() { b"/" } else { b"" }].concat();
                // A sparse index has whole directories.
                match files.remove(&path) {
                    None if mode.is_tree() => pending.push((path, id)),
                    git_dir => staged.extend((git_dir != Some(id)).then_some(path)),
                }
            }
        }
        staged.extend(files.into_keys());
        Some(staged)
    }

    /// The first `limit` paths in which a commit differs from its first parent.
    pub fn changed_paths(&self, commit: &Commit, limit: usize) -> Vec<BString> {
        let before = commit.parents.first().and_then(|parent| self.commit(*parent)).map(|parent| parent.tree);
        let (mut pending, mut paths) = (vec![(BString::default(), [before, Some(commit.tree)])], Vec::new());
        for _ in 0..MAX_TREES {
            let Some((above, trees)) = pending.pop().filter(|_| paths.len() < limit) else { break };
            let [old, new] = trees.map(|tree| self.entries(tree));
            for name in BTreeSet::from_iter(old.keys().chain(new.keys()))
                .into_iter()
                .filter(|it| old.get(*it) != new.get(*it))
            {
                let (path, sides) =
                    (BString::from([&above[..], name].concat()), [old.get(name), new.get(name)]);
                if pending.len() < MAX_TREES
                    && path.len() < MAX_PATH
                    && sides.iter().flatten().any(|it| it.0.is_tree())
                {
                    let trees = sides.map(|side| side.filter(|it| it.0.is_tree()).map(|it| it.1));
                    pending.push(([&path[..], b"/"].concat().into(), trees));
                }
                paths.extend(
                    (paths.len() < limit && sides.iter().flatten().any(|it| !it.0.is_tree())).then_some(path),
                );
            }
        }
        paths.sort();
        paths
    }

    /// Reads a commit, following tags.
    pub fn commit(&self, mut id: ObjectId) -> Option<Commit> {
        let mut buffer = Vec::new();
        for _ in 0..MAX_TAG_DEPTH {
            let data = self.find(id, &mut buffer)?;
            if data.kind != Kind::Tag {
                let commit = data.decode().ok()?.into_commit()?;
                return Some(Commit {
                    id,
                    tree: commit.tree(),
                    parents: commit.parents().collect(),
                    time: commit.time().map_or(0, |time| time.seconds),
                    author: commit.author().map_or("".into(), |author| first_line(author.name)),
                    subject: first_line(commit.message),
                });
            }
            id = data.try_into_tag_iter()?.target_id().ok()?;
        }
        None
    }

    /// Whether `wanted` is in the history of one of the tips. False if that cannot be told.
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

    /// The commits in the history of `tip` and in that of no `known` one, newest first.
    pub fn new_commits(&self, tip: ObjectId, known: impl IntoIterator<Item = ObjectId>) -> Vec<Commit> {
        let (mut is_known, mut queue, mut found) = (BTreeMap::new(), BinaryHeap::new(), Vec::new());
        let mut arrivals: Vec<_> = known.into_iter().map(|id| (id, true)).chain([(tip, false)]).collect();
        let mut unknown = 0;
        for _ in 0..MAX_WALK {
            for (id, known) in arrivals.drain(..) {
                let is_news = is_known.get(&id).is_none_or(|before: &bool| known && !before);
                if let Some(commit) = self.commit(id).filter(|_| is_news) {
                    is_known.extend([(id, known), (commit.id, known)]);
                    unknown += usize::from(!known);
                    queue.push((commit.time, known, commit.id));
                }
            }
            // Among commits of the same second, the known ones come first.
            let Some((_, known, id)) = queue.pop().filter(|_| unknown > 0) else { break };
            unknown -= usize::from(!known);
            let Some(commit) = self.commit(id).filter(|_| is_known[&id] == known) else { continue };
            arrivals.extend(commit.parents.iter().map(|parent| (*parent, known)));
            found.extend((!known).then_some(commit));
        }
        found.retain(|commit| !is_known[&commit.id]);
        found
    }
}
