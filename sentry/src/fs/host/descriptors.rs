//! The host descriptors of a regular file, which all its opens share.
//!
//! A read-only one is kept for the next open, within a bound. A writable one is closed with its last user,
//! because the host cannot execute a file while it exists.

use super::HostFiles;
use super::node::{Name, Node};
use crate::prelude::*;
use gofer::protocol::{Operation, Reply};
use std::os::fd::OwnedFd;

/// How many files keep a descriptor that nobody is using.
const KEPT: usize = 1024;

#[derive(Default)]
pub struct Descriptors {
    reader: Weak<OwnedFd>,
    writer: Weak<OwnedFd>,
    /// The reader; or the writer, between the file's creation and its first open.
    kept: Option<Arc<OwnedFd>>,
    /// It is in `HostFiles::keepers`.
    queued: bool,
    /// It was opened again since eviction last passed over it.
    used: bool,
    /// The reader was opened on a guess, and nobody has wanted it yet.
    is_guess: bool,
    /// A request to open it on a guess is in flight. Threads that share a directory would otherwise all make one.
    pub(super) awaits_guess: bool,
    /// How often a layer may have put a copy in the file's place. A reader from before that is of the original.
    copies: u32,
}

impl Descriptors {
    pub fn any(&self) -> Option<Arc<OwnedFd>> {
        self.writer.upgrade().or_else(|| self.reader.upgrade())
    }

    /// Returns whether a guess is needed.
    pub fn expect_guess(&mut self) -> bool {
        self.any().is_none() && !std::mem::replace(&mut self.awaits_guess, true)
    }

    pub fn has_writer(&self) -> bool {
        self.writer.strong_count() > 0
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

    pub(super) fn descriptor(&self, write: bool) -> SysResult<Arc<OwnedFd>> {
        let mut state = self.state.lock();
        let known = &mut state.descriptors;
        // It lives until the end, since a file without a name can be opened only through it.
        let _from_creation = known.kept.take_if(|kept| Arc::as_ptr(kept) == known.writer.as_ptr());
        if let Some(fd) = if write { &known.writer } else { &known.reader }.upgrade() {
            if std::mem::take(&mut known.is_guess) {
                self.files().guesses.opens.note_hit();
            } else {
                known.used = true;
            }
            return Ok(fd);
        }
        let copies = known.copies;
        drop(state);
        if !write
            && self.open_ahead().is_some()
            && let Some(fd) = self.state.lock().descriptors.reader.upgrade()
        {
            return Ok(fd);
        }

        let open = || {
            let (reply, fd) = self.call(|| Ok(Operation::Open { write }))?;
            if matches!(reply, Reply::Copied) {
                let known = &mut self.state.lock().descriptors;
                known.stop_keeping_reader();
                (known.reader, known.copies) = (Weak::new(), known.copies.wrapping_add(1));
            }
            SysResult::Ok(fd)
        };
        let fd = Arc::new(match open()? {
            Some(fd) => fd,
            None => {
                self.files().trim_keepers(0);
                open()?.ok_or(ENFILE)?
            }
        });
        if write {
            self.state.lock().descriptors.writer = Arc::downgrade(&fd);
        } else {
            self.keep_reader(fd.clone(), copies, false);
        }
        Ok(fd)
    }

    /// `copies` is the count from before the descriptor was asked for.
    pub(super) fn keep_reader(&self, fd: Arc<OwnedFd>, copies: u32, is_guess: bool) {
        let mut state = self.state.lock();
        if state.descriptors.copies != copies {
            return;
        }
        (state.descriptors.reader, state.descriptors.is_guess) = (Arc::downgrade(&fd), is_guess);
        if !matches!(state.name, Name::Lost) {
            drop(state);
            self.keep(fd);
        }
    }

    pub(super) fn keep_for_first_open(&self, fd: OwnedFd) {
        let fd = Arc::new(fd);
        self.state.lock().descriptors.writer = Arc::downgrade(&fd);
        self.keep(fd);
    }

    fn keep(&self, fd: Arc<OwnedFd>) {
        let mut state = self.state.lock();
        state.descriptors.kept = Some(fd);
        if !std::mem::replace(&mut state.descriptors.queued, true) {
            drop(state);
            self.files().trim_keepers(KEPT - 1);
            self.files().keepers.lock().push_back(self.this.clone());
        }
    }
}

impl HostFiles {
    /// Closes kept descriptors, those that were not used lately first, until `limit` are left.
    fn trim_keepers(&self, limit: usize) {
        loop {
            let mut keepers = self.keepers.lock();
            if keepers.len() <= limit {
                return;
            }
            let oldest = keepers.pop_front();
            drop(keepers);
            let Some(node) = oldest.as_ref().and_then(Weak::upgrade) else { continue };
            let mut state = node.state.lock();
            if std::mem::take(&mut state.descriptors.used) {
                drop(state);
                self.keepers.lock().extend(oldest);
            } else {
                (state.descriptors.kept, state.descriptors.queued) = (None, false);
            }
        }
    }
}
