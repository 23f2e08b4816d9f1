//! The position of an open file, and the bytes that follow it, lent to a stub so that it can seek and read by itself.
//!
//! The guest could set that position and read those bytes with calls of its own, so a lie gains it nothing.

use super::SeccompStub;
use super::reply_cache::Generation;
use crate::backend::process::HostProcess;
use crate::layout::MAX_READAHEAD;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// No position is negative, so the stub can no longer move it.
const RECALLED: u64 = u64::MAX;

/// What a file holds from the position on. It lapses as a `CachedReplies` of the same era does.
pub struct ReadaheadBuffer<'a> {
    pub generation: Generation,
    pub bytes: &'a [u8],
    pub ends_file: bool,
}

/// It must be recalled before the thread's next call is served, since the stub has then overwritten the window.
pub struct OffsetDelegation(Arc<HostProcess>);

impl OffsetDelegation {
    pub(crate) fn new(
        process: &Arc<HostProcess>,
        fd: u32,
        position: u64,
        window: Option<ReadaheadBuffer<'_>>,
    ) -> Self {
        let stub = SeccompStub::of(process);
        let (slot, mut known) = (stub.slot(), stub.known.lock());
        let window = window.filter(|window| known.buffer.put_at_end(slot, window.bytes));
        let delegation = &slot.delegation;
        delegation.window_start.store(position, Relaxed);
        delegation.window_size.store(window.as_ref().map_or(0, |window| window.bytes.len() as u16), Relaxed);
        delegation
            .window_ends_file
            .store(window.as_ref().is_some_and(|window| window.ends_file).into(), Relaxed);
        window.inspect(|window| window.generation.stamp(slot));
        delegation.position.store(position, Relaxed);
        delegation.descriptor.store(fd + 1, Relaxed);
        Self(process.clone())
    }

    /// Returns where the position has come to. Any task may call it.
    pub fn recall(self) -> u64 {
        let delegation = &SeccompStub::of(&self.0).slot().delegation;
        delegation.descriptor.store(0, Relaxed);
        delegation.position.swap(RECALLED, SeqCst).min(i64::MAX as u64)
    }
}

impl SeccompStub {
    /// How large a window fits beside the results of the current call.
    pub fn readahead_room(&self) -> usize {
        self.known.lock().buffer.room().min(MAX_READAHEAD)
    }
}
