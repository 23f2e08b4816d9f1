//! Opening the log, and adding lines to it.

use super::chain::{self, MAX_LINE, SEAL_LENGTH};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::stdio::{stderr, stdin, stdout};
use serde_json::Value;
use std::fs::{File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

const MODE: u32 = 0o600;

pub struct LogFile {
    file: File,
    length: u64,
    /// Disk space has been allocated up to this offset.
    reserved: u64,
    last_hash: String,
    /// The length of the incomplete last line that was cut off when the log was opened.
    pub dropped_bytes: u64,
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
        let (length, last_hash) = repair_tail(&file, status.len())?;
        file.set_permissions(Permissions::from_mode(MODE))?;
        Ok(Self {
            file,
            length,
            reserved: length,
            last_hash,
            dropped_bytes: status.len().saturating_sub(length),
        })
    }

    /// Appends a record. Returns false, with nothing written, if the file would have less than `spare` bytes left under
    /// `limit`. It also allocates disk space for those bytes.
    pub fn append(&mut self, record: &Value, limit: u64, spare: u64) -> Result<bool> {
        let (line, hash) = chain::seal(&self.last_hash, record);
        let length = self.length + line.len() as u64;
        if length + spare > limit {
            return Ok(false);
        }
        self.reserve(length + spare)?;
        self.file.write_all(line.as_bytes()).inspect_err(|_| _ = self.file.set_len(self.length))?;
        (self.length, self.last_hash) = (length, hash);
        Ok(true)
    }

    fn reserve(&mut self, end: u64) -> rustix::io::Result<()> {
        if end > self.reserved {
            if getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit) {
                return Err(Errno::FBIG);
            }
            match fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.length, end - self.length) {
                Ok(()) | Err(Errno::OPNOTSUPP) => self.reserved = end,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        // Truncating frees the space that was allocated in advance.
        let _ = self.file.set_len(self.length);
        Ok(self.file.sync_data()?)
    }
}

/// Makes the file end with a whole line, and returns its length and that line's hash. A supervisor that is killed
/// can leave a part of a line, since the host gives up a write between two pages.
fn repair_tail(mut file: &File, length: u64) -> Result<(u64, String)> {
    let opening = format!("{{\"version\":{},", super::VERSION);
    let starts_a_record = |bytes: &[u8]| bytes.iter().zip(opening.as_bytes()).all(|(a, b)| a == b);
    let read = |range: Range<u64>| {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
    };
    let start = read(0..length.min(opening.len() as u64))?;
    ensure!(starts_a_record(&start), "it exists, and is not a log of this version of cloison");
    let hash_of = |line: &[u8]| Some(chain::split(&[line.trim_ascii_end(), b"\n"].concat())?.1.to_owned());

    let mut end = read(length.saturating_sub(2 * SEAL_LENGTH as u64)..length)?;
    if let Some(hash) = hash_of(&end) {
        let lacks_line_feed = !end.ends_with(b"\n");
        file.write_all(if lacks_line_feed { b"\n" } else { b"" })?;
        return Ok((length + u64::from(lacks_line_feed), hash));
    }
    end = read(length.saturating_sub(MAX_LINE)..length)?;
    let (whole, part) = end.split_at(end.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1));
    let kept = length - part.len() as u64;
    let hash = if kept == 0 { Some(String::new()) } else { hash_of(whole) };
    let hash = hash.filter(|_| starts_a_record(part)).context("its last line is damaged")?;
    file.set_len(kept)?;
    Ok((kept, hash))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::summary::Summary;
    use serde_json::json;

    fn add_run(path: &Path) {
        let mut log = LogFile::open(path).unwrap();
        for event in ["start", "exit"] {
            assert!(log.append(&json!({"version": 1, "event": event}), u64::MAX, 0).unwrap());
        }
        // A child that another test is starting has the file open until its exec, and with it the lock.
        log.file.unlock().unwrap();
    }

    #[test]
    fn a_log_that_was_cut_at_any_byte_can_be_continued() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        add_run(&path);
        let whole = std::fs::read(&path).unwrap();
        let first_line = whole.iter().position(|byte| *byte == b'\n').unwrap();
        for length in 0..=whole.len() {
            std::fs::write(&path, &whole[..length]).unwrap();
            add_run(&path);
            let faults = Summary::read(&std::fs::read(&path).unwrap()[..]).unwrap().faults;
            let lacks_exit = (first_line..whole.len() - 1).contains(&length);
            let expected = lacks_exit.then_some("a run was cut short: no exit is recorded after line 1");
            assert_eq!(faults, expected.as_slice(), "{length}");
        }
    }
}
