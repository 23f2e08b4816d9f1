//! Guarded files: those in a worktree that git runs or reads as configuration, so that a commit can change them. This
//! finds which versions of them are the user's.

use super::history::{CLOCK_SKEW, Commit, Objects};
use super::refs::GitDir;
use super::renames::{self, Hook};
use super::{HostFiles, user};
use gix_hash::ObjectId;
use gix_object::bstr::ByteSlice;
use gix_object::{Kind, tree::EntryKind};
use gofer::git::config;
use gofer::git::index::{Entry, overlaps};
use gofer::git::programs::{Files, ProgramScanner, is_hook_name};
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The most new commits that are checked for one ref.
const MAX_NEW_COMMITS: usize = 2_000_000;
/// After this many commits, it pays to check whether the user's history has the next one already.
const FEW_COMMITS: usize = 64;
/// How far back a version is looked for.
const MAX_ANCESTORS: usize = 10_000;
/// The most bytes of guarded paths in one commit.
const MAX_PATH_BYTES: usize = 1 << 20;
const MAX_CACHED_COMMITS: usize = 16;

/// A path, with the mode and the id of what is there.
type Version = (Vec<u8>, u32, ObjectId);
type Versions = BTreeSet<Version>;

/// The guarded paths, relative to the top of a worktree.
pub struct Paths(BTreeSet<Vec<u8>>);

/// Why a ref, a stash or a staged file is held back.
#[derive(Clone)]
pub struct HoldReason {
    /// The path of the version that is not the user's. `None` if the objects could not be read.
    pub path: Option<Vec<u8>>,
    pub commit: Option<ObjectId>,
}

pub const UNREADABLE: HoldReason = HoldReason { path: None, commit: None };

impl Paths {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `path` is a guarded path, is below one, or is a directory above one.
    pub fn covers(&self, path: &[u8]) -> bool {
        self.0.iter().any(|guarded| overlaps(guarded, path))
    }

    /// The first guarded path whose last component appears in `text`, in any case.
    pub fn named_in(&self, text: &[u8]) -> Option<&[u8]> {
        let text = text.to_ascii_lowercase();
        let is_named = |path: &&Vec<u8>| {
            text.contains_str(path.rsplit_str("/").next().unwrap_or_default().to_ascii_lowercase())
        };
        self.0.iter().find(is_named).map(Vec::as_slice)
    }
}

impl GitDir {
    /// The git directories of the linked worktrees.
    pub fn linked(&self) -> impl Iterator<Item = PathBuf> {
        self.common.join("worktrees").read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
    }

    /// The git directory and the top of each worktree, the main one first.
    pub fn worktrees(&self) -> Vec<[PathBuf; 2]> {
        let scanner = ProgramScanner::new(&HostFiles, None);
        let settings = HostFiles.read(&self.common.join("config")).and_then(|text| config::parse(&text));
        let settings = settings.unwrap_or_default();
        let is_bare =
            config::last(&settings, "core", "bare") == Some(b"true") && !self.common.ends_with(".git");
        let main = match config::last(&settings, "core", "worktree") {
            Some(path) => Some(scanner.trace(&self.common.join(OsStr::from_bytes(path))).0),
            None => self.common.parent().filter(|_| !is_bare).map(Into::into),
        };
        let linked = self.linked().filter_map(|git_dir| {
            let top = scanner.pointer(&git_dir.join("gitdir"), "")?.parent()?.into();
            Some([git_dir, top])
        });
        main.map(|top| [self.common.clone(), top]).into_iter().chain(linked).collect()
    }

    /// The guarded paths of all of the repository's worktrees. `others` are host paths that git runs or reads as
    /// configuration for other repositories.
    pub fn guarded_paths(&self, others: &BTreeSet<PathBuf>) -> Paths {
        let (home, settings, mut paths) = (std::env::home_dir(), user::settings(), BTreeSet::new());
        for [git_dir, top] in self.worktrees() {
            let mut scanner = ProgramScanner::new(&HostFiles, home.as_deref());
            // If the settings cannot be read, any file of the worktree may be run.
            let is_unknown = scanner.worktree(&top, Some(&git_dir), &settings).is_err();
            let all = scanner.found.keys().chain(others).chain(is_unknown.then_some(&top));
            let inner =
                all.filter_map(|path| path.strip_prefix(&top).ok()).filter(|it| !it.starts_with(".git"));
            paths.extend(inner.map(|path| path.as_os_str().as_bytes().to_vec()));
        }
        Paths(paths)
    }
}

/// Tells whether commits contain a version of a guarded file that the repository did not have.
pub struct GuardedFileChecker {
    pub objects: Objects,
    pub paths: Paths,
    /// The worktrees whose guarded files no guest can have written.
    worktrees: Vec<PathBuf>,
    shallow: BTreeSet<ObjectId>,
    /// The values of the refs before the command.
    tips: BTreeSet<ObjectId>,
    /// The versions of the guarded files at `tips`, computed on demand.
    tip_versions: Option<Versions>,
    /// The commits that are the user's or were found to have no new version of a guarded file, each with all its history.
    passed: BTreeSet<ObjectId>,
    /// The user's commits that have been read. `frontier` has their unread parents, by commit time.
    read: BTreeSet<ObjectId>,
    frontier: BinaryHeap<(i64, Vec<ObjectId>)>,
    /// The commits that the user may merge into: those of the branches and of `HEAD`.
    heads: BTreeSet<ObjectId>,
    /// The guarded files of `heads`, computed on demand.
    hooks: Option<Rc<[Hook]>>,
    /// The directories above guarded paths that one of `heads` has, computed with `hooks`.
    directories: Vec<Vec<u8>>,
    cache: BTreeMap<ObjectId, Option<Rc<Versions>>>,
}

impl GuardedFileChecker {
    pub fn new(repo: &GitDir, paths: Paths, tips: BTreeSet<ObjectId>) -> anyhow::Result<Self> {
        let scanner = ProgramScanner::new(&HostFiles, None);
        let worktrees = repo
            .worktrees()
            .into_iter()
            .filter(|[git_dir, top]| scanner.git_directory(top).as_ref() == Some(git_dir));
        let shallow = HostFiles.read(&repo.common.join("shallow")).unwrap_or_default();
        let heads = repo
            .read()?
            .all()
            .filter(|(name, _)| name == "HEAD" || name.starts_with(b"refs/heads/"))
            .map(|it| it.1)
            .collect();
        Ok(Self {
            heads,
            hooks: None,
            directories: Vec::new(),
            objects: Objects::open(&[repo.common.join("objects")], repo.hash)?,
            paths,
            worktrees: worktrees.map(|[_, top]| top).collect(),
            shallow: shallow.lines().filter_map(|line| ObjectId::from_hex(line).ok()).collect(),
            passed: tips.clone(),
            frontier: [(i64::MAX, tips.iter().copied().collect())].into(),
            tips,
            tip_versions: None,
            read: BTreeSet::new(),
            cache: BTreeMap::new(),
        })
    }

    /// The versions of guarded files in the tree at the path `above`. `None` if the objects cannot be read.
    fn versions_in(&self, above: &[u8], tree: ObjectId) -> Option<Versions> {
        let (mut pending, mut versions) = (vec![(above.to_vec(), tree)], Versions::new());
        let mut budget = MAX_PATH_BYTES;
        while let Some((above, tree)) = pending.pop() {
            for (name, kind, id) in self.objects.tree(tree)? {
                let path = [&above[..], &name].concat();
                if self.paths.covers(&path) {
                    budget = budget.checked_sub(path.len() + 1)?;
                    match kind {
                        EntryKind::Tree => pending.push(([&path[..], b"/"].concat(), id)),
                        kind => _ = versions.insert((path, kind as u32, id)),
                    }
                }
            }
        }
        Some(versions)
    }

    fn versions(&mut self, commit: ObjectId) -> Option<Rc<Versions>> {
        if let Some(versions) = self.cache.get(&commit) {
            return versions.clone();
        }
        if self.cache.len() == MAX_CACHED_COMMITS {
            self.cache.clear();
        }
        let versions = self.objects.commit(commit).and_then(|it| self.versions_in(b"", it.tree)).map(Rc::new);
        self.cache.entry(commit).or_insert(versions).clone()
    }

    /// Whether the commit is in the history of `tips`. False if that cannot be told.
    fn is_in_user_history(&mut self, commit: &Commit, skew: i64) -> bool {
        while !self.passed.contains(&commit.id)
            && self.frontier.peek().is_some_and(|(time, _)| time.saturating_add(skew) >= commit.time)
        {
            let ids = self.frontier.pop().into_iter().flat_map(|(_, ids)| ids);
            for found in ids.filter(|id| self.read.insert(*id)).filter_map(|id| self.objects.commit(id)) {
                self.passed.insert(found.id);
                self.frontier.push((found.time, found.parents));
            }
        }
        self.passed.contains(&commit.id)
    }

    fn is_in_worktree(&self, (path, mode, id): &Version) -> bool {
        let has = |top: &PathBuf| {
            let file = top.join(OsStr::from_bytes(path));
            let (kind, contents) = match file.symlink_metadata().ok()? {
                status if status.is_symlink() => {
                    (EntryKind::Link, file.read_link().ok()?.into_os_string().into_vec())
                }
                status if status.mode() & 0o100 == 0 => (EntryKind::Blob, HostFiles.read(&file)?),
                _ => (EntryKind::BlobExecutable, HostFiles.read(&file)?),
            };
            Some(
                kind as u32 == *mode
                    && gix_object::compute_hash(id.kind(), Kind::Blob, &contents).ok()? == *id,
            )
        };
        // A guest can put a link on the way to a path that only another worktree guards.
        let is_direct = |top: &&PathBuf| {
            let above = top.join(Path::new(OsStr::from_bytes(path)).parent().unwrap_or("".as_ref()));
            ProgramScanner::new(&HostFiles, None).trace(&above).1.is_empty()
        };
        self.worktrees.iter().filter(is_direct).any(|top| has(top) == Some(true))
    }

    /// The path of the first version that is not in a worktree, at a tip, or in the history of `bases`.
    fn first_unknown_version(&mut self, mut versions: Versions, bases: &[ObjectId]) -> Option<Vec<u8>> {
        versions.retain(|version| !self.is_in_worktree(version));
        versions.first()?;
        if self.tip_versions.is_none() {
            let all = self.tips.clone().into_iter().filter_map(|tip| self.versions(tip));
            self.tip_versions = Some(all.flat_map(Rc::unwrap_or_clone).collect());
        }
        versions.retain(|version| !self.tip_versions.as_ref().is_some_and(|it| it.contains(version)));
        let mut seen = BTreeSet::from_iter(bases.iter().copied());
        let mut pending = std::collections::VecDeque::from(bases.to_vec());
        while let Some(id) =
            pending.pop_front().filter(|_| !versions.is_empty() && seen.len() < MAX_ANCESTORS)
        {
            self.versions(id).inspect(|had| versions.retain(|version| !had.contains(version)));
            pending.extend(self.parents(id).into_iter().filter(|parent| seen.insert(*parent)));
        }
        versions.pop_first().map(|version| version.0)
    }

    /// A commit's parents, without those that a shallow repository lacks.
    fn parents(&self, id: ObjectId) -> Vec<ObjectId> {
        let mut parents = self.objects.commit(id).map(|commit| commit.parents).unwrap_or_default();
        parents.retain(|parent| !self.shallow.contains(&id) || self.objects.has(*parent));
        parents
    }

    /// Checks a ref's value, and every new commit in its history.
    pub fn commits(&mut self, tip: ObjectId) -> Result<(), HoldReason> {
        if self.passed.contains(&tip) {
            return Ok(());
        }
        // A missing object is refused, since a later guest could supply it.
        let tip = match self.objects.peel(tip).ok_or(UNREADABLE)? {
            (_, Kind::Blob) => return Ok(()),
            (tree, Kind::Tree) => {
                let versions = self.versions_in(b"", tree).ok_or(UNREADABLE)?;
                let path = self.first_unknown_version(versions, &[]);
                return path.map_or(Ok(()), |path| Err(HoldReason { path: Some(path), commit: None }));
            }
            (commit, _) => commit,
        };
        let (mut seen, mut pending) = (BTreeSet::from([tip]), vec![tip]);
        while let Some(id) = pending.pop() {
            if self.passed.contains(&id) {
                continue;
            }
            let commit = self.objects.commit(id).filter(|it| it.id == id && seen.len() < MAX_NEW_COMMITS);
            let commit = commit.ok_or(UNREADABLE)?;
            if seen.len() > FEW_COMMITS && self.is_in_user_history(&commit, 0) {
                continue;
            }
            let (parents, commit_versions) = (self.parents(id), self.versions(id));
            let mut changed = commit_versions.as_deref().cloned().unwrap_or_default();
            for had in parents.iter().filter_map(|parent| self.versions(*parent)) {
                changed.retain(|version| !had.contains(version));
            }
            if commit_versions.is_none() || !changed.is_empty() {
                if self.is_in_user_history(&commit, CLOCK_SKEW) {
                    continue;
                }
                // A forged id can make a commit its own ancestor, so only versions in the user's history count as known.
                let bases = self.bases(&parents);
                let path = self.first_unknown_version(changed, &bases);
                if commit_versions.is_none() || path.is_some() {
                    return Err(HoldReason { path, commit: Some(id) });
                }
            }
            if let Some(path) = commit_versions
                .and_then(|commit_versions| self.rename_target_at_risk(&commit, &commit_versions, &parents))
            {
                if self.is_in_user_history(&commit, CLOCK_SKEW) {
                    continue;
                }
                return Err(HoldReason { path: Some(path), commit: Some(id) });
            }
            pending.extend(parents.into_iter().filter(|parent| seen.insert(*parent)));
        }
        self.passed.extend(seen);
        Ok(())
    }

    fn hooks(&mut self) -> Rc<[Hook]> {
        if let Some(hooks) = &self.hooks {
            return hooks.clone();
        }
        let all = self.heads.clone().into_iter().filter_map(|head| self.versions(head));
        let all: Versions = all.flat_map(Rc::unwrap_or_clone).collect();
        // A directory that has no hook yet can get one too.
        let above = |path: &[u8]| Vec::from_iter(path.find_iter("/").map(|at| path[..at].to_vec()));
        let is_tracked =
            |it: &Vec<u8>| self.heads.iter().any(|head| self.objects.entry_at(*head, it).is_some());
        let paths = self.paths.0.iter().chain(all.iter().map(|version| &version.0));
        let directories = BTreeSet::from_iter(paths.flat_map(|path| above(path)));
        self.directories = directories.into_iter().filter(is_tracked).collect();
        let hooks = all.into_iter().filter_map(|(path, _, id)| Hook::read(&self.objects, path, id));
        self.hooks.insert(hooks.collect()).clone()
    }

    /// A guarded file that the commit lacks, and into which a merge could carry another of its files by
    /// [taking that or its directory for renamed](renames). `commit_versions` are the commit's versions.
    fn rename_target_at_risk(
        &mut self,
        commit: &Commit,
        commit_versions: &Versions,
        parents: &[ObjectId],
    ) -> Option<Vec<u8>> {
        let has = |versions: &Versions, path: &[u8]| {
            versions
                .range((path.to_vec(), 0, commit.id.kind().null())..)
                .next()
                .is_some_and(|it| it.0 == path)
        };
        let hooks = self.hooks();
        let lacking: Vec<_> = hooks.iter().filter(|hook| !has(commit_versions, &hook.path)).collect();
        let directories = self.directories.iter().filter(|it| self.objects.entry_at(commit.id, it).is_none());
        let directories: Vec<_> = directories.cloned().collect();
        let first = lacking.first().map(|hook| &hook.path).or(directories.first())?;
        let parent = parents.first().and_then(|parent| self.objects.commit(*parent));
        let had = parent.as_ref().and_then(|parent| self.versions(parent.id)).unwrap_or_default();
        // Once the hook has gone, a file that was there all along counts too.
        let parent = parent.filter(|_| !lacking.iter().any(|hook| has(&had, &hook.path)));
        let is_ordinary = |path: &[u8]| !self.paths.covers(path);
        let files = renames::changed_files(&self.objects, parent.map(|it| it.tree), commit.tree, is_ordinary);
        let Some(files) = files else { return Some(first.clone()) };
        let hook = lacking.iter().find(|hook| files.iter().any(|(_, id)| hook.resembles(&self.objects, *id)));
        let moved = |path: &[u8], directory: &[u8]| {
            // The top of a worktree is never renamed, so what moves is what follows one of the slashes.
            let mut ends = path.find_iter("/").map(|at| &path[at + 1..]);
            ends.find_map(|end| {
                let target = [directory, b"/", end].concat();
                let is_hook =
                    end.split_str("/").next().is_some_and(is_hook_name) && self.paths.covers(&target);
                (is_hook || self.paths.0.contains(&target)).then_some(target)
            })
        };
        hook.map(|hook| hook.path.clone())
            .or_else(|| files.iter().find_map(|(path, _)| directories.iter().find_map(|it| moved(path, it))))
    }

    /// The nearest of the user's own commits in the history of `commits`.
    fn bases(&mut self, commits: &[ObjectId]) -> Vec<ObjectId> {
        let (mut seen, mut pending) = (BTreeSet::from_iter(commits.iter().copied()), commits.to_vec());
        let mut bases = Vec::new();
        while let Some(id) = pending.pop().filter(|_| seen.len() < MAX_ANCESTORS) {
            match self.objects.commit(id) {
                Some(commit) if self.is_in_user_history(&commit, CLOCK_SKEW) => bases.push(id),
                _ => pending.extend(self.parents(id).into_iter().filter(|parent| seen.insert(*parent))),
            }
        }
        bases
    }

    /// Checks an entry of the index. `head` is the commit that is checked out.
    pub fn entry(
        &mut self,
        Entry { path, mode, id, .. }: &Entry,
        head: Option<ObjectId>,
    ) -> Result<(), HoldReason> {
        let id = ObjectId::from_hex(id.as_bytes()).map_err(|_| UNREADABLE)?;
        let versions = match path.ends_with(b"/") {
            true => self.versions_in(path, id).ok_or(UNREADABLE)?,
            false => [(path.clone(), *mode, id)].into(),
        };
        let path = self.first_unknown_version(versions, head.as_slice());
        path.map_or(Ok(()), |path| Err(HoldReason { path: Some(path), commit: None }))
    }
}
