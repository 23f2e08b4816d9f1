//! The traits that each kind of open file implements, like Linux's `file_operations`.

use super::File;
use crate::base::{Sink, Source, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::poll::Events;
use std::any::Any;
use std::os::fd::OwnedFd;

/// What any open file can do. Reading and writing belong to `Content` or `ByteStream`.
pub trait FileOps: Any + Send + Sync {
    fn io(&self) -> Io<'_>;

    /// For a `Restorer`. What cannot be saved fails, and names itself.
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref>;

    /// `None` for a file that is always ready and that epoll refuses.
    fn as_pollable(&self) -> Option<&dyn Pollable> {
        None
    }

    /// For contents whose position is kept outside the sandbox.
    fn as_cursor(&self) -> Option<&dyn Cursor> {
        None
    }

    fn ioctl(
        &self,
        _task: &dyn VfsCaller,
        _file: &File,
        _request: u32,
        _argument: UserAddr,
    ) -> SysResult<u64> {
        err(ENOTTY)
    }

    /// `shared_writable` says that the mapping is shared and may be or become writable.
    fn backing(&self, _shared_writable: bool) -> SysResult<Backing> {
        err(ENODEV)
    }

    /// Like `backing`, for a private mapping.
    fn private_backing(&self) -> SysResult<Backing> {
        self.backing(false)
    }

    /// For a file that must know how many shared VMAs map it, in all address spaces.
    fn mapping_count(&self) -> Option<&std::sync::atomic::AtomicU32> {
        None
    }

    /// Whether a stub may keep the `backing` descriptor open after the guest has closed and unmapped the file.
    fn may_stay_open(&self) -> bool {
        true
    }

    /// Called at each close(2), which returns this result.
    fn flush(&self) -> SysResult<()> {
        Ok(())
    }

    /// Whether the file always has `O_APPEND`, as with `chattr +a`.
    fn is_append_only(&self) -> bool {
        false
    }

    /// Appends the lines of /proc/PID/fdinfo that are specific to this kind of file.
    fn describe(&self, _text: &mut String) {}
}

pub enum Io<'a> {
    /// Reading and writing give `EINVAL`.
    None,
    Content(&'a dyn Content),
    Stream(&'a dyn ByteStream),
}

pub type SlowWrite<'a> = std::pin::Pin<Box<dyn Future<Output = SysResult<usize>> + Send + 'a>>;

/// Whether it is correct and worthwhile to read this file before a guest asks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadAhead {
    /// The contents may be generated on demand, or change without a syscall.
    Wrong,
    MarksAccess,
    Unseen,
}

/// Bytes at offsets. The VFS keeps the position, and applies `RLIMIT_FSIZE`.
pub trait Content: Send + Sync {
    fn read_at(&self, task: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize>;

    fn write_at(&self, _task: &dyn VfsCaller, _offset: u64, _source: &mut dyn Source) -> SysResult<usize> {
        err(EINVAL)
    }

    fn read_ahead(&self) -> ReadAhead {
        ReadAhead::Wrong
    }

    /// An asynchronous fallback for a write that has failed with `EIO`. /proc/PID/mem uses it.
    fn retry_write<'a>(
        &'a self,
        _task: &'a dyn VfsCaller,
        _offset: u64,
        _source: &'a mut dyn Source,
    ) -> Option<SlowWrite<'a>> {
        None
    }

    /// Writes at the end, atomically. Returns the count and the offset after it.
    fn append(&self, task: &dyn VfsCaller, source: &mut dyn Source) -> SysResult<(usize, u64)> {
        let end = self.size()?;
        self.write_at(task, end, source).map(|count| (count, end + count as u64))
    }

    fn size(&self) -> SysResult<u64>;

    /// ftruncate(2)
    fn set_size(&self, _size: u64) -> SysResult<()> {
        err(EINVAL)
    }

    /// fallocate(2)
    fn allocate(&self, _mode: u32, _offset: u64, _length: u64) -> SysResult<()> {
        err(EOPNOTSUPP)
    }

    /// `SEEK_HOLE` or else `SEEK_DATA`.
    fn next_extent(&self, offset: u64, hole: bool) -> SysResult<u64> {
        match self.size()? {
            size if offset >= size => err(ENXIO),
            size => Ok(if hole { size } else { offset }),
        }
    }

    fn sync(&self, _data_only: bool) -> SysResult<()> {
        Ok(())
    }
}

/// A file position that is shared with host processes. A read or write moves it atomically.
pub trait Cursor: Send + Sync {
    fn position(&self) -> u64;

    fn set_position(&self, position: u64) -> SysResult<()>;

    fn read(&self, sink: &mut dyn Sink) -> SysResult<usize>;

    fn write(&self, task: &dyn VfsCaller, source: &mut dyn Source, appends: bool) -> SysResult<usize>;
}

/// A file without a position. Neither `read` nor `write` blocks: on `EAGAIN` the caller waits. A blocking write is
/// repeated with the same source until that is empty. The implementation raises `SIGPIPE` itself.
pub trait ByteStream: Send + Sync {
    fn read(&self, task: &dyn VfsCaller, file: &File, sink: &mut dyn Sink) -> SysResult<usize>;

    fn write(&self, task: &dyn VfsCaller, file: &File, source: &mut dyn Source) -> SysResult<usize>;

    /// How long a blocking read (`Events::IN`) or write may wait.
    fn timeout(&self, _direction: Events) -> Option<std::time::Duration> {
        None
    }

    /// Whether seeking succeeds and means nothing, as on /dev/null, instead of giving `ESPIPE`.
    fn ignores_seeks(&self) -> bool {
        false
    }
}

pub trait Pollable: Send + Sync {
    /// The events that are ready now. `task` is the one that polls.
    fn readiness(&self, task: &dyn VfsCaller) -> Events;

    fn watch(&self, task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch;
}

/// What a file offers to `mmap`.
#[derive(Clone)]
pub enum Backing {
    /// Fresh zeroed pages, as /dev/zero gives.
    Anonymous,
    Host {
        /// A host file or memfd with the same contents, at the same offsets unless there is an `extent`.
        fd: Arc<OwnedFd>,
        /// Dropped when the last mapping made from this `Backing` is removed.
        guard: Option<Arc<dyn Any + Send + Sync>>,
        extent: Option<Arc<Extent>>,
    },
}

/// The part of a host file that is all of a guest's file. It starts at a page, and zeros fill its last one.
pub struct Extent {
    pub fd: Arc<OwnedFd>,
    pub start: u64,
    pub size: u64,
}
