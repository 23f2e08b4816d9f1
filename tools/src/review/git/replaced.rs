//! The repositories below the workspace that a guest has removed, and made others in place of.

use super::{Import, below, dot_git_of, join};
use crate::git::removed;
use anyhow::Result;
use gofer::layer::Record;
use std::io::Write;

impl Import {
    /// Whether the host still has the git directory that the guest removed from this path.
    pub(super) fn is_replaced(&self, top: &[u8]) -> bool {
        let (changes, head) = (&self.changes, join(top, b"HEAD"));
        let is_replaced = || {
            let Record { base, is_removed } = changes.records.get(top)?;
            let inode = base.as_ref().filter(|_| *is_removed)?.stamp.inode;
            changes.layer.entry(&head).ok()?.and(changes.host.entry(&head).ok()?)?;
            // A move away and back copies every file, and nothing else copies an object.
            let objects = join(top, b"objects/");
            let mut objects =
                changes.records.range(objects.clone()..).take_while(|it| it.0.starts_with(&objects));
            let has_moved = objects.any(|(_, it)| it.base.as_ref().is_some_and(|base| base.digest.is_some()));
            Some(!has_moved && changes.host.entry(top).ok()??.stamp.inode == inode)
        };
        top.ends_with(b"/.git") && dot_git_of(top) == Some(top) && is_replaced() == Some(true)
    }

    pub(super) fn replaced_repositories(&self) -> impl Iterator<Item = &[u8]> {
        self.repositories.iter().map(|it| &it.git_dir[..]).filter(|top| self.is_replaced(top))
    }

    /// Moves the replaced git directories aside, and returns whether there were any. The changes must then be read
    /// again, and all of the guest's files there are new.
    pub fn set_aside_replaced(&self) -> Result<bool> {
        let worktrees: Vec<_> = self.replaced_repositories().collect();
        for top in &worktrees {
            let (mut journal, mut frames) = (self.review.prepare_to_append()?, Vec::new());
            for (path, record) in &self.changes.records {
                if below(top, path).is_some_and(|rest| !rest.is_empty()) {
                    Record { base: None, is_removed: record.is_removed }.encode(path, &mut frames)?;
                }
            }
            journal.write_all(&frames)?;
            journal.sync_all()?;
            let path = self.host_path(top);
            removed::store_and_warn(&path, &path);
            anyhow::ensure!(!path.join("HEAD").exists(), "cannot set {} aside", path.display());
        }
        Ok(!worktrees.is_empty())
    }
}
