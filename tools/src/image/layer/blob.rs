//! A layer's blob: the contents of its files in the tar's order, each from a block boundary and padded with zeros.

use crate::image::limits;
use abi::erofs::BLOCK_SIZE;
use anyhow::{Result, ensure};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Says where each file starts. No offset is stored, so whoever reads a layer's headers works them out with this.
#[derive(Default)]
pub struct Placement {
    pub end: u64,
}

impl Placement {
    pub fn place(&mut self, size: u64) -> Result<u64> {
        let start = self.end;
        self.end += size.next_multiple_of(BLOCK_SIZE);
        ensure!(self.end <= limits::LAYER_SIZE, "its files have more than {} GiB", limits::LAYER_SIZE >> 30);
        Ok(start)
    }
}

/// Gathers writes at rising offsets into large ones, and leaves long runs of zeros as holes.
pub struct Writer<'a> {
    file: &'a File,
    buffer: Vec<u8>,
    /// The offset of `buffer`.
    start: u64,
}

const WRITE_SIZE: usize = 1 << 20;
const HOLE_SIZE: usize = 64 << 10;
static HOLE: [u8; BLOCK_SIZE as usize] = [0; _];

impl<'a> Writer<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file, buffer: Vec::new(), start: 0 }
    }

    pub fn write_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        if bytes.len() >= HOLE_SIZE && bytes.chunks(HOLE.len()).all(|chunk| HOLE.starts_with(chunk)) {
            return Ok(());
        }
        let gap = (offset - self.start) as usize - self.buffer.len();
        if gap > HOLE.len() || self.buffer.len() >= WRITE_SIZE {
            self.flush()?;
            self.start = offset;
        } else {
            self.buffer.extend_from_slice(&HOLE[..gap]);
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.buffer, self.start).map(|()| self.buffer.clear())
    }

    pub fn finish(mut self, size: u64) -> io::Result<()> {
        self.flush()?;
        self.file.set_len(size)
    }
}
