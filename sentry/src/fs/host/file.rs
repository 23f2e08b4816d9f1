//! An open host file.

use super::copy_up::CopyUpTarget;
use super::node::{Name, Node};
use super::validity::Validity;
use crate::base::{SCRATCH_SIZE, Sink, Source, with_scratch, with_whole_buffer};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{Backing, Content, FileOps, Io, ReadAhead, VfsCaller};
use abi::file::OpenFlags;
use gofer_protocol::files::{Change, Operation, Reply};
use platform::runtime::blocking;
use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::{ReadWriteFlags, retry_on_intr};
use std::borrow::Cow;
use std::io::IoSlice;
use std::os::fd::OwnedFd;

pub struct HostFile {
    node: Arc<Node>,
    fd: Arc<OwnedFd>,
    /// Set only if the file is not open for writing.
    copy_up_target: Option<Arc<CopyUpTarget>>,
    is_writer: bool,
    /// What `O_SYNC` and `O_DSYNC` ask of each write.
    write_flags: ReadWriteFlags,
}

impl HostFile {
    pub fn open(node: Arc<Node>, task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Self> {
        let is_writer = flags.writable();
        let copy_up_target = (!is_writer).then(|| node.copy_up_target());
        let fd = node.descriptor(is_writer)?;
        let mut write_flags = ReadWriteFlags::empty();
        write_flags.set(ReadWriteFlags::DSYNC, flags.contains(OpenFlags::DSYNC));
        write_flags.set(ReadWriteFlags::SYNC, flags.contains(OpenFlags::SYNC));
        node.count_open();
        let file = Self { node, fd, copy_up_target, is_writer, write_flags };
        if flags.contains(OpenFlags::TRUNC) {
            file.truncate(&*file.node.descriptor(true)?, 0)?;
        }
        if is_writer {
            file.node.remap_copied_up_file(task);
        }
        Ok(file)
    }

    /// The host descriptor to read from.
    fn current(&self) -> Cow<'_, Arc<OwnedFd>> {
        self.copy_up_target.as_ref().and_then(|it| it.reader()).map_or(Cow::Borrowed(&self.fd), Cow::Owned)
    }

    /// For the outcome of a change to the contents. No event reports it if the descriptor's own name is gone.
    fn changed<T>(&self, outcome: T) -> T {
        self.node.state.lock().content_validity = Validity::NONE;
        outcome
    }

    /// Here and in `write`, a descriptor that turns out to be read-only is of a file whose contents the gofer checks.
    fn truncate(&self, fd: &OwnedFd, size: u64) -> SysResult<()> {
        self.changed(match rustix::fs::ftruncate(fd, size) {
            Err(rustix::io::Errno::INVAL) => {
                self.node.ask(Operation::Change(Change { size: Some(size), ..Change::default() })).map(drop)
            }
            outcome => outcome.map_err(Errno::from),
        })
    }

    fn write(
        &self,
        scratch: &mut [u8],
        offset: u64,
        source: &mut dyn Source,
        flags: ReadWriteFlags,
    ) -> SysResult<usize> {
        self.changed(in_chunks(scratch, source.remaining(), |buffer, done| {
            let count = source.peek(buffer)?;
            let (bytes, offset) = ([IoSlice::new(&buffer[..count])], position(offset, done)?);
            let written = match retry_on_intr(|| rustix::io::pwritev2(&self.fd, &bytes, offset, flags)) {
                Err(rustix::io::Errno::BADF) => {
                    let offset = Some(offset).filter(|_| !flags.contains(ReadWriteFlags::APPEND));
                    let count = count.min(SCRATCH_SIZE);
                    let reply = self.node.ask(Operation::Write { offset, bytes: buffer[..count].into() })?;
                    let name = self.node.state.lock().name.clone();
                    if let (Reply::Unreported, Name::In(directory, name)) = (reply, name) {
                        let _ = directory.walk(&name, b"");
                    }
                    count
                }
                written => written?,
            };
            source.advance(written);
            Ok(written)
        }))
    }
}

/// The host takes an offset of -1 to mean the descriptor's own, which all opens share.
fn position(offset: u64, done: usize) -> SysResult<u64> {
    offset.checked_add(done as u64).filter(|position| *position <= i64::MAX as u64).or_errno(EINVAL)
}

/// Calls `step` with a buffer and the count so far, until `total` bytes have moved or a step falls short.
fn in_chunks(
    scratch: &mut [u8],
    total: usize,
    mut step: impl FnMut(&mut [u8], usize) -> SysResult<usize>,
) -> SysResult<usize> {
    let mut done = 0;
    while done < total {
        let wanted = scratch.len().min(total - done);
        match step(&mut scratch[..wanted], done) {
            Ok(count) if count == wanted => done += count,
            Ok(count) => return Ok(done + count),
            Err(error) if done == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(done)
}

impl FileOps for HostFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        crate::vfs::save_reopened(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn backing(&self, shared_writable: bool) -> SysResult<Backing> {
        if shared_writable {
            self.node.state.lock().descriptors.was_mapped_writable = true;
        }
        self.copy_up_target.iter().for_each(|copy_up_target| copy_up_target.note_mapping());
        Ok(Backing::Host { fd: self.current().into_owned(), guard: None, extent: None })
    }

    fn may_stay_open(&self) -> bool {
        self.node.may_keep_descriptor(&self.node.state.lock())
    }

    fn flush(&self) -> SysResult<()> {
        // A local file system reports every error at the write.
        let may_fail = self.is_writer && !self.node.shares_descriptors(&self.node.state.lock());
        if may_fail { platform::host::flush(&self.fd) } else { Ok(()) }
    }
}

impl Content for HostFile {
    fn read_at(&self, _task: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        with_scratch(sink.free_space(), |scratch| {
            in_chunks(scratch, sink.free_space(), |buffer, done| {
                let offset = position(offset, done)?;
                match retry_on_intr(|| rustix::io::pread(&*self.current(), &mut *buffer, offset))? {
                    0 => Ok(0),
                    count => sink.put(&buffer[..count]),
                }
            })
        })
    }

    fn read_ahead(&self) -> ReadAhead {
        // Only local file systems are watched. In /proc or FUSE a short read is not the end.
        if self.node.state.lock().access_validity != Validity::WATCHED
            || self.node.is_written_through_any_mount()
        {
            return ReadAhead::Wrong;
        }
        if self.node.tree.is_writable { ReadAhead::MarksAccess } else { ReadAhead::Unseen }
    }

    fn write_at(&self, _task: &dyn VfsCaller, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        let _whole = (source.remaining() > SCRATCH_SIZE).then(|| self.node.writing.lock());
        with_scratch(source.remaining(), |scratch| self.write(scratch, offset, source, self.write_flags))
    }

    fn append(&self, task: &dyn VfsCaller, source: &mut dyn Source) -> SysResult<(usize, u64)> {
        let (_whole, flags) = (self.node.writing.lock(), self.write_flags | ReadWriteFlags::APPEND);
        let count = with_whole_buffer(task.budget(), source.remaining(), |buffer| {
            self.write(buffer, 0, source, flags)
        })?;
        Ok((count, self.size()?))
    }

    fn size(&self) -> SysResult<u64> {
        Ok(rustix::fs::fstat(&*self.current())?.st_size as u64)
    }

    fn set_size(&self, size: u64) -> SysResult<()> {
        self.truncate(&self.fd, size)
    }

    fn allocate(&self, mode: u32, offset: u64, length: u64) -> SysResult<()> {
        Ok(self.changed(rustix::fs::fallocate(
            &self.fd,
            FallocateFlags::from_bits_retain(mode),
            offset,
            length,
        ))?)
    }

    fn next_extent(&self, offset: u64, hole: bool) -> SysResult<u64> {
        Ok(rustix::fs::seek(
            &*self.current(),
            if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) },
        )?)
    }

    fn sync(&self, data_only: bool) -> SysResult<()> {
        Ok(blocking(|| {
            if data_only {
                rustix::fs::fdatasync(&*self.current())
            } else {
                rustix::fs::fsync(&*self.current())
            }
        })?)
    }
}

impl Drop for HostFile {
    fn drop(&mut self) {
        self.node.count_close();
        if self.is_writer {
            // Our writes are reported as changes. Applying those events now, and reading the attributes while the
            // descriptor is open, saves the next stat a request.
            self.node.files().apply_changes();
            let mut state = self.node.state.lock();
            let _ = state.read_status(&self.fd);
            state.expects_close_event = self.node.files().guest_watches().is_some();
        }
    }
}
