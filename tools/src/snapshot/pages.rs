//! Checks and copies files of pages, without looking at what they hold.

use super::manifest::{Pages, Range};
use super::{check_crc, check_size};
use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, StatVfsMountFlags, Timespec, Timestamps};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};

pub const CHUNK: u64 = 256 << 10;

/// A read-only file of pages, with what a manifest says of it.
pub struct PagesFile {
    pub file: File,
    pub entry: Pages,
}

impl PagesFile {
    /// For a file that has just been written whole.
    pub fn new(file: File, number: u32, size: u64, crc32: u32) -> Result<Self> {
        let (modified, written) = (backdate(&file)?, vec![(0, size)]);
        Ok(Self { file, entry: Pages { number, size, modified, written, crc32, used: Vec::new() } })
    }
}

/// Opens the same file again, read-only.
pub fn reopen(file: &File) -> io::Result<File> {
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

pub fn memory_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("snapshot", MemfdFlags::CLOEXEC)?.into())
}

pub fn is_noexec(file: impl AsFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

fn set_modified(file: &File, seconds: i64) -> io::Result<()> {
    let last_access = Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT };
    let last_modification = Timespec { tv_sec: seconds, tv_nsec: 0 };
    Ok(rustix::fs::futimens(file, &Timestamps { last_access, last_modification })?)
}

/// Gives a finished file a time that no later write can leave as it is, however coarse the file system's clock.
pub fn backdate(file: &File) -> io::Result<i64> {
    let seconds = file.metadata()?.mtime() - 2;
    // On a file system that refuses, every restore checks the CRC.
    let _ = set_modified(file, seconds);
    Ok(seconds)
}

/// Gives each piece of the ranges to `take`, with its offset, and returns the CRC of them all.
pub fn read_ranges(
    file: &File,
    ranges: &[Range],
    mut take: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<u32> {
    let (mut buffer, mut crc) = (vec![0; CHUNK as usize], crc32fast::Hasher::new());
    for &(start, end) in ranges {
        for offset in (start..end).step_by(CHUNK as usize) {
            let piece = &mut buffer[..(end - offset).min(CHUNK) as usize];
            file.read_exact_at(piece, offset).context("cannot read the snapshot")?;
            crc.update(piece);
            take(offset, piece)?;
        }
    }
    Ok(crc.finalize())
}

pub fn describe(entry: &Pages) -> String {
    format!("its file of pages {}", entry.number)
}

pub fn check_fully(file: &File, entry: &Pages) -> Result<()> {
    check_size(file, entry.size, &describe(entry))?;
    check_crc(read_ranges(file, &entry.written, |_, _| Ok(()))?, entry.crc32, &describe(entry))
}

/// Reads the file only if its size or its time has changed.
pub fn check(file: &File, entry: &Pages) -> Result<()> {
    let found = file.metadata()?;
    if (found.len(), found.mtime(), found.mtime_nsec()) != (entry.size, entry.modified, 0) {
        check_fully(file, entry)?;
        // This only spares the next restore the reading.
        let _ = set_modified(file, entry.modified);
    }
    Ok(())
}

/// Copies the used ranges to an empty file, and describes that.
pub fn copy(file: &File, entry: &Pages, to: &File) -> Result<Pages> {
    // The copy gets a CRC of its own, which must not vouch for damage.
    check(file, entry)?;
    to.set_len(entry.size)?;
    let crc32 = read_ranges(file, &entry.used, |offset, piece| Ok(to.write_all_at(piece, offset)?))?;
    Ok(Pages { modified: backdate(to)?, written: entry.used.clone(), crc32, ..entry.clone() })
}
