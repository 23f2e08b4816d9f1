//! Buffered reads and writes of a tar stream on a non-blocking descriptor of the host's.

use super::Outcome;
use crate::archive::{BLOCK, Decoded, Decoder, Entry, Malformed};
use crate::prelude::*;
use crate::sandbox::files::{CHUNK_SIZE, when_ready, yield_now};
use abi::poll::Events;
use std::os::fd::OwnedFd;

const TRUNCATED: Malformed = Malformed("the archive ends too soon");

pub struct Output {
    fd: OwnedFd,
    buffer: Vec<u8>,
    total: u64,
}

impl Output {
    pub fn new(fd: OwnedFd) -> Self {
        Self { fd, buffer: Vec::new(), total: 0 }
    }

    pub async fn write(&mut self, bytes: &[u8]) -> SysResult<()> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= CHUNK_SIZE {
            self.flush().await?;
        }
        Ok(())
    }

    /// Returns how many bytes have been written in all.
    pub async fn flush(&mut self) -> SysResult<u64> {
        let mut rest = &self.buffer[..];
        while !rest.is_empty() {
            rest = &rest[when_ready(&self.fd, Events::OUT, || rustix::io::write(&self.fd, rest)).await?..];
        }
        self.total += self.buffer.len() as u64;
        self.buffer.clear();
        yield_now().await;
        Ok(self.total)
    }
}

pub struct Input {
    fd: OwnedFd,
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
    total: u64,
}

impl Input {
    pub fn new(fd: OwnedFd) -> Self {
        Self { fd, buffer: vec![0; CHUNK_SIZE], unread: 0..0, total: 0 }
    }

    async fn is_at_end(&mut self) -> SysResult<bool> {
        if self.unread.is_empty() {
            yield_now().await;
            let count =
                when_ready(&self.fd, Events::IN, || rustix::io::read(&self.fd, &mut self.buffer[..])).await?;
            (self.unread, self.total) = (0..count, self.total + count as u64);
        }
        Ok(self.unread.is_empty())
    }

    /// At least one byte, and at most `limit`.
    pub async fn read(&mut self, limit: u64) -> Outcome<&[u8]> {
        if self.is_at_end().await? {
            return Err(TRUNCATED.into());
        }
        let (start, count) = (self.unread.start, limit.min(self.unread.len() as u64) as usize);
        self.unread.start += count;
        Ok(&self.buffer[start..start + count])
    }

    pub async fn read_exact(&mut self, mut room: &mut [u8]) -> Outcome {
        while !room.is_empty() {
            let bytes = self.read(room.len() as u64).await?;
            let (filled, rest) = room.split_at_mut(bytes.len());
            filled.copy_from_slice(bytes);
            room = rest;
        }
        Ok(())
    }

    /// The data and padding of the entry before must have been read.
    pub async fn next_entry(&mut self) -> Outcome<Option<Entry>> {
        let (mut decoder, mut block) = (Decoder::default(), [0; BLOCK]);
        while !self.is_at_end().await? {
            self.read_exact(&mut block).await?;
            match decoder.header(&block)? {
                Decoded::End => break,
                Decoded::Entry(entry) => return Ok(Some(entry)),
                Decoded::Extension(size) => {
                    let mut data = vec![0; size];
                    self.read_exact(&mut data).await?;
                    decoder.extend(&data)?;
                }
            }
        }
        Ok(decoder.finish().map(|()| None)?)
    }

    /// Skips what follows the archive's end, and returns how many bytes have been read in all.
    pub async fn finish(mut self) -> SysResult<u64> {
        while !self.is_at_end().await? {
            self.unread = 0..0;
        }
        Ok(self.total)
    }
}
