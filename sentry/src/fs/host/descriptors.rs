//! The host descriptors of a regular file.
//!
//! The opens of a local file share them. A read-only one may be kept for the next open: see `idle`. A writable one is
//! closed with its last user, because the host cannot execute a file while it exists. On NFS and FUSE each open has
//! its own, since an open is what makes those look for changes.

use super::copy_up::CopyUpTarget;
use super::idle::LruFlags;
use super::node::{Name, Node, State};
use crate::prelude::*;
use gofer_protocol::files::{Operation, Reply};
use std::os::fd::OwnedFd;

#[derive(Default)]
pub struct Descriptors {
    reader: Weak<OwnedFd>,
    writer: Weak<OwnedFd>,
    /// The descriptors of earlier opens, on file systems where opens do not share one.
    earlier: Vec<Weak<OwnedFd>>,
    /// The reader; or the writer, between the file's creation and its first open.
    pub(super) kept: Option<Arc<OwnedFd>>,
    pub(super) lru: LruFlags,
    /// The reader was prefetched, and no guest has used it yet.
    is_prefetched: bool,
    /// A request to prefetch the reader is in flight. Threads that share a directory would otherwise all make one.
    pub(super) awaits_prefetch: bool,
    /// How many times a copy has replaced the file. A reader opened before that refers to the original.
    copies: u32,
    pub(super) has_switched_to_copy: bool,
    /// A guest has mapped the file so that it can write it with no call.
    pub(super) was_mapped_writable: bool,
    pub(super) copy_up_target: Weak<CopyUpTarget>,
}

impl Descriptors {
    pub fn any(&self) -> Option<Arc<OwnedFd>> {
        [&self.writer, &self.reader].into_iter().chain(&self.earlier).find_map(Weak::upgrade)
    }

    pub fn writer(&self) -> Option<Arc<OwnedFd>> {
        self.writer.upgrade()
    }

    fn note(&mut self, fd: &Arc<OwnedFd>, write: bool) {
        let old =
            std::mem::replace(if write { &mut self.writer } else { &mut self.reader }, Arc::downgrade(fd));
        if old.strong_count() > 0 {
            if self.earlier.len() == self.earlier.capacity() {
                self.earlier.retain(|fd| fd.strong_count() > 0);
                self.earlier.reserve(self.earlier.len());
            }
            self.earlier.push(old);
        }
    }

    /// Marks a prefetch as in flight. False if there is a descriptor or such a prefetch already.
    pub fn begin_prefetch(&mut self) -> bool {
        self.any().is_none() && !std::mem::replace(&mut self.awaits_prefetch, true)
    }

    pub fn has_writer(&self) -> bool {
        self.writer.strong_count() > 0
    }

    pub fn forget_readers(&mut self) {
        self.stop_keeping_reader();
        (self.reader, self.earlier, self.copies) = (Weak::new(), Vec::new(), self.copies.wrapping_add(1));
    }

    pub fn stop_keeping(&mut self) {
        self.kept = None;
    }

    pub fn stop_keeping_reader(&mut self) {
        self.kept.take_if(|kept| Arc::as_ptr(kept) == self.reader.as_ptr());
    }
}

impl Node {
    pub(super) fn is_written_through_any_mount(&self) -> bool {
        self.files().writable_trees.read().iter().any(|tree| {
            let twin = tree.nodes.lock().get(&self.identity).and_then(Weak::upgrade);
            twin.is_some_and(|twin| twin.state.lock().descriptors.has_writer())
        })
    }

    pub(super) fn shares_descriptors(&self, state: &State) -> bool {
        state.is_local && self.files().has_fast_paths
    }

    pub(super) fn descriptor(&self, write: bool) -> SysResult<Arc<OwnedFd>> {
        let mut state = self.state.lock();
        let (shares, may_keep) = (self.shares_descriptors(&state), self.may_keep_descriptor(&state));
        let known = &mut state.descriptors;
        // The descriptor is held until the function returns, since a file without a name can be opened only through it.
        let from_creation = known.kept.take_if(|kept| Arc::as_ptr(kept) == known.writer.as_ptr());
        if (shares || from_creation.is_some())
            && let Some(fd) = if write { &known.writer } else { &known.reader }.upgrade()
        {
            if std::mem::take(&mut known.is_prefetched) {
                self.files().prefetch_budgets.opens.note_hit();
            } else {
                known.lru.note_use();
            }
            return Ok(fd);
        }
        let copies = known.copies;
        drop(state);
        if !write
            && may_keep
            && self.prefetch_opens().is_some()
            && let Some(fd) = self.state.lock().descriptors.reader.upgrade()
        {
            return Ok(fd);
        }

        let open = || {
            let (reply, fd) = self.call(|| Ok(Operation::Open { write }))?;
            if matches!(reply, Reply::Copied | Reply::FileInfo(_)) {
                self.follow_copy(matches!(reply, Reply::Copied))?;
            }
            SysResult::Ok(fd)
        };
        let fd = Arc::new(match open()? {
            Some(fd) => fd,
            None => {
                self.files().trim_idle_fds(0);
                open()?.or_errno(ENFILE)?
            }
        });
        if write {
            self.state.lock().descriptors.note(&fd, true);
        } else {
            self.keep_reader(fd.clone(), copies, false);
        }
        Ok(fd)
    }

    /// `copies` is the count from before the descriptor was asked for.
    pub(super) fn keep_reader(&self, fd: Arc<OwnedFd>, copies: u32, is_prefetched: bool) {
        let mut state = self.state.lock();
        if state.descriptors.copies != copies {
            return;
        }
        state.descriptors.note(&fd, false);
        state.descriptors.is_prefetched = is_prefetched;
        if self.may_keep_descriptor(&state) && !matches!(state.name, Name::Lost) {
            drop(state);
            self.keep(fd);
        }
    }

    pub(super) fn keep_for_first_open(&self, fd: OwnedFd) {
        let fd = Arc::new(fd);
        self.state.lock().descriptors.writer = Arc::downgrade(&fd);
        self.keep(fd);
    }
}
