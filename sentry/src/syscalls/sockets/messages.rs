//! Sending and receiving.

use super::{read_address, report_address, write_address};
use crate::caller::UserBuffer;
use crate::kernel::prelude::*;
use crate::net::control::{Ancillary, MAX_CONTROL};
use crate::net::{Outgoing, SocketFile};
use abi::socket::{BatchHeader, MAX_ADDRESS, MessageFlags, MessageHeader};
use abi::time::Timespec;
use platform::runtime::Instant;
use std::mem::offset_of;

/// `UIO_MAXIOV`: the most segments in a message, and messages in a batch.
const MAX_PARTS: usize = 1024;

pub async fn sendto(
    task: &Task,
    fd: Fd,
    data: UserAddr,
    length: usize,
    flags: MessageFlags,
    address: UserAddr,
    address_length: i32,
) -> SysResult<usize> {
    let mut data = UserBuffer::new(task, data, length.min(i32::MAX as usize))?;
    let file = task.files().get(fd)?;
    let (open, flags) = (SocketFile::of(&file)?, SocketFile::flags_for(&file, flags));
    let to = read_address(task, address, if address.is_null() { 0 } else { address_length })?;
    let to = Some(&to[..]).filter(|to| !to.is_empty());
    open.send(task, Outgoing { data: &mut data, to, ancillary: Ancillary::default(), flags }).await
}

pub async fn recvfrom(
    task: &Task,
    fd: Fd,
    data: UserAddr,
    length: usize,
    flags: MessageFlags,
    address: UserAddr,
    address_length: UserPtr<i32>,
) -> SysResult<usize> {
    let mut data = UserBuffer::new(task, data, length.min(i32::MAX as usize))?;
    let file = task.files().get(fd)?;
    let received =
        SocketFile::of(&file)?.receive(task, &mut data, SocketFile::flags_for(&file, flags)).await?;
    if !address.is_null() {
        report_address(task, &received.from, address, address_length)?;
    }
    Ok(received.count)
}

fn check_flags(flags: MessageFlags) -> SysResult<MessageFlags> {
    if flags.contains(MessageFlags::CMSG_COMPAT) { err(EINVAL) } else { Ok(flags) }
}

/// The header, with the length of its address made usable, and the data that it describes.
fn read_header(task: &Task, pointer: UserPtr<MessageHeader>) -> SysResult<(MessageHeader, UserBuffer<'_>)> {
    let mut header = task.read(pointer)?;
    header.address_length =
        if header.address.is_null() { 0 } else { header.address_length.min(MAX_ADDRESS as i32) };
    if header.address_length < 0 {
        return err(EINVAL);
    }
    if header.vector_count > MAX_PARTS as u64 {
        return err(EMSGSIZE);
    }
    Ok((header, UserBuffer::vectored(task, header.vectors, header.vector_count as usize)?))
}

/// Returns the count, and whether that was all.
async fn send_one(
    task: &Task,
    open: &SocketFile,
    header: UserPtr<MessageHeader>,
    flags: MessageFlags,
) -> SysResult<(usize, bool)> {
    let (header, mut data) = read_header(task, header)?;
    let to = read_address(task, header.address, header.address_length)?;
    if header.control_length > MAX_CONTROL as u64 {
        return err(ENOBUFS);
    }
    let ancillary =
        Ancillary::parse(task, &task.read_array(header.control.cast(), header.control_length as usize)?)?;
    let to = Some(&to[..]).filter(|to| !to.is_empty());
    let count = open.send(task, Outgoing { data: &mut data, to, ancillary, flags }).await?;
    Ok((count, crate::base::Source::remaining(&data) == 0))
}

pub async fn sendmsg(
    task: &Task,
    fd: Fd,
    header: UserPtr<MessageHeader>,
    flags: MessageFlags,
) -> SysResult<usize> {
    let (flags, file) = (check_flags(flags)?, task.files().get(fd)?);
    Ok(send_one(task, SocketFile::of(&file)?, header, SocketFile::flags_for(&file, flags)).await?.0)
}

fn store_length(task: &Task, header: UserPtr<BatchHeader>, length: usize) -> SysResult<()> {
    task.write(header.addr().offset(offset_of!(BatchHeader, length))?.cast(), &(length as u32))
}

pub async fn sendmmsg(
    task: &Task,
    fd: Fd,
    batch: UserPtr<BatchHeader>,
    count: u32,
    flags: MessageFlags,
) -> SysResult<usize> {
    let (flags, file) = (check_flags(flags)?, task.files().get(fd)?);
    let (open, flags) = (SocketFile::of(&file)?, SocketFile::flags_for(&file, flags));
    let count = MAX_PARTS.min(count as usize);
    for index in task.restart_block().messages()..count {
        let header = batch.at(index)?;
        let sent = send_one(task, open, header.addr().cast(), flags).await;
        match sent.and_then(|(length, is_whole)| store_length(task, header, length).and(Ok(is_whole))) {
            Ok(true) => {}
            Ok(false) => return Ok(index + 1),
            Err(error) if task.restart_block().is_unwound() => {
                task.restart_block().set_messages(index);
                return Err(error);
            }
            Err(error) => return if index == 0 { Err(error) } else { Ok(index) },
        }
    }
    Ok(count)
}

async fn receive_one(
    task: &Task,
    open: &SocketFile,
    pointer: UserPtr<MessageHeader>,
    flags: MessageFlags,
) -> SysResult<usize> {
    let (header, mut data) = read_header(task, pointer)?;
    let received = open.receive(task, &mut data, flags).await?;
    let room = if header.control.is_null() { 0 } else { header.control_length as usize };
    let control = received.ancillary.deliver(task, room, flags, |key| super::setup::open_pidfd(task, key));
    let mut result_flags = received.flags | flags & MessageFlags::CMSG_CLOEXEC;
    result_flags.set(MessageFlags::CTRUNC, control.is_cut);
    task.write_bytes(header.control, &control.bytes)?;
    let mut answer =
        MessageHeader { control_length: control.bytes.len() as u64, flags: result_flags.bits(), ..header };
    if !header.address.is_null() {
        answer.address_length = write_address(task, &received.from, header.address, header.address_length)?;
    }
    task.write(pointer, &answer)?;
    Ok(received.count)
}

pub async fn recvmsg(
    task: &Task,
    fd: Fd,
    header: UserPtr<MessageHeader>,
    flags: MessageFlags,
) -> SysResult<usize> {
    let (flags, file) = (check_flags(flags)?, task.files().get(fd)?);
    receive_one(task, SocketFile::of(&file)?, header, SocketFile::flags_for(&file, flags)).await
}

/// As in Linux, the timeout is looked at only after each message.
pub async fn recvmmsg(
    task: &Task,
    fd: Fd,
    batch: UserPtr<BatchHeader>,
    count: u32,
    flags: MessageFlags,
    timeout: UserPtr<Timespec>,
) -> SysResult<usize> {
    let flags = check_flags(flags)?;
    let deadline = task.read_optional(timeout)?.map(Timespec::to_duration).transpose()?.map(Instant::after);
    let file = task.files().get(fd)?;
    let (open, mut flags) = (SocketFile::of(&file)?, SocketFile::flags_for(&file, flags));
    if !flags.contains(MessageFlags::ERRQUEUE) {
        open.socket.common().take_error()?;
    }
    let mut done = task.restart_block().messages();
    while done < count as usize {
        let header = batch.at(done)?;
        let received = receive_one(task, open, header.addr().cast(), flags).await;
        match received.and_then(|length| store_length(task, header, length)) {
            Ok(()) => done += 1,
            Err(error) if task.restart_block().is_unwound() => {
                task.restart_block().set_messages(done);
                deadline.map(|deadline| task.write(timeout, &deadline.remaining().into())).transpose()?;
                return Err(error);
            }
            Err(error) if done == 0 => return Err(error),
            Err(EAGAIN | EINTR | ERESTARTSYS) => break,
            Err(error) => {
                open.socket.common().set_error(error);
                break;
            }
        }
        if flags.contains(MessageFlags::WAITFORONE) {
            flags |= MessageFlags::DONTWAIT;
        }
        if deadline.is_some_and(|deadline| deadline.remaining().is_zero()) {
            break;
        }
    }
    if let Some(deadline) = deadline {
        task.write(timeout, &deadline.remaining().into())?;
    }
    Ok(done)
}
