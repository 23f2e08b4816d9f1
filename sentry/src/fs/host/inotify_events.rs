//! Passing the host's inotify events on to guests.
//!
//! Host events do not say who made a change. So in a directory that the host watches, guests get only the host's event,
//! even for a guest's own change: the VFS drains the host's queue instead of raising one.

use super::HostFiles;
use super::node::{Name, Node};
use crate::prelude::*;
use crate::vfs::inotify::Watches;
use abi::file::{FileKind, InotifyMask};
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
        if directory.watch().is_none() && directory.request_watch() == Err(ENOSPC) {
            // The cache may have used up the host's inotify watches.
            self.files().cache.lock().shrink_to(0);
            if directory.request_watch() == Err(ENOSPC) {
                return err(ENOSPC);
            }
        }
        // The guest must not get events from before it added its watch.
        self.files().apply_changes();
        Ok(())
    }

    fn request_watch(&self) -> SysResult<()> {
        let sequence = self.files().event_sequence();
        let Reply::FileInfo(found) = self.ask(Operation::Watch)? else { return err(EIO) };
        self.files().begin_update(sequence).set_attributes(&self.arc(), &found, None);
        Ok(())
    }

    pub(super) fn start_reporting(&self, watches: &'static Watches) {
        self.files().start_listening(watches);
    }

    /// The gofer makes a file and then gives it its owner, which to guests is one step.
    pub(super) fn hiding_attrib_events<T>(&self, name: &[u8], create: impl FnOnce() -> T) -> T {
        let Some(entries) = self.files().guest_watches().and(self.entries.as_ref()) else { return create() };
        self.files().apply_changes();
        entries.lock().being_created.push(name.into());
        let result = create();
        self.files().apply_changes();
        let names = &mut entries.lock().being_created;
        names.iter().position(|it| **it == *name).map(|index| names.swap_remove(index));
        result
    }

    fn is_creating(&self, name: &[u8]) -> bool {
        self.entries
            .as_ref()
            .is_some_and(|entries| entries.lock().being_created.iter().any(|it| **it == *name))
    }

    /// Passes an event of this directory's host watch to guests. Call it before the event is applied to the cache.
    pub(super) fn forward_event(
        &self,
        watches: &Watches,
        event_mask: InotifyMask,
        cookie: u32,
        name: Option<&[u8]>,
    ) {
        let Some(name) = name else {
            if event_mask.contains(InotifyMask::IGNORED) {
                return watches.deleted(self.id);
            }
            return watches.report(self.id, event_mask, 0, b"");
        };
        if event_mask.contains(InotifyMask::ATTRIB) && self.is_creating(name) {
            return;
        }
        let child = self.entries.as_ref().map(|entries| entries.lock()).and_then(|entries| {
            // After a guest's own rename or removal the cache is ahead, and the VFS tells the file's watchers.
            let expects_rename_event =
                entries.by_name.get(name).is_some_and(|entry| entry.expects_rename_event);
            entries
                .last_seen(name)
                .filter(|_| !(expects_rename_event && event_mask.contains(InotifyMask::MOVED_TO)))
        });
        let closed_here = |child: &Arc<Node>| std::mem::take(&mut child.state.lock().expects_close_event);
        if event_mask.contains(InotifyMask::CLOSE_WRITE) && child.as_ref().is_some_and(closed_here) {
            return;
        }
        let child = child.filter(|child| child.state.lock().name.is(self, name));
        if let Some(file) = child.as_ref().filter(|child| child.kind != FileKind::Directory)
            && event_mask.intersects(InotifyMask::DELETE | InotifyMask::MOVED_TO)
        {
            watches.report(file.id, InotifyMask::ATTRIB, 0, b"");
            if file.state.lock().status.links <= 1 {
                watches.deleted(file.id);
            }
        }
        watches.report(self.id, event_mask, cookie, name);
        match child {
            Some(child) if event_mask.contains(InotifyMask::MOVED_FROM) => {
                watches.report(child.id, InotifyMask::MOVE_SELF, 0, b"")
            }
            Some(child)
                if [InotifyMask::MODIFY, InotifyMask::ATTRIB, InotifyMask::CLOSE_WRITE]
                    .contains(&event_mask) =>
            {
                watches.report(child.id, event_mask, 0, b"")
            }
            _ => {}
        }
    }
}
