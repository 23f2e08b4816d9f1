//! Enforces the path rules on each request.
//!
//! A file under a rule gets no other name, and neither it nor a directory above it ever moves. So the path by which a
//! request reaches it is its true one, however requests race.

use super::git::{Git, Notice};
use super::resolve::{PathFd, join};
use super::rules::{PathRules, RuleMatches};
use super::{Action, Event, Export, Server};
use abi::{errno::*, file::FileKind};
use rustix::fs::OFlags;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The rules that the gofer enforces, and to whom it reports.
#[derive(Default)]
pub struct ServerPolicy {
    pub rules: PathRules,
    /// `None` if no export guards git.
    pub git: Option<Git>,
    pub git_listener: Option<Box<dyn Fn(Notice) + Send + Sync>>,
    /// Gives the empty file for git's journal, when the first record is due.
    pub git_journal: Option<Box<dyn Fn() -> Option<std::os::fd::OwnedFd> + Send + Sync>>,
    /// Asks whether a change may reach a repository whose hooks or included settings lie in its worktree.
    pub approve_git_change: Option<Box<dyn Fn(crate::git::proposal::Proposal) -> bool + Send + Sync>>,
    /// Called with each denial before the guest gets its error.
    pub listener: Option<Box<dyn Fn(Event) + Send + Sync>>,
    /// `listener` is also called with each change.
    pub report_changes: bool,
    /// Waits until the reports so far are in the audit log, and says whether that can take more. `None` without a log.
    pub wait_for_audit_log: Option<Box<dyn Fn() -> bool + Send + Sync>>,
}

impl Server {
    pub(super) fn deny(&self, act: Action, export: &Export, path: &[u8], rule: &str) -> Errno {
        if let Some(listener) = &self.policy.listener {
            listener(Event::new(act, &export.host_path(path), Some(rule.into())));
        }
        EACCES
    }

    /// Reports a change to `file`, or to its entry `name`.
    pub(super) fn note(&self, act: Action, file: &PathFd, name: &[u8]) {
        if let Some(listener) = self.policy.listener.as_ref().filter(|_| self.policy.report_changes)
            && let Some(relative_path) = &file.relative_path
            && !self.is_private_entry(file, name)
        {
            listener(Event::new(act, &file.export.host_path(&join(relative_path, name)), None));
        }
    }

    fn enforce(&self, rule: Option<usize>, act: Action, file: &PathFd, name: &[u8]) -> SysResult<()> {
        let Some(rule) = rule else { return Ok(()) };
        Err(self.deny(act, file.export, &join(file.relative_path(), name), &self.policy.rules.0[rule].label))
    }

    fn match_state(&self, file: &PathFd) -> RuleMatches {
        self.policy.rules.descend(&file.export.start, file.relative_path(), file.kind())
    }

    /// How the file's path matches the rules, if they could hide anything at or below it.
    pub(super) fn hide_match_state(&self, file: &PathFd) -> Option<RuleMatches> {
        let rules = &self.policy.rules;
        file.export.may_hide.then(|| self.match_state(file)).filter(|match_state| rules.may_hide(match_state))
    }

    /// The rule that hides an entry of the directory that has this match state.
    pub(super) fn hides(
        &self,
        hide_match_state: Option<&RuleMatches>,
        name: &[u8],
        kind: FileKind,
    ) -> Option<usize> {
        self.policy.rules.step(hide_match_state?, name, kind).hidden
    }

    /// `ENOENT` if the entry is hidden.
    pub(super) fn check_lookup(&self, directory: &PathFd, name: &[u8], kind: FileKind) -> SysResult<()> {
        let rule = self.hides(self.hide_match_state(directory).as_ref(), name, kind);
        self.enforce(rule, Action::Read, directory, name).map_err(|_| ENOENT)
    }

    pub(super) fn is_alias_of_hidden(&self, file: &PathFd) -> bool {
        self.hides_anything && self.alias(file).is_some_and(|alias| alias.hidden.is_some())
    }

    pub(super) fn check_read(&self, file: &PathFd) -> SysResult<()> {
        self.check_git_read(file)?;
        if !self.hides_anything || file.export.public && !file.export.may_hide {
            return Ok(());
        }
        self.enforce(self.alias(file).and_then(|alias| alias.hidden), Action::Read, file, b"")
    }

    /// For a change to the file itself.
    pub(super) fn check_change(&self, file: &PathFd, act: Action) -> SysResult<()> {
        if file.relative_path.is_some() {
            self.enforce(self.match_state(file).read_only_rule(), act, file, b"")?;
            return self.enforce(self.alias(file).and_then(|alias| alias.read_only_rule()), act, file, b"");
        }
        // With no path to check or report it by, it must have no name left or be open for writing already.
        let ServerPolicy { rules, report_changes, .. } = &self.policy;
        let is_unruled = rules.0.is_empty() && !report_changes && !file.export.guards_git;
        let is_writer = || rustix::fs::fcntl_getfl(&file.fd).map(|it| it.intersects(OFlags::ACCMODE));
        if is_unruled || file.status.links == 0 || is_writer()? { Ok(()) } else { Err(EACCES) }
    }

    /// For making or removing an entry of this kind.
    pub(super) fn check_entry(
        &self,
        directory: &PathFd,
        name: &[u8],
        kind: FileKind,
        act: Action,
    ) -> SysResult<()> {
        if directory.export.start.is_free() {
            return Ok(());
        }
        let match_state = self.policy.rules.step(&self.match_state(directory), name, kind);
        let diverted = match_state.ancestor_of_match.filter(|_| kind == FileKind::Symlink);
        self.enforce(match_state.read_only_rule().or(diverted), act, directory, name)
    }

    /// Rules apply to an export by the path that it had at the start, so neither it nor a directory above it may move.
    pub(super) fn check_holds_no_export(&self, directory: &PathFd, name: &[u8]) -> SysResult<()> {
        let export = directory.export;
        if export.inner_exports.is_empty() {
            return Ok(());
        }
        let path = join(directory.relative_path(), name);
        let holds = |inner: &PathBuf| inner.starts_with(OsStr::from_bytes(&path));
        if export.inner_exports.iter().any(holds)
            && directory.kind_of_entry(name)? == Some(FileKind::Directory)
        {
            return Err(self.deny(Action::RenameFrom, export, &path, "it is or holds a shared directory"));
        }
        Ok(())
    }

    /// A layer copies what moves, and a copy of a hidden file's other name would be under no rule.
    pub(super) fn check_copies(&self, file: &PathFd) -> SysResult<()> {
        let mut pending = Vec::from_iter(
            (self.hides_anything && file.fd.lower().is_some()).then(|| file.relative_path().to_vec()),
        );
        while let Some(path) = pending.pop() {
            let file = file.export.follow(&path)?;
            self.enforce(self.alias(&file).and_then(|alias| alias.hidden), Action::RenameFrom, &file, b"")?;
            if file.is(FileKind::Directory) && file.fd.lower().is_some() {
                pending.extend(file.entries()?.iter().map(|(name, _)| join(&path, name)));
            }
        }
        Ok(())
    }

    /// Nothing that is under a rule may move, and nothing may move under one.
    pub(super) fn check_move(&self, file: &PathFd, to: &PathFd, new_name: &[u8]) -> SysResult<()> {
        let (rules, export) = (&self.policy.rules, file.export);
        if export.start.is_free() {
            return Ok(());
        }
        let paths = [
            (Action::RenameFrom, file.relative_path().to_vec()),
            (Action::RenameTo, join(to.relative_path(), new_name)),
        ];
        let match_states = paths.each_ref().map(|(_, path)| rules.descend(&export.start, path, file.kind()));
        let mut pending = vec![(file.relative_path().to_vec(), file.kind(), match_states)];
        while let Some((path, kind, match_states)) = pending.pop() {
            for (match_state, (act, top)) in match_states.iter().zip(&paths) {
                let diverted = match_state.ancestor_of_match.filter(|_| kind == FileKind::Symlink);
                if let Some(rule) = match_state.read_only_rule().or(diverted) {
                    return Err(self.deny(*act, export, top, &rules.0[rule].label));
                }
            }
            if kind == FileKind::Directory && !match_states.iter().all(RuleMatches::is_free) {
                for (name, status) in self.follow(export, &path)?.entries()? {
                    let below = match_states.each_ref().map(|above| rules.step(above, &name, status.kind()));
                    pending.push((join(&path, &name), status.kind(), below));
                }
            }
        }
        Ok(())
    }
}
