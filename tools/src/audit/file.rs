//! Opening the log, and adding lines to it.

use super::chain::{self, SEAL_LENGTH};
use anyhow::{Context, Result, bail, ensure};
use rustix::stdio::{stderr, stdin, stdout};
use serde_json::Value;
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

const MODE: u32 = 0o600;

pub struct LogFile {
    file: File,
    length: u64,
    last_hash: String,
}

impl LogFile {
    /// A log that exists is continued. An earlier guest may have put anything at the path.
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(!path.symlink_metadata().is_ok_and(|it| !it.is_file()), "it is not a regular file");
        let mut options = File::options();
        options.read(true).append(true).create(true).mode(MODE);
        let file = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
        ensure!(file.try_lock().is_ok(), "another sandbox is writing to it");
        let status = file.metadata()?;
        ensure!(status.is_file() && status.nlink() == 1, "it has another name too");
        ensure!(status.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
        let mut streams = [stdin(), stdout(), stderr()].into_iter().flat_map(rustix::fs::fstat);
        if streams.any(|stream| (stream.st_dev, stream.st_ino) == (status.dev(), status.ino())) {
            bail!("it is also one of the command's streams");
        }
        let last_hash = if status.len() == 0 { String::new() } else { last_hash(&file, status.len())? };
        file.set_permissions(Permissions::from_mode(MODE))?;
        Ok(Self { file, length: status.len(), last_hash })
    }

    /// False, with nothing written, if the file would grow past `limit`.
    pub fn append(&mut self, record: &Value, limit: u64) -> Result<bool> {
        let (line, hash) = chain::seal(&self.last_hash, record);
        let length = self.length + line.len() as u64;
        if length > limit {
            return Ok(false);
        }
        // Half a line would keep the next run from continuing the log.
        self.file.write_all(line.as_bytes()).inspect_err(|_| _ = self.file.set_len(self.length))?;
        (self.length, self.last_hash) = (length, hash);
        Ok(true)
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.file.sync_data()?)
    }
}

fn last_hash(file: &File, length: u64) -> Result<String> {
    let expected = format!("{{\"version\":{},", super::VERSION);
    let (mut start, mut end) = (vec![0; expected.len()], [0; SEAL_LENGTH]);
    ensure!(
        file.read_exact_at(&mut start, 0).is_ok() && start == expected.as_bytes(),
        "it exists, and is not a log of this version of cloison"
    );
    let read = file.read_exact_at(&mut end, length.saturating_sub(SEAL_LENGTH as u64));
    Ok(read.ok().and_then(|()| chain::split(&end)).context("its last line is damaged")?.1.into())
}
