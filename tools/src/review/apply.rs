//! Writing changes to the workspace.
//!
//! Each file is replaced by one rename, once its contents are on disk, and the layer stays until all are. So after a
//! crash every file is either old or new, and the changes that remain are those still to be written.

use super::Review;
use super::changes::{Change, Changes};
use super::tree::{Entry, ancestors, split};
use abi::file::FileKind;
use anyhow::{Context, Result, ensure};
use gofer::layer::Base;
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, RenameFlags, Uid};
use rustix::io::Errno;
use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;

fn allowing(expected: &[Errno], outcome: rustix::io::Result<()>) -> rustix::io::Result<()> {
    outcome.or_else(|error| if expected.contains(&error) { Ok(()) } else { Err(error) })
}

struct Writer<'a> {
    changes: &'a Changes,
    /// What a file is called until it is whole. It is always the same, so the next attempt clears it away.
    draft: String,
    journal: std::fs::File,
}

impl Writer<'_> {
    /// From now on, this is what the path is compared with.
    fn record(&mut self, path: &[u8], digest: Option<Vec<u8>>) -> Result<()> {
        let (mode, stamp) = self.changes.host.entry(path)?.map(|it| (it.mode, it.stamp)).unwrap_or_default();
        let mut frame = Vec::new();
        Base::absent(path.into()).encode(&mut frame)?;
        Base { path: path.into(), mode, stamp, digest }.encode(&mut frame)?;
        Ok(self.journal.write_all(&frame)?)
    }

    fn check_still(&self, Change { path, old, .. }: &Change) -> Result<()> {
        // Replacing one link of a file changes the others' ctime.
        let state = |entry: &Option<Entry>| {
            entry.map(|it| (it.mode, it.stamp.inode, it.stamp.size, it.stamp.modified))
        };
        ensure!(state(&self.changes.host.entry(path)?) == state(old), "it has just changed on the host");
        Ok(())
    }

    fn remove(&mut self, change: &Change) -> Result<()> {
        let (above, name) = split(&change.path);
        self.check_still(change)?;
        fs::unlinkat(self.changes.host.directory(above)?, name, AtFlags::empty())?;
        self.forget(&change.path)
    }

    /// It stays if the host has put something in it.
    fn remove_directory(&mut self, path: &[u8]) -> Result<()> {
        let (above, name) = split(path);
        allowing(
            &[Errno::NOTEMPTY],
            fs::unlinkat(self.changes.host.directory(above)?, name, AtFlags::REMOVEDIR),
        )?;
        self.forget(path)
    }

    fn forget(&mut self, path: &[u8]) -> Result<()> {
        let mut frame = Vec::new();
        Base::absent(path.into()).encode(&mut frame)?;
        Ok(self.journal.write_all(&frame)?)
    }

    /// No diff shows a directory's mode, so others do not get to write in it.
    fn make_directory(&mut self, path: &[u8], mode: u32) -> Result<()> {
        let (above, name) = split(path);
        let above = self.changes.host.directory(above)?;
        allowing(&[Errno::EXIST], fs::mkdirat(above, name, Mode::from_raw_mode(mode & 0o775)))?;
        self.record(path, None)
    }

    fn write_draft(&self, directory: &OwnedFd, change: &Change, new: &Entry) -> Result<()> {
        let mut contents = self.changes.layer.reader(&change.path, new)?;
        allowing(&[Errno::NOENT], fs::unlinkat(directory, &self.draft, AtFlags::empty()))?;
        if new.kind() == FileKind::Symlink {
            let mut target = Vec::new();
            contents.read_to_end(&mut target)?;
            return Ok(fs::symlinkat(target, directory, &self.draft)?);
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = std::fs::File::from(fs::openat(directory, &self.draft, flags, Mode::RUSR)?);
        std::io::copy(&mut contents, &mut file)?;
        if let Ok(old) = fs::statat(directory, split(&change.path).1, AtFlags::SYMLINK_NOFOLLOW) {
            // Only root can keep another's file theirs.
            let _ = fs::fchown(&file, Some(Uid::from_raw(old.st_uid)), Some(Gid::from_raw(old.st_gid)));
        }
        fs::fchmod(&file, Mode::from_raw_mode(new.mode & 0o777))?;
        Ok(file.sync_all()?)
    }

    fn write(&mut self, change: &Change, new: &Entry) -> Result<()> {
        let (above, name) = split(&change.path);
        let directory = self.changes.host.directory(above)?;
        let written = self.write_draft(&directory, change, new).and_then(|()| {
            self.check_still(change)?;
            Ok(fs::renameat_with(&directory, &self.draft, &directory, name, RenameFlags::empty())?)
        });
        written.inspect_err(|_| _ = fs::unlinkat(&directory, &self.draft, AtFlags::empty()))?;
        self.record(&change.path, Some(self.changes.layer.digest(&change.path, new)?))
    }
}

impl Review {
    /// None of `changes` may be a conflict.
    pub fn apply(&self, changes: &Changes) -> Result<()> {
        let draft = format!(".cloison-apply-{}", self.name);
        let mut writer = Writer { changes, draft, journal: self.prepare_to_append()? };
        let mut touched = BTreeSet::new();
        let mut at = |path: &[u8], outcome: Result<()>| {
            touched.insert(split(path).0.to_vec());
            outcome.with_context(|| format!("cannot apply {}", String::from_utf8_lossy(path)))
        };
        rustix::process::umask(Mode::empty());
        for change in changes.files.iter().filter(|change| change.new.is_none()) {
            at(&change.path, writer.remove(change))?;
        }
        for path in changes.removed_directories.iter().rev() {
            at(path, writer.remove_directory(path))?;
        }
        // The host may have removed one that a new file needs.
        let needed = changes.files.iter().filter(|it| it.old.is_none()).flat_map(|it| ancestors(&it.path));
        for path in needed.chain(changes.new_directories.iter().map(|it| &it.0[..])).collect::<BTreeSet<_>>()
        {
            if let Some(directory) = changes.layer.entry(path)? {
                at(path, writer.make_directory(path, directory.mode))?;
            }
        }
        for change in &changes.files {
            change.new.iter().try_for_each(|new| at(&change.path, writer.write(change, new)))?;
        }
        for directory in touched.iter().filter_map(|path| changes.host.directory(path).ok()) {
            fs::fsync(directory)?;
        }
        Ok(writer.journal.sync_all()?)
    }
}
