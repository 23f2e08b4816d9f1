//! Checks a command's changes to git after it ends: reads the gofer's journal, checks new packs, holds back refs whose
//! checkout would install a guest's hook, and keeps the values that refs have lost.

use super::guarded::Paths;
use super::journal::Journal;
use super::prior_state::PriorState;
use super::proposals::Proposals;
use super::refs::GitDir;
use super::{hold, packs, removed};
use anyhow::Result;
use gofer::git::journal::{Change, Record};
use gofer::git::proposal::Proposal;
use gofer::git_guard::Notice;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A repository's number in the journal, and a path within its common directory.
type Key = (u64, PathBuf);
/// The ctimes of a pack's index and of the pack.
type Stamp = Vec<(i64, i64)>;

/// The paths at which a common directory may be now. The journal records a rename before it is tried.
#[derive(Default)]
struct CommonDir {
    inode: Option<u64>,
    paths: Vec<PathBuf>,
}

/// What is remembered from one command to the next.
#[derive(Default)]
struct Repositories {
    common_dirs: BTreeMap<u64, CommonDir>,
    guarded: BTreeSet<PathBuf>,
    /// The indexes of new packs, as they were checked. A guest may still have them open.
    packs: BTreeMap<Key, Stamp>,
    /// The proposals of the current command.
    proposals: Proposals,
}

#[derive(Default)]
pub struct GitChecker {
    /// The gofer has asked for a check after the command.
    pub is_pending: bool,
    journal: Option<Journal>,
    repositories: Repositories,
}

impl CommonDir {
    fn find(&self) -> Option<&PathBuf> {
        let mut paths = self.paths.iter().rev().filter(|path| path.join("HEAD").exists());
        let is_same = |path: &&PathBuf| path.metadata().ok().map(|it| it.ino()) == self.inode;
        // Some file systems number their files anew at each mount.
        paths.clone().find(is_same).or_else(|| paths.next())
    }
}

fn stamp(index: &Path) -> Stamp {
    let files = [index.to_owned(), index.with_extension("pack")];
    files.iter().filter_map(|path| path.metadata().ok()).map(|it| (it.ctime(), it.ctime_nsec())).collect()
}

/// `prior_states` is by the path of each git directory within `common`.
fn check_repository(
    common: &Path,
    prior_states: BTreeMap<PathBuf, PriorState>,
    repositories: &Repositories,
) -> Result<()> {
    let repo = |git_dir: PathBuf| {
        GitDir::new(&common.components().chain(git_dir.components()).collect::<PathBuf>(), common)
    };
    let mut prior_states: Vec<_> =
        prior_states.into_iter().map(|(git_dir, prior_state)| (repo(git_dir), prior_state)).collect();
    // A step that fails must not stop the others.
    let mut outcomes: Vec<_> =
        prior_states.iter_mut().map(|(repo, prior_state)| prior_state.read_tables(repo)).collect();
    outcomes.extend(
        prior_states
            .iter()
            .flat_map(|(repo, prior_state)| prior_state.shallow.iter().map(|old| repo.repair_shallow(old))),
    );
    let held = hold::hold_back(
        common,
        &mut prior_states,
        &repositories.guarded,
        &repositories.proposals.accepted(common),
    );
    // A new git directory that could not be checked stays locked.
    let mut new = prior_states.iter().filter(|(_, prior_state)| prior_state.is_new);
    outcomes.push(held.and_then(|()| new.try_for_each(|(repo, _)| repo.unlock_index())));
    outcomes.extend(
        prior_states.iter().filter_map(|(repo, prior_state)| Some(repo.refresh(prior_state.refreshed?))),
    );
    for (repo, prior_state) in prior_states.iter().filter(|(_, prior_state)| !prior_state.values.is_empty()) {
        let repo = if repo.git_dir.exists() { repo } else { &GitDir::new(common, common) };
        outcomes.push(repo.keep_unreachable(&prior_state.values, "the sandbox"));
    }
    outcomes.into_iter().collect()
}

impl Repositories {
    fn check_packs(&mut self) {
        self.packs.retain(|(repository, index), checked| {
            let Some(common) = self.common_dirs.get(repository).and_then(CommonDir::find) else {
                return false;
            };
            let index = common.join(index);
            let now = stamp(&index);
            now.len() < 2 || now == std::mem::replace(checked, now.clone()) || packs::check(&index)
        });
    }

    fn check_records(&mut self, records: &mut dyn Iterator<Item = Record>) {
        let (mut prior_states, mut removals) =
            (BTreeMap::<u64, BTreeMap<PathBuf, PriorState>>::new(), Vec::new());
        for record in records {
            match record {
                Record::CommonDir { repository, inode, path } => {
                    let common_dirs = self.common_dirs.entry(repository).or_default();
                    common_dirs.inode = inode.or(common_dirs.inode);
                    common_dirs.paths.retain(|known| *known != path);
                    common_dirs.paths.push(path.into());
                }
                Record::Guarded(paths) => self.guarded.extend(paths.into_iter().map(PathBuf::from)),
                Record::Change { repository, git_dir, change: Change::Pack(index) } => {
                    self.packs.insert((repository, Path::new(&git_dir).join(index)), Stamp::new());
                }
                Record::Change { repository, git_dir, change } => prior_states
                    .entry(repository)
                    .or_default()
                    .entry(git_dir.into())
                    .or_default()
                    .take(change),
                Record::Removed { from, to } => removals.push([from, to].map(PathBuf::from)),
            }
        }
        self.check_packs();
        for (repository, prior_states) in prior_states {
            // A repository that was removed is stored whole, so it needs no check.
            let is_in_use = |common: &&PathBuf| !removals.iter().any(|[_, to]| common.starts_with(to));
            if let Some(common) =
                self.common_dirs.get(&repository).and_then(CommonDir::find).filter(is_in_use)
                && let Err(error) = check_repository(common, prior_states, self)
            {
                log::warn!("cannot check what the sandbox did to {}: {error:#}", common.display());
            }
        }
        removals
            .iter()
            .filter(|[_, to]| to.exists())
            .for_each(|[from, to]| removed::store_and_warn(from, to));
    }
}

impl GitChecker {
    pub fn take(&mut self, notice: Notice) {
        match notice {
            Notice::NeedsCheck => self.is_pending = true,
            Notice::CheckDone => self.is_pending = false,
            Notice::NeedsJournal | Notice::Proposal(_) | Notice::Withheld(_) | Notice::Warning(_) => {}
        }
    }

    fn journal(&mut self) -> Result<&Journal> {
        Ok(match &mut self.journal {
            Some(journal) => journal,
            none => none.insert(Journal::create()?),
        })
    }

    /// For a gofer that waits for its journal.
    pub fn share_journal(&mut self) -> Option<OwnedFd> {
        let tell = |error: &anyhow::Error| log::warn!("cannot keep a journal of changes to git: {error:#}");
        self.journal().and_then(Journal::share).inspect_err(tell).ok()
    }

    /// For a gofer that waits to hear whether a change may reach the host.
    pub fn judge(&mut self, proposal: Proposal) -> bool {
        self.repositories.proposals.judge(proposal)
    }

    /// Journals the changes that this process is about to make to a git directory on a guest's behalf. `distant` are
    /// the guarded paths that the gofer has found. `changes` gets those of the repository.
    pub fn record_changes(
        &mut self,
        repo: &GitDir,
        distant: &BTreeSet<PathBuf>,
        changes: impl FnOnce(&Paths) -> Result<Vec<Change>>,
    ) -> Result<()> {
        let others = &super::discover::guarded_in(&repo.worktrees()) | distant;
        let guarded = repo.guarded_paths(&others);
        if guarded.is_empty() {
            return Ok(());
        }
        let common_dirs = &mut self.repositories.common_dirs;
        let known = common_dirs.iter().find(|(_, it)| it.paths.contains(&repo.common));
        let repository = known.map_or(common_dirs.len() as u64, |it| *it.0);
        common_dirs.entry(repository).or_default().paths = vec![repo.common.clone()];
        let git_dir = repo.git_dir.strip_prefix(&repo.common)?;
        let mut records = vec![
            Record::CommonDir { repository, inode: None, path: (&repo.common).into() },
            Record::Guarded(others.into_iter().map(Into::into).collect()),
        ];
        records.extend(changes(&guarded)?.into_iter().map(|change| Record::Change {
            repository,
            git_dir: git_dir.into(),
            change,
        }));
        self.journal()?.append(&records)
    }

    /// Checks the new packs again, after a command that changed nothing through the gofer.
    pub fn check_packs(&mut self) {
        self.repositories.check_packs();
    }

    /// Checks the journal's new records. Nothing may be appending to it.
    pub fn finish(&mut self) {
        let check_records = |journal: &mut Journal| {
            journal.check_new_records(|records| self.repositories.check_records(records))
        };
        if let Some(Err(error)) = self.journal.as_mut().map(check_records) {
            log::warn!("cannot read the journal of changes to git: {error:#}");
        }
        let Repositories { proposals, common_dirs, .. } = &mut self.repositories;
        let find = |old: &Path| {
            common_dirs.values().rfind(|it| it.paths.iter().any(|it| it == old))?.find().cloned()
        };
        std::mem::take(proposals).warn(find);
    }
}

/// `cloison check-git`: takes over the journal that is the standard input, once its owner has gone.
pub fn take_over(path: Option<PathBuf>) -> Result<()> {
    GitChecker { journal: Journal::inherit(path)?, ..GitChecker::default() }.finish();
    Ok(())
}
