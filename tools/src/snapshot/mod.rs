//! Snapshots as files: the manifest, the store, and export and import. docs/reference/snapshot-format.md has the format.
//!
//! Nothing here parses a snapshot's state or pages: only a Sentry does, in its jail. A manifest may be a stranger's.

mod directory;
mod export;
pub mod manifest;
mod pages;
mod store;

pub(crate) use directory::Directory;
pub use manifest::Manifest;
pub(crate) use pages::{PagesFile, is_noexec, memory_file, reopen};
pub use store::Store;

use anyhow::{Context, Result, ensure};
use manifest::Checksum;
use std::fs::File;
use std::os::fd::OwnedFd;

/// A snapshot whose files are open, so that it no longer matters whether they have names.
pub struct Snapshot {
    pub manifest: Manifest,
    pub state: File,
    /// The layers of the workspace's review.
    pub review: Option<File>,
    /// In the order of `manifest.pages`.
    pub pages: Vec<File>,
}

impl Snapshot {
    /// From the descriptors that `Client::fork` gives.
    pub fn from_descriptors(fds: Vec<OwnedFd>) -> Result<Self> {
        let mut files = fds.into_iter().map(File::from);
        let mut next = || files.next().context("a file of the snapshot is missing");
        let manifest = Manifest::parse(&manifest::read(&next()?)?)?;
        let (state, review) = (next()?, manifest.review.map(|_| next()).transpose()?);
        let pages = manifest.pages.iter().map(|_| next()).collect::<Result<_>>()?;
        Ok(Self { manifest, state, review, pages })
    }

    /// The inverse of `from_descriptors`.
    pub fn into_descriptors(self) -> Result<Vec<OwnedFd>> {
        let mut manifest = memory_file()?;
        std::io::Write::write_all(&mut manifest, &self.manifest.to_json()?)?;
        let files = [manifest, self.state].into_iter().chain(self.review).chain(self.pages);
        Ok(files.map(OwnedFd::from).collect())
    }

    /// The same snapshot, with file offsets of its own.
    pub fn reopen(&self) -> Result<Self> {
        Ok(Self {
            manifest: self.manifest.clone(),
            state: reopen(&self.state)?,
            review: self.review.as_ref().map(reopen).transpose()?,
            pages: self.pages.iter().map(reopen).collect::<Result<_, _>>()?,
        })
    }

    /// Refuses a damaged snapshot. It reads a file of pages only if that has been copied or written to.
    pub fn check(&self) -> Result<()> {
        check_whole(&self.state, self.manifest.state, "its state")?;
        if let Some((file, checksum)) = self.review.as_ref().zip(self.manifest.review) {
            check_whole(file, checksum, "its review")?;
        }
        self.pages.iter().zip(&self.manifest.pages).try_for_each(|(file, entry)| pages::check(file, entry))
    }

    /// Copies to memory the pages that could not be mapped executable where they are.
    pub fn make_executable(&mut self) -> Result<()> {
        for (file, entry) in self.pages.iter_mut().zip(&mut self.manifest.pages) {
            if is_noexec(&*file)? {
                let copy = memory_file()?;
                *entry = pages::copy(file, entry, &copy).context("cannot copy the snapshot to memory")?;
                *file = reopen(&copy)?;
            }
        }
        Ok(())
    }
}

fn check_size(file: &File, size: u64, what: &str) -> Result<()> {
    let found = file.metadata()?.len();
    let problem = if found < size { "is cut short" } else { "is too long" };
    ensure!(found == size, "it is damaged: {what} {problem} ({found} bytes, not {size})");
    Ok(())
}

fn check_crc(found: u32, crc32: u32, what: &str) -> Result<()> {
    ensure!(found == crc32, "it is damaged: {what} has the wrong checksum");
    Ok(())
}

fn check_whole(file: &File, Checksum { size, crc32 }: Checksum, what: &str) -> Result<()> {
    check_size(file, size, what)?;
    check_crc(checksum(file)?.crc32, crc32, what)
}

pub(crate) fn checksum(file: &File) -> Result<Checksum> {
    let size = file.metadata()?.len();
    Ok(Checksum { size, crc32: pages::read_ranges(file, &[(0, size)], |_, _| Ok(()))? })
}
