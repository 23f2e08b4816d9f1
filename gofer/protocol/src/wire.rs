//! Framed messages, with descriptors, between processes that do not trust each other.

use abi::errno::*;
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The size of the length that starts a frame.
pub const HEADER: usize = 4;
const MAX_MESSAGE: usize = 16 << 20;
pub const MAX_DESCRIPTORS: usize = 32;

/// The two ends of a connection for `send` and `receive`.
pub fn pair() -> SysResult<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

/// Replaces the contents of `buffer` with a frame.
pub fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) -> SysResult<()> {
    buffer.clear();
    buffer.extend([0; HEADER]);
    postcard::to_io(message, &mut *buffer).map_err(|_| EPROTO)?;
    let length = buffer.len() - HEADER;
    if length > MAX_MESSAGE {
        return Err(E2BIG);
    }
    buffer[..HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(())
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> SysResult<T> {
    postcard::from_bytes(body).map_err(|_| EPROTO)
}

/// Takes the first frame from `frames`, if it is whole.
pub fn take_frame<T: DeserializeOwned>(frames: &mut &[u8]) -> Option<T> {
    let (header, rest) = frames.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(body_length(*header).ok()?)?;
    decode(body).ok().inspect(|_| *frames = rest)
}

pub fn body_length(header: [u8; HEADER]) -> SysResult<usize> {
    Some(u32::from_le_bytes(header) as usize).filter(|length| *length <= MAX_MESSAGE).ok_or(EPROTO)
}

pub fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> SysResult<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| rustix::io::write(fd, bytes))?..];
    }
    Ok(())
}

/// `EPIPE` if the other end has gone.
pub fn read_exact(fd: BorrowedFd<'_>, mut bytes: &mut [u8]) -> SysResult<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::read(fd, &mut *bytes))? {
            0 => return Err(EPIPE),
            count => bytes = &mut bytes[count..],
        }
    }
    Ok(())
}

/// Sends at least one byte, and says how many.
pub fn send_bytes(socket: BorrowedFd<'_>, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> SysResult<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(ETOOMANYREFS);
    }
    let bytes = [IoSlice::new(bytes)];
    Ok(retry_on_intr(|| rustix::net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL))?)
}

/// Reads once, and says how much. Descriptors for which this process has no room are lost.
pub fn receive_some(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> SysResult<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok((received.bytes, fds))
}

/// Like `receive_some`, but fills `bytes`.
pub fn receive_bytes(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> SysResult<Vec<OwnedFd>> {
    let (count, fds) = receive_some(socket, bytes)?;
    read_exact(socket, &mut bytes[count..])?;
    Ok(fds)
}

pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> SysResult<()> {
    let mut frame = Vec::new();
    encode(message, &mut frame)?;
    let sent = send_bytes(socket.as_fd(), &frame, fds)?;
    write_all(socket.as_fd(), &frame[sent..])
}

/// Waits for a message. `EPROTO` if it is malformed.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> SysResult<(T, Vec<OwnedFd>)> {
    let mut header = [0; HEADER];
    let fds = receive_bytes(socket.as_fd(), &mut header)?;
    let mut body = vec![0; body_length(header)?];
    read_exact(socket.as_fd(), &mut body)?;
    Ok((decode(&body)?, fds))
}
