//! A writer's directory: its unfinished files, and a list of what it relies on. It counts for as long as it is locked.

use super::{LEASES, Store, file_names, if_present, sync_directory, write_synced};
use crate::image::digest::Digest;
use anyhow::Result;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

pub struct Lease {
    directory: TempDir,
    _lock: File,
}

/// The name of the empty file by which a lease holds something.
pub fn hold_name(kind: &str, digest: &Digest) -> String {
    format!("{kind}-{}", digest.hex())
}

impl Lease {
    pub(super) fn new(store: &Store) -> Result<Self> {
        sweep(store)?;
        let _lock = store.lock()?;
        let directory =
            tempfile::Builder::new().prefix("").rand_bytes(16).tempdir_in(store.root.join(LEASES))?;
        let lock = File::options().write(true).create_new(true).open(directory.path().join("lock"))?;
        lock.lock()?;
        Ok(Self { directory, _lock: lock })
    }

    pub(super) fn hold(&self, kind: &str, digest: &Digest) -> std::io::Result<()> {
        File::create(self.directory.path().join(hold_name(kind, digest))).map(drop)
    }

    pub fn new_directory(&self) -> std::io::Result<TempDir> {
        tempfile::tempdir_in(&self.directory)
    }

    /// A file with no name, on the store's file system.
    pub fn new_file(&self) -> std::io::Result<File> {
        tempfile::tempfile_in(&self.directory)
    }

    /// Writes a small file of the store, whole or not at all.
    pub(super) fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let directory = self.new_directory()?;
        let new = directory.path().join("new");
        write_synced(&new, bytes)?;
        fs::rename(&new, path)?;
        path.parent().map_or(Ok(()), sync_directory)
    }
}

/// Whether another holds this lock file. If not, it is returned locked, unless it is missing.
pub enum Probe {
    Held,
    Free(Option<File>),
}

pub fn probe(path: &Path) -> Result<Probe> {
    // NFS gives an exclusive lock only to a writer.
    let Some(file) = if_present(File::options().write(true).open(path))? else {
        return Ok(Probe::Free(None));
    };
    match file.try_lock() {
        Ok(()) => Ok(Probe::Free(Some(file))),
        Err(TryLockError::WouldBlock) => Ok(Probe::Held),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// The directories of living writers, and the others. The store must be locked.
pub fn list(store: &Store) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (leases, mut living, mut dead) = (store.root.join(LEASES), Vec::new(), Vec::new());
    for path in file_names(&leases)?.iter().map(|name| leases.join(name)) {
        let is_living = path.is_dir() && matches!(probe(&path.join("lock"))?, Probe::Held);
        if is_living { living.push(path) } else { dead.push(path) }
    }
    Ok((living, dead))
}

/// Removes what killed writers have left, and what has been moved here to be removed.
pub fn sweep(store: &Store) -> Result<()> {
    let (_, dead) = store.lock().and_then(|_lock| list(store))?;
    // Another process may be removing the same, and the next sweep gets what this one cannot.
    dead.iter().for_each(|path| _ = fs::remove_dir_all(path));
    Ok(())
}
