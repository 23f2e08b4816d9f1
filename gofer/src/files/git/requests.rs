//! Handles a guest's requests to create, remove, read and write a file, according to the file's `Class`.

use super::history::{MAX_LIST, STASH_LOG};
use super::new_repository::MAX_POINTER;
use super::overlay::OverlayEntry;
use super::propose::BRINGS_HOOK;
use super::{Creator, FileId, GuardedDirectory, is_repository_marker};
use crate::files::resolve::{PathFd, join, split};
use crate::files::{Action, Server};
use crate::git::layout::{self, Class, Filter, Pointer};
use crate::protocol::{Change, FileStat, Reply};
use abi::{errno::*, file::FileKind};
use std::io::{Seek, SeekFrom, Write};

pub const USED_BY_HOST_GIT: &str = "git on the host runs or obeys it";
const HISTORY: &str = "it holds the history of your repository";
const READ_ONLY: &str = "it belongs to your repository";

/// Beyond this many, a descriptor cannot go on writing to a file that has become private.
const MAX_DIVERTED: usize = 4096;

/// Where a new entry goes.
pub enum Creation<'a> {
    Host,
    /// On the host, and every write to the file must go through the gofer.
    Checked,
    /// In this directory of the tmpfs.
    Private(PathFd<'a>),
    /// The entry is a host directory that the guest had removed, and that becomes visible again.
    Uncovered,
}

/// What a file that holds `text` would hold after a write. `EFBIG` if that is more than `limit`.
fn after_write(mut text: Vec<u8>, offset: Option<u64>, bytes: &[u8], limit: u64) -> SysResult<Vec<u8>> {
    let start = offset.unwrap_or(text.len() as u64);
    let end = start.checked_add(bytes.len() as u64).filter(|end| *end <= limit).ok_or(EFBIG)? as usize;
    text.resize(end.max(text.len()), 0);
    text[start as usize..end].copy_from_slice(bytes);
    Ok(text)
}

impl<'a> GuardedDirectory<'a, '_> {
    pub(in crate::files) fn prepare_creation(&self, name: &[u8], kind: FileKind) -> SysResult<Creation<'a>> {
        let (class, is_directory) = (self.class(name, kind), kind == FileKind::Directory);
        if !self.is_transparent(name) {
            match self.directory_holding(name) {
                Err(ENOENT) => {}
                found => return found.and(Err(EEXIST)),
            }
            let host = self.host_entry(name)?;
            if is_directory && host.is_some_and(|(status, _)| status.kind() == kind) {
                // The name still belongs to one of the user's worktrees, so git must choose another.
                if class == Class::Worktree {
                    return Err(EEXIST);
                }
                self.uncover(name);
                return Ok(Creation::Uncovered);
            }
            // A symbolic link could lead the host's git anywhere, and a FIFO would block it.
            let is_special = self.scope.repository.is_some() && !is_directory && kind != FileKind::Regular;
            if class.is_private() || host.is_some() || is_special {
                self.mark_needs_check();
                return self.upper().map(Creation::Private);
            }
        }
        self.record_state(name)?;
        match (class, kind) {
            (Class::Protected, _) | (Class::HookAncestor, FileKind::Symlink) => {
                Err(self.deny(Action::Create, name, USED_BY_HOST_GIT))
            }
            (Class::Pointer(Pointer::DotGit), FileKind::Directory) => {
                self.check_new_worktree(name, None, Action::Create).and(Ok(Creation::Host))
            }
            (Class::Pointer(pointer), FileKind::Regular) => {
                self.check_pointer(name, pointer, b"", Action::Create).and(Ok(Creation::Checked))
            }
            (Class::Pointer(_), _) => {
                Err(self.deny(Action::Create, name, "only git's own kinds of file may have this name"))
            }
            (Class::Object, _) if self.must_be_immutable(name) => Err(self.deny(
                Action::Create,
                name,
                "an object can only be renamed into place, as git does it",
            )),
            (Class::Object, _) => self.record_object(name).and(Ok(Creation::Host)),
            (Class::Ref, _) => self
                .check_new_repository_marker(name, kind, Action::Create)
                .and_then(|()| self.keep_values(name, None))
                .and(Ok(if self.is_checked_ref(name) { Creation::Checked } else { Creation::Host })),
            (_, FileKind::Regular) if self.is_state(name) => {
                self.check_new_repository_marker(name, kind, Action::Create).and(Ok(Creation::Checked))
            }
            _ => self.check_new_repository_marker(name, kind, Action::Create).and(Ok(Creation::Host)),
        }
    }

    pub(in crate::files) fn finish_creation(&self, name: &[u8], file: &PathFd) -> SysResult<()> {
        if self.is_private(file) {
            let host = self.host_entry(name)?;
            let covered = self
                .set_overlay_entry(name, OverlayEntry::new(host.as_ref().map(|(status, _)| status), false));
            return covered.inspect_err(|_| {
                _ = self.upper().and_then(|it| it.remove(name, file.is(FileKind::Directory)))
            });
        }
        let class = self.class(name, file.kind());
        if file.is(FileKind::Directory) && matches!(class, Class::Pointer(_) | Class::Worktree) {
            self.git.repositories.lock().insert(FileId::of(&file.status), Creator::ThisCommand);
            self.mark_needs_check();
        }
        if is_repository_marker(name) {
            self.git.forget_scopes(self.directory.export, self.directory.relative_path());
        }
        Ok(())
    }

    fn whiteout(&self, name: &[u8], host: &FileStat) -> SysResult<()> {
        self.mark_needs_check();
        self.set_overlay_entry(name, OverlayEntry::new(Some(host), true))
    }

    /// Whether the gofer does the writing of this entry, of the class `Ref`, so that no write escapes the journal.
    fn is_checked_ref(&self, name: &[u8]) -> bool {
        let is_checked = |path: Vec<u8>| !path.starts_with(b"logs/") || path == STASH_LOG;
        !self.is_new() && (self.path_in_git_dir(name).is_some_and(is_checked) || self.can_track_hooks())
    }

    /// For a ref, a reflog or the state of a merge or rebase. Without an offset, the write appends. Returns true if it
    /// has gone to a private copy instead.
    fn check_write_in_place(
        &self,
        name: &[u8],
        file: &PathFd,
        offset: Option<u64>,
        bytes: &[u8],
    ) -> SysResult<bool> {
        let Some(path) = self.path_in_git_dir(name).filter(|_| self.needs_approval(name)) else {
            return Ok(false);
        };
        let text = after_write(file.contents(MAX_LIST)?, offset, bytes, MAX_LIST)?;
        // These come in many writes, so they are judged once, when the command ends.
        let is_deferred = path == b"FETCH_HEAD" || layout::is_patch(&path);
        if !is_deferred && self.is_approved(name, &text)? {
            return Ok(false);
        }
        if !is_deferred && path != b"MERGE_HEAD" && (!path.starts_with(b"logs/") || path == STASH_LOG) {
            return Err(self.deny(Action::Write, name, BRINGS_HOOK));
        }
        self.overlay_with(name, &text, &file.status)?;
        let mut diverted = self.git.diverted.lock();
        if diverted.len() == MAX_DIVERTED {
            diverted.pop_first();
        }
        diverted.insert(FileId::of(&file.status), file.relative_path().into());
        Ok(true)
    }

    /// Whether the guest holds the lock under which git removes this ref, or the ref of this log.
    fn is_locked(&self, name: &[u8]) -> SysResult<bool> {
        let (path, [git_dir, _]) = (self.path_in_git_dir(name).ok_or(ESTALE)?, self.repository()?);
        let locked = path.strip_prefix(b"logs/").unwrap_or(&path);
        Ok(path != b"HEAD"
            && git_dir
                .export
                .follow(&[&join(git_dir.relative_path(), locked)[..], b".lock"].concat())
                .is_ok())
    }

    /// Removes the host's file, or hides it with a whiteout.
    pub(super) fn remove_host_file(&self, name: &[u8]) -> SysResult<()> {
        let Some((status, class)) = self.host_entry(name)? else { return Ok(()) };
        let is_real = match class {
            Class::Protected => return Err(self.deny(Action::Remove, name, USED_BY_HOST_GIT)),
            Class::Pointer(Pointer::DotGit) => !self.is_own_dot_git(name),
            Class::Unrestricted
            | Class::HookAncestor
            | Class::PrivateRemovable
            | Class::Filtered(Filter::Todo) => true,
            Class::Hook => false,
            _ if self.is_new() => true,
            Class::Ref => self.is_locked(name)?,
            _ => false,
        };
        if !is_real {
            return self.whiteout(name, &status);
        }
        if class == Class::Ref {
            self.keep_values(name, None)?;
        }
        self.directory.remove(name, false)
    }

    /// Call after the private entry `name` has been removed.
    pub(super) fn note_private_removal(&self, name: &[u8]) -> SysResult<()> {
        let host = self.overlay_entry(name).and_then(|overlay_entry| overlay_entry.host);
        self.uncover(name);
        match self.directory.status_of(name)?.filter(|_| host.is_some()) {
            Some(status) if status.kind() == FileKind::Directory => self.whiteout(name, &status),
            Some(_) => self.remove_host_file(name),
            None => Ok(()),
        }
    }

    fn remove_host_directory(&self, name: &[u8]) -> SysResult<()> {
        let directory = self.directory.child(name)?;
        let guarded_dir = self.server.guarded_directory(&directory)?.ok_or(ENOTDIR)?;
        let class = self.class(name, FileKind::Directory);
        if guarded_dir.scope.is_plain()
            && !guarded_dir.has_overlay_entries()
            && self.directory.remove(name, true).is_ok()
        {
            return Ok(());
        }
        if !guarded_dir.is_empty()? {
            return Err(ENOTEMPTY);
        }
        let is_repository = guarded_dir.path_in_git_dir(b"").is_some_and(|inner| inner.is_empty());
        let outcome = match class {
            Class::Protected => return Err(self.deny(Action::Remove, name, USED_BY_HOST_GIT)),
            Class::Hook => Err(ENOTEMPTY),
            _ if is_repository && !guarded_dir.is_new() => {
                let is_unused = match class {
                    Class::Module => false,
                    // Most worktrees are outside the sandbox, so the guest's git thinks that they were deleted.
                    Class::Worktree => guarded_dir
                        .worktree_in_sandbox()
                        .is_some_and(|it| self.server.pin_host_path(&it).is_none()),
                    _ => !self.is_own_dot_git(name),
                };
                if is_unused && directory.export.layer.is_none() {
                    if class == Class::Worktree {
                        guarded_dir.keep_values(b"HEAD", None)?;
                    }
                    self.set_aside(name, &directory).map_err(|_| ENOTEMPTY)
                } else if let Some(layer) = directory.layer().filter(|_| is_unused && name == b".git") {
                    // The host still has the whole repository, which `apply` sets aside.
                    layer.remove_all(&directory)
                } else {
                    Err(ENOTEMPTY)
                }
            }
            Class::Undeletable | Class::Private if !self.is_new() => Err(ENOTEMPTY),
            _ => {
                if self.git.index_locked.lock().remove(&FileId::of(&directory.status)) {
                    let _ = directory.remove(b"index.lock", false);
                }
                self.directory.remove(name, true)
            }
        };
        match outcome {
            Err(ENOTEMPTY) => return self.whiteout(name, &self.directory.status_of(name)?.ok_or(ENOENT)?),
            outcome => outcome?,
        }
        guarded_dir.drop_overlay();
        self.git.repositories.lock().remove(&FileId::of(&directory.status));
        self.git.forget_scopes(directory.export, directory.relative_path());
        Ok(())
    }

    /// Says whether the host's directory has changed.
    pub(in crate::files) fn remove(&self, name: &[u8], is_directory: bool) -> SysResult<bool> {
        if !is_directory && !is_repository_marker(name) && self.is_transparent(name) {
            return self.directory.remove(name, false).and(Ok(true));
        }
        if let Some(upper) = self.directory_holding(name)? {
            upper.remove(name, is_directory)?;
            return self.note_private_removal(name).and(Ok(false));
        }
        match (self.directory.kind_of_entry(name)?.ok_or(ENOENT)? == FileKind::Directory, is_directory) {
            (true, true) => self.remove_host_directory(name)?,
            (false, false) => self.remove_host_file(name)?,
            (true, false) => return Err(EISDIR),
            (false, true) => return Err(ENOTDIR),
        }
        if is_repository_marker(name) {
            self.git.forget_scopes(self.directory.export, self.directory.relative_path());
        }
        Ok(self.overlay_entry(name).is_none())
    }
}

impl Server {
    /// Calls `work` with a host file's guarded directory, name and class. `None` if the file does not concern git.
    fn with_class<T>(
        &self,
        file: &PathFd,
        work: impl FnOnce(&GuardedDirectory, &[u8], Class) -> SysResult<T>,
    ) -> SysResult<Option<T>> {
        let (Some(git), Some(path @ [_, ..])) = (&self.policy.git, file.relative_path.as_deref()) else {
            return Ok(None);
        };
        if !file.export.guards_git || self.is_private(file.status.identity.device) {
            return Ok(None);
        }
        let (above, name) = split(path);
        if !is_repository_marker(name) && self.scope_at(git, file.export, above)?.is_plain() {
            return Ok(None);
        }
        let directory = file.export.follow(above)?;
        let guarded_dir = self.guarded_directory(&directory)?.ok_or(ESTALE)?;
        work(&guarded_dir, name, guarded_dir.class(name, file.kind())).map(Some)
    }

    /// `ESTALE` for a file of the host's that no lookup gives, since it may hold credentials.
    pub(in crate::files) fn check_git_read(&self, file: &PathFd) -> SysResult<()> {
        let check = |_: &GuardedDirectory, _: &[u8], class| match class {
            Class::Invisible | Class::Filtered(Filter::Config) => Err(ESTALE),
            _ => Ok(()),
        };
        self.with_class(file, check).map(drop)
    }

    /// For opening a file to write, or changing its size. Says whether the gofer must do the writing.
    pub(in crate::files) fn check_git_write(&self, file: &PathFd) -> SysResult<bool> {
        self.note_private_change(file);
        let check = |guarded_dir: &GuardedDirectory, name: &[u8], class| match class {
            Class::Pointer(_) => Ok(true),
            Class::Ref => guarded_dir.keep_values(name, None).and(Ok(guarded_dir.is_checked_ref(name))),
            Class::Object if !guarded_dir.is_new() => Err(guarded_dir.deny(Action::Write, name, HISTORY)),
            Class::Unrestricted | Class::HookAncestor | Class::Undeletable | Class::Object => {
                guarded_dir.record_state(name).and(Ok(guarded_dir.is_state(name)))
            }
            Class::Protected | Class::Hook => Err(guarded_dir.deny(Action::Write, name, USED_BY_HOST_GIT)),
            _ => Err(guarded_dir.deny(Action::Write, name, READ_ONLY)),
        };
        Ok(self.with_class(file, check)?.unwrap_or(false))
    }

    /// For a change of attributes.
    pub(in crate::files) fn check_git_change(&self, file: &PathFd, change: &Change) -> SysResult<()> {
        self.note_private_change(file);
        if let Some(size) = change.size
            && self.check_git_write(file)?
            && !self.record_write(file, size > 0)?
        {
            let old = file.contents(MAX_POINTER)?;
            self.check_pointer_write(file, old.get(..size as usize).ok_or(EFBIG)?)?;
        }
        let changed_bits = change.mode.map_or(0, |mode| (mode ^ file.status.mode) & 0o7777);
        let changes_owner = change.uid.is_some_and(|it| it != file.status.uid)
            || change.gid.is_some_and(|it| it != file.status.gid);
        // Other users of the host could then put hooks there.
        let opens_to_all = changed_bits & !file.status.mode & 0o2 != 0;
        let check = |guarded_dir: &GuardedDirectory, name: &[u8], class: Class| {
            let is_the_users = !guarded_dir.is_new()
                && (class != Class::Unrestricted || guarded_dir.scope.repository.is_some());
            match class {
                _ if changed_bits == 0 && !changes_owner && file.is(FileKind::Directory) => Ok(()),
                Class::Protected | Class::Hook => {
                    Err(guarded_dir.deny(Action::SetAttributes, name, USED_BY_HOST_GIT))
                }
                _ if class.is_private() || opens_to_all && is_the_users => {
                    Err(guarded_dir.deny(Action::SetAttributes, name, READ_ONLY))
                }
                _ => Ok(()),
            }
        };
        self.with_class(file, check).map(drop)
    }

    /// `EXDEV` unless the file may have another name, by which it could be written.
    pub(in crate::files) fn check_git_link(&self, file: &PathFd) -> SysResult<()> {
        let check = |guarded_dir: &GuardedDirectory, name: &[u8], class| match class {
            Class::Unrestricted | Class::HookAncestor if !guarded_dir.is_state(name) => Ok(()),
            Class::Object | Class::Undeletable if guarded_dir.is_new() => Ok(()),
            _ => Err(EXDEV),
        };
        self.with_class(file, check).map(drop)
    }

    fn note_private_change(&self, file: &PathFd) {
        if let Some(git) = self.policy.git.as_ref().filter(|_| self.is_private(file.status.identity.device)) {
            self.mark_needs_check(git);
        }
    }

    /// For a file that the gofer writes. Says whether a record is all that it needs.
    fn record_write(&self, file: &PathFd, has_contents: bool) -> SysResult<bool> {
        let record = |guarded_dir: &GuardedDirectory, name: &[u8], class| match class {
            Class::Ref if name == b"packed-refs" && has_contents => {
                Err(guarded_dir.deny(Action::Write, name, "it can only be replaced whole, as git does it"))
            }
            Class::Ref => guarded_dir.keep_values(name, None).and(Ok(true)),
            Class::Unrestricted if guarded_dir.is_state(name) => guarded_dir.record_state(name).and(Ok(true)),
            _ => Ok(false),
        };
        Ok(self.with_class(file, record)? == Some(true))
    }

    fn check_pointer_write(&self, file: &PathFd, text: &[u8]) -> SysResult<()> {
        let check = |guarded_dir: &GuardedDirectory, name: &[u8], class| {
            let Class::Pointer(pointer) = class else { return Err(EBADF) };
            guarded_dir.check_pointer(name, pointer, text, Action::Write)?;
            guarded_dir.git.forget_scopes(file.export, guarded_dir.directory.relative_path());
            Ok(())
        };
        self.with_class(file, check)?.ok_or(EBADF)
    }

    /// The private copy that takes the writes to a host file.
    pub(in crate::files) fn diverted_to<'a>(&'a self, file: &PathFd<'a>) -> Option<PathFd<'a>> {
        let path = self.policy.git.as_ref()?.diverted.lock().get(&FileId::of(&file.status))?.clone();
        self.follow(file.export, &path).ok().filter(|copy| self.is_private(copy.status.identity.device))
    }

    /// Writes to a file whose writable descriptor was withheld. Without an offset, appends.
    pub(in crate::files) fn write_checked(
        &self,
        file: &PathFd,
        offset: Option<u64>,
        bytes: &[u8],
    ) -> SysResult<Reply> {
        let write = |start| {
            let mut writer = std::fs::File::from(file.open(true)?);
            writer.seek(start)?;
            writer.write_all(bytes)?;
            Ok(Reply::Done)
        };
        self.note_private_change(file);
        if self.is_private(file.status.identity.device) || self.record_write(file, true)? {
            let is_diverted = self.with_class(file, |guarded_dir, name, _| {
                guarded_dir.check_write_in_place(name, file, offset, bytes)
            })?;
            return match is_diverted {
                Some(true) => Ok(Reply::Unreported),
                _ => write(offset.map_or(SeekFrom::End(0), SeekFrom::Start)),
            };
        }
        let old = file.contents(MAX_POINTER)?;
        let start = offset.unwrap_or(old.len() as u64);
        let text = after_write(old, offset, bytes, MAX_POINTER)?;
        // The host's git treats a worktree without that file as deleted.
        let withhold = |guarded_dir: &GuardedDirectory, name: &[u8], class| {
            let is_private =
                class == Class::Pointer(Pointer::GitDir) && guarded_dir.names_private_worktree(&text);
            if is_private {
                guarded_dir.git.install(&guarded_dir.upper()?, name, &text, &file.status)?;
                guarded_dir.set_overlay_entry(name, OverlayEntry::new(None, false))?;
                guarded_dir.directory.remove(name, false)?;
            }
            Ok(is_private)
        };
        if self.with_class(file, withhold)? == Some(true) {
            return Ok(Reply::Done);
        }
        self.check_pointer_write(file, &text)?;
        write(SeekFrom::Start(start))
    }
}
