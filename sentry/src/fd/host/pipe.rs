//! A pipe or a socket of the host's, which the guest sees as a pipe.

use super::{MODE, check_access, read_all, write_all};
use crate::base::{Sink, Source, WaitQueue, Watch, Watcher, with_scratch};
use crate::checkpoint::{self, Ref, Saver};
use crate::fd::checkpoint::{save_host_inode, save_host_stream};
use crate::fd::report_count;
use crate::prelude::*;
use crate::vfs::{
    self, AttributeChange, Attributes, ByteStream, File, FileOps, Inode, InodeId, Io, Pollable, VfsCaller,
    VfsPath,
};
use abi::file::{FileKind, OpenFlags};
use abi::{poll::Events, raw::ioctl::FIONREAD, signal::Signal};
use platform::runtime::HostWatch;
use rustix::event::{PollFd, PollFlags};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

/// What a pipe holds unless it is resized. To copy more from a guest for one write would often be wasted.
const PIPE_SIZE: usize = 64 << 10;

pub struct HostPipeInode {
    /// Made by the first wait, so that a stream that is only written costs the monitor nothing.
    watch: OnceLock<Option<HostWatch>>,
    fd: OwnedFd,
    access: OpenFlags,
    /// Present if it is the caller's own blocking description. It is held from the look for input until the read.
    reading: Option<Mutex<()>>,
    base: Arc<dyn Inode>,
    queue: WaitQueue,
}

pub(super) fn import(task: &dyn VfsCaller, fd: OwnedFd, access: OpenFlags, blocks: bool) -> Arc<File> {
    let base = vfs::detached_inode(task, FileKind::Fifo);
    let label = format!("pipe:[{}]", base.id().number);
    let (watch, queue) = Default::default();
    let inode =
        Arc::new(HostPipeInode { watch, fd, access, reading: blocks.then(Mutex::default), base, queue });
    File::new(VfsPath::detached(task.vfs(), inode.clone(), label.into()), access, Box::new(HostPipe(inode)))
}

impl Inode for HostPipeInode {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        save_host_inode(&*self, saver)
    }

    fn id(&self) -> InodeId {
        self.base.id()
    }

    fn kind(&self) -> FileKind {
        FileKind::Fifo
    }

    fn attributes(&self) -> SysResult<Attributes> {
        let mut attributes = self.base.attributes()?;
        attributes.permissions.mode = MODE;
        Ok(attributes)
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        self.base.change(change)
    }

    fn open(self: Arc<Self>, _task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        check_access(self.access, flags)?;
        Ok(Box::new(HostPipe(self)))
    }
}

struct HostPipe(Arc<HostPipeInode>);

/// The size that a host stream shows.
pub fn pipe_size(file: &File) -> SysResult<usize> {
    file.downcast::<HostPipe>().map(|_| PIPE_SIZE).or_errno(EBADF)
}

impl FileOps for HostPipe {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        save_host_stream(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn ioctl(&self, task: &dyn VfsCaller, _file: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        match request {
            FIONREAD => report_count(task, argument, rustix::io::ioctl_fionread(&self.0.fd)? as usize),
            _ => err(ENOTTY),
        }
    }
}

impl ByteStream for HostPipe {
    fn read(&self, task: &dyn VfsCaller, _file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        let guard = self.0.reading.as_ref().map(|lock| lock.lock());
        read_all(sink, |bytes, _| match guard.is_some() && self.readiness(task).is_empty() {
            true => Err(rustix::io::Errno::AGAIN),
            false => rustix::io::read(&self.0.fd, bytes),
        })
    }

    fn write(&self, task: &dyn VfsCaller, _file: &File, source: &mut dyn Source) -> SysResult<usize> {
        let write = |bytes: &[u8], _| rustix::io::write(&self.0.fd, bytes);
        match with_scratch(source.remaining().min(PIPE_SIZE), |scratch| write_all(source, scratch, write)) {
            Err(EPIPE | ECONNRESET) => {
                task.raise(Signal::PIPE);
                err(EPIPE)
            }
            result => result,
        }
    }
}

impl HostPipeInode {
    fn possible_events(&self) -> Events {
        let mut events = Events::ALWAYS;
        events.set(Events::READABLE, self.access.readable());
        events.set(Events::WRITABLE, self.access.writable());
        events
    }
}

impl Pollable for HostPipe {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        let wanted = PollFlags::from_bits_truncate(self.0.possible_events().bits() as u16);
        let mut list = [PollFd::new(&self.0.fd, wanted)];
        match rustix::event::poll(&mut list, Some(&rustix::event::Timespec::default())) {
            Ok(_) => Events::from_bits_truncate(list[0].revents().bits().into()),
            Err(_) => Events::empty(),
        }
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        let inode = &self.0;
        inode.watch.get_or_init(|| {
            let queue = inode.queue.clone();
            HostWatch::new(inode.fd.as_fd(), inode.possible_events(), move |events| queue.notify(events)).ok()
        });
        inode.queue.watch(events, watcher)
    }
}
