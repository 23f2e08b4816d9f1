//! The virtual file system: names, mounts, permissions, open files and descriptors.
//!
//! Everything here is synchronous. A file that cannot proceed says `EAGAIN`, and its caller waits.
//!
//! Lock order: a descriptor table's deferred closes; a file's position, `Vfs::reparenting` or the lock of all mount
//! trees; then a file system's own locks; then one of the leaf locks of dentries, mounts, contexts and descriptor
//! tables; then a file's offset delegation. No `File` or `Dentry` is dropped under a leaf lock.

pub mod acl;
mod anon;
mod caller;
mod checkpoint;
mod context;
mod deferred_closes;
mod dentry;
mod descriptors;
mod directory;
mod drivers;
mod file;
pub mod file_caps;
mod file_ops;
mod inode;
pub mod inode_flags;
pub mod inotify;
mod io;
pub mod landlock;
pub mod leases;
pub mod locks;
pub mod metadata;
mod mount;
mod mount_events;
mod mount_status;
pub mod names;
mod namespace;
mod open;
mod path;
pub mod permission;
mod propagation;
pub mod signalling;
mod usage;
mod walk;
pub mod xattr;

pub use anon::{detached_inode, lone_inode_fs, pidfs_inode};
pub use caller::VfsCaller;
pub use checkpoint::{
    AttributesRecord, PathRecord, RestoreSignalTarget, Restorer, VfsRestorer, cannot_restore, kernel_task,
    restore_file_system, restore_inode, restore_kind, save_reopened,
};
pub use context::FsContext;
pub use descriptors::{FdTable, FdTableUser, MAX_DESCRIPTORS, flush_deferred_closes};
pub use directory::OpenDirectory;
pub use drivers::{CharDriver, Drivers, FifoDriver, SharedMemory};
pub use file::*;
pub use file_ops::*;
pub use inode::*;
pub use mount::Mount;
pub use mount_status::MountStatus;
pub use names::{make_node, make_stream_socket, parse_number};
pub use namespace::MountNamespace;
pub use open::{open, open_executable, open_path, open_restricted};
pub use path::*;
pub use permission::Access;
pub use propagation::Propagation;
pub use walk::{Lookup, Walk, resolve};

use crate::auth::UserNamespace;
use crate::base::ObjectIds;
use crate::prelude::*;
use abi::file::DeviceId;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// The state of the VFS that all tasks share.
#[derive(Default)]
pub struct Vfs {
    pub ids: ObjectIds,
    pub locks: locks::Locks,
    pub leases: leases::Leases,
    pub watches: inotify::Watches,
    /// Held while one epoll instance is added to another, so that two additions cannot make a loop between them.
    pub epoll_nesting: Mutex<()>,
    /// The capacity of the pipes that each user has made, in pages.
    pub pipe_pages: crate::base::PerUser,
    /// Set by `new`, after the `Vfs` is allocated, since `Roots` refers back to it.
    roots: OnceLock<Roots>,
    drivers: OnceLock<Drivers>,
    usage: usage::Usage,
    /// Held to change or list any mount tree. There is one for all namespaces, since changes propagate between them.
    mount_lock: Mutex<()>,
    /// Counts renames, so that a walk can tell that the names it saw may be stale.
    renames: AtomicU64,
    /// Held while a directory moves to another parent, so that two such moves cannot make a loop.
    reparenting: Mutex<()>,
    /// Counts the times that a file was given a set-id bit, so that a write need not look at the mode.
    set_id_grants: AtomicU64,
    last_device: AtomicU32,
    last_mount_id: AtomicU32,
    last_peer_group: AtomicU64,
    last_anon_inode: AtomicU64,
}

struct Roots {
    /// The namespace that processes from outside start in.
    initial_namespace: RwLock<Arc<MountNamespace>>,
    /// The mount of every pipe, socket and other object outside the tree.
    anon_mount: Arc<Mount>,
}

impl Vfs {
    /// The result lives as long as the Sentry.
    pub fn new(owner: &Arc<UserNamespace>) -> &'static Self {
        let vfs = Box::leak(Box::new(Self { last_device: anon::DEVICE.minor.into(), ..Self::default() }));
        let initial_namespace = MountNamespace::initial(vfs, owner).into();
        vfs.roots.get_or_init(|| Roots { initial_namespace, anon_mount: anon::empty_mount(vfs, owner) });
        vfs
    }

    fn roots(&self) -> &Roots {
        self.roots.get().expect("set by Vfs::new")
    }

    fn initial_namespace(&self) -> Arc<MountNamespace> {
        self.roots().initial_namespace.read().clone()
    }

    /// A device number for a new file system.
    pub fn new_device_id(&self) -> DeviceId {
        DeviceId::new(0, self.last_device.fetch_add(1, Relaxed) + 1)
    }

    /// Whether a guest has the file open for writing.
    pub fn is_written(&self, id: InodeId) -> bool {
        self.usage.is_written(id)
    }
}
