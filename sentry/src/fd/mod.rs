//! Files that are waited on: pipes, the host's streams, eventfd, and poll and epoll over them all.
//!
//! Lock order: an epoll's `scan` (outer before inner), its `entries`, a pipe (two by address), any other
//! file's own lock, wait queues, an epoll's ready list.

pub mod aio;
mod checkpoint;
pub mod epoll;
pub mod eventfd;
mod fifo;
mod host;
mod pipe;
pub mod poll;
mod queue;
pub mod splice;

pub use checkpoint::{AioEvents, FdRestorer, FindTask};
pub use fifo::{Fifos, new_pipe};
pub use host::{import, is_host_file, is_host_stream, open_again};
pub use pipe::{MAX_PIPE_SIZE, USER_PIPE_PAGES, pipe_size, set_pipe_size};
pub use queue::ByteQueue;

use crate::prelude::*;
use crate::vfs::VfsCaller;

/// Answers an ioctl whose result is a count, stored as an `int`.
pub fn report_count(task: &dyn VfsCaller, argument: UserAddr, count: usize) -> SysResult<u64> {
    task.write(argument.cast(), &i32::try_from(count).unwrap_or(i32::MAX)).map(|()| 0)
}
