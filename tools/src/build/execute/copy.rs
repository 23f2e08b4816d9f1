//! `COPY`, `ADD` and `WORKDIR`.

use super::Builder;
use super::sandbox::Sandbox;
use super::tool::Tool;
use super::tree::{self, BUFFER_SIZE, Found, Tree};
use crate::archive::{self, Compression, shown, split};
use crate::build::plan::step::{Copy, Source};
use crate::image::{Digest, Hashing};
use anyhow::{Context, Result, ensure};
use client::protocol::{Extraction, FileKind};
use client::{Bytes, Files, Upload};
use sentry::archive::{BLOCK, Kind, is_header};
use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek};
use std::os::unix::fs::FileExt;

/// What a URL gave.
pub struct Download {
    file: File,
    pub digest: Digest,
}

/// One file or directory to copy.
enum Item<'a> {
    Found { found: Found, unpacks: bool },
    Text { name: &'a str, contents: &'a str },
    Download { url: &'a str, file: &'a File, unpacks: bool },
}

/// Where the items go.
struct Destination<'a> {
    files: Files<'a>,
    copy: &'a Copy,
    path: Vec<u8>,
    is_directory: bool,
}

impl Destination<'_> {
    fn extract(
        &self,
        directory: &[u8],
        has_owners: bool,
        write: impl FnOnce(&mut Upload) -> Result<()>,
    ) -> Result<()> {
        let keep_owners = has_owners && self.copy.owner.is_none();
        let how = Extraction { keep_owners, modes: self.copy.modes.clone(), make_parents: true };
        let mut upload = self.files.extract(Bytes(directory.into()), how)?;
        write(&mut upload)?;
        Ok(upload.finish().map(drop)?)
    }

    /// The directory that a file of this name goes in, and its name there.
    fn place<'n>(&'n self, name: &'n [u8]) -> (&'n [u8], &'n [u8]) {
        if self.is_directory { (&self.path, name) } else { split(&self.path) }
    }

    fn put_file(&self, name: &str, mode: u32, size: u64, data: impl Read) -> Result<()> {
        let (directory, name) = self.place(name.as_bytes());
        ensure!(
            !matches!(name, b"" | b"." | b".."),
            "the source has no name, so the destination must name a file"
        );
        self.extract(directory, false, |upload| {
            tree::write_entry(&tree::new_entry(name, Kind::Regular(size), mode), data, upload)
        })
    }

    fn unpack(&self, archive: impl Read) -> Result<()> {
        let mut archive = BufReader::with_capacity(BUFFER_SIZE, archive);
        self.extract(&self.path, true, |upload| Ok(std::io::copy(&mut archive, upload).map(drop)?))
    }
}

/// The last component of a URL's path.
fn name_in(url: &str) -> &str {
    let path = url.split(['?', '#']).next().and_then(|url| url.splitn(4, '/').nth(3));
    path.and_then(|path| path.rsplit('/').next()).unwrap_or_default()
}

pub fn make_directory(files: Files, path: &str) -> Result<()> {
    Ok(files.extract(path, Extraction { make_parents: true, ..Extraction::default() })?.finish().map(drop)?)
}

impl Builder<'_> {
    /// Fetches each URL among the sources.
    pub(super) fn download(&self, copy: &Copy) -> Result<Vec<Download>> {
        let mut downloads = Vec::new();
        for source in &copy.sources {
            let Source::Url { url, checksum, .. } = source else { continue };
            let mut output = Hashing::new(self.store.lease()?.new_file()?);
            self.copy_within_limit(Tool::download(self.settings, url)?, &mut output)?;
            let digest = output.digest();
            checksum.iter().try_for_each(|wanted| Digest::try_from(wanted.clone())?.check(&digest))?;
            downloads.push(Download { file: output.inner, digest });
        }
        Ok(downloads)
    }

    /// The file as a tar stream, if it is one, compressed or not. As for Docker, its contents decide and its name does not.
    fn as_archive(&self, mut file: File) -> Result<Option<impl Read>> {
        let mut start = [0; BLOCK];
        file.read_at(&mut start, 0)?;
        file.rewind()?;
        let mut stream: Box<dyn Read> = match Compression::of(&start) {
            Some(Compression::Xz) => Box::new(Tool::decompress(self.settings, "xz", file)?),
            Some(Compression::Bzip2) => Box::new(Tool::decompress(self.settings, "bzip2", file)?),
            _ => archive::decompress(file)?,
        };
        match stream.read_exact(&mut start) {
            Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => Err(error.into()),
            read => Ok((read.is_ok() && is_header(&start)).then(|| Cursor::new(start).chain(stream))),
        }
    }

    fn copy_item(&self, tree: &Tree, item: &Item, to: &Destination) -> Result<()> {
        let has_owners = matches!(tree, Tree::Stage(_));
        match *item {
            Item::Text { name, contents } => {
                to.put_file(name, 0o644, contents.len() as u64, contents.as_bytes())
            }
            Item::Download { url, mut file, unpacks } => {
                if unpacks && let Some(archive) = self.as_archive(file.try_clone()?)? {
                    return to.unpack(archive);
                }
                file.rewind()?;
                to.put_file(name_in(url), 0o600, file.metadata()?.len(), file)
            }
            Item::Found { ref found, .. } if found.is_directory => {
                to.extract(&to.path, has_owners, |upload| tree.write(found, b"", upload))
            }
            Item::Found { ref found, unpacks } => {
                let open = || self.as_archive(self.context.open_file(&found.real)?);
                if unpacks && let Some(archive) = open().with_context(|| shown(&found.path))? {
                    return to.unpack(archive).with_context(|| shown(&found.path));
                }
                let (directory, name) = to.place(split(&found.path).1);
                to.extract(directory, has_owners, |upload| tree.write(found, name, upload))
            }
        }
    }

    pub(super) fn copy(
        &self,
        sandbox: &Sandbox,
        copy: &Copy,
        tree: &Tree,
        downloads: &[Download],
    ) -> Result<()> {
        let (mut items, mut downloads) = (Vec::new(), downloads.iter());
        for source in &copy.sources {
            match source {
                Source::Path { pattern, below, unpacks } => items.extend(
                    tree.select(pattern, below.as_deref(), &copy.excluded)?
                        .into_iter()
                        .map(|found| Item::Found { found, unpacks: *unpacks }),
                ),
                Source::Text { name, contents } => items.push(Item::Text { name, contents }),
                Source::Url { url, unpacks, .. } => items.extend(downloads.next().map(|it| Item::Download {
                    url,
                    file: &it.file,
                    unpacks: *unpacks,
                })),
            }
        }
        let files = sandbox.layer();
        let (path, kind) = archive::follow_links(files, copy.destination.as_bytes())?;
        let is_directory = copy.destination.ends_with('/') || kind == Some(FileKind::Directory);
        let is_file =
            |item: &Item| !matches!(item, Item::Found { found: Found { is_directory: true, .. }, .. });
        ensure!(
            is_directory || items.len() <= 1 || !items.iter().any(is_file),
            "there are several files to copy, so the destination must end in /"
        );
        let destination = Destination { files, copy, path, is_directory };
        items.iter().try_for_each(|item| self.copy_item(tree, item, &destination))
    }
}
