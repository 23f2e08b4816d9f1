//! Offset delegation: the Sentry hands a stub the offset of an open file, and optionally the bytes that follow it, so
//! that the stub can serve `lseek` and small reads with no hand-off.
//!
//! The guest could set that position and read those bytes with calls of its own, so forging them gains it nothing.

use super::SeccompStub;
use super::reply_cache::Generation;
use crate::backend::process::HostProcess;
use crate::layout::MAX_READAHEAD;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// No position is negative, so the stub can no longer move it.
const RECALLED: u64 = u64::MAX;

/// The file's bytes from the delegated offset on. They expire with `generation`, as `CachedReplies` do.
pub struct ReadaheadBuffer<'a> {
    pub generation: Generation,
    pub bytes: &'a [u8],
    pub ends_file: bool,
}

/// A file offset that a stub keeps in its slot. The delegation must be recalled before the thread's next call is served,
/// since the stub has then overwritten the read-ahead buffer.
pub struct OffsetDelegation(Arc<HostProcess>);

impl OffsetDelegation {
    pub(crate) fn new(
        process: &Arc<HostProcess>,
        fd: u32,
        position: u64,
        readahead: Option<ReadaheadBuffer<'_>>,
    ) -> Self {
        let stub = SeccompStub::of(process);
        let (slot, mut stub_state) = (stub.slot(), stub.stub_state.lock());
        let readahead = readahead.filter(|readahead| stub_state.buffer.put_at_end(slot, readahead.bytes));
        let delegation = &slot.delegation;
        delegation.readahead_start.store(position, Relaxed);
        delegation
            .readahead_size
            .store(readahead.as_ref().map_or(0, |readahead| readahead.bytes.len() as u16), Relaxed);
        delegation
            .readahead_ends_file
            .store(readahead.as_ref().is_some_and(|readahead| readahead.ends_file).into(), Relaxed);
        readahead.inspect(|readahead| readahead.generation.stamp(slot));
        delegation.position.store(position, Relaxed);
        delegation.descriptor.store(fd + 1, Relaxed);
        Self(process.clone())
    }

    /// Ends the delegation and returns the current offset. Any task may call it.
    pub fn recall(self) -> u64 {
        let delegation = &SeccompStub::of(&self.0).slot().delegation;
        delegation.descriptor.store(0, Relaxed);
        delegation.position.swap(RECALLED, SeqCst).min(i64::MAX as u64)
    }
}

impl SeccompStub {
    /// How many bytes of read-ahead fit beside the results of the current call.
    pub fn readahead_capacity(&self) -> usize {
        self.stub_state.lock().buffer.free_space().min(MAX_READAHEAD)
    }
}
