//! Applying the host's inotify events to the cache.
//!
//! Guests' own changes are reported too. Those to names need no bookkeeping: the report of a creation can be ignored if
//! the name is cached as present, because whatever replaced the file since would be reported as well, and likewise for
//! a removal.

use super::HostFiles;
use super::cache::Cache;
use super::node::{Entries, Entry, Name, Node};
use super::validity::Validity;
use crate::prelude::*;
use rustix::fs::inotify::{Event, ReadFlags, Reader};
use smallvec::SmallVec;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;

const ARRIVED: ReadFlags = ReadFlags::CREATE.union(ReadFlags::MOVED_TO);
const LEFT: ReadFlags = ReadFlags::DELETE.union(ReadFlags::MOVED_FROM);

/// Enough batches from the gofer to empty a full queue.
const MAX_FETCHES: usize = 2048;

/// The nodes that the first half of a rename took away, and the cookie that its second half will have.
type Moving = SmallVec<[(u32, Arc<Node>); 1]>;

impl HostFiles {
    /// Once this returns, the cache reflects every change that was complete when it was called.
    pub(super) fn apply_changes(&self) {
        let Some(queue) = self.gofer.changes() else { return };
        let pending = || rustix::io::ioctl_fionread(queue).unwrap_or(0);
        let mut remaining = pending() as usize;
        if remaining == 0 && !self.gofer.holds_changes() && !self.applying_changes.load(SeqCst) {
            return;
        }
        let mut cache = self.cache.lock();
        self.applying_changes.store(true, SeqCst);
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = Reader::new(queue, &mut buffer);
        let mut moving = Moving::new();
        // A host that never stops changing files must not keep us in this loop.
        let mut fetches = 0..MAX_FETCHES;
        loop {
            if remaining == 0 && reader.is_buffer_empty() {
                let is_held = self.gofer.holds_changes() && fetches.next().is_some();
                if !is_held || self.gofer.fetch_changes(platform::runtime::current_cpu()).is_err() {
                    break;
                }
                remaining = pending() as usize;
                continue;
            }
            let Ok(event) = reader.next() else { break };
            let name_size = event.file_name().map_or(0, |name| (name.count_bytes() + 1).next_multiple_of(16));
            remaining = remaining.saturating_sub(16 + name_size);
            self.apply(&mut cache, &event, &mut moving);
        }
        self.applying_changes.store(false, SeqCst);
    }

    fn apply(&self, cache: &mut Cache, event: &Event<'_>, moving: &mut Moving) {
        let what = event.events();
        if what.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.note_lost_changes();
            self.guest_watches().inspect(|watches| watches.overflowed());
            // The gofer's `InotifyFilter` can report it for a single watch.
            let watchers = cache.watched.iter().filter(|(watch, _)| event.wd() < 0 || **watch == event.wd());
            let all: Vec<_> = watchers.flat_map(|(_, nodes)| nodes).filter_map(Weak::upgrade).collect();
            return all.iter().for_each(|directory| directory.forget_entries(cache, None));
        }
        let name = event.file_name().map(|name| name.to_bytes());
        let watchers = cache.watched.get(&event.wd()).into_iter().flatten();
        let directories: SmallVec<[Arc<Node>; 1]> = watchers.filter_map(Weak::upgrade).collect();
        if let Some(watches) = self.guest_watches() {
            let mask = abi::file::InotifyMask::from_bits_retain(what.bits());
            directories
                .iter()
                .for_each(|directory| directory.forward_event(watches, mask, event.cookie(), name));
        }
        if what.contains(ReadFlags::CLOSE_WRITE) {
            return;
        }
        self.note_change(cache, event.wd(), name);
        if what.contains(ReadFlags::IGNORED) {
            cache.watched.remove(&event.wd());
            self.watch_users.lock().remove(&event.wd());
        }
        moving.retain(|(cookie, _)| *cookie == event.cookie() || !what.contains(ReadFlags::MOVED_FROM));
        for directory in directories {
            match name {
                Some(name) if what.intersects(ARRIVED | LEFT) => {
                    directory.name_changed(cache, name, event, moving)
                }
                Some(name) => directory.child_changed(name, what),
                None if what.contains(ReadFlags::IGNORED) => {
                    directory.forget_entries(cache, Some(event.wd()))
                }
                None => directory.state.lock().invalidate(),
            }
        }
    }
}

impl Node {
    fn forget_entries(&self, cache: &mut Cache, removed_watch: Option<i32>) {
        let Some(entries) = &self.entries else { return };
        let mut entries = entries.lock();
        entries.watch = entries.watch.filter(|watch| Some(*watch) != removed_watch);
        cache.clear(&mut entries);
        self.state.lock().invalidate();
    }

    fn child_changed(&self, name: &[u8], what: ReadFlags) {
        let Some(entries) = &self.entries else { return };
        let Some(child) = entries.lock().by_name.get(name).and_then(|entry| entry.node.clone()) else {
            return;
        };
        let mut state = child.state.lock();
        state.content_validity = Validity::NONE;
        if what.contains(ReadFlags::ATTRIB) {
            state.access_validity = Validity::NONE;
            // The gofer may no longer be willing to open it.
            state.descriptors.stop_keeping_reader();
        }
    }

    fn name_changed(&self, cache: &mut Cache, name: &[u8], event: &Event<'_>, moving: &mut Moving) {
        let Some(entries) = &self.entries else { return };
        let (what, mut entries) = (event.events(), entries.lock());
        self.state.lock().content_validity = Validity::NONE;
        let stray = entries.uncached_children.remove(name).and_then(|stray| stray.upgrade());
        let invalidated = self.invalidate_entry(cache, &mut entries, name, what);
        let left = stray.or(invalidated).filter(|_| what.contains(ReadFlags::MOVED_FROM));
        moving.extend(
            left.filter(|node| node.state.lock().name.is(self, name)).map(|node| (event.cookie(), node)),
        );
        let moved_here = moving.iter().filter(|_| what.contains(ReadFlags::MOVED_TO));
        for (_, node) in moved_here
            .filter(|(cookie, node)| *cookie == event.cookie() && Arc::ptr_eq(&node.tree, &self.tree))
        {
            let _old_name = std::mem::replace(&mut node.state.lock().name, Name::In(self.arc(), name.into()));
            entries.add_uncached_child(name.into(), node);
        }
    }

    /// Returns the node that had the name, unless the cache shows the change already.
    fn invalidate_entry(
        &self,
        cache: &mut Cache,
        entries: &mut Entries,
        name: &[u8],
        what: ReadFlags,
    ) -> Option<Arc<Node>> {
        let is_complete = entries.completeness != Validity::NONE;
        let Some(entry) = entries.by_name.get_mut(name) else {
            if is_complete && what.intersects(ARRIVED) {
                let unknown = Entry { node: None, validity: Validity::NONE, expects_rename_event: false };
                cache.put(self, entries, &name.into(), Some(unknown));
            }
            return None;
        };
        let is_old_news = match &entry.node {
            None => what.intersects(LEFT),
            Some(_) if what.contains(ReadFlags::MOVED_TO) => std::mem::take(&mut entry.expects_rename_event),
            Some(_) => what.contains(ReadFlags::CREATE),
        };
        if is_old_news {
            return None;
        }
        (entry.validity, entries.listing) = (Validity::NONE, None);
        entry.node.clone().inspect(|node| {
            let mut state = node.state.lock();
            state.invalidate();
            state.descriptors.stop_keeping_reader();
        })
    }
}
