//! An open regular file. One that was opened in a lower layer reads the copy once there is one.

use super::node::Node;
use crate::base::{Sink, Source};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{Backing, Content, FileOps, Io, ReadAhead, VfsCaller};
use abi::file::OpenFlags;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(super) struct OverlayFile {
    node: Arc<Node>,
    lower: Option<Box<dyn FileOps>>,
    upper: OnceLock<Box<dyn FileOps>>,
    /// The lower file has been mapped. As in Linux, those mappings never show the copy.
    pub maps_lower: AtomicBool,
}

pub(super) fn content_of(file: &dyn FileOps) -> SysResult<&dyn Content> {
    if let Io::Content(content) = file.io() { Ok(content) } else { err(EINVAL) }
}

impl OverlayFile {
    pub fn open(node: Arc<Node>, task: &dyn VfsCaller, flags: OpenFlags, is_lower: bool) -> SysResult<Self> {
        let (lower, upper) = if is_lower {
            let lower = node.lowers.first().filter(|_| !flags.writable()).or_errno(EROFS)?.inode.clone();
            (Some(lower.open(task, OpenFlags::RDONLY | OpenFlags::NOATIME)?), OnceLock::new())
        } else {
            (None, node.upper.get().or_errno(EIO)?.clone().open(task, flags)?.into())
        };
        Ok(Self { node, lower, upper, maps_lower: false.into() })
    }

    /// The real file that has the present contents.
    fn real(&self) -> SysResult<&dyn FileOps> {
        match (self.upper.get(), self.node.upper.get()) {
            (Some(file), _) => Ok(&**file),
            (None, Some(copy)) => {
                let file = copy.clone().open(self.node.stack.task(), OpenFlags::RDONLY)?;
                Ok(&**self.upper.get_or_init(|| file))
            }
            (None, None) => self.lower.as_deref().or_errno(EIO),
        }
    }

    fn content(&self) -> SysResult<&dyn Content> {
        content_of(self.real()?)
    }

    /// All mappings of one open file are of the same real file.
    fn to_map(&self) -> SysResult<&dyn FileOps> {
        match &self.lower {
            Some(lower) if self.maps_lower.load(Relaxed) || self.node.upper.get().is_none() => {
                self.maps_lower.store(true, Relaxed);
                Ok(&**lower)
            }
            _ => self.real(),
        }
    }
}

impl FileOps for OverlayFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        super::checkpoint::save_file(self, saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn backing(&self, shared_writable: bool) -> SysResult<Backing> {
        self.to_map()?.backing(shared_writable)
    }

    fn private_backing(&self) -> SysResult<Backing> {
        self.to_map()?.private_backing()
    }

    fn may_stay_open(&self) -> bool {
        self.lower.iter().chain(self.upper.get()).all(|file| file.may_stay_open())
    }

    fn flush(&self) -> SysResult<()> {
        self.upper.get().map_or(Ok(()), |file| file.flush())
    }
}

impl Content for OverlayFile {
    fn read_at(&self, task: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        self.content()?.read_at(task, offset, sink)
    }

    fn read_ahead(&self) -> ReadAhead {
        self.content().map_or(ReadAhead::Wrong, Content::read_ahead)
    }

    fn write_at(&self, task: &dyn VfsCaller, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        self.content()?.write_at(task, offset, source)
    }

    fn append(&self, task: &dyn VfsCaller, source: &mut dyn Source) -> SysResult<(usize, u64)> {
        self.content()?.append(task, source)
    }

    fn size(&self) -> SysResult<u64> {
        self.content()?.size()
    }

    fn set_size(&self, size: u64) -> SysResult<()> {
        self.content()?.set_size(size)
    }

    fn allocate(&self, mode: u32, offset: u64, length: u64) -> SysResult<()> {
        self.content()?.allocate(mode, offset, length)
    }

    fn next_extent(&self, offset: u64, hole: bool) -> SysResult<u64> {
        self.content()?.next_extent(offset, hole)
    }

    fn sync(&self, data_only: bool) -> SysResult<()> {
        let needs_sync = self.node.upper.get().is_some() && !self.node.stack.options.volatile;
        if needs_sync { self.content()?.sync(data_only) } else { Ok(()) }
    }
}
