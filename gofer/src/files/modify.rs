//! Requests that change names or attributes. On a read-only export the host refuses each of them.

use super::git::Creation;
use super::resolve::{PathFd, join};
use super::{Action, Outcome, Owners, Server};
use crate::protocol::*;
use abi::{errno::*, file::FileKind};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid};

const SET_ID: u32 = 0o6000;

impl Server {
    pub(super) fn create(&self, directory: &PathFd, name: &[u8], new: &NewFile, access: Access) -> Outcome {
        let export = directory.export;
        let kind = match new {
            NewFile::Regular | NewFile::Unnamed => FileKind::Regular,
            NewFile::Directory => FileKind::Directory,
            NewFile::Symlink(_) => FileKind::Symlink,
            NewFile::Fifo => FileKind::Fifo,
            NewFile::Socket | NewFile::BoundSocket => FileKind::Socket,
        };
        let (name, relative_path, guarded_dir) = if matches!(new, NewFile::Unnamed) {
            self.check_change(directory, Action::Create)?;
            (&b"."[..], None, None)
        } else {
            self.check_entry(directory, directory.entry(name)?, kind, Action::Create)?;
            (name, Some(join(directory.relative_path(), name)), self.guarded_directory(directory)?)
        };
        let creation = guarded_dir
            .as_ref()
            .map_or(Ok(Creation::Host), |guarded_dir| guarded_dir.prepare_creation(name, kind))?;
        let is_checked = matches!(creation, Creation::Checked);
        let directory = if let Creation::Private(upper) = &creation { upper } else { directory };
        match creation {
            Creation::Uncovered => {}
            _ if relative_path.is_some() => directory.copy_up_for_create(name)?,
            _ => directory.ensure_upper()?,
        }
        let wanted_mode = export.permit_mode(access.mode, kind) & if is_checked { 0o775 } else { !0 };
        // Set-id bits wait until the file has its owner.
        let mode = Mode::from_raw_mode(wanted_mode & !SET_ID);
        let open = |flags| {
            export.pin(
                fs::openat(&directory.fd, name, flags | OFlags::RDWR | OFlags::CLOEXEC, mode)?,
                relative_path,
            )
        };
        let made =
            |result: rustix::io::Result<()>| result.map_err(Errno::from).and_then(|()| directory.child(name));
        let mut channel = None;
        let mut file = match new {
            _ if matches!(creation, Creation::Uncovered) => directory.child(name),
            NewFile::Regular => open(OFlags::CREATE | OFlags::EXCL),
            NewFile::Unnamed => open(OFlags::TMPFILE),
            NewFile::Directory => made(fs::mkdirat(&directory.fd, name, mode)),
            NewFile::Symlink(target) => made(fs::symlinkat(&target[..], &directory.fd, name)),
            NewFile::Fifo => made(fs::mknodat(&directory.fd, name, FileType::Fifo, mode, 0)),
            NewFile::Socket => made(fs::mknodat(&directory.fd, name, FileType::Socket, mode, 0)),
            NewFile::BoundSocket => {
                channel = Some(directory.bind_socket(name)?);
                directory.child(name)
            }
        }?;
        // A directory that was only hidden by a whiteout is still the host's.
        let is_new = !matches!(creation, Creation::Uncovered);
        guarded_dir
            .iter()
            .filter(|_| is_new)
            .try_for_each(|guarded_dir| guarded_dir.finish_creation(name, &file))?;
        let chooses_owner = export.owners == Owners::Unchanged && is_new;
        let rest = Change {
            uid: Some(access.uid).filter(|uid| chooses_owner && *uid != file.status.uid),
            gid: Some(access.gid).filter(|gid| chooses_owner && *gid != file.status.gid),
            // bind(2) takes no mode.
            mode: Some(wanted_mode)
                .filter(|mode| mode & SET_ID & !file.status.mode != 0 || channel.is_some()),
            ..Change::default()
        };
        if rest.uid.or(rest.gid).or(rest.mode).is_some() {
            file = file.change(&rest)?;
        }
        let found = self.describe(&file, true)?;
        let empty = found.watch.is_some() && file.is_empty_directory();
        self.note(Action::Create, &file, b"");
        let fd = if is_checked {
            Some(file.open(false)?)
        } else {
            (kind == FileKind::Regular).then(|| file.fd.into()).or(channel)
        };
        Ok((Reply::Created { file: found, empty }, fd))
    }

    /// Checks and reports a change to the file itself.
    pub(super) fn permit(&self, file: &PathFd, act: Action, change: &Change) -> SysResult<()> {
        self.check_change(file, act)?;
        self.check_git_change(file, change)?;
        self.note(act, file, b"");
        self.break_hard_link(file, act)?;
        file.ensure_upper()
    }

    pub(super) fn open_writer(&self, file: &PathFd) -> Outcome {
        self.check_change(file, Action::Write)?;
        let is_checked = self.check_git_write(file)?;
        self.break_hard_link(file, Action::Write)?;
        file.ensure_upper()?;
        let fd = file.open_without_copy_up(!is_checked)?;
        // The host takes capabilities and set-id bits away at a write, but not at one through a mapping.
        if file.export.owners != Owners::Unchanged {
            file.drop_capabilities()?;
        }
        let mode = file.export.permit_mode(file.status.mode, file.kind());
        if file.status.mode & SET_ID & !mode != 0 {
            fs::chmodat(CWD, file.path(), Mode::from_raw_mode(mode), AtFlags::empty())?;
        }
        self.note(Action::Write, file, b"");
        let reply = match (file.fd.is_replaced(), file.status.is_copy) {
            (true, _) => Reply::Copied,
            (false, true) => Reply::FileInfo(self.describe(file, false)?),
            (false, false) => Reply::Done,
        };
        Ok((reply, Some(fd)))
    }

    pub(super) fn link(&self, file: &PathFd, directory: &PathFd, name: &[u8]) -> SysResult<Reply> {
        if file.is(FileKind::Directory) {
            return Err(EPERM);
        }
        if !std::ptr::eq(file.export, directory.export) {
            return Err(EXDEV);
        }
        self.check_entry(directory, directory.entry(name)?, file.kind(), Action::Create)?;
        self.check_git_link(file)?;
        self.permit(file, Action::Link, &Change::default())?;
        let reply = self.link_for_git(file, directory, name)?;
        self.note_link(file, directory, name);
        self.aliases.lock().note_link(&file.status);
        self.note(Action::Create, directory, name);
        Ok(reply)
    }

    /// For an entry, if there is one, that is about to be removed or replaced.
    fn check_removal(&self, directory: &PathFd, name: &[u8], act: Action) -> SysResult<()> {
        if directory.export.start.is_free() {
            return Ok(());
        }
        match self.child(directory, name) {
            Err(ENOENT) => Ok(()),
            file => self.check_entry(directory, name, file?.kind(), act),
        }
    }

    pub(super) fn remove(&self, directory: &PathFd, name: &[u8], is_directory: bool) -> SysResult<()> {
        self.check_removal(directory, directory.entry(name)?, Action::Remove)?;
        let has_changed = match self.guarded_directory(directory)? {
            Some(guarded_dir) => guarded_dir.remove(name, is_directory)?,
            None => directory.remove(name, is_directory).and(Ok(true))?,
        };
        if has_changed {
            self.note(Action::Remove, directory, name);
        }
        Ok(())
    }

    pub(super) fn rename(
        &self,
        [from, to]: [&PathFd; 2],
        [name, new_name]: [&[u8]; 2],
        mode: RenameMode,
    ) -> SysResult<Reply> {
        let export = from.export;
        if !std::ptr::eq(export, to.export) {
            return Err(EXDEV);
        }
        self.check_holds_no_export(from, from.entry(name)?)?;
        self.check_holds_no_export(to, to.entry(new_name)?)?;
        if !export.start.is_free() || export.layer.is_some() {
            let moves = [(from, name, to, new_name), (to, new_name, from, name)];
            for (from, name, to, new_name) in &moves[..if mode == RenameMode::Exchange { 2 } else { 1 }] {
                let file = self.child(from, name)?;
                self.check_move(&file, to, new_name)?;
                self.check_removal(to, new_name, Action::RenameTo)?;
                self.check_copies(&file)?;
            }
        }
        let reply = self.rename_for_git([from, to], [name, new_name], mode)?;
        self.note_rename([from, to], [name, new_name], mode);
        self.note(Action::RenameFrom, from, name);
        self.note(Action::RenameTo, to, new_name);
        Ok(reply)
    }
}

impl PathFd<'_> {
    pub(super) fn link(&self, directory: &PathFd, name: &[u8]) -> SysResult<()> {
        directory.copy_up_for_create(name)?;
        self.ensure_upper()?;
        Ok(fs::linkat(CWD, self.path(), &directory.fd, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    pub(super) fn remove(&self, name: &[u8], directory: bool) -> SysResult<()> {
        if let Some(layer) = self.layer() {
            return layer.remove(self, name, directory);
        }
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        Ok(fs::unlinkat(&self.fd, self.entry(name)?, flags)?)
    }

    pub(super) fn rename(
        &self,
        name: &[u8],
        to: &PathFd,
        new_name: &[u8],
        mode: RenameMode,
    ) -> SysResult<()> {
        if let Some(layer) = self.layer().and(to.layer())
            && !layer.prepare_rename([self, to], [name, new_name], mode)?
        {
            return Ok(());
        }
        let flags = match mode {
            RenameMode::Replace => RenameFlags::empty(),
            RenameMode::NoReplace => RenameFlags::NOREPLACE,
            RenameMode::Exchange => RenameFlags::EXCHANGE,
        };
        Ok(fs::renameat_with(&self.fd, self.entry(name)?, &to.fd, to.entry(new_name)?, flags)?)
    }

    /// Returns the file with its new status.
    pub(super) fn change(self, change: &Change) -> SysResult<Self> {
        self.ensure_upper()?;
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
            let mode = self.export.permit_mode(mode, self.kind());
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
            fs::utimensat(&self.fd, c"", &times, AtFlags::EMPTY_PATH)?;
        }
        self.export.pin(self.fd, self.relative_path)
    }

    fn change_owner(&self, uid: Option<u32>, gid: Option<u32>) -> SysResult<()> {
        let uid = uid.filter(|uid| *uid != self.status.uid && *uid != u32::MAX);
        let gid = gid.filter(|gid| *gid != self.status.gid && *gid != u32::MAX);
        if self.export.owners != Owners::Unchanged && uid.or(gid).is_some() {
            return Err(EPERM);
        }
        Ok(fs::chownat(&self.fd, c"", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?)
    }

    pub(super) fn sync_file_system(&self) -> SysResult<()> {
        let fd = if self.is(FileKind::Directory) { self.open_directory() } else { self.open(false) };
        Ok(fs::syncfs(fd?)?)
    }

    pub(super) fn sync_directory(&self) -> SysResult<()> {
        self.layer().iter().try_for_each(|layer| layer.sync())?;
        Ok(fs::fsync(self.open_directory()?)?)
    }
}
