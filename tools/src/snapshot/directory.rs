//! The directory that holds one snapshot. Its manifest is written last, so one without a manifest is no snapshot.

use super::manifest::{self, Manifest};
use super::pages::{self, PagesFile};
use super::{Snapshot, check_crc};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

const MANIFEST: &str = "manifest.json";
const MANIFEST_CRC: &str = "manifest.crc32";
const STATE: &str = "state";
const REVIEW: &str = "review";
const PAGES: &str = "pages.";

pub struct Directory(File);

impl From<OwnedFd> for Directory {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn pages_name(number: u32) -> String {
    format!("{PAGES}{number}")
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    fn create(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(self, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    pub fn create_state(&self) -> io::Result<File> {
        self.create(STATE)
    }

    pub fn create_review(&self) -> io::Result<File> {
        self.create(REVIEW)
    }

    pub fn create_pages(&self, number: u32) -> io::Result<File> {
        self.create(&pages_name(number))
    }

    /// A file on the directory's file system that has no name.
    pub fn create_unnamed(&self) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::TMPFILE | OFlags::CLOEXEC;
        // Unlike tempfile's, this one can be linked into a later snapshot.
        rustix::fs::openat(self, ".", flags, Mode::RUSR | Mode::WUSR)
            .map(File::from)
            .or_else(|_| tempfile::tempfile_in(self.path()))
    }

    /// Gives a file of pages its name here, unless it has that. If it cannot be linked, `pages` becomes a copy.
    pub fn add_pages(&self, pages: &mut PagesFile) -> Result<()> {
        let (source, name) = (format!("/proc/self/fd/{}", pages.file.as_raw_fd()), pages.entry.number);
        match rustix::fs::linkat(CWD, source, self, pages_name(name), AtFlags::SYMLINK_FOLLOW) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(_) => {
                let copy = self.create_pages(name)?;
                let entry = pages::copy(&pages.file, &pages.entry, &copy)?;
                *pages = PagesFile { entry, file: pages::reopen(&copy)? };
            }
        }
        Ok(())
    }

    /// The files here that have the name of a snapshot's, the manifest first.
    fn own_names(&self) -> io::Result<Vec<String>> {
        let is_own = |name: &String| {
            [MANIFEST, MANIFEST_CRC, STATE, REVIEW].contains(&&**name)
                || name.strip_prefix(PAGES).is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let names = std::fs::read_dir(self.path())?.flatten().flat_map(|it| it.file_name().into_string());
        let mut names = Vec::from_iter(names.filter(is_own));
        names.sort_by_key(|name| name != MANIFEST);
        Ok(names)
    }

    pub fn ensure_unused(&self) -> Result<()> {
        match self.own_names()?.first() {
            Some(name) => bail!("the directory has a file named {name} already"),
            None => Ok(()),
        }
    }

    /// Removes what a failed save has written.
    pub fn clear(&self) {
        for name in self.own_names().unwrap_or_default() {
            let _ = rustix::fs::unlinkat(self, name, AtFlags::empty());
        }
    }

    /// Syncs the files, and then adds the manifest.
    pub fn finish(&self, manifest: &Manifest) -> Result<()> {
        let json = manifest.to_json()?;
        writeln!(self.create(MANIFEST_CRC)?, "{:08x}", crc32fast::hash(&json))?;
        for name in self.own_names()? {
            let number = name.strip_prefix(PAGES).and_then(|number| number.parse().ok());
            if number.is_some_and(|number: u32| manifest.pages.iter().all(|it| it.number != number)) {
                rustix::fs::unlinkat(self, name, AtFlags::empty())?;
            } else {
                self.file(&name)?.sync_all()?;
            }
        }
        let mut file = self.create(MANIFEST)?;
        file.write_all(&json).and_then(|()| file.sync_all())?;
        Ok(File::open(self.path())?.sync_all()?)
    }

    fn file(&self, name: &str) -> Result<File> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(self, name, flags, Mode::empty()) {
            Err(Errno::NOENT) => bail!("it is damaged: its file {name} is missing"),
            file => File::from(file.with_context(|| format!("cannot open its file {name}"))?),
        };
        ensure!(file.metadata()?.is_file(), "it is damaged: {name} is not a regular file");
        Ok(file)
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let (json, mut text) = (manifest::read(&self.file(MANIFEST)?)?, Vec::new());
        // This comes first, so that a later format is named as such.
        let manifest = Manifest::parse(&json)?;
        self.file(MANIFEST_CRC)?.take(16).read_to_end(&mut text)?;
        let crc32 = u32::from_str_radix(String::from_utf8_lossy(&text).trim(), 16);
        let crc32 = crc32.ok().with_context(|| format!("it is damaged: {MANIFEST_CRC} is not valid"))?;
        check_crc(crc32fast::hash(&json), crc32, "its manifest").map(|()| manifest)
    }

    /// Opens and checks the snapshot.
    pub fn read(&self) -> Result<Snapshot> {
        let manifest = self.manifest()?;
        let snapshot = Snapshot {
            state: self.file(STATE)?,
            review: manifest.review.map(|_| self.file(REVIEW)).transpose()?,
            pages: manifest
                .pages
                .iter()
                .map(|it| self.file(&pages_name(it.number)))
                .collect::<Result<_>>()?,
            manifest,
        };
        snapshot.check().map(|()| snapshot)
    }
}
