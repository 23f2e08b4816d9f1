//! Reading, writing and seeking, for every kind of open file.
//!
//! Where a method takes an optional offset, `None` means the file's position, which then moves.

use super::*;
use crate::base::{Sink, Source};
use crate::vfs::VfsCaller;
use abi::file::{FileKind, InodeFlags, InotifyMask, IoFlags, MAX_OFFSET, OpenFlags};
use abi::raw::general::{FALLOC_FL_KEEP_SIZE, SEEK_CUR, SEEK_DATA, SEEK_END, SEEK_HOLE, SEEK_SET};
use abi::{poll::Events, resource::Resource};
use std::sync::atomic::Ordering::Relaxed;

/// The first bytes of another source.
struct Capped<'a> {
    source: &'a mut dyn Source,
    left: usize,
}

impl Source for Capped<'_> {
    fn remaining(&self) -> usize {
        self.left.min(self.source.remaining())
    }

    fn peek(&mut self, bytes: &mut [u8]) -> SysResult<usize> {
        let count = bytes.len().min(self.left);
        self.source.peek(&mut bytes[..count])
    }

    fn advance(&mut self, count: usize) {
        self.left = self.left.saturating_sub(count);
        self.source.advance(count);
    }
}

fn check_span(offset: u64, length: usize) -> SysResult<()> {
    if offset.saturating_add(length as u64) > MAX_OFFSET { err(EINVAL) } else { Ok(()) }
}

impl File {
    /// Whether the file can be read or written at an explicit offset.
    pub fn is_seekable(&self) -> bool {
        match self.ops().io() {
            Io::Content(_) => true,
            Io::Stream(stream) => stream.ignores_seeks(),
            Io::None => self.location.is_directory(),
        }
    }

    /// Whether `O_APPEND` is forced on it, by the host or by its inode's flag.
    pub fn is_append_only(&self) -> bool {
        self.ops().is_append_only() || self.location.inode().flags().contains(InodeFlags::APPEND)
    }

    /// One attempt at reading, which gives `EAGAIN` instead of waiting.
    pub fn try_read(
        &self,
        task: &dyn VfsCaller,
        offset: Option<u64>,
        sink: &mut dyn Sink,
    ) -> SysResult<usize> {
        if offset.is_some() && !self.is_seekable() {
            return err(ESPIPE);
        }
        if !self.flags().readable() {
            return err(EBADF);
        }
        let count = match self.ops().io() {
            Io::None => return err(if self.location.is_directory() { EISDIR } else { EINVAL }),
            Io::Stream(stream) => stream.read(task, self, sink)?,
            Io::Content(_) if let (None, Some(cursor)) = (offset, self.ops().as_cursor()) => {
                cursor.read(sink)?
            }
            Io::Content(content) => {
                let guard = offset.is_none().then(|| self.position_lock.lock());
                let start = offset.unwrap_or_else(|| self.position());
                check_span(start, sink.free_space())?;
                let count = content.read_at(task, start, sink)?;
                if guard.is_some() {
                    self.position.store(start + count as u64, Relaxed);
                }
                count
            }
        };
        if count > 0 {
            self.report(InotifyMask::ACCESS);
        }
        Ok(count)
    }

    /// Reads as read(2) does.
    pub async fn read(
        &self,
        task: &dyn VfsCaller,
        offset: Option<u64>,
        sink: &mut dyn Sink,
        flags: IoFlags,
    ) -> SysResult<usize> {
        match self.ops().io() {
            Io::Stream(stream) if !flags.contains(IoFlags::NOWAIT) => {
                let timeout = stream.timeout(Events::IN);
                self.when_ready(task, Events::READABLE, timeout, || self.try_read(task, offset, sink)).await
            }
            _ => self.try_read(task, offset, sink),
        }
    }

    /// One attempt at writing, which gives `EAGAIN` or a short count instead of waiting.
    pub fn try_write(
        &self,
        task: &dyn VfsCaller,
        offset: Option<u64>,
        source: &mut dyn Source,
        flags: IoFlags,
    ) -> SysResult<usize> {
        if offset.is_some() && !self.is_seekable() {
            return err(ESPIPE);
        }
        if !self.flags().writable() {
            return err(EBADF);
        }
        let count = match self.ops().io() {
            Io::None => return err(EINVAL),
            Io::Stream(stream) => stream.write(task, self, source)?,
            Io::Content(_) if source.remaining() == 0 => 0,
            Io::Content(content) => self.write_content(task, content, offset, source, flags)?,
        };
        if count > 0 {
            self.report(InotifyMask::MODIFY);
        }
        Ok(count)
    }

    /// Writes as write(2) does: a blocking write to a stream continues until all is written or an error occurs.
    pub async fn write(
        &self,
        task: &dyn VfsCaller,
        offset: Option<u64>,
        source: &mut dyn Source,
        flags: IoFlags,
    ) -> SysResult<usize> {
        let timeout = match self.ops().io() {
            Io::Stream(stream) if !flags.contains(IoFlags::NOWAIT) => stream.timeout(Events::OUT),
            Io::Content(content) => match self.try_write(task, offset, source, flags) {
                Err(EIO) => {
                    let start = offset.unwrap_or_else(|| self.position());
                    let count = content.retry_write(task, start, source).or_errno(EIO)?.await?;
                    if offset.is_none() {
                        self.position.store(start + count as u64, Relaxed);
                    }
                    return Ok(count);
                }
                result => return result,
            },
            _ => return self.try_write(task, offset, source, flags),
        };
        let mut written = 0;
        let attempt = || loop {
            let count = self.try_write(task, offset, source, flags)?;
            written += count;
            if count == 0 || source.remaining() == 0 {
                return Ok(());
            }
        };
        match self.when_ready(task, Events::WRITABLE, timeout, attempt).await {
            Err(error) if written == 0 => Err(error),
            _ => Ok(written),
        }
    }

    fn write_content(
        &self,
        task: &dyn VfsCaller,
        content: &dyn Content,
        offset: Option<u64>,
        source: &mut dyn Source,
        flags: IoFlags,
    ) -> SysResult<usize> {
        if flags.contains(IoFlags::NOAPPEND) && self.is_append_only() {
            return err(EPERM);
        }
        let open_flags = self.flags();
        let appends = flags.contains(IoFlags::APPEND)
            || open_flags.contains(OpenFlags::APPEND) && !flags.contains(IoFlags::NOAPPEND);
        let guard = offset.is_none().then(|| self.position_lock.lock());
        let start = offset.unwrap_or_else(|| self.position());
        check_span(start, source.remaining())?;
        let mut source = Capped { source, left: usize::MAX };
        let limit = task.limit(Resource::FileSize).soft;
        if limit < MAX_OFFSET && self.location.kind() == FileKind::Regular {
            source.left = limit.saturating_sub(if appends { content.size()? } else { start }) as usize;
            if source.left == 0 {
                return Err(metadata::over_limit(task));
            }
        }
        self.drop_set_id(task)?;
        let (count, end) = if let (None, Some(cursor)) = (offset, self.ops().as_cursor()) {
            (cursor.write(task, &mut source, appends)?, start)
        } else if appends {
            content.append(task, &mut source)?
        } else {
            content.write_at(task, start, &mut source).map(|count| (count, start + count as u64))?
        };
        if guard.is_some() {
            self.position.store(end, Relaxed);
        }
        drop(guard);
        // `O_SYNC` is up to the file system, which saw it at open.
        if flags.intersects(IoFlags::DSYNC | IoFlags::SYNC) {
            content.sync(!flags.contains(IoFlags::SYNC))?;
        }
        Ok(count)
    }

    /// Clears the setuid and setgid bits for a write. Skips the check if no file has gained such a bit since the last
    /// one.
    fn drop_set_id(&self, task: &dyn VfsCaller) -> SysResult<()> {
        let grants = task.vfs().set_id_grants.load(Relaxed);
        if self.set_id_checked.load(Relaxed) != grants && !task.credentials().has(Caps::FSETID) {
            metadata::drop_set_id(task, &self.location)?;
            self.set_id_checked.store(grants, Relaxed);
        }
        Ok(())
    }

    /// lseek(2)
    pub fn seek(&self, offset: i64, whence: u32) -> SysResult<u64> {
        if whence > SEEK_HOLE {
            return err(EINVAL);
        }
        let content = match self.ops().io() {
            Io::Content(content) => Some(content),
            Io::None if self.location.is_directory() => None,
            _ if self.is_seekable() || self.location.kind() == FileKind::Anonymous => return Ok(0),
            _ => return err(ESPIPE),
        };
        let _guard = self.position_lock.lock();
        self.recall();
        let position = match (whence, content) {
            (SEEK_SET, _) => u64::try_from(offset).ok(),
            (SEEK_CUR, _) => self.position().checked_add_signed(offset),
            (SEEK_END, Some(content)) => content.size()?.checked_add_signed(offset),
            (SEEK_DATA | SEEK_HOLE, Some(content)) => {
                Some(content.next_extent(offset.try_into().or_errno(ENXIO)?, whence == SEEK_HOLE)?)
            }
            _ => None,
        };
        let position = position.filter(|position| *position <= MAX_OFFSET).or_errno(EINVAL)?;
        match self.ops().as_cursor() {
            Some(cursor) => cursor.set_position(position)?,
            None => self.position.store(position, Relaxed),
        }
        Ok(position)
    }

    /// The contents, if it is a regular file.
    pub fn content(&self) -> Option<&dyn Content> {
        match self.ops().io() {
            Io::Content(content) if self.location.kind() == FileKind::Regular => Some(content),
            _ => None,
        }
    }

    /// ftruncate(2)
    pub fn truncate(&self, task: &dyn VfsCaller, size: u64) -> SysResult<()> {
        let content = self.content().filter(|_| self.flags().writable()).or_errno(EINVAL)?;
        if self.facts().contains(super::OpenFacts::NO_TRUNCATE) {
            return err(EACCES);
        }
        permission::forbid(&**self.location.inode(), InodeFlags::APPEND)?;
        metadata::check_growth(task, size, || content.size())?;
        self.drop_set_id(task)?;
        content.set_size(size)?;
        self.report(InotifyMask::MODIFY);
        Ok(())
    }

    /// fallocate(2), with a mode that is known to be valid.
    pub fn allocate(&self, task: &dyn VfsCaller, mode: u32, offset: u64, length: u64) -> SysResult<()> {
        if !self.flags().writable() {
            return err(EBADF);
        }
        let only_reserves = mode & !FALLOC_FL_KEEP_SIZE == 0;
        let forbidding = if only_reserves { InodeFlags::IMMUTABLE } else { InodeFlags::PROTECTING };
        permission::forbid(&**self.location.inode(), forbidding)?;
        let content =
            self.content().or_errno(if self.location.kind() == FileKind::Fifo { ESPIPE } else { ENODEV })?;
        let end = offset.checked_add(length).filter(|end| *end <= MAX_OFFSET).or_errno(EFBIG)?;
        if mode & FALLOC_FL_KEEP_SIZE == 0 {
            metadata::check_growth(task, end, || content.size())?;
        }
        self.drop_set_id(task)?;
        content.allocate(mode, offset, length)?;
        self.report(InotifyMask::MODIFY);
        Ok(())
    }

    /// fsync(2) and fdatasync(2)
    pub fn sync(&self, data_only: bool) -> SysResult<()> {
        match self.ops().io() {
            Io::Content(content) => content.sync(data_only),
            _ => self.location.inode().as_directory().or_errno(EINVAL)?.sync(),
        }
    }
}
