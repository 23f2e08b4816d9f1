//! What builds keep of `RUN --mount=type=cache`: a tar stream for each cache, which only a sandbox reads.

use super::{Store, create, file_names, if_present};
use crate::image::digest::Digest;
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// Made when it is first needed.
const CACHE_MOUNTS: &str = "cache-mounts";

impl Store {
    fn cache_mount_path(&self, key: &str, extension: &str) -> Result<PathBuf> {
        fs::create_dir_all(self.root.join(CACHE_MOUNTS))?;
        Ok(self.path(CACHE_MOUNTS, &Digest::of(key.as_bytes())).with_extension(extension))
    }

    /// Waits until no other holds the cache's lock.
    pub fn lock_cache_mount(&self, key: &str) -> Result<File> {
        let path = self.cache_mount_path(key, "lock")?;
        let file = File::options().append(true).create(true).open(&path);
        file.and_then(|file| file.lock().map(|()| file))
            .with_context(|| format!("cannot lock {}", path.display()))
    }

    pub fn open_cache_mount(&self, key: &str) -> Result<Option<File>> {
        Ok(if_present(File::open(self.cache_mount_path(key, "tar")?))?)
    }

    /// Replaces the cache, whole or not at all.
    pub fn save_cache_mount(&self, key: &str, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let directory = self.lease()?.new_directory()?;
        let new = directory.path().join("new");
        let mut file = create(&new)?;
        write(&mut file)?;
        file.sync_all()?;
        Ok(fs::rename(new, self.cache_mount_path(key, "tar")?)?)
    }

    /// Returns how many bytes that frees. The lock files stay, since a build may hold one.
    pub(super) fn remove_cache_mounts(&self) -> Result<u64> {
        let (directory, mut bytes) = (self.root.join(CACHE_MOUNTS), 0);
        for name in if_present(file_names(&directory))?.iter().flatten().filter(|name| name.ends_with(".tar"))
        {
            bytes += fs::metadata(directory.join(name))?.blocks() * 512;
            fs::remove_file(directory.join(name))?;
        }
        Ok(bytes)
    }
}
