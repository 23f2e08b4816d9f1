//! Adding layers to the store, and reading them as tars again.

use super::{LAYERS, Store, create, open_stored, write_synced};
use crate::image::digest::{Digest, Hashing};
use crate::image::jailed::{self, Job, Running};
use crate::image::layer::{BUFFER_SIZE, Summary};
use anyhow::{Context, Result};
use std::fs::File;
use std::io::{BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use tempfile::TempDir;

/// A layer that a jailed process is writing.
pub struct NewLayer {
    job: Running,
    files: [File; 2],
    directory: TempDir,
}

/// A layer that is written, and not yet in the store.
pub struct WrittenLayer {
    pub summary: Summary,
    files: [File; 2],
    directory: TempDir,
}

impl NewLayer {
    pub fn finish(self) -> Result<WrittenLayer> {
        Ok(WrittenLayer { summary: self.job.finish()?, files: self.files, directory: self.directory })
    }
}

impl Store {
    /// Starts to convert an uncompressed tar, from a file or a pipe. A tar may end after any entry, so the caller must know
    /// that the pipe's writer has finished.
    pub fn start_layer(&self, tar: OwnedFd) -> Result<NewLayer> {
        let directory = self.lease()?.new_directory()?;
        let files = [create(&directory.path().join("blob"))?, create(&directory.path().join("headers"))?];
        let job = Job::Split.start(&[tar.as_fd(), files[0].as_fd(), files[1].as_fd()])?;
        Ok(NewLayer { job, files, directory })
    }

    /// Returns the layer's diff_id. The layer is safe from `prune` while this `Store` lives.
    pub fn publish_layer(&self, WrittenLayer { summary, files, directory }: WrittenLayer) -> Result<Digest> {
        if !self.hold_layer(&summary.diff_id)? {
            files.iter().try_for_each(File::sync_all)?;
            write_synced(&directory.path().join("size"), format!("{}\n", summary.size).as_bytes())?;
            self.publish(directory.path(), LAYERS, &summary.diff_id)?;
        }
        Ok(summary.diff_id)
    }

    /// Says whether the layer is stored. If so, it stays while this `Store` lives.
    pub fn hold_layer(&self, diff_id: &Digest) -> Result<bool> {
        self.hold(LAYERS, diff_id)
    }

    pub(super) fn open_layer(&self, diff_id: &Digest, part: &str) -> Result<File> {
        open_stored(&self.path(LAYERS, diff_id).join(part))
    }

    pub fn tar_size(&self, diff_id: &Digest) -> Result<u64> {
        let text = std::io::read_to_string(self.open_layer(diff_id, "size")?)?;
        text.trim().parse().with_context(|| format!("the stored layer {} is damaged", diff_id.short()))
    }

    /// Writes the very tar that the layer was made from.
    pub fn write_tar(&self, diff_id: &Digest, output: &mut dyn Write) -> Result<()> {
        let (blob, headers) = (self.open_layer(diff_id, "blob")?, self.open_layer(diff_id, "headers")?);
        let (reader, writer) = jailed::pipe()?;
        let job = Job::Join.start(&[blob.as_fd(), headers.as_fd(), writer.as_fd()])?;
        drop(writer);
        let mut output = Hashing::new(output);
        std::io::copy(&mut BufReader::with_capacity(BUFFER_SIZE, reader), &mut output)?;
        job.finish()
            .and_then(|()| diff_id.check(&output.digest()))
            .with_context(|| format!("the stored layer {} is damaged", diff_id.short()))
    }
}
