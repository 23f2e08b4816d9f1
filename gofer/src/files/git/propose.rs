//! Asks the supervisor for approval before a ref, an index or the state of a git command reaches the host.
//!
//! The user's git may check out the commits and blobs that those name at any moment. Only repositories with a hook or
//! included settings in the worktree need approval. A refused change stays private if it comes by a rename, as git
//! writes refs, or is to one of the files that git writes in place as it pulls. Any other refused write fails.
//!
//! A new repository or worktree cannot be judged while it is half made, so the host's index is locked there instead.

use super::history::MAX_LIST;
use super::scope::is_within;
use super::{FileId, GuardedDirectory};
use crate::files::Action;
use crate::files::copy::TempFile;
use crate::files::resolve::{PathFd, join, split};
use crate::git::journal::Change;
use crate::git::layout::{self, COMMIT_FILES, Class, INDEX_LOCK};
use crate::git::proposal::{Proposal, Subject};
use crate::protocol::FileStat;
use abi::errno::*;
use gix_ref::bstr::ByteSlice;
use rustix::fs::RenameFlags;
use std::collections::BTreeSet;
use std::os::fd::AsFd;

pub const BRINGS_HOOK: &str = "it names a commit that changes what git on the host runs or obeys";
/// The largest file whose contents are sent for approval.
pub const MAX_PROPOSED_SIZE: u64 = 4 << 20;
/// The most words in one proposal.
const MAX_WORDS: usize = 4096;
/// With more linked worktrees, one of them is assumed to have hooks.
const MAX_WORKTREES: usize = 64;

impl GuardedDirectory<'_, '_> {
    fn has_guarded_files(&self, git_directory: &PathFd) -> bool {
        let paths = self
            .server
            .guarded_directory(git_directory)
            .ok()
            .flatten()
            .map(|guarded_dir| guarded_dir.guarded_paths());
        paths.iter().flatten().any(|path| match &path[..] {
            // `.lfsconfig` is guarded in every worktree, but only Git LFS reads it.
            b".lfsconfig" => self.repository().is_ok_and(|[_, common]| common.has("lfs")),
            path => path != b".git" && !path.starts_with(b".git/"),
        })
    }

    /// Whether a commit could change a file that the host's git runs or reads as configuration, because a worktree of
    /// this repository has one. False for a new repository, and in a review's layer.
    pub(super) fn can_track_hooks(&self) -> bool {
        !self.is_new() && self.has_worktree_with_hooks()
    }

    fn has_worktree_with_hooks(&self) -> bool {
        let Some(repository) = self.scope.repository else { return false };
        let (export, path) =
            (self.directory.export, &self.directory.relative_path()[..repository.common_length]);
        let find = || {
            let (common, worktrees) = (export.follow(path)?, export.follow(&join(path, b"worktrees")));
            let names = worktrees.as_ref().map_or(Ok(Vec::new()), PathFd::entries)?;
            let mut linked = names.iter().filter_map(|(name, _)| worktrees.as_ref().ok()?.child(name).ok());
            SysResult::Ok(
                names.len() > MAX_WORKTREES
                    || self.has_guarded_files(&common)
                    || linked.any(|git_dir| self.has_guarded_files(&git_dir)),
            )
        };
        // A review's layer is not the user's repository yet.
        export.layer.is_none()
            && self
                .server
                .scope_at(self.git, export, path)
                .map_or(true, |common| *common.can_track_hooks.get_or_init(|| find().unwrap_or(true)))
    }

    /// Call before a change to a git directory. If that is new and may get hooks from a checkout, locks its index.
    pub(super) fn lock_index_if_needed(&self, git_dir: &PathFd) -> SysResult<()> {
        if !self.is_new() || self.is_index_locked(git_dir) {
            return Ok(());
        }
        // The directory may have no worktree yet, so it stands in for one.
        let top = git_dir.export.host_path(git_dir.relative_path());
        let by_settings = self.server.scan_programs(self.git, &top, |_| None);
        // `.lfsconfig` runs nothing, and a new repository cannot be pushed.
        let is_hook = |path: &[u8]| !path.ends_with(b".lfsconfig");
        let is_linked = self.scope.repository.is_some_and(|it| it.length != it.common_length);
        let guarded =
            self.server.guarded_directory(git_dir)?.map(|it| it.guarded_paths()).unwrap_or_default();
        let may_get_hooks = is_linked && self.has_worktree_with_hooks()
            || by_settings.keys().any(|it| is_within(it, &top) && is_hook(it.as_os_str().as_encoded_bytes()))
            || guarded.iter().any(|it| is_hook(it) && it != b".git" && !it.starts_with(b".git/"));
        if may_get_hooks { self.lock_index(git_dir) } else { Ok(()) }
    }

    pub(super) fn is_index_locked(&self, git_dir: &PathFd) -> bool {
        self.git.index_locked.lock().contains(&FileId::of(&git_dir.status))
    }

    /// Makes each command of the host's git that would check out files fail, until the supervisor has checked the
    /// git directory. Guests do not see the lock.
    pub(super) fn lock_index(&self, git_dir: &PathFd) -> SysResult<()> {
        if git_dir.export.layer.is_some() {
            return Ok(());
        }
        self.append_change(b"index.lock", false, || Ok(Change::All))?;
        let model = FileStat { mode: git_dir.status.mode & 0o666, ..git_dir.status };
        self.git.install(git_dir, b"index.lock", INDEX_LOCK, &model)?;
        self.git.index_locked.lock().insert(FileId::of(&git_dir.status));
        Ok(())
    }

    pub(super) fn propose(&self, subject: Subject) -> SysResult<bool> {
        let Some(ask) = &self.server.policy.approve_git_change else { return Ok(true) };
        let [git_dir, common] = self.repository()?.map(|it| it.export.host_path(it.relative_path()).into());
        self.record(b"proposal", false, || Ok(Change::Proposed))?;
        Ok(ask(Proposal { git_dir, common, guarded: self.git.all_guarded(), subject }))
    }

    pub(super) fn propose_revisions<'w>(&self, words: impl Iterator<Item = &'w [u8]>) -> SysResult<bool> {
        let words = BTreeSet::from_iter(words.filter(|word| word.iter().any(|digit| *digit != b'0')));
        for words in Vec::from_iter(words).chunks(MAX_WORDS) {
            if !self.propose(Subject::Revisions(words.iter().map(|word| word.to_vec()).collect()))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the contents of the entry `name` need approval before they reach the host.
    pub(super) fn needs_approval(&self, name: &[u8]) -> bool {
        let needs_approval = |path: Vec<u8>| match layout::state_of(&path) {
            Some(_) if layout::is_patch(&path) => true,
            Some(state) => state.as_bytes() == path || COMMIT_FILES.iter().any(|it| it.as_bytes() == name),
            None => Class::of_file(&path) == Class::Ref && path != b"shallow",
        };
        self.path_in_git_dir(name).is_some_and(needs_approval) && self.can_track_hooks()
    }

    /// Whether the host's entry `name` may hold `text`.
    pub(super) fn is_approved(&self, name: &[u8], text: &[u8]) -> SysResult<bool> {
        let Some(path) = self.path_in_git_dir(name).filter(|_| !text.is_empty() && self.needs_approval(name))
        else {
            return Ok(true);
        };
        let is_log = path.starts_with(b"logs/");
        if is_log || path == b"packed-refs" {
            let old = self.directory.contents_of(name, MAX_LIST)?;
            let (old, new) = match text.strip_prefix(&old[..]).filter(|_| old.ends_with(b"\n")) {
                Some(appended) => (BTreeSet::new(), appended),
                None => (old.lines().collect(), text),
            };
            let lines = new.lines().filter(|line| !old.contains(line) && !line.starts_with(b"#"));
            if is_log {
                return self.propose_revisions(lines.flat_map(layout::reflog_revisions));
            }
            let words = lines.filter_map(|line| line.fields().next());
            return self.propose_revisions(words.map(|word| word.strip_prefix(b"^").unwrap_or(word)));
        }
        match &path[..] {
            _ if self.is_state(name) && !layout::is_patch(&path) => {
                self.propose_revisions(text.lines().filter_map(|it| it.fields().next()))
            }
            _ if text.len() as u64 > MAX_PROPOSED_SIZE => Ok(false),
            b"reftable/tables.list" => self.propose(Subject::Tables(text.into())),
            _ if layout::is_patch(&path) => self.propose(Subject::Patch(text.into())),
            _ => self.propose(Subject::Ref { name: path, text: text.into() }),
        }
    }

    /// Like `is_approved`, for a rename or a link. Gives the guest a private copy of `file` if the host may not have it.
    pub(super) fn withhold(&self, name: &[u8], text: &[u8], file: &PathFd) -> SysResult<bool> {
        if self.is_approved(name, text)? {
            return Ok(false);
        }
        // With a private list, the host would miss the guest's later changes to all the other refs.
        if matches!(name, b"packed-refs" | b"tables.list") {
            return Err(self.deny(Action::Write, name, BRINGS_HOOK));
        }
        self.overlay_with(name, text, &file.status).and(Ok(true))
    }

    /// Whether `name`, of the class `Object`, is one that an approval depends on. No guest may be able to write it later.
    pub(super) fn must_be_immutable(&self, name: &[u8]) -> bool {
        !name.ends_with(b".promisor")
            && self.path_in_git_dir(name).is_some_and(|path| !path.starts_with(b"lfs/"))
            && self.can_track_hooks()
    }

    /// Gives the host a copy of `file` as the entry `name`, of the class `Object`.
    pub(super) fn install_object(&self, name: &[u8], file: &PathFd) -> SysResult<()> {
        let [_, common] = self.repository()?;
        // The guest can neither see nor write what is in a git directory's top under such a name.
        let (temp, _) = TempFile::copy(file, common.fd.as_fd(), false)?;
        let is_pack =
            self.path_in_git_dir(name).is_some_and(|it| split(&it).0.eq_ignore_ascii_case(b"objects/pack"));
        // Git itself does not wait for a loose object to reach the disk.
        if is_pack || self.path_in_git_dir(name).is_some_and(|it| it.starts_with(b"reftable/")) {
            temp.sync()?;
        }
        temp.rename(&self.directory.fd, name, RenameFlags::NOREPLACE)?;
        let index = self.host_path(name).with_extension("idx");
        let is_there = |path: &std::path::Path| self.server.pin_host_path(path).is_some();
        if is_pack && is_there(&index) && is_there(&index.with_extension("pack")) {
            self.propose(Subject::Pack(index.into()))?;
        }
        Ok(())
    }
}
