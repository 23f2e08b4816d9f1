//! The virtual file system: names, mounts, permissions, open files and descriptors.
//!
//! Everything here is synchronous. A file that cannot proceed says `EAGAIN`, and its caller waits.

mod context;
mod descriptors;
mod file;
mod inode;
mod location;

pub use context::FsContext;
pub use descriptors::FdTable;
pub use file::*;
pub use inode::*;
pub use location::*;

/// The state of the VFS that all tasks share.
#[derive(Default)]
pub struct Vfs {}
