//! Follows a copy-up: before a file first changes, the gofer may replace it with a copy.
//!
//! The copy has the file's identity, so it has the same node. What was opened or mapped earlier is moved over to it.

use super::node::Node;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Shared by a file's read-only opens, so that all of them switch to the copy after a copy-up.
#[derive(Default)]
pub struct CopyUpTarget {
    /// A read-only descriptor of the copy. It is opened at once, since the file may have no name by the time that it is
    /// read.
    reader: RwLock<Option<Arc<OwnedFd>>>,
    is_mapped: AtomicBool,
    has_stale_mappings: AtomicBool,
}

impl CopyUpTarget {
    pub fn reader(&self) -> Option<Arc<OwnedFd>> {
        self.reader.read().clone()
    }

    /// To be called before `reader`.
    pub fn note_mapping(&self) {
        self.is_mapped.store(true, SeqCst);
    }
}

impl Node {
    /// Call this before getting a descriptor, so that a copy-up between the two is noticed.
    pub(super) fn copy_up_target(&self) -> Arc<CopyUpTarget> {
        let known = &mut self.state.lock().descriptors.copy_up_target;
        known.upgrade().unwrap_or_else(|| {
            let new = Arc::default();
            *known = Arc::downgrade(&new);
            new
        })
    }

    /// Whether it is open read-only, and has been mapped since the first such open.
    pub(super) fn is_mapped(&self) -> bool {
        self.state.lock().descriptors.copy_up_target.upgrade().is_some_and(|it| it.is_mapped.load(SeqCst))
    }

    /// Remaps the file's mappings to the copy. Call this once the file is open for writing.
    pub(super) fn remap_copied_up_file(&self, task: &dyn VfsCaller) {
        let copy_up_target = self.state.lock().descriptors.copy_up_target.upgrade();
        if copy_up_target.is_some_and(|it| it.has_stale_mappings.swap(false, SeqCst)) {
            task.remap_copied_up_file(self.id);
        }
    }

    /// Without `is_new`, the copy may be one that was followed already.
    pub(super) fn follow_copy(&self, is_new: bool) -> SysResult<()> {
        let mut state = self.state.lock();
        if state.descriptors.has_switched_to_copy && !is_new {
            return Ok(());
        }
        state.descriptors.forget_readers();
        let copy_up_target = state.descriptors.copy_up_target.upgrade();
        drop(state);
        if let Some(copy_up_target) = copy_up_target {
            let reader = self.descriptor(false)?;
            *copy_up_target.reader.write() = Some(reader);
            copy_up_target.has_stale_mappings.store(copy_up_target.is_mapped.load(SeqCst), SeqCst);
        }
        self.state.lock().descriptors.has_switched_to_copy = true;
        Ok(())
    }
}
