//! `cloison cp`

use crate::archive::{self, Packer, Selection, shown, split};
use crate::cli::Global;
use crate::container::Container;
use anyhow::{Context, Result, bail, ensure};
use client::protocol::{Extraction, FileKind};
use client::{Bytes, Client, Files};
use rustix::fs::{CWD, Mode, OFlags};
use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const EXAMPLES: &str = "\
Examples:
  cloison cp patch.diff box:/tmp/     Copy a file into a directory
  cloison cp box:/app/logs/. logs     Copy a directory's contents out
  cloison cp box:/app - | tar -t      Read a tree as a tar stream";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Keep the files' owners. Otherwise they are yours on the host, and the sandbox's user's inside it
    #[arg(short, long)]
    archive: bool,
    /// If SOURCE is a symbolic link, copy what it leads to
    #[arg(short = 'L', long)]
    follow_link: bool,
    /// NAME:PATH, a path of the host's, or - for a tar stream on standard input
    source: OsString,
    /// NAME:PATH, a path of the host's, or - for a tar stream on standard output
    destination: OsString,
}

/// The sandbox's name, if there is one, and the path. A host path with a colon needs a slash before that.
fn parse(argument: &OsStr) -> Result<(Option<&str>, &[u8])> {
    let bytes = argument.as_bytes();
    let colon = bytes.iter().position(|byte| *byte == b':').filter(|colon| !bytes[..*colon].contains(&b'/'));
    let (name, path) = match colon.filter(|_| !bytes.starts_with(b".")) {
        Some(colon) => (Some(str::from_utf8(&bytes[..colon]).context("invalid name")?), &bytes[colon + 1..]),
        None => (None, bytes),
    };
    ensure!(!path.is_empty(), "\"{}\" names no path", argument.display());
    Ok((name, path))
}

fn without_end_slashes(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|byte| *byte != b'/').map_or(1, |last| last + 1)]
}

/// The name that a source has in a directory. It is empty if only the source's contents are meant.
fn name_of(source: &[u8]) -> &[u8] {
    match split(without_end_slashes(source)).1 {
        b"." | b".." => b"",
        name => name,
    }
}

/// The directory that the copy goes in, and its name there. `found` says whether the destination is a directory, if it
/// exists.
fn place<'a>(
    source: &'a [u8],
    is_directory: bool,
    destination: &'a [u8],
    found: Option<bool>,
) -> Result<(&'a [u8], &'a [u8])> {
    let (parent, name) = split(without_end_slashes(destination));
    match found {
        Some(true) => return Ok((destination, name_of(source))),
        Some(false) => ensure!(!is_directory, "a directory cannot replace the file {}", shown(destination)),
        None => {
            let is_missing = name_of(destination).is_empty() || destination.ends_with(b"/") && !is_directory;
            ensure!(!is_missing, "the directory {} does not exist", shown(destination));
        }
    }
    Ok((if parent.is_empty() { b"." } else { parent }, name))
}

fn host_path(path: &[u8]) -> &Path {
    OsStr::from_bytes(path).as_ref()
}

fn copy_in(files: Files, source: &[u8], destination: &[u8], arguments: &Arguments) -> Result<()> {
    let how = Extraction { keep_owners: arguments.archive, ..Extraction::default() };
    if source == b"-" {
        let mut upload = files.extract(Bytes(destination.into()), how)?;
        std::io::copy(&mut archive::decompress(std::io::stdin().lock())?, &mut upload)?;
        return Ok(upload.finish().map(drop)?);
    }
    let real =
        if arguments.follow_link { host_path(source).canonicalize() } else { Ok(host_path(source).into()) };
    let real = real.with_context(|| shown(source))?;
    let is_directory = real.symlink_metadata().with_context(|| shown(source))?.is_dir();
    let (destination, found) = archive::follow_links(files, destination)?;
    let (directory, name) =
        place(source, is_directory, &destination, found.map(|kind| kind == FileKind::Directory))?;
    let mut packer = Packer::new(files.extract(Bytes(directory.into()), how)?);
    let added = packer.add(CWD, real.as_os_str().as_bytes(), name, &|_| Selection::Included);
    added.map_err(|error| archive::with_source_path(error, || shown(source)))?;
    Ok(packer.finish()?.finish().map(drop)?)
}

fn copy_out(files: Files, source: &[u8], destination: &[u8], arguments: &Arguments) -> Result<()> {
    let (path, follow) = (Bytes(source.into()), arguments.follow_link);
    let info = if follow { files.stat(path.clone()) } else { files.lstat(path.clone()) };
    let is_directory = info.with_context(|| shown(source))?.kind == FileKind::Directory;
    if destination == b"-" {
        let mut output = std::io::stdout().lock();
        ensure!(!output.is_terminal(), "a tar stream is not for a terminal: redirect standard output");
        std::io::copy(&mut files.archive(path, Bytes(name_of(source).into()), follow)?, &mut output)?;
        return Ok(output.flush()?);
    }
    let found = match host_path(destination).symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        // A guest may have made it, in the workspace or by an earlier copy.
        Ok(status) if status.is_symlink() => bail!(
            "{} is a symbolic link: name what it leads to, or add a / if that is a directory",
            shown(destination)
        ),
        status => Some(status.with_context(|| shown(destination))?.is_dir()),
    };
    let (directory, name) = place(source, is_directory, destination, found)?;
    let top = rustix::fs::open(directory, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    let top = top.with_context(|| shown(directory))?;
    archive::unpack(files.archive(path, Bytes(name.into()), follow)?, top.as_fd(), name, arguments.archive)
}

fn connect(global: &Global, name: &str) -> Result<Client> {
    let client = Container::open(&global.state_root(), name)?.connect()?;
    let can_copy = client.greeting().features.iter().any(|feature| feature == "archive");
    ensure!(can_copy, "{name} was started by an earlier cloison, which cannot copy files");
    Ok(client)
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    match (parse(&arguments.source)?, parse(&arguments.destination)?) {
        ((None, source), (Some(name), destination)) => {
            copy_in(connect(global, name)?.files().privileged(), source, destination, &arguments)?
        }
        ((Some(name), source), (None, destination)) => {
            copy_out(connect(global, name)?.files().privileged(), source, destination, &arguments)?
        }
        _ => bail!("one path must be in a sandbox, as NAME:PATH, and the other on the host"),
    }
    Ok(0)
}
