//! A build's log: a file with a line of JSON for each entry.

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

const MAX_SIZE: usize = 4 << 20;

/// With the number of bytes that it has.
pub struct Log(Mutex<(File, usize)>);

impl Log {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self(Mutex::new((File::options().append(true).create(true).mode(0o600).open(path)?, 0))))
    }

    pub fn add(&self, level: &str, message: &str) {
        let entry = |level, message| {
            format!("{}\n", json!({"timestamp": crate::text::now(), "level": level, "message": message}))
        };
        let (file, size) = &mut *self.0.lock();
        if *size < MAX_SIZE {
            // The SDKs print it.
            let mut lines = entry(level, crate::text::escape(&message.replace('\t', "    ")));
            *size += lines.len();
            lines.extend(
                (*size >= MAX_SIZE).then(|| entry("warn", "the log is full, so the rest is left out".into())),
            );
            // A build does not fail for its log.
            let _ = file.write_all(lines.as_bytes());
        }
    }
}

/// An entry that is being written is left out.
pub fn read(path: &Path, offset: usize, limit: usize) -> Result<Vec<Value>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?,
    };
    let lines = BufReader::new(file).split(b'\n').skip(offset).take(limit);
    Ok(lines.map_while(|line| serde_json::from_slice(&line.ok()?).ok()).collect())
}
