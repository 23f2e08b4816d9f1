//! Host files, through the gofer.

use crate::config::HostMount;
use crate::prelude::*;
use crate::vfs::FileSystem;

/// What all host mounts share.
pub struct HostFiles {}

impl HostFiles {
    pub fn new(_gofer: gofer::Client) -> Self {
        todo!()
    }

    pub fn mount(&'static self, _mount: &HostMount) -> SysResult<Arc<dyn FileSystem>> {
        todo!()
    }
}
