//! Finds every repository in the shared directories, to learn which files outside their own worktrees they make git
//! run.
//!
//! That reads every directory, so it waits for the first change, or the first read of settings that hold credentials.

use super::is;
use crate::files::resolve::{PathFd, join};
use crate::files::{Export, Server};
use crate::git::{config, credentials::without_credentials};
use abi::{errno::SysResult, file::FileKind};
use gix_ref::bstr::ByteSlice;
use rustix::fs::{FileType, RawDir};
use std::io::{Read, Seek};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

/// Most files show within this many bytes that they are not git's settings.
const START: usize = 1024;
/// The link count of a directory without subdirectories, on file systems that count them.
const LEAF: u32 = 2;

/// Whether git could read these first bytes of a file as settings.
fn may_be_config(start: &[u8]) -> bool {
    let mut lines = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).lines();
    let first = lines.find(|line| line.trim_ascii_start().first().is_some_and(|it| !b"#;".contains(it)));
    let is_section = |line: &[u8]| {
        let Some(header) = line.trim_ascii_start().strip_prefix(b"[") else { return false };
        let name = header.iter().take_while(|it| it.is_ascii_alphanumeric() || b"-.".contains(it)).count();
        let rest = header[name..].trim_ascii_start();
        name > 0 && matches!(rest, [b']' | b'"', ..]) || rest.is_empty() && start.ends_with(line)
    };
    first.is_none_or(is_section)
}

/// Whether the file is git's settings with credentials. It is left at its start.
fn has_credentials(mut file: &std::fs::File) -> std::io::Result<bool> {
    let mut start = [0; START];
    let length = file.read(&mut start)?;
    let mut text = Vec::new();
    if may_be_config(&start[..length]) {
        start[..length].chain(file).take(config::MAX_SIZE).read_to_end(&mut text)?;
    }
    file.rewind()?;
    Ok(may_be_config(&text) && config::parse(&text).is_some_and(|it| without_credentials(&it) != it))
}

/// Whether a repository that includes this file would have it hidden.
pub fn may_have_credentials(file: &std::fs::File) -> bool {
    has_credentials(file).unwrap_or(true)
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
    /// Whether every repository that could hide or protect a file of `export` has been found.
    pub(in crate::files) fn is_searched(&self, export: &Export) -> bool {
        self.policy.git.as_ref().is_none_or(|git| !export.guards_git || git.search.state().done())
    }

    /// Scans for repositories as a first change to an export would, for a layer that has changes already.
    pub fn discover_for_layer(&self, export: usize) -> SysResult<()> {
        self.discover_repositories(&self.exports[export].follow(b"")?)
    }

    /// Scans the exports for repositories, once. Call it before a change to `file`.
    pub(in crate::files) fn discover_repositories(&self, file: &PathFd) -> SysResult<()> {
        let Some(git) = self.policy.git.as_ref().filter(|_| file.export.guards_git) else { return Ok(()) };
        git.search.call_once(|| {
            for export in self.exports.iter().filter(|export| export.guards_git) {
                // A repository that only a layer has was made with none of the user's settings.
                for path in worktrees(export.layer.as_ref().map_or(export, |layer| layer.original())) {
                    // This reads the repository's settings, as when a guest enters it.
                    let _ = self.scope_at(git, export, &path);
                }
            }
        });
        let Some(layer) = &file.export.layer else { return Ok(()) };
        let paths = git.guarded_outside_worktree.lock();
        if paths.len() != git.saved_guarded_count.load(Relaxed) {
            let list = paths.keys().flat_map(|path| [path.as_os_str().as_encoded_bytes(), b"\0"]);
            layer.keep_guarded_paths(&Vec::from_iter(list).concat())?;
            git.saved_guarded_count.store(paths.len(), Relaxed);
        }
        Ok(())
    }
}
