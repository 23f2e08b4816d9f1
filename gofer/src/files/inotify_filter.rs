//! Filters inotify events before the Sentry gets them. It drops those about hidden names, and merges the watches on a
//! layer's upper and lower directory into one.
//!
//! The Sentry then does not get the inotify instance. It gets an epoll instance that says when events are waiting, asks
//! for them, and reads those that pass from a pipe. So it still never misses a change.

use super::Server;
use super::layer::Layer;
use super::read::WATCHED_EVENTS;
use super::resolve::PathFd;
use super::rules::RuleMatches;
use crate::protocol::{Reply, WatchId};
use abi::{errno::*, file::FileKind};
use parking_lot::Mutex;
use rustix::event::epoll;
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::fs::{Mode, OFlags};
use rustix::path::DecInt;
use rustix::pipe::{PipeFlags, pipe_with};
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// What a pipe takes and gives in one piece, so that no event is ever split,
const BATCH: usize = 4096;
/// and how many such pieces it holds if its user is over the host's quota.
const MAX_BATCHES: usize = 2;
const EVENT_HEADER: usize = 16;
/// As many events as the host queues by default.
const MAX_REMOVALS: usize = 16 << 10;

pub struct InotifyFilter {
    /// The pipe and the epoll instance.
    pub sentry_ends: [OwnedFd; 2],
    passed: OwnedFd,
    changes: OwnedFd,
    table: Mutex<Table>,
}

/// Whether a directory was found through a layer, and the numbers that the Sentry knows it by.
type Key = (bool, u64, u64);

/// A watch as the Sentry knows it.
struct Watch {
    key: Key,
    /// The host's watches that this one merges.
    parts: Vec<WatchId>,
    /// A directory has a match state for each path by which it was watched.
    match_states: Vec<RuleMatches>,
}

#[derive(Default)]
struct Table {
    watches: BTreeMap<WatchId, Watch>,
    by_key: BTreeMap<Key, WatchId>,
    /// For each of the host's watches, the merged watches that include it.
    users: BTreeMap<WatchId, Vec<WatchId>>,
    last_id: WatchId,
    /// The host's watch on each layer's work directory, and the cookie of the last copy to leave that.
    work: BTreeMap<WatchId, u32>,
    /// Removals of lower entries, for which the host sends no event. Each waits for the event of an open of the work
    /// directory, which orders it among the host's events.
    removals: VecDeque<(WatchId, Vec<u8>)>,
}

fn key_of(directory: &PathFd) -> Key {
    (directory.layer().is_some(), directory.status.identity.device, directory.status.identity.inode)
}

fn push_event(batches: &mut Vec<Vec<u8>>, watch: WatchId, what: ReadFlags, cookie: u32, name: &[u8]) {
    let length = if name.is_empty() { 0 } else { (name.len() + 1).next_multiple_of(EVENT_HEADER) };
    if batches.last().is_none_or(|batch| batch.len() + EVENT_HEADER + length > BATCH) {
        batches.push(Vec::new());
    }
    let Some(events) = batches.last_mut() else { return };
    events.extend([watch as u32, what.bits(), cookie, length as u32].map(u32::to_ne_bytes).as_flattened());
    events.extend(name.iter().chain(std::iter::repeat(&0)).take(length));
}

impl Table {
    fn join(&mut self, id: WatchId, part: WatchId) {
        if let Some(watch) = self.watches.get_mut(&id).filter(|watch| !watch.parts.contains(&part)) {
            watch.parts.push(part);
            self.users.entry(part).or_default().push(id);
        }
    }

    /// The watch that has this key and these parts. The host gives a removed directory's number to a new one.
    fn find_or_make(&mut self, key: Key, parts: &[WatchId]) -> SysResult<WatchId> {
        let is_live = |id: &WatchId| self.watches[id].parts.iter().any(|part| parts.contains(part));
        if let Some(id) = self.by_key.get(&key).copied().filter(is_live) {
            return Ok(id);
        }
        self.last_id = self.last_id.checked_add(1).ok_or(ENOSPC)?;
        self.watches.insert(self.last_id, Watch { key, parts: Vec::new(), match_states: Vec::new() });
        self.by_key.insert(key, self.last_id);
        Ok(self.last_id)
    }

    fn remove(&mut self, changes: &OwnedFd, id: WatchId) {
        let Some(watch) = self.watches.remove(&id) else { return };
        if self.by_key.get(&watch.key) == Some(&id) {
            self.by_key.remove(&watch.key);
        }
        for part in watch.parts {
            self.users.entry(part).and_modify(|users| users.retain(|user| *user != id));
            self.release_host_watch(changes, part);
        }
    }

    fn release_host_watch(&mut self, changes: &OwnedFd, part: WatchId) {
        if self.users.get(&part).is_none_or(Vec::is_empty) {
            self.users.remove(&part);
            // The host removes the watch of a deleted directory by itself.
            let _ = inotify::remove_watch(changes, part);
        }
    }
}

impl InotifyFilter {
    pub fn new(changes: &OwnedFd, layers: &[&Layer]) -> SysResult<Self> {
        let (queue, passed) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK | PipeFlags::DIRECT)?;
        let readiness = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&readiness, changes, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        // The host merges identical events that follow each other, so close events are watched to
        // keep the open events apart.
        let events = WatchFlags::MOVED_FROM | WatchFlags::OPEN | WatchFlags::CLOSE_NOWRITE;
        let watch = |layer: &&Layer| {
            Some((inotify::add_watch(changes, DecInt::from_fd(layer.work()), events).ok()?, 0))
        };
        // If any of these watches fails, no layer is watched.
        let table = Table {
            work: layers.iter().map(watch).collect::<Option<_>>().unwrap_or_default(),
            ..Table::default()
        };
        Ok(Self {
            sentry_ends: [queue, readiness],
            passed,
            changes: changes.try_clone()?,
            table: table.into(),
        })
    }

    fn add(&self, directory: BorrowedFd<'_>) -> SysResult<WatchId> {
        Ok(inotify::add_watch(&self.changes, DecInt::from_fd(directory), WATCHED_EVENTS)?)
    }

    pub fn watch(&self, directory: &PathFd, hide_match_state: Option<RuleMatches>) -> SysResult<WatchId> {
        // Locked first, so that no event is passed before its match state is known.
        let mut table = self.table.lock();
        if directory.layer().is_some() && table.work.is_empty() {
            return Err(ENOSPC);
        }
        let mut parts = Vec::new();
        let mut sides = directory.upper().into_iter().chain(directory.fd.lower());
        let added = sides.try_for_each(|side| self.add(side).map(|part| parts.push(part)));
        let id = added.and_then(|()| table.find_or_make(key_of(directory), &parts));
        let id =
            id.inspect_err(|_| parts.iter().for_each(|part| table.release_host_watch(&self.changes, *part)))?;
        parts.into_iter().for_each(|part| table.join(id, part));
        let known = &mut table.watches.get_mut(&id).ok_or(EIO)?.match_states;
        known.extend(hide_match_state.filter(|hide_match_state| !known.contains(hide_match_state)));
        Ok(id)
    }

    /// Has a lower directory's watch, if it has one, cover its copy too.
    pub fn watch_copy(&self, directory: &PathFd, copy: &OwnedFd) -> SysResult<()> {
        let mut table = self.table.lock();
        let Some(id) = table.by_key.get(&key_of(directory)).copied() else { return Ok(()) };
        match self.add(copy.as_fd()) {
            Ok(part) => table.join(id, part),
            // If the host has no watch left, the Sentry must be told that it has lost this one.
            Err(_) => table.watches[&id]
                .parts
                .iter()
                .for_each(|part| _ = inotify::remove_watch(&self.changes, *part)),
        }
        Ok(())
    }

    /// Removes a watch. The host then sends `IN_IGNORED`, which the Sentry must get if it has asked for the watch again
    /// meanwhile.
    pub fn release(&self, id: WatchId) {
        let Table { watches, by_key, users, .. } = &mut *self.table.lock();
        let Some(watch) = watches.get(&id) else { return };
        if let Some(own) = watch.parts.iter().find(|part| users.get(part).is_some_and(|all| *all == [id])) {
            let _ = inotify::remove_watch(&self.changes, *own);
            if by_key.get(&watch.key) == Some(&id) {
                by_key.remove(&watch.key);
            }
        }
    }

    pub fn report_removal(&self, directory: &PathFd, name: &[u8]) {
        let mut table = self.table.lock();
        if let Some((layer, id)) = directory.layer().zip(table.by_key.get(&key_of(directory)).copied()) {
            if table.removals.len() == MAX_REMOVALS {
                table.removals.pop_front();
            }
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            if rustix::fs::openat(layer.work(), c".", flags, Mode::empty()).is_ok() {
                table.removals.push_back((id, name.into()));
            }
        }
    }
}

impl Server {
    pub(super) fn pass_changes(&self) -> SysResult<Reply> {
        let inotify_filter = self.inotify_filter.as_ref().ok_or(EINVAL)?;
        let table = &mut *inotify_filter.table.lock();
        let (mut buffer, mut passed) = ([0; BATCH], Vec::new());
        // An open of the work directory becomes an event with a name, of up to 17 times its size.
        let size = if table.removals.is_empty() { BATCH } else { BATCH / 8 };
        let count = rustix::io::read(&inotify_filter.changes, &mut buffer[..size])?;
        let mut rest = &buffer[..count];
        while let Some(header) = rest.first_chunk::<EVENT_HEADER>() {
            let word = |index: usize| u32::from_ne_bytes(header.as_chunks().0[index]);
            let (part, what, cookie) = (word(0) as WatchId, ReadFlags::from_bits_retain(word(1)), word(2));
            let event = rest.split_off(..EVENT_HEADER + word(3) as usize).ok_or(EIO)?;
            let name = event[EVENT_HEADER..].split(|byte| *byte == 0).next().unwrap_or_default();
            let is_of_copy = what.contains(ReadFlags::MOVED_TO)
                && table.work.values().any(|last| *last == cookie)
                || what == ReadFlags::MODIFY | ReadFlags::ISDIR && !table.work.is_empty();
            match table.work.get_mut(&part) {
                _ if what.contains(ReadFlags::QUEUE_OVERFLOW) => {
                    table.removals.clear();
                    push_event(&mut passed, part, what, 0, b"");
                }
                Some(last) if what.contains(ReadFlags::MOVED_FROM) => *last = cookie,
                Some(_) => {
                    if what.contains(ReadFlags::OPEN)
                        && name.is_empty()
                        && let Some((id, name)) = table.removals.pop_front()
                    {
                        push_event(&mut passed, id, ReadFlags::DELETE, 0, &name);
                    }
                }
                // The event comes from a copy-up: the copy was renamed into place, or its directory's mtime was restored.
                None if is_of_copy => {}
                None => {
                    for id in table.users.get(&part).cloned().unwrap_or_default() {
                        match self.passes(&table.watches[&id].match_states, what, name) {
                            Some(true) => push_event(&mut passed, id, what, cookie, name),
                            Some(false) => {}
                            None => push_event(&mut passed, id, ReadFlags::QUEUE_OVERFLOW, 0, b""),
                        }
                        if what.contains(ReadFlags::IGNORED) {
                            table.remove(&inotify_filter.changes, id);
                        }
                    }
                }
            }
        }
        if passed.len() > MAX_BATCHES {
            passed.clear();
            push_event(&mut passed, -1, ReadFlags::QUEUE_OVERFLOW, 0, b"");
        }
        passed.iter().try_for_each(|batch| rustix::io::write(&inotify_filter.passed, batch).map(drop))?;
        Ok(Reply::Done)
    }

    /// Whether the event may be forwarded. `None` if that depends on whether the entry is a link, which no event tells.
    fn passes(&self, match_states: &[RuleMatches], what: ReadFlags, name: &[u8]) -> Option<bool> {
        let shows = |kind| {
            name.is_empty()
                || match_states
                    .iter()
                    .all(|hide_match_state| self.hides(Some(hide_match_state), name, kind).is_none())
        };
        let kinds = match what.contains(ReadFlags::ISDIR) {
            true => [FileKind::Directory; 2],
            false => [FileKind::Regular, FileKind::Symlink],
        };
        let [one, other] = kinds.map(shows);
        (one == other).then_some(one)
    }
}
