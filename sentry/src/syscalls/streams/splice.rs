//! splice(2), tee(2) and vmsplice(2).

use crate::caller::UserBuffer;
use crate::fd::splice::{self, End, is_pipe};
use crate::kernel::prelude::*;
use crate::vfs::{File, Io};
use abi::file::{FileKind, OpenFlags};
use abi::raw::general::{SPLICE_F_GIFT, SPLICE_F_MORE, SPLICE_F_MOVE, SPLICE_F_NONBLOCK};

/// Whether the flags forbid waiting for a pipe. The others are hints.
fn is_nonblocking(flags: u32) -> SysResult<bool> {
    match flags & !(SPLICE_F_MOVE | SPLICE_F_MORE | SPLICE_F_GIFT) {
        0 => Ok(false),
        SPLICE_F_NONBLOCK => Ok(true),
        _ => err(EINVAL),
    }
}

fn check_directions(from: &File, to: &File) -> SysResult<()> {
    if from.flags().readable() && to.flags().writable() { Ok(()) } else { err(EBADF) }
}

fn end(file: &File, offset: Option<u64>) -> SysResult<End<'_>> {
    let has_bytes = !matches!(file.ops().io(), Io::None) && file.location.kind() != FileKind::Anonymous;
    if has_bytes && (offset.is_none() || file.is_seekable()) { Ok(End { file, offset }) } else { err(EINVAL) }
}

pub async fn splice(
    task: &Task,
    from: Fd,
    from_offset: UserPtr<u64>,
    to: Fd,
    to_offset: UserPtr<u64>,
    limit: usize,
    flags: u32,
) -> SysResult<usize> {
    if limit == 0 {
        return Ok(0);
    }
    let (nonblocking, from, to) = (is_nonblocking(flags)?, task.files().get(from)?, task.files().get(to)?);
    if is_pipe(&from) && !from_offset.is_null() || is_pipe(&to) && !to_offset.is_null() {
        return err(ESPIPE);
    }
    let offsets = [task.read_optional(from_offset)?, task.read_optional(to_offset)?];
    check_directions(&from, &to)?;
    if !is_pipe(&to) && (!is_pipe(&from) || to.flags().contains(OpenFlags::APPEND)) {
        return err(EINVAL);
    }
    let count =
        splice::splice(task, end(&from, offsets[0])?, end(&to, offsets[1])?, limit, nonblocking).await?;
    for (pointer, offset) in [from_offset, to_offset].into_iter().zip(offsets) {
        if let Some(offset) = offset {
            task.write(pointer, &offset.wrapping_add(count as u64))?;
        }
    }
    Ok(count)
}

pub async fn tee(task: &Task, from: Fd, to: Fd, limit: usize, flags: u32) -> SysResult<usize> {
    let nonblocking = is_nonblocking(flags)?;
    if limit == 0 {
        return Ok(0);
    }
    let (from, to) = (task.files().get(from)?, task.files().get(to)?);
    check_directions(&from, &to)?;
    splice::tee(task, &from, &to, limit, nonblocking).await
}

pub async fn vmsplice(task: &Task, fd: Fd, vectors: UserAddr, count: usize, flags: u32) -> SysResult<usize> {
    let (nonblocking, file) = (is_nonblocking(flags)?, task.files().get(fd)?);
    splice::vmsplice(task, &file, UserBuffer::vectored(task, vectors, count)?, nonblocking).await
}
