//! After a command: seeing to what a guest has made unreachable.

use super::kept::Value;
use super::refs::Store;
use super::{packs, reftable, removed};
use anyhow::Result;
use gix_hash::ObjectId;
use gofer::guard_git::Notice;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Of notices. The values of further ones stay kept, and are not told of.
const MAX_BYTES: usize = 16 << 20;
const NOTICE_OVERHEAD: usize = 128;

/// What a repository's refs were.
#[derive(Default)]
struct Past {
    values: BTreeSet<Value>,
    /// Its `tables.list`, if it has a reftable.
    tables: Option<Vec<u8>>,
    shallow: Option<Vec<u8>>,
}

/// What the gofer has told since the last command ended.
#[derive(Default)]
pub struct Settlement {
    pub is_pending: bool,
    /// By the git directory and the common one.
    past: BTreeMap<[PathBuf; 2], Past>,
    bytes: usize,
    removed: Vec<[PathBuf; 2]>,
    /// The indexes of all new packs. A guest may still have them open, so each has the times of change as it was checked.
    packs: BTreeMap<PathBuf, Option<[(i64, i64); 2]>>,
}

fn sort_out(store: &Store, Past { mut values, tables, shallow }: Past) -> Result<()> {
    shallow.iter().try_for_each(|old| store.mend_shallow(old))?;
    if let Some(tables) = tables {
        values.extend(reftable::read_tables(&tables, &[&store.common], store.hash)?.all());
    }
    store.warn_of_hooks(&values)?;
    store.sort_out(&values, "the sandbox")
}

impl Settlement {
    fn past(&mut self, directories: [Vec<u8>; 2], size: usize) -> Option<&mut Past> {
        self.bytes += size + directories[0].len() + NOTICE_OVERHEAD;
        (self.bytes < MAX_BYTES).then(|| self.past.entry(directories.map(path)).or_default())
    }

    pub fn take(&mut self, notice: Notice) {
        match notice {
            Notice::Unsettled => self.is_pending = true,
            Notice::Settled => self.is_pending = false,
            Notice::Removed { from, to } => self.removed.push([from, to].map(path)),
            Notice::Kept { own, common, name, id } => {
                let (past, id) =
                    (self.past([own, common], name.len()), ObjectId::from_hex(id.as_bytes()).ok());
                past.zip(id).map(|(past, id)| past.values.insert((name.into(), id)));
            }
            Notice::Pack(index) => _ = self.packs.insert(path(index), None),
            Notice::Withheld(_) | Notice::Warning(_) => {}
            Notice::Shallow { common, old } => {
                self.past([common.clone(), common], old.len()).map(|past| past.shallow.get_or_insert(old));
            }
            Notice::Tables { common, list } => {
                self.past([common.clone(), common], list.len()).map(|past| past.tables.get_or_insert(list));
            }
        }
    }

    pub fn finish(&mut self) {
        let Self { past, removed, mut packs, .. } = std::mem::take(self);
        packs.retain(|index, checked| {
            let time = |path: &Path| path.metadata().ok().map(|it| (it.ctime(), it.ctime_nsec()));
            let now = time(index).zip(time(&index.with_extension("pack"))).map(<[_; 2]>::from);
            now == std::mem::replace(checked, now) || now.is_none() || packs::check(index)
        });
        self.packs = packs;
        // One that has gone is among the removed, or else a guest moved it, and it keeps all.
        for ([own, common], past) in past.into_iter().filter(|([_, common], _)| common.join("HEAD").exists())
        {
            if let Err(error) =
                sort_out(&Store::new(if own.exists() { &own } else { &common }, &common), past)
            {
                log::warn!("cannot tell whether refs of {} have lost commits: {error:#}", common.display());
            }
        }
        removed.iter().for_each(|[from, to]| removed::tell_and_store(from, to));
    }
}

fn path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}
