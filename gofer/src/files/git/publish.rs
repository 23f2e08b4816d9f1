//! The files of which a guest has a copy: what it gets of the host's, and what the host gets of its changes.

use super::View;
use super::overlay::{Cover, Version};
use super::scope::Scope;
use crate::files::Act;
use crate::files::resolve::Pinned;
use crate::files::rules::Position;
use crate::git::index::{self, Index};
use crate::git::layout::{Class, Filter};
use crate::git::programs::Use;
use crate::git::settings::{self, Destination};
use crate::git::{config, todo};
use abi::{errno::*, file::FileKind};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// A larger hook is shown as it is, and can only be replaced.
pub const MAX_HOOK: u64 = 1 << 20;
/// Git stops at it, as it would have at the host's file.
const UNREADABLE: &[u8] = b"cloison cannot read the settings that the host has here\n";
/// How often the host's lock on its settings is tried.
const LOCK_ATTEMPTS: usize = 100;

/// The files of a worktree that a guest does not see as the host has them.
pub struct Unseen {
    top: PathBuf,
    rules: Position,
    /// `None` if its top is outside the sandbox.
    scope: Option<Arc<Scope>>,
}

impl View<'_, '_> {
    /// For the top of a git directory. `None` if there can be no such file.
    pub(super) fn unseen_files(&self) -> Option<Unseen> {
        let (top, rules) = (self.worktree()?, &self.server.oversight.rules);
        let scope = match self.server.export_of(&top) {
            Some((export, path)) => Some(self.server.scope_at(self.git, export, path).ok()?),
            None => None,
        };
        let position = rules.locate(&top, FileKind::Directory);
        let has_hooks = |scope: &Arc<Scope>| scope.guarded.iter().any(|(_, kind)| *kind > Use::Obeyed);
        (rules.may_hide(&position) || scope.as_ref().is_none_or(has_hooks)).then_some(Unseen {
            top,
            rules: position,
            scope,
        })
    }

    fn is_unseen(&self, unseen: &Unseen, path: &[u8]) -> bool {
        let file = unseen.top.join(OsStr::from_bytes(path));
        let is_hook = match &unseen.scope {
            Some(scope) => scope.use_of(&file).is_some_and(|kind| kind > Use::Obeyed),
            None => {
                let mut guarded = self.git.surroundings.guarded.iter();
                self.server.export_of(&file).is_none()
                    || guarded.any(|(top, kind)| *kind > Use::Obeyed && file.starts_with(top))
            }
        };
        // It may be a submodule, which a pattern for directories hides.
        let hidden = |kind| self.server.oversight.rules.descend(&unseen.rules, path, kind).hidden.is_some();
        is_hook || hidden(FileKind::Regular) || hidden(FileKind::Directory) && self.is_directory(&file)
    }

    fn is_directory(&self, path: &std::path::Path) -> bool {
        self.server.pin_host_path(path).is_some_and(|file| !file.is(FileKind::Regular))
    }

    fn parse_index(&self, bytes: &[u8]) -> Option<Index> {
        let hash = config::object_format(&self.settings().ok()?);
        let index = Index::parse(bytes, hash)?;
        let Some(shared) = index.shared_part() else { return Some(index) };
        // The reader maps both parts, so it gets copies that no guest can cut short.
        let (store, name) = (&self.git.store, self.git.number().to_string());
        fs::mkdirat(store, &name, Mode::RWXU).ok()?;
        let copies = fs::openat(store, &name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let copies = self.directory.export.pin(copies, None).ok()?;
        let join = || {
            let rest = self.directory.child(shared.as_bytes()).ok()?;
            self.git
                .install(&copies, shared.as_bytes(), &rest.contents(index::MAX_SIZE).ok()?, &rest.status)
                .ok()?;
            self.git.install(&copies, b"index", bytes, &rest.status).ok()?;
            Index::join(format!("{}/index", copies.fd.as_fd().as_raw_fd()).as_ref(), hash)
        };
        let whole = join();
        [shared.as_bytes(), b"index"].iter().for_each(|name| _ = copies.remove(name, false));
        let _ = fs::unlinkat(store, &name, AtFlags::REMOVEDIR);
        whole
    }

    fn index_for_guest(&self, bytes: Vec<u8>) -> Vec<u8> {
        let marked = self.unseen_files().zip(self.parse_index(&bytes)).and_then(|(unseen, index)| {
            index.with_skipped(|path| self.is_unseen(&unseen, path).then_some(true))
        });
        marked.unwrap_or(bytes)
    }

    /// The bits that are there for the guest's sake become what they were.
    fn index_for_host(&self, bytes: &[u8]) -> SysResult<Option<Vec<u8>>> {
        let old = self.parse_index(&self.directory.contents_of(b"index", index::MAX_SIZE)?);
        let skipped = old.as_ref().map(Index::skipped).unwrap_or_default();
        Ok(self.unseen_files().zip(self.parse_index(bytes)).and_then(|(unseen, index)| {
            index.with_skipped(|path| self.is_unseen(&unseen, path).then(|| skipped.contains(path)))
        }))
    }

    /// Gives the guest its copy of the host's file, if that class has one.
    pub(super) fn copy_up(&self, name: &[u8], class: Class) -> SysResult<bool> {
        let (Class::Hook | Class::Filtered(_)) = class else { return Ok(false) };
        let (file, mut published) = (self.directory.child(name)?, Arc::default());
        // A copy would not be known for another name of a hidden file.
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
            Class::Filtered(Filter::Index) => self.index_for_guest(file.contents(index::MAX_SIZE)?),
            _ => match file.contents(MAX_HOOK) {
                Err(EFBIG | EACCES) => return Ok(false),
                contents => contents?,
            },
        };
        let upper = self.upper()?;
        self.git.install(&upper, name, &contents, &file.status)?;
        let settled = upper.status_of(name)?.as_ref().map(Version::of);
        self.set_cover(name, Cover { published, settled, ..Cover::new(Some(&file.status), false) })
            .and(Ok(true))
    }

    fn publish_config(&self, name: &[u8], old: &[u8], new: &[u8], model: &Pinned) -> SysResult<()> {
        // Git could not have read it either, and the next sound one is compared with `old`.
        let (old, new) = config::parse(old).zip(config::parse(new)).ok_or(EINVAL)?;
        let mut inherited = self.git.surroundings.settings.clone();
        if name != b"config" {
            inherited.extend(self.settings()?);
        }
        let is_linked = self.scope.repository.is_some_and(|it| it.length != it.common_length);
        let merge = || {
            let text = self.directory.contents_of(name, config::MAX_SIZE)?;
            let destination =
                Destination { text: &text, is_new: self.is_new() && !is_linked, inherited: &inherited };
            SysResult::Ok(Some(destination.merge(&old, &new).ok_or(EINVAL)?).filter(|merged| *merged != text))
        };
        if merge()?.is_none() {
            return Ok(());
        }
        let lock = [name, b".lock"].concat();
        for _ in 0..LOCK_ATTEMPTS {
            match self.directory.draft(&lock) {
                Err(EEXIST) => std::thread::park_timeout(Duration::from_millis(10)),
                draft => {
                    let (draft, mut status) = (draft?, model.status);
                    status.mode = self.directory.status_of(name)?.map_or(status.mode, |host| host.mode);
                    return merge()?.map_or(Ok(()), |merged| draft.finish(name, &merged, &status));
                }
            }
        }
        Err(EBUSY)
    }

    /// Gives the host its part of `file`, which is or is about to be the private entry `name`. Returns the cover for that.
    pub(super) fn publish(&self, name: &[u8], filter: Filter, file: &Pinned) -> SysResult<Cover> {
        let mut published = self.cover(name).map(|cover| cover.published).unwrap_or_default();
        let before = self.directory.status_of(name)?.as_ref().map(Version::of);
        match filter {
            Filter::Config => {
                let text = file.contents(config::MAX_SIZE)?;
                match self.publish_config(name, &published, &text, file) {
                    Err(EINVAL) => {}
                    outcome => published = outcome.and(Ok(text))?.into(),
                }
            }
            Filter::Todo => {
                let host = self.directory.contents_of(name, config::MAX_SIZE)?;
                let list = todo::without_programs(&file.contents(config::MAX_SIZE)?, &host);
                self.git.install(self.directory, name, &list, &file.status)?;
            }
            Filter::Index => {
                let bytes = file.contents(index::MAX_SIZE)?;
                self.git.install(
                    self.directory,
                    name,
                    &self.index_for_host(&bytes)?.unwrap_or(bytes),
                    &file.status,
                )?;
            }
        }
        let host = self.directory.status_of(name)?;
        if host.as_ref().map(Version::of) != before {
            self.server.note(Act::Write, &self.directory.child(name)?, b"");
        }
        Ok(Cover { published, ..Cover::new(host.as_ref(), false) })
    }
}
