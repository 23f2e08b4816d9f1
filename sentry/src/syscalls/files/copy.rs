//! Copying from one file to another.

use super::non_negative;
use crate::kernel::prelude::*;
use crate::vfs::{self, File};
use abi::file::{FileKind, IoFlags, MAX_OFFSET, OpenFlags};
use abi::poll::Events;
use abi::raw::general::SEEK_SET;

/// The most that one call transfers.
const MAX_TRANSFER: usize = 0x7fff_f000;
const CHUNK_SIZE: usize = 128 << 10;

/// Copies from a seekable file. An error after some progress is a short count.
async fn transfer(
    task: &Task,
    from: (&File, u64),
    to: (&File, Option<u64>),
    length: usize,
) -> SysResult<usize> {
    let ((input, input_offset), (output, output_offset)) = (from, to);
    let length = length.min(MAX_TRANSFER);
    let mut buffer = vec![0; length.min(CHUNK_SIZE)];
    let mut done = 0;
    while done < length {
        let step = async {
            let wanted = buffer.len().min(length - done);
            let read = input.try_read(task, Some(input_offset + done as u64), &mut &mut buffer[..wanted])?;
            let (mut bytes, offset) = (&buffer[..read], output_offset.map(|offset| offset + done as u64));
            let written = if read == 0 {
                0
            } else if output.location.kind() != FileKind::Fifo {
                output.write(task, offset, &mut bytes, IoFlags::empty()).await?
            } else if done == 0 {
                // A pipe takes what it has room for, and is waited for only while that is nothing.
                let write = || output.try_write(task, None, &mut bytes, IoFlags::empty());
                output.when_ready(task, Events::WRITABLE, None, write).await?
            } else {
                output.try_write(task, None, &mut bytes, IoFlags::empty())?
            };
            Ok((written, written == wanted))
        };
        let (written, is_whole) = match step.await {
            Err(error) if done == 0 => return Err(error),
            result => result.unwrap_or((0, false)),
        };
        done += written;
        if !is_whole || task.is_interrupted() {
            break;
        }
    }
    task.count_read(done);
    task.count_write(done);
    Ok(done)
}

/// The offset that `pointer` holds, or else the file's position.
fn start_of(task: &Task, file: &File, pointer: UserPtr<i64>) -> SysResult<i64> {
    Ok(task.read_optional(pointer)?.unwrap_or(file.position() as i64))
}

fn finish_at(task: &Task, file: &File, pointer: UserPtr<i64>, end: u64) -> SysResult<()> {
    if pointer.is_null() {
        file.seek(end as i64, SEEK_SET).map(drop)
    } else {
        task.write(pointer, &(end as i64))
    }
}

pub async fn sendfile(
    task: &Task,
    to: Fd,
    from: Fd,
    offset: UserPtr<i64>,
    length: usize,
) -> SysResult<usize> {
    let input = task.files().get(from)?;
    let start = start_of(task, &input, offset)?;
    if !input.flags().readable() {
        return err(EBADF);
    }
    if !offset.is_null() && !input.is_seekable() {
        return err(ESPIPE);
    }
    let start = non_negative(start)?;
    let output = task.files().get(to).ok().filter(|file| file.flags().writable()).or_errno(EBADF)?;
    let appends = output.flags().contains(OpenFlags::APPEND) && output.location.kind() != FileKind::Fifo;
    if appends || !input.is_seekable() || input.location.is_directory() || length as u64 > MAX_OFFSET {
        return err(EINVAL);
    }
    // The offset is already past what was sent before the call was unwound.
    let restart = task.restart_block();
    let sent = transfer(
        task,
        (&input, start),
        (&output, None),
        length.min(MAX_TRANSFER).saturating_sub(restart.progress()),
    )
    .await;
    restart.add_progress(
        sent.and_then(|count| finish_at(task, &input, offset, start + count as u64).map(|()| count)),
    )
}

pub async fn copy_file_range(
    task: &Task,
    from: Fd,
    from_offset: UserPtr<i64>,
    to: Fd,
    to_offset: UserPtr<i64>,
    length: usize,
    flags: u32,
) -> SysResult<usize> {
    let (input, output) = (task.files().get(from)?, task.files().get(to)?);
    let (from, to) = (start_of(task, &input, from_offset)?, start_of(task, &output, to_offset)?);
    if flags == 0 && (input.location.is_directory() || output.location.is_directory()) {
        return err(EISDIR);
    }
    if flags != 0 || input.content().is_none() || output.content().is_none() {
        return err(EINVAL);
    }
    if !input.flags().readable() || !output.flags().writable() || output.flags().contains(OpenFlags::APPEND) {
        return err(EBADF);
    }
    let (source, target) = (vfs::attributes(&input.location)?, output.location.inode().id());
    if source.id.device != target.device {
        return err(EXDEV);
    }
    vfs::permission::forbid(&**output.location.inode(), abi::file::InodeFlags::IMMUTABLE)?;
    if [from, to].iter().any(|offset| (*offset as u64).checked_add(length as u64).is_none()) {
        return err(EOVERFLOW);
    }
    let (from, to) = (non_negative(from)?, non_negative(to)?);
    if to == MAX_OFFSET {
        return err(EFBIG);
    }
    let length = (length as u64).min(source.size.saturating_sub(from)).min(MAX_OFFSET - to);
    if source.id.is_same_file(target) && from.abs_diff(to) < length {
        return err(EINVAL);
    }
    let count = transfer(task, (&input, from), (&output, Some(to)), length as usize).await?;
    finish_at(task, &input, from_offset, from + count as u64)?;
    finish_at(task, &output, to_offset, to + count as u64).map(|()| count)
}
