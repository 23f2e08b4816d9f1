//! Renames and links whose source or target is a file that git uses.
//!
//! One that cannot keep the same inode fails with `EXDEV`, as between two file systems. `mv` then copies and removes,
//! and each of those is checked separately.

use super::history::STASH_LOG;
use super::overlay::OverlayEntry;
use super::requests::USED_BY_HOST_GIT;
use super::{GuardedDirectory, is, is_repository_marker};
use crate::files::resolve::{PathFd, join};
use crate::files::{Action, Server};
use crate::git::index;
use crate::git::layout::{Class, Filter, Pointer};
use crate::protocol::{RenameMode, Reply};
use abi::{errno::*, file::FileKind};

/// What becomes of a file that is to get a name in a directory of the host's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    /// The file itself can have the name.
    Allowed,
    /// The host has a copy under that name.
    Copied,
    /// The guest has a private copy under that name.
    Withheld,
}

/// One end of a rename or a link.
struct End<'a, 'd> {
    directory: &'d PathFd<'a>,
    name: &'d [u8],
    /// `None` in a private directory.
    guarded_dir: Option<GuardedDirectory<'a, 'd>>,
}

impl<'a, 'd> End<'a, 'd> {
    fn new(server: &'a Server, directory: &'d PathFd<'a>, name: &'d [u8]) -> SysResult<Self> {
        Ok(Self { directory, name, guarded_dir: server.guarded_directory(directory)? })
    }

    fn class(&self, kind: FileKind) -> Class {
        self.guarded_dir.as_ref().map_or(Class::Private, |guarded_dir| guarded_dir.class(self.name, kind))
    }

    fn host_path(&self) -> std::path::PathBuf {
        self.directory.export.host_path(&join(self.directory.relative_path(), self.name))
    }

    fn is_in_repository(&self) -> bool {
        self.guarded_dir.as_ref().is_some_and(|guarded_dir| guarded_dir.scope.repository.is_some())
    }

    fn path_in_git_dir(&self) -> Vec<u8> {
        self.guarded_dir.as_ref().and_then(|it| it.path_in_git_dir(self.name)).unwrap_or_default()
    }

    fn is_reflog(&self) -> bool {
        self.path_in_git_dir().starts_with(b"logs/")
    }

    /// Whether the entry is an ordinary file or directory, to which the git guard does not apply.
    fn is_plain(&self, kind: FileKind) -> bool {
        let is_plain = |guarded_dir: &GuardedDirectory| {
            guarded_dir.overlay_entry(self.name).is_none() && !is_repository_marker(self.name)
        };
        self.guarded_dir.as_ref().is_some_and(is_plain)
            && !self.is_in_repository()
            && self.class(kind) == Class::Unrestricted
    }

    /// The guest's entry, if it has one.
    fn find(&self, server: &'a Server) -> SysResult<Option<PathFd<'a>>> {
        match server.child(self.directory, self.name) {
            Err(ENOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    /// The directory of the tmpfs for its private entry.
    fn upper(&self) -> SysResult<PathFd<'a>> {
        match &self.guarded_dir {
            Some(guarded_dir) => guarded_dir.upper(),
            None => self.directory.duplicate(),
        }
    }

    /// Whether an entry of this kind that a guest puts here is private.
    fn takes_private(&self, kind: FileKind) -> bool {
        self.class(kind).is_private()
            || self.is_in_repository() && !matches!(kind, FileKind::Regular | FileKind::Directory)
    }
}

/// Whether the host's `file` may be renamed.
fn may_rename_away(server: &Server, from: &End, file: &PathFd, to: &End) -> SysResult<bool> {
    let Some(guarded_dir) = &from.guarded_dir else { return Ok(true) };
    let class = from.class(file.kind());
    if class == Class::Protected {
        return Err(guarded_dir.deny(Action::RenameFrom, from.name, USED_BY_HOST_GIT));
    }
    if guarded_dir.is_own_dot_git(from.name) {
        return Err(guarded_dir.deny(
            Action::RenameFrom,
            from.name,
            "it is the repository of a shared directory",
        ));
    }
    if !file.is(FileKind::Directory) {
        return Ok(match class {
            Class::Unrestricted | Class::HookAncestor => true,
            Class::Ref => guarded_dir.is_new() || from.is_reflog() && to.is_reflog(),
            Class::Object | Class::Undeletable => guarded_dir.is_new(),
            _ => false,
        });
    }
    let inside = server.guarded_directory(file)?.ok_or(ESTALE)?;
    let is_repository = inside.path_in_git_dir(b"").is_some_and(|inner| inner.is_empty());
    // A `commondir` leads two directories up, wherever that is.
    let has_worktrees = || {
        let is_worktree = |(name, _): &(Vec<u8>, _)| file.child(name).is_ok_and(|it| it.has("commondir"));
        SysResult::Ok(is(from.name, "worktrees") && file.entries()?.iter().any(is_worktree))
    };
    let fits = |end: &End| match end.class(FileKind::Directory) {
        Class::Unrestricted => !end.is_in_repository(),
        Class::Module => is_repository,
        class => class == Class::Pointer(Pointer::DotGit),
    };
    Ok(fits(from) && fits(to) && !file.has("commondir") && !has_worktrees()?)
}

/// Call before the host's directory of `to` gets `file` as that entry.
fn admit(server: &Server, file: &PathFd, to: &End, act: Action) -> SysResult<Admission> {
    let guarded_dir = to.guarded_dir.as_ref().ok_or(EXDEV)?;
    guarded_dir.record_state(to.name)?;
    match (to.class(file.kind()), file.kind()) {
        (Class::Protected, _) | (Class::HookAncestor, FileKind::Symlink) => {
            return Err(guarded_dir.deny(act, to.name, USED_BY_HOST_GIT));
        }
        (Class::Pointer(Pointer::DotGit), FileKind::Directory) => {
            if guarded_dir.is_own_dot_git(to.name) {
                return Err(ENOTEMPTY);
            }
            guarded_dir.check_new_worktree(
                to.name,
                Some(file.export.host_path(file.relative_path())),
                act,
            )?;
            if server.guarded_directory(file)?.is_some_and(|inside| inside.scope.repository.is_none()) {
                guarded_dir.register_new_repository(file, act, to.name)?;
            }
            // Its refs arrived while it had another worktree, or none.
            let inside =
                server.guarded_directory(file)?.filter(|it| it.is_new() && !guarded_dir.scope.is_plain());
            inside.map_or(Ok(()), |inside| inside.lock_index(file))?;
        }
        (Class::Pointer(_), _) => return Err(EXDEV),
        (Class::Object, _)
            if !guarded_dir.is_new() && guarded_dir.directory.status_of(to.name)?.is_some() =>
        {
            return Ok(Admission::Copied);
        }
        (Class::Object, _) if guarded_dir.must_be_immutable(to.name) => {
            guarded_dir.record_object(to.name)?;
            return guarded_dir.install_object(to.name, file).and(Ok(Admission::Copied));
        }
        (Class::Object, _) => guarded_dir.record_object(to.name)?,
        (Class::Ref, kind) if !guarded_dir.is_new() || act == Action::Create || file.status.links > 1 => {
            guarded_dir.check_new_repository_marker(to.name, kind, act)?;
            return guarded_dir.install_ref(to.name, file);
        }
        (Class::Ref, kind) => guarded_dir
            .check_new_repository_marker(to.name, kind, act)
            .and_then(|()| guarded_dir.keep_values(to.name, Some(file)))?,
        // By a descriptor or another name, the file itself could be written without a record.
        (_, kind) if guarded_dir.is_state(to.name) => {
            guarded_dir.check_new_repository_marker(to.name, kind, act)?;
            let contents = file.contents(index::MAX_SIZE)?;
            if guarded_dir.withhold(to.name, &contents, file)? {
                return Ok(Admission::Withheld);
            }
            return guarded_dir
                .git
                .install(guarded_dir.directory, to.name, &contents, &file.status)
                .and(Ok(Admission::Copied));
        }
        _ => guarded_dir.check_new_repository_marker(to.name, file.kind(), act)?,
    }
    Ok(Admission::Allowed)
}

impl Server {
    /// Makes `file` the private entry of `to`. If `file` is private already, `put` renames or links it into the tmpfs
    /// directory that it is passed.
    fn make_private_entry(
        &self,
        file: &PathFd,
        to: &End,
        put: impl FnOnce(&PathFd) -> SysResult<()>,
    ) -> SysResult<bool> {
        let (git, upper) = (self.policy.git.as_ref().ok_or(EXDEV)?, to.upper()?);
        let is_moved = self.is_private(file.status.identity.device);
        if !is_moved && !file.is(FileKind::Regular) {
            return Err(EXDEV);
        }
        self.mark_needs_check(git);
        let (class, mut overlay_entry) = (to.class(file.kind()), None);
        if let Some(guarded_dir) = &to.guarded_dir {
            overlay_entry = Some(match class {
                Class::Filtered(filter) if file.is(FileKind::Regular) => {
                    guarded_dir.publish(to.name, filter, file, false)?
                }
                _ => OverlayEntry::new(
                    guarded_dir.host_entry(to.name)?.as_ref().map(|(status, _)| status),
                    false,
                ),
            });
        }
        // The next lookup makes the guest's copy of an index from the host's.
        if let (Some(guarded_dir), Class::Filtered(Filter::Index), FileKind::Regular) =
            (&to.guarded_dir, class, file.kind())
        {
            guarded_dir.uncover(to.name);
            return Ok(false);
        }
        if is_moved {
            put(&upper)?
        } else {
            git.install(&upper, to.name, &file.contents(index::MAX_SIZE)?, &file.status)?
        }
        to.guarded_dir
            .iter()
            .zip(overlay_entry)
            .try_for_each(|(guarded_dir, overlay_entry)| {
                guarded_dir.set_overlay_entry(to.name, overlay_entry)
            })
            .and(Ok(is_moved))
    }

    /// Carries out a rename, unless neither path concerns git.
    pub(in crate::files) fn rename_for_git<'a>(
        &'a self,
        [from, to]: [&PathFd<'a>; 2],
        [name, new_name]: [&[u8]; 2],
        mode: RenameMode,
    ) -> SysResult<Reply> {
        let Some(git) = self.policy.git.as_ref().filter(|_| from.export.guards_git) else {
            return from.rename(name, to, new_name, mode).and(Ok(Reply::Done));
        };
        let (from, to) = (End::new(self, from, name)?, End::new(self, to, new_name)?);
        let file = from.find(self)?.ok_or(ENOENT)?;
        let (kind, is_private) = (file.kind(), self.is_private(file.status.identity.device));
        let is_plain = from.is_plain(kind) && to.is_plain(kind);
        if is_plain && kind != FileKind::Directory && mode != RenameMode::Exchange {
            return from.directory.rename(name, to.directory, new_name, mode).and(Ok(Reply::Done));
        }
        let replaced = to.find(self)?;
        match (&replaced, mode) {
            (Some(_), RenameMode::NoReplace) => return Err(EEXIST),
            (Some(other), _) if other.status.identity == file.status.identity => return Ok(Reply::Done),
            (Some(other), RenameMode::Exchange) => {
                let is_plain = is_plain && from.is_plain(other.kind()) && to.is_plain(other.kind());
                if !is_plain
                    || !may_rename_away(self, &from, &file, &to)?
                    || !may_rename_away(self, &to, other, &from)?
                {
                    return Err(EXDEV);
                }
                let [one, other] = [&from, &to].map(End::host_path);
                let exchange = || from.directory.rename(name, to.directory, new_name, mode);
                self.record_moves(git, &[[&one, &other], [&other, &one]], exchange)?;
                git.forget_scopes(file.export, b"");
                return Ok(Reply::Done);
            }
            (None, RenameMode::Exchange) => return Err(ENOENT),
            (Some(other), _) if other.is(FileKind::Directory) != (kind == FileKind::Directory) => {
                return Err(if kind == FileKind::Directory { ENOTDIR } else { EISDIR });
            }
            _ => {}
        }
        let is_private_there = to.takes_private(kind);
        // Only files are copied from one side to the other, and a directory of the host's is never covered by another.
        let replaces_hosts = replaced.is_some_and(|it| !self.is_private(it.status.identity.device));
        if kind != FileKind::Regular
            && (is_private != is_private_there || is_private && replaces_hosts && kind == FileKind::Directory)
            || !is_private && !may_rename_away(self, &from, &file, &to)?
        {
            return Err(EXDEV);
        }
        if let Some(guarded_dir) =
            from.guarded_dir.as_ref().filter(|_| !is_private && from.class(kind) == Class::Ref)
        {
            guarded_dir.keep_values(name, None)?;
        }
        let source = if is_private { from.upper()? } else { from.directory.duplicate()? };
        let rename = |directory: &PathFd| source.rename(name, directory, new_name, RenameMode::Replace);
        // The log of a branch that is renamed has only entries that the host had already.
        let is_hosts_log = |end: &End| {
            end.is_reflog() && end.class(kind) == Class::Ref && end.path_in_git_dir() != STASH_LOG
        };
        let arrival = match is_private_there {
            true => None,
            false
                if !is_private
                    && is_hosts_log(&from)
                    && is_hosts_log(&to)
                    && !is_repository_marker(new_name) =>
            {
                Some(Admission::Allowed)
            }
            false => Some(admit(self, &file, &to, Action::RenameTo)?),
        };
        let is_moved = if is_private_there {
            self.make_private_entry(&file, &to, rename)?
        } else if arrival != Some(Admission::Allowed) {
            false
        } else if is_private {
            git.install(to.directory, new_name, &file.contents(index::MAX_SIZE)?, &file.status)
                .and(Ok(false))?
        } else {
            let mode = if replaces_hosts || kind != FileKind::Directory {
                RenameMode::Replace
            } else {
                RenameMode::NoReplace
            };
            let rename = || source.rename(name, to.directory, new_name, mode);
            match kind {
                FileKind::Directory => {
                    self.record_moves(git, &[[&from.host_path(), &to.host_path()]], rename)
                }
                _ => rename(),
            }
            .and(Ok(true))?
        };
        if !is_moved {
            source.remove(name, false)?;
        }
        let has_arrived = arrival.is_some_and(|it| it != Admission::Withheld);
        let was_covered =
            has_arrived && to.guarded_dir.as_ref().is_some_and(|guarded_dir| guarded_dir.uncover(new_name));
        match &from.guarded_dir {
            Some(guarded_dir) if is_private => guarded_dir.note_private_removal(name)?,
            Some(guarded_dir) if kind == FileKind::Directory => {
                guarded_dir.note_move(name, &join(to.directory.relative_path(), new_name))
            }
            _ => {}
        }
        for end in
            [&from, &to].into_iter().filter(|end| is_repository_marker(end.name) && !end.is_in_repository())
        {
            git.forget_scopes(file.export, end.directory.relative_path());
        }
        Ok(if is_moved && !is_private && !was_covered { Reply::Done } else { Reply::Unreported })
    }

    /// Gives `file` another name.
    pub(in crate::files) fn link_for_git<'a>(
        &'a self,
        file: &PathFd,
        directory: &PathFd<'a>,
        name: &[u8],
    ) -> SysResult<Reply> {
        let link = |directory: &PathFd| file.link(directory, name);
        let Some(git) = self.policy.git.as_ref().filter(|_| directory.export.guards_git) else {
            return link(directory).and(Ok(Reply::Done));
        };
        let to = End::new(self, directory, name)?;
        if to.is_plain(file.kind()) {
            return link(directory).and(Ok(Reply::Done));
        }
        if to.find(self)?.is_some() {
            return Err(EEXIST);
        }
        if to.takes_private(file.kind()) != self.is_private(file.status.identity.device) {
            return Err(EXDEV);
        }
        if to.takes_private(file.kind()) {
            return self.make_private_entry(file, &to, link).and(Ok(Reply::Unreported));
        }
        let arrival = admit(self, file, &to, Action::Create)?;
        if arrival == Admission::Withheld {
            return Ok(Reply::Unreported);
        }
        let is_linked = arrival == Admission::Allowed;
        if is_linked {
            link(directory)?;
        }
        if is_repository_marker(name) {
            git.forget_scopes(directory.export, directory.relative_path());
        }
        Ok(if to.guarded_dir.is_some_and(|guarded_dir| guarded_dir.uncover(name)) || !is_linked {
            Reply::Unreported
        } else {
            Reply::Done
        })
    }
}
