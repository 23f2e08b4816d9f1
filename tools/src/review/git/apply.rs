//! Writing a review's git directories to the host: objects first, so that no ref ever names a missing one.

use super::merge::Update;
use super::{Import, Repository, below, contents, dot_git_of, join};
use crate::git::lost_refs::{Value, describe};
use crate::git::refs::{STASH, Target};
use crate::git::{packs, removed};
use crate::review::changes::Change;
use crate::review::tree::split;
use abi::file::FileKind;
use anyhow::{Context, Result};
use gofer::git::index::Index;
use gofer::git::layout::{Class, Filter};
use gofer::git::settings::Destination;
use gofer::git::{config, todo};
use gofer::layer::GUARDED_PATHS;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

impl Import {
    /// The repository of a path, and the path within it.
    fn locate<'a>(&self, path: &'a [u8]) -> Option<(&Repository, &'a [u8])> {
        let [git_dir, _] = self.git_dirs_of(path)?;
        Some((self.repositories.iter().find(|it| it.git_dir == git_dir)?, below(git_dir, path)?))
    }

    /// Whether a change is applied like any file outside git, with no merge.
    fn is_plain_file(&self, change: &Change) -> bool {
        let is_regular = change.new.is_none_or(|new| new.kind() == FileKind::Regular) && !change.is_conflict;
        let Some((repository, path)) = self.locate(&change.path).filter(|it| !it.1.is_empty()) else {
            // The `.git` file of a worktree or a submodule.
            return is_regular && dot_git_of(&change.path) == Some(&change.path);
        };
        let is_state =
            !path.contains(&b'/') || path.starts_with(b"rebase-") || path.starts_with(b"sequencer/");
        is_regular
            && match Class::of_file(path) {
                _ if path.ends_with(b".lock") => false,
                Class::Object if path.starts_with(b"reftable/") => repository.is_new,
                Class::Object => change.old.is_none(),
                Class::Ref => repository.is_new && path != b"HEAD",
                Class::Undeletable | Class::Pointer(_) => change.new.is_some(),
                Class::Unrestricted => repository.is_new || !is_state || repository.merge.takes_index,
                Class::PrivateRemovable | Class::Filtered(Filter::Todo) => {
                    change.new.is_none() && repository.merge.takes_index
                }
                _ => repository.is_new && path.starts_with(b"objects/"),
            }
    }

    fn is_plain_directory(&self, path: &[u8], is_removed: bool) -> bool {
        self.locate(path).is_some_and(|(repository, inner)| match Class::of_directory(inner) {
            _ if inner.is_empty() => !is_removed,
            Class::Unrestricted if !inner.contains(&b'/') => {
                repository.is_new || repository.merge.takes_index
            }
            Class::Undeletable => !is_removed,
            _ => repository.is_new && !Class::of_directory(inner).is_private(),
        })
    }

    /// Replaces a file under its lock, as git does.
    fn replace(&self, path: &[u8], text: &[u8]) -> Result<()> {
        let replace = || {
            let (directory, name) = (self.changes.host.directory(split(path).0)?, split(path).1);
            let (lock, flags) =
                ([name, b".lock"].concat(), OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC);
            let (temporary, entry) =
                (format!(".cloison-apply-{}", self.review.name), self.changes.host.entry(path)?);
            let mode = entry.or(self.changes.layer.entry(path)?).map_or(0o644, |entry| entry.mode & 0o775);
            let mut file = std::fs::File::from(fs::openat(
                &directory,
                &temporary,
                flags | OFlags::TRUNC | OFlags::NOFOLLOW,
                Mode::from_raw_mode(mode),
            )?);
            let finished =
                file.write_all(text).and_then(|()| file.sync_all()).map_err(anyhow::Error::from).and_then(
                    |()| {
                        // The lock file is checked but not taken, since one left by a crash would block the user's git
                        // and the next `apply`.
                        anyhow::ensure!(
                            fs::statat(&directory, &lock[..], AtFlags::SYMLINK_NOFOLLOW).is_err(),
                            "git has locked it"
                        );
                        Ok(fs::renameat(&directory, &temporary, &directory, name)?)
                    },
                );
            finished.inspect_err(|_| _ = fs::unlinkat(&directory, &temporary, AtFlags::empty()))
        };
        replace().with_context(|| format!("cannot write {}", self.host_path(path).display()))
    }

    fn apply_settings(&self, repository: &Repository, name: &[u8]) -> Result<()> {
        let path = join(&repository.git_dir, name);
        let Some(change) = self.change(&path).filter(|change| change.new.is_some()) else { return Ok(()) };
        let (text, guest) = (contents(&self.changes.host, &path)?, contents(&self.changes.layer, &path)?);
        let Some((mut old, mut new)) = config::parse(&text).zip(config::parse(&guest)) else { return Ok(()) };
        if change.is_conflict {
            // The settings that the guest started from are not kept, so only keys that the host lacks can be known to
            // be the guest's.
            new.retain(|setting| !old.iter().any(|known| known.key == setting.key));
            old.clear();
        }
        let is_new = repository.is_new && repository.git_dir == repository.common;
        let inherited = crate::git::user::settings();
        let merged = Destination { text: &text, is_new, inherited: &inherited }.merge(&old, &new);
        merged.filter(|merged| *merged != text).map_or(Ok(()), |merged| self.replace(&path, &merged))
    }

    /// The guest's index, with what the host has staged meanwhile in files that the guest left alone. `None` if it is
    /// malformed.
    fn merged_index(
        &self,
        Repository { common, merge, .. }: &Repository,
        path: &[u8],
        is_conflict: bool,
    ) -> Result<Option<Vec<u8>>> {
        let (bytes, hash) = (self.guest_contents(path)?, self.hash(common)?);
        let Some(mut index) = Index::parse(&bytes, hash).filter(Index::has_valid_paths) else {
            return Ok(None);
        };
        if is_conflict && let Some(host) = Index::parse(&contents(&self.changes.host, path)?, hash) {
            let (objects, commit) = (self.objects(common)?, merge.host.id(merge.host.current()));
            let [hosts, guests] = [&host, &index].map(|it| objects.staged(commit, it).unwrap_or_default());
            index.take_from(&host, &(&hosts - &guests));
        }
        Ok(index.into_bytes(bytes))
    }

    fn apply_refs(&self, Repository { git_dir, common, merge, .. }: &Repository) -> Result<()> {
        let (repo, message) = (self.repo([git_dir, common]), format!("cloison apply {}", self.review.name));
        let replaced =
            merge.updates.iter().filter_map(|it| Some((it.name.clone(), merge.host.id(&it.name)?)));
        let mut values: BTreeSet<Value> = replaced.collect();
        let stashes = merge.stashes.as_deref().unwrap_or(&merge.host.stashes);
        let staying = stashes.iter().zip(&merge.host.stashes).take_while(|(new, old)| new.0 == old.0).count();
        let is_rebuilt = staying < merge.host.stashes.len();
        values.extend(merge.host.stashes.iter().filter(|_| is_rebuilt).map(|(id, _)| (STASH.into(), *id)));
        // A fast-forward loses nothing, so its old value is not kept: a crash would leave the keeping ref behind.
        let objects = self.objects(common)?;
        let moves_forward = |(name, id): &Value| {
            let update = merge.updates.iter().find(|it| it.name == *name);
            update.is_some_and(|it| matches!(it.new, Some(Target::Id(new)) if objects.reaches([new], *id)))
        };
        values.retain(|value| !moves_forward(value));
        values.iter().filter(|_| !repo.has_reftable()).try_for_each(|value| repo.keep(value))?;

        // Removals go first, since a directory of refs may replace a ref.
        let (removals, others): (Vec<_>, Vec<_>) = merge.updates.iter().partition(|it| it.new.is_none());
        for Update { name, new, instead_of, .. } in removals.into_iter().chain(others) {
            repo.set(name.as_ref(), new.clone(), Some(message.as_str().into()))?;
            if let Some(git_dir) = instead_of {
                let [git_dir, other] = [git_dir, name].map(|name| describe(name.as_ref()));
                log::warn!(
                    "{git_dir} has changed on the host meanwhile, so the review's commits are on {other}"
                );
            }
        }
        if is_rebuilt {
            repo.set(STASH.into(), None, None)?;
        }
        for (id, message) in &stashes[if is_rebuilt { 0 } else { staying }..] {
            repo.set(STASH.into(), Some(Target::Id(*id)), Some(message.as_ref()))?;
        }
        repo.keep_unreachable(&values, "the review")
    }

    pub fn apply(&self) -> Result<()> {
        // A change whose checkout would install a guest's hook is held back, as after a command.
        let mut checker = crate::git::check::GitChecker::default();
        let list = self.review.saved_list(GUARDED_PATHS)?;
        let distant = list.split(|byte| *byte == 0).map(|path| OsStr::from_bytes(path).into()).collect();
        for Repository { git_dir, common, merge, .. } in &self.repositories {
            let (repo, paths) = (self.repo([git_dir, common]), self.changes_below(git_dir).map(|it| it.0));
            let names = merge.updates.iter().map(|it| &it.name);
            checker.record_changes(&repo, &distant, |guarded| repo.changes(names, paths, guarded))?;
        }
        let outcome = self.write();
        checker.finish();
        outcome
    }

    fn write(&self) -> Result<()> {
        let mut plain = self.review.no_changes()?;
        plain.files.extend(self.changes.files.iter().filter(|change| self.is_plain_file(change)).cloned());
        plain.new_directories.extend(
            self.changes.new_directories.iter().filter(|it| self.is_plain_directory(&it.0, false)).cloned(),
        );
        plain.removed_directories.extend(
            self.changes.removed_directories.iter().filter(|it| self.is_plain_directory(it, true)).cloned(),
        );
        self.review.apply(&plain)?;
        for Change { path, .. } in
            plain.files.iter().filter(|it| it.path.ends_with(b".idx") && it.new.is_some())
        {
            let has_valid_paths =
                self.locate(path).is_none_or(|(it, _)| it.is_new) || packs::check(&self.host_path(path));
            anyhow::ensure!(has_valid_paths, "no ref was changed");
        }
        for repository @ Repository { git_dir, common, is_new, merge } in &self.repositories {
            [&b"config"[..], b"config.worktree"]
                .iter()
                .try_for_each(|name| self.apply_settings(repository, name))?;
            let shallow = join(git_dir, b"shallow");
            if let Some(change) = self.change(&shallow).filter(|_| !is_new) {
                let (old, mut new) =
                    (contents(&self.changes.host, &shallow)?, contents(&self.changes.layer, &shallow)?);
                new.extend(old.iter().filter(|_| change.is_conflict));
                self.replace(&shallow, &new)?;
                self.repo([git_dir, common]).repair_shallow(&old)?;
            }
            let arrivals = self
                .changes_below(git_dir)
                .filter(|(_, change)| change.new.is_some() && (*is_new || merge.takes_index));
            // The index is written before the refs, since a second `apply` knows that it is still needed only from the
            // refs being old.
            for (inner, Change { path, is_conflict, .. }) in arrivals {
                if Class::of_file(inner) == Class::Filtered(Filter::Todo) && !is_conflict {
                    let list = todo::without_programs(
                        &self.guest_contents(path)?,
                        &contents(&self.changes.host, path)?,
                    );
                    self.replace(path, &list)?;
                } else if inner == b"index" {
                    match self.merged_index(repository, path, *is_conflict)? {
                        Some(bytes) => self.replace(path, &bytes)?,
                        None => log::warn!(
                            "the review's index cannot be checked, so run `git reset` in {}",
                            self.host_path(git_dir).display()
                        ),
                    }
                }
            }
            match is_new {
                // HEAD goes last: with it the directory is a repository, which a second `apply` would not copy.
                true => {
                    self.replace(&join(git_dir, b"HEAD"), &self.guest_contents(&join(git_dir, b"HEAD"))?)?
                }
                false if merge.is_empty() => {}
                false => self.apply_refs(repository)?,
            }
        }
        for path in self.removed_repositories() {
            removed::store_and_warn(&self.host_path(path), &self.host_path(path));
        }
        Ok(())
    }

    /// The repositories below the workspace that the guest has removed or moved.
    pub fn removed_repositories(&self) -> impl Iterator<Item = &[u8]> {
        let heads = self.changes.files.iter().filter(|change| change.new.is_none() && !change.is_conflict);
        let directories = heads.filter_map(|change| change.path.strip_suffix(b"/HEAD"));
        directories
            .filter(|it| it.ends_with(b"/.git") && dot_git_of(it) == Some(it))
            .chain(self.replaced_repositories())
    }
}
