//! Regular files: opening, copying data up, and seals.

use super::data::Data;
use super::node::{Body, Node};
use crate::base::{Charge, Sink, Source, with_scratch};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{Backing, Content, FileOps, Inode, Io, ReadAhead, VfsCaller};
use abi::file::{FileKind, MAX_OFFSET, OpenFlags, Seals, mode};
use abi::raw::general::{FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(super) const LOWER_FILE: &str = "lower_file";
const NO_WRITES: Seals = Seals::WRITE.union(Seals::FUTURE_WRITE);

pub(super) struct Contents {
    /// `None` while the bytes are the lower file's.
    pub data: Option<Data>,
    pub seals: Seals,
    /// What the shared writable mappings hold.
    writable_mappings: Weak<Mappings>,
    /// What shared memory is charged in advance.
    pub reservation: Option<Charge>,
}

/// Keeps a mapped file, and so its charge.
struct Mappings {
    _node: Arc<Node>,
}

impl Contents {
    pub fn new(data: Option<Data>) -> Self {
        Self { data, seals: Seals::SEAL, writable_mappings: Weak::new(), reservation: None }
    }
}

fn content_of(file: &dyn FileOps) -> SysResult<&dyn Content> {
    if let Io::Content(content) = file.io() { Ok(content) } else { err(EINVAL) }
}

impl Node {
    pub fn contents(&self) -> Option<&RwLock<Contents>> {
        if let Body::Regular(contents) = &self.own.get()?.body { Some(contents) } else { None }
    }

    /// `None` while the bytes are the lower file's.
    fn read_data<T>(&self, read: impl FnOnce(&Data) -> T) -> Option<T> {
        self.contents()?.read().data.as_ref().map(read)
    }

    /// Changes bytes that are the node's own.
    pub fn modify_data<T>(&self, change: impl FnOnce(&mut Data, Seals) -> SysResult<T>) -> SysResult<T> {
        self.drop_capabilities()?;
        let Contents { data, seals, .. } = &mut *self.contents().or_errno(EBADF)?.write();
        let result = change(data.as_mut().or_errno(EBADF)?, *seals)?;
        self.copy_up()?.mark_modified();
        Ok(result)
    }

    /// Makes the bytes the node's own, keeping the first `limit` of the lower file's.
    fn copy_data_up(&self, limit: u64) -> SysResult<()> {
        if self.read_data(|_| ()).is_some() {
            return Ok(());
        }
        let mut copy = Data::new(&self.store);
        if limit > 0 {
            let task = self.layer()?.task();
            let file = self.lower_inode()?.clone().open(task, OpenFlags::RDONLY)?;
            let lower = content_of(&*file)?;
            let mut copy_some = |buffer: &mut [u8]| {
                let offset = copy.size();
                let wanted = buffer.len().min((limit - offset) as usize);
                let count = lower.read_at(task, offset, &mut &mut buffer[..wanted])?;
                if copy.write(offset, &mut &buffer[..count])? < count { err(ENOSPC) } else { Ok(count) }
            };
            while with_scratch(usize::MAX, &mut copy_some)? > 0 {}
        }
        self.copy_up()?;
        self.contents().or_errno(EINVAL)?.write().data.get_or_insert(copy);
        Ok(())
    }

    pub fn resize(&self, size: u64) -> SysResult<()> {
        self.copy_data_up(size)?;
        self.modify_data(|data, seals| {
            let forbidding = if size < data.size() { Seals::SHRINK } else { Seals::GROW };
            if size != data.size() && seals.contains(forbidding) { err(EPERM) } else { data.resize(size) }
        })
    }
}

pub struct MemoryFile {
    node: Arc<Node>,
    /// Read for as long as the node has no bytes of its own.
    lower: Option<Box<dyn FileOps>>,
    /// It has been mapped while that was so. As on overlayfs, its mappings then never show the copy.
    maps_lower: AtomicBool,
    marks_access: bool,
}

impl MemoryFile {
    pub(super) fn open(node: Arc<Node>, task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Self> {
        let mut lower = None;
        if flags.contains(OpenFlags::TRUNC) {
            node.resize(0)?;
        } else if flags.writable() {
            node.copy_data_up(MAX_OFFSET)?;
        } else if node.read_data(|_| ()).is_none() {
            lower = Some(node.lower_inode()?.clone().open(task, OpenFlags::RDONLY)?);
        }
        Ok(Self { node, lower, maps_lower: false.into(), marks_access: !flags.contains(OpenFlags::NOATIME) })
    }

    /// What `save` has saved as a `LOWER_FILE`.
    pub(super) fn open_lower(node: Arc<Node>, task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Self> {
        if flags.writable() || node.kind != FileKind::Regular {
            return err(EINVAL);
        }
        let lower = Some(node.lower_inode()?.clone().open(task, OpenFlags::RDONLY)?);
        Ok(Self { node, lower, maps_lower: true.into(), marks_access: !flags.contains(OpenFlags::NOATIME) })
    }

    fn lower(&self) -> SysResult<&dyn Content> {
        content_of(self.lower.as_deref().or_errno(EIO)?)
    }

    /// `F_GET_SEALS`
    pub fn seals(&self) -> Seals {
        self.node.contents().map_or(Seals::SEAL, |contents| contents.read().seals)
    }

    /// `F_ADD_SEALS`
    pub fn add_seals(&self, mut seals: Seals) -> SysResult<()> {
        if seals.contains(Seals::EXEC) && self.node.permissions()?.mode & mode::ANY_EXECUTE != 0 {
            seals |= Seals::SHRINK | Seals::GROW | NO_WRITES;
        }
        let mut contents = self.node.contents().or_errno(EPERM)?.write();
        if contents.seals.contains(Seals::SEAL) {
            return err(EPERM);
        }
        if (seals - contents.seals).contains(Seals::WRITE) && contents.writable_mappings.strong_count() > 0 {
            return err(EBUSY);
        }
        contents.seals |= seals;
        Ok(())
    }

    /// Writes at an offset or else at the end. Returns the count and the offset after it.
    fn write(&self, offset: Option<u64>, source: &mut dyn Source) -> SysResult<(usize, u64)> {
        self.node.modify_data(|data, seals| {
            let start = offset.unwrap_or(data.size());
            let end = start
                .checked_add(source.remaining() as u64)
                .filter(|end| *end <= MAX_OFFSET)
                .or_errno(EFBIG)?;
            if seals.intersects(NO_WRITES) || seals.contains(Seals::GROW) && end > data.size() {
                return err(EPERM);
            }
            data.write(start, source).map(|count| (count, start + count as u64))
        })
    }
}

impl FileOps for MemoryFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        match self.maps_lower.load(Relaxed) && self.node.read_data(|_| ()).is_some() {
            true => saver.record(LOWER_FILE, &()),
            false => crate::vfs::save_reopened(saver),
        }
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn backing(&self, shared_writable: bool) -> SysResult<Backing> {
        let mut contents = self.node.contents().map(|lock| lock.write());
        let Some(Contents { data: Some(data), seals, writable_mappings, .. }) =
            contents.as_deref_mut().filter(|_| !self.maps_lower.load(Relaxed))
        else {
            self.maps_lower.store(true, Relaxed);
            return self.lower.as_ref().or_errno(ENODEV)?.backing(shared_writable);
        };
        if shared_writable && seals.intersects(NO_WRITES) {
            return err(EPERM);
        }
        let shared = writable_mappings.upgrade().filter(|_| shared_writable);
        let mappings = shared.unwrap_or_else(|| Arc::new(Mappings { _node: self.node.clone() }));
        if shared_writable {
            *writable_mappings = Arc::downgrade(&mappings);
        }
        Ok(Backing::Host { fd: data.host_file(shared_writable)?, guard: Some(mappings), extent: None })
    }

    fn private_backing(&self) -> SysResult<Backing> {
        match self.node.read_data(Data::saved_program).flatten().filter(|_| !self.maps_lower.load(Relaxed)) {
            Some(extent) => {
                Ok(Backing::Host { fd: extent.fd.clone(), guard: None, extent: Some(extent.into()) })
            }
            None => self.backing(false),
        }
    }

    fn may_stay_open(&self) -> bool {
        self.lower.as_ref().is_none_or(|lower| lower.may_stay_open())
    }
}

impl Content for MemoryFile {
    fn read_at(&self, task: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        if let Some(own) = self.node.own.get().filter(|_| self.marks_access) {
            own.mark_accessed();
        }
        let read = self.node.read_data(|data| data.read(offset, sink));
        read.unwrap_or_else(|| self.lower()?.read_at(task, offset, sink))
    }

    fn read_ahead(&self) -> ReadAhead {
        match self.node.own.get() {
            Some(_) => ReadAhead::MarksAccess,
            None => self.lower().map_or(ReadAhead::Wrong, |lower| lower.read_ahead()),
        }
    }

    fn write_at(&self, _: &dyn VfsCaller, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        self.write(Some(offset), source).map(|(count, _)| count)
    }

    fn append(&self, _: &dyn VfsCaller, source: &mut dyn Source) -> SysResult<(usize, u64)> {
        self.write(None, source)
    }

    fn size(&self) -> SysResult<u64> {
        self.node.read_data(Data::size).map_or_else(|| self.lower()?.size(), Ok)
    }

    fn set_size(&self, size: u64) -> SysResult<()> {
        self.node.resize(size)
    }

    fn allocate(&self, mode: u32, offset: u64, length: u64) -> SysResult<()> {
        if mode & !(FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE) != 0 {
            return err(EOPNOTSUPP);
        }
        let end = offset.checked_add(length).filter(|end| *end <= MAX_OFFSET).or_errno(EFBIG)?;
        self.node.modify_data(|data, seals| {
            if mode & FALLOC_FL_PUNCH_HOLE != 0 {
                return if seals.intersects(NO_WRITES) { err(EPERM) } else { data.punch(offset..end) };
            }
            let grows = end > data.size();
            if grows && seals.contains(Seals::GROW) {
                return err(EPERM);
            }
            data.allocate(offset..end)?;
            if grows && mode & FALLOC_FL_KEEP_SIZE == 0 { data.resize(end) } else { Ok(()) }
        })
    }

    fn next_extent(&self, offset: u64, hole: bool) -> SysResult<u64> {
        let found = self.node.read_data(|data| data.next_extent(offset, hole));
        found.unwrap_or_else(|| self.lower()?.next_extent(offset, hole))
    }
}
