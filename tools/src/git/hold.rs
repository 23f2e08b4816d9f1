//! Holds back a guest's refs, stashes and staged files if the host's git would install a guest's hook from them.

use super::HostFiles;
use super::guarded::{GuardedFileChecker, HoldReason, UNREADABLE};
use super::lost_refs::{MAX_LINES, describe};
use super::prior_state::PriorState;
use super::refs::{GitDir, Refs, STASH, Target};
use crate::text::shell_quote;
use anyhow::{Context, Result};
use gix_hash::ObjectId;
use gix_object::bstr::{BStr, BString, ByteSlice};
use gofer::git::index::{self, Entry, Index, overlaps};
use gofer::git::layout::{INDEX_LOCK, KEPT_REFS};
use gofer::git::programs::Files;
use gofer::git_guard::kept_name;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How many times a git lock file is polled before it counts as one that the guest left behind.
const LOCK_ATTEMPTS: usize = 50;
/// A branch with no commit, for a `HEAD` that has had no harmless value.
const UNBORN: &str = "refs/heads/held-back";

/// Holds back the changes to one git directory.
pub struct Hold<'a> {
    pub repo: &'a GitDir,
    pub check: &'a mut GuardedFileChecker,
    top: PathBuf,
    /// The objects that the user has been told of.
    pub held: &'a mut BTreeSet<ObjectId>,
    lines: &'a mut usize,
}

/// Restores the owner's permissions on the directories above a file, which a guest may have removed.
pub fn restore_access(file: &Path, top: &Path) {
    for directory in
        Vec::from_iter(file.ancestors().skip(1).take_while(|it| it.starts_with(top))).iter().rev()
    {
        let mode =
            directory.symlink_metadata().ok().filter(|it| it.is_dir()).map(|it| it.permissions().mode());
        if let Some(mode) = mode.filter(|mode| mode & 0o700 != 0o700) {
            // If this fails, the operation that needs it reports the error.
            let _ = std::fs::set_permissions(directory, PermissionsExt::from_mode(mode | 0o700));
        }
    }
}

fn break_lock(file: &Path) {
    let lock = file.with_added_extension("lock");
    for _ in (0..LOCK_ATTEMPTS).take_while(|_| lock.symlink_metadata().is_ok()) {
        std::thread::sleep(Duration::from_millis(20));
    }
    let _ = std::fs::remove_file(&lock).or_else(|_| std::fs::remove_dir_all(&lock));
}

impl GitDir {
    /// Reads the index, and also returns the file's bytes.
    pub fn index(&self) -> Option<(Index, Vec<u8>)> {
        let (path, mut bytes) = (self.git_dir.join("index"), Vec::new());
        path.is_file().then_some(())?;
        std::fs::File::open(&path).ok()?.take(index::MAX_SIZE).read_to_end(&mut bytes).ok()?;
        let index = Index::parse(&bytes, self.hash)?;
        // Only the host's git writes a split index.
        Some((if index.shared_part().is_some() { Index::join(&path, self.hash)? } else { index }, bytes))
    }

    /// Replaces the index and keeps its mtime, by which git finds the entries that are racily clean.
    pub fn replace_index(&self, contents: &[u8]) -> Result<()> {
        let file = self.git_dir.join("index");
        let time = file.metadata()?.modified()?;
        self.replace(&file, contents)?;
        Ok(std::fs::File::open(file)?.set_modified(time)?)
    }

    fn file_of(&self, name: &[u8]) -> PathBuf {
        self.git_dir.join(OsStr::from_bytes(name))
    }

    /// Sets or removes a ref, whatever a guest has left in the way.
    pub fn force(&self, name: &BStr, target: Option<Target>, message: Option<&BStr>) -> Result<()> {
        let files =
            [self.file_of(name), self.common.join("packed-refs"), self.git_dir.join("reftable/tables.list")];
        for file in &files {
            restore_access(file, &self.common);
            break_lock(file);
        }
        self.set(name, target.clone(), message).or_else(|error| match &target {
            _ if self.has_reftable() => Err(error),
            // Gitoxide will not replace a file that it cannot read.
            Some(Target::Id(id)) => self.replace(&files[0], format!("{id}\n").as_bytes()),
            Some(Target::Symbolic(other)) => self.replace(&files[0], &[b"ref: ", &other[..], b"\n"].concat()),
            None => {
                std::fs::remove_file(&files[0]).map_err(|_| error).and_then(|()| self.set(name, None, None))
            }
        })
    }

    /// Sets a ref below `refs/cloison`, and takes no lock. A reftable gets none.
    pub fn write_loose(&self, name: &str, id: ObjectId) -> Result<()> {
        if self.has_reftable() {
            return Ok(());
        }
        let file = self.common.join(name);
        restore_access(&file, &self.common);
        std::fs::create_dir_all(file.with_file_name(""))?;
        self.replace(&file, format!("{id}\n").as_bytes())
    }

    /// Removes the gofer's lock from a new git directory, if it has one.
    pub fn unlock_index(&self) -> Result<()> {
        let lock = self.git_dir.join("index.lock");
        if HostFiles.read(&lock).as_deref() == Some(INDEX_LOCK) {
            restore_access(&lock, &self.common);
            std::fs::remove_file(lock)?;
        }
        Ok(())
    }

    /// Reports how many held-back values got no warning of their own, out of `lines` in all.
    pub fn warn_of_the_rest(&self, lines: usize) {
        if lines > MAX_LINES {
            let (more, git) = (lines - MAX_LINES, self.git_command());
            log::warn!("{more} more are held back, which this lists: {git} for-each-ref refs/{KEPT_REFS}");
        }
    }

    pub fn replace(&self, file: &Path, contents: &[u8]) -> Result<()> {
        let mut temporary = tempfile::NamedTempFile::new_in(&self.git_dir)?;
        temporary.write_all(contents)?;
        temporary.as_file().set_permissions(PermissionsExt::from_mode(
            self.git_dir.metadata()?.permissions().mode() & 0o666,
        ))?;
        temporary.persist(file).map(drop).with_context(|| format!("cannot write {}", file.display()))
    }
}

/// The ref that keeps a value that is held back.
pub fn held_name(name: &[u8], id: ObjectId) -> String {
    format!("refs/{KEPT_REFS}/held-{}", kept_name(name, &id))
}

impl GuardedFileChecker {
    pub fn target(&mut self, target: &Target) -> Result<(), HoldReason> {
        match target {
            Target::Id(id) => self.commits(*id),
            // Any other ref is checked by itself.
            Target::Symbolic(name) => {
                let is_kept = name.to_ascii_lowercase().starts_with_str(format!("refs/{KEPT_REFS}/"));
                if name.starts_with(b"refs/") && !is_kept { Ok(()) } else { Err(UNREADABLE) }
            }
        }
    }
}

impl<'a> Hold<'a> {
    pub fn new(
        repo: &'a GitDir,
        check: &'a mut GuardedFileChecker,
        held: &'a mut BTreeSet<ObjectId>,
        lines: &'a mut usize,
    ) -> Self {
        let worktrees = repo.worktrees();
        let top = worktrees.iter().find(|[git_dir, _]| *git_dir == repo.git_dir).or(worktrees.first());
        Self { repo, check, top: top.map(|[_, top]| top.clone()).unwrap_or_default(), held, lines }
    }

    /// Gives a guest's value a ref, so that it is not pruned.
    pub fn keep(&mut self, name: &[u8], id: ObjectId) -> Result<()> {
        self.held.insert(id);
        let kept = held_name(name, id);
        let repo = GitDir::new(&self.repo.common, &self.repo.common);
        if self.check.objects.has(id) {
            repo.force(kept.as_str().into(), Some(Target::Id(id)), None)
        } else {
            Ok(())
        }
    }

    /// Warns that something is held back. `remedy` is a shell command that takes it all the same.
    pub fn warn(&mut self, what: &str, HoldReason { path, .. }: &HoldReason, remedy: Option<String>) {
        let why = match path {
            Some(path) => format!(
                "changes {}, which git runs or obeys",
                self.top.join(OsStr::from_bytes(path)).display()
            ),
            None => "cannot be checked for hooks".into(),
        };
        let remedy = remedy.map(|it| format!("; to take it once you have read it: {it}")).unwrap_or_default();
        *self.lines += 1;
        if *self.lines <= MAX_LINES {
            log::warn!("{what} is held back, since it {why}{remedy}");
        }
    }

    /// The nearest first-parent ancestor of `reason`'s commit that need not be held back.
    fn before(&mut self, mut reason: HoldReason) -> Option<Target> {
        for _ in 0..MAX_LINES {
            let parent = *self.check.objects.commit(reason.commit?)?.parents.first()?;
            match self.check.commits(parent) {
                Ok(()) => return Some(Target::Id(parent)),
                Err(earlier) => reason = earlier,
            }
        }
        None
    }

    fn hold_ref(&mut self, refs: &Refs, name: &BStr, earlier: &[Option<Target>]) -> Result<()> {
        let target = refs.targets.get(name);
        let verdict = match target {
            _ if target.is_some() && target == earlier.first().and_then(Option::as_ref) => Ok(()),
            Some(target) => self.check.target(target),
            // Git reads some files that gitoxide does not.
            None if self.repo.file_of(name).is_file() && gix_ref::FullName::try_from(name).is_ok() => {
                Err(UNREADABLE)
            }
            None => Ok(()),
        };
        let Err(reason) = verdict else { return Ok(()) };
        let is_current = name == refs.current() || name == "HEAD";
        let harmless = earlier.iter().rev().flatten().find(|it| self.check.target(it).is_ok()).cloned();
        let harmless = harmless.or_else(|| is_current.then(|| self.before(reason.clone()))?);
        let harmless = harmless.or((name == "HEAD").then(|| Target::Symbolic(UNBORN.into())));
        let id = refs.id(name).filter(|id| self.check.objects.has(*id));
        id.iter().try_for_each(|id| self.keep(name, *id))?;
        self.repo.force(name, harmless, Some("cloison: held back".into()))?;
        self.warn_of_ref(name, id, is_current, &reason);
        let Some(id) = id.map(|id| id.to_string()) else { return Ok(()) };
        [name, "HEAD".into()]
            .iter()
            .try_for_each(|log| self.repo.drop_reflog_entries(log, |it| it.contains_str(&id)))
    }

    /// Warns about a value that was refused before it was written to the ref.
    pub fn warn_of_withheld(&mut self, name: &BStr, id: Option<ObjectId>, reason: &HoldReason) -> Result<()> {
        let refs = self.repo.read()?;
        let is_current = name == refs.current() || name == "HEAD";
        self.held.extend(id);
        // A lock that the guest has left would block the command that the warning suggests.
        break_lock(&self.repo.file_of(name));
        self.warn_of_ref(name, id, is_current, reason);
        // The guest has switched to a branch that the host never got.
        match (is_current && !refs.targets.contains_key(name)).then(|| self.before(reason.clone())) {
            Some(harmless @ Some(_)) => self.repo.force(name, harmless, Some("cloison: held back".into())),
            _ => Ok(()),
        }
    }

    fn warn_of_ref(&mut self, name: &BStr, id: Option<ObjectId>, is_current: bool, reason: &HoldReason) {
        let git = self.git();
        let remedy = id.map(|id| id.to_hex_with_len(12).to_string()).map(|id| {
            let option = if name == "HEAD" { "--no-deref " } else { "" };
            let checkout = reason.path.iter().filter(|_| is_current);
            let checkout = checkout.map(|path| {
                format!(" && {git} checkout {id} -- {}", shell_quote(&[b":/", &path[..]].concat()))
            });
            format!("{git} update-ref {option}{} {id}{}", shell_quote(name), String::from_iter(checkout))
        });
        self.warn(&format!("the sandbox's work on {}", describe(name)), reason, remedy);
    }

    pub fn warn_of_stash(&mut self, id: ObjectId, reason: &HoldReason) -> Result<()> {
        self.keep(STASH.as_bytes(), id)?;
        let remedy = format!("{} stash store -m held {}", self.git(), id.to_hex_with_len(12));
        self.warn("a stash of the sandbox's", reason, Some(remedy));
        Ok(())
    }

    pub fn warn_of_staged(
        &mut self,
        Entry { path, mode, id, .. }: &Entry,
        reason: &HoldReason,
    ) -> Result<()> {
        let id = ObjectId::from_hex(id.as_bytes())?;
        // The warning about a commit covers it already.
        if !self.held.iter().any(|commit| self.check.objects.entry_at(*commit, path) == Some(id)) {
            self.keep(b"index", id)?;
            let entry = shell_quote(&[format!("{mode:o},{id},").as_bytes(), path].concat());
            let remedy = format!("{} update-index --add --cacheinfo {entry}", self.git());
            self.warn("a file that the sandbox staged", reason, Some(remedy));
        }
        Ok(())
    }

    /// The start of a git command line for this worktree.
    fn git(&self) -> String {
        match self.repo.git_dir == self.repo.common {
            true => self.repo.git_command(),
            false => format!("git -C {}", shell_quote(self.top.as_os_str().as_bytes())),
        }
    }

    fn hold_stashes(&mut self, refs: &Refs) -> Result<()> {
        let mut harmless = Vec::new();
        for stash @ (id, _) in &refs.stashes {
            let Err(reason) = self.check.commits(*id) else {
                harmless.push(stash);
                continue;
            };
            self.warn_of_stash(*id, &reason)?;
        }
        let log =
            HostFiles.read(&self.repo.file_of(&[b"logs/", STASH.as_bytes()].concat())).unwrap_or_default();
        let is_read_whole = gix_ref::file::log::iter::forward(&log).all(|line| line.is_ok())
            && (!refs.stashes.is_empty() || !self.repo.file_of(STASH.as_bytes()).is_file());
        if harmless.len() == refs.stashes.len() && is_read_whole {
            return Ok(());
        }
        // The stashes are on no ref while the list is rebuilt, so keep them first.
        let values = BTreeSet::from_iter(harmless.iter().map(|(id, _)| (BString::from(STASH), *id)));
        values.iter().try_for_each(|value| self.repo.keep(value))?;
        self.repo.force(STASH.into(), None, None)?;
        for (id, message) in harmless {
            self.repo.set(STASH.into(), Some(Target::Id(*id)), Some(message.as_ref()))?;
        }
        self.repo.keep_unreachable(&values, "the sandbox")
    }

    fn hold_staged(&mut self, old: &[Entry]) -> Result<()> {
        let Some((mut index, bytes)) = self.repo.index() else { return Ok(()) };
        let (refs, mut foreign) = (self.repo.read()?, Vec::new());
        for entry in index.select(|path| self.check.paths.covers(path)) {
            let is_old =
                old.iter().any(|it| (&it.path, it.mode, &it.id) == (&entry.path, entry.mode, &entry.id));
            if let Some(Err(reason)) = (!is_old).then(|| self.check.entry(&entry, refs.id(refs.current()))) {
                foreign.push((entry, reason));
            }
        }
        if foreign.is_empty() {
            return Ok(());
        }
        let is_foreign = |path: &[u8]| foreign.iter().any(|(entry, _)| overlaps(&entry.path, path));
        index.replace(is_foreign, old.iter().filter(|it| is_foreign(&it.path)));
        self.repo.replace_index(&index.into_bytes(bytes).context("cannot write the index")?)?;
        foreign.iter().try_for_each(|(entry, reason)| self.warn_of_staged(entry, reason))
    }

    /// Checks the refs, the stashes, the unfinished commands and the index. It continues after an error, and returns
    /// the first.
    fn hold_all(&mut self, prior_state: &PriorState) -> Result<()> {
        let refs = self.repo.read()?;
        let mut outcomes: Vec<_> =
            prior_state.refs.iter().map(|(name, old)| self.hold_ref(&refs, name.as_ref(), old)).collect();
        if prior_state.stashes.is_some() && self.repo.git_dir == self.repo.common {
            outcomes.push(self.hold_stashes(&refs));
        }
        outcomes.extend(prior_state.states.iter().map(|name| self.hold_state(&refs, name)));
        outcomes.extend(prior_state.is_new.then(|| self.hold_reflogs(&refs)));
        outcomes.extend(prior_state.staged.as_ref().map(|old| self.hold_staged(old)));
        outcomes.into_iter().collect()
    }
}

/// What the refs of a repository held before the command.
fn tips(main: &GitDir, prior_states: &[(GitDir, PriorState)]) -> Result<BTreeSet<ObjectId>> {
    let (refs, none) = (main.read()?, PriorState::default());
    let past_of = |git_dir: &Path| {
        prior_states.iter().find(|(repo, _)| repo.git_dir == git_dir).map_or(&none, |it| &it.1)
    };
    let prior_state = past_of(&main.common);
    let is_unchanged = |name: &BString| {
        if name == STASH { prior_state.stashes.is_none() } else { !prior_state.refs.contains_key(name) }
    };
    let mut tips: BTreeSet<_> = refs.all().filter(|it| is_unchanged(&it.0)).map(|it| it.1).collect();
    tips.extend(prior_state.stashes.iter().flatten());
    for (_, prior_state) in prior_states {
        tips.extend(prior_state.refs.values().filter_map(|values| match values.first()? {
            Some(Target::Id(id)) => Some(*id),
            _ => None,
        }));
    }
    let detached = main.linked().filter(|git_dir| !past_of(git_dir).refs.contains_key(BStr::new("HEAD")));
    tips.extend(
        detached.filter_map(|git_dir| ObjectId::from_hex(HostFiles.read(&git_dir.join("HEAD"))?.trim()).ok()),
    );
    Ok(tips)
}

/// `prior_states` are of the git directories in `common`, that one first. `others` is as for `GitDir::guarded_paths`.
/// `accepted` are the commits that the supervisor approved while the command ran.
pub fn hold_back(
    common: &Path,
    prior_states: &mut [(GitDir, PriorState)],
    others: &BTreeSet<PathBuf>,
    accepted: &BTreeSet<ObjectId>,
) -> Result<()> {
    let main = GitDir::new(common, common);
    let paths = main.guarded_paths(others);
    if paths.is_empty() {
        return Ok(());
    }
    for (repo, prior_state) in prior_states.iter_mut().filter(|(repo, _)| repo.git_dir.exists()) {
        if prior_state.is_new {
            let names =
                repo.read()?.targets.into_keys().filter(|name| repo.git_dir == common || name == "HEAD");
            names.for_each(|name| _ = prior_state.refs.entry(name).or_default());
        }
        prior_state.refs.keys().for_each(|name| restore_access(&repo.file_of(name), common));
    }
    let mut check = GuardedFileChecker::new(&main, paths, &tips(&main, prior_states)? | accepted)?;
    let (mut held, mut lines, mut outcomes) = (BTreeSet::new(), 0, Vec::new());
    for (repo, prior_state) in prior_states.iter().filter(|(repo, _)| repo.git_dir.join("HEAD").exists()) {
        outcomes.push(Hold::new(repo, &mut check, &mut held, &mut lines).hold_all(prior_state));
    }
    main.warn_of_the_rest(lines);
    outcomes.into_iter().collect()
}
