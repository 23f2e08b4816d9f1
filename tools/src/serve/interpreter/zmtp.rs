//! The part of ZeroMQ's wire protocol, ZMTP 3.0, that a client of one Jupyter kernel needs. The peer is a guest.

use bytes::{Buf, Bytes, BytesMut};
use std::io::{Error, ErrorKind, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

/// Of all the frames of a message.
pub const MAX_MESSAGE: usize = 32 << 20;
const MAX_FRAMES: usize = 256;
const READ_SIZE: usize = 16 << 10;
const GREETING_SIZE: usize = 64;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

pub struct Socket {
    stream: UnixStream,
    received: BytesMut,
    /// The start of the next message.
    frames: Vec<Bytes>,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, message.into())
}

fn put_frame(output: &mut Vec<u8>, flags: u8, body: &[u8]) {
    match u8::try_from(body.len()) {
        Ok(size) => output.extend([flags, size]),
        Err(_) => output.extend([flags | LONG].into_iter().chain((body.len() as u64).to_be_bytes())),
    }
    output.extend(body);
}

impl Socket {
    /// `kind` is the socket's type, such as `DEALER`. The mechanism is `NULL`.
    pub async fn open(mut stream: UnixStream, kind: &str) -> Result<Self> {
        let mut greeting = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL".to_vec();
        greeting.resize(GREETING_SIZE, 0);
        stream.write_all(&greeting).await?;
        stream.read_exact(&mut greeting).await?;
        if greeting[0] != 0xff || greeting[10] < 3 || !greeting[12..].starts_with(b"NULL\0") {
            return Err(invalid("it does not speak ZMTP 3"));
        }
        let (mut ready, size) = (Vec::new(), (kind.len() as u32).to_be_bytes());
        put_frame(&mut ready, COMMAND, &[b"\x05READY\x0bSocket-Type", &size[..], kind.as_bytes()].concat());
        stream.write_all(&ready).await?;
        let mut socket = Self { stream, received: BytesMut::new(), frames: Vec::new() };
        match socket.frame().await? {
            (flags, body) if flags & COMMAND != 0 && body.starts_with(b"\x05READY") => Ok(socket),
            _ => Err(invalid("it has refused the connection")),
        }
    }

    /// For a `SUB` socket: asks for every topic.
    pub async fn subscribe(&mut self) -> Result<()> {
        self.send(&[b"\x01"]).await
    }

    pub async fn send(&mut self, frames: &[&[u8]]) -> Result<()> {
        let mut bytes = Vec::new();
        for (number, frame) in (1..).zip(frames) {
            put_frame(&mut bytes, if number < frames.len() { MORE } else { 0 }, frame);
        }
        self.stream.write_all(&bytes).await
    }

    async fn frame(&mut self) -> Result<(u8, Bytes)> {
        let room = MAX_MESSAGE - self.frames.iter().map(Bytes::len).sum::<usize>();
        loop {
            let head = match &self.received[..] {
                [flags, size, ..] if flags & LONG == 0 => Some((*flags, 2, u64::from(*size))),
                [flags, rest @ ..] => rest.first_chunk().map(|size| (*flags, 9, u64::from_be_bytes(*size))),
                [] => None,
            };
            if let Some((flags, start, size)) = head {
                if size > room as u64 || self.frames.len() == MAX_FRAMES {
                    return Err(invalid(format!("a message is larger than {} MiB", MAX_MESSAGE >> 20)));
                } else if self.received.len() >= start + size as usize {
                    self.received.advance(start);
                    return Ok((flags, self.received.split_to(size as usize).freeze()));
                }
            }
            self.received.reserve(READ_SIZE);
            if self.stream.read_buf(&mut self.received).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Nothing is lost if the future is dropped.
    pub async fn receive(&mut self) -> Result<Vec<Bytes>> {
        loop {
            let (flags, body) = self.frame().await?;
            if flags & COMMAND == 0 {
                self.frames.push(body);
                if flags & MORE == 0 {
                    return Ok(std::mem::take(&mut self.frames));
                }
            } else if !self.frames.is_empty() {
                // The frames that are kept would hold on to its memory, uncounted.
                return Err(invalid("a command is inside a message"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_message_arrives_whole_unless_it_is_too_large() {
        let (near, far) = UnixStream::pair().unwrap();
        let (mut near, mut far) =
            tokio::try_join!(Socket::open(near, "DEALER"), Socket::open(far, "ROUTER")).unwrap();
        let frames: [&[u8]; 3] = [b"", &[7; 256], b"last"];
        far.send(&frames).await.unwrap();
        assert_eq!(near.receive().await.unwrap(), frames);
        far.stream.write_all(b"\x02\xff\xff\xff\xff\xff\xff\xff\xff").await.unwrap();
        assert_eq!(near.receive().await.unwrap_err().kind(), ErrorKind::InvalidData);
    }

    #[tokio::test]
    async fn a_command_inside_a_message_is_refused() {
        let (near, far) = UnixStream::pair().unwrap();
        let (mut near, mut far) =
            tokio::try_join!(Socket::open(near, "DEALER"), Socket::open(far, "ROUTER")).unwrap();
        far.stream.write_all(&[MORE, 1, 0, COMMAND, 1, 0, 0, 0]).await.unwrap();
        assert_eq!(near.receive().await.unwrap_err().kind(), ErrorKind::InvalidData);
    }
}
