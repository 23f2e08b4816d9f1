//! Repairs `.git/shallow`, the list of commits at which git takes history to start.

use super::history::Objects;
use super::refs::GitDir;
use anyhow::Result;
use gix_hash::ObjectId;
use gix_object::bstr::ByteSlice;
use gofer::git::programs::Files;
use std::collections::BTreeSet;
use std::io::Write;

impl GitDir {
    /// Removes each entry that is not in `old` and whose parents exist. Git would otherwise prune those parents.
    pub fn repair_shallow(&self, old: &[u8]) -> Result<()> {
        let (path, objects) =
            (self.common.join("shallow"), Objects::open(&[self.common.join("objects")], self.hash)?);
        let (text, known) =
            (super::HostFiles.read(&path).unwrap_or_default(), BTreeSet::from_iter(old.lines()));
        let is_needed = |line: &&[u8]| {
            let commit = || objects.commit(ObjectId::from_hex(line).ok()?);
            known.contains(line)
                || commit().is_some_and(|it| !it.parents.iter().all(|parent| objects.has(*parent)))
        };
        let mended: Vec<u8> =
            text.lines().filter(is_needed).flat_map(|line| [line, b"\n"]).flatten().copied().collect();
        if mended.is_empty() && path.exists() {
            std::fs::remove_file(path)?;
        } else if mended != text {
            let mut temporary = tempfile::NamedTempFile::new_in(&self.common)?;
            temporary.write_all(&mended)?;
            temporary.as_file().set_permissions(path.metadata()?.permissions())?;
            temporary.persist(path)?;
        }
        Ok(())
    }
}
