//! Telling the user of commits that would put other hooks in place.

use super::history::Objects;
use super::kept::{Value, describe};
use super::refs::Store;
use super::{HostFiles, user};
use anyhow::Result;
use gofer::git::programs::Survey;
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

impl Store {
    /// For the current branch, since git puts its files in place unasked, as at `git stash`. `values` are old ones.
    pub fn warn_of_hooks(&self, values: &BTreeSet<Value>) -> Result<()> {
        let (home, refs) = (std::env::home_dir(), self.read()?);
        let mut survey = Survey::new(&HostFiles, home.as_deref());
        let dot_git = survey.pointer(&self.own.join("gitdir"), "").unwrap_or(self.own.clone());
        let Some(top) = dot_git.parent().filter(|_| dot_git.ends_with(".git")) else { return Ok(()) };
        let mut old = values.iter().filter(|(name, _)| name == refs.current()).map(|(_, id)| *id).peekable();
        let Some(new) = refs.id(refs.current()).filter(|_| old.peek().is_some()) else { return Ok(()) };
        let _ = survey.worktree(top, Some(&self.own), &user::settings());
        let objects = Objects::open(&[self.common.join("objects")], self.hash)?;
        let paths = survey.found.keys().filter_map(|path| path.strip_prefix(top).ok());
        let differs =
            |path: &[u8]| old.clone().any(|old| objects.entry_at(old, path) != objects.entry_at(new, path));
        if let Some(path) = paths.into_iter().find(|path| differs(path.as_os_str().as_bytes())) {
            log::warn!(
                "new commits on {} change {}, which git runs or obeys: read them before you stash, reset or check out",
                describe(refs.current()),
                top.join(path).display()
            );
        }
        Ok(())
    }
}
