//! The changes of a review that lie in git directories: commits, refs, stashes, the index and a few settings.
//!
//! Each is classified again here, since a layer may be older than the gofer's rules. In a repository that the host has,
//! refs are merged one by one, so what the host did meanwhile stays. No object is ever removed.

mod apply;
mod merge;
mod refs;
mod replaced;
pub mod report;

use super::Review;
use super::changes::{Change, Changes};
use super::tree::{Tree, ancestors, split};
use crate::git::history::Objects;
use crate::git::refs::GitDir;
use abi::file::FileKind;
use anyhow::{Context, Result};
use gofer::git::layout::Class;
use merge::Merge;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The largest file that is read into memory.
const MAX_SIZE: u64 = 256 << 20;
const TABLES: &[u8] = b"reftable/tables.list";

/// The git directories of one layer.
pub struct Import {
    review: Review,
    changes: Changes,
    /// A common directory comes before the git directories of its worktrees.
    repositories: Vec<Repository>,
}

/// A repository in the layer. Its paths are relative to the layer's root.
struct Repository {
    git_dir: Vec<u8>,
    common: Vec<u8>,
    /// The host does not have this repository, so it is copied as it is.
    is_new: bool,
    merge: Merge,
}

fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    [directory, if directory.is_empty() || name.is_empty() { b"" } else { b"/" }, name].concat()
}

/// The rest of a path at or below `top`.
fn below<'a>(top: &[u8], path: &'a [u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(top)?;
    if top.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
}

fn contents(tree: &Tree, path: &[u8]) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    if tree.entry(path)?.is_some_and(|entry| entry.kind() == FileKind::Regular) {
        tree.file(path)?.take(MAX_SIZE + 1).read_to_end(&mut contents)?;
    }
    anyhow::ensure!(contents.len() as u64 <= MAX_SIZE, "{} is too large", String::from_utf8_lossy(path));
    Ok(contents)
}

/// The outermost `.git` among a path and its ancestors.
pub(super) fn dot_git_of(path: &[u8]) -> Option<&[u8]> {
    [path]
        .into_iter()
        .chain(ancestors(path))
        .filter(|path| split(path).1.eq_ignore_ascii_case(b".git"))
        .last()
}

impl Review {
    /// An `Import` for the workspace, and one for its git directory if that is elsewhere.
    pub fn imports(&self) -> Result<Vec<Import>> {
        [self.reopen()?].into_iter().chain(self.git_layer()?).map(Import::new).collect()
    }
}

impl Import {
    fn new(review: Review) -> Result<Self> {
        let changes =
            review.changes_in(|path| review.description.is_git_directory || dot_git_of(path).is_some())?;
        let mut import = Self { review, changes, repositories: Vec::new() };
        let mut places = BTreeSet::new();
        for [git_dir, common] in import.changes.files.iter().filter_map(|it| import.git_dirs_of(&it.path)) {
            places.extend([[common.to_vec(), common.to_vec()], [git_dir.to_vec(), common.to_vec()]]);
        }
        for [git_dir, common] in places {
            let context = || format!("cannot read the repository {}", import.host_path(&git_dir).display());
            let head = join(&git_dir, b"HEAD");
            // A layer of format 1 may have lost the repository's HEAD.
            if import.change(&head).is_none_or(|change| change.new.is_some()) && import.has(&head) {
                let is_new = import.changes.host.entry(&head)?.is_none()
                    || dot_git_of(&git_dir).is_some_and(|top| import.is_replaced(top));
                let merge = import.merge([&git_dir, &common], is_new).with_context(context)?;
                import.repositories.push(Repository { git_dir, common, is_new, merge });
            }
        }
        Ok(import)
    }

    fn has(&self, path: &[u8]) -> bool {
        [&self.changes.layer, &self.changes.host].iter().any(|tree| matches!(tree.entry(path), Ok(Some(_))))
    }

    /// The innermost git directory among a path and its ancestors, and its common directory.
    fn git_dirs_of<'a>(&self, path: &'a [u8]) -> Option<[&'a [u8]; 2]> {
        let top = if self.review.description.is_git_directory { &path[..0] } else { dot_git_of(path)? };
        let mut git_dirs = [top; 2];
        let deeper: Vec<_> =
            [path].into_iter().chain(ancestors(path)).take_while(|it| it.len() > top.len()).collect();
        for directory in deeper.into_iter().rev() {
            match Class::of_directory(below(git_dirs[0], directory)?) {
                Class::Module if self.has(&join(directory, b"HEAD")) => git_dirs = [directory; 2],
                Class::Worktree => git_dirs[0] = directory,
                _ => {}
            }
        }
        Some(git_dirs)
    }

    fn change(&self, path: &[u8]) -> Option<&Change> {
        self.changes
            .files
            .binary_search_by(|change| change.path[..].cmp(path))
            .ok()
            .map(|at| &self.changes.files[at])
    }

    /// The changes at or below a path.
    fn changes_below<'a>(&'a self, top: &'a [u8]) -> impl Iterator<Item = (&'a [u8], &'a Change)> {
        let first = self.changes.files.partition_point(|change| &change.path[..] < top);
        let near = self.changes.files[first..].iter().take_while(move |change| change.path.starts_with(top));
        near.filter_map(move |change| Some((below(top, &change.path)?, change)))
    }

    /// A file as the guest has it.
    fn guest_contents(&self, path: &[u8]) -> Result<Vec<u8>> {
        contents(if self.change(path).is_some() { &self.changes.layer } else { &self.changes.host }, path)
    }

    fn host_path(&self, path: &[u8]) -> PathBuf {
        self.review.workspace().join(OsStr::from_bytes(path)).components().collect()
    }

    /// The layer's and the host's directories at this path. The layer's is left out if it has alternates, symbolic
    /// links or special files that could redirect or block the reader of objects.
    fn both(&self, common: &[u8]) -> Vec<PathBuf> {
        let objects = join(common, b"objects");
        let is_odd = |(path, change): (&[u8], &Change)| {
            change.new.is_some_and(|new| new.kind() != FileKind::Regular || path == b"info/alternates")
        };
        let has_valid_paths = !self.changes_below(&objects).any(is_odd)
            && self.change(&objects).is_none()
            && !self.changes.left_out.iter().any(|path| path.starts_with(common));
        let layer = has_valid_paths.then(|| self.review.upper().join(OsStr::from_bytes(common)));
        layer.into_iter().chain([self.host_path(common)]).collect()
    }

    fn hash(&self, common: &[u8]) -> Result<gix_hash::Kind> {
        let settings = gofer::git::config::parse(&self.guest_contents(&join(common, b"config"))?);
        Ok(gofer::git::config::object_format(&settings.unwrap_or_default()))
    }

    fn objects(&self, common: &[u8]) -> Result<Objects> {
        let directories = self.both(common).into_iter().map(|it| it.join("objects")).filter(|it| it.is_dir());
        Objects::open(&directories.collect::<Vec<_>>(), self.hash(common)?)
    }

    fn repo(&self, [git_dir, common]: [&[u8]; 2]) -> GitDir {
        GitDir::new(&self.host_path(git_dir), &self.host_path(common))
    }

    /// Keeps only the git directories at or below these paths. `.git` names the workspace's, wherever that is.
    pub fn narrow(&mut self, paths: &[Vec<u8>]) {
        let is_elsewhere = self.review.description.is_git_directory;
        let is_chosen = |path: &[u8]| {
            let git_dirs = if is_elsewhere { b".git" } else { dot_git_of(path).unwrap_or(path) };
            paths.iter().any(|top| below(top, git_dirs).is_some())
        };
        self.repositories.retain(|repository| is_chosen(&repository.git_dir));
        self.changes.files.retain(|change| is_chosen(&change.path));
    }

    /// How many repositories are new or removed, or have refs or stashes that are not yet applied.
    pub fn count_pending(&self) -> usize {
        self.repositories.iter().filter(|it| it.is_new || !it.merge.is_empty()).count()
            + self.removed_repositories().count()
    }
}
