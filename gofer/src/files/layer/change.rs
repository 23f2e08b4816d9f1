//! Copying up, removing and renaming.
//!
//! The journal is written before the tree, and a record means nothing until the tree has changed to match it. So a kill
//! or a full disk at any point leaves each file either as it was or as it was to be. For a crash of the host, a
//! copy is on disk before it gets its name, and has that name on disk before the journal says that the file has moved.

use super::{Base, Layer, Record, optional};
use crate::files::copy::TempFile;
use crate::files::resolve::{PathFd, join, split};
use crate::protocol::*;
use abi::{errno::*, file::FileKind};
use rustix::fs::{self, AtFlags, CWD, RenameFlags, Timespec, Timestamps};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

fn set_modified(directory: &PathFd, last_modification: Timespec) -> SysResult<()> {
    let times =
        Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }, last_modification };
    Ok(fs::utimensat(CWD, directory.path(), &times, AtFlags::empty())?)
}

impl Layer {
    /// Records the state of a file that only the lower tree has.
    fn record_base(&self, file: &PathFd, digest: Option<Vec<u8>>, is_removed: bool) -> SysResult<()> {
        let now = (file.status.mode, self.stamp(file));
        let (mode, stamp) = self.first_reads.lock().get(file.relative_path()).copied().unwrap_or(now);
        let is_same = (stamp.inode, stamp.size, stamp.modified) == (now.1.inode, now.1.size, now.1.modified);
        // A new link or mode is nothing that the guest could overwrite unawares.
        let ((mode, stamp), digest) = if is_same { (now, digest) } else { ((mode, stamp), None) };
        let base = Base { mode, links: file.status.links, stamp, digest, xattrs: file.xattrs() };
        self.keep_original(file)?;
        self.journal.lock().set(file.relative_path(), Record { base: Some(base), is_removed })
    }

    /// The directory above a path, in the upper tree.
    fn make_parent<'a>(&self, file: &PathFd<'a>) -> SysResult<PathFd<'a>> {
        let above = split(file.relative_path()).0;
        let parent = file.export.follow(above)?;
        if parent.upper().is_some() {
            return Ok(parent);
        }
        above.split(|byte| *byte == b'/').try_fold(file.export.open_root()?, |parent, name| {
            let directory = parent.child(name)?;
            if directory.upper().is_none() {
                self.copy_into(&parent, &directory)?;
            }
            Ok(directory)
        })
    }

    fn put(&self, temp: TempFile, parent: &PathFd, file: &PathFd) -> SysResult<()> {
        let Time { seconds, nanos } = parent.current_status()?.modified;
        temp.rename(&parent.fd, split(file.relative_path()).1, RenameFlags::NOREPLACE)?;
        self.copies.fetch_add(1, Relaxed);
        // To the guest, no entry was made.
        set_modified(parent, Timespec { tv_sec: seconds, tv_nsec: nanos.into() })
    }

    /// The other names under which the guest sees a lower file.
    fn other_names<'a>(&self, file: &PathFd<'a>) -> SysResult<Vec<PathFd<'a>>> {
        if file.is(FileKind::Directory) || file.status.links < 2 {
            return Ok(Vec::new());
        }
        let status = self.original.host_status(&file.fd, b"")?;
        let names = self.links.names(std::slice::from_ref(&self.original), &status, |_| true);
        let others = names.iter().filter(|(_, path)| path != file.relative_path());
        let others = others.filter_map(|(_, path)| file.export.follow(path).ok());
        Ok(others.filter(|it| it.fd.is_lower() && it.status.identity == file.status.identity).collect())
    }

    fn copy_into(&self, parent: &PathFd, file: &PathFd) -> SysResult<()> {
        let others = self.other_names(file)?;
        if !file.is(FileKind::Directory) {
            // What the host writes while the copy is made may not be in it, and so must count as a conflict.
            others.iter().chain([file]).for_each(|name| self.note_read(name));
        }
        let (temp, digest) = TempFile::copy(file, self.work.as_fd(), true)?;
        if file.is(FileKind::Regular) {
            temp.sync()?;
        }
        let copy = temp.pin()?;
        // All that can run out of space comes first, so that the hard links do not end up on different inodes.
        let mut names = Vec::new();
        for other in others {
            self.record_base(&other, digest.clone(), false)?;
            names.push((TempFile::link(&copy, self.work.as_fd())?, self.make_parent(&other)?, other));
        }
        self.record_base(file, digest, false)?;
        if let Some(inotify_filter) = self.inotify_filter.get().filter(|_| file.is(FileKind::Directory)) {
            inotify_filter.watch_copy(file, &copy)?;
        }
        let replacement = file.export.replacement(file, &copy)?;
        let put = self.put(temp, parent, file);
        if put.is_ok() || parent.export.host_status(&parent.fd, split(file.relative_path()).1).is_ok() {
            file.export.identities.commit(replacement);
            file.fd.replace(copy);
        }
        put.and_then(|()| {
            names.into_iter().try_for_each(|(link, parent, other)| self.put(link, &parent, &other))
        })
    }

    /// Call before an entry is removed or renamed. The entry stays visible for as long as the upper tree has it.
    fn mark_removed(&self, parent: &PathFd, file: &PathFd) -> SysResult<()> {
        if file.upper().is_none() {
            return self.record_base(file, None, true);
        }
        let lower =
            parent.fd.lower().map(|lower| self.original.host_status(lower, split(file.relative_path()).1));
        let mut journal = self.journal.lock();
        let base = journal.get(file.relative_path()).base;
        let is_removed = base.is_some() || lower.map(optional).transpose()?.flatten().is_some();
        journal.set(file.relative_path(), Record { base, is_removed })
    }

    /// Brings an entry and all below it into the upper tree, before it moves.
    fn prepare_move(&self, parent: &PathFd, file: &PathFd) -> SysResult<()> {
        let is_copied = file.upper().is_none();
        file.ensure_upper()?;
        if is_copied {
            fs::fsync(self.make_parent(file)?.open_directory()?)?;
        }
        let is_merged = |file: &PathFd| file.is(FileKind::Directory) && file.fd.lower().is_some();
        let mark_moved = |parent: &PathFd, file: &PathFd| {
            // An entry that was made where another was removed is no copy of that.
            let record = self.journal.lock().get(file.relative_path());
            if record.base.is_some() && !record.is_removed {
                self.note_moved(file)?;
            }
            if is_merged(file) && !record.is_removed {
                file.narrow_moved_directory()?;
            }
            self.mark_removed(parent, file)
        };
        mark_moved(parent, &file.export.follow(file.relative_path())?)?;
        let mut pending = Vec::from_iter(is_merged(file).then(|| file.relative_path().to_vec()));
        while let Some(path) = pending.pop() {
            let directory = file.export.follow(&path)?;
            let entries = directory.entries()?;
            entries.iter().try_for_each(|(name, _)| directory.child(name)?.ensure_upper())?;
            fs::fsync(directory.open_directory()?)?;
            for (name, _) in entries {
                let entry = directory.child(&name)?;
                mark_moved(&directory, &entry)?;
                pending.extend(is_merged(&entry).then(|| entry.relative_path().to_vec()));
            }
        }
        Ok(())
    }

    /// Returns the error of removing or replacing an entry that only the lower tree has, since no host call will.
    fn check_removal(file: &PathFd, is_directory: bool) -> SysResult<()> {
        match (file.is(FileKind::Directory), is_directory) {
            (true, false) => Err(EISDIR),
            (false, true) => Err(ENOTDIR),
            (true, true) if file.names(0)?.next().transpose()?.is_some() => Err(ENOTEMPTY),
            // Watchers get the directory's deletion event from the upper directory.
            (true, true) => file.ensure_upper(),
            (false, false) => Ok(()),
        }
    }

    pub(in crate::files) fn remove(&self, parent: &PathFd, name: &[u8], is_directory: bool) -> SysResult<()> {
        let file = parent.child(name)?;
        Self::check_removal(&file, is_directory)?;
        parent.ensure_upper()?;
        self.mark_removed(parent, &file)?;
        if file.upper().is_some() {
            return Ok(fs::unlinkat(
                &parent.fd,
                name,
                if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() },
            )?);
        }
        self.inotify_filter.get().inspect(|inotify_filter| inotify_filter.report_removal(parent, name));
        set_modified(parent, Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW })
    }

    /// Removes a directory with all that is in it.
    pub(in crate::files) fn remove_all(&self, directory: &PathFd) -> SysResult<()> {
        let (export, mut pending) =
            (directory.export, vec![(directory.relative_path().to_vec(), FileKind::Directory)]);
        while let Some((path, kind)) = pending.pop() {
            let is_directory = kind == FileKind::Directory;
            let entries = if is_directory { export.follow(&path)?.entries()? } else { Vec::new() };
            if entries.is_empty() {
                self.remove(&export.follow(split(&path).0)?, split(&path).1, is_directory)?;
            } else {
                pending.push((path.clone(), kind));
                pending.extend(entries.iter().map(|(name, status)| (join(&path, name), status.kind())));
            }
        }
        Ok(())
    }

    /// Returns whether the rename is still to be done, in the upper tree.
    pub(in crate::files) fn prepare_rename(
        &self,
        [from, to]: [&PathFd; 2],
        [name, new_name]: [&[u8]; 2],
        mode: RenameMode,
    ) -> SysResult<bool> {
        let file = from.child(name)?;
        match (optional(to.child(new_name))?, mode) {
            (None, RenameMode::Exchange) => return Err(ENOENT),
            (None, _) => self.keep_packed_value(to, new_name)?,
            (Some(_), RenameMode::NoReplace) => return Err(EEXIST),
            (Some(other), _) if other.status.identity == file.status.identity => return Ok(false),
            (Some(other), RenameMode::Exchange) => self.prepare_move(to, &other)?,
            (Some(other), RenameMode::Replace) => {
                Self::check_removal(&other, file.is(FileKind::Directory))?;
                if other.upper().is_none() {
                    self.record_base(&other, None, false)?;
                }
            }
        }
        self.prepare_move(from, &file)?;
        from.ensure_upper().and_then(|()| to.ensure_upper()).and(Ok(true))
    }
}

impl PathFd<'_> {
    /// In a layer, has `fd` lead to the upper tree. To be called before the file or its entries change.
    pub(in crate::files) fn ensure_upper(&self) -> SysResult<()> {
        match self.layer() {
            Some(layer) if self.upper().is_none() => layer.copy_into(&layer.make_parent(self)?, self),
            _ => Ok(()),
        }
    }

    /// Like `ensure_upper`, before an entry is made with a call that fails with `EEXIST`.
    pub(in crate::files) fn copy_up_for_create(&self, name: &[u8]) -> SysResult<()> {
        if self.fd.lower().is_some() && self.kind_of_entry(name)?.is_some() {
            Err(EEXIST)
        } else {
            self.ensure_upper()
        }
    }
}
