//! Lists the files that guests wrote to a tmpfs or a throw-away layer, which are lost when the sandbox ends.

use super::node::{Body, Node};
use super::{MemoryFiles, Tmpfs};
use crate::config::WrittenFile;
use crate::prelude::*;
use abi::file::FileKind;
use std::sync::atomic::Ordering::Relaxed;

/// The search is for a few examples, so that its cost does not grow with what was written.
const MAX_FILES: usize = 32;
const MAX_FILES_PER_NEW_DIRECTORY: usize = 4;
/// A directory with a longer path counts as a file.
const MAX_PATH: usize = 4096;

/// A filter that takes a path and whether a guest created the file. False skips the path and everything below it.
pub type Filter<'a> = &'a dyn Fn(&[u8], bool) -> bool;

/// A file system that the sandbox started with.
pub(super) struct Mounted {
    pub target: Vec<u8>,
    pub root: Arc<Node>,
    /// Files with a lower number were made for mounts.
    pub first_guest_number: u64,
}

impl MemoryFiles {
    /// Must be called after all of the sandbox's mounts have been made.
    pub fn note_mount(&self, target: &[u8], fs: &Tmpfs) {
        let first_guest_number = fs.root.store.next_number.load(Relaxed);
        let target = target.strip_suffix(b"/").unwrap_or(target).into();
        self.mounted.lock().push(Mounted { target, root: fs.root.clone(), first_guest_number });
    }

    pub fn find_written(&self, filter: Filter<'_>) -> Vec<WrittenFile> {
        let mut found = Vec::new();
        for mounted in self.mounted.lock().iter() {
            let target = &mounted.target;
            let mut ends = (1..=target.len()).filter(|end| target.get(*end).is_none_or(|byte| *byte == b'/'));
            if ends.all(|end| filter(&target[..end], false)) {
                mounted.search(filter, &mut found);
            }
        }
        found
    }
}

impl Mounted {
    /// Iterative, because a guest can nest directories deeply enough to overflow the stack.
    fn search(&self, filter: Filter<'_>, found: &mut Vec<WrittenFile>) {
        let mut path = self.target.clone();
        let entries_of = |directory: &Node, path: &[u8]| {
            let length = path.len();
            directory.own_entries().into_iter().rev().map(move |(name, node)| (length, name, node)).collect()
        };
        let mut pending: Vec<_> = entries_of(&self.root, &path);
        // The length of the path of the topmost new directory that we are in, and how many files were found before it.
        let mut new_directory: Option<(usize, usize)> = None;
        while let Some((parent_length, name, node)) = pending.pop().filter(|_| found.len() < MAX_FILES) {
            new_directory = new_directory.filter(|(length, _)| *length <= parent_length);
            if new_directory.is_some_and(|(_, before)| found.len() - before == MAX_FILES_PER_NEW_DIRECTORY) {
                continue;
            }
            path.truncate(parent_length);
            path.extend(b"/".iter().chain(&name));
            let is_new = node.lower.is_none() && node.id.number >= self.first_guest_number;
            if !filter(&path, is_new) {
                continue;
            }
            match node.kind {
                FileKind::Directory if path.len() <= MAX_PATH => {
                    new_directory = new_directory.or(is_new.then_some((path.len(), found.len())));
                    pending.extend::<Vec<_>>(entries_of(&node, &path));
                }
                FileKind::Directory | FileKind::Regular | FileKind::Symlink
                    if is_new || node.is_rewritten() =>
                {
                    let new_directory = new_directory.map(|(length, _)| path[..length].into());
                    found.push(WrittenFile { path: path.clone(), new_directory });
                }
                _ => {}
            }
        }
    }
}

impl Node {
    /// Whether it comes from below a layer, and has been written to since. Opening it to write is not enough.
    fn is_rewritten(&self) -> bool {
        let (Some(lower), Some(own)) = (&self.lower, self.own.get()) else { return false };
        let modified = own.metadata.read().attributes.modified;
        matches!(&own.body, Body::Regular(contents) if contents.read().data.is_some())
            && !lower.inode.attributes().is_ok_and(|original| original.modified == modified)
    }
}
