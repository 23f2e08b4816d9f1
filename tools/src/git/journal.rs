//! The file of a [journal](gofer::git::journal), and the process that checks it if its owner is killed.
//!
//! Whoever may still write a journal holds its `flock` exclusively, so a shared one says that they have all gone.
//! Processes that then check it take turns by an `fcntl` lock.

use anyhow::{Context, Result};
use gofer::git::journal::{HEADER, Record};
use gofer::wire;
use rustix::fs::{FallocateFlags, FlockOperation, MemfdFlags};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// A journal gets this extension only once it is locked.
const EXTENSION: &str = "journal";

pub struct Journal {
    file: File,
    /// `None` where there is no state directory.
    path: Option<PathBuf>,
    /// The records before this offset have been checked.
    offset: u64,
    watcher: Option<Child>,
}

pub fn journal_directory() -> Result<PathBuf> {
    Ok(crate::host::state_home()?.join("git-journals"))
}

/// The command `cloison check-git`, with the journal as its standard input.
fn checker_command(file: File, path: Option<&Path>) -> Command {
    let mut command = Command::new("/proc/self/exe");
    // A process group of its own keeps it alive when the caller's job is killed.
    command.arg("check-git").args(path).stdin(file).stdout(Stdio::null()).process_group(0);
    command
}

fn open(path: impl AsRef<Path>) -> std::io::Result<File> {
    File::options().read(true).write(true).open(path)
}

fn create_named() -> Result<(File, Option<PathBuf>)> {
    let directory = journal_directory()?;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    let temporary = tempfile::Builder::new().prefix("").rand_bytes(12).tempfile_in(&directory)?;
    rustix::fs::flock(&temporary, FlockOperation::LockExclusive)?;
    let path = temporary.path().with_extension(EXTENSION);
    let file = temporary.persist(&path)?;
    File::open(directory)?.sync_all()?;
    Ok((file, Some(path)))
}

impl Journal {
    pub fn create() -> Result<Self> {
        let (file, path) = create_named().or_else(|_| {
            let file = rustix::fs::memfd_create("journal", MemfdFlags::CLOEXEC)?;
            rustix::fs::flock(&file, FlockOperation::LockExclusive)?;
            anyhow::Ok((file.into(), None))
        })?;
        let mut journal = Self { file, path, offset: HEADER, watcher: None };
        let again = open(format!("/proc/self/fd/{}", journal.file.as_raw_fd()))?;
        journal.watcher =
            Some(checker_command(again, journal.path.as_deref()).spawn().context("cannot start a process")?);
        Ok(journal)
    }

    /// Waits until the journal that is this process's standard input has no owner. `None` if it has been checked already.
    pub fn inherit(path: Option<PathBuf>) -> Result<Option<Self>> {
        let file = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        rustix::io::retry_on_intr(|| rustix::fs::flock(&file, FlockOperation::LockShared))?;
        rustix::io::retry_on_intr(|| rustix::fs::fcntl_lock(&file, FlockOperation::LockExclusive))?;
        let mut header = [0; HEADER as usize];
        // A journal with no record may be shorter than its header.
        let _ = file.read_exact_at(&mut header, 0);
        let (offset, is_gone) = (u64::from_le_bytes(header).max(HEADER), file.metadata()?.nlink() == 0);
        Ok((path.is_none() || !is_gone).then(|| Self { file, path, offset, watcher: None }))
    }

    /// A descriptor for the gofer, which shares the lock.
    pub fn share(&self) -> Result<OwnedFd> {
        Ok(self.file.try_clone()?.into())
    }

    pub fn append(&self, records: &[Record]) -> Result<()> {
        let (mut frames, mut frame) = (Vec::new(), Vec::new());
        for record in records {
            wire::encode(record, &mut frame)?;
            frames.append(&mut frame);
        }
        self.file.write_all_at(&frames, self.length())?;
        Ok(self.file.sync_all()?)
    }

    fn length(&self) -> u64 {
        self.file.metadata().map_or(0, |it| it.len()).max(self.offset)
    }

    /// Calls `check_records` with the records that were appended since the last call.
    pub fn check_new_records(
        &mut self,
        check_records: impl FnOnce(&mut dyn Iterator<Item = Record>),
    ) -> Result<()> {
        let end = self.length();
        let mut bytes = vec![0; (end - self.offset) as usize];
        self.file.read_exact_at(&mut bytes, self.offset)?;
        let mut frames = &bytes[..];
        check_records(&mut std::iter::from_fn(|| wire::take_frame(&mut frames)));
        if std::mem::replace(&mut self.offset, end) != end {
            self.file.write_all_at(&end.to_le_bytes(), 0)?;
            // Punching a hole only saves space, so a failure does not matter.
            let _ = rustix::fs::fallocate(
                &self.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                HEADER,
                end - HEADER,
            );
        }
        Ok(())
    }
}

impl Drop for Journal {
    /// If unchecked records remain, the watcher process checks them.
    fn drop(&mut self) {
        if self.length() == self.offset {
            self.path.iter().for_each(|path| _ = std::fs::remove_file(path));
            self.watcher.iter_mut().for_each(|watcher| _ = watcher.kill().and_then(|()| watcher.wait()));
        }
    }
}

/// Checks each journal whose owner has died. Another process does it, since it reads git's settings, which may hold
/// credentials.
pub fn finish_abandoned() {
    let entries = journal_directory().ok().and_then(|it| it.read_dir().ok()).into_iter().flatten().flatten();
    for path in
        entries.map(|entry| entry.path()).filter(|it| it.extension().is_some_and(|it| it == EXTENSION))
    {
        let is_abandoned =
            |file: &File| rustix::fs::flock(file, FlockOperation::NonBlockingLockShared).is_ok();
        if let Some(file) = open(&path).ok().filter(is_abandoned) {
            // The checker's exit status is lost if the caller ignores SIGCHLD.
            let _ = checker_command(file, Some(&path)).status();
            if path.exists() {
                log::warn!(
                    "cannot check what an earlier sandbox did to a repository, which {} records",
                    path.display()
                );
            }
        }
    }
}
