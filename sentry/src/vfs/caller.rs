//! What files and file systems need of the calling task.

use super::{FdTable, FsContext, InodeId, Vfs};
use crate::prelude::*;
use abi::file::{DeviceId, FileKind};

pub trait VfsCaller: Caller {
    fn vfs(&self) -> &'static Vfs;

    fn fs(&self) -> Arc<FsContext>;

    fn files(&self) -> Arc<FdTable>;

    /// The descriptor table of each task in the sandbox.
    fn all_fd_tables(&self) -> Vec<Arc<FdTable>>;

    /// `EPERM` unless its cgroup allows this use of a device, which is a set of `DEVCG_ACC_*`.
    fn check_device(&self, kind: FileKind, device: DeviceId, access: u32) -> SysResult<()>;

    /// Has every thread that maps this file map it again, from its present backing, before it runs any more guest code.
    fn remap_copied_up_file(&self, id: InodeId);
}
