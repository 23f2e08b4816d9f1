//! Makes git re-read the files that a guest's index says are unchanged.
//!
//! Git trusts the stat data of an index entry, and the index's cached trees. With a clean filter of its own, a guest
//! can make an entry that has the stat data of an edited file and the id of the old contents.

use super::history::Objects;
use super::refs::GitDir;
use anyhow::{Context, Result};
use gix_hash::ObjectId;
use gix_object::Kind;
use gofer::git::index::overlaps;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// A larger file is not hashed here: git re-reads it on its next run.
const MAX_FILE: u64 = 32 << 20;
/// For more entries than this, all cached trees are dropped unread.
const MAX_LOOKUPS: usize = 256;

/// Whether git could take the file for the blob `id`, by the size in its entry, though it is not that.
fn has_false_stat_data(file: &Path, id: ObjectId, size: u32) -> bool {
    let Some(status) = file.symlink_metadata().ok().filter(|it| !it.is_dir() && it.len() as u32 == size)
    else {
        return false;
    };
    let contents = || match status.is_symlink() {
        true => Some(file.read_link().ok()?.into_os_string().into_vec()),
        false => {
            (status.is_file() && status.len() <= MAX_FILE).then_some(())?;
            let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(file).ok()?;
            let mut contents = Vec::with_capacity(status.size() as usize + 1);
            file.take(MAX_FILE).read_to_end(&mut contents).ok().and(Some(contents))
        }
    };
    contents().and_then(|it| gix_object::compute_hash(id.kind(), Kind::Blob, &it).ok()) != Some(id)
}

impl GitDir {
    /// Checks the entries whose files have changed since `start`, in seconds.
    pub fn refresh(&self, start: u32) -> Result<()> {
        let file = self.git_dir.join("index");
        let top = self.worktrees().into_iter().find(|[git_dir, _]| *git_dir == self.git_dir);
        let (Ok(before), Some((mut index, bytes)), Some([_, top])) = (file.metadata(), self.index(), top)
        else {
            return Ok(());
        };
        let mut recent = Vec::new();
        index.invalidate_stat(start, |path, id, size| {
            recent.push((path.to_vec(), id));
            has_false_stat_data(&top.join(OsStr::from_bytes(path)), id, size)
        });
        if recent.len() > MAX_LOOKUPS {
            index.forget_trees(|_| true);
        } else {
            let (objects, head) = (Objects::open(&[self.common.join("objects")], self.hash)?, self.head());
            recent.retain(|(path, id)| head.and_then(|head| objects.entry_at(head, path)) != Some(*id));
            index.forget_trees(|tree| recent.iter().any(|(path, _)| overlaps(tree, path)));
        }
        let new = index.into_bytes(bytes.clone()).context("cannot write the index")?;
        // The host's git may have written a new index meanwhile.
        if new != bytes && file.metadata()?.ino() == before.ino() {
            self.replace_index(&new)?;
        }
        Ok(())
    }
}
