//! The attributes of a host file.

use super::file::HostFile;
use super::node::{Name, Node, State};
use super::validity::Validity;
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{
    AttributeChange, Attributes, Directory, FileOps, HostLocks, Inode, InodeId, LinkTarget, NewTime,
    Permissions, SharedSockets, VfsCaller, Xattrs,
};
use abi::file::{DeviceId, FileKind, InodeFlags, OpenFlags};
use abi::time::Timespec;
use gofer_protocol::files::{self, Change, FileStat, Operation, Reply, Time};
use platform::runtime::Instant;
use std::os::fd::OwnedFd;
use std::time::Duration;

/// No watch reports a write through a mapping, or through a hard link that was made after we looked. So a
/// regular file's size and times are fetched again when they are older than this.
const LIFETIME: Duration = Duration::from_secs(1);

fn permissions_of(status: &FileStat) -> Permissions {
    Permissions { mode: status.mode & 0o7777, uid: status.uid, gid: status.gid }
}

impl State {
    /// Updates all but the owners, which the Sentry's user namespace cannot show, without the gofer.
    pub(super) fn read_status(&mut self, fd: &OwnedFd) -> SysResult<()> {
        let host = rustix::fs::fstat(fd)?;
        let time = |seconds, nanos| Time { seconds, nanos: nanos as u32 };
        // Under a review, the host's file keeps the name that a guest has removed.
        let is_nameless = matches!(self.name, Name::Lost) && self.status.links == 0;
        self.status = FileStat {
            mode: host.st_mode,
            links: if is_nameless { 0 } else { host.st_nlink as u32 },
            size: host.st_size as u64,
            blocks: host.st_blocks as u64,
            accessed: time(host.st_atime, host.st_atime_nsec),
            modified: time(host.st_mtime, host.st_mtime_nsec),
            changed: time(host.st_ctime, host.st_ctime_nsec),
            ..self.status
        };
        self.checked = Instant::now();
        // The watch that covers its mode covers the rest, unless it has gained a link.
        self.content_validity =
            Validity::new(self.access_validity == Validity::WATCHED && self.status.links == 1);
        Ok(())
    }
}

impl Node {
    fn status(&self) -> SysResult<FileStat> {
        self.status_without_gofer()?.map_or_else(|| self.fetch_status(), Ok)
    }

    fn status_without_gofer(&self) -> SysResult<Option<FileStat>> {
        let mut state = self.state.lock();
        let is_nameless = matches!(state.name, Name::Lost) && state.status.links == 0;
        if state.access_validity.is_valid() || is_nameless {
            let may_be_written = state.descriptors.was_mapped_writable && state.descriptors.has_writer();
            let is_current = state.content_validity.is_valid()
                && (self.kind != FileKind::Regular
                    || !may_be_written && Instant::now().0 < state.checked.0 + LIFETIME);
            if is_current {
                return Ok(Some(state.status));
            }
            if let Some(fd) = state.descriptors.any() {
                state.read_status(&fd)?;
                return Ok(Some(state.status));
            }
        }
        Ok(None)
    }

    fn attributes_of(&self, status: FileStat) -> Attributes {
        let time = |time: Time| Timespec { seconds: time.seconds, nanos: time.nanos.into() };
        Attributes {
            id: self.id,
            kind: self.kind,
            permissions: permissions_of(&status),
            links: status.links.saturating_sub(status.removed_links),
            rdev: DeviceId::new(status.rdev.0, status.rdev.1),
            size: status.size,
            blocks: status.blocks,
            accessed: time(status.accessed),
            modified: time(status.modified),
            changed: time(status.changed),
            btime: status.btime.map(time),
            flags: InodeFlags::from_bits_truncate(status.flags.into()),
        }
    }

    /// Programs often give a file that they have just made the owners and the mode that it has. Within one tick of the
    /// clock, that does not even alter its time of change.
    fn is_noop_change(&self, change: &Change) -> bool {
        let state = self.state.lock();
        let (status, now) = (&state.status, crate::base::clock::file_time());
        let keeps = |wanted: Option<u32>, current| wanted.is_none_or(|wanted| wanted == current);
        self.files().has_fast_paths
            && state.access_validity.is_valid()
            && state.descriptors.has_writer()
            && (change.size.is_none() && change.accessed.or(change.modified).is_none())
            && keeps(change.uid, status.uid)
            && keeps(change.gid, status.gid)
            && keeps(change.mode, status.mode & 0o7777)
            && status.mode & 0o6000 == 0
            && (status.changed.seconds, i64::from(status.changed.nanos)) >= (now.seconds, now.nanos)
            && self.files().guest_watches().is_none()
    }

    /// Guests cannot change the flags of a host file: the caller could not remove one that they had made immutable.
    fn keep_flags(&self, wanted: InodeFlags) -> SysResult<()> {
        match wanted ^ InodeFlags::from_bits_truncate(self.fetch_status()?.flags.into()) {
            changed if changed.is_empty() => Ok(()),
            changed if changed.intersects(InodeFlags::PROTECTING) => err(EPERM),
            _ => err(EOPNOTSUPP),
        }
    }

    fn fetch_status(&self) -> SysResult<FileStat> {
        let name = self.state.lock().name.clone();
        // Through its directory, so that the entry by which changes find it is cached again as well.
        if let (Name::In(directory, name), None) = (name, &self.entries)
            && directory
                .walk(&name, b"")
                .inspect(|found| directory.note_lookup(Ok(found)))
                .is_ok_and(|found| std::ptr::eq(&*found, self))
        {
            return Ok(self.state.lock().status);
        }
        if self.prefetch_listing().is_some() {
            return Ok(self.state.lock().status);
        }
        let sequence = self.files().event_sequence();
        match self.ask(Operation::Inspect { watch: self.watch().is_none() }) {
            Ok(Reply::FileInfo(found)) => {
                self.files().begin_update(sequence).set_attributes(&self.arc(), &found, None)
            }
            // A deleted file that is still open keeps its last known attributes.
            Err(ENOENT) => {}
            Ok(_) => return err(EIO),
            Err(error) => return Err(error),
        }
        Ok(self.state.lock().status)
    }
}

impl Inode for Node {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(self.save_inode(saver))
    }

    fn id(&self) -> InodeId {
        self.id
    }

    fn kind(&self) -> FileKind {
        self.kind
    }

    fn attributes(&self) -> SysResult<Attributes> {
        Ok(self.attributes_of(self.status()?))
    }

    fn cached_attributes(&self) -> Option<Attributes> {
        Some(self.attributes_of(self.status_without_gofer().ok()??))
    }

    fn permissions(&self) -> SysResult<Permissions> {
        let state = self.state.lock();
        if state.access_validity.is_valid() {
            return Ok(permissions_of(&state.status));
        }
        drop(state);
        Ok(permissions_of(&self.status()?))
    }

    fn supported_flags(&self) -> InodeFlags {
        InodeFlags::IN_STATX
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        let time = |time| match time {
            NewTime::Now => files::NewTime::Now,
            NewTime::At(at) => files::NewTime::At(Time { seconds: at.seconds, nanos: at.nanos as u32 }),
        };
        let AttributeChange { mode, uid, gid, size, accessed, modified, flags } = *change;
        if let Some(flags) = flags {
            return self.keep_flags(flags);
        }
        let change =
            Change { mode, uid, gid, size, accessed: accessed.map(time), modified: modified.map(time) };
        if self.is_noop_change(&change) {
            return Ok(());
        }
        let sequence = self.files().event_sequence();
        let Reply::FileInfo(found) = self.ask(Operation::Change(change))? else { return err(EIO) };
        self.files().begin_update(sequence).set_attributes(&self.arc(), &found, None);
        if found.status.is_copy && self.kind == FileKind::Regular { self.follow_copy(false) } else { Ok(()) }
    }

    fn open(self: Arc<Self>, task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        Ok(Box::new(HostFile::open(self, task, flags)?))
    }

    fn link_target(&self, _task: &dyn VfsCaller) -> SysResult<LinkTarget> {
        self.state
            .lock()
            .link_target
            .as_deref()
            .map(|target| LinkTarget::Path(target.into()))
            .or_errno(EINVAL)
    }

    fn parent_entry(&self) -> Option<crate::vfs::ParentEntry> {
        let Name::In(directory, name) = self.state.lock().name.clone() else { return None };
        self.entries.is_some().then(|| crate::vfs::ParentEntry { directory, name })
    }

    fn prepare_for_watch(&self) -> SysResult<()> {
        self.ensure_watch()
    }

    fn report_outside_changes(&self, watches: &'static crate::vfs::inotify::Watches) {
        self.start_reporting(watches);
    }

    fn reports_own_changes(&self) -> bool {
        let is_reported = self.watch().is_some() && self.files().guest_watches().is_some();
        if is_reported {
            self.files().apply_changes();
        }
        is_reported
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        self.entries.is_some().then_some(self)
    }

    fn as_xattrs(&self) -> Option<&dyn Xattrs> {
        Some(self)
    }

    fn capabilities(&self) -> Option<Vec<u8>> {
        self.get(abi::capability::XATTR_NAME).ok()
    }

    fn as_shared_sockets(&self) -> Option<&dyn SharedSockets> {
        self.tree.shares_sockets.then_some(self)
    }

    fn as_host_locks(&self) -> Option<&dyn HostLocks> {
        (self.kind == FileKind::Regular).then_some(self)
    }
}
