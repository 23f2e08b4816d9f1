//! The changes that a patch cannot express.

use super::changes::Changes;
use super::tree::ancestors;
use std::collections::BTreeSet;

pub struct NonPatchChange<'a> {
    pub path: &'a [u8],
    pub is_directory: bool,
    /// The change's name in JSON.
    pub name: &'static str,
    /// A description for the user, if the change is worth a line.
    pub words: Option<String>,
}

impl Changes {
    /// In the order of their paths.
    pub fn non_patch_changes(&self) -> std::io::Result<Vec<NonPatchChange<'_>>> {
        let new = self.new_directories.iter().map(|it| &it.0);
        let paths = self.files.iter().map(|it| &it.path).chain(new.clone()).chain(&self.removed_directories);
        let implied: BTreeSet<_> = paths.flat_map(|path| ancestors(path)).collect();
        let mut all = Vec::new();
        let mut add = |path, is_directory, name, words: Option<&str>| {
            all.push(NonPatchChange { path, is_directory, name, words: words.map(String::from) })
        };
        let is_empty = |path: &&Vec<u8>| !implied.contains(&path[..]);
        new.filter(is_empty).for_each(|path| add(path, true, "added", Some("new empty directory")));
        for path in self.removed_directories.iter().filter(is_empty) {
            add(path, true, "deleted", Some("empty directory removed"));
        }
        const XATTRS: Option<&str> = Some("extended attributes change");
        for directory in &self.changed_directories {
            if let Some([old, new]) = directory.mode {
                add(&directory.path, true, "mode", Some(&format!("mode {old:o} becomes {new:o}")));
            }
            directory.xattrs.iter().for_each(|_| add(&directory.path, true, "xattrs", XATTRS));
        }
        for change in self.files.iter().chain(&self.metadata_only) {
            if let Some(new) = &change.new
                && self.changes_xattrs(&change.path, new)?
            {
                add(&change.path, false, "xattrs", XATTRS);
            }
        }
        let modified = |entry: Option<super::tree::Entry>| entry.map(|it| it.stamp.modified);
        for change in self.metadata_only.iter().filter(|it| modified(it.old) != modified(it.new)) {
            add(&change.path, false, "time", None);
        }
        all.sort_by_key(|it| it.path);
        Ok(all)
    }
}
