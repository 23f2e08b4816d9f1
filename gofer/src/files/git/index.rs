//! The guest's index and the host's, which differ where the guest does not see the host's files.

use super::publish::MAX_HOOK;
use super::scope::Scope;
use super::{Notice, View};
use crate::files::resolve::{Pinned, join, split};
use crate::files::rules::Position;
use crate::files::{Act, Event};
use crate::git::config;
use crate::git::index::{self, Index};
use crate::git::programs::Use;
use crate::protocol::{Status, Time};
use abi::{errno::*, file::FileKind};
use gix_index::entry::{Stat, stat};
use gix_ref::bstr::ByteSlice;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

/// The files of a worktree that a guest does not see as the host has them.
struct Unseen {
    top: PathBuf,
    rules: Position,
    /// `None` if its top is outside the sandbox.
    scope: Option<Arc<Scope>>,
}

impl<'a> View<'a, '_> {
    /// For the top of a git directory. `None` if there can be no such file.
    fn unseen_files(&self) -> Option<Unseen> {
        let (top, rules) = (self.worktree()?, &self.server.oversight.rules);
        let scope = match self.server.export_of(&top) {
            Some((export, path)) => Some(self.server.scope_at(self.git, export, path).ok()?),
            None => None,
        };
        let position = rules.locate(&top, FileKind::Directory);
        let has_hooks = |scope: &Arc<Scope>| scope.guarded.iter().any(|(_, kind)| *kind > Use::Obeyed);
        (rules.may_hide(&position) || scope.as_ref().is_none_or(has_hooks)).then_some(Unseen {
            top,
            rules: position,
            scope,
        })
    }

    fn is_hook(&self, unseen: &Unseen, path: &[u8]) -> bool {
        let file = unseen.top.join(OsStr::from_bytes(path));
        match &unseen.scope {
            Some(scope) => scope.use_of(&file).is_some_and(|kind| kind > Use::Obeyed),
            None => self
                .git
                .surroundings
                .guarded
                .iter()
                .any(|(top, kind)| *kind > Use::Obeyed && file.starts_with(top)),
        }
    }

    fn is_unseen(&self, unseen: &Unseen, path: &[u8]) -> bool {
        let file = unseen.top.join(OsStr::from_bytes(path));
        // It may be a submodule, which a pattern for directories hides.
        let hidden = |kind| self.server.oversight.rules.descend(&unseen.rules, path, kind).hidden.is_some();
        self.is_hook(unseen, path)
            || unseen.scope.is_none() && self.server.export_of(&file).is_none()
            || hidden(FileKind::Regular)
            || hidden(FileKind::Directory) && self.is_directory(&file)
    }

    fn is_directory(&self, path: &std::path::Path) -> bool {
        self.server.pin_host_path(path).is_some_and(|file| !file.is(FileKind::Regular))
    }

    fn parse_index(&self, bytes: &[u8]) -> Option<Index> {
        let hash = config::object_format(&self.settings().ok()?);
        let index = Index::parse(bytes, hash)?;
        let Some(shared) = index.shared_part() else { return Some(index) };
        // The reader maps both parts, so it gets copies that no guest can cut short.
        let (store, name) = (&self.git.store, self.git.number().to_string());
        fs::mkdirat(store, &name, Mode::RWXU).ok()?;
        let copies = fs::openat(store, &name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let copies = self.directory.export.pin(copies, None).ok()?;
        let join = || {
            let rest = self.server.child(self.directory, shared.as_bytes()).ok()?;
            let whole = rest.contents(index::MAX_SIZE).ok()?;
            // It would be followed to a third part.
            Index::parse(&whole, hash)?.shared_part().is_none().then_some(())?;
            for (name, bytes) in [(shared.as_bytes(), &whole[..]), (b"index", bytes)] {
                self.git.install(&copies, name, &index::essentials(bytes, hash)?.0, &rest.status).ok()?;
            }
            Index::join(format!("{}/index", copies.fd.as_fd().as_raw_fd()).as_ref(), hash)
        };
        let whole = join();
        [shared.as_bytes(), b"index"].iter().for_each(|name| _ = copies.remove(name, false));
        let _ = fs::unlinkat(store, &name, AtFlags::REMOVEDIR);
        whole
    }

    /// The status of the guest's copy of a hook, if that is the blob `id`.
    fn status_of_copy(&self, unseen: &Unseen, path: &[u8], id: gix_hash::ObjectId) -> Option<Stat> {
        let place = unseen.top.join(OsStr::from_bytes(path));
        let (export, path) = self.server.export_of(&place)?;
        let file = self.server.follow(export, path).ok().filter(|file| self.is_private(file))?;
        let blob =
            gix_object::compute_hash(id.kind(), gix_object::Kind::Blob, &file.contents(MAX_HOOK).ok()?);
        let (status, time) =
            (file.status, |time: Time| stat::Time { secs: time.seconds as u32, nsecs: time.nanos });
        let [ino, size] = [status.identity.inode, status.size].map(|number| number as u32);
        let (mtime, ctime) = (time(status.modified), time(status.changed));
        (blob.ok()? == id).then_some(Stat {
            mtime,
            ctime,
            dev: 0,
            ino,
            uid: status.uid,
            gid: status.gid,
            size,
        })
    }

    pub(super) fn index_for_guest(&self, bytes: Vec<u8>) -> SysResult<Vec<u8>> {
        let Some(unseen) = self.unseen_files() else { return Ok(bytes) };
        // Git will say what is wrong with it.
        let Some(mut index) = self.parse_index(&bytes) else { return Ok(bytes) };
        index.skip(|path| self.is_unseen(&unseen, path).then_some(true));
        index.refresh_skipped(|path, id| {
            self.is_hook(&unseen, path).then(|| self.status_of_copy(&unseen, path, id))?
        });
        index.into_bytes(bytes).ok_or(EIO)
    }

    /// The bits that are there for the guest's sake become what they were. `None` if the host needs nothing of it.
    pub(super) fn index_for_host(&self, bytes: Vec<u8>) -> SysResult<Option<Vec<u8>>> {
        let Some(mut index) = self.parse_index(&bytes).filter(Index::is_sound) else {
            return Err(self.deny(Act::Write, b"index", "it is not a sound index of git's"));
        };
        let (unseen, is_in_layer) = (self.unseen_files(), self.directory.export.layer.is_some());
        let needs_old = unseen.is_some() || is_in_layer || index.overlooked(false).next().is_some();
        let old = needs_old.then(|| self.directory.contents_of(b"index", index::MAX_SIZE)).transpose()?;
        let old = old.and_then(|old| self.parse_index(&old));
        if let Some(unseen) = &unseen {
            // The guest has started afresh, from the files that it sees.
            if let Some(old) = old.as_ref().filter(|_| self.cover(b"index").is_some_and(|it| it.is_whiteout))
            {
                index.complete(old, |path| self.is_unseen(unseen, path));
            }
            let skipped = old.as_ref().map(Index::skipped).unwrap_or_default();
            index.skip(|path| self.is_unseen(unseen, path).then(|| skipped.contains(path)));
        }
        old.iter().for_each(|old| self.tell_of_surprises([old, &index], unseen.as_ref()));
        if is_in_layer {
            // A copy in the layer would go stale at the host's next commit.
            if old.is_some_and(|old| old.stages_the_same(&index)) {
                return Ok(None);
            }
            self.hold_head()?;
        }
        index.into_bytes(bytes).ok_or(EIO).map(Some)
    }

    fn tell_of_surprises(&self, [old, new]: [&Index; 2], unseen: Option<&Unseen>) {
        let tell = |path: &[u8], what: &str| {
            let file = self.worktree().unwrap_or_default().join(OsStr::from_bytes(path));
            self.server.tell(Notice::Warning(Event::new(Act::Write, &file, Some(what.into()))));
        };
        let mut settings = self.settings().unwrap_or_default();
        let own = self.directory.contents_of(b"config.worktree", config::MAX_SIZE).ok();
        settings.extend(own.and_then(|text| config::parse(&text)).unwrap_or_default());
        // Git writes the index of a sparse checkout before it says that it is one. It then clears the bit of a file that is there.
        let is_sparse = config::last(&settings, "core", "sparsecheckout").is_some()
            || self.directory.export.follow(&join(self.directory.route(), b"info/sparse-checkout")).is_ok();
        let known: BTreeSet<_> = old.overlooked(is_sparse).collect();
        if let Some(path) = new.overlooked(is_sparse).find(|path| !known.contains(path)) {
            tell(
                path,
                "the sandbox has told git to overlook changes to it; `git ls-files -v` marks all such files",
            );
        }
        let Some(unseen) = unseen else { return };
        let is_behind = |path: &&[u8]| {
            old.id_of(path) != new.id_of(path) && self.is_unseen(unseen, path) && !self.is_hook(unseen, path)
        };
        if let Some(path) = new.entries().chain(old.entries()).map(|(path, _)| path).find(is_behind) {
            tell(
                path,
                "git's index has another version now, which the sandbox could not write; `git status` on the host lists all such files, and `git restore` brings them up to date",
            );
        }
    }

    /// Copies what says which commit is checked out into a review's layer. The guest's index is about that commit, so
    /// the guest must not see the host's next one.
    fn hold_head(&self) -> SysResult<()> {
        let [own, common] = self.repository()?;
        let hold = |path: &[u8], missing: Option<Vec<u8>>| {
            let (above, name) = split(path);
            let (directory, file) = (own.export.follow(above), own.export.follow(path));
            let (mut status, text) = match (file, missing) {
                (Ok(file), _) if !file.fd.is_lower() => return file.contents(index::MAX_SIZE),
                (Ok(file), _) => (file.status, file.contents(index::MAX_SIZE)?),
                (Err(_), Some(text)) => (Status { mode: 0o644, ..own.status }, text),
                (Err(_), None) => return Ok(Vec::new()),
            };
            // The next run would drop a copy that has the host's time too.
            status.modified.nanos ^= 1;
            let make = |above: Pinned<'a>, name| above.ensure_directory(name);
            let directory = directory
                .or_else(|_| above.split(|byte| *byte == b'/').try_fold(own.export.open_root()?, make))?;
            self.git.install(&directory, name, &text, &status).and(Ok(text))
        };
        let tables = hold(&join(common.route(), b"reftable/tables.list"), None)?;
        // The host removes tables as it merges them.
        for table in tables.lines().filter(|name| !name.contains(&b'/')) {
            hold(&join(common.route(), &join(b"reftable", table)), None)?;
        }
        let head = hold(&join(own.route(), b"HEAD"), None)?;
        if let Some(branch) = head
            .trim_ascii_end()
            .strip_prefix(b"ref: ")
            .filter(|it| it.starts_with(b"refs/heads/") && tables.is_empty())
        {
            let packed = self.packed_value(&common, branch)?.map(|id| format!("{id}\n").into_bytes());
            hold(&join(common.route(), branch), packed)?;
        }
        Ok(())
    }
}
