//! The virtual file system: names, mounts, permissions, open files and descriptors.
//!
//! Everything here is synchronous. A file that cannot proceed says `EAGAIN`, and its caller waits.
//!
//! Lock order: a descriptor table's tickets; a file's position, `Vfs::reparenting` or the lock of all mount trees; then a file system's own
//! locks; then one of the leaf locks of dentries, mounts, contexts and descriptor tables; then a file's loan. No `File` or
//! `Dentry` is dropped under a leaf lock.

mod context;
mod dentry;
mod descriptors;
mod detached;
mod directory;
mod file;
mod file_ops;
mod inode;
pub mod inotify;
mod io;
pub mod leases;
pub mod locks;
pub mod metadata;
mod mount;
mod mount_events;
pub mod names;
mod namespace;
mod open;
mod path;
pub mod permission;
mod propagation;
pub mod signalling;
mod tickets;
mod usage;
mod walk;
pub mod xattr;

pub use context::FsContext;
pub use descriptors::{FdTable, FdTableUser, MAX_DESCRIPTORS, settled_tables};
pub use detached::detached_inode;
pub use directory::OpenDirectory;
pub use file::*;
pub use file_ops::*;
pub use inode::*;
pub use mount::Mount;
pub use names::make_node;
pub use namespace::MountNamespace;
pub use open::{open, open_executable, open_restricted};
pub use path::*;
pub use permission::Access;
pub use propagation::Propagation;
pub use walk::{Lookup, Walk, resolve};

use crate::prelude::*;
use std::sync::atomic::AtomicU64;

/// The state of the VFS that all tasks share.
#[derive(Default)]
pub struct Vfs {
    pub locks: locks::Locks,
    pub leases: leases::Leases,
    pub watches: inotify::Watches,
    /// The namespace that processes from outside start in.
    initial_namespace: Arc<MountNamespace>,
    usage: usage::Usage,
    /// Counts renames, so that a walk can tell that the names it saw may be stale.
    renames: AtomicU64,
    /// Held while a directory moves to another parent, so that two such moves cannot make a loop.
    reparenting: Mutex<()>,
    /// Counts the times that a file was given a set-id bit, so that a write need not look at the mode.
    set_id_grants: AtomicU64,
}

impl Vfs {
    /// Whether a guest has the file open for writing.
    pub fn is_written(&self, id: InodeId) -> bool {
        self.usage.is_written(id)
    }
}
