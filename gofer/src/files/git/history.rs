//! Keeping what a guest would make unreachable: the old values of refs, stashes, and whole repositories.
//!
//! A value is kept before it changes, as a ref of its own, so it outlasts a crash. The supervisor removes those that
//! turn out not to be lost.

use super::overlay::Version;
use super::{FileId, Notice, REMOVED_PREFIX, View};
use crate::files::resolve::{Pinned, join};
use crate::git::config;
use crate::git::layout::KEPT_REFS;
use crate::protocol::{RenameMode, Status};
use abi::errno::*;
use gix_hash::ObjectId;
use gix_ref::bstr::ByteSlice;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStringExt;

const MAX_REF: u64 = 4096;
const MAX_TABLES_LIST: u64 = 64 << 10;
const MAX_SHALLOW: u64 = 4 << 20;
const MAX_LIST: u64 = 256 << 20;
/// Beyond this many, the guest's own values are kept as if they were the user's.
const MAX_OWN_VALUES: usize = 1 << 16;
const MAX_NAME: usize = 160;
const REPLACEMENTS: &str = " refs/replace/";
/// Git makes and drops these as it works.
const PASSING_REFS: [&str; 3] = ["refs/bisect/", "refs/rewritten/", "refs/prefetch/"];

#[derive(Default)]
pub struct Known {
    /// The values that a guest gave to refs, by the common directory.
    own: BTreeSet<(FileId, ObjectId, Vec<u8>)>,
    /// The last `packed-refs` that was read. A fetch asks it about each new ref.
    packed: Option<(Version, BTreeMap<Vec<u8>, ObjectId>)>,
}

type Values = Vec<(Vec<u8>, ObjectId)>;

fn id_in(text: &[u8]) -> Option<ObjectId> {
    ObjectId::from_hex(text.trim_end()).ok().filter(|id| !id.is_null())
}

/// A name for the ref that keeps it. It is the same each time, and git accepts it whatever `name` is.
pub fn kept_name(name: &[u8], id: &ObjectId) -> String {
    let name = name.strip_prefix(b"refs/").unwrap_or(name).iter().take(MAX_NAME);
    let name: String =
        name.map(|byte| if byte.is_ascii_alphanumeric() { char::from(*byte) } else { '-' }).collect();
    format!("{name}-{}", id.to_hex_with_len(12))
}

impl View<'_, '_> {
    /// What the file at this path of a git directory gives to refs.
    fn values_in(&self, path: &[u8], file: &Pinned) -> SysResult<Values> {
        let mut values = Values::new();
        if path == b"packed-refs" {
            let (text, hash) = (file.contents(MAX_LIST)?, config::object_format(&self.settings()?));
            let packed = gix_ref::packed::Iter::new(&text, hash).into_iter().flatten().flatten();
            values.extend(packed.map(|it| (it.name.as_bstr().to_vec(), it.target())));
        } else if path == b"logs/refs/stash" {
            let text = file.contents(MAX_LIST)?;
            values.extend(
                gix_ref::file::log::iter::forward(&text)
                    .flatten()
                    .map(|it| (b"refs/stash".into(), it.new_oid())),
            );
        } else if path == b"HEAD" || path.starts_with(b"refs/") {
            values.extend(
                file.contents(MAX_REF).ok().and_then(|text| id_in(&text)).map(|id| (path.into(), id)),
            );
        }
        values.retain(|(name, _)| {
            !PASSING_REFS.iter().any(|it| name.starts_with_str(it)) && name.len() as u64 <= MAX_REF
        });
        Ok(values)
    }

    /// Before the host's entry `name`, of the class `Ref`, is made, written, removed, or replaced by `new`.
    pub(super) fn keep_values(&self, name: &[u8], new: Option<&Pinned>) -> SysResult<()> {
        // A review's layer is not the user's repository yet.
        let Some(path) = self.inner(name).filter(|_| self.directory.export.layer.is_none()) else {
            return Ok(());
        };
        let is_linked = self.scope.repository.is_some_and(|it| it.length != it.common_length);
        if self.is_new() && !is_linked {
            return Ok(());
        }
        let old = match self.directory.child(name) {
            Err(ENOENT) => None,
            old => Some(old?),
        };
        let [own, common] = self.repository()?;
        let values =
            |file: Option<&Pinned>| file.map_or(Ok(Values::new()), |file| self.values_in(&path, file));
        let (mut old_values, mut new_values) = (values(old.as_ref())?, BTreeSet::from_iter(values(new)?));
        if let Some(old) = old.as_ref().filter(|_| path == b"reftable/tables.list" && !is_linked) {
            self.unsettle();
            let common = common.export.host_path(common.route()).into_os_string().into_vec();
            self.server.tell(Notice::Tables { common, list: old.contents(MAX_TABLES_LIST)? });
        }
        if path == b"shallow" && !is_linked {
            let old = old.as_ref().map_or(Ok(Vec::new()), |old| old.contents(MAX_SHALLOW))?;
            let common = common.export.host_path(common.route()).into_os_string().into_vec();
            self.server.tell(Notice::Shallow { common, old });
        }
        // A loose ref stands before the packed one of its name.
        if path == b"packed-refs" {
            let is_loose = |name: &[u8]| common.export.follow(&join(common.route(), name)).is_ok();
            old_values.retain(|it| !new_values.contains(it) && !is_loose(&it.0));
        } else if path.starts_with(b"refs/") && old.is_none() {
            old_values.extend(self.packed_value(&common, &path)?.map(|id| (path.clone(), id)));
        }
        let repository = FileId::of(&common.status);
        for value @ (name, id) in &old_values {
            if !new_values.remove(value)
                && !self.git.history.lock().own.contains(&(repository, *id, name.clone()))
            {
                self.keep([&own, &common], name, id)?;
            }
        }
        let own_values = &mut self.git.history.lock().own;
        if own_values.len() < MAX_OWN_VALUES && (path == b"HEAD" || path.starts_with(b"refs/")) {
            own_values.extend(new_values.into_iter().map(|(name, id)| (repository, id, name)));
        }
        Ok(())
    }

    pub(super) fn packed_value(&self, common: &Pinned, name: &[u8]) -> SysResult<Option<ObjectId>> {
        let Ok(file) = common.child(b"packed-refs") else { return Ok(None) };
        let (mut known, version) = (self.git.history.lock(), Version::of(&file.status));
        if known.packed.as_ref().is_none_or(|(cached, _)| *cached != version) {
            known.packed = Some((version, self.values_in(b"packed-refs", &file)?.into_iter().collect()));
        }
        Ok(known.packed.as_ref().and_then(|(_, values)| values.get(name).copied()))
    }

    fn keep(&self, [own, common]: [&Pinned; 2], name: &[u8], id: &ObjectId) -> SysResult<()> {
        self.unsettle();
        let kept = kept_name(name, id);
        let directory = common.child(b"refs")?.ensure_directory(KEPT_REFS.as_bytes())?;
        self.git.install(
            &directory,
            kept.as_bytes(),
            format!("{id}\n").as_bytes(),
            &Status { mode: directory.status.mode & 0o666, ..directory.status },
        )?;
        let [own, common] =
            [own, common].map(|it| it.export.host_path(it.route()).into_os_string().into_vec());
        self.server.tell(Notice::Kept { own, common, name: name.into(), id: id.to_string() });
        Ok(())
    }

    /// Gives the host a copy of `file` as the entry `name`, of the class `Ref`. The guest may still have `file` open.
    pub(super) fn install_ref(&self, name: &[u8], file: &Pinned) -> SysResult<()> {
        let mut text = file.contents(MAX_LIST)?;
        if name == b"packed-refs" && text.contains_str(REPLACEMENTS) {
            let host = self.directory.contents_of(name, MAX_LIST)?;
            let known: BTreeSet<_> =
                host.lines_with_terminator().filter(|line| line.contains_str(REPLACEMENTS)).collect();
            let is_wanted = |line: &&[u8]| !line.contains_str(REPLACEMENTS) || known.contains(line);
            text = text.lines_with_terminator().filter(is_wanted).flatten().copied().collect();
        }
        // What is judged must be what the host gets.
        let draft = format!(".cloison-{}.lock", self.git.number());
        self.git.install(self.directory, draft.as_bytes(), &text, &file.status)?;
        let put = || {
            self.keep_values(name, Some(&self.directory.child(draft.as_bytes())?))?;
            self.directory.rename(draft.as_bytes(), self.directory, name, RenameMode::Replace)
        };
        put().inspect_err(|_| _ = self.directory.remove(draft.as_bytes(), false))
    }

    /// Before the host gets the entry `name`, of the class `Object`.
    pub(super) fn announce_object(&self, name: &[u8]) {
        if name.to_ascii_lowercase().ends_with(b".idx")
            && !self.is_new()
            && self.directory.export.layer.is_none()
        {
            self.server.tell(Notice::Pack(self.host_path(name).into_os_string().into_vec()));
        }
    }

    /// Moves the git directory `name`, which the guest has emptied as far as it can tell, out of its sight.
    pub(super) fn set_aside(&self, name: &[u8], repository: &Pinned) -> SysResult<()> {
        self.unsettle();
        let (export, FileId(_, inode, _)) = (self.directory.export, FileId::of(&repository.status));
        let new_name = format!("{REMOVED_PREFIX}{inode}");
        self.directory.rename(name, &export.open_root()?, new_name.as_bytes(), RenameMode::NoReplace)?;
        let [from, to] = [self.host_path(name), export.host_path(new_name.as_bytes())]
            .map(|it| it.into_os_string().into_vec());
        self.server.tell(Notice::Removed { from, to });
        Ok(())
    }
}
