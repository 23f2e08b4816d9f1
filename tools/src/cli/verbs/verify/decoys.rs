//! Decoy files for a probe to read or change. They are removed afterwards.

use anyhow::{Context, Result};
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Decoys(Vec<PathBuf>);

pub fn token() -> Result<String> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(format!("{:016x}", u64::from_ne_bytes(bytes)))
}

impl Decoys {
    /// Creates a directory, which is later removed with all of its contents.
    pub fn directory(&mut self, path: &Path) -> Result<()> {
        DirBuilder::new()
            .mode(0o700)
            .create(path)
            .with_context(|| format!("cannot make {}", path.display()))?;
        self.0.push(path.into());
        Ok(())
    }

    /// Creates a file, which must not exist.
    pub fn file(&mut self, path: &Path, contents: &str) -> std::io::Result<()> {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        self.0.push(path.into());
        file.write_all(contents.as_bytes())
    }

    /// Registers a path for removal, in case a probe manages to create it.
    pub fn expect(&mut self, path: &Path) {
        self.0.push(path.into());
    }
}

impl Drop for Decoys {
    fn drop(&mut self) {
        for path in &self.0 {
            let outcome = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
            if let Some(error) = outcome.err().filter(|_| path.symlink_metadata().is_ok()) {
                log::warn!("cannot remove the decoy {}: {error}", path.display());
            }
        }
    }
}

/// A path from the workspace that a pattern is likely to match.
pub fn example_of(pattern: &str) -> PathBuf {
    let name = pattern.replace("**/", "").replace("**", "*").replace('*', "decoy").replace('?', "x");
    let within = if name.ends_with('/') { "decoy" } else { "" };
    format!("{}{within}", name.trim_start_matches('/')).into()
}
