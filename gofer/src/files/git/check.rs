//! Runs after a command: publishes the allowed changes to private files that were written in place, and reports the
//! changes that the host does not get.

use super::history::MAX_LIST;
use super::overlay::{OverlayEntry, Version};
use super::publish::MAX_HOOK;
use super::{Creator, FileId, GuardedDirectory, Notice};
use crate::files::resolve::{PathFd, join};
use crate::files::{Action, Event, Server};
use crate::git::layout::{self, Class, Filter};
use crate::git::{config, settings, todo};
use abi::{errno::*, file::FileKind};
use gix_ref::bstr::ByteSlice;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

const STAYED_IN_SANDBOX: &str = "so the change stayed in the sandbox";
const MAX_NAMED_SETTINGS: usize = 8;
/// Prefixes of git's temporary and regenerable files, whose loss needs no warning.
const SCRATCH_FILES: [&str; 11] = [
    "objects/",
    "rebase-",
    "sequencer/",
    "gc.",
    "logs/",
    "info/refs",
    "fsmonitor",
    "sharedindex",
    "MERGE_RR",
    "gitdir",
    "lint-staged",
];

impl GuardedDirectory<'_, '_> {
    fn report_withheld(&self, act: Action, name: &[u8], why: &str) {
        self.server.notify(Notice::Withheld(Event::new(act, &self.host_path(name), Some(why.into()))));
    }

    /// Why the host does not get this private entry, if the user would miss it.
    fn reason_withheld(&self, name: &[u8], class: Class, file: &PathFd) -> SysResult<Option<String>> {
        let (guest, host) = (|limit| file.contents(limit), |limit| self.directory.contents_of(name, limit));
        Ok(match class {
            Class::Filtered(Filter::Config) => {
                let [host, guest] =
                    [host(config::MAX_SIZE)?, guest(config::MAX_SIZE)?].map(|it| config::parse(&it));
                let keys = host
                    .zip(guest)
                    .map(|(host, guest)| settings::withheld(&host, &guest))
                    .unwrap_or_default();
                let mut names: Vec<_> =
                    keys.iter().take(MAX_NAMED_SETTINGS).map(ToString::to_string).collect();
                names.extend((keys.len() > MAX_NAMED_SETTINGS).then(|| "more".into()));
                (!keys.is_empty())
                    .then(|| format!("these settings stayed in the sandbox: {}", names.join(", ")))
            }
            Class::Filtered(Filter::Todo) if !name.ends_with(b".backup") => {
                let guest = guest(config::MAX_SIZE)?;
                let commands = |list: &[u8]| {
                    list.lines().filter(|it| it.first().is_some_and(u8::is_ascii_lowercase)).count()
                };
                let has_more =
                    commands(&guest) > commands(&todo::without_programs(&guest, &host(config::MAX_SIZE)?));
                has_more.then(|| "its exec lines stayed in the sandbox".into())
            }
            Class::Filtered(Filter::Patterns) => {
                let [host, guest] = [host(MAX_HOOK)?, guest(MAX_HOOK)?];
                let [host, guest] = [&host, &guest]
                    .map(|it| Vec::from_iter(it.lines().filter(|it| !matches!(it, [] | [b'#', ..]))));
                (host != guest).then(|| {
                    format!("it decides what git on the host overlooks or filters, {STAYED_IN_SANDBOX}")
                })
            }
            // The host keeps the file that the guest removed and made again.
            Class::Filtered(_) | Class::Undeletable | Class::Object => None,
            // The supervisor reports the refs that are held back.
            Class::Ref => None,
            Class::Unrestricted if self.is_state(name) => None,
            Class::Hook => {
                let (guest, mode) =
                    (guest(MAX_HOOK).ok(), self.directory.status_of(name)?.map(|host| host.mode));
                let is_same = mode.is_some_and(|mode| (mode ^ file.status.mode) & 0o170100 == 0)
                    && guest == host(MAX_HOOK).ok();
                // Husky and Git LFS write these by themselves, on the host too.
                let is_generated = [name, self.directory.relative_path()]
                    .iter()
                    .any(|it| *it == b"_" || it.ends_with(b"/_"))
                    || guest.is_some_and(|text| text.contains_str(format!("\ngit lfs {} ", name.as_bstr())));
                (!is_same && !is_generated)
                    .then(|| format!("git on the host would run it, {STAYED_IN_SANDBOX}"))
            }
            _ => {
                let path = self.path_in_git_dir(name).unwrap_or_default();
                let is_scratch_file =
                    name.ends_with(b".lock") || SCRATCH_FILES.iter().any(|it| path.starts_with_str(it));
                let is_empty = file.is_empty_directory()
                    || !matches!(file.kind(), FileKind::Directory | FileKind::Regular);
                (!is_scratch_file && !is_empty)
                    .then(|| format!("the host's repository takes no such file, {STAYED_IN_SANDBOX}"))
            }
        })
    }

    /// Whether a write in place can have made this state file private.
    fn is_diverted_state(&self, name: &[u8]) -> bool {
        let path = self.path_in_git_dir(name).unwrap_or_default();
        matches!(&path[..], b"FETCH_HEAD" | b"MERGE_HEAD") || layout::is_patch(&path)
    }

    fn check_private_entry(&self, name: &[u8], mut overlay_entry: OverlayEntry) -> SysResult<()> {
        let file = self.directory_holding(name)?.ok_or(ESTALE)?.child(name)?;
        let (class, version) = (self.class(name, file.kind()), Some(Version::of(&file.status)));
        if overlay_entry.checked_version == version
            || self.overlay_entry(name).is_none_or(|now| now.host != overlay_entry.host)
        {
            return Ok(());
        }
        if let (Class::Filtered(filter), FileKind::Regular) = (class, file.kind()) {
            overlay_entry = self.publish(name, filter, &file, true)?;
        } else if class == Class::Unrestricted && file.is(FileKind::Regular) && self.is_diverted_state(name) {
            let text = file.contents(MAX_LIST)?;
            self.publish_state(name, &text, &file, self.is_approved(name, &text)?)?;
            overlay_entry = OverlayEntry::new(self.directory.status_of(name)?.as_ref(), false);
        }
        self.set_overlay_entry(name, OverlayEntry { checked_version: version, ..overlay_entry })?;
        self.reason_withheld(name, class, &file)?
            .inspect(|why| self.report_withheld(Action::Write, name, why));
        Ok(())
    }

    /// Reports a removal that the host does not get. Returns true if nothing below `name` needs a report of its own.
    /// `reported` has the repositories that have had a warning already.
    fn check_whiteout(
        &self,
        name: &[u8],
        overlay_entry: OverlayEntry,
        reported: &mut BTreeSet<Vec<u8>>,
    ) -> SysResult<bool> {
        let Some((status, class)) = self.host_entry(name)? else { return Ok(false) };
        let is_repository = self.git.repositories.lock().contains_key(&FileId::of(&status));
        let path = self.path_in_git_dir(name).unwrap_or_default();
        let why = match class {
            // Git prunes a linked worktree whose files it cannot see.
            Class::Worktree => return Ok(true),
            _ if is_repository => "it holds the history of your repository",
            Class::Hook => "git on the host runs it",
            Class::Unrestricted | Class::HookAncestor if self.scope.repository.is_none() => {
                "it holds files of git's that are kept"
            }
            Class::Pointer(_) | Class::Undeletable | Class::Ref | Class::Filtered(Filter::Config)
                if !SCRATCH_FILES.iter().any(|it| path.starts_with_str(it)) =>
            {
                "it belongs to your repository"
            }
            _ => return Ok(false),
        };
        if overlay_entry.checked_version.is_none() {
            // `rm -rf .git; git init` leaves many whiteouts in one repository.
            let repository =
                self.scope.repository.map(|it| self.directory.relative_path()[..it.common_length].to_vec());
            if repository.is_none_or(|repository| reported.insert(repository)) {
                self.report_withheld(
                    Action::Remove,
                    name,
                    &format!("{why}, so it is gone in the sandbox only"),
                );
            }
            self.set_overlay_entry(
                name,
                OverlayEntry { checked_version: overlay_entry.host, ..overlay_entry },
            )?;
        }
        Ok(true)
    }
}

impl Server {
    /// Runs the check after a command. `wait` returns once the supervisor has checked the journal.
    pub fn check_git(&self, wait: impl FnOnce()) {
        let Some(git) = &self.policy.git else { return };
        let _request_lock = self.request_lock.write();
        let overlays = git.overlays.lock();
        let mut directories: Vec<_> = overlays
            .all
            .iter()
            .map(|(key, it)| (key.0, it.path.clone(), key.1, it.entries.clone()))
            .collect();
        drop(overlays);
        directories.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        let mut repositories = BTreeSet::new();
        let mut reported = Vec::<(usize, Vec<u8>)>::new();
        for (export, path, id, entries) in directories {
            let is_below =
                |top: &[u8]| path.strip_prefix(top).is_some_and(|rest| matches!(rest, [] | [b'/', ..]));
            let directory = self.exports[export].follow(&path).ok().filter(|it| FileId::of(&it.status) == id);
            let guarded_dir =
                directory.as_ref().and_then(|directory| self.guarded_directory(directory).ok()?);
            let Some(guarded_dir) =
                guarded_dir.filter(|_| !reported.iter().any(|(of, top)| *of == export && is_below(top)))
            else {
                continue;
            };
            for (name, overlay_entry) in entries {
                let outcome = match overlay_entry.is_whiteout {
                    true => guarded_dir.check_whiteout(&name, overlay_entry, &mut repositories).map(
                        |is_reported| reported.extend(is_reported.then(|| (export, join(&path, &name)))),
                    ),
                    false => guarded_dir.check_private_entry(&name, overlay_entry),
                };
                if let Err(error @ (ENOSPC | EBUSY | EIO | EDQUOT)) = outcome {
                    guarded_dir.deny(Action::Write, &name, &error.to_string());
                }
            }
        }
        for creator in
            git.repositories.lock().values_mut().filter(|creator| **creator == Creator::ThisCommand)
        {
            *creator = Creator::EarlierCommand;
        }
        *git.scopes.lock() = Default::default();
        git.index_locked.lock().clear();
        git.journal.lock().end_command();
        git.needs_check.store(false, Relaxed);
        self.notify(Notice::CheckDone);
        wait();
    }
}
