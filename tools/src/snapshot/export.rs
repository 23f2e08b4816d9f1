//! A snapshot as one stream: a header, the manifest, and then the bytes that the manifest describes. It has no paths.

use super::manifest::{self, Checksum, Manifest, Range};
use super::pages::{self, CHUNK};
use super::{Directory, Snapshot, check_crc};
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

const MAGIC: &[u8; 16] = b"cloison snapshot";

impl Snapshot {
    /// Writes only the pages that are used.
    pub fn export(&self, output: impl Write) -> Result<()> {
        let mut manifest = self.manifest.clone();
        for (file, entry) in self.pages.iter().zip(&mut manifest.pages) {
            pages::check_fully(file, entry)?;
            if entry.written != entry.used {
                entry.crc32 = pages::read_ranges(file, &entry.used, |_, _| Ok(()))?;
                entry.written = entry.used.clone();
            }
        }
        let (json, mut output) = (manifest.to_json()?, BufWriter::new(output));
        let [size, crc32] = [json.len() as u32, crc32fast::hash(&json)].map(u32::to_le_bytes);
        output.write_all(&[&MAGIC[..], &size, &crc32, &json].concat())?;
        let mut copy = |file, ranges: &[Range]| {
            pages::read_ranges(file, ranges, |_, piece| Ok(output.write_all(piece)?)).map(drop)
        };
        copy(&self.state, &[(0, manifest.state.size)])?;
        for (file, checksum) in self.review.iter().zip(manifest.review) {
            copy(file, &[(0, checksum.size)])?;
        }
        self.pages.iter().zip(&manifest.pages).try_for_each(|(file, entry)| copy(file, &entry.written))?;
        Ok(output.flush()?)
    }
}

fn read(input: &mut impl Read, buffer: &mut [u8], what: &str) -> Result<()> {
    input.read_exact(buffer).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => anyhow!("it is damaged: {what} is cut short"),
        _ => error.into(),
    })
}

fn receive(input: &mut impl Read, file: &File, ranges: &[Range], crc32: u32, what: &str) -> Result<()> {
    let (mut buffer, mut crc) = (vec![0; CHUNK as usize], crc32fast::Hasher::new());
    for &(start, end) in ranges {
        for offset in (start..end).step_by(CHUNK as usize) {
            let piece = &mut buffer[..(end - offset).min(CHUNK) as usize];
            read(input, piece, what)?;
            crc.update(piece);
            file.write_all_at(piece, offset).context("cannot write the snapshot")?;
        }
    }
    check_crc(crc.finalize(), crc32, what)
}

impl Directory {
    /// Writes no more than the stream holds, and checks every byte.
    pub fn import(&self, input: impl Read) -> Result<Manifest> {
        let (input, mut magic) = (&mut BufReader::new(input), Vec::new());
        input.take(MAGIC.len() as u64).read_to_end(&mut magic)?;
        ensure!(magic == MAGIC, "it is not a snapshot of cloison's");
        let (mut size, mut crc32) = ([0; 4], [0; 4]);
        read(input, &mut size, "its header").and_then(|()| read(input, &mut crc32, "its header"))?;
        let size = u32::from_le_bytes(size);
        ensure!(u64::from(size) <= manifest::MAX_SIZE, "it is damaged: its manifest is too large");
        let mut json = vec![0; size as usize];
        read(input, &mut json, "its manifest")?;
        check_crc(crc32fast::hash(&json), u32::from_le_bytes(crc32), "its manifest")?;
        let mut manifest = Manifest { is_imported: true, ..Manifest::parse(&json)? };

        let mut whole =
            |file, Checksum { size, crc32 }, what| receive(input, &file, &[(0, size)], crc32, what);
        whole(self.create_state()?, manifest.state, "its state")?;
        if let Some(checksum) = manifest.review {
            whole(self.create_review()?, checksum, "its review")?;
        }
        for entry in &mut manifest.pages {
            // Otherwise a small stream could make a later save or export copy terabytes of holes.
            ensure!(entry.written == entry.used, "it is damaged: it lacks pages that it uses");
            let file = self.create_pages(entry.number)?;
            receive(input, &file, &entry.written, entry.crc32, &pages::describe(entry))?;
            file.set_len(entry.size).context("cannot write the snapshot")?;
            entry.modified = pages::backdate(&file)?;
        }
        ensure!(input.read(&mut [0])? == 0, "it is damaged: more follows its end");
        self.finish(&manifest).context("cannot write the snapshot").map(|()| manifest)
    }
}
