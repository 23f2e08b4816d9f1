//! dnotify (`F_NOTIFY`): the older way to watch a directory, which reports events by a signal.

use super::Watches;
use crate::prelude::*;
use crate::vfs::signalling::FileOwner;
use crate::vfs::{File, InodeId, VfsCaller};
use abi::file::InotifyMask;
use abi::raw::general::{DN_ACCESS, DN_ATTRIB, DN_CREATE, DN_DELETE, DN_MODIFY, DN_MULTISHOT, DN_RENAME};
use hashbrown::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

#[derive(Default)]
pub(super) struct Directories {
    by_inode: Mutex<HashMap<InodeId, Vec<Request>>>,
    pub are_watched: AtomicBool,
}

/// At most one for each open file.
struct Request {
    owner: Arc<FileOwner>,
    mask: u32,
    /// The cookie of the last `IN_MOVED_FROM`. The same cookie on an `IN_MOVED_TO` means a rename within the directory.
    cookie: u32,
}

impl Request {
    fn wants(&mut self, event_mask: InotifyMask, cookie: u32) -> bool {
        let events = match event_mask - InotifyMask::ISDIR {
            InotifyMask::ACCESS => DN_ACCESS,
            InotifyMask::MODIFY => DN_MODIFY,
            InotifyMask::ATTRIB => DN_ATTRIB,
            InotifyMask::CREATE => DN_CREATE,
            InotifyMask::DELETE => DN_DELETE,
            InotifyMask::MOVED_FROM => {
                self.cookie = cookie;
                DN_DELETE
            }
            InotifyMask::MOVED_TO if cookie == self.cookie => DN_CREATE | DN_RENAME,
            InotifyMask::MOVED_TO => DN_CREATE,
            _ => 0,
        };
        self.mask & events != 0
    }
}

impl Directories {
    fn change(&self, id: InodeId, work: impl FnOnce(&mut Vec<Request>)) {
        let mut by_inode = self.by_inode.lock();
        let mut requests = by_inode.remove(&id).unwrap_or_default();
        work(&mut requests);
        if !requests.is_empty() {
            by_inode.insert(id, requests);
        }
        self.are_watched.store(!by_inode.is_empty(), SeqCst);
    }

    pub fn report(&self, id: InodeId, event_mask: InotifyMask, cookie: u32) {
        if !self.are_watched.load(SeqCst) {
            return;
        }
        let mut told = Vec::new();
        self.change(id, |requests| {
            requests.retain_mut(|request| {
                let is_wanted = request.wants(event_mask, cookie);
                told.extend(is_wanted.then(|| request.owner.clone()));
                !is_wanted || request.mask & DN_MULTISHOT != 0
            })
        });
        told.iter().for_each(|owner| owner.send_message());
    }
}

impl Watches {
    /// Adds to the events for which a file gets a signal. A mask with no events cancels the request.
    pub fn notify_by_signal(
        &'static self,
        task: &dyn VfsCaller,
        fd: Fd,
        file: &File,
        mask: u32,
    ) -> SysResult<()> {
        if mask & !DN_MULTISHOT == 0 {
            self.stop_notifying(file);
            return Ok(());
        }
        if !file.location.is_directory() {
            return err(ENOTDIR);
        }
        let (inode, owner) = (file.location.inode(), file.owner());
        owner.prepare(task, fd);
        inode.prepare_for_watch()?;
        self.directories.change(inode.id(), |requests| {
            match requests.iter_mut().find(|request| Arc::ptr_eq(&request.owner, owner)) {
                Some(request) => request.mask |= mask,
                None => requests.push(Request { owner: owner.clone(), mask, cookie: 0 }),
            }
        });
        inode.report_outside_changes(self);
        Ok(())
    }

    pub(in crate::vfs) fn dnotify_mask(&self, file: &File) -> Option<u32> {
        let (owner, id, by_inode) =
            (file.owner.get()?, file.location.inode().id(), self.directories.by_inode.lock());
        by_inode
            .get(&id)?
            .iter()
            .find(|request| Arc::ptr_eq(&request.owner, owner))
            .map(|request| request.mask)
    }

    pub(in crate::vfs) fn stop_notifying(&self, file: &File) {
        if let Some(owner) = file.owner.get().filter(|_| file.location.is_directory()) {
            self.directories.change(file.location.inode().id(), |requests| {
                requests.retain(|request| !Arc::ptr_eq(&request.owner, owner))
            });
        }
    }
}
