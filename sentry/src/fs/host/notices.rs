//! Passing the host's inotify events on to guests.
//!
//! Host events do not say who made a change. So in a directory that the host watches, guests get only the host's event,
//! even for a guest's own change: the VFS drains the host's queue instead of raising one.

use super::HostFiles;
use super::node::{Name, Node};
use crate::prelude::*;
use crate::vfs::inotify::Watches;
use abi::file::{FileKind, Notice};
use abi::poll::Events;
use gofer_protocol::files::{Operation, Reply};
use platform::runtime;
use std::sync::atomic::Ordering::SeqCst;

impl HostFiles {
    /// Reads the queue as soon as it fills, for as long as guests watch anything.
    fn start_listening(&'static self, watches: &'static Watches) {
        if self.watches.set(watches).is_ok() && self.gofer.changes().is_none() {
            log::warn!(
                "guests will not hear of the host's changes to files: it had no inotify instance to spare"
            );
        }
        let Some(queue) = self.gofer.wake_fd().filter(|_| !self.is_listening.swap(true, SeqCst)) else {
            return;
        };
        runtime::spawn(async move {
            while runtime::ready(queue, Events::IN).await.is_ok() {
                self.apply_changes();
                self.is_listening.store(false, SeqCst);
                if watches.is_idle() || self.is_listening.swap(true, SeqCst) {
                    return;
                }
            }
        });
    }

    /// `None` while no guest watches anything.
    pub(super) fn guest_watches(&self) -> Option<&'static Watches> {
        self.watches.get().copied().filter(|watches| !watches.is_idle())
    }
}

impl Node {
    /// Has the host watch this directory, or the one that holds this file.
    pub(super) fn ensure_watch(&self) -> SysResult<()> {
        let directory = match self.state.lock().name.clone() {
            _ if self.kind == FileKind::Directory => self.arc(),
            Name::In(parent, _) => parent,
            _ => return Ok(()),
        };
        if directory.watch().is_none() && directory.ask_for_watch() == Err(ENOSPC) {
            // The cache may have used up the host's inotify watches.
            self.files().cache.lock().shrink_to(0);
            if directory.ask_for_watch() == Err(ENOSPC) {
                return err(ENOSPC);
            }
        }
        // The guest must not get events from before it added its watch.
        self.files().apply_changes();
        Ok(())
    }

    fn ask_for_watch(&self) -> SysResult<()> {
        let mark = self.files().mark();
        let Reply::Found(found) = self.ask(Operation::Watch)? else { return err(EIO) };
        self.files().begin_update(mark).set_attributes(&self.arc(), &found, None);
        Ok(())
    }

    pub(super) fn start_reporting(&self, watches: &'static Watches) {
        self.files().start_listening(watches);
    }

    /// For an event of this directory's watch, before the cache is changed to match.
    pub(super) fn forward_event(&self, watches: &Watches, what: Notice, cookie: u32, name: Option<&[u8]>) {
        let Some(name) = name else {
            if what.contains(Notice::IGNORED) {
                return watches.deleted(self.id);
            }
            return watches.report(self.id, what, 0, b"");
        };
        let child = self.entries.as_ref().map(|entries| entries.lock()).and_then(|entries| {
            // After a guest's own rename or removal the cache is ahead, and the VFS tells the file's watchers.
            let awaits_echo = entries.by_name.get(name).is_some_and(|entry| entry.awaits_echo);
            entries.last_seen(name).filter(|_| !(awaits_echo && what.contains(Notice::MOVED_TO)))
        });
        let closed_here = |child: &Arc<Node>| std::mem::take(&mut child.state.lock().awaits_close_echo);
        if what.contains(Notice::CLOSE_WRITE) && child.as_ref().is_some_and(closed_here) {
            return;
        }
        let child = child.filter(|child| child.state.lock().name.is(self, name));
        if let Some(file) = child.as_ref().filter(|child| child.kind != FileKind::Directory)
            && what.intersects(Notice::DELETE | Notice::MOVED_TO)
        {
            watches.report(file.id, Notice::ATTRIB, 0, b"");
            if file.state.lock().status.links <= 1 {
                watches.deleted(file.id);
            }
        }
        watches.report(self.id, what, cookie, name);
        match child {
            Some(child) if what.contains(Notice::MOVED_FROM) => {
                watches.report(child.id, Notice::MOVE_SELF, 0, b"")
            }
            Some(child) if [Notice::MODIFY, Notice::ATTRIB, Notice::CLOSE_WRITE].contains(&what) => {
                watches.report(child.id, what, 0, b"")
            }
            _ => {}
        }
    }
}
