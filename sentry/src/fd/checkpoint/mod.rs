//! The records of pipes, epoll instances, eventfds, contexts of asynchronous I/O and the host's streams.

mod aio;
mod epoll;
mod pipe;

pub use aio::AioEvents;

use super::eventfd::EventFd;
use super::fifo::PipeInode;
use super::host::{EndedInode, EndedStream};
use super::{aio::Context, epoll::Epoll, pipe::PipeEnd};
use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::{AttributesRecord, FileOps, Inode, Restorer, VfsCaller, VfsPath, kernel_task};
use abi::file::{FileKind, OpenFlags};

const EVENTFD: &str = "eventfd";
const HOST_INODE: &str = "host_stream_inode";
const HOST_STREAM: &str = "host_stream";

/// For the `Loader`'s context: finds a restored thread by its id.
#[derive(Clone, Copy)]
pub struct FindTask(pub fn(&Loader, Pid) -> Option<Arc<dyn VfsCaller>>);

/// The task to poll a file as, which matters to a signalfd.
fn polling_task(loader: &Loader, tid: Pid) -> Arc<dyn VfsCaller> {
    loader.context.get::<FindTask>().0(loader, tid).unwrap_or_else(|| kernel_task(loader))
}

#[derive(Serialize, Deserialize)]
struct EventFdRecord {
    count: u64,
    is_semaphore: bool,
}

impl EventFd {
    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let count = *self.count.lock();
        saver.record(EVENTFD, &EventFdRecord { count, is_semaphore: self.is_semaphore })
    }
}

/// Nothing of the host's is saved, so it comes back as an `EndedInode`.
pub(super) fn save_host_inode(inode: &dyn Inode, saver: &mut Saver) -> Result<Ref> {
    let attributes = crate::vfs::Attributes { kind: FileKind::Fifo, size: 0, ..inode.attributes()? };
    saver.record(HOST_INODE, &AttributesRecord::from(attributes))
}

pub(super) fn save_host_stream(saver: &mut Saver) -> Result<Ref> {
    saver.record(HOST_STREAM, &())
}

pub struct FdRestorer;

impl Restorer for FdRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        if loader.kind(number)? == HOST_INODE {
            let attributes: AttributesRecord = loader.record(number, HOST_INODE)?;
            return Ok(Some(Arc::new(EndedInode(attributes.restore_detached()?))));
        }
        Ok(loader.object_if::<PipeInode>(number)?.map(|it| it as _))
    }

    fn file_ops(
        &self,
        number: Ref,
        (location, flags): (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        Ok(Some(match loader.kind(number)? {
            PipeEnd::KIND => Box::new(PipeEnd::restore(number, location, flags, loader)?),
            Epoll::KIND => Box::new(Epoll::restore(number, loader)?),
            Context::KIND => Box::new(Context::restore(number, loader)?),
            HOST_STREAM => Box::new(EndedStream(flags)),
            EVENTFD => {
                let EventFdRecord { count, is_semaphore } = loader.record(number, EVENTFD)?;
                Box::new(EventFd::new(count, is_semaphore))
            }
            _ => return Ok(None),
        }))
    }
}
