//! The files that a step reads: the context's, or those of a stage.

use super::sandbox::Sandbox;
use crate::archive::{Packer, Selection, shown, split, with_source_path};
use crate::build::context::Context;
use crate::build::ignore::Ignored;
use crate::build::pattern::{Pattern, absolute, chars, has_wildcard};
use anyhow::{Context as _, Result, bail, ensure};
use client::Bytes;
use client::protocol::FileKind;
use ring::digest;
use rustix::fs::FileType;
use sentry::archive::{Entry, join};
use std::io::{BufReader, Write};
use std::rc::Rc;

/// The most paths that a pattern may match.
const MAX_MATCHES: usize = 100_000;
pub const BUFFER_SIZE: usize = 128 << 10;

pub enum Tree<'a> {
    Context(&'a Context),
    /// Only the sandbox reads the image, and the tar streams that it makes go to another sandbox unread.
    Stage(Sandbox<'a>),
}

/// A file or directory that a source names. A symbolic link has been followed.
pub struct Found {
    /// As it was named.
    pub path: Vec<u8>,
    /// In the context, this has no links.
    pub real: Vec<u8>,
    pub is_directory: bool,
    /// What is left out of a directory of the context.
    filters: Rc<[Ignored]>,
}

impl Tree<'_> {
    fn look_up(&self, path: Vec<u8>) -> Result<Option<Found>> {
        let found = match self {
            Self::Context(context) => {
                context.resolve(&path)?.map(|(real, kind)| (real, kind == FileType::Directory))
            }
            Self::Stage(sandbox) => {
                let real = [b"/", &path[..]].concat();
                match sandbox.lower().stat(Bytes(real.clone())) {
                    Err(error) if matches!(error.errno, Some(libc::ENOENT | libc::ENOTDIR)) => None,
                    info => Some((real, info?.kind == FileKind::Directory)),
                }
            }
        };
        Ok(found.map(|(real, is_directory)| Found { path, real, is_directory, filters: Rc::default() }))
    }

    fn list(&self, path: &[u8]) -> Result<Vec<Vec<u8>>> {
        match (self, self.look_up(path.into())?.filter(|found| found.is_directory)) {
            (_, None) => Ok(Vec::new()),
            (Self::Context(context), Some(found)) => context.list(&found.real),
            (Self::Stage(sandbox), Some(found)) => {
                sandbox.lower().list(Bytes(found.real)).map(|entry| Ok(entry?.name.0)).collect()
            }
        }
    }

    /// The one file that has this path, in which no character is special.
    pub fn get(&self, path: &[u8]) -> Result<Found> {
        match (self.look_up(path.into()).with_context(|| shown(path))?, self) {
            (Some(found), _) => Ok(found),
            (None, Self::Context(_)) => {
                bail!("{} is not in the context, or .dockerignore leaves it out", shown(path))
            }
            (None, Self::Stage(_)) => {
                bail!("/{} is not in the stage or image that it is taken from", shown(path))
            }
        }
    }

    /// What a source names, in order. A pattern may match nothing, but a plain path must exist.
    fn find(&self, source: &str) -> Result<Vec<Found>> {
        let source = &absolute("/", source)[1..];
        if !has_wildcard(source) {
            return Ok(vec![self.get(source.as_bytes())?]);
        }
        let mut paths = vec![Vec::new()];
        for component in source.split('/') {
            let (pattern, mut next) = (Pattern::of_path(component)?, Vec::new());
            for path in &paths {
                let names = self.list(path).with_context(|| shown(path))?;
                next.extend(
                    names.iter().filter(|name| pattern.matches(&chars(name))).map(|name| join(path, name)),
                );
                ensure!(next.len() <= MAX_MATCHES, "{source} matches more than {MAX_MATCHES} files");
            }
            paths = next;
        }
        paths.iter().map(|path| self.get(path)).collect()
    }

    /// What a source of `COPY` names, under `--parents` and `--exclude`.
    pub fn select(&self, source: &str, below: Option<&str>, excluded: &[String]) -> Result<Vec<Found>> {
        let (mut found, mut filters) = (self.find(source)?, vec![Ignored::of_rules(excluded)?]);
        if let Some(below) = below.filter(|below| !below.is_empty()) {
            if !has_wildcard(source) && !has_wildcard(below) {
                self.find(&format!("{source}/{below}"))?;
            }
            found.retain(|it| it.is_directory);
            filters.push(Ignored::of_rules(&["**".into(), format!("!{below}")])?);
        }
        found.retain(|it| it.is_directory || filters[0].select(split(&it.path).1) == Selection::Included);
        let filters = Rc::<[_]>::from(filters);
        Ok(found.into_iter().map(|it| Found { filters: filters.clone(), ..it }).collect())
    }

    /// Writes a tar stream in which the file is called `top`, or with an empty one a directory's contents.
    pub fn write(&self, found: &Found, top: &[u8], output: &mut impl Write) -> Result<()> {
        match self {
            Self::Context(context) => {
                let mut packer = Packer::new(output);
                packer.force_root_owner = true;
                context
                    .pack(&found.real, &found.filters, top, &mut packer)
                    .map_err(|error| with_source_path(error, || shown(&found.path)))?;
                packer.finish().map(drop)
            }
            Self::Stage(sandbox) => {
                let stream = sandbox.lower().archive(Bytes(found.real.clone()), Bytes(top.into()), true)?;
                Ok(std::io::copy(&mut BufReader::with_capacity(BUFFER_SIZE, stream), output).map(drop)?)
            }
        }
    }
}

/// A digest of the names, modes and contents of files of the context. Owners and times are not in it.
pub fn digest(context: &Context, files: &[Found]) -> Result<String> {
    let mut packer = Packer::new(std::io::sink());
    packer.digest = Some(digest::Context::new(&digest::SHA256));
    for found in files {
        context
            .pack(&found.real, &found.filters, &join(b".", &found.path), &mut packer)
            .with_context(|| shown(&found.path))?;
    }
    Ok(packer.digest.into_iter().map(|digest| crate::text::sha256(&[digest.finish().as_ref()])).collect())
}

/// Writes a tar stream of one entry.
pub fn write_entry(entry: &Entry, data: impl std::io::Read, output: &mut impl Write) -> Result<()> {
    let mut packer = Packer::new(output);
    packer.put(entry, data)?;
    packer.finish().map(drop)
}

/// An entry of root's, made just now.
pub fn new_entry(name: &[u8], kind: sentry::archive::Kind, mode: u32) -> Entry {
    let mut entry = Entry::new(name, kind, mode);
    entry.modified.seconds = std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64);
    entry
}
