//! Answering the gofer's [proposals](gofer::git::proposal) while a command runs, and telling afterwards what was held back.
//!
//! Nothing here takes a lock of git's, since the guest's git holds one and waits for the answer.

use super::guarded::{GuardedFileChecker, HoldReason, UNREADABLE};
use super::hold::{Hold, held_name};
use super::refs::{GitDir, STASH, Target};
use super::{packs, reftable};
use anyhow::Result;
use gix_hash::ObjectId;
use gix_object::bstr::BString;
use gofer::git::index::Entry;
use gofer::git::proposal::{Proposal, Subject};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// For one command. Further values are refused all the same, but not kept.
const MAX_HELD: usize = 4096;
const MAX_ACCEPTED: usize = 1 << 16;

thread_local! {
    /// The last `Check` that was used in this command, with the git directory and the guarded paths that it was made for.
    /// Gitoxide's store of objects cannot go to another thread, as the supervisor's state must.
    static CHECK: RefCell<Option<(GitDirKey, Vec<OsString>, GuardedFileChecker)>> = const { RefCell::new(None) };
}

/// The device and inode number of a common directory. A guest can move another directory to its path.
type Inode = (u64, u64);
/// A git directory, with its common one.
type GitDirKey = (PathBuf, Inode);

fn inode_of(common: &Path) -> std::io::Result<Inode> {
    common.metadata().map(|it| (it.dev(), it.ino()))
}

enum Value {
    Ref(BString, Option<ObjectId>),
    Staged(Entry),
}

struct Held {
    repo: GitDir,
    value: Value,
    reason: HoldReason,
}

#[derive(Default)]
pub struct Proposals {
    held: Vec<Held>,
    /// By the common directory, the commits that were approved and have reached the host. Their objects cannot change.
    accepted: BTreeMap<Inode, BTreeSet<ObjectId>>,
}

/// Every ref of the host's is the user's, or was found to change no guarded file.
fn new_check(repo: &GitDir, guarded: &[OsString]) -> Result<GuardedFileChecker> {
    let paths = repo.guarded_paths(&guarded.iter().map(PathBuf::from).collect());
    GuardedFileChecker::new(repo, paths, repo.read()?.all().map(|(_, id)| id).collect())
}

fn verdict(repo: &GitDir, check: &mut GuardedFileChecker, subject: &Subject) -> Result<(), HoldReason> {
    let refs = || repo.read().map_err(|_| UNREADABLE);
    match subject {
        _ if check.paths.is_empty() => Ok(()),
        Subject::Ref { text, .. } => check.target(&Target::parse(text).ok_or(UNREADABLE)?),
        Subject::Staged(entry) => check.entry(entry, refs().map(|it| it.id(it.current()))?),
        Subject::Revisions(words) => check.words(repo, words.iter().map(Vec::as_slice)).1.map_or(Ok(()), Err),
        Subject::Patch(text) => check.patch(text),
        Subject::Tables(list) => {
            let tables = reftable::link_tables(list, &[&repo.git_dir, &repo.common], repo.hash);
            let tables = tables.map_err(|_| UNREADABLE)?;
            let new = reftable::read(tables.path()).map_err(|_| UNREADABLE)?;
            new.targets.values().try_for_each(|target| check.target(target))?;
            new.stashes.iter().try_for_each(|(id, _)| check.commits(*id))?;
            let [old, new] = [&repo.git_dir, tables.path()].map(reftable::reflog_revisions);
            let (old, new) = (old.unwrap_or_default(), new.map_err(|_| UNREADABLE)?);
            check.words(repo, new.difference(&old).map(Vec::as_slice)).1.map_or(Ok(()), Err)
        }
        Subject::Pack(_) => Ok(()),
    }
}

impl Proposals {
    /// Whether the change may reach the host.
    pub fn judge(&mut self, proposal: Proposal) -> bool {
        let key = Path::new(&proposal.git_dir).to_owned();
        let warn =
            |error: &anyhow::Error| log::warn!("cannot check a change to {}: {error:#}", key.display());
        self.try_to_judge(proposal).inspect_err(warn).unwrap_or(false)
    }

    fn try_to_judge(&mut self, Proposal { git_dir, common, guarded, subject }: Proposal) -> Result<bool> {
        if let Subject::Pack(index) = &subject {
            return Ok(packs::check(index.as_ref()));
        }
        let repo = GitDir::new(git_dir.as_ref(), common.as_ref());
        let key = (repo.git_dir.clone(), inode_of(&repo.common)?);
        let earlier = CHECK.take().filter(|(known, paths, _)| *known == key && *paths == guarded);
        // An earlier check does not know what the user has committed since, so its approval is
        // trusted but its refusal is not.
        let earlier = earlier.and_then(|(_, _, mut it)| verdict(&repo, &mut it, &subject).ok().and(Some(it)));
        let has_passed = earlier.is_some();
        let mut check = earlier.map_or_else(|| new_check(&repo, &guarded), Ok)?;
        let reason = if has_passed { None } else { verdict(&repo, &mut check, &subject).err() };
        let may_arrive = reason.is_none();
        let value = match subject {
            Subject::Ref { name, text } => {
                Some(Value::Ref(name.into(), Target::parse(&text).and_then(|target| target.id())))
            }
            Subject::Staged(entry) => Some(Value::Staged(entry)),
            _ => None,
        };
        match (value, reason) {
            (Some(value), Some(reason)) => self.hold(Held { repo, value, reason }, &check)?,
            (Some(Value::Ref(_, id)), None) => {
                let accepted = self.accepted.entry(key.1).or_default();
                accepted.extend(id.filter(|_| accepted.len() < MAX_ACCEPTED));
            }
            _ => {}
        }
        CHECK.set(Some((key, guarded, check)));
        Ok(may_arrive)
    }

    /// Gives a refused value a ref at once, so that it outlasts a crash. An earlier value of the same ref in its
    /// history then needs no ref or warning of its own.
    fn hold(&mut self, mut new: Held, check: &GuardedFileChecker) -> Result<()> {
        if let Value::Ref(_, id) = &mut new.value {
            *id = id.filter(|id| check.objects.has(*id));
        }
        let is_superseded = |old: &mut Held| {
            old.repo.git_dir == new.repo.git_dir
                && match (&old.value, &new.value) {
                    (Value::Ref(name, old), Value::Ref(same, new)) => {
                        name == same && old.is_none_or(|old| check.objects.reaches(*new, old))
                    }
                    (Value::Staged(old), Value::Staged(new)) => (&old.path, &old.id) == (&new.path, &new.id),
                    _ => false,
                }
        };
        let superseded: Vec<_> = self.held.extract_if(.., is_superseded).collect();
        if self.held.len() < MAX_HELD {
            let kept = new.kept().filter(|(_, id)| check.objects.has(*id));
            kept.iter().try_for_each(|(name, id)| new.repo.write_loose(name, *id))?;
            superseded.iter().filter(|old| old.kept() != kept).for_each(Held::release);
            self.held.push(new);
        }
        Ok(())
    }

    pub fn accepted(&self, common: &Path) -> BTreeSet<ObjectId> {
        inode_of(common).ok().and_then(|it| self.accepted.get(&it)).cloned().unwrap_or_default()
    }

    /// Warns about what was held back, after a command. `find` says where a common directory is now.
    pub fn warn(mut self, find: impl Fn(&Path) -> Option<PathBuf>) {
        for Held { repo, .. } in &mut self.held {
            if let Some((common, rest)) = find(&repo.common).zip(repo.git_dir.strip_prefix(&repo.common).ok())
            {
                *repo =
                    GitDir::new(&common.components().chain(rest.components()).collect::<PathBuf>(), &common);
            }
        }
        let (mut ids, mut lines) = (BTreeSet::new(), 0);
        self.held.sort_by_key(|held| matches!(held.value, Value::Staged(_)));
        let guarded = CHECK.take().map(|(_, guarded, _)| guarded).unwrap_or_default();
        let mut checks = BTreeMap::new();
        for held @ Held { repo, value, reason } in &self.held {
            let Ok(check) = checks.entry(&repo.git_dir).or_insert_with(|| new_check(repo, &guarded)) else {
                continue;
            };
            let mut hold = Hold::new(repo, check, &mut ids, &mut lines);
            let outcome = match value {
                Value::Ref(name, Some(id)) if name == STASH => hold.warn_of_stash(*id, reason),
                Value::Ref(name, id) => hold.warn_of_withheld(name.as_ref(), *id, reason),
                Value::Staged(entry) => {
                    held.release();
                    hold.warn_of_staged(entry, reason)
                }
            };
            if let Err(error) = outcome {
                log::warn!("cannot hold back what the sandbox did to {}: {error:#}", repo.git_dir.display());
            }
        }
        self.held.last().inspect(|held| held.repo.warn_of_the_rest(lines));
    }
}

impl Held {
    /// The ref that keeps this value, and its id.
    fn kept(&self) -> Option<(String, ObjectId)> {
        let (name, id) = match &self.value {
            Value::Ref(name, id) => (&name[..], (*id)?),
            Value::Staged(entry) => (&b"index"[..], ObjectId::from_hex(entry.id.as_bytes()).ok()?),
        };
        Some((held_name(name, id), id))
    }

    fn release(&self) {
        // If the removal fails, the ref only keeps more objects than are needed.
        self.kept().inspect(|(name, _)| _ = std::fs::remove_file(self.repo.common.join(name)));
    }
}
