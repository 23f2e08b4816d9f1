//! A task's root, working directory and umask.

use super::Location;
use crate::prelude::*;

pub struct FsContext {}

impl FsContext {
    /// At the root of the sandbox, which need not be mounted yet.
    pub fn new(_kernel: &'static Kernel, _umask: u32) -> Arc<Self> {
        todo!()
    }

    pub fn fork(&self) -> Arc<Self> {
        todo!()
    }

    pub fn root(&self) -> Location {
        todo!()
    }

    pub fn working_directory(&self) -> Location {
        todo!()
    }

    /// chdir(2), with its checks.
    pub fn change_directory(&self, _task: &Task, _to: Location) -> SysResult<()> {
        todo!()
    }

    pub fn umask(&self) -> u32 {
        todo!()
    }
}
