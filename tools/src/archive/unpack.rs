//! Unpacks on the host a tar stream that a sandbox has made, and that may be hostile.
//!
//! No symbolic link is followed, and no file that exists is written to: it is replaced. So nothing outside the destination
//! can change. No device is made, and no file gets a set-id bit or a capability.

use super::{directory_below, shown, split};
use abi::file::FileKind;
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use sentry::archive::{BLOCK, Decoded, Decoder, Entry, Kind, is_below, padding};
use std::fs::File;
use std::io::{BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

struct Unpacker<'a, R> {
    input: R,
    top: BorrowedFd<'a>,
    name: &'a [u8],
    keeps_owners: bool,
}

/// Unpacks in `top` a stream that holds only `name` and what is below it, or anything if `name` is empty.
pub fn unpack(input: impl Read, top: BorrowedFd<'_>, name: &[u8], keeps_owners: bool) -> Result<()> {
    let mut unpacker = Unpacker { input: BufReader::with_capacity(64 << 10, input), top, name, keeps_owners };
    // The directories above the current entry. Each gets its mode and time once its contents are in.
    let mut open: Vec<Entry> = Vec::new();
    loop {
        let entry = unpacker.next_entry()?;
        let is_done =
            |directory: &mut Entry| !entry.as_ref().is_some_and(|it| is_below(&it.path, &directory.path));
        while let Some(directory) = open.pop_if(is_done) {
            unpacker.finish_directory(&directory).with_context(|| shown(&directory.path))?;
        }
        let Some(entry) = entry else { break };
        unpacker.create(&entry).with_context(|| shown(&entry.path))?;
        open.extend((entry.kind == Kind::Directory).then_some(entry));
    }
    // The sandbox's verdict comes with the stream's end.
    let rest = std::io::copy(&mut unpacker.input.take(4 * BLOCK as u64), &mut std::io::sink())?;
    ensure!(rest == BLOCK as u64, "the archive does not end properly");
    Ok(())
}

fn times(entry: &Entry) -> Timestamps {
    let time = Timespec { tv_sec: entry.modified.seconds, tv_nsec: entry.modified.nanos };
    Timestamps { last_access: time, last_modification: time }
}

fn mode(entry: &Entry) -> Mode {
    Mode::from_raw_mode(entry.mode) - Mode::SUID - Mode::SGID
}

/// Calls `create`, after it has removed any file but a directory that has the name.
fn replace<T>(
    parent: &OwnedFd,
    name: &[u8],
    create: impl Fn() -> rustix::io::Result<T>,
) -> rustix::io::Result<T> {
    match create() {
        Err(Errno::EXIST) => fs::unlinkat(parent, name, AtFlags::empty()).and_then(|()| create()),
        result => result,
    }
}

impl<R: Read> Unpacker<'_, R> {
    fn read_exact(&mut self, room: &mut [u8]) -> Result<()> {
        match self.input.read_exact(room) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("the archive ends too soon"),
            result => Ok(result?),
        }
    }

    fn next_entry(&mut self) -> Result<Option<Entry>> {
        let (mut decoder, mut block) = (Decoder::default(), [0; BLOCK]);
        loop {
            self.read_exact(&mut block)?;
            match decoder.header(&block)? {
                Decoded::End => return Ok(None),
                Decoded::Entry(entry) => return Ok(Some(entry)),
                Decoded::Extension(size) => {
                    let mut data = vec![0; size];
                    self.read_exact(&mut data)?;
                    decoder.extend(&data)?;
                }
            }
        }
    }

    /// The directory that holds a path, and the name in it.
    fn locate<'p>(&self, path: &'p [u8]) -> Result<(OwnedFd, &'p [u8])> {
        let was_asked_for = self.name.is_empty() || path == self.name || is_below(path, self.name);
        ensure!(was_asked_for && !path.is_empty(), "the sandbox sent a file that was not asked for");
        let (parent, name) = split(path);
        Ok((directory_below(self.top, parent)?, name))
    }

    fn owner(&self, entry: &Entry) -> Option<(Option<Uid>, Option<Gid>)> {
        self.keeps_owners.then(|| (Some(Uid::from_raw(entry.uid)), Some(Gid::from_raw(entry.gid))))
    }

    fn create(&mut self, entry: &Entry) -> Result<()> {
        let (parent, name) = self.locate(&entry.path)?;
        match &entry.kind {
            Kind::Directory => {
                return match fs::mkdirat(&parent, name, Mode::RWXU) {
                    Err(Errno::EXIST) if directory_below(&parent, name).is_ok() => Ok(()),
                    Err(Errno::EXIST) => bail!("a directory cannot replace a file or a symbolic link"),
                    result => Ok(result?),
                };
            }
            Kind::Regular(size) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(replace(&parent, name, || {
                    fs::openat(&parent, name, flags, Mode::RUSR | Mode::WUSR)
                })?);
                let copied = std::io::copy(&mut (&mut self.input).take(*size), &mut file)?;
                ensure!(copied == *size, "the archive ends too soon");
                self.read_exact(&mut [0; BLOCK][..padding(*size)])?;
                return self.set_attributes(file.as_fd(), entry);
            }
            Kind::HardLink(target) => {
                let (from, from_name) = self.locate(target)?;
                ensure!(*target != entry.path, "it is a link to itself");
                return Ok(replace(&parent, name, || {
                    fs::linkat(&from, from_name, &parent, name, AtFlags::empty())
                })?);
            }
            Kind::Symlink(target) => replace(&parent, name, || fs::symlinkat(&target[..], &parent, name))?,
            Kind::Special(FileKind::Fifo, _) => {
                replace(&parent, name, || fs::mknodat(&parent, name, FileType::Fifo, mode(entry), 0))?
            }
            Kind::Special(..) => {
                log::warn!("{} is a device, and was left out", shown(&entry.path));
                return Ok(());
            }
        }
        if let Some((uid, gid)) = self.owner(entry) {
            fs::chownat(&parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
                .context("cannot keep its owner")?;
        }
        Ok(fs::utimensat(&parent, name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn finish_directory(&self, entry: &Entry) -> Result<()> {
        let (parent, name) = self.locate(&entry.path)?;
        let directory =
            fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        self.set_attributes(directory.as_fd(), entry)
    }

    fn set_attributes(&self, file: BorrowedFd<'_>, entry: &Entry) -> Result<()> {
        for (name, value) in entry.xattrs.iter().filter(|(name, _)| name.starts_with(b"user.")) {
            match fs::fsetxattr(file, &name[..], value, XattrFlags::empty()) {
                Err(Errno::OPNOTSUPP) => {}
                result => result.with_context(|| format!("cannot set {}", shown(name)))?,
            }
        }
        if let Some((uid, gid)) = self.owner(entry) {
            fs::fchown(file, uid, gid).context("cannot keep its owner")?;
        }
        fs::fchmod(file, mode(entry))?;
        Ok(fs::futimens(file, &times(entry))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::Packer;
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::path::Path;

    /// Unpacks entries in `top/in`, beside `top/outside/kept`, which must not change.
    fn unpack_beside(
        name: &str,
        prepare: fn(&Path),
        entries: &[(&str, Kind)],
    ) -> (Result<()>, tempfile::TempDir) {
        let top = tempfile::tempdir().unwrap();
        let (inside, outside) = (top.path().join("in"), top.path().join("outside"));
        [&inside, &outside].iter().for_each(|path| std::fs::create_dir(path).unwrap());
        std::fs::write(outside.join("kept"), "kept").unwrap();
        prepare(top.path());
        let state = || {
            let status = |path: &Path| {
                path.metadata().map(|it| (it.permissions().mode(), it.mtime(), it.len())).unwrap()
            };
            (outside.read_dir().unwrap().count(), status(&outside), status(&outside.join("kept")))
        };
        let (before, mut packer) = (state(), Packer::new(Vec::new()));
        for (path, kind) in entries {
            packer.put(&Entry::new(*path, kind.clone(), 0o6777), std::io::repeat(b'x')).unwrap();
        }
        let result = unpack(
            &packer.finish().unwrap()[..],
            File::open(inside).unwrap().as_fd(),
            name.as_bytes(),
            false,
        );
        assert_eq!(state(), before);
        (result, top)
    }

    #[test]
    fn nothing_outside_the_destination_changes() {
        let (file, link) = (Kind::Regular(1), |target: &str| Kind::Symlink(target.into()));
        for entries in [
            vec![("../outside/new", file.clone())],
            vec![("a", link("../outside")), ("a/new", file.clone())],
            vec![("a", link("../outside")), ("a", Kind::Directory)],
            vec![("a", Kind::Directory), ("a", link("../outside"))],
            vec![("a", link("../outside")), ("b", Kind::HardLink("a/kept".into()))],
            vec![("b", Kind::HardLink("../outside/kept".into()))],
            vec![("", file.clone())],
        ] {
            assert!(unpack_beside("", |_| (), &entries).0.is_err(), "{entries:?}");
        }
        unpack_beside("", |_| (), &[("a", link("../outside/kept")), ("a", file.clone())]).0.unwrap();
        let link_outside =
            |top: &Path| std::fs::hard_link(top.join("outside/kept"), top.join("in/a")).unwrap();
        unpack_beside("", link_outside, &[("a", file)]).0.unwrap();
    }

    #[test]
    fn only_what_was_asked_for_is_made() {
        let sibling = |top: &Path| std::fs::write(top.join("in/ab"), "").unwrap();
        for entry in [("ab", Kind::Regular(1)), ("a", Kind::HardLink("ab".into()))] {
            let error = unpack_beside("a", sibling, &[entry]).0.unwrap_err();
            assert!(format!("{error:#}").contains("not asked for"));
        }
    }

    #[test]
    fn there_is_no_device_and_no_set_id_bit() {
        let device = Kind::Special(FileKind::CharDevice, abi::file::DeviceId::new(1, 3));
        let (result, top) =
            unpack_beside("", |_| (), &[("d", Kind::Directory), ("f", Kind::Regular(1)), ("null", device)]);
        result.unwrap();
        let mode =
            |name| top.path().join("in").join(name).symlink_metadata().map(|it| it.mode() & 0o7777).ok();
        assert_eq!(["d", "f", "null"].map(mode), [Some(0o777), Some(0o777), None]);
    }
}
