//! Finds all the hard links of a file.
//!
//! That takes a search of the tree. One search serves every file, and guests' links and renames keep its result
//! current. Files are known by the host's own numbers here, not by those that guests see. What it found is checked at
//! each use, and the search is made again if the names do not match the link count.

use super::Export;
use super::resolve::{PathFd, join, split};
use crate::protocol::FileStat;
use abi::file::FileKind;
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};

/// Bounds the index, since guests can make links. A file that does not fit costs a search of its own.
const MAX_BYTES: usize = 64 << 20;
const BYTES_PER_NAME: usize = 160;

/// An export's index, and a path in it.
pub type Name = (usize, Vec<u8>);
type File = (u64, u64);

#[derive(Default)]
pub struct Links(Mutex<Index>);

#[derive(Default)]
struct Index {
    by_name: BTreeMap<Name, File>,
    files: BTreeMap<File, FileNames>,
    bytes: usize,
}

#[derive(Default)]
struct FileNames {
    names: BTreeSet<Name>,
    /// How many more links the file has outside the searched exports.
    elsewhere: u32,
}

fn file_of(status: &FileStat) -> File {
    (status.identity.device, status.identity.inode)
}

fn size_of_name((_, path): &Name) -> usize {
    2 * path.len() + BYTES_PER_NAME
}

impl PathFd<'_> {
    fn host_file(&self) -> Option<File> {
        self.export.host_status(&self.fd, b"").ok().as_ref().map(file_of)
    }
}

impl Index {
    fn insert(&mut self, name: Name, file: File) {
        self.remove(&name);
        self.bytes += size_of_name(&name);
        self.files.entry(file).or_default().names.insert(name.clone());
        self.by_name.insert(name, file);
    }

    fn remove(&mut self, name: &Name) -> Option<File> {
        let file = self.by_name.remove(name)?;
        self.bytes -= size_of_name(name);
        self.files.get_mut(&file).map(|known| known.names.remove(name)).and(Some(file))
    }

    fn trim(&mut self) {
        if self.bytes + self.files.len() * BYTES_PER_NAME > MAX_BYTES {
            *self = Self::default();
        }
    }

    fn search(exports: &[Export], wanted: File, counts: &impl Fn(&PathFd) -> bool) -> Self {
        let (mut index, mut links, mut visited) = (Self::default(), BTreeMap::new(), BTreeSet::new());
        let mut pending: Vec<Name> = (0..exports.len()).map(|export| (export, Vec::new())).collect();
        while let Some((export, path)) = pending.pop() {
            // A directory that the gofer cannot list is skipped. Two exports may show one directory.
            let Ok(directory) = exports[export].follow(&path) else { continue };
            if !directory.is(FileKind::Directory)
                || !counts(&directory)
                || !directory.host_file().is_some_and(|it| visited.insert(it))
            {
                continue;
            }
            for (name, _) in directory.names(0).into_iter().flatten().map_while(Result::ok) {
                let Ok(status) = directory.export.host_status(&directory.fd, &name) else { continue };
                if status.kind() == FileKind::Directory {
                    pending.push((export, join(&path, &name)));
                } else if status.links > 1 && (index.bytes < MAX_BYTES / 2 || file_of(&status) == wanted) {
                    index.insert((export, join(&path, &name)), file_of(&status));
                    links.insert(file_of(&status), status.links);
                }
            }
        }
        let is_whole = index.bytes < MAX_BYTES / 2;
        for (file, known) in index.files.iter_mut().filter(|(file, _)| is_whole || **file == wanted) {
            known.elsewhere = links[file].saturating_sub(known.names.len() as u32);
        }
        index
    }

    /// The names that still lead to the file, each entry once, and whether that is all that a search would find.
    fn check(
        &self,
        exports: &[Export],
        status: &FileStat,
        counts: &impl Fn(&PathFd) -> bool,
    ) -> (Vec<Name>, bool) {
        let Some(known) = self.files.get(&file_of(status)) else { return (Vec::new(), false) };
        let mut entries = BTreeSet::new();
        let mut is_good = |(export, path): &Name| {
            let (above, name) = split(path);
            let directory = exports[*export].follow(above).ok()?;
            directory
                .child(name)
                .ok()
                .filter(|file| file.host_file() == Some(file_of(status)) && counts(file))?;
            entries.insert((directory.host_file()?, name.to_vec())).then_some(())
        };
        let names: Vec<_> = known.names.iter().filter(|name| is_good(name).is_some()).cloned().collect();
        let is_all = names.len() + known.elsewhere as usize == status.links as usize;
        (names, is_all)
    }
}

impl Links {
    /// The file's hard links in `exports`, at and below the directories for which `counts` is true. No
    /// name may change meanwhile.
    pub fn names(
        &self,
        exports: &[Export],
        status: &FileStat,
        counts: impl Fn(&PathFd) -> bool,
    ) -> Vec<Name> {
        let mut index = self.0.lock();
        if let (names, true) = index.check(exports, status, &counts)
            && !names.is_empty()
        {
            return names;
        }
        *index = Index::search(exports, file_of(status), &counts);
        index.check(exports, status, &counts).0
    }

    /// With `is_new`, these are all the names that the file has.
    pub fn note_names(&self, status: &FileStat, names: impl IntoIterator<Item = Name>, is_new: bool) {
        let (mut index, file) = (self.0.lock(), file_of(status));
        if is_new {
            // The number may have been another file's.
            let stale = index.files.get(&file).map(|known| known.names.clone()).unwrap_or_default();
            stale.iter().for_each(|name| _ = index.remove(name));
            index.files.remove(&file);
        } else if !index.files.contains_key(&file) {
            // Where case is ignored, two spellings of one name would stand in for a name that lies elsewhere.
            return;
        }
        names.into_iter().for_each(|name| index.insert(name, file));
        index.trim();
    }

    /// Each pair is the old and the new path of a rename. All the pairs took effect at once.
    pub fn note_moves(&self, export: usize, moves: &[[&[u8]; 2]]) {
        let (mut index, mut moved) = (self.0.lock(), Vec::new());
        for [from, to] in moves {
            // The character after the slash ends the range.
            let [first, end] = [b"/", b"0"].map(|it| (export, [from, &it[..]].concat()));
            let below = index.by_name.range(first..end).map(|(name, _)| name.clone());
            for name in below.chain([(export, from.to_vec())]).collect::<Vec<_>>() {
                moved.extend(index.remove(&name).map(|file| ([to, &name.1[from.len()..]].concat(), file)));
            }
        }
        for (path, file) in moved {
            index.insert((export, path), file);
            index.trim();
        }
    }
}
