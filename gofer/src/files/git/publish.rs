//! Git files of which a guest has a private copy: filters the host's contents into the copy, and the guest's changes
//! back to the host.

use super::GuardedDirectory;
use super::overlay::{OverlayEntry, Version};
use crate::files::Action;
use crate::files::resolve::PathFd;
use crate::git::layout::{Class, Filter, REFUSED_SUFFIX};
use crate::git::settings::{self, Destination};
use crate::git::{config, index, todo};
use abi::errno::*;
use std::sync::Arc;
use std::time::Duration;

/// A larger hook is shown as it is, and can only be replaced.
pub const MAX_HOOK: u64 = 1 << 20;
/// The guest's config if the host's is unreadable. Git fails on this text, as it would have on the host's file.
const UNREADABLE: &[u8] = b"cloison cannot read the settings that the host has here\n";
/// How many times the gofer tries to take the lock on the host's config file.
const LOCK_ATTEMPTS: usize = 100;

impl GuardedDirectory<'_, '_> {
    /// Gives the guest its copy of the host's file, if that class has one.
    pub(super) fn copy_up(&self, name: &[u8], class: Class) -> SysResult<bool> {
        let (Class::Hook | Class::Filtered(_)) = class else { return Ok(false) };
        let (file, mut published) = (self.directory.child(name)?, Arc::default());
        // The path rules would not recognize a copy as a hard link to a hidden file.
        if self.server.is_alias_of_hidden(&file) {
            return Ok(false);
        }
        let contents = match class {
            Class::Filtered(Filter::Config) => {
                let host = file.contents(config::MAX_SIZE).ok().and_then(|text| config::parse(&text));
                let shown = host.and_then(|host| config::write(&settings::shown(&host)));
                published = shown.as_deref().unwrap_or_default().into();
                shown.unwrap_or(UNREADABLE.into())
            }
            Class::Filtered(Filter::Index) => self.index_for_guest(file.contents(index::MAX_SIZE)?)?,
            _ => match file.contents(MAX_HOOK) {
                Err(EFBIG | EACCES) => return Ok(false),
                contents => contents?,
            },
        };
        let upper = self.upper()?;
        self.git.install(&upper, name, &contents, &file.status)?;
        let checked_version = upper.status_of(name)?.as_ref().map(Version::of);
        self.set_overlay_entry(
            name,
            OverlayEntry { published, checked_version, ..OverlayEntry::new(Some(&file.status), false) },
        )
        .and(Ok(true))
    }

    fn publish_config(&self, name: &[u8], old: &[u8], new: &[u8], model: &PathFd) -> SysResult<()> {
        // Git could not parse a malformed file either. The next valid one is compared with `old`.
        let (old, new) = config::parse(old).zip(config::parse(new)).ok_or(EINVAL)?;
        let mut inherited = self.git.host_config.settings.clone();
        if name != b"config" {
            inherited.extend(self.settings()?);
        }
        let is_linked = self.scope.repository.is_some_and(|it| it.length != it.common_length);
        let merge = || {
            let text = self.directory.contents_of(name, config::MAX_SIZE)?;
            let destination = Destination {
                text: &text,
                is_new: self.is_created_by_guest() && !is_linked,
                inherited: &inherited,
            };
            let merged =
                destination.merge(&old, &new).filter(|merged| !self.leaves_stale_skip_worktree(name, merged));
            SysResult::Ok(Some(merged.ok_or(EINVAL)?).filter(|merged| *merged != text))
        };
        if merge()?.is_none() {
            return Ok(());
        }
        let lock = [name, b".lock"].concat();
        for _ in 0..LOCK_ATTEMPTS {
            match self.directory.create_temp(&lock) {
                Err(EEXIST) => std::thread::park_timeout(Duration::from_millis(10)),
                temp => {
                    let (temp, mut status) = (temp?, model.status);
                    status.mode = self.directory.status_of(name)?.map_or(status.mode, |host| host.mode);
                    return merge()?.map_or(Ok(()), |merged| temp.finish(name, &merged, &status));
                }
            }
        }
        Err(EBUSY)
    }

    /// Gives the host a state file. One that was refused gets a name that git does not read, and the supervisor holds
    /// it back.
    pub(super) fn publish_state(
        &self,
        name: &[u8],
        text: &[u8],
        model: &PathFd,
        is_approved: bool,
    ) -> SysResult<()> {
        self.record_state(name)?;
        let suffix = if is_approved { "" } else { REFUSED_SUFFIX };
        self.git.install(self.directory, &[name, suffix.as_bytes()].concat(), text, &model.status)
    }

    /// Writes to the host the allowed part of `file`, which is or is about to be the private entry `name`. Returns its
    /// overlay entry. `is_final_check` says that the supervisor checks the state of merges and rebases next.
    pub(super) fn publish(
        &self,
        name: &[u8],
        filter: Filter,
        file: &PathFd,
        is_final_check: bool,
    ) -> SysResult<OverlayEntry> {
        let mut published =
            self.overlay_entry(name).map(|overlay_entry| overlay_entry.published).unwrap_or_default();
        let before = self.directory.status_of(name)?.as_ref().map(Version::of);
        match filter {
            Filter::Config => {
                let text = file.contents(config::MAX_SIZE)?;
                match self.publish_config(name, &published, &text, file) {
                    Err(EINVAL) => {}
                    outcome => published = outcome.and(Ok(text))?.into(),
                }
            }
            Filter::Patterns => {}
            Filter::Todo => {
                let host = self.directory.contents_of(name, config::MAX_SIZE)?;
                let list = todo::without_programs(&file.contents(config::MAX_SIZE)?, &host);
                let is_approved =
                    !self.can_track_hooks() || self.propose_revisions(todo::revisions(&list))?;
                if is_approved || is_final_check {
                    self.publish_state(name, &list, file, is_approved)?;
                }
            }
            Filter::Index => {
                let bytes = self.index_for_host(file.contents(index::MAX_SIZE)?)?;
                bytes
                    .iter()
                    .try_for_each(|bytes| self.git.install(self.directory, name, bytes, &file.status))?;
            }
        }
        let host = self.directory.status_of(name)?;
        if host.as_ref().map(Version::of) != before {
            self.server.note(Action::Write, &self.directory.child(name)?, b"");
        }
        Ok(OverlayEntry { published, ..OverlayEntry::new(host.as_ref(), false) })
    }
}
