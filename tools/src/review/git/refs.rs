//! The refs of a repository as the guest has them, and as it found them.

use super::{Import, TABLES, below, contents, join};
use crate::git::refs::{GitDir, Refs};
use crate::git::reftable;
use crate::review::tree::Tree;
use abi::file::FileKind;
use anyhow::Result;
use gix_object::bstr::{BStr, ByteSlice};
use gofer::layer::{ORIGINALS, name_of_original};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

impl Import {
    /// The files that may hold refs, on either side, if there is no reftable.
    fn ref_files(&self, common: &[u8]) -> Result<BTreeSet<Vec<u8>>> {
        let refs = join(common, b"refs");
        let mut paths =
            BTreeSet::from([&b"packed-refs"[..], b"logs/refs/stash"].map(|name| join(common, name)));
        paths.extend(self.changes_below(&refs).map(|(_, change)| change.path.clone()));
        let mut pending = Vec::from_iter(self.changes.host.entry(&refs)?.map(|entry| (refs.clone(), entry)));
        while let Some((path, entry)) = pending.pop() {
            if entry.kind() == FileKind::Directory {
                pending.extend(self.changes.host.list(&path)?)
            } else {
                _ = paths.insert(path)
            }
        }
        Ok(paths)
    }

    /// Reads the refs from the contents of these files, and from the guest's `HEAD`.
    fn read_files(&self, [git_dir, common]: [&[u8]; 2], files: &BTreeMap<Vec<u8>, Vec<u8>>) -> Result<Refs> {
        let (copy, head) = (tempfile::tempdir()?, self.guest_contents(&join(git_dir, b"HEAD"))?);
        std::fs::create_dir(copy.path().join("refs"))?;
        let files = files.iter().filter_map(|(path, text)| Some((below(common, path)?, text)));
        for (name, text) in files.chain([(&b"HEAD"[..], &head)]) {
            let file = copy.path().join(OsStr::from_bytes(name));
            // One side may have a ref where the other has a directory of them. Setting it will say so.
            if !text.is_empty()
                && std::fs::create_dir_all(file.parent().unwrap_or(Path::new(""))).is_ok()
                && !file.is_dir()
            {
                std::fs::write(file, text)?;
            }
        }
        GitDir { git_dir: copy.path().into(), common: copy.path().into(), hash: self.hash(common)? }.read()
    }

    fn read_tables(&self, common: &[u8], list: &[u8], first: Option<&Path>) -> Result<Refs> {
        let both = self.both(common);
        let directories: Vec<_> = first.into_iter().chain(both.iter().map(|it| &**it)).collect();
        reftable::read_tables(list, &directories, self.hash(common)?)
    }

    pub(super) fn guest_refs(&self, git_dirs @ [_, common]: [&[u8]; 2]) -> Result<Refs> {
        if self.has(&join(common, TABLES)) {
            return self.read_tables(common, &self.guest_contents(&join(common, TABLES))?, None);
        }
        let read = |path: Vec<u8>| self.guest_contents(&path).map(|text| (path, text));
        self.read_files(git_dirs, &self.ref_files(common)?.into_iter().map(read).collect::<Result<_>>()?)
    }

    /// A file's contents when the layer copied it up. `None` if the layer has not kept them.
    fn original(&self, originals: &Tree, path: &[u8]) -> Result<Option<Vec<u8>>> {
        let name = name_of_original(path).into_bytes();
        originals.entry(&name)?.map(|_| contents(originals, &name)).transpose()
    }

    /// The refs that the guest would have if it had changed none. `None` for a layer that has not kept them all.
    pub(super) fn base_refs(&self, git_dirs @ [_, common]: [&[u8]; 2], guest: &Refs) -> Result<Option<Refs>> {
        let Ok(originals) = Tree::open(&self.review.layer().join(ORIGINALS)) else { return Ok(None) };
        let base_contents = |path: &[u8]| match self.original(&originals, path)? {
            None if self.changes.records.get(path).is_some_and(|it| it.base.is_some()) => Ok(None),
            None if self.changes.layer.entry(path)?.is_some() => Ok(Some(Vec::new())),
            None => contents(&self.changes.host, path).map(Some),
            original => Ok(original),
        };
        if self.has(&join(common, TABLES)) {
            let Some(list) = base_contents(&join(common, TABLES))? else { return Ok(None) };
            let copy = tempfile::tempdir()?;
            std::fs::create_dir(copy.path().join("reftable"))?;
            for name in list.lines().filter(|name| !name.contains(&b'/')).map(|name| join(b"reftable", name))
            {
                if let Some(table) = self.original(&originals, &join(common, &name))? {
                    std::fs::write(copy.path().join(OsStr::from_bytes(&name)), table)?;
                }
            }
            // The host may have been merging its tables while the layer copied them.
            return Ok(self.read_tables(common, &list, Some(copy.path())).ok());
        }
        // A ref that the guest has packed may have no file left on either side.
        let mut paths = self.ref_files(common)?;
        paths.extend(guest.targets.keys().filter(|name| *name != "HEAD").map(|name| join(common, name)));
        paths.insert(join(common, b"refs/stash"));
        let mut files = BTreeMap::new();
        for path in paths {
            let Some(text) = base_contents(&path)? else { return Ok(None) };
            files.insert(path, text);
        }
        let mut base = self.read_files(git_dirs, &files)?;
        for (path, _) in files.iter().filter(|(_, text)| text.is_empty()) {
            if self.original(&originals, path)?.is_some() {
                base.targets.remove(BStr::new(below(common, path).unwrap_or_default()));
            }
        }
        Ok(Some(base))
    }
}
