//! Permission for a stub to answer `close` of one descriptor with no hand-off. A guest that forges its use only closes
//! its own file.

use super::SeccompStub;
use crate::backend::process::HostProcess;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The stub uses it by clearing its bit. Any task may look at it or revoke it.
pub struct DeferredClose {
    process: Arc<HostProcess>,
    bit: u64,
}

impl DeferredClose {
    /// `None` for a descriptor that has no bit.
    pub(crate) fn new(process: &Arc<HostProcess>, fd: u32) -> Option<Self> {
        let deferred_close = Self { process: process.clone(), bit: 1u64.checked_shl(fd)? };
        deferred_close.word().fetch_or(deferred_close.bit, Relaxed);
        SeccompStub::of(process).slot().may_close.store(1, Relaxed);
        Some(deferred_close)
    }

    fn word(&self) -> &AtomicU64 {
        &SeccompStub::of(&self.process).slot().closable
    }

    pub(crate) fn is_of(&self, process: &Arc<HostProcess>) -> bool {
        Arc::ptr_eq(&self.process, process)
    }

    pub fn is_used(&self) -> bool {
        self.word().load(SeqCst) & self.bit == 0
    }

    /// Returns whether it was used first.
    pub fn revoke(self) -> bool {
        self.is_used() || self.word().fetch_and(!self.bit, SeqCst) & self.bit == 0
    }
}
