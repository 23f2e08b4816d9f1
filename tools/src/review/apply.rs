//! Writing changes to the workspace.
//!
//! Each file is replaced by one rename, once its contents are on disk, and the layer stays as it is until all are. So
//! after a crash or a full disk every file is either old or new, and the changes that remain are those still to be written.

use super::changes::{Attributes, Change, Changes};
use super::times::Time;
use super::tree::{Entry, ancestors, read_xattrs, split};
use super::{Review, TEMPORARY_PREFIX};
use crate::host::access;
use abi::file::FileKind;
use anyhow::{Context, Result, ensure};
use gofer::layer::{MOVED_INODES, ORIGINALS};
use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags, SeekFrom, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

/// The socket to the process that stays outside the user namespace of `bypass_own_modes`.
static ACCESS_SERVER: OnceLock<OwnedFd> = OnceLock::new();

/// To be called before `bypass_own_modes`.
pub fn start_access_server() -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        let _ = ACCESS_SERVER.set(crate::jail::process::serve_in_child(access::serve)?);
    }
    Ok(())
}

/// Gives `copy` the owners and ACL of `model`, and as much of `mode` as is safe with what it could get of those.
fn set_access(model: impl AsFd, copy: impl AsFd, mode: u32) -> Result<()> {
    let files = [model.as_fd(), copy.as_fd()];
    let kept =
        ACCESS_SERVER.get().map_or_else(|| access::copy(files), |server| access::ask(server, files))?;
    Ok(fs::fchmod(copy, Mode::from_raw_mode(kept.limit(mode)))?)
}

fn allowing(expected: &[Errno], outcome: rustix::io::Result<()>) -> rustix::io::Result<()> {
    outcome.or_else(|error| if expected.contains(&error) { Ok(()) } else { Err(error) })
}

fn modified_at((tv_sec, nanos): Time) -> Timestamps {
    let last_access = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
    Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec: nanos.into() } }
}

/// Copies a file and keeps its holes.
fn copy_contents(from: &File, mut to: &File) -> Result<()> {
    let mut end = 0;
    loop {
        let start = match fs::seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(to.set_len(from.metadata()?.len())?),
            start => start?,
        };
        end = fs::seek(from, SeekFrom::Hole(start))?;
        [from, to].iter().try_for_each(|file| fs::seek(file, SeekFrom::Start(start)).map(drop))?;
        std::io::copy(&mut from.take(end - start), &mut to)?;
    }
}

/// Sets a file's `user.*` attributes. A file system that has none is no error.
fn set_xattrs(file: impl AsFd, wanted: &gofer::Xattrs) -> Result<()> {
    for name in read_xattrs(&file, b"user.")?.keys().filter(|name| !wanted.contains_key(*name)) {
        fs::fremovexattr(&file, &name[..])?;
    }
    let set =
        |(name, value): (&Vec<u8>, &Vec<u8>)| fs::fsetxattr(&file, &name[..], value, XattrFlags::empty());
    Ok(wanted.iter().map(set).try_for_each(|outcome| allowing(&[Errno::OPNOTSUPP], outcome))?)
}

struct Writer<'a> {
    changes: &'a Changes,
    /// A file's name until it is complete. It is the same on each attempt, so the next one removes what a crash left.
    temporary: String,
    /// By inode number, a name under which the host already has each of the layer's hard-linked files.
    linked: BTreeMap<u64, Vec<u8>>,
    /// As `MOVED_INODES` lists them.
    moved: BTreeSet<u64>,
}

impl Writer<'_> {
    /// Whether a file in the layer keeps its group and ACL: it was renamed, or has some that a guest's new file would not.
    fn has_own_access(&self, file: impl AsFd) -> Result<bool> {
        let status = fs::fstat(&file)?;
        Ok(self.moved.contains(&status.st_ino)
            || status.st_gid != rustix::process::getegid().as_raw()
            || !read_xattrs(&file, b"system.posix_acl_")?.is_empty())
    }

    fn check_untouched(&self, Change { path, old, .. }: &Change) -> Result<()> {
        // Replacing one link of a file changes the others' ctime.
        let state = |entry: &Option<Entry>| {
            entry.map(|it| (it.mode, it.stamp.inode, it.stamp.size, it.stamp.modified))
        };
        ensure!(state(&self.changes.host.entry(path)?) == state(old), "it has just changed on the host");
        Ok(())
    }

    fn remove(&self, change: &Change) -> Result<()> {
        let (above, name) = split(&change.path);
        self.check_untouched(change)?;
        Ok(fs::unlinkat(self.changes.host.directory(above)?, name, AtFlags::empty())?)
    }

    /// Removes a directory, unless the host has put something in it.
    fn remove_directory(&self, path: &[u8]) -> Result<()> {
        let (above, name) = split(path);
        Ok(allowing(
            &[Errno::NOTEMPTY],
            fs::unlinkat(self.changes.host.directory(above)?, name, AtFlags::REMOVEDIR),
        )?)
    }

    /// A patch does not show a directory's mode, so the new one never lets others write.
    fn make_directory(&self, path: &[u8], mode: u32) -> Result<()> {
        let (above, name) = split(path);
        let above = self.changes.host.directory(above)?;
        let model = self.changes.layer.directory(path)?;
        let has_own_access = self.has_own_access(&model)?;
        match fs::mkdirat(
            above,
            name,
            Mode::from_raw_mode(if has_own_access { 0o700 } else { mode & 0o1775 }),
        ) {
            Ok(()) if has_own_access => set_access(model, self.changes.host.directory(path)?, mode & 0o3775),
            outcome => Ok(allowing(&[Errno::EXIST], outcome)?),
        }
    }

    fn change_directory(&self, Attributes { path, mode, xattrs }: &Attributes) -> Result<()> {
        let directory = self.changes.host.directory(path)?;
        xattrs.iter().try_for_each(|xattrs| set_xattrs(&directory, xattrs))?;
        Ok(mode.iter().try_for_each(|[_, new]| fs::fchmod(&directory, Mode::from_raw_mode(*new)))?)
    }

    /// Makes the temporary file a hard link to a file that the host has already. Returns false if there is none, or the
    /// link is refused.
    fn link_temporary(&self, directory: &OwnedFd, new: &Entry) -> Result<bool> {
        let Some((above, name)) = self.linked.get(&new.stamp.inode).map(|path| split(path)) else {
            return Ok(false);
        };
        match fs::linkat(
            self.changes.host.directory(above)?,
            name,
            directory,
            &self.temporary,
            AtFlags::empty(),
        ) {
            Err(Errno::XDEV | Errno::PERM | Errno::MLINK) => Ok(false),
            linked => Ok(linked.and(Ok(true))?),
        }
    }

    fn write_temporary(
        &self,
        directory: &OwnedFd,
        Change { path, old, .. }: &Change,
        new: &Entry,
        time: Time,
    ) -> Result<()> {
        let Changes { host, layer, .. } = self.changes;
        allowing(&[Errno::NOENT], fs::unlinkat(directory, &self.temporary, AtFlags::empty()))?;
        if self.link_temporary(directory, new)? {
            return Ok(());
        }
        if new.kind() == FileKind::Symlink {
            let mut target = Vec::new();
            layer.reader(path, new)?.read_to_end(&mut target)?;
            fs::symlinkat(target, directory, &self.temporary)?;
            return Ok(fs::utimensat(
                directory,
                &self.temporary,
                &modified_at(time),
                AtFlags::SYMLINK_NOFOLLOW,
            )?);
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(fs::openat(directory, &self.temporary, flags, Mode::RUSR | Mode::WUSR)?);
        let source = layer.file(path)?;
        copy_contents(&source, &file)?;
        set_xattrs(&file, &self.changes.merged_xattrs(path, old.as_ref(), new)?)?;
        let old = old.filter(|old| old.kind() == FileKind::Regular).map(|_| host.pin(path)).transpose()?;
        let base = self.changes.records.get(path).and_then(|record| record.base.as_ref());
        let is_edited_in_place = old.is_some() && base.is_some_and(|base| base.digest.is_some());
        match old {
            _ if !is_edited_in_place && self.has_own_access(&source)? => {
                set_access(&source, &file, new.mode & 0o777)?
            }
            Some(old) => set_access(old, &file, new.mode & 0o777)?,
            None => fs::fchmod(&file, Mode::from_raw_mode(new.mode & 0o777))?,
        }
        fs::futimens(&file, &modified_at(time))?;
        Ok(file.sync_all()?)
    }

    fn write(&mut self, change: &Change, new: &Entry, time: Time) -> Result<()> {
        let (above, name) = split(&change.path);
        let directory = self.changes.host.directory(above)?;
        let written = self.write_temporary(&directory, change, new, time).and_then(|()| {
            self.check_untouched(change)?;
            Ok(fs::renameat_with(&directory, &self.temporary, &directory, name, RenameFlags::empty())?)
        });
        // A rename onto another name of the same file leaves both.
        if written.is_err() || new.links > 1 {
            let _ = fs::unlinkat(&directory, &self.temporary, AtFlags::empty());
        }
        if written.is_ok() && new.links > 1 {
            self.linked.entry(new.stamp.inode).or_insert_with(|| change.path.clone());
        }
        written
    }
}

impl Review {
    /// A list that the gofer keeps in `ORIGINALS`, once it has something for it.
    pub(super) fn saved_list(&self, name: &str) -> Result<Vec<u8>> {
        match std::fs::read(self.layer().join(ORIGINALS).join(name)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
            list => list.context("cannot read the review"),
        }
    }

    /// None of `changes` may be a conflict.
    pub fn apply(&self, changes: &Changes) -> Result<()> {
        let temporary = format!("{TEMPORARY_PREFIX}{}", self.name);
        let moved =
            self.saved_list(MOVED_INODES)?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let mut writer = Writer { changes, temporary, linked: changes.linked.clone(), moved };
        let mut touched = BTreeSet::new();
        let mut at = |path: &[u8], outcome: Result<()>| {
            touched.insert(split(path).0.to_vec());
            outcome.with_context(|| format!("cannot apply {}", String::from_utf8_lossy(path)))
        };
        let written = changes.files.iter().chain(&changes.metadata_only).filter_map(|it| Some((it, it.new?)));
        let mut written: Vec<_> = written.collect();
        let times = changes.new_times(&written);
        // Files that get new times are written last and in order, so that a second attempt's times still follow the
        // first's.
        written.sort_by_key(|(change, _)| times.get(&change.path[..]));

        rustix::process::umask(Mode::empty());
        for change in changes.files.iter().filter(|change| change.new.is_none()) {
            at(&change.path, writer.remove(change))?;
        }
        for path in changes.removed_directories.iter().rev() {
            at(path, writer.remove_directory(path))?;
        }
        // The host may have removed a directory that a new file needs.
        let needed = changes.files.iter().filter(|it| it.old.is_none()).map(|it| &it.path);
        let new = changes.new_directories.iter().map(|it| &it.0);
        let needed = needed.chain(new.clone()).flat_map(|path| ancestors(path));
        for path in needed.chain(new.map(|path| &path[..])).collect::<BTreeSet<_>>() {
            if let Some(directory) = changes.layer.entry(path)? {
                at(path, writer.make_directory(path, directory.mode))?;
            }
        }
        for (change, new) in &written {
            let time = times.get(&change.path[..]).copied().unwrap_or(new.stamp.modified);
            at(&change.path, writer.write(change, new, time))?;
        }
        for attributes in changes.changed_directories.iter().rev() {
            at(&attributes.path, writer.change_directory(attributes))?;
        }
        for (path, time) in &changes.directory_times {
            // Only a directory's owner can set its time, so a failure is ignored.
            let _ = changes
                .host
                .directory(path)
                .and_then(|directory| fs::futimens(directory, &modified_at(*time)));
        }
        for directory in touched.iter().filter_map(|path| changes.host.directory(path).ok()) {
            fs::fsync(directory)?;
        }
        Ok(())
    }

    /// After an `apply` of some paths, drops them from the layer, so that the next guest sees the host's files there.
    pub fn forget(&self, applied: &Changes) -> Result<()> {
        let files = applied.files.iter().chain(&applied.metadata_only).map(|it| &it.path);
        let directories = applied.new_directories.iter().map(|it| &it.0);
        let paths = files.chain(directories).chain(applied.changed_directories.iter().map(|it| &it.path));
        self.prune_unchanged(paths.map(|path| &path[..])).context("cannot write to the review")
    }
}
