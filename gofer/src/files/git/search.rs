//! Finds every repository in the shared directories, to learn which files outside their own worktrees they make git
//! run.
//!
//! That reads every directory, so it waits for the first change that could make or alter such a file.

use super::{Git, is};
use crate::files::resolve::{Pinned, join, split};
use crate::files::{Export, Server};
use crate::git::programs;
use crate::protocol::{NewFile, Operation};
use abi::{errno::*, file::FileKind};
use rustix::fs::{FileType, RawDir};
use std::io::Read;
use std::mem::MaybeUninit;

/// How much of a file says whether it is a script or settings.
const START: usize = 512;
/// The link count of a directory without subdirectories, on file systems that count them.
const LEAF: u32 = 2;

fn is_named_for_git(directory: &Pinned, name: &[u8]) -> bool {
    programs::is_named_for_git(split(directory.route()).1, name)
}

/// Whether git might run or read as configuration this very file.
fn may_be_script_or_config(file: &Pinned) -> bool {
    let (above, name) = split(file.route());
    let start = || {
        let mut start = [0; START];
        let length = std::fs::File::from(file.open_without_copy_up(false).ok()?).read(&mut start).ok()?;
        Some(programs::looks_like_script_or_config(&start[..length]))
    };
    match file.kind() {
        FileKind::Regular => {
            programs::is_named_for_git(split(above).1, name)
                || file.status.mode & 0o111 != 0
                || file.status.size > 0 && start() == Some(true)
        }
        kind => kind == FileKind::Symlink,
    }
}

/// The directories of an export that have a `.git`.
fn worktrees(export: &Export) -> Vec<Vec<u8>> {
    let (mut pending, mut found) = (vec![Vec::new()], Vec::new());
    let mut buffer = vec![MaybeUninit::uninit(); 32 << 10];
    while let Some(path) = pending.pop() {
        let Ok(directory) = export.follow(&path) else { continue };
        found.extend(directory.has(".git").then(|| path.clone()));
        let has_more = directory.is(FileKind::Directory) && directory.status.links != LEAF;
        let Some(Ok(fd)) = has_more.then(|| directory.open_directory()) else { continue };
        let mut reader = RawDir::new(&fd, &mut buffer);
        while let Some(Ok(entry)) = reader.next() {
            let name = entry.file_name().to_bytes();
            let may_be_directory = matches!(entry.file_type(), FileType::Directory | FileType::Unknown);
            if may_be_directory && !matches!(name, b"." | b"..") && !is(name, ".git") {
                pending.push(join(&path, name));
            }
        }
    }
    found
}

impl Server {
    /// Whether the request could make or alter a file that git runs or reads as configuration.
    fn may_concern_git(&self, git: &Git, file: &Pinned, operation: &Operation) -> SysResult<bool> {
        let is_used = |directory: &Pinned, name: &[u8]| {
            directory.child(name).is_ok_and(|it| may_be_script_or_config(&it))
        };
        // What a git directory holds is classified by its path there.
        let is_outside = |file: &Pinned| {
            let path = if file.is(FileKind::Directory) { file.route() } else { split(file.route()).0 };
            !self.is_private(file.status.identity.device)
                && self.scope_at(git, file.export, path).is_ok_and(|scope| scope.repository.is_none())
        };
        let arrives = |directory: &Pinned, name: &[u8], moved: &Pinned| {
            is_outside(directory)
                && (is_named_for_git(directory, name)
                    || is_used(directory, name)
                    || moved.is(FileKind::Directory)
                    || may_be_script_or_config(moved))
        };
        Ok(match operation {
            Operation::Open { write: true } | Operation::Change(_) => {
                is_outside(file) && may_be_script_or_config(file)
            }
            Operation::Create { name, file: new, .. } => {
                (matches!(new, NewFile::Symlink(_)) || is_named_for_git(file, name)) && is_outside(file)
            }
            Operation::Remove { name, directory: false } => is_outside(file) && is_used(file, name),
            Operation::Link { directory, name } => arrives(&self.resolve(directory, None)?, name, file),
            Operation::Rename { name, to, new_name, .. } => {
                let to = self.resolve(to, None)?;
                arrives(&to, new_name, &self.child(file, name)?)
                    || is_outside(file) && to.kind_of_entry(new_name)? == Some(FileKind::Directory)
            }
            _ => false,
        })
    }

    /// Scans the exports for repositories, once, before the first request that could alter a file that git uses.
    pub(in crate::files) fn discover_repositories(&self, file: &Pinned, operation: &Operation) {
        let Some(git) = self.policy.git.as_ref().filter(|_| file.export.guards_git && file.export.writable)
        else {
            return;
        };
        if git.search.state().done() || self.may_concern_git(git, file, operation) != Ok(true) {
            return;
        }
        git.search.call_once(|| {
            for export in self.exports.iter().filter(|export| export.guards_git) {
                // A repository that only a layer has was made with none of the user's settings.
                for path in worktrees(export.layer.as_ref().map_or(export, |layer| layer.original())) {
                    // This reads the repository's settings, as when a guest enters it.
                    let _ = self.scope_at(git, export, &path);
                }
            }
        });
    }
}
