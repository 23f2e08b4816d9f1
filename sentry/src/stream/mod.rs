//! Files that are waited on: pipes, the host's streams, eventfd, and poll and epoll over them all.

use crate::prelude::*;
use crate::vfs::{File, FileOps, Location};
use abi::file::OpenFlags;

/// Opens a FIFO, or a pipe again through /proc. It waits for the other end as open(2) does.
pub async fn open_fifo(_task: &Task, _location: &Location, _flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
    todo!()
}

/// Wraps a descriptor that the supervisor gave: see `config::Stream::Host`.
pub fn import(_task: &Task, _fd: std::os::fd::OwnedFd) -> SysResult<Arc<File>> {
    todo!()
}
