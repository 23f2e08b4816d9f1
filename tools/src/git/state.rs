//! Holds back an unfinished git command, or a file such as `ORIG_HEAD`, from which git would install a guest's hook.

use super::guarded::{GuardedFileChecker, HoldReason, UNREADABLE};
use super::hold::{Hold, restore_access};
use super::refs::{GitDir, Refs};
use super::reftable;
use crate::text::shell_quote;
use anyhow::Result;
use gix_hash::ObjectId;
use gix_object::bstr::ByteSlice;
use gofer::git::layout::{COMMIT_FILES, Class, KEPT_REFS, REFUSED_SUFFIX, is_patch, reflog_revisions};
use gofer::git::todo;
use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAX_SIZE: u64 = 64 << 20;
const LISTS: [&str; 2] = ["git-rebase-todo", "todo"];

/// Reads a file. A missing one is empty, and `None` means that it cannot be read.
fn contents(path: &Path) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    match path.symlink_metadata() {
        Ok(status) if status.is_file() && status.len() <= MAX_SIZE => {
            std::fs::File::open(path).ok()?.take(MAX_SIZE).read_to_end(&mut text).ok().and(Some(text))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Some(text),
        _ => None,
    }
}

fn first_words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.lines().filter_map(|line| line.fields().next())
}

/// Whether git can only take the word for the name of a ref. Refs are checked separately.
fn is_ref_name(word: &[u8]) -> bool {
    let is_hexadecimal = |it: &[u8]| it.len() >= 4 && it.iter().all(u8::is_ascii_hexdigit);
    gix_ref::PartialName::try_from(word.as_bstr().to_owned()).is_ok()
        && !is_hexadecimal(word)
        && !word.rsplit_once_str("-g").is_some_and(|(_, id)| is_hexadecimal(id))
        && !word.to_ascii_lowercase().contains_str(format!("{KEPT_REFS}/"))
        // A file such as `MERGE_MSG` can serve as a ref.
        && (word == b"HEAD" || !word.rsplit_str("/").take(1).flatten().all(|it| it.is_ascii_uppercase() || *it == b'_'))
}

impl GuardedFileChecker {
    /// The commits that `words` name, and the first reason to hold one back.
    pub fn words<'w>(
        &mut self,
        repo: &GitDir,
        words: impl Iterator<Item = &'w [u8]>,
    ) -> (Vec<ObjectId>, Option<HoldReason>) {
        let (mut ids, mut reason, refs) =
            (Vec::new(), None, LazyCell::new(|| repo.read().unwrap_or_default()));
        for word in words {
            // Git prefers a file of the git directory to a branch of that name, so no guest may be able to write one.
            let is_known = || {
                let has = |prefix: &&str| refs.id(&[prefix.as_bytes(), word].concat()).is_some();
                ["refs/heads/", "refs/rewritten/"].iter().any(has) && Class::of_file(word).is_private()
            };
            let verdict = match self.objects.complete(word) {
                Some(id) => {
                    ids.push(id);
                    self.commits(id)
                }
                None if is_ref_name(word) || is_known() => Ok(()),
                None => Err(UNREADABLE),
            };
            reason = reason.or(verdict.err());
        }
        (ids, reason)
    }

    /// Checks a mail or a patch that `git am` has yet to apply.
    pub fn patch(&mut self, text: &[u8]) -> Result<(), HoldReason> {
        // A rebase takes the changes from the commit that the mail names.
        let named =
            text.strip_prefix(b"From ").and_then(|rest| ObjectId::from_hex(rest.fields().next()?).ok());
        named.filter(|id| self.objects.has(*id)).map_or(Ok(()), |id| self.commits(id))?;
        let text = text.to_ascii_lowercase();
        let headers = ["diff --git ", "+++ ", "--- ", "rename to ", "copy to "];
        let names = text.lines().filter(|line| headers.iter().any(|it| line.starts_with_str(it)));
        let names = names.collect::<Vec<_>>().join(&b'\n');
        if let Some(path) = self.paths.named_in(&names) {
            return Err(HoldReason { path: Some(path.into()), commit: None });
        }
        let is_encoded =
            |line: &[u8]| line.starts_with(b"content-transfer-encoding") && !line.contains_str("bit");
        // Git itself writes only the bytes above ASCII in octal.
        let is_unclear =
            text.lines().any(is_encoded) || names.contains_str("\\0") || names.contains_str("\\1");
        if is_unclear { Err(UNREADABLE) } else { Ok(()) }
    }
}

impl GitDir {
    /// `is_bad` gets each entry as a line of a reflog file.
    pub fn drop_reflog_entries(&self, name: &[u8], mut is_bad: impl FnMut(&[u8]) -> bool) -> Result<()> {
        if self.has_reftable() {
            return reftable::drop_reflog_entries(&self.git_dir, name, is_bad);
        }
        let path = self.git_dir.join("logs").join(OsStr::from_bytes(name));
        let old = contents(&path);
        let lines = old.iter().flat_map(|text| text.lines_with_terminator());
        let new: Vec<u8> = lines.filter(|line| !is_bad(line)).flatten().copied().collect();
        if old.as_ref() == Some(&new) { Ok(()) } else { self.replace(&path, &new) }
    }
}

impl Hold<'_> {
    /// Drops the entries that bring a hook from the reflogs of a new git directory.
    pub fn hold_reflogs(&mut self, refs: &Refs) -> Result<()> {
        let (repo, mut names) = (self.repo, Vec::new());
        if repo.has_reftable() {
            names.extend(
                refs.targets.keys().filter(|it| repo.git_dir == repo.common || *it == "HEAD").cloned(),
            );
        }
        let logs = repo.git_dir.join("logs");
        let mut pending = vec![logs.clone()];
        while let Some(path) = pending.pop() {
            restore_access(&path.join("*"), &repo.common);
            match path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                true => pending.extend(path.read_dir()?.flatten().map(|entry| entry.path())),
                false => names.push(path.strip_prefix(&logs)?.as_os_str().as_bytes().into()),
            }
        }
        let mut is_bad = |line: &[u8]| self.check.words(repo, reflog_revisions(line)).1.is_some();
        names.iter().try_for_each(|name| repo.drop_reflog_entries(name, &mut is_bad))
    }

    fn hold_command(&mut self, refs: &Refs, name: &str, directory: &Path) -> Result<()> {
        let names = BTreeSet::from_iter(directory.read_dir()?.flatten().map(|entry| entry.file_name()));
        let (mut ids, mut reason, mut refused) = (Vec::new(), None, Vec::new());
        for file in names.iter().filter_map(|it| it.to_str()) {
            let plain =
                file.strip_suffix(REFUSED_SUFFIX).inspect(|it| refused.push([file, it])).unwrap_or(file);
            let is_patch = is_patch(format!("{name}/{plain}").as_bytes());
            if !is_patch && !COMMIT_FILES.contains(&plain) && !LISTS.contains(&plain) {
                continue;
            }
            let (named, found) = match contents(&directory.join(file)) {
                None => (Vec::new(), Some(UNREADABLE)),
                Some(text) if is_patch => (Vec::new(), self.check.patch(&text).err()),
                Some(text) if LISTS.contains(&plain) => self.check.words(self.repo, todo::revisions(&text)),
                Some(text) => self.check.words(self.repo, first_words(&text)),
            };
            ids.extend(named);
            reason = reason.or(found);
        }
        let Some(reason) = reason.or(refused.first().and(Some(UNREADABLE))) else { return Ok(()) };
        for id in ids {
            // Some are on no branch, such as a rebase's autostash.
            if !self.check.objects.reaches(refs.ids(), id) {
                self.keep(name.as_bytes(), id)?;
            }
        }
        let mut candidates = (1..).map(|number| directory.with_file_name(format!("{name}.held-{number}")));
        let aside = candidates.find(|path| path.symlink_metadata().is_err()).unwrap_or_default();
        std::fs::rename(directory, &aside)?;
        refused.iter().try_for_each(|[from, to]| std::fs::rename(aside.join(from), aside.join(to)))?;
        let [from, to] = [&*aside, directory].map(|it| shell_quote(it.as_os_str().as_bytes()));
        self.warn(
            "the sandbox's unfinished rebase, am or cherry-pick",
            &reason,
            Some(format!("mv {from} {to}")),
        );
        Ok(())
    }

    /// `name` is one of `layout::STATES`.
    pub fn hold_state(&mut self, refs: &Refs, name: &str) -> Result<()> {
        let path = self.repo.git_dir.join(name);
        restore_access(&path.join("*"), &self.repo.common);
        if path.is_dir() {
            return self.hold_command(refs, name, &path);
        }
        let is_in_table = self.repo.has_reftable() && reftable::STATES.contains(&name);
        let refused = Some(path.with_file_name(format!("{name}{REFUSED_SUFFIX}"))).filter(|it| it.exists());
        let text = match is_in_table {
            true => Some(reftable::value(&self.repo.git_dir, name)),
            false => contents(refused.as_ref().unwrap_or(&path)),
        };
        let (ids, reason) = self.check.words(self.repo, first_words(text.as_deref().unwrap_or_default()));
        let Some(reason) = reason.or((text.is_none() || refused.is_some()).then_some(UNREADABLE)) else {
            return Ok(());
        };
        let ids: Vec<_> = ids.into_iter().filter(|id| self.check.commits(*id).is_err()).collect();
        let news: Vec<_> = ids.iter().filter(|id| !self.held.contains(*id)).collect();
        news.iter().try_for_each(|id| self.keep(name.as_bytes(), **id))?;
        if is_in_table {
            self.repo.force(name.into(), None, None)?
        } else {
            [&path]
                .into_iter()
                .chain(&refused)
                .filter(|it| it.symlink_metadata().is_ok())
                .try_for_each(std::fs::remove_file)?
        }
        // A warning about a ref with the same commit may have been given already.
        if ids.is_empty() || !news.is_empty() {
            let remedy = news.first().map(|id| match is_in_table {
                true => format!(
                    "git --git-dir {} update-ref {name} {id}",
                    shell_quote(self.repo.git_dir.as_os_str().as_bytes())
                ),
                false => format!("echo {id} >{}", shell_quote(path.as_os_str().as_bytes())),
            });
            self.warn(&format!("the sandbox's {name}"), &reason, remedy);
        }
        Ok(())
    }
}
