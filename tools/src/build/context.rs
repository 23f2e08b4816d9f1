//! The directory that a build copies from. Its symbolic links resolve as if it were the root, so none leads out of it.

use super::ignore::Ignored;
use crate::archive::{Packer, Selection, directory_below, names_in, split};
use anyhow::{Context as _, Result, ensure};
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use sentry::archive::join;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

const MAX_LINKS: usize = 40;

pub struct Context {
    top: OwnedFd,
    pub ignored: Ignored,
}

impl Context {
    pub fn open(path: &Path) -> Result<Self> {
        let top = rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        Ok(Self {
            top: top.with_context(|| format!("the context {}", path.display()))?,
            ignored: Ignored::default(),
        })
    }

    /// The relative path with no link in it that `path` leads to, and the type of that file. `None` if it is missing or ignored.
    pub fn resolve(&self, path: &[u8]) -> Result<Option<(Vec<u8>, FileType)>> {
        let reversed = |path: &[u8]| path.rsplit(|byte| *byte == b'/').map(Vec::from).collect::<Vec<_>>();
        let (mut pending, mut real, mut kind, mut links) =
            (reversed(path), Vec::new(), FileType::Directory, 0);
        while let Some(name) = pending.pop() {
            match &name[..] {
                _ if kind != FileType::Directory => return Ok(None),
                b"" | b"." => continue,
                b".." => {
                    real = split(&real).0.into();
                    continue;
                }
                _ => {}
            }
            let (parent, next) = (directory_below(&self.top, &real)?, join(&real, &name));
            let found = match rustix::fs::statat(&parent, &name[..], AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => return Ok(None),
                status => FileType::from_raw_mode(status?.st_mode),
            };
            match (self.ignored.select(&next), found) {
                (Selection::Included, FileType::Symlink) => {
                    links += 1;
                    ensure!(links <= MAX_LINKS, Errno::LOOP);
                    let target = rustix::fs::readlinkat(&parent, &name[..], [])?.into_bytes();
                    if target.starts_with(b"/") {
                        real.clear();
                    }
                    pending.extend(reversed(&target));
                }
                (Selection::Included, _) | (Selection::Searched, FileType::Directory) => {
                    (real, kind) = (next, found)
                }
                _ => return Ok(None),
            }
        }
        Ok(Some((real, kind)))
    }

    /// The names in a directory that `resolve` gave, without those that are ignored.
    pub fn list(&self, real: &[u8]) -> Result<Vec<Vec<u8>>> {
        let directory = directory_below(&self.top, real)?;
        let mut names = names_in(&directory)?;
        names.retain(|name| match self.ignored.select(&join(real, name)) {
            Selection::Searched => directory_below(&directory, name).is_ok(),
            selection => selection == Selection::Included,
        });
        Ok(names)
    }

    /// Opens a regular file that `resolve` gave.
    pub fn open_file(&self, real: &[u8]) -> Result<File> {
        let (parent, name) = split(real);
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file =
            File::from(rustix::fs::openat(directory_below(&self.top, parent)?, name, flags, Mode::empty())?);
        ensure!(file.metadata()?.is_file(), "it is not a regular file");
        Ok(file)
    }

    /// Adds what `resolve` gave, as `Packer::add` does. Each of `filters` is given the paths from there.
    pub fn pack(
        &self,
        real: &[u8],
        filters: &[Ignored],
        top: &[u8],
        packer: &mut Packer<impl Write>,
    ) -> Result<()> {
        let (parent, name) = split(real);
        let select = |path: &[u8]| {
            filters.iter().map(|it| it.select(path)).fold(self.ignored.select(&join(real, path)), Ord::max)
        };
        packer.add(
            directory_below(&self.top, parent)?.as_fd(),
            if name.is_empty() { b"." } else { name },
            top,
            &select,
        )
    }
}
