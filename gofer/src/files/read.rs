//! Read-only requests: walks, listings and attributes, and the inotify watches that let the Sentry cache them.

use super::Server;
use super::resolve::PathFd;
use crate::protocol::*;
use abi::{errno::*, file::FileKind, raw::general as raw};
use rustix::fs::inotify::{self, WatchFlags};
use std::os::fd::OwnedFd;

/// A listing is cut into replies of about this many bytes of names and link targets,
const PAGE_BYTES: usize = 1 << 20;
/// or of this many entries.
const PAGE_ENTRIES: usize = 8192;

const ZFS_SUPER_MAGIC: u32 = 0x2fc1_2fc1;
const BCACHEFS_SUPER_MAGIC: u32 = 0xca45_1a4e;
/// File systems that change only through this host's kernel, so that inotify sees everything.
const LOCAL_FILE_SYSTEMS: [u32; 13] = [
    raw::EXT4_SUPER_MAGIC,
    raw::XFS_SUPER_MAGIC,
    raw::BTRFS_SUPER_MAGIC,
    raw::TMPFS_MAGIC,
    raw::RAMFS_MAGIC,
    raw::OVERLAYFS_SUPER_MAGIC,
    raw::F2FS_SUPER_MAGIC,
    raw::SQUASHFS_MAGIC,
    raw::EROFS_SUPER_MAGIC_V1,
    raw::ISOFS_SUPER_MAGIC,
    raw::NILFS_SUPER_MAGIC,
    ZFS_SUPER_MAGIC,
    BCACHEFS_SUPER_MAGIC,
];

pub(super) const WATCHED_EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVED_FROM)
    .union(WatchFlags::MOVED_TO)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR);

impl Server {
    pub(super) fn watch(&self, directory: &PathFd) -> SysResult<WatchId> {
        // Events carry names, so to watch a directory is to list it.
        directory.require_public(super::resolve::WORLD_READ)?;
        for side in directory.upper().into_iter().chain(directory.fd.lower()) {
            if !LOCAL_FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(side)?.f_type as u32)) {
                return Err(EOPNOTSUPP);
            }
        }
        match (&self.inotify_filter, &self.changes) {
            (Some(inotify_filter), _) => inotify_filter.watch(directory, self.hide_match_state(directory)),
            (None, Some(changes)) => Ok(inotify::add_watch(changes, directory.path(), WATCHED_EVENTS)?),
            (None, None) => Err(EOPNOTSUPP),
        }
    }

    pub(super) fn describe(&self, file: &PathFd, watch: bool) -> SysResult<FileInfo> {
        let watch = if watch && file.is(FileKind::Directory) { self.watch(file).ok() } else { None };
        match watch {
            Some(_) => Ok(FileInfo { status: file.current_status()?, watch, target: None }),
            None => file.complete(b"", file.status),
        }
    }

    pub(super) fn walk<'a>(
        &'a self,
        mut directory: PathFd<'a>,
        names: &[u8],
        watch: bool,
    ) -> SysResult<Reply> {
        let start = self.describe(&directory, watch)?;
        let mut steps = Vec::new();
        let outcome = names.split(|byte| *byte == b'/').take(MAX_STEPS).try_for_each(|name| {
            let directory_holding = self.directory_holding(&directory, name)?;
            let found = directory_holding.as_ref().unwrap_or(&directory).inspect_entry(name)?;
            self.check_lookup(&directory, name, found.status.kind())?;
            if found.status.kind() != FileKind::Directory {
                steps.push(found);
                return Err(None);
            }
            directory = directory_holding.as_ref().unwrap_or(&directory).child(name)?;
            steps.push(self.describe(&directory, true)?);
            if directory.is(FileKind::Directory) { Ok(()) } else { Err(None) }
        });
        Ok(Reply::Walked { start, steps, error: outcome.err().flatten().map(Errno::raw) })
    }

    /// Where anything is hidden it opens nothing, since a prefetch must not be reported as a denial.
    pub(super) fn open_many(
        &self,
        file_ref: &FileRef,
        entries: &[(Vec<u8>, Identity)],
    ) -> SysResult<(Reply, Vec<OwnedFd>)> {
        // No rename or link may put a host's FIFO in a file's place between the stat and the open.
        let _request_lock = self.request_lock.try_read().ok_or(EAGAIN)?;
        let _layer_turn =
            self.layer_at(file_ref).map(|layer| layer.lock_request(&Operation::Open { write: false }));
        let directory = self.resolve(file_ref, None)?;
        let is_searched = self.is_searched(directory.export);
        let guarded_dir = self.guarded_directory(&directory)?;
        let open = |(name, identity): &(Vec<u8>, Identity)| {
            let directory_holding = guarded_dir
                .as_ref()
                .map_or(Ok(None), |guarded_dir| guarded_dir.directory_holding(name))
                .ok()?;
            let file =
                directory_holding.as_ref().unwrap_or(&directory).open_entry(name, *identity).ok()?.into();
            (is_searched || !super::git::may_have_credentials(&file)).then(|| OwnedFd::from(file))
        };
        let count = if self.hides_anything { 0 } else { MAX_OPENS };
        let fds: Vec<_> = entries.iter().take(count).map(open).collect();
        Ok((Reply::Verdicts(fds.iter().map(Option::is_some).collect()), fds.into_iter().flatten().collect()))
    }

    /// Where anything is hidden it knows nothing, since the answer would show which names exist.
    pub(super) fn lack_xattrs(&self, directory: &PathFd, names: &[Vec<u8>]) -> SysResult<Vec<bool>> {
        if !directory.is(FileKind::Directory) {
            return Err(ENOTDIR);
        }
        let guarded_dir = self.guarded_directory(directory)?;
        let lacks = |name: &[u8]| {
            let directory_holding =
                guarded_dir.as_ref().map_or(Ok(None), |guarded_dir| guarded_dir.directory_holding(name))?;
            directory_holding.as_ref().unwrap_or(directory).entry_lacks_xattrs(name)
        };
        let count = if self.hides_anything { 0 } else { MAX_OPENS };
        Ok(names.iter().take(count).map(|name| lacks(name) == Ok(true)).collect())
    }

    pub(super) fn list(&self, directory: &PathFd, cursor: u64, watch: bool) -> SysResult<Reply> {
        directory.require_public(super::resolve::WORLD_READ | super::resolve::WORLD_SEARCH)?;
        let found = self.describe(directory, watch)?;
        let (hide_match_state, guarded_dir) =
            (self.hide_match_state(directory), self.guarded_directory(directory)?);
        let inspect = |name: &[u8], directory_holding: SysResult<Option<PathFd>>| {
            let child = directory_holding?.as_ref().unwrap_or(directory).inspect_entry(name)?;
            self.hides(hide_match_state.as_ref(), name, child.status.kind())
                .map_or(Ok(child), |_| Err(ENOENT))
        };
        let (mut entries, mut bytes, mut next) = (Vec::new(), 0, None);
        for entry in directory.names(cursor)? {
            let (name, cursor) = entry?;
            let name = &name[..];
            let child = match inspect(
                name,
                guarded_dir
                    .as_ref()
                    .map_or(Ok(None), |guarded_dir| guarded_dir.listed_directory_holding(name)),
            ) {
                Ok(child) => child,
                Err(ENOENT) => continue,
                Err(error) => return Err(error),
            };
            bytes += name.len() + child.target.as_ref().map_or(0, Vec::len);
            entries.push((name.to_vec(), child));
            if entries.len() >= PAGE_ENTRIES || bytes >= PAGE_BYTES {
                next = Some(cursor);
                break;
            }
        }
        for guarded_dir in guarded_dir.iter().filter(|_| next.is_none()) {
            let found = |name: Vec<u8>| {
                inspect(&name, guarded_dir.directory_holding(&name)).ok().map(|child| (name, child))
            };
            entries.extend(guarded_dir.private_names().into_iter().filter_map(found));
        }
        Ok(Reply::Listed { directory: found, entries, next })
    }
}

impl PathFd<'_> {
    fn inspect_entry(&self, name: &[u8]) -> SysResult<FileInfo> {
        self.complete(name, self.entry_status(name)?)
    }

    /// Adds its target to the status of a symbolic link, which is `name` or else this file itself.
    fn complete(&self, name: &[u8], status: FileStat) -> SysResult<FileInfo> {
        let target = match status.kind() {
            FileKind::Symlink if name.is_empty() => {
                Some(rustix::fs::readlinkat(&self.fd, name, Vec::new())?.into_bytes())
            }
            FileKind::Symlink => {
                Some(rustix::fs::readlinkat(self.directory_with_entry(name)?, name, Vec::new())?.into_bytes())
            }
            _ => None,
        };
        Ok(FileInfo { status, watch: None, target })
    }

    /// Every entry of a directory, hidden or not.
    pub(super) fn entries(&self) -> SysResult<Vec<(Vec<u8>, FileStat)>> {
        let mut entries = Vec::new();
        for entry in self.names(0)? {
            let name = entry?.0;
            match self.entry_status(&name) {
                Err(ENOENT) => {}
                status => entries.push((name, status?)),
            }
        }
        Ok(entries)
    }

    pub(super) fn is_empty_directory(&self) -> bool {
        self.names(0).is_ok_and(|mut names| names.next().is_none())
    }

    pub(super) fn measure_space(&self) -> SysResult<Space> {
        // A layer is written to where its upper tree is.
        let host = if self.fd.is_lower() {
            rustix::fs::fstatfs(&self.export.root)
        } else {
            rustix::fs::fstatfs(&self.fd)
        }?;
        Ok(Space {
            block_size: host.f_bsize as u64,
            blocks: host.f_blocks,
            free_blocks: host.f_bfree,
            available_blocks: host.f_bavail,
            files: host.f_files,
            free_files: host.f_ffree,
        })
    }
}
