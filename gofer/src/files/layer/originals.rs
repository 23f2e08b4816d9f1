//! Saved copies of the files that hold git's refs, as they were when the layer copied them up.
//!
//! `git gc` moves every ref from one file to another. Only these copies tell a ref that the guest has changed from one
//! that it has just moved, and that the host has changed since. The same directory has two lists for `apply`.

use super::{Layer, optional};
use crate::files::copy::TempFile;
use crate::files::resolve::{PathFd, join, split};
use abi::{errno::*, file::FileKind};
use ring::digest::{SHA256, digest};
use rustix::fs::{Mode, OFlags, RenameFlags};
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};

/// In a layer's directory. An empty file there says that the host had no such ref.
pub const ORIGINALS: &str = "originals";
/// In `ORIGINALS`: the host paths that repositories make git run or read outside their own worktrees, each before a NUL.
pub const GUARDED_PATHS: &str = "guarded-paths";
/// In `ORIGINALS`: the inode numbers of the layer's copies that have moved, as 64-bit little-endian numbers. These keep
/// their own group and ACL at `apply`, where a new file inherits its directory's.
pub const MOVED_INODES: &str = "moved-inodes";
const TABLES: &[u8] = b"reftable/tables.list";
const MAX_LINE: u64 = 8192;

/// The file name in `ORIGINALS` of the saved copy of `path`.
pub fn name_of_original(path: &[u8]) -> String {
    digest(&SHA256, path).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Layer {
    /// The host's git directory and the path in it, for a file that holds refs.
    fn ref_file<'p>(&self, path: &'p [u8]) -> Option<(&'p [u8], &'p [u8])> {
        let starts = (0..path.len()).filter(|at| *at == 0 || path[at - 1] == b'/');
        starts.map(|at| (&path[..at.saturating_sub(1)], &path[at..])).find(|(top, inner)| {
            let holds_refs =
                matches!(*inner, b"packed-refs" | b"logs/refs/stash" | TABLES) || inner.starts_with(b"refs/");
            holds_refs && !inner.ends_with(b".lock") && self.original.follow(&join(top, b"HEAD")).is_ok()
        })
    }

    fn put_original(&self, temp: TempFile, path: &[u8]) -> SysResult<()> {
        temp.rename(&self.originals, name_of_original(path).as_bytes(), RenameFlags::empty())
    }

    /// For a copy that is about to move.
    pub(super) fn note_moved(&self, copy: &PathFd) -> SysResult<()> {
        let inode = copy.export.host_status(&copy.fd, b"")?.identity.inode;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let list = rustix::fs::openat(&self.originals, MOVED_INODES, flags, Mode::RUSR | Mode::WUSR)?;
        let mut list = std::fs::File::from(list);
        // A full disk may have left a part of a number.
        let end = list.seek(SeekFrom::End(0))?;
        list.seek(SeekFrom::Start(end & !7))?;
        Ok(list.write_all(&inode.to_le_bytes())?)
    }

    /// Saves what the search for repositories has found, so that `apply` need not search.
    pub(in crate::files) fn keep_guarded_paths(&self, list: &[u8]) -> SysResult<()> {
        let temp = TempFile::with_contents(list, self.originals())?;
        temp.sync()
            .and_then(|()| temp.rename(&self.originals, GUARDED_PATHS.as_bytes(), RenameFlags::empty()))
    }

    /// For a lower file that is about to be copied, replaced or removed.
    pub(super) fn keep_original(&self, file: &PathFd) -> SysResult<()> {
        let Some((_, inner)) = self.ref_file(file.relative_path()).filter(|_| file.is(FileKind::Regular))
        else {
            return Ok(());
        };
        let keep = |file: &PathFd| {
            let (temp, _) = TempFile::copy(file, self.originals(), false)?;
            temp.sync().and_then(|()| self.put_original(temp, file.relative_path()))
        };
        if inner == TABLES {
            // The host removes tables as it merges them.
            let directory = self.original.follow(split(file.relative_path()).0)?;
            for (name, _) in directory.entries()?.iter().filter(|(name, _)| name.ends_with(b".ref")) {
                optional(directory.child(name))?.iter().try_for_each(keep)?;
            }
        }
        keep(file)
    }

    /// For a name that is about to be made. A branch or a tag has had the value that the host's `packed-refs` gives it.
    pub(super) fn keep_packed_value(&self, directory: &PathFd, name: &[u8]) -> SysResult<()> {
        let path = join(directory.relative_path(), name);
        let is_users = |inner: &[u8]| inner.starts_with(b"refs/heads/") || inner.starts_with(b"refs/tags/");
        let Some((top, inner)) = self.ref_file(&path).filter(|(_, inner)| is_users(inner)) else {
            return Ok(());
        };
        let packed = optional(directory.export.follow(&join(top, b"packed-refs")))?;
        // Then the value is in an original already.
        if self.is_removed(&path) || packed.as_ref().is_some_and(|packed| packed.upper().is_some()) {
            return Ok(());
        }
        let (mut line, end) = (Vec::new(), [b" ", inner, b"\n"].concat());
        if let Some(packed) = packed.filter(|packed| packed.is(FileKind::Regular)) {
            let mut reader = BufReader::new(std::fs::File::from(packed.open_without_copy_up(false)?));
            while std::io::Read::take(&mut reader, MAX_LINE).read_until(b'\n', &mut line)? > 0
                && !line.ends_with(&end)
            {
                line.clear();
            }
        }
        let value = line.strip_suffix(&end[..]).unwrap_or_default();
        self.put_original(TempFile::with_contents(value, self.originals())?, &path)
    }
}
