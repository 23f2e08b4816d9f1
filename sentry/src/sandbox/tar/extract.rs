//! Extracts a tar stream through the VFS, so that symbolic links resolve as they do for a guest.

use super::stream::Input;
use super::{Failure, Outcome};
use crate::archive::{self, BLOCK, Entry, Kind};
use crate::kernel::prelude::*;
use crate::sandbox::files::{note_change, open_regular};
use crate::sandbox::mounts::{MAX_LINKS, find_or_make};
use crate::vfs::{self, File, Lookup, NewNode, NewTime, VfsPath, metadata, names};
use abi::file::{FileKind, IoFlags, OpenFlags, mode};
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Extraction {
    /// Otherwise each file belongs to the user who extracts it.
    pub keeps_owners: bool,
    /// Applied in order to each entry's mode.
    pub modes: Vec<ModeChange>,
    /// Makes the directory, and those above it, if they are missing.
    pub makes_parents: bool,
}

/// One clause of chmod(1).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ModeChange {
    pub clear: u32,
    pub set: u32,
    /// Set only for a directory, or for a file that someone may execute.
    pub set_if_executable: u32,
}

pub(super) struct Extractor<'a> {
    pub task: &'a Task,
    pub how: &'a Extraction,
    pub input: Input,
    /// The working directory's path, for messages.
    pub shown: &'a [u8],
}

pub async fn extract(task: &Task, path: &[u8], how: &Extraction, source: OwnedFd) -> Outcome<u64> {
    task.fs().set_umask(0);
    let directory = if how.makes_parents {
        make_directories(task, path)
    } else {
        vfs::resolve(task, Fd::CWD, path, Lookup::empty())
    };
    directory.and_then(|directory| task.fs().change_directory(task, directory)).map_err(Failure::at(path))?;
    Extractor { task, how, input: Input::new(source), shown: path.strip_suffix(b"/").unwrap_or(path) }
        .run()
        .await
}

/// As `mkdir -p`, but it also makes what a dangling link leads to.
pub(super) fn make_directories(task: &Task, path: &[u8]) -> SysResult<VfsPath> {
    if let found @ Ok(_) = vfs::resolve(task, Fd::CWD, path, Lookup::empty()) {
        return found;
    }
    let path = [if path.starts_with(b"/") { &b""[..] } else { b"./" }, path].concat();
    // From the top down, since `find_or_make` recurses for each directory that is missing.
    for end in (1..path.len()).filter(|end| path[*end] == b'/') {
        find_or_make(task, &path[..end], true, MAX_LINKS)?;
    }
    find_or_make(task, &path, true, MAX_LINKS)
}

impl Extractor<'_> {
    /// Extracts in the working directory.
    pub async fn run(mut self) -> Outcome<u64> {
        // The directories above the current entry. Each gets its mode and time once its contents are in.
        let mut open: Vec<(VfsPath, Entry)> = Vec::new();
        loop {
            let entry = self.input.next_entry().await?;
            let is_done = |(_, directory): &mut (_, Entry)| {
                !entry.as_ref().is_some_and(|entry| archive::is_below(&entry.path, &directory.path))
            };
            while let Some((location, directory)) = open.pop_if(is_done) {
                self.set_mode_and_time(&location, &directory).map_err(self.failure(&directory))?;
            }
            note_change(self.task);
            let Some(mut entry) = entry else { return Ok(self.input.finish().await?) };
            match entry.kind {
                // The directory that the archive is extracted in stays as it is.
                Kind::Directory if entry.path.is_empty() => {}
                Kind::Directory => {
                    let location = self.directory(&entry).map_err(self.failure(&entry))?;
                    entry.xattrs = Vec::new();
                    open.push((location, entry));
                }
                Kind::Regular(_) => self.regular(&entry).await?,
                _ => self.other(&entry).map_err(self.failure(&entry))?,
            }
        }
    }

    fn failure(&self, entry: &Entry) -> impl Fn(Errno) -> Failure + use<> {
        let path = [self.shown, &entry.path].join(&b'/');
        move |errno| Failure::at(&path)(errno)
    }

    /// Calls `create`, after it has made any missing parents and removed any file that has the name.
    fn replace<T>(&self, path: &[u8], create: impl Fn() -> SysResult<T>) -> SysResult<T> {
        match (create(), path.iter().rposition(|byte| *byte == b'/')) {
            (Err(ENOENT), Some(slash)) => drop(make_directories(self.task, &path[..slash])?),
            (Err(EEXIST), _) => names::remove(self.task, Fd::CWD, path, false)?,
            (result, _) => return result,
        }
        create()
    }

    /// A directory that exists is kept, and so is a link to one, such as /bin.
    fn directory(&self, entry: &Entry) -> SysResult<VfsPath> {
        let location = match vfs::resolve(self.task, Fd::CWD, &entry.path, Lookup::empty()) {
            Ok(location) if location.is_directory() => location,
            Ok(_) => return err(ENOTDIR),
            Err(_) => self.replace(&entry.path, || {
                names::create(self.task, Fd::CWD, &entry.path, NewNode::Directory, 0o700)
            })?,
        };
        self.set_owner_and_xattrs(&location, entry).map(|()| location)
    }

    async fn open(&self, entry: &Entry) -> SysResult<Arc<File>> {
        let create = || names::create(self.task, Fd::CWD, &entry.path, NewNode::Regular, 0o600);
        let flags = match self.replace(&entry.path, create) {
            // A mount point, such as /etc/hosts, can only be written in place.
            Err(EBUSY) => OpenFlags::TRUNC,
            created => created.map(|_| OpenFlags::empty())?,
        };
        open_regular(self.task, &entry.path, flags | OpenFlags::WRONLY | OpenFlags::NOFOLLOW, 0).await
    }

    async fn regular(&mut self, entry: &Entry) -> Outcome {
        let failure = self.failure(entry);
        let (file, mut left) = (self.open(entry).await.map_err(&failure)?, entry.size());
        while left > 0 {
            let mut bytes = self.input.read(left).await?;
            left -= bytes.len() as u64;
            while !bytes.is_empty() {
                if file.write(self.task, None, &mut bytes, IoFlags::empty()).await.map_err(&failure)? == 0 {
                    return Err(failure(ENOSPC));
                }
            }
        }
        self.input.read_exact(&mut [0; BLOCK][..archive::padding(entry.size())]).await?;
        file.ops().flush().map_err(&failure)?;
        self.set_owner_and_xattrs(&file.location, entry).map_err(&failure)?;
        self.set_mode_and_time(&file.location, entry).map_err(failure)
    }

    fn other(&self, entry: &Entry) -> SysResult<()> {
        let (task, path) = (self.task, &entry.path);
        let location = match &entry.kind {
            Kind::Symlink(target) => self
                .replace(&entry.path, || names::create(task, Fd::CWD, path, NewNode::Symlink(target), 0o777)),
            Kind::Special(kind, device) => self.replace(&entry.path, || {
                names::create(task, Fd::CWD, path, NewNode::Special(*kind, *device), 0o600)
            }),
            Kind::HardLink(target) => {
                let find = |path| vfs::resolve(task, Fd::CWD, path, Lookup::NO_FOLLOW);
                let source = find(target)?;
                let is_linked = find(path).is_ok_and(|found| found.inode().id() == source.inode().id());
                return if is_linked {
                    Ok(())
                } else {
                    self.replace(path, || names::link(task, &source, Fd::CWD, path))
                };
            }
            Kind::Regular(_) | Kind::Directory => err(EINVAL),
        }?;
        self.set_owner_and_xattrs(&location, entry)?;
        self.set_mode_and_time(&location, entry)
    }

    /// The owner comes first, since a change of it takes away set-id bits and capabilities.
    fn set_owner_and_xattrs(&self, location: &VfsPath, entry: &Entry) -> SysResult<()> {
        let (who, current) = (self.task.credentials(), location.inode().permissions()?);
        let (uid, gid) =
            if self.how.keeps_owners { (entry.uid, entry.gid) } else { (who.uid.fs, who.gid.fs) };
        if (uid, gid) != (current.uid, current.gid) {
            match metadata::change_owner(self.task, location, Some(uid), Some(gid)) {
                // In a directory of the host's, a new file belongs to the caller, whoever makes it.
                Err(EPERM | EINVAL) if !self.how.keeps_owners => {}
                result => result?,
            }
        }
        for (name, value) in &entry.xattrs {
            let is_valid = (1..=255).contains(&name.len()) && !name.contains(&0) && value.len() <= 1 << 16;
            match if is_valid { vfs::xattr::set(self.task, location, name, value, 0) } else { err(ERANGE) } {
                // Archives carry attributes of other systems too, such as com.apple.provenance.
                Err(EOPNOTSUPP) => {}
                result => result?,
            }
        }
        Ok(())
    }

    fn set_mode_and_time(&self, location: &VfsPath, entry: &Entry) -> SysResult<()> {
        if location.kind() != FileKind::Symlink {
            let mode = self.how.modes.iter().fold(entry.mode, |mode, change| {
                let is_executable = location.is_directory() || mode & mode::ANY_EXECUTE != 0;
                mode & !change.clear | change.set | if is_executable { change.set_if_executable } else { 0 }
            });
            metadata::change_mode(self.task, location, mode)?;
        }
        let time = Some(NewTime::At(entry.modified));
        metadata::change_times(self.task, location, time, time)
    }
}
