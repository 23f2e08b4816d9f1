//! Reading and setting a repository's refs.

use super::lost_refs::Value;
use super::{HostFiles, reftable};
use anyhow::{Context, Result};
use gix_hash::ObjectId;
use gix_object::bstr::{BStr, BString, ByteSlice};
use gix_ref::store::WriteReflog;
use gix_ref::transaction::{LogChange, PreviousValue, RefEdit};
use gofer::git::{config, layout::KEPT_REFS, programs::Files};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

pub const STASH: &str = "refs/stash";
/// Git's own limit on a chain of symbolic refs.
const MAX_SYMBOLIC_REFS: usize = 5;

/// A git directory (`git_dir`), and the common directory that it shares with other worktrees.
pub struct GitDir {
    pub git_dir: PathBuf,
    pub common: PathBuf,
    pub hash: gix_hash::Kind,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Target {
    Id(ObjectId),
    Symbolic(BString),
}

impl Target {
    /// `text` is in the format of a loose ref file.
    pub fn parse(text: &[u8]) -> Option<Self> {
        match text.trim().strip_prefix(b"ref: ") {
            Some(other) => Some(Self::Symbolic(other.into())),
            None => ObjectId::from_hex(text.trim()).ok().map(Self::Id),
        }
    }

    pub fn id(&self) -> Option<ObjectId> {
        match self {
            Self::Id(id) => Some(*id),
            Self::Symbolic(_) => None,
        }
    }
}

#[derive(Default)]
pub struct Refs {
    /// Every ref and `HEAD`, except the stash and the refs that keep lost values.
    pub targets: BTreeMap<BString, Target>,
    /// Oldest first, each with its message.
    pub stashes: Vec<(ObjectId, BString)>,
}

impl Refs {
    /// `log` is the stash's reflog.
    pub(super) fn new(mut targets: BTreeMap<BString, Target>, mut log: Vec<(ObjectId, BString)>) -> Self {
        targets.retain(|name, _| !name.starts_with_str(format!("refs/{KEPT_REFS}/")));
        match targets.remove(BStr::new(STASH)) {
            Some(Target::Id(top)) if log.last().is_none_or(|last| last.0 != top) => {
                log.push((top, "".into()))
            }
            Some(_) => {}
            None => log.clear(),
        }
        Self { targets, stashes: log }
    }

    /// The id that a ref holds. `None` for a symbolic ref.
    pub fn id(&self, name: &[u8]) -> Option<ObjectId> {
        self.targets.get(BStr::new(name))?.id()
    }

    /// The ref that a commit would change.
    pub fn current(&self) -> &BStr {
        match self.targets.get(BStr::new("HEAD")) {
            Some(Target::Symbolic(branch)) => branch.as_ref(),
            _ => "HEAD".into(),
        }
    }

    /// The ids of all refs but the stash.
    pub fn ids(&self) -> impl Iterator<Item = ObjectId> {
        self.targets.keys().filter_map(|name| self.id(name))
    }

    pub fn all(&self) -> impl Iterator<Item = Value> {
        let values = self.targets.keys().filter_map(|name| Some((name.clone(), self.id(name)?)));
        values.chain(self.stashes.iter().map(|(id, _)| (STASH.into(), *id)))
    }
}

impl GitDir {
    pub fn new(git_dir: &Path, common: &Path) -> Self {
        let settings = HostFiles.read(&common.join("config")).and_then(|text| config::parse(&text));
        Self {
            git_dir: git_dir.into(),
            common: common.into(),
            hash: config::object_format(&settings.unwrap_or_default()),
        }
    }

    pub fn has_reftable(&self) -> bool {
        self.common.join("reftable/tables.list").exists()
    }

    fn files(&self) -> gix_ref::file::Store {
        let mut store = match self.git_dir == self.common {
            true => gix_ref::file::Store::at(self.git_dir.clone(), self.hash),
            false => gix_ref::file::Store::for_linked_worktree(
                self.git_dir.clone(),
                self.common.clone(),
                self.hash,
            ),
        };
        // Never map packed-refs: a guest could truncate it, which would raise SIGBUS.
        store.set_packed_buffer_mmap_threshold(u64::MAX);
        store
    }

    /// The commit that is checked out. `None` with a reftable, since that takes a run of git.
    pub fn head(&self) -> Option<ObjectId> {
        let (store, mut name) = (self.files(), gix_ref::FullName::try_from("HEAD").ok()?);
        for _ in 0..MAX_SYMBOLIC_REFS {
            // An earlier guest may have left a FIFO in its place.
            let is_odd = |top: &PathBuf| {
                top.join(OsStr::from_bytes(name.as_bstr())).metadata().is_ok_and(|it| !it.is_file())
            };
            [&self.git_dir, &self.common].into_iter().all(|top| !is_odd(top)).then_some(())?;
            match store.try_find(&name).ok()??.target {
                gix_ref::Target::Object(id) => return Some(id),
                gix_ref::Target::Symbolic(next) => name = next,
            }
        }
        None
    }

    pub fn read(&self) -> Result<Refs> {
        if self.has_reftable() {
            return reftable::read(&self.git_dir);
        }
        let store = self.files();
        let (all, head) = (store.iter()?, store.try_find("HEAD").ok().flatten());
        let entry = |reference: gix_ref::Reference| match reference.target {
            gix_ref::Target::Object(id) => (reference.name.into_inner(), Target::Id(id)),
            gix_ref::Target::Symbolic(name) => {
                (reference.name.into_inner(), Target::Symbolic(name.into_inner()))
            }
        };
        let log = HostFiles.read(&self.common.join("logs").join(STASH)).unwrap_or_default();
        let log =
            gix_ref::file::log::iter::forward(&log).flatten().map(|it| (it.new_oid(), it.message.into()));
        Ok(Refs::new(all.all()?.flatten().chain(head).map(entry).collect(), log.collect()))
    }

    /// Sets a ref, or deletes it if there is no target. With a message, its reflog gets an entry.
    pub fn set(&self, name: &BStr, target: Option<Target>, message: Option<&BStr>) -> Result<()> {
        let set = || {
            let full_name = gix_ref::FullName::try_from(name)?;
            if self.has_reftable() {
                return reftable::set(&self.git_dir, name, target, message);
            }
            let log = LogChange {
                force_create_reflog: name == STASH,
                message: message.unwrap_or_default().into(),
                ..Default::default()
            };
            let edit = match target {
                None => RefEdit::delete(full_name, PreviousValue::Any),
                Some(Target::Id(id)) => RefEdit::update_with_log(full_name, id, PreviousValue::Any, log),
                Some(Target::Symbolic(other)) => RefEdit::update_with_log(
                    full_name,
                    gix_ref::FullName::try_from(other)?,
                    PreviousValue::Any,
                    log,
                ),
            };
            let mut store = self.files();
            store.write_reflog = if message.is_some() { WriteReflog::Normal } else { WriteReflog::Disable };
            let time = format!("{} +0000", UNIX_EPOCH.elapsed()?.as_secs());
            let committer = gix_actor::SignatureRef { name: "cloison".into(), email: "".into(), time: &time };
            store.transaction().prepare([edit], Default::default(), Default::default())?.commit(committer)?;
            Ok(())
        };
        set().with_context(|| format!("cannot set {name} in {}", self.git_dir.display()))
    }
}
