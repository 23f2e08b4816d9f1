//! Preserves what a guest would make unreachable: the old values of refs, stashes, and whole repositories.
//!
//! A value is kept before it changes, as a ref of its own, so it outlasts a crash. The supervisor removes those that
//! turn out not to be lost.

use super::moves::Admission;
use super::overlay::Version;
use super::{FileId, GuardedDirectory, REMOVED_PREFIX};
use crate::files::Action;
use crate::files::resolve::{PathFd, join};
use crate::git::config;
use crate::git::journal::{Change, Record};
use crate::git::layout::KEPT_REFS;
use crate::protocol::{FileStat, RenameMode};
use abi::errno::*;
use gix_hash::ObjectId;
use gix_ref::bstr::ByteSlice;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

const MAX_REF: u64 = 4096;
const MAX_TABLES_LIST: u64 = 64 << 10;
const MAX_SHALLOW: u64 = 4 << 20;
pub const MAX_LIST: u64 = 256 << 20;
/// Beyond this many, the guest's own values are kept as if they were the user's.
const MAX_OWN_VALUES: usize = 1 << 16;
const MAX_NAME: usize = 160;
const STASH: &[u8] = b"refs/stash";
pub const STASH_LOG: &[u8] = b"logs/refs/stash";
const REPLACEMENTS: &str = " refs/replace/";
/// Git makes and drops these as it works.
const TRANSIENT_REFS: [&str; 3] = ["refs/bisect/", "refs/rewritten/", "refs/prefetch/"];

#[derive(Default)]
pub struct RefValues {
    /// The values that a guest gave to refs, by the common directory.
    guest_values: BTreeSet<(FileId, ObjectId, Vec<u8>)>,
    /// The last `packed-refs` that was read, cached because each new ref of a fetch is looked up in it.
    packed: Option<(Version, BTreeMap<Vec<u8>, ObjectId>)>,
}

type Values = Vec<(Vec<u8>, ObjectId)>;

fn id_in(text: &[u8]) -> Option<ObjectId> {
    ObjectId::from_hex(text.trim_end()).ok().filter(|id| !id.is_null())
}

/// Whether every reader finds the same refs in this `packed-refs`.
fn is_sorted(text: &[u8], hash: gix_hash::Kind) -> bool {
    let refs =
        gix_ref::packed::Iter::new(text, hash).ok().and_then(|it| it.collect::<Result<Vec<_>, _>>().ok());
    refs.is_some_and(|refs| {
        refs.is_sorted_by(|one, next| one.name.as_bstr() < next.name.as_bstr())
            && refs.iter().all(|it| it.name.as_bstr().starts_with(b"refs/"))
    })
}

/// The name of the ref that keeps the old value `id` of `name`. It is deterministic, and valid whatever `name` is.
pub fn kept_name(name: &[u8], id: &ObjectId) -> String {
    let name = name.strip_prefix(b"refs/").unwrap_or(name).iter().take(MAX_NAME);
    let name: String =
        name.map(|byte| if byte.is_ascii_alphanumeric() { char::from(*byte) } else { '-' }).collect();
    format!("{name}-{}", id.to_hex_with_len(12))
}

impl GuardedDirectory<'_, '_> {
    /// The ref values that the file at this path of a git directory holds.
    fn values_in(&self, path: &[u8], file: &PathFd) -> SysResult<Values> {
        let mut values = Values::new();
        if path == b"packed-refs" {
            let (text, hash) = (file.contents(MAX_LIST)?, config::object_format(&self.settings()?));
            let packed = gix_ref::packed::Iter::new(&text, hash).into_iter().flatten().flatten();
            values.extend(packed.map(|it| (it.name.as_bstr().to_vec(), it.target())));
        } else if path == STASH_LOG {
            let text = file.contents(MAX_LIST)?;
            values.extend(
                gix_ref::file::log::iter::forward(&text).flatten().map(|it| (STASH.into(), it.new_oid())),
            );
        } else if path == b"HEAD" || path.starts_with(b"refs/") {
            values.extend(
                file.contents(MAX_REF).ok().and_then(|text| id_in(&text)).map(|id| (path.into(), id)),
            );
        }
        Ok(values)
    }

    /// Journals a change to a ref. `old` is in the format of a loose ref file.
    fn record_ref(&self, name: &[u8], old: Vec<u8>) -> SysResult<()> {
        if name != STASH {
            return self.record(name, true, || Ok(Change::Ref { name: name.into(), old }));
        }
        let [_, common] = self.repository()?;
        let mut values = Vec::from_iter(self.packed_value(&common, STASH)?);
        self.record(name, false, || {
            for path in [STASH, STASH_LOG] {
                if let Ok(file) = common.export.follow(&join(common.relative_path(), path)) {
                    values.extend(self.values_in(path, &file)?.into_iter().map(|(_, id)| id));
                }
            }
            Ok(Change::Stashes(values.iter().map(ToString::to_string).collect()))
        })
    }

    /// Call before the host's entry `name`, of the class `Ref`, is made, written, removed, or replaced by `new`.
    pub(super) fn keep_values(&self, name: &[u8], new: Option<&PathFd>) -> SysResult<()> {
        // A review's layer is not the user's repository yet.
        let Some(path) = self.path_in_git_dir(name).filter(|_| self.directory.export.layer.is_none()) else {
            return Ok(());
        };
        let is_linked = self.scope.repository.is_some_and(|it| it.length != it.common_length);
        if self.is_new() && !is_linked {
            return self.record(b"", false, || Ok(Change::All));
        }
        let old = match self.directory.child(name) {
            Err(ENOENT) => None,
            old => Some(old?),
        };
        let [_, common] = self.repository()?;
        let values =
            |file: Option<&PathFd>| file.map_or(Ok(Values::new()), |file| self.values_in(&path, file));
        let (mut old_values, mut new_values) = (values(old.as_ref())?, BTreeSet::from_iter(values(new)?));
        let contents = |limit| old.as_ref().map_or(Ok(Vec::new()), |old| old.contents(limit));
        let text = |id: &ObjectId| id.to_string().into_bytes();
        match &path[..] {
            b"reftable/tables.list" if is_linked => self.record_ref(b"HEAD", Vec::new())?,
            b"reftable/tables.list" => {
                self.record(&path, false, || contents(MAX_TABLES_LIST).map(Change::Tables))?
            }
            b"shallow" if !is_linked => {
                self.record(&path, false, || contents(MAX_SHALLOW).map(Change::Shallow))?
            }
            STASH_LOG => self.record_ref(STASH, Vec::new())?,
            b"packed-refs" => {
                // A loose ref overrides the packed ref of the same name.
                let is_loose =
                    |name: &[u8]| common.export.follow(&join(common.relative_path(), name)).is_ok();
                let before = BTreeMap::from_iter(old_values.iter().cloned());
                for (name, _) in
                    new_values.iter().filter(|it| !before.contains_key(&it.0) && !is_loose(&it.0))
                {
                    self.record_ref(name, Vec::new())?;
                }
                old_values.retain(|it| !new_values.contains(it) && !is_loose(&it.0));
                old_values.iter().try_for_each(|(name, id)| self.record_ref(name, text(id)))?;
            }
            _ if path.starts_with(b"refs/") && old.is_none() => {
                let packed = self.packed_value(&common, &path)?;
                self.record_ref(&path, packed.as_ref().map(text).unwrap_or_default())?;
                old_values.extend(packed.map(|id| (path.clone(), id)));
            }
            _ if path == b"HEAD" || path.starts_with(b"refs/") => {
                self.record_ref(&path, contents(MAX_REF).unwrap_or_default())?
            }
            _ => {}
        }
        old_values.retain(|(name, _)| !TRANSIENT_REFS.iter().any(|it| name.starts_with_str(it)));
        let repository = FileId::of(&common.status);
        for value @ (name, id) in &old_values {
            if !new_values.remove(value)
                && !self.git.history.lock().guest_values.contains(&(repository, *id, name.clone()))
            {
                self.keep(&common, name, id)?;
            }
        }
        let own_values = &mut self.git.history.lock().guest_values;
        if own_values.len() < MAX_OWN_VALUES && (path == b"HEAD" || path.starts_with(b"refs/")) {
            own_values.extend(new_values.into_iter().map(|(name, id)| (repository, id, name)));
        }
        Ok(())
    }

    pub(super) fn packed_value(&self, common: &PathFd, name: &[u8]) -> SysResult<Option<ObjectId>> {
        let Ok(file) = common.child(b"packed-refs") else { return Ok(None) };
        let (mut known, version) = (self.git.history.lock(), Version::of(&file.status));
        if known.packed.as_ref().is_none_or(|(cached, _)| *cached != version) {
            known.packed = Some((version, self.values_in(b"packed-refs", &file)?.into_iter().collect()));
        }
        Ok(known.packed.as_ref().and_then(|(_, values)| values.get(name).copied()))
    }

    fn keep(&self, common: &PathFd, name: &[u8], id: &ObjectId) -> SysResult<()> {
        let kept = kept_name(name, id);
        self.record(kept.as_bytes(), true, || Ok(Change::Kept { name: name.into(), id: id.to_string() }))?;
        let directory = common.child(b"refs")?.ensure_directory(KEPT_REFS.as_bytes())?;
        self.git.install(
            &directory,
            kept.as_bytes(),
            format!("{id}\n").as_bytes(),
            &FileStat { mode: directory.status.mode & 0o666, ..directory.status },
        )
    }

    /// Gives the host a copy of `file` as the entry `name`, of the class `Ref`. The guest may still have `file` open.
    pub(super) fn install_ref(&self, name: &[u8], file: &PathFd) -> SysResult<Admission> {
        let mut text = file.contents(MAX_LIST)?;
        if name == b"packed-refs" && text.contains_str(REPLACEMENTS) {
            let host = self.directory.contents_of(name, MAX_LIST)?;
            let known: BTreeSet<_> =
                host.lines_with_terminator().filter(|line| line.contains_str(REPLACEMENTS)).collect();
            let is_wanted = |line: &&[u8]| !line.contains_str(REPLACEMENTS) || known.contains(line);
            text = text.lines_with_terminator().filter(is_wanted).flatten().copied().collect();
        }
        if name == b"packed-refs" && !is_sorted(&text, config::object_format(&self.settings()?)) {
            return Err(self.deny(Action::Write, name, "it is not a sound list of refs"));
        }
        if self.withhold(name, &text, file)? {
            return Ok(Admission::Withheld);
        }
        // The host must get exactly the bytes that were checked.
        let temp = format!(".cloison-{}.lock", self.git.number());
        self.git.install(self.directory, temp.as_bytes(), &text, &file.status)?;
        let put = || {
            self.keep_values(name, Some(&self.directory.child(temp.as_bytes())?))?;
            self.directory.rename(temp.as_bytes(), self.directory, name, RenameMode::Replace)
        };
        put().inspect_err(|_| _ = self.directory.remove(temp.as_bytes(), false)).and(Ok(Admission::Copied))
    }

    /// Call before the host gets the entry `name`, of the class `Object`.
    pub(super) fn record_object(&self, name: &[u8]) -> SysResult<()> {
        let Some(path) = self.path_in_git_dir(name).filter(|_| name.to_ascii_lowercase().ends_with(b".idx"))
        else {
            return Ok(());
        };
        self.record(&path, true, || Ok(Change::Pack(OsString::from_vec(path.clone()))))
    }

    /// Moves the git directory `name`, which looks empty to the guest, to a hidden name.
    pub(super) fn set_aside(&self, name: &[u8], repository: &PathFd) -> SysResult<()> {
        let (export, FileId(_, inode, _)) = (self.directory.export, FileId::of(&repository.status));
        let new_name = format!("{REMOVED_PREFIX}{inode}");
        let [from, to] = [self.host_path(name), export.host_path(new_name.as_bytes())];
        self.server.record(self.git, &Record::Removed { from: (&from).into(), to: (&to).into() })?;
        let rename =
            || self.directory.rename(name, &export.open_root()?, new_name.as_bytes(), RenameMode::NoReplace);
        self.server.record_moves(self.git, &[[&from, &to]], rename)
    }
}
