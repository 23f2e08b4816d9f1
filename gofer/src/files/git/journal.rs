//! Writing the [journal](crate::git::journal). A change is made only once its record is on disk.

use super::{Creator, FileId, Git, GuardedDirectory};
use crate::files::Server;
use crate::git::journal::{Change, HEADER, Record};
use crate::git::layout;
use crate::wire;
use abi::errno::*;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const CLOCK_TICK: std::time::Duration = std::time::Duration::from_millis(20);
/// For one command.
const MAX_BYTES: usize = 128 << 20;

#[derive(Default)]
pub struct Journal {
    /// The second in which the command started, or an earlier one.
    pub start: u32,
    /// The journal file and its length.
    file: Option<(File, u64)>,
    bytes: usize,
    /// The number and the path of each common directory that has records.
    common_dirs: BTreeMap<FileId, (u64, PathBuf)>,
    /// The repositories with a `Record::CommonDir` in this command, whose records must not depend on an earlier command's.
    recorded: BTreeSet<u64>,
    /// What has had a record in this command, by the repository's number and the git directory.
    subjects: BTreeSet<(u64, Vec<u8>, Vec<u8>)>,
    /// How many guarded paths this command has recorded.
    guarded: Option<usize>,
}

/// File timestamps come from a coarser clock.
fn current_second() -> u32 {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_sub(CLOCK_TICK).as_secs() as u32
}

impl Journal {
    pub fn new() -> Self {
        Self { start: current_second(), ..Self::default() }
    }

    fn append(&mut self, server: &Server, record: &Record) -> SysResult<()> {
        let Some(open) = &server.policy.git_journal else { return Ok(()) };
        let (file, length) = match &mut self.file {
            Some(file) => file,
            none => none.insert((open().ok_or(EIO)?.into(), HEADER)),
        };
        let mut frame = Vec::new();
        wire::encode(record, &mut frame)?;
        if self.bytes + frame.len() > MAX_BYTES {
            return Err(ENOSPC);
        }
        let written = file.seek(SeekFrom::Start(*length)).and_then(|_| file.write_all(&frame));
        written.inspect_err(|_| _ = file.set_len(*length))?;
        *length += frame.len() as u64;
        self.bytes += frame.len();
        Ok(())
    }

    fn sync(&self) -> SysResult<()> {
        self.file.as_ref().map_or(Ok(()), |(file, _)| Ok(file.sync_all()?))
    }

    pub fn end_command(&mut self) {
        (self.start, self.bytes) = (current_second(), 0);
        self.subjects.clear();
        self.recorded.clear();
        self.guarded = None;
    }
}

impl Server {
    pub(super) fn record(&self, git: &Git, record: &Record) -> SysResult<()> {
        self.mark_needs_check(git);
        let mut journal = git.journal.lock();
        journal.append(self, record).and_then(|()| journal.sync())
    }

    /// Calls `rename`, which moves the first directory of each pair to the second, and journals the repositories' new
    /// paths.
    pub(super) fn record_moves(
        &self,
        git: &Git,
        moves: &[[&Path; 2]],
        rename: impl FnOnce() -> SysResult<()>,
    ) -> SysResult<()> {
        let mut journal = git.journal.lock();
        let moved = |path: &Path| {
            let (to, rest) = moves.iter().find_map(|[from, to]| Some((to, path.strip_prefix(from).ok()?)))?;
            Some(to.components().chain(rest.components()).collect::<PathBuf>())
        };
        let common_dirs = journal.common_dirs.iter();
        let moved: Vec<_> =
            common_dirs.filter_map(|(id, (number, path))| Some((*id, (*number, moved(path)?)))).collect();
        for (_, (repository, path)) in &moved {
            self.mark_needs_check(git);
            journal.append(
                self,
                &Record::CommonDir { repository: *repository, inode: None, path: path.into() },
            )?;
        }
        if !moved.is_empty() {
            journal.sync()?;
        }
        rename().inspect(|()| journal.common_dirs.extend(moved))
    }
}

impl GuardedDirectory<'_, '_> {
    /// For the git directory that this one is or lies in. `subject` is what changes, and `repeats` says whether a
    /// second change to that needs a record.
    pub(super) fn record(
        &self,
        subject: &[u8],
        repeats: bool,
        change: impl FnOnce() -> SysResult<Change>,
    ) -> SysResult<()> {
        self.append_change(subject, repeats, change)?;
        if self.is_new() { self.lock_index_if_needed(&self.repository()?[0]) } else { Ok(()) }
    }

    pub(super) fn append_change(
        &self,
        subject: &[u8],
        repeats: bool,
        change: impl FnOnce() -> SysResult<Change>,
    ) -> SysResult<()> {
        // A review's layer is not the user's repository yet.
        if self.directory.export.layer.is_some() {
            return Ok(());
        }
        let [git_dir, common] = self.repository()?;
        let (export, id) = (common.export, FileId::of(&common.status));
        let is_new = self.git.repositories.lock().get(&id) == Some(&Creator::ThisCommand);
        let git_dir = &git_dir.relative_path()[common.relative_path().len()..];
        let git_dir = git_dir.strip_prefix(b"/").unwrap_or(git_dir);
        let (subject, repeats) = if is_new { (&b""[..], false) } else { (subject, repeats) };
        self.mark_needs_check();
        let guarded = self.git.all_guarded();
        let mut journal = self.git.journal.lock();
        if journal.guarded != Some(guarded.len()) {
            let count = guarded.len();
            journal.append(self.server, &Record::Guarded(guarded))?;
            journal.guarded = Some(count);
        }
        let path = export.host_path(common.relative_path());
        let known = journal.common_dirs.get(&id).cloned();
        let repository = known.as_ref().map_or_else(|| self.git.number(), |it| it.0);
        if known.is_none_or(|it| it.1 != path) || !journal.recorded.contains(&repository) {
            let inode = Some(export.host_status(&common.fd, b"")?.identity.inode);
            journal.append(self.server, &Record::CommonDir { repository, inode, path: (&path).into() })?;
            journal.common_dirs.insert(id, (repository, path));
            journal.recorded.insert(repository);
        }
        let key = (repository, git_dir.to_vec(), subject.to_vec());
        let is_first = !journal.subjects.contains(&key);
        if !is_first && !repeats {
            return Ok(());
        }
        let change = if is_new { Change::All } else { change()? };
        // A ref's value is approved before it arrives, and one that it loses has a `Change::Kept`. So these records only
        // serve a second check, and a fetch of many new refs need not wait for each.
        let must_sync = !matches!(change, Change::Ref { .. } | Change::Proposed);
        journal.append(
            self.server,
            &Record::Change { repository, git_dir: OsStr::from_bytes(git_dir).into(), change },
        )?;
        if must_sync {
            journal.sync()?;
        }
        journal.subjects.insert(key);
        Ok(())
    }

    /// Whether the entry holds the state of an unfinished git command.
    pub(super) fn is_state(&self, name: &[u8]) -> bool {
        self.path_in_git_dir(name).is_some_and(|path| layout::state_of(&path).is_some())
    }

    /// Call before the host's entry `name` is made, written or replaced.
    pub(super) fn record_state(&self, name: &[u8]) -> SysResult<()> {
        let state = self.path_in_git_dir(name).and_then(|path| layout::state_of(&path));
        state.map_or(Ok(()), |state| self.record(state.as_bytes(), false, || Ok(Change::State(state.into()))))
    }
}
