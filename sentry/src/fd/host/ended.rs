//! What stands for a stream of the host's after a restore: a pipe whose input is at its end, and whose output is discarded.

use crate::base::{Sink, Source, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::fd::checkpoint::{save_host_inode, save_host_stream};
use crate::fd::report_count;
use crate::prelude::*;
use crate::vfs::{
    AttributeChange, Attributes, ByteStream, File, FileOps, Inode, InodeId, Io, Pollable, VfsCaller,
};
use abi::file::{FileKind, OpenFlags};
use abi::{poll::Events, raw::ioctl::FIONREAD};

pub struct EndedInode(pub Arc<dyn Inode>);

impl Inode for EndedInode {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        save_host_inode(&*self, saver)
    }

    fn id(&self) -> InodeId {
        self.0.id()
    }

    fn kind(&self) -> FileKind {
        FileKind::Fifo
    }

    fn attributes(&self) -> SysResult<Attributes> {
        self.0.attributes()
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        self.0.change(change)
    }

    fn open(self: Arc<Self>, _task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        Ok(Box::new(EndedStream(flags)))
    }
}

/// With how it was opened.
pub struct EndedStream(pub OpenFlags);

impl FileOps for EndedStream {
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
        if request == FIONREAD { report_count(task, argument, 0) } else { err(ENOTTY) }
    }
}

impl ByteStream for EndedStream {
    fn read(&self, _task: &dyn VfsCaller, _file: &File, _sink: &mut dyn Sink) -> SysResult<usize> {
        Ok(0)
    }

    fn write(&self, _task: &dyn VfsCaller, _file: &File, source: &mut dyn Source) -> SysResult<usize> {
        let count = source.remaining();
        source.advance(count);
        Ok(count)
    }

    /// The stream may have been a regular file.
    fn ignores_seeks(&self) -> bool {
        true
    }
}

impl Pollable for EndedStream {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        match (self.0.readable(), self.0.writable()) {
            (true, true) => Events::READABLE | Events::WRITABLE,
            (true, false) => Events::READABLE | Events::HUP,
            (false, _) => Events::WRITABLE,
        }
    }

    fn watch(&self, _task: &dyn VfsCaller, _events: Events, _watcher: Arc<dyn Watcher>) -> Watch {
        Watch::default()
    }
}
