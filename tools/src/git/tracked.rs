//! What a sandbox's start needs to know of the commit that is checked out. It reads a bounded number of trees.

use super::discover::Repository;
use super::history::Objects;
use super::refs::GitDir;
use abi::file::FileKind;
use gix_hash::ObjectId;
use gix_object::tree::EntryKind;
use gofer::rules::PathRules;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_TREES: usize = 16;
const MAX_NEIGHBOURS: usize = 256;

pub struct Tracked<'a> {
    top: &'a Path,
    objects: Objects,
    tree: ObjectId,
}

impl<'a> Tracked<'a> {
    pub fn of(Repository { top, git_dir, common }: &'a Repository) -> Option<Self> {
        let repo = GitDir::new(git_dir, common);
        let objects = Objects::open(&[common.join("objects")], repo.hash).ok()?;
        Some(Self { top, tree: objects.commit(repo.head()?)?.tree, objects })
    }

    /// A tracked file that the rules hide, if the trees nearest the top have one.
    pub fn first_hidden(&self, rules: &PathRules) -> Option<PathBuf> {
        let start = rules.locate(self.top, FileKind::Directory);
        let mut pending = VecDeque::from([(self.top.to_owned(), self.tree, start)]);
        for _ in 0..MAX_TREES {
            let (directory, tree, position) = pending.pop_front()?;
            for (name, kind, id) in self.objects.tree(tree)? {
                let is_tree = kind == EntryKind::Tree;
                let below = rules.step(
                    &position,
                    &name,
                    if is_tree { FileKind::Directory } else { FileKind::Regular },
                );
                let path = || directory.join(OsStr::from_bytes(&name));
                if below.hidden.is_some() && kind != EntryKind::Commit {
                    return Some(path());
                }
                pending.extend((is_tree && rules.may_hide(&below)).then(|| (path(), id, below)));
            }
        }
        None
    }

    /// The entries beside the workspace and beside each directory above it, each with whether it is a directory.
    pub fn neighbours(&self, workspace: &Path) -> Vec<(PathBuf, bool)> {
        let (mut directory, mut tree, mut found) = (self.top.to_owned(), Some(self.tree), Vec::new());
        for next in workspace.strip_prefix(self.top).into_iter().flatten() {
            for (name, kind, id) in tree.take().and_then(|tree| self.objects.tree(tree)).unwrap_or_default() {
                let is_plain = !name.contains(&b'/') && !matches!(&name[..], b"" | b"." | b"..");
                if name == next.as_bytes() {
                    tree = Some(id);
                } else if is_plain && found.len() < MAX_NEIGHBOURS {
                    found.push((directory.join(OsStr::from_bytes(&name)), kind == EntryKind::Tree));
                }
            }
            directory.push(next);
        }
        found
    }
}
