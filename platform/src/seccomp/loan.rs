//! The position of an open file, and the bytes that follow it, lent to a stub so that it can seek and read by itself.
//!
//! The guest could set that position and read those bytes with calls of its own, so a lie gains it nothing.

use super::Link;
use super::foresight::Era;
use crate::process::HostProcess;
use crate::stub::layout::MAX_WINDOW;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// No position is negative, so the stub can no longer move it.
const RECALLED: u64 = u64::MAX;

/// What a file holds from the position on. It lapses as a `Forecast` of the same era does.
pub struct Window<'a> {
    pub era: Era,
    pub bytes: &'a [u8],
    pub ends_file: bool,
}

/// It must be recalled before the thread's next call is served, since the stub has then overwritten the window.
pub struct Loan(Arc<HostProcess>);

impl Loan {
    pub(crate) fn new(
        process: &Arc<HostProcess>,
        fd: u32,
        position: u64,
        window: Option<Window<'_>>,
    ) -> Self {
        let link = Link::of(process);
        let (slot, mut known) = (link.slot(), link.known.lock());
        let window = window.filter(|window| known.cargo.stow_at_end(slot, window.bytes));
        let loan = &slot.loan;
        loan.window_start.store(position, Relaxed);
        loan.window_size.store(window.as_ref().map_or(0, |window| window.bytes.len() as u16), Relaxed);
        loan.window_ends_file.store(window.as_ref().is_some_and(|window| window.ends_file).into(), Relaxed);
        window.inspect(|window| window.era.stamp(slot));
        loan.position.store(position, Relaxed);
        loan.descriptor.store(fd + 1, Relaxed);
        Self(process.clone())
    }

    /// Returns where the position has come to. Any task may call it.
    pub fn recall(self) -> u64 {
        let loan = &Link::of(&self.0).slot().loan;
        loan.descriptor.store(0, Relaxed);
        loan.position.swap(RECALLED, SeqCst).min(i64::MAX as u64)
    }
}

impl Link {
    /// How large a window fits beside the results of the current call.
    pub fn window_room(&self) -> usize {
        self.known.lock().cargo.room().min(MAX_WINDOW)
    }
}
