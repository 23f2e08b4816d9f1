//! The traits that a file system implements, like Linux's `super_operations` and `inode_operations`.
//!
//! The VFS checks permissions, mount flags and the kinds of operands before it calls any of this, and it
//! opens FIFOs and devices itself. It keeps no cache of names: `Directory::lookup` is asked on every walk, and
//! gives the same `Arc` for the same file while anyone holds it.

use super::{FileOps, VfsPath};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::{DeviceId, FileKind, InodeFlags, OpenFlags};
use abi::time::Timespec;
use std::any::Any;
use std::os::fd::OwnedFd;

pub trait FileSystem: Any + Send + Sync {
    /// The type that /proc/mounts shows.
    fn name(&self) -> &'static str;

    fn root(&self) -> Arc<dyn Inode>;

    fn statistics(&self) -> SysResult<Statistics>;

    /// For a `Restorer`.
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref>;

    /// Applies changes made outside the sandbox. Called when a walk starts in or enters this file system, and before the
    /// attributes or entries of an open file are read. True if it has done so for every file system.
    fn refresh(&self) -> bool {
        false
    }

    /// Whether the files are stored rather than generated, and so change only when written.
    fn is_stored(&self) -> bool {
        false
    }

    /// Whether it cannot be mounted for writing.
    fn is_always_read_only(&self) -> bool {
        false
    }

    /// Whether its files live on when its last mount goes, as those of a kernel's one tree do.
    fn outlives_mounts(&self) -> bool {
        false
    }

    /// For the file of a mount namespace: the number of the namespace that it keeps alive.
    fn held_mount_namespace(&self) -> Option<u64> {
        None
    }

    /// syncfs(2)
    fn sync(&self) -> SysResult<()> {
        Ok(())
    }

    /// The file system's own options in /proc/mounts, each after a comma.
    fn options(&self) -> String {
        String::new()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    pub magic: u64,
    pub block_size: u64,
    pub blocks: u64,
    pub free_blocks: u64,
    pub available_blocks: u64,
    pub files: u64,
    pub free_files: u64,
}

/// Identifies a file within the sandbox: `st_dev` and `st_ino`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InodeId {
    pub device: DeviceId,
    pub number: u64,
    /// Set for a host file. Two gofer exports can show the same file, and each has its own inode for it.
    pub export: Option<gofer_protocol::ExportId>,
}

impl InodeId {
    pub fn new(device: DeviceId, number: u64) -> Self {
        Self { device, number, export: None }
    }

    pub fn is_same_file(self, other: Self) -> bool {
        (self.device, self.number) == (other.device, other.number)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub id: InodeId,
    pub kind: FileKind,
    pub permissions: Permissions,
    pub links: u32,
    /// For a device node.
    pub rdev: DeviceId,
    pub size: u64,
    /// In units of 512 bytes.
    pub blocks: u64,
    pub accessed: Timespec,
    pub modified: Timespec,
    pub changed: Timespec,
    pub btime: Option<Timespec>,
    pub flags: InodeFlags,
}

impl Attributes {
    /// The attributes of an empty file with one name, made just now.
    pub fn new(id: InodeId, kind: FileKind, permissions: Permissions) -> Self {
        let now = crate::base::clock::file_time();
        Self {
            id,
            kind,
            permissions,
            links: if kind == FileKind::Directory { 2 } else { 1 },
            rdev: DeviceId::default(),
            size: 0,
            blocks: 0,
            accessed: now,
            modified: now,
            changed: now,
            btime: Some(now),
            flags: InodeFlags::empty(),
        }
    }

    /// Applies every field of `change` except the size.
    pub fn apply(&mut self, change: &AttributeChange) {
        let now = crate::base::clock::file_time();
        let time = |new, old| match new {
            None => old,
            Some(NewTime::Now) => now,
            Some(NewTime::At(time)) => time,
        };
        let Permissions { mode, uid, gid } = self.permissions;
        self.permissions = Permissions {
            mode: change.mode.unwrap_or(mode),
            uid: change.uid.unwrap_or(uid),
            gid: change.gid.unwrap_or(gid),
        };
        self.accessed = time(change.accessed, self.accessed);
        self.modified = time(change.modified, self.modified);
        self.flags = change.flags.unwrap_or(self.flags);
        self.changed = now;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions {
    /// The permission, set-id and sticky bits: the low twelve bits of `st_mode`.
    pub mode: u32,
    pub uid: Uid,
    pub gid: Gid,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct AttributeChange {
    pub mode: Option<u32>,
    pub uid: Option<Uid>,
    pub gid: Option<Gid>,
    pub size: Option<u64>,
    pub accessed: Option<NewTime>,
    pub modified: Option<NewTime>,
    pub flags: Option<InodeFlags>,
}

#[derive(Clone, Copy, Debug)]
pub enum NewTime {
    Now,
    At(Timespec),
}

/// A directory's parent, and its name there.
pub struct ParentEntry {
    pub directory: Arc<dyn Inode>,
    pub name: Arc<[u8]>,
}

pub enum LinkTarget {
    Path(Vec<u8>),
    /// A magic link of /proc, which leads straight to its object.
    Jump(VfsPath),
}

pub trait Inode: Any + Send + Sync {
    fn id(&self) -> InodeId;

    fn kind(&self) -> FileKind;

    fn attributes(&self) -> SysResult<Attributes>;

    /// The same, for a file of a `Directory::cached_listing`, if they are at hand.
    fn cached_attributes(&self) -> Option<Attributes> {
        None
    }

    /// For a `Restorer`.
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref>;

    /// Called for every directory on a path walk, so worth making cheaper than `attributes`.
    fn permissions(&self) -> SysResult<Permissions> {
        Ok(self.attributes()?.permissions)
    }

    /// The flags that the VFS must obey. The host enforces those of its files itself.
    fn flags(&self) -> InodeFlags {
        InodeFlags::empty()
    }

    /// The flags that `attributes` can show.
    fn supported_flags(&self) -> InodeFlags {
        InodeFlags::empty()
    }

    fn change(&self, _change: &AttributeChange) -> SysResult<()> {
        err(EPERM)
    }

    /// Opens a regular file, and truncates it if `flags` say so.
    fn open(self: Arc<Self>, _task: &dyn VfsCaller, _flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        err(ENXIO)
    }

    fn link_target(&self, _task: &dyn VfsCaller) -> SysResult<LinkTarget> {
        err(EINVAL)
    }

    /// For a directory that the host can rename: its last known parent and name.
    fn parent_entry(&self) -> Option<ParentEntry> {
        None
    }

    /// Called before a guest adds a watch on this inode.
    fn prepare_for_watch(&self) -> SysResult<()> {
        Ok(())
    }

    /// Called once a guest watches this inode, to have changes made outside the sandbox reported too.
    fn report_outside_changes(&self, _watches: &'static super::inotify::Watches) {}

    /// Whether this directory has reported a change that was just made in it, so that the VFS must not.
    fn reports_own_changes(&self) -> bool {
        false
    }

    /// For an inode outside the tree that can still be bind-mounted, as the file of a namespace can.
    fn own_file_system(self: Arc<Self>) -> Option<Arc<dyn FileSystem>> {
        None
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        None
    }

    fn as_xattrs(&self) -> Option<&dyn Xattrs> {
        None
    }

    /// The value of `security.capability`, for exec.
    fn capabilities(&self) -> Option<Vec<u8>> {
        None
    }

    /// For a file in a mount whose Unix sockets can lead to another sandbox.
    fn as_shared_sockets(&self) -> Option<&dyn SharedSockets> {
        None
    }

    /// For a file that host processes can lock too.
    fn as_host_locks(&self) -> Option<&dyn HostLocks> {
        None
    }
}

#[derive(Clone, Copy)]
pub enum NewNode<'a> {
    Regular,
    Directory,
    Symlink(&'a [u8]),
    /// A FIFO, a socket or a device.
    Special(FileKind, DeviceId),
}

impl NewNode<'_> {
    pub fn kind(&self) -> FileKind {
        match self {
            Self::Regular => FileKind::Regular,
            Self::Directory => FileKind::Directory,
            Self::Symlink(_) => FileKind::Symlink,
            Self::Special(kind, _) => *kind,
        }
    }
}

#[derive(Clone, Debug)]
pub struct DirEntry {
    pub name: Box<[u8]>,
    pub number: u64,
    pub kind: FileKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

/// A name is one component of at most 255 bytes, and never `.` or `..`. Other inodes that are passed in
/// belong to the same file system.
pub trait Directory: Send + Sync {
    /// `ahead` is the rest of the path being walked, as a hint for fetching it in one request.
    fn lookup(&self, task: &dyn VfsCaller, name: &[u8], ahead: &[u8]) -> SysResult<Arc<dyn Inode>>;

    /// Every entry but `.` and `..`. An open directory keeps the list until it is rewound.
    fn list(&self, task: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>>;

    /// The same, sorted by name, if that is at hand.
    fn cached_listing(&self) -> Option<Arc<[DirEntry]>> {
        None
    }

    /// `EEXIST` if the name is taken. The file inherits this directory's default ACL, and `permissions` allow for that.
    /// A new regular file's next `open` succeeds whatever its mode.
    fn create(
        &self,
        _name: &[u8],
        _node: NewNode<'_>,
        _permissions: Permissions,
    ) -> SysResult<Arc<dyn Inode>> {
        err(EPERM)
    }

    /// A regular file without a name, for `O_TMPFILE`.
    fn create_unnamed(&self, _permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        err(EOPNOTSUPP)
    }

    fn link(&self, _name: &[u8], _inode: &Arc<dyn Inode>) -> SysResult<()> {
        err(EPERM)
    }

    fn unlink(&self, _name: &[u8]) -> SysResult<()> {
        err(EPERM)
    }

    fn remove_directory(&self, _name: &[u8]) -> SysResult<()> {
        err(EPERM)
    }

    fn rename(
        &self,
        _name: &[u8],
        _to: &Arc<dyn Inode>,
        _new_name: &[u8],
        _mode: RenameMode,
    ) -> SysResult<()> {
        err(EPERM)
    }

    fn sync(&self) -> SysResult<()> {
        Ok(())
    }
}

pub trait SharedSockets: Send + Sync {
    /// Makes a socket file in this directory. The descriptor is the gofer's channel for the host's socket.
    fn bind(&self, name: &[u8], permissions: Permissions) -> SysResult<(Arc<dyn Inode>, OwnedFd)>;

    /// Returns a non-blocking host stream to whoever listens on this file, who is told of this user.
    fn connect(&self, uid: Uid, gid: Gid) -> SysResult<OwnedFd>;
}

/// Whether a file may have an ACL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AclOdds {
    None,
    /// And it is dear to find out. So it is not asked about reading or searching that the mode allows to all.
    Unlikely,
    Possible,
}

pub trait Xattrs: Send + Sync {
    fn get(&self, name: &[u8]) -> SysResult<Vec<u8>>;
    /// `flags` are those of setxattr(2).
    fn set(&self, name: &[u8], value: &[u8], flags: u32) -> SysResult<()>;
    fn names(&self) -> SysResult<Vec<Vec<u8>>>;
    fn remove(&self, name: &[u8]) -> SysResult<()>;

    /// Called for every directory on a path walk that the task does not own.
    fn acl_odds(&self) -> AclOdds {
        AclOdds::Possible
    }

    /// Whether guests may get and set the file's ACLs. They are obeyed either way.
    fn exposes_acls(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LockKind {
    Shared,
    Exclusive,
}

/// The sandbox's locks on a host file, which the host sees as having one owner. The VFS arbitrates among guests and sets
/// the union of their locks here. No method blocks: a conflict with a host process is `EAGAIN`. A range excludes `end`,
/// and `u64::MAX` there means no end.
pub trait HostLocks: Send + Sync {
    fn set_whole(&self, kind: Option<LockKind>) -> SysResult<()>;
    /// `held` is the ranges that were locked before.
    fn lock_range(
        &self,
        range: std::ops::Range<u64>,
        kind: LockKind,
        held: &mut dyn Iterator<Item = std::ops::Range<u64>>,
    ) -> SysResult<()>;
    fn unlock_range(&self, range: std::ops::Range<u64>) -> SysResult<()>;
    /// A host process's lock that conflicts with this one.
    fn conflict(
        &self,
        range: std::ops::Range<u64>,
        kind: LockKind,
    ) -> SysResult<Option<(std::ops::Range<u64>, LockKind)>>;
}

impl Attributes {
    /// Whether a read would change the time of access, under `relatime`.
    pub fn is_access_time_due(&self, now: Timespec) -> bool {
        const DAY: i64 = 24 * 60 * 60;
        let is_stale = self.accessed <= self.modified.max(self.changed)
            || now.seconds.saturating_sub(self.accessed.seconds) >= DAY;
        is_stale && !self.flags.contains(InodeFlags::NOATIME)
    }
}
