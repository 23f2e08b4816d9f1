//! The table of descriptors. Dropping it closes them.

use super::File;
use crate::prelude::*;

#[derive(Default)]
pub struct FdTable {}

impl FdTable {
    /// `EBADF` if it is not open, or is open with `O_PATH`.
    pub fn get(&self, _fd: Fd) -> SysResult<Arc<File>> {
        todo!()
    }

    /// Like `get`, but allows `O_PATH`.
    pub fn get_any(&self, _fd: Fd) -> SysResult<Arc<File>> {
        todo!()
    }

    /// Gives a file the lowest free number under the task's limit.
    pub fn insert(&self, _task: &Task, _file: Arc<File>, _close_on_exec: bool) -> SysResult<Fd> {
        todo!()
    }

    pub fn close(&self, _fd: Fd) -> SysResult<()> {
        todo!()
    }

    /// Every open descriptor in order, with its close-on-exec flag.
    pub fn list(&self) -> Vec<(Fd, Arc<File>, bool)> {
        todo!()
    }

    pub fn fork(&self) -> Arc<Self> {
        todo!()
    }

    /// Closes those marked close-on-exec.
    pub fn close_for_exec(&self) {
        todo!()
    }
}
