//! Decides which of the host's refs take the guest's values.

use super::{Import, TABLES, contents, join};
use crate::git::refs::{Refs, STASH, Target};
use anyhow::Result;
use gix_hash::ObjectId;
use gix_object::bstr::{BStr, BString};
use std::collections::BTreeSet;

pub struct Update {
    pub name: BString,
    pub old: Option<Target>,
    pub new: Option<Target>,
    /// The guest's name for the ref, if its value goes under another name because the host has changed that ref too.
    pub instead_of: Option<BString>,
}

#[derive(Default)]
pub struct Merge {
    pub host: Refs,
    pub updates: Vec<Update>,
    /// The whole new list of stashes, if it changes.
    pub stashes: Option<Vec<(ObjectId, BString)>>,
    /// The guest's index and the state of its commands are based on the commit that the host will be on.
    pub takes_index: bool,
}

impl Merge {
    pub fn is_empty(&self) -> bool {
        self.updates.is_empty() && self.stashes.is_none()
    }

    fn id_afterwards(&self, name: &BStr) -> Option<ObjectId> {
        match self.updates.iter().find(|update| update.name == name) {
            Some(Update { new: Some(Target::Id(id)), .. }) => Some(*id),
            Some(_) => None,
            None => self.host.id(name),
        }
    }

    /// Puts the guest's value under a name that is free, unless an earlier `apply` has.
    fn set_aside(&mut self, name: &BStr, id: ObjectId, review: &str) {
        let review = review.replace('.', "-");
        let plain = if name == "HEAD" { format!("refs/heads/{review}") } else { format!("{name}-{review}") };
        let is_free = |it: &String| self.host.id(it.as_bytes()).is_none_or(|known| known == id);
        let other =
            Some(plain.clone()).filter(is_free).unwrap_or(format!("{plain}-{}", id.to_hex_with_len(7)));
        if self.host.id(other.as_bytes()) != Some(id) {
            self.updates.push(Update {
                name: other.into(),
                old: None,
                new: Some(Target::Id(id)),
                instead_of: Some(name.into()),
            });
        }
    }
}

impl Import {
    /// Whether the guest's index is based on a commit that the host has moved on from. With the index, the gofer copies
    /// the files that determine `HEAD`, and those copies do not count as changes.
    fn is_index_outdated(
        &self,
        [git_dir, common]: [&[u8]; 2],
        guest: &Refs,
        has_moved: bool,
    ) -> Result<bool> {
        let (layer, mut is_held) = (&self.changes.layer, has_moved);
        for path in [join(git_dir, b"HEAD"), join(common, guest.current()), join(common, TABLES)] {
            if layer.entry(&path)?.is_some() {
                is_held = true;
                if contents(layer, &path)? != self.guest_contents(&path)? {
                    return Ok(true);
                }
            }
        }
        Ok(!is_held && self.change(&join(git_dir, b"index")).is_some_and(|change| change.is_conflict))
    }

    pub(super) fn merge(&self, git_dirs @ [git_dir, common]: [&[u8]; 2], is_new: bool) -> Result<Merge> {
        let is_linked = git_dir != common;
        if is_new && is_linked {
            return Ok(Merge::default());
        }
        let host = if is_new { Refs::default() } else { self.repo(git_dirs).read()? };
        let (mut guest, objects) = (self.guest_refs(git_dirs)?, self.objects(common)?);
        let is_contested = |top: &[u8], files: &[&[u8]]| {
            files.iter().any(|file| self.change(&join(top, file)).is_some_and(|change| change.is_conflict))
        };
        let base = if is_new || is_linked { None } else { self.base_refs(git_dirs, &guest)? };
        let head = BStr::new("HEAD");
        if is_linked && self.has(&join(common, TABLES)) {
            // What was read is the main worktree's.
            guest
                .targets
                .extend(host.targets.get_key_value(head).map(|(name, it)| (name.clone(), it.clone())));
        }
        let names: BTreeSet<_> = host.targets.keys().chain(guest.targets.keys()).cloned().collect();
        let mut merge = Merge { host, ..Merge::default() };
        for name in
            names.into_iter().filter(|name| name != head && !is_linked && !name.starts_with(b"refs/replace/"))
        {
            let (old, new) = (merge.host.targets.get(&name).cloned(), guest.targets.get(&name).cloned());
            let (old_id, new_id) = (merge.host.id(&name), guest.id(&name));
            let is_left_alone = base.as_ref().is_some_and(|base| base.targets.get(&name) == new.as_ref());
            if old == new || is_left_alone || new_id.is_some_and(|id| !objects.has(id)) {
                continue;
            }
            let is_hosts_too = match &base {
                Some(base) => base.targets.get(&name) != old.as_ref(),
                None => is_contested(common, &[&name, b"packed-refs", TABLES]),
            };
            // Taking the guest's value would bring back the commits that the host has dropped.
            let ends = base.as_ref().and_then(|base| base.id(&name)).zip(old_id);
            let is_rewound = is_hosts_too && ends.is_some_and(|(base, old)| objects.reaches([base], old));
            let is_ahead = new_id.is_some_and(|new| old_id.is_none_or(|old| objects.reaches([new], old)));
            if is_ahead && !is_rewound || !is_hosts_too {
                merge.updates.push(Update { name, old, new, instead_of: None });
            } else if let Some(id) =
                new_id.filter(|id| !name.starts_with(b"refs/remotes/") && !objects.reaches(old_id, *id))
            {
                let commits = objects.new_commits(id, merge.host.ids());
                let is_shallow = self.has(&join(common, b"shallow"));
                if is_shallow || commits.iter().flat_map(|it| &it.parents).all(|it| objects.has(*it)) {
                    merge.set_aside(name.as_ref(), id, &self.review.name);
                } else {
                    log::warn!(
                        "the review's commits on {name} cannot arrive: git has pruned those that they follow"
                    );
                }
            }
        }
        if !is_linked && merge.host.stashes != guest.stashes {
            let has = |refs: &Refs, id| refs.stashes.iter().any(|it| it.0 == id);
            let was_there = |id| base.as_ref().is_some_and(|base| has(base, id));
            let is_hosts_too = match &base {
                Some(base) => base.stashes != merge.host.stashes,
                None => is_contested(common, &[STASH.as_bytes(), b"logs/refs/stash", b"packed-refs", TABLES]),
            };
            let mut stashes = if is_hosts_too { merge.host.stashes.clone() } else { Vec::new() };
            stashes.retain(|it| has(&guest, it.0) || !was_there(it.0));
            let is_wanted = |(id, _): &&(ObjectId, BString)| {
                objects.has(*id) && !(is_hosts_too && (was_there(*id) || has(&merge.host, *id)))
            };
            stashes.extend(guest.stashes.iter().filter(is_wanted).cloned());
            let is_same = stashes.iter().map(|it| it.0).eq(merge.host.stashes.iter().map(|it| it.0));
            merge.stashes = (!is_same).then_some(stashes);
        }

        let shared = self
            .repositories
            .iter()
            .find(|it| is_linked && it.git_dir == common)
            .map_or(&merge, |it| &it.merge);
        let (before, wanted) = (merge.host.id(merge.host.current()), guest.id(guest.current()));
        let has_branch = guest.current() == head || shared.id_afterwards(guest.current()) == wanted;
        let (old, new) = (merge.host.targets.get(head).cloned(), guest.targets.get(head).cloned());
        let is_on_it = old == new || new.is_some() && !is_contested(git_dir, &[head, b"logs/HEAD", TABLES]);
        merge.takes_index =
            has_branch && is_on_it && !self.is_index_outdated(git_dirs, &guest, before != wanted)?;
        if old != new && has_branch && is_on_it {
            merge.updates.push(Update { name: head.into(), old, new, instead_of: None });
        } else if let Some(id) =
            guest.id(head).filter(|id| old != new && !objects.reaches(merge.host.ids(), *id))
        {
            merge.set_aside(head, id, &self.review.name);
        }
        Ok(merge)
    }
}
