//! The streams that a process is started with: pipes, sockets and regular files of the host.

use super::report_count;
use crate::mm::{Backing, Sink, Source, with_scratch};
use crate::prelude::*;
use crate::vfs::{
    self, AttributeChange, Attributes, ByteStream, Content, Cursor, File, FileOps, Inode, InodeId, Io,
    Location, Pollable,
};
use crate::wait::{WaitQueue, Watch, Watcher};
use abi::file::{FileKind, OpenFlags};
use abi::{poll::Events, raw::ioctl::FIONREAD, signal::Signal, time::Timespec};
use platform::runtime::HostWatch;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::SeekFrom;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

/// What a pipe holds unless it is resized. To copy more from a guest for one write would often be wasted.
const PIPE_SIZE: usize = 64 << 10;

pub(super) struct HostInode {
    /// Made by the first wait, so that a stream that is only written costs the monitor nothing.
    watch: OnceLock<Option<HostWatch>>,
    fd: Arc<OwnedFd>,
    access: OpenFlags,
    kind: FileKind,
    base: Arc<dyn Inode>,
    queue: WaitQueue,
}

/// Wraps a descriptor that the supervisor gave: see `config::Stream::Host`.
pub fn import(task: &Task, fd: OwnedFd) -> SysResult<Arc<File>> {
    let is_regular = FileKind::from_mode(rustix::fs::fstat(&fd)?.st_mode) == Some(FileKind::Regular);
    let flags = OpenFlags::from_bits_retain(rustix::fs::fcntl_getfl(&fd)?.bits())
        & (OpenFlags::ACCESS_MODE | OpenFlags::APPEND | OpenFlags::LARGEFILE);
    let kind = if is_regular { FileKind::Regular } else { FileKind::Fifo };
    let base = vfs::detached_inode(task, kind);
    let label = format!("{}:[{}]", if is_regular { "host" } else { "pipe" }, base.id().number);
    let (watch, queue) = Default::default();
    let inode = Arc::new(HostInode { watch, fd: Arc::new(fd), access: flags, kind, base, queue });
    let ops: Box<dyn FileOps> = match is_regular {
        true => Box::new(HostFile { inode: inode.clone(), is_original: true }),
        false => Box::new(HostPipe(inode.clone())),
    };
    Ok(File::new(Location::detached(inode, label.into()), flags, ops))
}

impl Inode for HostInode {
    fn id(&self) -> InodeId {
        self.base.id()
    }

    fn kind(&self) -> FileKind {
        self.kind
    }

    fn attributes(&self) -> SysResult<Attributes> {
        let mut attributes = self.base.attributes()?;
        // Whoever a process becomes, it can open its own streams again as /dev/stdout and the like.
        attributes.permissions.mode = 0o666;
        if self.kind == FileKind::Regular {
            let status = rustix::fs::fstat(&self.fd)?;
            attributes.size = status.st_size as u64;
            attributes.blocks = status.st_blocks as u64;
            attributes.modified = Timespec { seconds: status.st_mtime, nanos: status.st_mtime_nsec as i64 };
        }
        Ok(attributes)
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        match change.size {
            Some(size) => Ok(rustix::fs::ftruncate(&self.fd, size)?),
            None => self.base.change(change),
        }
    }

    fn open(self: Arc<Self>, _task: &Task, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        if flags.readable() && !self.access.readable() && !flags.writable()
            || flags.writable() && !self.access.writable()
        {
            return Err(EACCES);
        }
        if self.kind == FileKind::Fifo {
            return Ok(Box::new(HostPipe(self)));
        }
        if flags.contains(OpenFlags::TRUNC) {
            rustix::fs::ftruncate(&self.fd, 0)?;
        }
        Ok(Box::new(HostFile { inode: self, is_original: false }))
    }
}

/// Fills `sink` by calls to `read`, which is told how much came before, until one falls short.
fn read_all(
    sink: &mut dyn Sink,
    read: impl Fn(&mut [u8], u64) -> rustix::io::Result<usize>,
) -> SysResult<usize> {
    with_scratch(sink.room(), |scratch| {
        let mut total = 0;
        while sink.room() > 0 {
            let wanted = sink.room().min(scratch.len());
            let count = read(&mut scratch[..wanted], total as u64).map_err(Errno::from);
            match count.and_then(|count| sink.put(&scratch[..count])) {
                Ok(count) if count < wanted => return Ok(total + count),
                Ok(count) => total += count,
                Err(error) if total == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(total)
    })
}

/// Empties `source` likewise, in parts of at most `part` bytes.
fn write_all(
    source: &mut dyn Source,
    part: usize,
    write: impl Fn(&[u8], u64) -> rustix::io::Result<usize>,
) -> SysResult<usize> {
    with_scratch(source.remaining().min(part), |scratch| {
        let mut total = 0;
        while source.remaining() > 0 {
            let count =
                match source.peek(scratch).and_then(|count| Ok(write(&scratch[..count], total as u64)?)) {
                    Ok(count) => count,
                    Err(error) if total == 0 => return Err(error),
                    Err(_) => break,
                };
            source.advance(count);
            total += count;
            if count < scratch.len() {
                break;
            }
        }
        Ok(total)
    })
}

struct HostPipe(Arc<HostInode>);

/// The size that a host stream shows.
pub(super) fn pipe_size(file: &File) -> SysResult<usize> {
    file.downcast::<HostPipe>().map(|_| PIPE_SIZE).ok_or(EBADF)
}

impl FileOps for HostPipe {
    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn ioctl(&self, task: &Task, _file: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        match request {
            FIONREAD => report_count(task, argument, rustix::io::ioctl_fionread(&self.0.fd)? as usize),
            _ => Err(ENOTTY),
        }
    }
}

impl ByteStream for HostPipe {
    fn read(&self, _task: &Task, _file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        Cursor::read(&*self.0, sink)
    }

    fn write(&self, task: &Task, _file: &File, source: &mut dyn Source) -> SysResult<usize> {
        match write_all(source, PIPE_SIZE, |bytes, _| rustix::io::write(&self.0.fd, bytes)) {
            Err(EPIPE | ECONNRESET) => {
                task.raise(Signal::PIPE);
                Err(EPIPE)
            }
            result => result,
        }
    }
}

impl HostInode {
    fn possible_events(&self) -> Events {
        let mut events = Events::ALWAYS;
        events.set(Events::READABLE, self.access.readable());
        events.set(Events::WRITABLE, self.access.writable());
        events
    }
}

impl Pollable for HostPipe {
    fn readiness(&self, _task: &Task) -> Events {
        let wanted = PollFlags::from_bits_truncate(self.0.possible_events().bits() as u16);
        let mut list = [PollFd::new(&self.0.fd, wanted)];
        match rustix::event::poll(&mut list, Some(&rustix::event::Timespec::default())) {
            Ok(_) => Events::from_bits_truncate(list[0].revents().bits().into()),
            Err(_) => Events::empty(),
        }
    }

    fn watch(&self, _task: &Task, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        let inode = &self.0;
        inode.watch.get_or_init(|| {
            let queue = inode.queue.clone();
            HostWatch::new(inode.fd.as_fd(), inode.possible_events(), move |events| queue.notify(events)).ok()
        });
        inode.queue.watch(events, watcher)
    }
}

struct HostFile {
    inode: Arc<HostInode>,
    /// Whether it is the open file that the host gave, whose offset other processes there share.
    is_original: bool,
}

impl FileOps for HostFile {
    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn as_cursor(&self) -> Option<&dyn Cursor> {
        self.is_original.then_some(&*self.inode)
    }

    fn backing(&self, _shared_writable: bool) -> SysResult<Backing> {
        Ok(Backing::Host { fd: self.inode.fd.clone(), guard: None })
    }
}

impl Cursor for HostInode {
    fn position(&self) -> u64 {
        rustix::fs::tell(&self.fd).unwrap_or(0)
    }

    fn set_position(&self, position: u64) -> SysResult<()> {
        Ok(rustix::fs::seek(&self.fd, SeekFrom::Start(position)).map(drop)?)
    }

    fn read(&self, sink: &mut dyn Sink) -> SysResult<usize> {
        read_all(sink, |bytes, _| rustix::io::read(&self.fd, bytes))
    }

    fn write(&self, source: &mut dyn Source, appends: bool) -> SysResult<usize> {
        if appends && !self.access.contains(OpenFlags::APPEND) {
            rustix::fs::seek(&self.fd, SeekFrom::End(0))?;
        }
        write_all(source, usize::MAX, |bytes, _| rustix::io::write(&self.fd, bytes))
    }
}

impl Content for HostFile {
    fn read_at(&self, _task: &Task, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        read_all(sink, |bytes, done| rustix::io::pread(&self.inode.fd, bytes, offset.saturating_add(done)))
    }

    fn write_at(&self, _task: &Task, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        let fd = &self.inode.fd;
        write_all(source, usize::MAX, |bytes, done| {
            platform::host::write_at(fd, bytes, offset.saturating_add(done))
        })
    }

    fn size(&self) -> SysResult<u64> {
        Ok(rustix::fs::fstat(&self.inode.fd)?.st_size as u64)
    }

    fn set_size(&self, size: u64) -> SysResult<()> {
        Ok(rustix::fs::ftruncate(&self.inode.fd, size)?)
    }

    fn sync(&self, _data_only: bool) -> SysResult<()> {
        Ok(platform::runtime::blocking(|| rustix::fs::fsync(&self.inode.fd))?)
    }
}
