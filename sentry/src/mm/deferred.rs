//! Orders that a stub carries out on its way back to the guest, which saves a round trip.
//!
//! The change is recorded at once. Only a thread that is alone in its address space can do this, so nobody
//! sees the record before it is true; and in the rare case that the host refuses, the record is undone.

use super::{Area, Memory};
use crate::prelude::*;
use platform::Order;
use std::ops::Range;

#[derive(Clone)]
pub struct Undo {
    range: Range<u64>,
    areas: Vec<(Range<u64>, Area)>,
    old_break: Option<u64>,
}

impl Memory {
    /// Gives a syscall's last orders, which are about to be recorded as a change to `range`.
    /// For brk(2), `old_break` is what it returns if they fail.
    pub(super) async fn order_last(
        &self,
        task: &Task,
        orders: &[Order],
        range: Range<u64>,
        old_break: Option<u64>,
    ) -> SysResult<()> {
        let thread = task.thread()?;
        let areas: Vec<_> =
            self.state.read().map.within(range.clone()).map(|(part, area)| (part, area.clone())).collect();
        // The record outlives the call, and must not keep a file busy or shared memory in use.
        let holds_file = |(_, area): &(_, Area)| {
            area.is_shared() || area.file.as_ref().is_some_and(|mapped| mapped.file.flags().writable())
        };
        if areas.iter().any(holds_file) || !thread.defer(orders) {
            return thread.execute(orders).await;
        }
        self.state.write().undo = Some(Undo { range, areas, old_break });
        Ok(())
    }

    /// Has deferred orders carried out now. If they fail, gives what their syscall must return instead.
    pub async fn finish_orders(&self, task: &Task) -> Result<(), Refusal> {
        task.execute(&[]).await.map_err(|error| self.undo(error))
    }

    pub fn undo(&self, error: Errno) -> Refusal {
        let state = &mut *self.state.write();
        let Some(Undo { range, areas, old_break }) = state.undo.take() else {
            return Refusal { error, old_break: None };
        };
        state.map.remove(range);
        areas.into_iter().for_each(|(part, area)| state.map.insert(part, area));
        state.landmarks.heap.end = old_break.unwrap_or(state.landmarks.heap.end);
        Refusal { error, old_break }
    }
}

pub struct Refusal {
    error: Errno,
    old_break: Option<u64>,
}

impl Refusal {
    /// Corrects the result of the task's last syscall.
    pub fn report(self, task: &Task) {
        task.context.lock().registers.rax = self.old_break.unwrap_or(self.error.to_register());
    }
}

impl From<Refusal> for Errno {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}
