//! Requests that change names or attributes. On a read-only export the host refuses each of them.

use super::resolve::Pinned;
use super::{Outcome, Owners, Server};
use crate::protocol::*;
use abi::{errno::*, file::FileKind};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid};

const SET_ID: u32 = 0o6000;

impl Server {
    pub(super) fn create(&self, directory: &Pinned, name: &[u8], new: &NewFile, access: Access) -> Outcome {
        let export = directory.export;
        let name = if matches!(new, NewFile::Unnamed) { b"." } else { directory.entry(name)? };
        let wanted_mode = export.owners.permit_mode(access.mode, matches!(new, NewFile::Directory));
        // Set-id bits wait until the file has its owner.
        let mode = Mode::from_raw_mode(wanted_mode & !SET_ID);
        let open = |flags| {
            export.pin(fs::openat(&directory.fd, name, flags | OFlags::RDWR | OFlags::CLOEXEC, mode)?)
        };
        let made =
            |result: rustix::io::Result<()>| result.map_err(Errno::from).and_then(|()| directory.child(name));
        let mut file = match new {
            NewFile::Regular => open(OFlags::CREATE | OFlags::EXCL),
            NewFile::Unnamed => open(OFlags::TMPFILE),
            NewFile::Directory => made(fs::mkdirat(&directory.fd, name, mode)),
            NewFile::Symlink(target) => made(fs::symlinkat(&target[..], &directory.fd, name)),
            NewFile::Fifo => made(fs::mknodat(&directory.fd, name, FileType::Fifo, mode, 0)),
            NewFile::Socket => made(fs::mknodat(&directory.fd, name, FileType::Socket, mode, 0)),
        }?;
        let chooses_owner = export.owners == Owners::Unchanged;
        let rest = Change {
            uid: Some(access.uid).filter(|uid| chooses_owner && *uid != file.status.uid),
            gid: Some(access.gid).filter(|gid| chooses_owner && *gid != file.status.gid),
            mode: Some(wanted_mode).filter(|mode| mode & SET_ID & !file.status.mode != 0),
            ..Change::default()
        };
        if rest.uid.or(rest.gid).or(rest.mode).is_some() {
            file = file.change(&rest)?;
        }
        let found = self.describe(&file, true)?;
        let empty = found.watch.is_some() && file.is_empty_directory();
        let fd = matches!(new, NewFile::Regular | NewFile::Unnamed).then_some(file.fd);
        Ok((Reply::Created { file: found, empty }, fd))
    }
}

impl Pinned<'_> {
    pub(super) fn link(&self, directory: &Pinned, name: &[u8]) -> SysResult<()> {
        Ok(fs::linkat(CWD, self.path(), &directory.fd, directory.entry(name)?, AtFlags::SYMLINK_FOLLOW)?)
    }

    pub(super) fn remove(&self, name: &[u8], directory: bool) -> SysResult<()> {
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        Ok(fs::unlinkat(&self.fd, self.entry(name)?, flags)?)
    }

    pub(super) fn rename(
        &self,
        name: &[u8],
        to: &Pinned,
        new_name: &[u8],
        mode: RenameMode,
    ) -> SysResult<()> {
        let flags = match mode {
            RenameMode::Replace => RenameFlags::empty(),
            RenameMode::NoReplace => RenameFlags::NOREPLACE,
            RenameMode::Exchange => RenameFlags::EXCHANGE,
        };
        Ok(fs::renameat_with(&self.fd, self.entry(name)?, &to.fd, to.entry(new_name)?, flags)?)
    }

    /// Returns the file with its new status.
    pub(super) fn change(self, change: &Change) -> SysResult<Self> {
        if change.uid.or(change.gid).is_some() {
            self.change_owner(change.uid, change.gid)?;
        }
        if let Some(size) = change.size {
            fs::ftruncate(self.open(true)?, size)?;
        }
        if let Some(mode) = change.mode {
            if self.is(FileKind::Symlink) {
                return Err(EOPNOTSUPP);
            }
            let mode = self.export.owners.permit_mode(mode, self.is(FileKind::Directory));
            fs::chmodat(CWD, self.path(), Mode::from_raw_mode(mode), AtFlags::empty())?;
        }
        if change.accessed.or(change.modified).is_some() {
            let time = |time| match time {
                None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
                Some(NewTime::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                Some(NewTime::At(Time { seconds, nanos })) => {
                    Timespec { tv_sec: seconds, tv_nsec: nanos.into() }
                }
            };
            let times =
                Timestamps { last_access: time(change.accessed), last_modification: time(change.modified) };
            fs::utimensat(CWD, self.path(), &times, AtFlags::empty())?;
        }
        self.export.pin(self.fd)
    }

    fn change_owner(&self, uid: Option<u32>, gid: Option<u32>) -> SysResult<()> {
        let uid = uid.filter(|uid| *uid != self.status.uid && *uid != u32::MAX);
        let gid = gid.filter(|gid| *gid != self.status.gid && *gid != u32::MAX);
        if self.export.owners != Owners::Unchanged && uid.or(gid).is_some() {
            return Err(EPERM);
        }
        Ok(fs::chownat(&self.fd, c"", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?)
    }

    pub(super) fn sync_directory(&self) -> SysResult<()> {
        Ok(fs::fsync(self.open_directory()?)?)
    }
}
