//! inotify: who watches which inode, and the events that the VFS raises.
//!
//! Lock order: `Watches::by_inode`, then an instance's state.

mod checkpoint;
mod directories;
mod instance;

pub use instance::{Inotify, MAX_EVENTS, MAX_INSTANCES, WATCH_COST};

use super::dentry::Dentry;
use super::{Inode, InodeId, VfsPath};
use crate::prelude::*;
use abi::file::{DeviceId, FileKind, InotifyMask};
use hashbrown::HashMap;
use instance::Queue;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

#[derive(Default)]
pub struct Watches {
    by_inode: Mutex<HashMap<InodeId, Vec<Mark>>>,
    /// The length of `by_inode`, so that raising an event takes no lock while nothing is watched.
    watched: AtomicUsize,
    directories: directories::Directories,
    pub(super) cookies: AtomicU32,
    instances: AtomicU32,
}

/// One instance's watch on one inode.
struct Mark {
    queue: Arc<Queue>,
    descriptor: i32,
    mask: InotifyMask,
}

fn with_kind(event_mask: InotifyMask, inode: &dyn Inode) -> InotifyMask {
    if inode.kind() == FileKind::Directory { event_mask | InotifyMask::ISDIR } else { event_mask }
}

impl Watches {
    pub fn is_idle(&self) -> bool {
        self.watched.load(SeqCst) == 0 && !self.directories.are_watched.load(SeqCst)
    }

    /// Runs `keep` on the watches of an inode, and removes those for which it returns false.
    fn retain(&self, id: InodeId, mut keep: impl FnMut(&Mark) -> bool) {
        let mut by_inode = self.by_inode.lock();
        let Some(marks) = by_inode.get_mut(&id) else { return };
        let ended: Vec<_> = marks
            .extract_if(.., |mark| !keep(mark))
            .map(|mark| mark.queue.end_watch(mark.descriptor))
            .collect();
        if marks.is_empty() {
            by_inode.remove(&id);
            self.watched.store(by_inode.len(), Relaxed);
        }
        drop(by_inode);
        drop(ended);
    }

    /// Tells the watchers of an inode of an event on it, or on its entry `name`. A file system calls this
    /// for changes that were made outside the sandbox.
    pub fn report(&self, id: InodeId, event_mask: InotifyMask, cookie: u32, name: &[u8]) {
        self.report_unless(InotifyMask::empty(), id, event_mask, cookie, name);
    }

    /// Like `report`, but passes over watches that have a flag of `excluded`.
    fn report_unless(
        &self,
        excluded: InotifyMask,
        id: InodeId,
        event_mask: InotifyMask,
        cookie: u32,
        name: &[u8],
    ) {
        self.directories.report(id, event_mask, cookie);
        self.retain(id, |mark| {
            let wanted =
                mark.mask.intersects(event_mask - InotifyMask::ISDIR) && !mark.mask.intersects(excluded);
            if wanted {
                mark.queue.push(mark.descriptor, event_mask, cookie, name);
            }
            !(wanted && mark.mask.contains(InotifyMask::ONESHOT))
        });
    }

    /// The inode is gone, and its watches end.
    pub fn deleted(&self, id: InodeId) {
        self.report(id, InotifyMask::DELETE_SELF, 0, b"");
        self.retain(id, |_| false);
    }

    /// Reports that events for changes made outside the sandbox have been lost.
    pub fn overflowed(&self) {
        self.by_inode
            .lock()
            .values()
            .flatten()
            .for_each(|mark| mark.queue.push(-1, InotifyMask::Q_OVERFLOW, 0, b""));
    }

    /// A new cookie, which pairs a rename's `IN_MOVED_FROM` with its `IN_MOVED_TO`.
    pub fn new_cookie(&self) -> u32 {
        self.cookies.fetch_add(1, Relaxed).wrapping_add(1)
    }

    /// Raises an event for the watchers of a file and of its directory.
    pub(super) fn notify_with_parent(&self, location: &VfsPath, event_mask: InotifyMask) {
        if self.is_idle() {
            return;
        }
        let dentry = &location.dentry;
        let unlinked = dentry.is_deleted() && event_mask != InotifyMask::ATTRIB;
        let excluded = if unlinked { InotifyMask::EXCL_UNLINK } else { InotifyMask::empty() };
        let is_change =
            matches!(event_mask, InotifyMask::MODIFY | InotifyMask::ATTRIB) && !dentry.is_deleted();
        let event_mask = with_kind(event_mask, &*dentry.inode);
        if let (Some(parent), name) = dentry.parent_and_name() {
            if is_change && parent.inode.reports_own_changes() {
                return;
            }
            self.report_unless(excluded, parent.inode.id(), event_mask, 0, &name);
        }
        self.report_unless(excluded, dentry.inode.id(), event_mask, 0, b"");
    }

    /// Raises an event for the file's own watchers only.
    pub(super) fn notify_inode(&self, inode: &dyn Inode, event_mask: InotifyMask) {
        if !self.is_idle() {
            self.report(inode.id(), event_mask, 0, b"");
        }
    }

    pub(super) fn entry_changed(
        &self,
        directory: &dyn Inode,
        name: &[u8],
        event_mask: InotifyMask,
        child: &dyn Inode,
        cookie: u32,
    ) {
        if !self.is_idle() && !directory.reports_own_changes() {
            self.report(directory.id(), with_kind(event_mask, child), cookie, name);
        }
    }

    /// Reports that a file was unlinked. If that was its last link, its deletion is reported when `dentry` is dropped.
    pub(super) fn unlinked(&'static self, inode: &dyn Inode, dentry: Option<&Dentry>) {
        if self.is_idle() || !self.by_inode.lock().contains_key(&inode.id()) {
            return;
        }
        if inode.kind() != FileKind::Directory {
            self.notify_inode(inode, InotifyMask::ATTRIB);
            if inode.attributes().is_ok_and(|attributes| attributes.links > 0) {
                return;
            }
        }
        match dentry {
            Some(dentry) => _ = dentry.deletion_watches.set(self),
            None => self.deleted(inode.id()),
        }
    }

    /// The last mount of a file system is gone.
    pub(super) fn unmounted(&self, device: DeviceId) {
        let ids: Vec<_> = self.by_inode.lock().keys().filter(|id| id.device == device).copied().collect();
        for id in ids {
            self.retain(id, |mark| {
                mark.queue.push(mark.descriptor, InotifyMask::UNMOUNT, 0, b"");
                false
            });
        }
    }
}
