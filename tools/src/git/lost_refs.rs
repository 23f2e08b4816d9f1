//! Keeps the old values of refs that a guest has rewritten or deleted, and tells the user how to get them back.

use super::history::Objects;
use super::refs::{GitDir, Refs, STASH, Target};
use crate::text::shell_quote;
use anyhow::Result;
use gix_hash::ObjectId;
use gix_object::bstr::{BStr, BString, ByteSlice};
use gofer::git::layout::KEPT_REFS;
use gofer::git_guard::kept_name;
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

/// The most warnings for one repository.
pub const MAX_LINES: usize = 10;

/// A ref's name, and a value that it had.
pub type Value = (BString, ObjectId);

/// A ref's name as a message gives it.
pub fn describe(name: &BStr) -> String {
    let kinds =
        [("refs/heads/", "the branch"), ("refs/tags/", "the tag"), ("refs/remotes/", "the remote branch")];
    let known = kinds.iter().find_map(|(prefix, kind)| {
        Some(format!("{kind} {}", name.strip_prefix(prefix.as_bytes())?.as_bstr()))
    });
    known.unwrap_or_else(|| name.to_string())
}

/// Says what happened to a ref's old value, with git's arguments to restore it. `None` if the value is still reachable.
fn loss((name, id): &Value, refs: &Refs, objects: &Objects) -> Option<(String, String)> {
    let short = id.to_hex_with_len(12);
    let new_branch = format!("branch rescued-{} {short}", id.to_hex_with_len(7));
    if name == STASH {
        let is_there = refs.stashes.iter().any(|stash| stash.0 == *id);
        return (!is_there).then(|| ("dropped a stash".into(), format!("stash store -m rescued {short}")));
    }
    if name == "HEAD" {
        let is_there = objects.reaches(refs.ids(), *id);
        return (!is_there).then(|| ("left commits that are on no branch".into(), new_branch));
    }
    let (what, restore) = (describe(name.as_ref()), format!("update-ref {} {short}", shell_quote(name)));
    match refs.id(name) {
        Some(now) if now == *id || !name.starts_with(b"refs/tags/") && objects.reaches([now], *id) => None,
        Some(_) if name.starts_with(b"refs/heads/") => Some((format!("rewrote {what}"), new_branch)),
        Some(_) => Some((format!("rewrote {what}"), restore)),
        None => Some((format!("removed {what}"), restore)),
    }
}

impl GitDir {
    /// The start of a git command line for this repository.
    pub fn git_command(&self) -> String {
        let top = self.common.parent().filter(|_| self.common.ends_with(".git")).unwrap_or(&self.common);
        let here = std::env::current_dir().ok().and_then(|it| super::discover::Repository::of(&it));
        match here.filter(|here| here.common == self.common) {
            Some(_) => "git".into(),
            None => format!("git -C {}", shell_quote(top.as_os_str().as_bytes())),
        }
    }

    pub fn keep(&self, (name, id): &Value) -> Result<()> {
        self.set(
            format!("refs/{KEPT_REFS}/{}", kept_name(name, id)).as_str().into(),
            Some(Target::Id(*id)),
            None,
        )
    }

    /// Keeps each value that is no longer reachable and tells the user of it. Drops the refs that kept the others.
    pub fn keep_unreachable(&self, values: &BTreeSet<Value>, culprit: &str) -> Result<()> {
        let (refs, objects) = (self.read()?, Objects::open(&[self.common.join("objects")], self.hash)?);
        let git = self.git_command();
        let (directory, mut lost) = (self.common.join("refs").join(KEPT_REFS), 0);
        for value in values {
            let file = directory.join(kept_name(&value.0, &value.1));
            let Some((what, remedy)) = loss(value, &refs, &objects).filter(|_| objects.has(value.1)) else {
                let _ = std::fs::remove_file(file);
                continue;
            };
            // A power cut can leave the gofer's file empty.
            if std::fs::read(&file).ok().and_then(|text| Target::parse(&text)).is_none() {
                let _ = std::fs::remove_file(&file);
                self.keep(value)?;
            }
            // The journal goes next. A reftable has no such file, and git syncs its tables.
            for path in [&file, &directory, &self.common.join("refs")] {
                std::fs::File::open(path).map_or(Ok(()), |it| it.sync_all())?;
            }
            lost += 1;
            if lost <= MAX_LINES {
                log::warn!("{culprit} {what}; to get back what was there: {git} {remedy}");
            }
        }
        if lost > MAX_LINES {
            log::warn!(
                "{} more values were lost, which this lists: {git} for-each-ref refs/{KEPT_REFS}",
                lost - MAX_LINES
            );
        }
        let _ = std::fs::remove_dir(directory);
        Ok(())
    }
}
