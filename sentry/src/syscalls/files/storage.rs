//! Syscalls that allocate a file's space or flush it to disk.

use super::{locate, non_negative};
use crate::fd;
use crate::fs::tmpfs::MemoryFile;
use crate::kernel::prelude::*;
use crate::vfs::metadata;
use abi::file::FileKind;
use abi::memory::{PAGE_SIZE, page_down, page_up};
use abi::raw::general::*;

const SYNC_FILE_RANGE_WAIT_AFTER: u32 = 4;
const SYNC_FILE_RANGE_FLAGS: u32 = 7;

pub async fn truncate(task: &Task, path: UserPath, size: i64) -> SysResult<()> {
    let (size, location, leases) = (non_negative(size)?, locate(task, path)?, &task.kernel.vfs.leases);
    if leases.exist() && location.check_access(task, crate::vfs::Access::WRITE).is_ok() {
        leases.break_for(task, &location, true, true).await?;
    }
    metadata::truncate(task, &location, size)
}

pub fn ftruncate(task: &Task, fd: Fd, size: i64) -> SysResult<()> {
    let size = non_negative(size)?;
    task.files().get(fd)?.truncate(task, size)
}

pub fn fallocate(task: &Task, fd: Fd, mode: u32, offset: i64, length: i64) -> SysResult<()> {
    let file = task.files().get(fd)?;
    if offset < 0 || length <= 0 {
        return err(EINVAL);
    }
    match (mode & !FALLOC_FL_KEEP_SIZE, mode & FALLOC_FL_KEEP_SIZE != 0) {
        (0 | FALLOC_FL_UNSHARE_RANGE | FALLOC_FL_ZERO_RANGE, _)
        | (FALLOC_FL_PUNCH_HOLE, true)
        | (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE, false) => {
            file.allocate(task, mode, offset as u64, length as u64)
        }
        _ => err(EOPNOTSUPP),
    }
}

pub fn fsync(task: &Task, fd: Fd) -> SysResult<()> {
    task.files().get(fd)?.sync(false)
}

pub fn fdatasync(task: &Task, fd: Fd) -> SysResult<()> {
    task.files().get(fd)?.sync(true)
}

pub fn sync_file_range(task: &Task, fd: Fd, offset: i64, length: i64, flags: u32) -> SysResult<()> {
    let file = task.files().get(fd)?;
    if flags & !SYNC_FILE_RANGE_FLAGS != 0 || offset < 0 || length < 0 || offset.checked_add(length).is_none()
    {
        return err(EINVAL);
    }
    if !matches!(file.location.kind(), FileKind::Regular | FileKind::Directory) {
        return err(ESPIPE);
    }
    // The host starts writing back by itself.
    if flags & SYNC_FILE_RANGE_WAIT_AFTER != 0 { file.sync(true) } else { Ok(()) }
}

/// The caller's streams are in no mount.
pub fn sync(task: &Task) -> SysResult<()> {
    task.kernel.host_files.sync();
    let open = task.files().list().into_iter().map(|(_, file, _)| file);
    open.filter(|file| fd::is_host_file(file)).for_each(|file| _ = file.sync(false));
    Ok(())
}

pub fn syncfs(task: &Task, fd: Fd) -> SysResult<()> {
    let file = task.files().get(fd)?;
    if fd::is_host_file(&file) {
        task.kernel.host_files.sync();
        return file.sync(false);
    }
    file.location.mount().fs().sync()
}

/// Advice may be ignored, and the page cache is the host's.
pub fn fadvise(task: &Task, fd: Fd, _offset: i64, length: i64, advice: u32) -> SysResult<()> {
    if task.files().get(fd)?.location.kind() == FileKind::Fifo {
        return err(ESPIPE);
    }
    if length < 0 || advice > POSIX_FADV_NOREUSE { err(EINVAL) } else { Ok(()) }
}

pub fn readahead(task: &Task, fd: Fd, _offset: i64, length: i64) -> SysResult<()> {
    let file = task.files().get(fd)?;
    if !file.flags().readable() {
        return err(EBADF);
    }
    if file.content().is_none() || length < 0 { err(EINVAL) } else { Ok(()) }
}

/// The pages of a file in memory are all in the cache, and are never dirty or evicted.
pub fn cachestat(
    task: &Task,
    fd: Fd,
    range: UserPtr<[u64; 2]>,
    out: UserPtr<[u64; 5]>,
    flags: u32,
) -> SysResult<()> {
    let (file, [offset, length]) = (task.files().get(fd)?, task.read(range)?);
    let content = file
        .content()
        .filter(|_| file.location.mount().fs().is_stored() || file.downcast::<MemoryFile>().is_some());
    if content.is_some() && file.downcast::<MemoryFile>().is_none() {
        return Err(unsupported("cachestat of a file that the host caches", EOPNOTSUPP));
    }
    if flags != 0 {
        return err(EINVAL);
    }
    let end = if length == 0 { u64::MAX } else { offset.saturating_add(length) };
    let (mut next, mut pages) = (page_down(offset), 0);
    while let Some((content, start)) = content.and_then(|it| Some((it, it.next_extent(next, false).ok()?)))
        && page_down(start) < end
    {
        next = page_up(content.next_extent(start, true)?.clamp(start + 1, end.max(start + 1)))
            .or_errno(EOVERFLOW)?;
        pages += (next - page_down(start)) / PAGE_SIZE;
    }
    task.write(out, &[pages, 0, 0, 0, 0])
}
