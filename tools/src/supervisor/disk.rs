//! Makes the unnamed files in which the Sentry keeps the layer over an image. The Sentry can open no path itself.

use anyhow::{Context, Result};
use gofer::wire;
use sentry::config::DiskFiles;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

pub struct DiskServer {
    socket: OwnedFd,
    directory: PathBuf,
}

impl DiskServer {
    pub fn new(directory: &Path) -> Result<(Self, DiskFiles)> {
        let file = tempfile::tempfile_in(directory)
            .with_context(|| format!("cannot make the writable layer in {}", directory.display()))?;
        let (socket, supervisor) = wire::pair()?;
        Ok((Self { socket, directory: directory.into() }, DiskFiles { file: file.into(), supervisor }))
    }

    /// Answers each request until the Sentry exits. A reply without a descriptor is a refusal.
    pub fn serve(self) {
        while let Ok(((), _)) = wire::receive(&self.socket) {
            let file = tempfile::tempfile_in(&self.directory);
            if wire::send(&self.socket, &(), &Vec::from_iter(file.iter().map(AsFd::as_fd))).is_err() {
                return;
            }
        }
    }
}
