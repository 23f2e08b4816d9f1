//! Finds the files in an archive of images, which is an uncompressed tar, without reading them.

use super::tar::{Extent, Kind, Reader, TRUNCATED};
use crate::image::limits;
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::io::{BufReader, Read, Seek, SeekFrom};

/// Each file's offset and size, by its `normal` path.
pub type Members = BTreeMap<String, (u64, u64)>;

const MAX_PATH: usize = 512;

/// A path without `.`, `..` and needless slashes.
pub fn normal(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    names.join("/")
}

/// Docker writes a layer that images share once, and links to it.
pub fn list(mut archive: impl Read + Seek) -> Result<Members> {
    let end = archive.seek(SeekFrom::End(0))?;
    archive.rewind()?;
    let mut reader = Reader::new(BufReader::new(archive), std::io::sink());
    let (mut members, mut links, mut skipped) = (Members::new(), Vec::new(), 0);
    let text = |path: &[u8]| String::from_utf8_lossy(path).into_owned();
    while let Some(entry) = reader.next()? {
        let path = normal(&text(&entry.path));
        let most = limits::MEMBERS;
        ensure!(members.len() + links.len() < most, "the archive has more than {most} files");
        ensure!(path.len() <= MAX_PATH, "the archive has a path of more than {MAX_PATH} bytes");
        match entry.kind {
            Kind::File { size, extents } => {
                ensure!(extents == [Extent { offset: 0, length: size }], "the archive has a sparse file");
                members.insert(path, (reader.size + skipped, size));
                skipped += size;
                ensure!(reader.size + skipped <= end, TRUNCATED);
                reader.input.seek_relative(size as i64)?;
            }
            Kind::Symlink(target) => links.push((normal(&format!("{path}/../{}", text(&target))), path)),
            Kind::HardLink(target) => links.push((normal(&text(&target)), path)),
            _ => {}
        }
    }
    for (target, path) in links {
        members.get(&target).copied().map(|place| members.insert(path, place));
    }
    Ok(members)
}
