//! Checks a directory when it becomes a repository or a worktree, since until then a guest could put anything in it.

use super::overlay::OverlayEntry;
use super::scope::{is_within, looks_like_git_directory};
use super::{Creator, FileId, GuardedDirectory, is, is_repository_marker};
use crate::files::Action;
use crate::files::resolve::{PathFd, join, split};
use crate::git::config;
use crate::git::journal::Change;
use crate::git::layout::{Class, Filter, Pointer};
use crate::git::programs::ProgramScanner;
use abi::{errno::*, file::FileKind};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const MAX_POINTER: u64 = 8192;
const LEADS_ELSEWHERE: &str = "it may only join a repository and a worktree that are both in the sandbox";

impl GuardedDirectory<'_, '_> {
    /// Checks that a directory holds only what a guest may put in a git directory.
    fn check_git_directory_contents(&self, top: &PathFd, act: Action, name: &[u8]) -> SysResult<()> {
        let mut pending = vec![Vec::new()];
        while let Some(above) = pending.pop() {
            for (entry, status) in top.export.follow(&join(top.relative_path(), &above))?.entries()? {
                let (path, kind) = (join(&above, &entry), status.kind());
                let class = if kind == FileKind::Directory {
                    Class::of_directory(&path)
                } else {
                    Class::of_file(&path)
                };
                match (kind, class) {
                    (FileKind::Directory, Class::Unrestricted | Class::Undeletable) => pending.push(path),
                    (
                        FileKind::Regular,
                        Class::Unrestricted | Class::Undeletable | Class::Ref | Class::Object,
                    ) => {}
                    (FileKind::Regular, Class::Filtered(Filter::Patterns)) => {}
                    (FileKind::Regular, Class::Filtered(Filter::Config))
                        if status.size <= config::MAX_SIZE => {}
                    (FileKind::Regular, Class::Filtered(Filter::Index))
                        if status.size <= config::MAX_SIZE => {}
                    (FileKind::Regular, _) if path.starts_with(b"objects/") => {}
                    _ => {
                        let path = String::from_utf8_lossy(&path);
                        return Err(self.deny(
                            act,
                            name,
                            &format!("that would make a repository with {path} in it"),
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    /// Registers a directory as a repository that the guest created. Its settings are private from now on.
    pub(super) fn register_new_repository(&self, top: &PathFd, act: Action, name: &[u8]) -> SysResult<()> {
        self.check_git_directory_contents(top, act, name)?;
        let mut taken = Vec::new();
        for file in
            [&b"config"[..], b"config.worktree", b"index"].into_iter().filter_map(|name| top.child(name).ok())
        {
            self.server.check_read(&file)?;
            self.server.check_change(&file, Action::Write)?;
            taken.push((
                split(file.relative_path()).1.to_vec(),
                file.contents(config::MAX_SIZE)?,
                file.status,
            ));
        }
        self.mark_needs_check();
        self.git.repositories.lock().insert(FileId::of(&top.status), Creator::ThisCommand);
        self.git.forget_scopes(top.export, top.relative_path());
        let guarded_dir = self.server.guarded_directory(top)?.ok_or(ESTALE)?;
        guarded_dir.record(b"", false, || Ok(Change::All))?;
        for (name, text, status) in taken {
            let upper = guarded_dir.upper()?;
            self.git.install(&upper, &name, &text, &status)?;
            top.remove(&name, false)?;
            guarded_dir.set_overlay_entry(&name, OverlayEntry::new(None, false))?;
            let Class::Filtered(filter) = Class::of_file(&name) else { continue };
            guarded_dir
                .set_overlay_entry(&name, guarded_dir.publish(&name, filter, &upper.child(&name)?, false)?)?;
        }
        Ok(())
    }

    /// Call before this directory gains an entry of this name on the host.
    pub(super) fn check_new_repository_marker(
        &self,
        name: &[u8],
        kind: FileKind,
        act: Action,
    ) -> SysResult<()> {
        let inner = self.path_in_git_dir(b"");
        let is_top = inner.as_ref().is_some_and(Vec::is_empty);
        if !is_repository_marker(name)
            || is_top
            || !looks_like_git_directory(|it| is(name, it) || self.directory.has(it))
        {
            return Ok(());
        }
        if inner.is_some_and(|inner| Class::of_directory(&inner) != Class::Module) {
            return Err(self.deny(act, name, "that would make a repository among the files of another"));
        }
        let wanted = if is(name, "HEAD") { FileKind::Regular } else { FileKind::Directory };
        if kind != wanted || is(name, "commondir") {
            return Err(self.deny(act, name, "that would make a repository whose files are elsewhere"));
        }
        // The directory's contents have not been checked.
        if kind == FileKind::Directory && act == Action::RenameTo {
            return Err(EXDEV);
        }
        self.register_new_repository(self.directory, act, name)
    }

    /// Call before this directory gains a `.git`, which is or leads to `git_directory`.
    pub(super) fn check_new_worktree(
        &self,
        name: &[u8],
        git_directory: Option<PathBuf>,
        act: Action,
    ) -> SysResult<()> {
        let top = self.host_path(b"");
        for path in self.server.scan_programs(self.git, &top, |_| git_directory).into_keys() {
            let is_guarded_already = self.scope.role_of(&path).is_some();
            let is_planted = |file: PathFd| !file.is(FileKind::Directory) || !file.is_empty_directory();
            if is_within(&path, &top)
                && !is_guarded_already
                && self.server.pin_host_path(&path).is_some_and(is_planted)
            {
                return Err(self.deny(
                    act,
                    name,
                    &format!("git on the host would then obey {}", path.display()),
                ));
            }
        }
        Ok(())
    }

    /// Whether `path` is writable, and is where a repository keeps the git directory of a submodule or a linked worktree.
    fn can_be_git_directory(&self, path: &Path) -> bool {
        let Some((export, path)) = self.server.export_of(path).filter(|it| it.0.writable) else {
            return false;
        };
        // Git writes a submodule's `.git` first, and makes the directories afterwards.
        let mut above =
            std::iter::successors(Some(split(path).0), |it| (!it.is_empty()).then(|| split(it).0));
        let scope = above.find_map(|above| self.server.scope_at(self.git, export, above).ok());
        let class =
            scope.and_then(|scope| scope.repository).map(|it| Class::of_directory(it.path_in_git_dir(path)));
        matches!(class, Some(Class::Module | Class::Worktree))
    }

    /// The path of the `.git` file of this linked worktree, if that path is in a writable export. The file may be gone.
    pub(super) fn worktree_in_sandbox(&self) -> Option<PathBuf> {
        let dot_git = ProgramScanner::new(self.server, None).pointer(&self.host_path(b"gitdir"), "")?;
        self.server.export_of(&dot_git).filter(|(export, path)| export.writable && path.contains(&b'/'))?;
        Some(dot_git)
    }

    /// Whether `text`, as the file `gitdir` here, names a new worktree that will be lost when the sandbox ends.
    pub(super) fn names_private_worktree(&self, text: &[u8]) -> bool {
        let target = ProgramScanner::new(self.server, None)
            .trace(&self.host_path(b"").join(OsStr::from_bytes(text.trim_ascii_end())))
            .0;
        self.is_new()
            && text.ends_with(b"\n")
            && self.server.export_of(&target).is_none_or(|it| !it.0.writable)
    }

    /// Checks that `name`, of the class `Pointer`, may be given the contents `text`.
    pub(super) fn check_pointer(
        &self,
        name: &[u8],
        pointer: Pointer,
        text: &[u8],
        act: Action,
    ) -> SysResult<()> {
        let line = text.strip_suffix(b"\n").unwrap_or(text);
        let target = |line| {
            ProgramScanner::new(self.server, None).trace(&self.host_path(b"").join(OsStr::from_bytes(line))).0
        };
        let is_linked = self.scope.repository.is_some_and(|it| it.length != it.common_length);
        let is_allowed = match pointer {
            _ if line.iter().any(u8::is_ascii_control) => false,
            Pointer::DotGit if self.is_own_dot_git(name) => false,
            Pointer::DotGit => match line.strip_prefix(b"gitdir: ").map(target) {
                Some(target) if self.can_be_git_directory(&target) => {
                    return self.check_new_worktree(name, Some(target), act);
                }
                _ => text.is_empty(),
            },
            Pointer::CommonDir => is_linked && self.is_created_by_guest() && matches!(line, b"" | b"../.."),
            Pointer::GitDir => {
                let is_inside = || {
                    target(line).ends_with(".git")
                        && self.server.export_of(&target(line)).is_some_and(|it| it.0.writable)
                };
                let was_inside =
                    || self.directory.status_of(name).is_ok_and(|it| it.is_some_and(|it| it.size == 0));
                is_linked
                    && (self.is_created_by_guest() || self.worktree_in_sandbox().is_some() || was_inside())
                    && (text.is_empty() || is_inside())
            }
        };
        if is_allowed { Ok(()) } else { Err(self.deny(act, name, LEADS_ELSEWHERE)) }
    }

    /// Whether `name` is the `.git` that a shared directory had from the start.
    pub(super) fn is_own_dot_git(&self, name: &[u8]) -> bool {
        let is_shared = || self.server.exports.iter().any(|export| export.source == self.host_path(b""));
        let is_new =
            |status| self.git.repositories.lock().get(&FileId::of(&status)) == Some(&Creator::ThisCommand);
        is(name, ".git")
            && is_shared()
            && self
                .directory
                .status_of(name)
                .ok()
                .flatten()
                .is_some_and(|it| (it.size > 0 || it.kind() == FileKind::Directory) && !is_new(it))
    }
}
