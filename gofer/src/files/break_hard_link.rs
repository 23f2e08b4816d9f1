//! Breaks hard links before a write, so that the write does not change a file outside the writable exports.
//!
//! Package managers link a project's files to a store that every project shares. Before such a file changes, a copy
//! takes its place under each name that it has inside. Every request that can come here holds `request_lock`
//! exclusively, so no guest changes the number of links meanwhile.

use super::copy::TempFile;
use super::links::Name;
use super::resolve::{PathFd, join, split};
use super::{Action, Export, Server};
use crate::protocol::{Operation, RenameMode};
use abi::{errno::*, file::FileKind};
use rustix::fs::{self, OFlags, RenameFlags, StatVfsMountFlags};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

const REASON: &str = "it has a hard link outside the writable directories";

/// A read-only mount within an export is outside too.
fn is_inside(file: &PathFd) -> bool {
    file.export.breaks_hard_links
        && fs::fstatvfs(&file.fd).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}

impl Export {
    /// Whether this request must hold `request_lock` exclusively.
    pub(super) fn may_break_hard_link(&self, operation: &Operation) -> bool {
        use Operation::*;
        self.breaks_hard_links
            && matches!(operation, Open { write: true } | Change(_) | SetXattr { .. } | RemoveXattr { .. })
    }
}

impl Server {
    fn name_of(&self, file: &PathFd, entry: &[u8]) -> Option<Name> {
        let export =
            self.exports.iter().position(|it| it.breaks_hard_links && std::ptr::eq(it, file.export))?;
        Some((export, join(file.relative_path.as_ref()?, entry)))
    }

    /// To be called before the file itself changes.
    pub(super) fn break_hard_link(&self, file: &PathFd, act: Action) -> SysResult<()> {
        let export = file.export;
        if !export.breaks_hard_links || file.is(FileKind::Directory) || act == Action::Link {
            return Ok(());
        }
        if file.relative_path.is_none() {
            // Its last name may be outside. Only a descriptor that this function has checked before is open for writing.
            let is_own = file.status.links == 0 || fs::fcntl_getfl(&file.fd)?.intersects(OFlags::ACCMODE);
            return if is_own { Ok(()) } else { Err(EACCES) };
        }
        if file.status.links < 2 || self.is_private(file.status.identity.device) || !is_inside(file) {
            return Ok(());
        }
        let status = export.host_status(&file.fd, b"")?;
        let names = self.links.names(&self.exports, &status, is_inside);
        if names.len() >= status.links as usize {
            return Ok(());
        }
        // A file that is an export by itself has no directory to hold a copy.
        if file.relative_path().is_empty() {
            return Err(self.deny(act, export, b"", REASON));
        }
        self.replace_by_copy(file, &names)
    }

    fn replace_by_copy(&self, file: &PathFd, names: &[Name]) -> SysResult<()> {
        let (export, (above, name)) = (file.export, split(file.relative_path()));
        let directory = export.follow(above)?;
        let (temp, _) = TempFile::copy(file, directory.fd.as_fd(), false)?;
        let copy = temp.pin()?;
        if file.is(FileKind::Regular) {
            temp.sync()?;
        }
        // A lookup may come at any moment, and must find either file under the same numbers.
        let replacement = export.replacement(file, &copy)?;
        export.identities.prepare(&replacement);
        let renamed = temp.rename(&directory.fd, name, RenameFlags::empty());
        renamed.inspect_err(|_| export.identities.abandon(&replacement))?;
        // A hard link cannot cross exports. A name in another export keeps the old file, until a write copies that too.
        let in_export = |(other, path): &Name| {
            Some(
                self.exports[*other]
                    .host_path(path)
                    .strip_prefix(&export.source)
                    .ok()?
                    .as_os_str()
                    .as_bytes()
                    .to_vec(),
            )
        };
        let paths: Vec<_> = names.iter().filter_map(in_export).collect();
        let outcome = paths.iter().filter(|path| *path != file.relative_path()).try_for_each(|path| {
            let directory = export.follow(split(path).0)?;
            TempFile::link(&copy, directory.fd.as_fd())?.rename(
                &directory.fd,
                split(path).1,
                RenameFlags::empty(),
            )
        });
        export.identities.commit(replacement);
        file.fd.replace(copy);
        let own = self.name_of(file, b"").ok_or(EIO)?.0;
        self.links.note_names(
            &export.host_status(&file.fd, b"")?,
            paths.into_iter().map(|path| (own, path)),
            true,
        );
        outcome
    }

    /// `file` has its status from before the link.
    pub(super) fn note_link(&self, file: &PathFd, directory: &PathFd, name: &[u8]) {
        if let Some(new) = self.name_of(directory, name)
            && let Ok(status) = file.export.host_status(&file.fd, b"")
        {
            self.links.note_names(
                &status,
                self.name_of(file, b"").into_iter().chain([new]),
                file.status.links < 2,
            );
        }
    }

    pub(super) fn note_rename(
        &self,
        [from, to]: [&PathFd; 2],
        [name, new_name]: [&[u8]; 2],
        mode: RenameMode,
    ) {
        if let (Some((export, old)), Some((_, new))) = (self.name_of(from, name), self.name_of(to, new_name))
        {
            let moves = [[&old[..], &new], [&new, &old]];
            self.links.note_moves(export, &moves[..if mode == RenameMode::Exchange { 2 } else { 1 }]);
        }
    }
}
