//! Places in the tree of mounts.

use super::{Attributes, File, Inode};
use crate::prelude::*;
use abi::file::{FileKind, OpenFlags};

/// A name under a mount; or an object that has none, such as a pipe.
#[derive(Clone)]
pub struct Location {}

impl Location {
    /// For an object outside the tree. `label` is what /proc/PID/fd shows, such as `anon_inode:[eventfd]`.
    pub fn detached(_inode: Arc<dyn Inode>, _label: std::borrow::Cow<'static, str>) -> Self {
        todo!()
    }

    pub fn inode(&self) -> &Arc<dyn Inode> {
        todo!()
    }

    /// As `task` would spell it, with ` (deleted)` where that applies.
    pub fn path(&self, _task: &Task) -> Vec<u8> {
        todo!()
    }

    /// Whether the mount is `nosuid`.
    pub fn ignores_setuid(&self) -> bool {
        todo!()
    }

    /// Whether the mount is `noexec`.
    pub fn forbids_exec(&self) -> bool {
        todo!()
    }

    /// `EACCES` unless the task has this access; `EROFS` for a write that the mount forbids.
    pub fn check_access(&self, _task: &Task, _access: Access) -> SysResult<()> {
        todo!()
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        const EXECUTE = 1;
        const WRITE = 2;
        const READ = 4;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Lookup: u32 {
        /// Do not follow a symlink in the last component.
        const NO_FOLLOW = 1;
        /// An empty path means the starting descriptor itself.
        const EMPTY_PATH = 2;
    }
}

/// Finds `path`, starting from the directory `at` if it is relative.
pub fn resolve(_task: &Task, _at: Fd, _path: &[u8], _lookup: Lookup) -> SysResult<Location> {
    todo!()
}

/// openat(2), but for the descriptor. Only a FIFO or a terminal makes it wait.
pub async fn open(
    _task: &Task,
    _at: Fd,
    _path: &[u8],
    _flags: OpenFlags,
    _mode: u32,
) -> SysResult<Arc<File>> {
    todo!()
}

/// Opens a program or its interpreter for reading and mapping, with the checks of execve(2): a regular
/// file, execute permission (read permission is not needed), no `noexec`, no writer. Until the file is
/// dropped, opening it for writing gives `ETXTBSY`.
pub fn open_executable(_task: &Task, _location: Location) -> SysResult<Arc<File>> {
    todo!()
}

/// mknodat(2) for a FIFO or a socket, with the umask applied.
pub fn make_node(_task: &Task, _at: Fd, _path: &[u8], _kind: FileKind, _mode: u32) -> SysResult<Location> {
    todo!()
}

/// An inode outside the tree, owned by the task, with a fresh number: for a pipe, a socket, or (as
/// `FileKind::Anonymous`) an eventfd and the like.
pub fn detached_inode(_task: &Task, _kind: FileKind) -> Arc<dyn Inode> {
    todo!()
}

pub fn attributes(location: &Location) -> SysResult<Attributes> {
    location.inode().attributes()
}
