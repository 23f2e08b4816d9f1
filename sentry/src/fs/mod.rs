//! The file systems, and the building of a sandbox's tree from its configuration.

pub mod host;
pub mod proc;
pub mod synthetic;
pub mod sys;

use crate::prelude::*;

/// Mounts what `task.kernel.config` lists. The error is one line that names the mount and the cause.
pub fn mount_all(_task: &Task) -> Result<(), String> {
    todo!()
}

/// /dev/null, whether or not it is mounted.
pub fn open_null(_task: &Task) -> Arc<crate::vfs::File> {
    todo!()
}

/// Shared anonymous memory of this size, in a memfd, charged to the kernel's budget until it is unmapped.
pub fn shared_memory(_task: &Task, _size: u64) -> SysResult<Arc<crate::vfs::File>> {
    todo!()
}
