//! Recognises gzip and zstd by their first bytes, as Docker does, and decompresses them within a limit.

use crate::image::limits;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::io::{BufReader, Read, Write};

pub const MAGIC_SIZE: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    pub fn detect(start: &[u8]) -> Result<Option<Self>> {
        Ok(match start {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            // The second is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => bail!("xz is not supported: use gzip or zstd"),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => {
                bail!("bzip2 is not supported: use gzip or zstd")
            }
            _ => None,
        })
    }
}

struct Counting<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Counting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.set(self.1.get() + *count as u64))
    }
}

/// `expansion` is what is left of `limits::expansion`.
pub fn decompress(
    format: Compression,
    input: impl Read,
    mut output: impl Write,
    expansion: u64,
) -> Result<()> {
    let consumed = Cell::new(0);
    let input = BufReader::with_capacity(128 << 10, Counting(input, &consumed));
    let mut decoder: Box<dyn Read> = match format {
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(input)?;
            decoder.window_log_max(limits::ZSTD_WINDOW_BITS)?;
            Box::new(decoder)
        }
    };
    let (mut buffer, mut produced) = (vec![0; super::BUFFER_SIZE], 0);
    loop {
        let count = decoder.read(&mut buffer).context("cannot decompress it")?;
        if count == 0 {
            return Ok(());
        }
        produced += count as u64;
        ensure!(produced <= limits::LAYER_SIZE, "it is larger than {} GiB", limits::LAYER_SIZE >> 30);
        ensure!(
            produced <= consumed.get() * limits::RATIO + expansion,
            "it expands to more than {} times its size, as a bomb does ({} raises the limit)",
            limits::RATIO,
            limits::EXPANSION_VARIABLE
        );
        output.write_all(&buffer[..count])?;
    }
}
