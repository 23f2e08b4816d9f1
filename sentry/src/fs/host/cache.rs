//! Stores the gofer's replies in the tree of nodes, and bounds the size of that tree.

use super::HostFiles;
use super::node::{Entries, Entry, Name, Node};
use super::validity::Validity;
use crate::prelude::*;
use gofer_protocol::files::{FileInfo, WatchId};
use hashbrown::{DefaultHashBuilder, HashMap};
use platform::runtime::Instant;
use platform::sync::MutexGuard;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::SeqCst;

/// Names and directories that stay cached, at about 400 bytes each.
const CAPACITY: usize = 150_000;
/// How many new directories make a sweep worthwhile.
const MIN_SWEEP: usize = 64;
/// How many changes are remembered for the sake of requests in flight.
const RECENT_CHANGES: usize = 256;

#[derive(Default)]
pub struct Cache {
    /// The host gives one watch for a directory, however many mounts show it.
    pub watched: HashMap<WatchId, SmallVec<[Weak<Node>; 1]>>,
    /// Every directory that has entries, oldest first. A directory and its children own each other, and eviction from
    /// here is what breaks that cycle.
    directories: VecDeque<Arc<Node>>,
    /// The length of `directories` after the last sweep.
    len_after_sweep: usize,
    entry_count: usize,
    /// The latest changes, each with the hash of its name unless it concerns the whole directory.
    recent: VecDeque<(WatchId, Option<u64>)>,
    hasher: DefaultHashBuilder,
}

/// Records a reply. A change that was applied while the request was in flight found nothing to invalidate, so what it
/// concerns is valid for this walk only.
pub struct CacheUpdate {
    pub cache: MutexGuard<'static, Cache>,
    /// How many changes were applied meanwhile.
    concurrent_changes: usize,
    now: Instant,
    has_fast_paths: bool,
}

impl HostFiles {
    /// The sequence number of the latest inotify event. Read it before a request, and pass it to `begin_update` after.
    pub(super) fn event_sequence(&self) -> u64 {
        self.changes_seen.load(SeqCst)
    }

    pub(super) fn begin_update(&'static self, sequence: u64) -> CacheUpdate {
        let mut cache = self.cache.lock();
        if cache.directories.len() > 2 * cache.len_after_sweep + MIN_SWEEP {
            cache.sweep();
        }
        cache.shrink_to(CAPACITY);
        let concurrent_changes = (self.event_sequence() - sequence) as usize;
        CacheUpdate { cache, concurrent_changes, now: Instant::now(), has_fast_paths: self.has_fast_paths }
    }

    pub(super) fn note_change(&self, cache: &mut Cache, watch: WatchId, name: Option<&[u8]>) {
        if cache.recent.len() == RECENT_CHANGES {
            cache.recent.pop_front();
        }
        cache.recent.push_back((watch, name.map(|name| cache.hasher.hash_one(name))));
        self.changes_seen.fetch_add(1, SeqCst);
    }

    /// Removes the host's inotify watch when the last node that uses it is gone.
    pub(super) fn release_watch(&self, watch: WatchId) {
        let mut users = self.watch_users.lock();
        let Some(count) = users.get_mut(&watch) else { return };
        *count -= 1;
        if *count == 0 {
            users.remove(&watch);
            self.gofer.release_watch(watch);
        }
    }

    /// Makes the reply to every request in flight count as stale.
    pub(super) fn note_lost_changes(&self) {
        self.changes_seen.fetch_add(RECENT_CHANGES as u64 + 1, SeqCst);
    }
}

impl Cache {
    /// Evicts directories that were removed. Otherwise a loop of builds would fill the cache with them.
    fn sweep(&mut self) {
        for directory in std::mem::take(&mut self.directories) {
            let Some(mut entries) = directory.entries.as_ref().map(|entries| entries.lock()) else {
                continue;
            };
            if matches!(directory.state.lock().name, Name::Lost) {
                self.clear(&mut entries);
            }
            entries.queued = !entries.by_name.is_empty();
            self.directories.extend(entries.queued.then(|| directory.clone()));
        }
        self.len_after_sweep = self.directories.len();
    }

    pub fn shrink_to(&mut self, capacity: usize) {
        while self.entry_count + self.directories.len() > capacity {
            let Some(directory) = self.directories.pop_front() else { return };
            let Some(entries) = &directory.entries else { continue };
            let mut entries = entries.lock();
            if std::mem::take(&mut entries.used) {
                self.directories.push_back(directory.clone());
            } else {
                entries.queued = false;
                self.clear(&mut entries);
            }
        }
    }

    /// Forgets a directory's entries. Changes can then no longer find its children, so those are invalidated.
    pub fn clear(&mut self, entries: &mut Entries) {
        (entries.completeness, entries.listing, entries.lookups) = (Validity::NONE, None, 0);
        self.entry_count -= entries.by_name.len();
        for (name, entry) in std::mem::take(&mut entries.by_name) {
            let Some(node) = entry.node else { continue };
            node.state.lock().invalidate();
            if Arc::strong_count(&node) > 1 && !entries.uncached_children.contains_key(&name) {
                entries.add_uncached_child(name, &node);
            }
        }
    }

    /// Sets or removes an entry, and returns the node that it held.
    pub fn put(
        &mut self,
        directory: &Node,
        entries: &mut Entries,
        name: &Arc<[u8]>,
        entry: Option<Entry>,
    ) -> Option<Arc<Node>> {
        let new = entry.as_ref().map(|entry| (entry.node.as_ref().map(Arc::as_ptr), entry.validity));
        self.entry_count += usize::from(entry.is_some());
        if !entries.uncached_children.is_empty() {
            entries.uncached_children.remove(name);
        }
        let old = match entry {
            Some(entry) => entries.by_name.insert(name.clone(), entry),
            None => entries.by_name.remove(name),
        };
        self.entry_count -= usize::from(old.is_some());
        if new != old.as_ref().map(|entry| (entry.node.as_ref().map(Arc::as_ptr), entry.validity)) {
            entries.listing = None;
        }
        if !std::mem::replace(&mut entries.queued, true) {
            self.directories.push_back(directory.arc());
        }
        old?.node
    }
}

impl CacheUpdate {
    /// Whether the reply about `name`, or else about the whole directory, stays valid after this path walk.
    pub fn covers(&self, directory: &Node, watch: Option<WatchId>, name: Option<&[u8]>) -> bool {
        self.has_fast_paths && !directory.tree.is_slave && self.has_no_events(watch, name)
    }

    /// Whether no inotify event has arrived since the request: for `name`, or else for the whole directory.
    fn has_no_events(&self, watch: Option<WatchId>, name: Option<&[u8]>) -> bool {
        let Some(watch) = watch else { return false };
        let Some(first) = self.cache.recent.len().checked_sub(self.concurrent_changes) else { return false };
        !self.cache.recent.range(first..).any(|&(changed, hash)| {
            changed == watch
                && hash.zip(name).is_none_or(|(hash, name)| hash == self.cache.hasher.hash_one(name))
        })
    }

    /// Records a file's attributes. `entry_validity` is that of the entry through which it was found.
    pub fn set_attributes(&mut self, node: &Arc<Node>, found: &FileInfo, entry_validity: Option<Validity>) {
        let entry_is_watched = entry_validity == Some(Validity::WATCHED);
        let (access, content) = match &node.entries {
            Some(entries) => {
                let watch = self.adopt_watch(node, &mut entries.lock(), found.watch);
                let is_watched = self.covers(node, watch, None);
                (is_watched || entry_is_watched, is_watched)
            }
            // A change through another hard link is reported to that link's directory alone.
            None => {
                (entry_is_watched && found.status.links == 1, entry_is_watched && found.status.links == 1)
            }
        };
        let mut state = node.state.lock();
        if found.status.is_copy && !state.descriptors.has_switched_to_copy {
            state.descriptors.stop_keeping_reader();
        }
        if !access || state.access_validity != Validity::WATCHED {
            state.xattrs.clear();
        }
        state.status = found.status;
        (state.access_validity, state.content_validity) = (Validity::new(access), Validity::new(content));
        state.checked = self.now;
        state.link_target = found.target.as_deref().map(Box::from);
    }

    fn adopt_watch(
        &mut self,
        node: &Arc<Node>,
        entries: &mut Entries,
        watch: Option<WatchId>,
    ) -> Option<WatchId> {
        let Some(id) = watch.filter(|_| watch != entries.watch) else { return entries.watch };
        // The watch's removal may be among the changes that were applied while the request was in flight.
        if self.has_no_events(watch, Some(b"")) {
            self.cache.clear(entries);
            self.cache.watched.entry(id).or_default().push(Arc::downgrade(node));
            *node.files().watch_users.lock().entry(id).or_default() += 1;
            std::mem::replace(&mut entries.watch, watch).inspect(|old| node.files().release_watch(*old));
        }
        entries.watch.filter(|current| *current == id)
    }

    /// Records that `name` is the file described.
    pub fn set_present(&mut self, directory: &Node, name: &[u8], found: &FileInfo) -> SysResult<Arc<Node>> {
        let node = directory.tree.node_for(found)?;
        let validity = self.set_name(directory, name, &node, false)?;
        self.set_attributes(&node, found, Some(validity));
        Ok(node)
    }

    /// Records that `name` is this node.
    pub fn set_name(
        &mut self,
        directory: &Node,
        name: &[u8],
        node: &Arc<Node>,
        moved: bool,
    ) -> SysResult<Validity> {
        let mut entries = directory.entries.as_ref().or_errno(ENOTDIR)?.lock();
        let validity = Validity::new(self.covers(directory, entries.watch, Some(name)));
        let name =
            entries.by_name.get_key_value(name).map_or_else(|| name.into(), |(known, _)| Arc::clone(known));
        let entry = Entry {
            node: Some(node.clone()),
            validity,
            expects_rename_event: moved && validity == Validity::WATCHED,
        };
        let old = self.cache.put(directory, &mut entries, &name, Some(entry));
        let is_watched = entries.watch.is_some();
        drop(entries);
        if let Some(old) = old.filter(|old| !Arc::ptr_eq(old, node)) {
            old.drop_link(directory, &name);
        }
        let mut state = node.state.lock();
        state.is_local |= is_watched;
        // A bind mount on the host can show the root again below itself.
        if !matches!(state.name, Name::Root) {
            let old_name = std::mem::replace(&mut state.name, Name::In(directory.arc(), name));
            drop((state, old_name));
        }
        Ok(validity)
    }

    /// Records that there is no `name`, and returns the node that had it.
    pub fn set_absent(&mut self, directory: &Node, name: &[u8]) -> Option<Arc<Node>> {
        let mut entries = directory.entries.as_ref()?.lock();
        let validity = Validity::new(self.covers(directory, entries.watch, Some(name)));
        let goes_without_saying = validity == Validity::WATCHED && entries.completeness == Validity::WATCHED;
        let entry =
            (!goes_without_saying).then_some(Entry { node: None, validity, expects_rename_event: false });
        let old = self.cache.put(directory, &mut entries, &name.into(), entry)?;
        drop(entries);
        old.drop_link(directory, name);
        Some(old)
    }
}

impl Node {
    fn drop_link(&self, directory: &Node, name: &[u8]) {
        let mut state = self.state.lock();
        state.invalidate();
        // A deleted file's space is not freed while a descriptor is kept.
        state.descriptors.stop_keeping();
        if state.name.is(directory, name) {
            state.name = Name::Lost;
        }
    }
}
