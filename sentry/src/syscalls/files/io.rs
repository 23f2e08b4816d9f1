//! The read and write families, and lseek(2).

use super::non_negative;
use crate::base::{Sink, Source};
use crate::caller::UserBuffer;
use crate::kernel::prelude::*;
use crate::vfs::File;
use abi::file::{IoFlags, OpenFlags};

/// How a call names its memory: an address and a length, or an `iovec` array and its count.
enum Memory {
    Plain(UserAddr, usize),
    Vectors(UserAddr, usize),
}

use Memory::{Plain, Vectors};

const NONE: IoFlags = IoFlags::empty();

/// Checks the operands in Linux's order. There is no buffer for vectors that hold nothing: no file is asked then.
fn prepare(
    task: &Task,
    fd: Fd,
    memory: Memory,
    offset: Option<u64>,
    flags: IoFlags,
    is_permitted: fn(OpenFlags) -> bool,
) -> SysResult<(Arc<File>, Option<UserBuffer<'_>>)> {
    let file = task.files().get(fd)?;
    if offset.is_some() && !file.is_seekable() {
        return err(ESPIPE);
    }
    if !is_permitted(file.flags()) {
        return err(EBADF);
    }
    let buffer = match memory {
        Plain(address, length) => Some(UserBuffer::new(task, address, length)?),
        Vectors(address, count) => {
            Some(UserBuffer::vectored(task, address, count)?).filter(|it| it.free_space() > 0)
        }
    };
    if !IoFlags::all().contains(flags) {
        return err(EOPNOTSUPP);
    }
    if flags.contains(IoFlags::APPEND | IoFlags::NOAPPEND) { err(EINVAL) } else { Ok((file, buffer)) }
}

async fn read_into(
    task: &Task,
    fd: Fd,
    memory: Memory,
    offset: Option<u64>,
    flags: IoFlags,
) -> SysResult<usize> {
    let (file, Some(mut buffer)) = prepare(task, fd, memory, offset, flags, OpenFlags::readable)? else {
        return Ok(0);
    };
    file.read(task, offset, &mut buffer, flags).await.inspect(|count| task.count_read(*count))
}

async fn write_from(
    task: &Task,
    fd: Fd,
    memory: Memory,
    offset: Option<u64>,
    flags: IoFlags,
) -> SysResult<usize> {
    let (file, Some(mut buffer)) = prepare(task, fd, memory, offset, flags, OpenFlags::writable)? else {
        return Ok(0);
    };
    let restart = task.restart_block();
    buffer.advance(restart.progress());
    restart
        .add_progress(file.write(task, offset, &mut buffer, flags).await)
        .inspect(|count| task.count_write(*count))
}

/// -1 means the file's position.
fn optional_offset(offset: i64) -> SysResult<Option<u64>> {
    if offset == -1 { Ok(None) } else { non_negative(offset).map(Some) }
}

pub async fn read(task: &Task, fd: Fd, buffer: UserAddr, length: usize) -> SysResult<usize> {
    read_into(task, fd, Plain(buffer, length), None, NONE).await
}

pub async fn pread(task: &Task, fd: Fd, buffer: UserAddr, length: usize, offset: i64) -> SysResult<usize> {
    read_into(task, fd, Plain(buffer, length), Some(non_negative(offset)?), NONE).await
}

pub async fn readv(task: &Task, fd: Fd, vectors: UserAddr, count: usize) -> SysResult<usize> {
    read_into(task, fd, Vectors(vectors, count), None, NONE).await
}

pub async fn preadv(task: &Task, fd: Fd, vectors: UserAddr, count: usize, offset: i64) -> SysResult<usize> {
    read_into(task, fd, Vectors(vectors, count), Some(non_negative(offset)?), NONE).await
}

pub async fn preadv2(
    task: &Task,
    fd: Fd,
    vectors: UserAddr,
    count: usize,
    offset: i64,
    _high_half: u64,
    flags: IoFlags,
) -> SysResult<usize> {
    read_into(task, fd, Vectors(vectors, count), optional_offset(offset)?, flags).await
}

pub async fn write(task: &Task, fd: Fd, buffer: UserAddr, length: usize) -> SysResult<usize> {
    write_from(task, fd, Plain(buffer, length), None, NONE).await
}

pub async fn pwrite(task: &Task, fd: Fd, buffer: UserAddr, length: usize, offset: i64) -> SysResult<usize> {
    write_from(task, fd, Plain(buffer, length), Some(non_negative(offset)?), NONE).await
}

pub async fn writev(task: &Task, fd: Fd, vectors: UserAddr, count: usize) -> SysResult<usize> {
    write_from(task, fd, Vectors(vectors, count), None, NONE).await
}

pub async fn pwritev(task: &Task, fd: Fd, vectors: UserAddr, count: usize, offset: i64) -> SysResult<usize> {
    write_from(task, fd, Vectors(vectors, count), Some(non_negative(offset)?), NONE).await
}

pub async fn pwritev2(
    task: &Task,
    fd: Fd,
    vectors: UserAddr,
    count: usize,
    offset: i64,
    _high_half: u64,
    flags: IoFlags,
) -> SysResult<usize> {
    write_from(task, fd, Vectors(vectors, count), optional_offset(offset)?, flags).await
}

pub fn lseek(task: &Task, fd: Fd, offset: i64, whence: u32) -> SysResult<u64> {
    task.files().get(fd)?.seek(offset, whence)
}
