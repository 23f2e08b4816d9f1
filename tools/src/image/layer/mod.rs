//! Splits a layer's tar into a blob and its headers, and joins the two into the same tar again. All of this runs in a jail.

pub mod blob;
pub mod compression;
pub mod members;
mod pax;
pub mod tar;

use super::digest::{Digest, Hashing};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use tar::{Extent, Kind, Reader};

pub const BUFFER_SIZE: usize = 256 << 10;

/// The digest and the size of an uncompressed tar.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub diff_id: Digest,
    pub size: u64,
}

/// Writes the contents of the tar's files to `blob`, and every other byte to `headers`.
pub fn split(tar: impl Read, blob: &File, headers: impl Write) -> Result<Summary> {
    let input = BufReader::with_capacity(BUFFER_SIZE, Hashing::new(tar));
    let mut reader = Reader::new(input, BufWriter::with_capacity(BUFFER_SIZE, headers));
    let (mut placement, mut writer) = (blob::Placement::default(), blob::Writer::new(blob));
    while let Some(entry) = reader.next()? {
        let Kind::File { size, extents } = entry.kind else { continue };
        let start = placement.place(size)?;
        for Extent { mut offset, length } in extents {
            let end = offset + length;
            while offset < end {
                let bytes = reader.input.fill_buf()?;
                ensure!(!bytes.is_empty(), tar::TRUNCATED);
                let count = bytes.len().min((end - offset) as usize);
                writer.write_at(&bytes[..count], start + offset)?;
                reader.input.consume(count);
                offset += count as u64;
            }
        }
    }
    writer.finish(placement.end)?;
    reader.copy.flush()?;
    let hashed = reader.input.get_ref();
    Ok(Summary { diff_id: hashed.digest(), size: hashed.size })
}

/// The reverse of `split`.
pub fn join(blob: &File, headers: impl Read, tar: impl Write) -> Result<()> {
    let input = BufReader::with_capacity(BUFFER_SIZE, headers);
    let mut reader = Reader::new(input, BufWriter::with_capacity(BUFFER_SIZE, tar));
    let (mut placement, mut buffer) = (blob::Placement::default(), vec![0; BUFFER_SIZE]);
    while let Some(entry) = reader.next()? {
        let Kind::File { size, extents } = entry.kind else { continue };
        let start = placement.place(size)?;
        for Extent { offset, length } in extents {
            for done in (0..length).step_by(BUFFER_SIZE) {
                let bytes = &mut buffer[..BUFFER_SIZE.min((length - done) as usize)];
                blob.read_exact_at(bytes, start + offset + done)?;
                reader.copy.write_all(bytes)?;
            }
        }
    }
    Ok(reader.copy.flush()?)
}
