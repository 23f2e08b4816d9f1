//! Translates between the guest's git index and the host's, which differ where the guest does not see the host's files.

use super::publish::MAX_HOOK;
use super::scope::{Scope, is_within};
use super::{FileId, GuardedDirectory, Notice};
use crate::files::resolve::{PathFd, join, split};
use crate::files::rules::RuleMatches;
use crate::files::{Action, Event};
use crate::git::config;
use crate::git::index::{self, Entry, Index};
use crate::git::journal::Change;
use crate::git::programs::PathRole;
use crate::git::proposal::Subject;
use crate::protocol::{FileStat, Time};
use abi::{errno::*, file::FileKind};
use gix_index::entry::{Flags, Stat, stat};
use gix_ref::bstr::ByteSlice;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub const HIDDEN_BUT_TRACKED: &str =
    "it is hidden but tracked, so `git show` can read it; `--hide .git` leaves the repository out";
/// The memory that the guest's assume-unchanged and skip-worktree flags of all indexes may take.
const MAX_FLAGS_BYTES: usize = 64 << 20;
/// The memory that the entries held back from one index may take.
const MAX_HELD_BYTES: usize = 64 << 10;
const FLAGS_OVERHEAD: usize = 64;

/// Assume-unchanged and skip-worktree flags, by path.
pub type FlagsByPath = BTreeMap<Vec<u8>, Flags>;

/// The entries that a guest has staged and that are held back.
#[derive(Clone, Default)]
pub struct Held {
    guest_entries: Vec<Entry>,
    /// The host index's entries for those paths. Once the user stages something else there, the guest sees that.
    host_entries: Vec<Entry>,
}

impl Held {
    fn covers(&self, path: &[u8]) -> bool {
        self.guest_entries.iter().any(|entry| index::overlaps(&entry.path, path))
    }
}

/// The files of a worktree that a guest does not see as the host has them.
struct MaskedFiles {
    top: PathBuf,
    rules: RuleMatches,
    /// `None` if the worktree's root is outside the sandbox.
    scope: Option<Arc<Scope>>,
}

impl<'a> GuardedDirectory<'a, '_> {
    /// For the top of a git directory. `None` if there can be no such file.
    fn masked_files(&self) -> Option<MaskedFiles> {
        let (top, rules) = (self.worktree()?, &self.server.policy.rules);
        let scope = match self.server.export_of(&top) {
            Some((export, path)) => Some(self.server.scope_at(self.git, export, path).ok()?),
            None => None,
        };
        let match_state = rules.locate(&top, FileKind::Directory);
        let has_hooks =
            |scope: &Arc<Scope>| scope.guarded.iter().any(|(_, kind)| *kind > PathRole::ScriptOrConfig);
        (rules.may_hide(&match_state) || scope.as_ref().is_none_or(has_hooks)).then_some(MaskedFiles {
            top,
            rules: match_state,
            scope,
        })
    }

    fn is_hook(&self, masked: &MaskedFiles, path: &[u8]) -> bool {
        let file = masked.top.join(OsStr::from_bytes(path));
        match &masked.scope {
            Some(scope) => scope.role_of(&file).is_some_and(|kind| kind > PathRole::ScriptOrConfig),
            None => self
                .git
                .host_config
                .guarded
                .iter()
                .any(|(top, kind)| *kind > PathRole::ScriptOrConfig && file.starts_with(top)),
        }
    }

    fn is_masked(&self, masked: &MaskedFiles, path: &[u8]) -> bool {
        let file = masked.top.join(OsStr::from_bytes(path));
        // The entry may be a submodule, which a pattern for directories hides.
        let hidden = |kind| self.server.policy.rules.descend(&masked.rules, path, kind).hidden.is_some();
        self.is_hook(masked, path)
            || masked.scope.is_none() && self.server.export_of(&file).is_none()
            || hidden(FileKind::Regular)
            || hidden(FileKind::Directory) && self.is_directory(&file)
    }

    fn is_directory(&self, path: &Path) -> bool {
        self.server.pin_host_path(path).is_some_and(|file| !file.is(FileKind::Regular))
    }

    fn parse_index(&self, bytes: &[u8]) -> Option<Index> {
        let hash = config::object_format(&self.settings().ok()?);
        let index = Index::parse(bytes, hash)?;
        let Some(shared) = index.shared_part() else { return Some(index) };
        // Gitoxide maps both parts of a split index, so it gets copies that no guest can truncate.
        let (tmpfs, name) = (&self.git.tmpfs, self.git.number().to_string());
        fs::mkdirat(tmpfs, &name, Mode::RWXU).ok()?;
        let copies = fs::openat(tmpfs, &name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let copies = self.directory.export.pin(copies, None).ok()?;
        let join = || {
            let rest = self.server.child(self.directory, shared.as_bytes()).ok()?;
            let whole = rest.contents(index::MAX_SIZE).ok()?;
            // If the shared part were itself split, the reader would open a third file.
            Index::parse(&whole, hash)?.shared_part().is_none().then_some(())?;
            for (name, bytes) in [(shared.as_bytes(), &whole[..]), (b"index", bytes)] {
                self.git
                    .install(&copies, name, &index::strip_optional_extensions(bytes, hash)?.0, &rest.status)
                    .ok()?;
            }
            Index::join(format!("{}/index", copies.fd.as_fd().as_raw_fd()).as_ref(), hash)
        };
        let whole = join();
        [shared.as_bytes(), b"index"].iter().for_each(|name| _ = copies.remove(name, false));
        let _ = fs::unlinkat(tmpfs, &name, AtFlags::REMOVEDIR);
        whole
    }

    /// The status of the guest's copy of a hook, if that is the blob `id`.
    fn status_of_copy(&self, masked: &MaskedFiles, path: &[u8], id: gix_hash::ObjectId) -> Option<Stat> {
        let host_path = masked.top.join(OsStr::from_bytes(path));
        let (export, path) = self.server.export_of(&host_path)?;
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

    /// For the top of a git directory: the paths in its worktree that git runs or reads as configuration.
    pub(super) fn guarded_paths(&self) -> Vec<Vec<u8>> {
        let Some(top) = self.worktree() else { return Vec::new() };
        let scope = self
            .server
            .export_of(&top)
            .and_then(|(export, path)| self.server.scope_at(self.git, export, path).ok());
        let given = self.git.host_config.guarded.iter().map(|(path, _)| Path::new(path));
        let all = scope.iter().flat_map(|scope| &scope.guarded).map(|(path, _)| &**path).chain(given);
        let inner = |path: &Path| match path.strip_prefix(&top) {
            Ok(rest) => Some(rest.as_os_str().as_bytes().to_vec()),
            Err(_) => is_within(&top, path).then(Vec::new),
        };
        let mut paths: Vec<_> = all.filter_map(inner).collect();
        paths.sort();
        paths.dedup();
        paths
    }

    /// Whether this git directory has a sparse checkout. `change` is the name and text of a config file about to be
    /// written.
    fn is_sparse(&self, change: Option<(&[u8], &[u8])>) -> bool {
        let Ok([git_dir, common]) = self.repository() else { return false };
        let read = |directory: &PathFd, name: &[u8]| {
            let text = match change
                .filter(|it| it.0 == name && directory.relative_path() == git_dir.relative_path())
            {
                Some((_, text)) => text.to_vec(),
                None => directory.contents_of(name, config::MAX_SIZE).unwrap_or_default(),
            };
            config::parse(&text).unwrap_or_default()
        };
        let is_on = |settings: &[config::Setting], section, name| {
            config::last(settings, section, name).is_some_and(|value| value.eq_ignore_ascii_case(b"true"))
        };
        let mut settings = read(&common, b"config");
        if is_on(&settings, "extensions", "worktreeconfig") {
            settings.extend(read(&git_dir, b"config.worktree"));
        }
        is_on(&settings, "core", "sparsecheckout")
    }

    /// Whether these settings would end a sparse checkout and leave its skip-worktree flags set. Git rechecks
    /// those flags only in a sparse checkout.
    pub(super) fn leaves_stale_skip_worktree(&self, name: &[u8], text: &[u8]) -> bool {
        let index = || self.parse_index(&self.directory.contents_of(b"index", index::MAX_SIZE).ok()?);
        self.is_sparse(None)
            && !self.is_sparse(Some((name, text)))
            && index().is_some_and(|it| {
                it.ignore_changes_flags().values().any(|it| it.contains(Flags::SKIP_WORKTREE))
            })
    }

    fn warn_if_hidden_is_tracked(&self, masked: &MaskedFiles, index: &Index) {
        let is_hidden = |path: &&[u8]| {
            self.server.policy.rules.descend(&masked.rules, path, FileKind::Regular).hidden.is_some()
        };
        if !self.git.has_warned_of_hidden.load(Relaxed)
            && !self.is_created_by_guest()
            && let Some(path) = index.entries().map(|(path, _)| path).find(is_hidden)
        {
            self.git.has_warned_of_hidden.store(true, Relaxed);
            let file = masked.top.join(OsStr::from_bytes(path));
            self.server.notify(Notice::Warning(Event::new(
                Action::Read,
                &file,
                Some(HIDDEN_BUT_TRACKED.into()),
            )));
        }
    }

    pub(super) fn index_for_guest(&self, bytes: Vec<u8>) -> SysResult<Vec<u8>> {
        let private = self.git.guest_index_flags.lock().get(&FileId::of(&self.directory.status)).cloned();
        let held = self.git.staged.lock().get(&FileId::of(&self.directory.status)).cloned();
        let masked = self.masked_files();
        // If the index cannot be read, git itself will report that.
        let index =
            (masked.is_some() || private.is_some() || held.is_some()).then(|| self.parse_index(&bytes));
        let Some(mut index) = index.flatten() else { return Ok(bytes) };
        if let Some(held) = held.filter(|held| index.select(|path| held.covers(path)) == held.host_entries) {
            index.replace(|path| held.covers(path), held.guest_entries.iter());
        }
        if let Some(private) = private {
            index.set_ignore_changes_flags(|path, index_flags| {
                private.get(path).map_or(index_flags, |more| index_flags | *more)
            });
        }
        if let Some(masked) = masked {
            self.warn_if_hidden_is_tracked(&masked, &index);
            index.set_ignore_changes_flags(|path, index_flags| {
                if self.is_masked(&masked, path) { index_flags | Flags::SKIP_WORKTREE } else { index_flags }
            });
            index.refresh_skipped(|path, id| {
                self.is_hook(&masked, path).then(|| self.status_of_copy(&masked, path, id))?
            });
        }
        index.into_bytes(bytes).ok_or(EIO)
    }

    /// Leaves `index` only the flags that the host's index has and those of a sparse checkout. Returns the guest's others.
    fn take_guest_flags(
        &self,
        index: &mut Index,
        old: Option<&Index>,
        masked: Option<&MaskedFiles>,
    ) -> SysResult<FlagsByPath> {
        let (known, is_sparse) =
            (old.map(Index::ignore_changes_flags).unwrap_or_default(), self.is_sparse(None));
        // Git treats every file below a directory entry of a sparse index as skip-worktree.
        if !is_sparse && index.entries().any(|(path, _)| path.ends_with(b"/") && !known.contains_key(path)) {
            return Err(self.deny(Action::Write, b"index", "it is sparse, and the checkout is not"));
        }
        let (top, mut private) = (self.worktree().unwrap_or_default(), FlagsByPath::new());
        let is_absent = |path: &[u8]| self.server.pin_host_path(&top.join(OsStr::from_bytes(path))).is_none();
        let had_directories = known.keys().any(|path| path.ends_with(b"/"));
        index.set_ignore_changes_flags(|path, mut index_flags| {
            let mut allowed = known.get(path).copied().unwrap_or(Flags::empty());
            if had_directories && path.find_iter("/").any(|end| known.contains_key(&path[..=end])) {
                allowed |= Flags::SKIP_WORKTREE;
            }
            if masked.is_some_and(|masked| self.is_masked(masked, path)) {
                index_flags.set(Flags::SKIP_WORKTREE, allowed.contains(Flags::SKIP_WORKTREE));
            } else if is_sparse && (index_flags - allowed).contains(Flags::SKIP_WORKTREE) && is_absent(path) {
                allowed |= Flags::SKIP_WORKTREE;
            }
            private.extend(
                Some(index_flags - allowed).filter(|it| !it.is_empty()).map(|it| (path.to_vec(), it)),
            );
            index_flags & allowed
        });
        Ok(private)
    }

    /// Replaces the entries of `index` that the supervisor refuses with those of `before`. Only the guest's index keeps
    /// the refused ones.
    fn hold_back_hooks(
        &self,
        index: &mut Index,
        before: &[Entry],
        is_guarded: impl Fn(&[u8]) -> bool,
    ) -> SysResult<()> {
        let id = FileId::of(&self.directory.status);
        let known = BTreeSet::from_iter(before.iter().map(|it| (&it.path, it.mode, &it.id)));
        let mut news = index.select(is_guarded);
        news.retain(|it| !known.contains(&(&it.path, it.mode, &it.id)));
        let (mut held, mut bytes) = (Held::default(), 0);
        for entry in news.into_iter().filter(|_| self.can_track_hooks()) {
            if !self.propose(Subject::Staged(entry.clone()))? {
                bytes += entry.path.len() + FLAGS_OVERHEAD;
                if bytes > MAX_HELD_BYTES {
                    return Err(self.deny(Action::Write, b"index", "it has too many new hooks"));
                }
                held.guest_entries.push(entry);
            }
        }
        if held.guest_entries.is_empty() {
            self.git.staged.lock().remove(&id);
            return Ok(());
        }
        // The other stages of a conflicted path are held back too.
        held.guest_entries = index.select(|path| held.covers(path));
        index.replace(|path| held.covers(path), before.iter().filter(|it| held.covers(&it.path)));
        held.host_entries = index.select(|path| held.covers(path));
        self.git.staged.lock().insert(id, held);
        Ok(())
    }

    fn store_guest_flags(&self, index_flags: FlagsByPath) -> SysResult<()> {
        let (mut all, id) = (self.git.guest_index_flags.lock(), FileId::of(&self.directory.status));
        all.remove(&id);
        if !index_flags.is_empty() {
            let paths = all.values().chain([&index_flags]).flat_map(FlagsByPath::keys);
            if paths.map(|path| path.len() + FLAGS_OVERHEAD).sum::<usize>() > MAX_FLAGS_BYTES {
                return Err(ENOSPC);
            }
            all.insert(id, index_flags);
        }
        Ok(())
    }

    /// With such an index the host's git would take the file, which the guest could not write, for the user's own edit.
    fn check_masked(&self, [old, new]: [&Index; 2], masked: &MaskedFiles) -> SysResult<()> {
        let (is_sparse, skipped) = (self.is_sparse(None), old.ignore_changes_flags());
        let is_left_out = |path: &[u8]| {
            let is_skipped = skipped.get(path).is_some_and(|it| it.contains(Flags::SKIP_WORKTREE));
            is_sparse && (is_skipped || !old.has(path))
        };
        let is_behind =
            |path: &[u8]| self.is_masked(masked, path) && !self.is_hook(masked, path) && !is_left_out(path);
        let Some(path) = old.first_difference(new, is_behind) else { return Ok(()) };
        let file = masked.top.join(OsStr::from_bytes(&path));
        let advice = match self.server.export_of(&file) {
            Some(_) => "which is hidden: run that git command on the host".into(),
            None => format!("which is outside the sandbox: run cloison in {}", masked.top.display()),
        };
        Err(self.deny(
            Action::Write,
            b"index",
            &format!("git would have to change {}, {advice}", file.display()),
        ))
    }

    /// Restores the flags that were set only for the guest. `None` if the host's index needs no update.
    pub(super) fn index_for_host(&self, bytes: Vec<u8>) -> SysResult<Option<Vec<u8>>> {
        let Some(mut index) = self.parse_index(&bytes).filter(Index::has_valid_paths) else {
            return Err(self.deny(Action::Write, b"index", "it is not a sound index of git's"));
        };
        let (masked, guarded) = (self.masked_files(), self.guarded_paths());
        let (is_in_layer, mut private) = (self.directory.export.layer.is_some(), FlagsByPath::new());
        let has_flags = masked.is_some() || !index.ignore_changes_flags().is_empty() || index.is_sparse();
        let needs_old = has_flags || is_in_layer || !guarded.is_empty();
        let old = needs_old.then(|| self.directory.contents_of(b"index", index::MAX_SIZE)).transpose()?;
        let old = old.and_then(|old| self.parse_index(&old));
        if let Some((masked, old)) = masked.as_ref().zip(old.as_ref()) {
            // The guest has started afresh, from the files that it sees.
            if self.overlay_entry(b"index").is_some_and(|it| it.is_whiteout) {
                index.complete(old, |path| self.is_masked(masked, path));
            }
            if !self.is_new() {
                self.check_masked([old, &index], masked)?;
            }
        }
        if has_flags {
            private = self.take_guest_flags(&mut index, old.as_ref(), masked.as_ref())?;
        }
        if !guarded.is_empty() {
            let is_guarded = |path: &[u8]| guarded.iter().any(|it| index::overlaps(it, path));
            index.forget_trees(is_guarded);
            let before = old.as_ref().map(|old| old.select(is_guarded)).unwrap_or_default();
            if before != index.select(is_guarded) {
                self.record(b"index", false, || Ok(Change::Staged(before.clone())))?;
            }
            self.hold_back_hooks(&mut index, &before, is_guarded)?;
        }
        let start = self.git.journal.lock().start;
        if index.has_status_since(start) {
            self.record(b"status", false, || Ok(Change::Refreshed(start)))?;
        }
        self.store_guest_flags(private)?;
        if is_in_layer {
            // A copy in the layer would go stale at the host's next commit.
            if old.is_some_and(|old| old.stages_the_same(&index)) {
                return Ok(None);
            }
            self.copy_up_head()?;
        }
        index.into_bytes(bytes).ok_or(EIO).map(Some)
    }

    /// Copies the files that determine `HEAD` into a review's layer. The guest's index is based on that commit, so the
    /// guest must not see the host's next one.
    fn copy_up_head(&self) -> SysResult<()> {
        let [git_dir, common] = self.repository()?;
        let hold = |path: &[u8], missing: Option<Vec<u8>>| {
            let (above, name) = split(path);
            let (directory, file) = (git_dir.export.follow(above), git_dir.export.follow(path));
            let (mut status, text) = match (file, missing) {
                (Ok(file), _) if !file.fd.is_lower() => return file.contents(index::MAX_SIZE),
                (Ok(file), _) => (file.status, file.contents(index::MAX_SIZE)?),
                (Err(_), Some(text)) => (FileStat { mode: 0o644, ..git_dir.status }, text),
                (Err(_), None) => return Ok(Vec::new()),
            };
            // The next run would drop a copy that has the host's time too.
            status.modified.nanos ^= 1;
            let make = |above: PathFd<'a>, name| above.ensure_directory(name);
            let directory = directory
                .or_else(|_| above.split(|byte| *byte == b'/').try_fold(git_dir.export.open_root()?, make))?;
            self.git.install(&directory, name, &text, &status).and(Ok(text))
        };
        let tables = hold(&join(common.relative_path(), b"reftable/tables.list"), None)?;
        // The host removes tables as it merges them.
        for table in tables.lines().filter(|name| !name.contains(&b'/')) {
            hold(&join(common.relative_path(), &join(b"reftable", table)), None)?;
        }
        let head = hold(&join(git_dir.relative_path(), b"HEAD"), None)?;
        if let Some(branch) = head
            .trim_ascii_end()
            .strip_prefix(b"ref: ")
            .filter(|it| it.starts_with(b"refs/heads/") && tables.is_empty())
        {
            let packed = self.packed_value(&common, branch)?.map(|id| format!("{id}\n").into_bytes());
            hold(&join(common.relative_path(), branch), packed)?;
        }
        Ok(())
    }
}
