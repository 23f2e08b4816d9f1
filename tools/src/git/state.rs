//! Holds back an unfinished git command, or a file such as `ORIG_HEAD`, from which git would install a guest's hook.

use super::guarded::{GuardedFileChecker, HoldReason, UNREADABLE};
use super::hold::{Hold, restore_access};
use super::kept::shell_quote;
use super::refs::Refs;
use super::reftable;
use anyhow::Result;
use gix_hash::ObjectId;
use gix_object::bstr::ByteSlice;
use gofer::git::layout::{COMMIT_FILES, KEPT_REFS};
use gofer::git::todo;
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
        refs: &Refs,
        words: impl Iterator<Item = &'w [u8]>,
    ) -> (Vec<ObjectId>, Option<HoldReason>) {
        let (mut ids, mut reason) = (Vec::new(), None);
        for word in words {
            let is_known = ["refs/heads/", "refs/rewritten/"]
                .iter()
                .any(|it| refs.id(&[it.as_bytes(), word].concat()).is_some());
            let verdict = match self.objects.complete(word) {
                Some(id) => {
                    ids.push(id);
                    self.commits(id)
                }
                None if is_ref_name(word) || is_known && word.iter().all(u8::is_ascii_hexdigit) => Ok(()),
                None => Err(UNREADABLE),
            };
            reason = reason.or(verdict.err());
        }
        (ids, reason)
    }
}

impl Hold<'_> {
    /// For the patches that `git am` has yet to apply.
    fn check_patches(&self, directory: &Path) -> Result<(), HoldReason> {
        for entry in directory.read_dir().map_err(|_| UNREADABLE)?.flatten() {
            if entry.file_name().as_bytes().iter().all(u8::is_ascii_digit) {
                let text = contents(&entry.path()).ok_or(UNREADABLE)?.to_ascii_lowercase();
                let headers = ["diff --git ", "+++ ", "--- ", "rename to ", "copy to "];
                let names = text.lines().filter(|line| headers.iter().any(|it| line.starts_with_str(it)));
                let names = names.collect::<Vec<_>>().join(&b'\n');
                if let Some(path) = self.check.paths.named_in(&names) {
                    return Err(HoldReason { path: Some(path.into()), commit: None });
                }
                let is_encoded =
                    |line: &[u8]| line.starts_with(b"content-transfer-encoding") && !line.contains_str("bit");
                // Git itself writes only the bytes above ASCII in octal.
                if text.lines().any(is_encoded) || names.contains_str("\\0") || names.contains_str("\\1") {
                    return Err(UNREADABLE);
                }
            }
        }
        Ok(())
    }

    fn hold_command(&mut self, refs: &Refs, name: &str, directory: &Path) -> Result<()> {
        let [commits, lists] = [&COMMIT_FILES[..], &LISTS].map(|files| {
            files.iter().map(|file| contents(&directory.join(file))).collect::<Option<Vec<_>>>()
        });
        let words = commits.iter().flatten().flat_map(|text| first_words(text));
        let words = words.chain(lists.iter().flatten().flat_map(|text| todo::revisions(text)));
        let (ids, reason) = self.check.words(refs, words);
        let reason = reason.or((commits.is_none() || lists.is_none()).then_some(UNREADABLE));
        let Some(reason) = reason.or_else(|| self.check_patches(directory).err()) else {
            return Ok(());
        };
        for id in ids {
            // Some are on no branch, such as a rebase's autostash.
            if !self.check.objects.reaches(refs.ids(), id) {
                self.keep(name.as_bytes(), id)?;
            }
        }
        let mut places = (1..).map(|number| directory.with_file_name(format!("{name}.held-{number}")));
        let aside = places.find(|place| place.symlink_metadata().is_err()).unwrap_or_default();
        std::fs::rename(directory, &aside)?;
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
        let path = self.store.git_dir.join(name);
        restore_access(&path.join("*"), &self.store.common);
        if path.is_dir() {
            return self.hold_command(refs, name, &path);
        }
        let is_in_table = self.store.has_reftable() && reftable::STATES.contains(&name);
        let text =
            if is_in_table { Some(reftable::value(&self.store.git_dir, name)) } else { contents(&path) };
        let (ids, reason) = self.check.words(refs, first_words(text.as_deref().unwrap_or_default()));
        let Some(reason) = reason.or(text.is_none().then_some(UNREADABLE)) else { return Ok(()) };
        let ids: Vec<_> = ids.into_iter().filter(|id| self.check.commits(*id).is_err()).collect();
        let news: Vec<_> = ids.iter().filter(|id| !self.held.contains(*id)).collect();
        news.iter().try_for_each(|id| self.keep(name.as_bytes(), **id))?;
        if is_in_table {
            self.store.force(name.into(), None, None)?
        } else {
            std::fs::remove_file(&path)?
        }
        // A warning about a ref with the same commit may have been given already.
        if ids.is_empty() || !news.is_empty() {
            let remedy = news.first().map(|id| match is_in_table {
                true => format!(
                    "git --git-dir {} update-ref {name} {id}",
                    shell_quote(self.store.git_dir.as_os_str().as_bytes())
                ),
                false => format!("echo {id} >{}", shell_quote(path.as_os_str().as_bytes())),
            });
            self.warn(&format!("the sandbox's {name}"), &reason, remedy);
        }
        Ok(())
    }
}
