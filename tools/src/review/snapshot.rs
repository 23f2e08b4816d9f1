//! A review as one file of a snapshot: for each entry a line of JSON, and then its data.
//!
//! The file may be a stranger's. It can only fill the upper tree, the journal and the originals of a new review, which
//! `diff` and `apply` read as a guest's work. Which directory the review is of comes from the caller.

use super::tree::{self, Tree, read_xattrs, split};
use super::{GIT_LAYER, JOURNAL, LAYER, VERSION};
use crate::failure::Failure;
use abi::file::FileKind;
use anyhow::{Context, Result, anyhow, bail, ensure};
use client::Bytes;
use gofer::layer::{MOVED_INODES, ORIGINALS, Record, UPPER};
use gofer::rules::PathRules;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

const MAX_LINE: u64 = 16 << 20;
const ACL_PREFIX: &[u8] = b"system.posix_acl_";

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    #[default]
    Upper,
    Originals,
    Journal,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Entry {
    /// It belongs to the nested review of a git directory.
    is_git_directory: bool,
    part: Part,
    path: Bytes,
    /// As `st_mode`.
    mode: u32,
    gid: Option<u32>,
    accessed: (i64, u32),
    modified: (i64, u32),
    xattrs: Vec<(Bytes, Bytes)>,
    /// It is in `MOVED_INODES`.
    is_moved: bool,
    /// The path of an earlier entry that it is a hard link to.
    link: Option<Bytes>,
    /// Of a symbolic link.
    target: Bytes,
    size: u64,
    /// Of a journal: the format of the review that wrote it.
    format: u32,
    /// The ranges of a regular file that follow. The rest is holes.
    data: Vec<(u64, u64)>,
}

/// Writes the review in `directory` to an empty file. Its sandbox must be frozen.
pub fn save(directory: &Path, mut file: &File) -> Result<()> {
    let is_denied = |error: &anyhow::Error| {
        error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::PermissionDenied)
    };
    match pack(directory, file, true) {
        Err(error) if is_denied(&error) => file.set_len(0).and_then(|()| file.rewind())?,
        outcome => return outcome,
    }
    // A guest has made a file unreadable. Getting past that needs a user namespace, which the supervisor must not enter.
    let mut command = Command::new("/proc/self/exe");
    command.arg("pack-review").arg(directory).stdin(Stdio::null()).stdout(file.try_clone()?);
    let output = command.output().context("cannot start a process")?;
    let cause = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", cause.trim().trim_start_matches("cloison: "));
    Ok(())
}

/// The main function of `cloison pack-review`.
pub fn pack_ignoring_modes(directory: &Path) -> Result<()> {
    super::bypass_own_modes();
    let output = File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
    pack(directory, &output, false)
}

/// Without `sees_ids`, groups and ACLs are left out.
fn pack(directory: &Path, output: &File, sees_ids: bool) -> Result<()> {
    let mut packer = Packer { output: BufWriter::new(output), is_git_directory: false, sees_ids };
    packer.add_review(directory)?;
    if directory.join(GIT_LAYER).exists() {
        packer.is_git_directory = true;
        packer.add_review(&directory.join(GIT_LAYER))?;
    }
    Ok(packer.output.flush()?)
}

struct Packer<'a> {
    output: BufWriter<&'a File>,
    is_git_directory: bool,
    sees_ids: bool,
}

fn data_ranges(file: &File, size: u64) -> io::Result<Vec<(u64, u64)>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    while end < size {
        let start = match fs::seek(file, fs::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = fs::seek(file, fs::SeekFrom::Hole(start))?;
        ranges.push((start, end));
    }
    Ok(ranges)
}

/// The name of an original is a SHA-256. The other files there are lists that are of no use to another review.
fn is_original(name: &[u8]) -> bool {
    name.len() == 64 && name.iter().all(u8::is_ascii_hexdigit)
}

impl Packer<'_> {
    fn add(&mut self, mut entry: Entry, contents: Option<File>) -> Result<()> {
        entry.is_git_directory = self.is_git_directory;
        if let Some(file) = &contents {
            entry.size = file.metadata()?.len();
            entry.data = data_ranges(file, entry.size)?;
        }
        let line = serde_json::to_vec(&entry)?;
        ensure!((line.len() as u64) < MAX_LINE, "it has too many holes or attributes");
        self.output.write_all(&line).and_then(|()| self.output.write_all(b"\n"))?;
        let Some(mut file) = contents else { return Ok(()) };
        for (start, end) in entry.data {
            file.seek(SeekFrom::Start(start))?;
            let count = io::copy(&mut (&file).take(end - start), &mut self.output)?;
            ensure!(count == end - start, "it has changed meanwhile");
        }
        Ok(())
    }

    fn add_review(&mut self, directory: &Path) -> Result<()> {
        let (layer, journal) = (directory.join(LAYER), File::open(directory.join(JOURNAL))?);
        self.add(Entry { part: Part::Journal, format: VERSION, ..Entry::default() }, Some(journal))?;
        let (originals, upper) = (Tree::open(&layer.join(ORIGINALS))?, Tree::open(&layer.join(UPPER))?);
        let mut moved = HashSet::new();
        for (path, _) in originals.list(b"")? {
            if path == MOVED_INODES.as_bytes() {
                let list = std::fs::read(layer.join(ORIGINALS).join(MOVED_INODES))?;
                moved.extend(list.as_chunks().0.iter().copied().map(u64::from_le_bytes));
            } else if is_original(&path) {
                let file = originals.file(&path)?;
                self.add(Entry { part: Part::Originals, path: Bytes(path), ..Entry::default() }, Some(file))?;
            }
        }
        let mut first_names = HashMap::new();
        // In this order each directory comes before what is in it.
        for (path, found) in upper.all()? {
            let is_linked = found.links > 1 && found.kind() != FileKind::Directory;
            let first =
                is_linked.then(|| first_names.entry(found.stamp.inode).or_insert(path.clone()).clone());
            let entry = Entry {
                link: first.filter(|first| *first != path).map(Bytes),
                is_moved: self.sees_ids && moved.contains(&found.stamp.inode),
                path: Bytes(path.clone()),
                ..Entry::default()
            };
            self.add_upper(&upper, entry, found).with_context(|| crate::archive::shown(&path))?;
        }
        Ok(())
    }

    fn add_upper(&mut self, upper: &Tree, mut entry: Entry, found: tree::Entry) -> Result<()> {
        (entry.mode, entry.accessed, entry.modified) = (found.mode, found.accessed, found.stamp.modified);
        let path = &entry.path.0;
        let file = match found.kind() {
            _ if entry.link.is_some() => None,
            FileKind::Regular => Some(upper.file(path)?),
            FileKind::Directory => Some(upper.directory(path).map_err(io::Error::from)?.into()),
            FileKind::Symlink => {
                upper.reader(path, &found)?.read_to_end(&mut entry.target.0).map(|_| None)?
            }
            _ => None,
        };
        if let Some(file) = &file {
            let is_kept =
                |name: &[u8]| name.starts_with(b"user.") || self.sees_ids && name.starts_with(ACL_PREFIX);
            let xattrs = [&b"user."[..], ACL_PREFIX].into_iter().filter(|prefix| is_kept(prefix));
            for prefix in xattrs {
                let all = read_xattrs(file, prefix)?.into_iter();
                entry.xattrs.extend(all.map(|(name, value)| (Bytes(name), Bytes(value))));
            }
            entry.gid = Some(file.metadata()?.gid()).filter(|_| self.sees_ids);
        }
        self.add(entry, file.filter(|_| found.kind() == FileKind::Regular))
    }
}

/// A snapshot's review.
#[derive(Clone, Copy)]
pub struct Saved<'a> {
    pub file: &'a File,
    /// Its group ids and ACLs are of another host or user.
    pub is_imported: bool,
}

fn is_valid_path(path: &[u8]) -> bool {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    path.is_empty() || path.split(|byte| *byte == b'/').all(is_name)
}

fn create_file(tree: &Tree, path: &[u8]) -> Result<File> {
    let (flags, (above, name)) =
        (OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, split(path));
    Ok(fs::openat(tree.directory(above)?, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

impl Entry {
    fn check(&self) -> Result<()> {
        let edges =
            self.data.iter().flat_map(|(start, end)| [*start, *end]).chain([self.size, i64::MAX as u64]);
        let has_valid_paths = self.link.iter().chain([&self.path]).all(|path| is_valid_path(&path.0));
        let has_valid_times = self.accessed.1.max(self.modified.1) < 1_000_000_000;
        let has_valid_gid = self.gid != Some(u32::MAX);
        ensure!(edges.is_sorted() && has_valid_paths && has_valid_times && has_valid_gid, "it is not valid");
        Ok(())
    }

    fn fill(&self, mut file: &File, input: &mut impl Read) -> Result<()> {
        for &(start, end) in &self.data {
            file.seek(SeekFrom::Start(start))?;
            ensure!(io::copy(&mut input.take(end - start), &mut file)? == end - start, "it is cut short");
        }
        Ok(file.set_len(self.size)?)
    }

    fn times(&self) -> Timestamps {
        let time = |(tv_sec, nanos): (i64, u32)| Timespec { tv_sec, tv_nsec: nanos.into() };
        Timestamps { last_access: time(self.accessed), last_modification: time(self.modified) }
    }
}

impl Saved<'_> {
    /// Fills a review that has just been made, and that nobody else uses yet.
    /// `lower` is the directory that it is a review of.
    pub(super) fn unpack(
        self,
        directory: &Path,
        (lower, rules): (&Path, &PathRules),
        is_git_directory: bool,
    ) -> Result<()> {
        let originals = directory.join(LAYER).join(ORIGINALS);
        std::fs::create_dir_all(&originals)?;
        let mut unpacker = Unpacker {
            directory,
            upper: Tree::open(&directory.join(LAYER).join(UPPER))?,
            originals: Tree::open(&originals)?,
            is_imported: self.is_imported,
            lower,
            rules,
            directories: Vec::new(),
            moved: Vec::new(),
        };
        let (mut input, mut line) = (BufReader::new(crate::snapshot::reopen(self.file)?), Vec::new());
        while input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
            let entry: Entry = serde_json::from_slice(&std::mem::take(&mut line))?;
            let shown = crate::archive::shown(&entry.path.0);
            let add = || {
                entry.check()?;
                if entry.is_git_directory != is_git_directory {
                    return Ok(input.seek_relative(crate::snapshot::manifest::total(&entry.data) as i64)?);
                }
                unpacker.add(entry, &mut input)
            };
            add().map_err(|error| anyhow!("{shown:?}: {}", Failure::from(error)))?;
        }
        std::fs::write(originals.join(MOVED_INODES), &unpacker.moved)?;
        // A directory's mode may forbid the way to what is in it.
        let finish =
            |entry: &Entry| unpacker.set_attributes(&unpacker.upper.directory(&entry.path.0)?.into(), entry);
        unpacker.directories.iter().rev().try_for_each(finish)
    }
}

struct Unpacker<'a> {
    directory: &'a Path,
    upper: Tree,
    originals: Tree,
    is_imported: bool,
    lower: &'a Path,
    rules: &'a PathRules,
    directories: Vec<Entry>,
    /// The new `MOVED_INODES`.
    moved: Vec<u8>,
}

impl Unpacker<'_> {
    /// No gofer of this user's has checked the changes of an imported review.
    fn check_change(&self, path: &[u8], is_git_directory: bool) -> Result<()> {
        let is = |name: &str| split(path).1.eq_ignore_ascii_case(name.as_bytes());
        let is_in_git = is_git_directory || super::git::dot_git_of(path).is_some();
        let is_pointer = is(".git") || is_in_git && (is("commondir") || is("gitdir"));
        ensure!(!self.is_imported || !is_pointer, "an imported review may not lead git to another directory");
        let matches = self.rules.locate(&self.lower.join(OsStr::from_bytes(path)), FileKind::Regular);
        match matches.read_only_rule().filter(|_| self.is_imported) {
            Some(rule) => bail!("an imported review may not change it: {}", self.rules.0[rule].label),
            None => Ok(()),
        }
    }

    fn add(&mut self, entry: Entry, input: &mut impl Read) -> Result<()> {
        let path = &entry.path.0;
        match entry.part {
            Part::Upper => self.add_upper(entry, input),
            Part::Originals if is_original(path) => entry.fill(&create_file(&self.originals, path)?, input),
            Part::Originals => bail!("it is not valid"),
            Part::Journal => {
                ensure!(
                    entry.format == VERSION,
                    "it has format {}, which needs a newer cloison",
                    entry.format
                );
                // What is read is then no more than the snapshot holds.
                let (mut frames, size) = (Vec::new(), crate::snapshot::manifest::total(&entry.data));
                input.take(size).read_to_end(&mut frames)?;
                let mut journal = Vec::new();
                for (path, record) in Record::decode_all(&mut &frames[..]) {
                    ensure!(is_valid_path(&path), "the journal has a path that is not valid");
                    if record.is_removed {
                        self.check_change(&path, entry.is_git_directory)?;
                    }
                    record.encode(&path, &mut journal)?;
                }
                Ok(std::fs::write(self.directory.join(JOURNAL), journal)?)
            }
        }
    }

    fn add_upper(&mut self, entry: Entry, input: &mut impl Read) -> Result<()> {
        let (path, kind) = (&entry.path.0[..], FileType::from_raw_mode(entry.mode));
        let (above, name) = (self.upper.directory(split(path).0)?, split(path).1);
        ensure!(entry.data.is_empty() || kind.is_file() && entry.link.is_none(), "it is not valid");
        if !kind.is_dir() || entry.link.is_some() {
            self.check_change(path, entry.is_git_directory)?;
        }
        match (kind, &entry.link) {
            (_, Some(Bytes(first))) => {
                let (directory, first) = (self.upper.directory(split(first).0)?, split(first).1);
                return Ok(fs::linkat(directory, first, above, name, AtFlags::empty())?);
            }
            (FileType::Directory, _) if path.is_empty() => {}
            (FileType::Directory, _) => fs::mkdirat(&above, name, Mode::RWXU)?,
            (FileType::RegularFile, _) => {
                let file = create_file(&self.upper, path)?;
                entry.fill(&file, input).and_then(|()| self.set_attributes(&file, &entry))?
            }
            (FileType::Symlink, _) => fs::symlinkat(&entry.target.0[..], &above, name)?,
            (FileType::Fifo | FileType::Socket, _) => {
                fs::mknodat(&above, name, kind, Mode::empty(), 0)?;
                fs::chmodat(&above, name, Mode::from_raw_mode(entry.mode & 0o777), AtFlags::empty())?
            }
            _ => bail!("it is of a kind that a review cannot have"),
        }
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        if entry.is_moved && !self.is_imported {
            self.moved.extend(fs::statat(&above, name, flags)?.st_ino.to_le_bytes());
        }
        match kind {
            FileType::Directory => self.directories.push(entry),
            FileType::RegularFile => {}
            _ => fs::utimensat(&above, name, &entry.times(), flags)?,
        }
        Ok(())
    }

    fn set_attributes(&self, file: &File, entry: &Entry) -> Result<()> {
        if entry.path.0.is_empty() {
            // The new review's root has got the workspace's present attributes.
            read_xattrs(file, b"user.")?.keys().try_for_each(|name| fs::fremovexattr(file, &name[..]))?;
        }
        // The user may have left the group.
        let _ = std::os::unix::fs::fchown(file, None, entry.gid.filter(|_| !self.is_imported));
        let is_kept =
            |name: &[u8]| name.starts_with(b"user.") || name.starts_with(ACL_PREFIX) && !self.is_imported;
        // An ACL sets the mode, which may then forbid the other attributes. It is listed last.
        for (Bytes(name), Bytes(value)) in entry.xattrs.iter().filter(|(name, _)| is_kept(&name.0)) {
            fs::fsetxattr(file, &name[..], value, XattrFlags::empty())?;
        }
        let allowed = if FileType::from_raw_mode(entry.mode).is_dir() { 0o3777 } else { 0o1777 };
        fs::fchmod(file, Mode::from_raw_mode(entry.mode & allowed))?;
        Ok(fs::futimens(file, &entry.times())?)
    }
}
