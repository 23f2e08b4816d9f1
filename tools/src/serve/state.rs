//! JSON files with a version. A crash leaves the old contents or the new.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    contents: &'a T,
}

#[derive(Deserialize)]
struct Version {
    version: u32,
}

/// Makes the directory and its parents, with mode 0700.
pub fn make_directory(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot make {}", path.display()))
}

/// Makes the directory, and keeps other servers from it until the result is dropped.
pub fn lock_directory(path: &Path) -> Result<File> {
    make_directory(path)?;
    let file =
        File::create(path.join("lock")).with_context(|| format!("cannot write to {}", path.display()))?;
    ensure!(
        file.try_lock().is_ok(),
        "another server uses {}: give each its own XDG_DATA_HOME",
        path.display()
    );
    Ok(file)
}

/// A file that is missing is no error.
pub fn remove(path: &Path) -> Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Replaces a file, with mode 0600, and syncs it. `contents` must be a struct or a map. A crash may leave a file whose name
/// starts with a dot.
pub fn write<T: Serialize>(path: &Path, version: u32, contents: &T) -> Result<()> {
    replace(path, &Versioned { version, contents }, true)
}

/// Like `write`, for what need not survive a crash of the host. That may leave the file empty.
pub fn write_unsynced<T: Serialize>(path: &Path, version: u32, contents: &T) -> Result<()> {
    replace(path, &Versioned { version, contents }, false)
}

fn replace(path: &Path, contents: &impl Serialize, syncs: bool) -> Result<()> {
    let write = || {
        let directory = path.parent().unwrap_or(path);
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&serde_json::to_vec(contents)?)?;
        if syncs {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        if syncs {
            File::open(directory)?.sync_all()?;
        }
        anyhow::Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// `None` if the file is missing or empty.
pub fn read<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    let read = || {
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Ok(bytes) if bytes.is_empty() => return Ok(None),
            bytes => bytes?,
        };
        let found = serde_json::from_slice::<Version>(&bytes)?.version;
        ensure!(found == version, "it has version {found}, and this cloison reads only version {version}");
        Ok(Some(serde_json::from_slice(&bytes)?))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
