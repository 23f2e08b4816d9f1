//! A thread's own signal state: its mask, its queue and its alternate stack.

use super::Pending;
use super::actions::Disposition;
use crate::kernel::prelude::*;
use crate::kernel::task::{ProcessState, WorkFlags};
use abi::signal::{SigAction, SigInfo, Signal, SignalSet, SignalStack};
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct ThreadSignals {
    pub mask: SignalSet,
    /// The mask to go back to, while a syscall has a temporary one.
    pub(super) saved_mask: Option<SignalSet>,
    /// The signals that `sigtimedwait` is waiting for, blocked or not.
    pub(super) awaited: SignalSet,
    pub pending: Pending,
    /// The alternate stack. Its size is 0 if there is none.
    pub(super) stack: SignalStack,
    pub(super) last_fault: Option<platform::Fault>,
}

impl ThreadSignals {
    pub fn for_child(&self, keeps_stack: bool) -> Self {
        Self {
            mask: self.mask,
            stack: if keeps_stack { self.stack } else { SignalStack::default() },
            ..Self::default()
        }
    }

    pub(super) fn accepts(&self) -> SignalSet {
        !self.mask | self.awaited
    }

    pub(super) fn is_within_stack(&self, pointer: u64) -> bool {
        pointer > self.stack.base && pointer - self.stack.base <= self.stack.size
    }

    pub(super) fn is_on_stack(&self, pointer: u64) -> bool {
        self.stack.flags & SignalStack::AUTO_DISARM == 0 && self.is_within_stack(pointer)
    }

    /// The alternate stack, as code with this stack pointer is told of it.
    pub fn stack(&self, pointer: u64) -> SignalStack {
        let state =
            if self.stack.size == 0 { SignalStack::DISABLE } else { self.is_on_stack(pointer).into() };
        SignalStack { flags: self.stack.flags | state, ..self.stack }
    }

    pub fn set_stack(&mut self, new: SignalStack, pointer: u64) -> SysResult<()> {
        if self.is_on_stack(pointer) {
            return err(EPERM);
        }
        let flags = new.flags & SignalStack::AUTO_DISARM;
        self.stack = match new.flags - flags {
            SignalStack::DISABLE => SignalStack { flags, ..SignalStack::default() },
            0 | SignalStack::ON_STACK if new.size < SignalStack::MIN_SIZE => return err(ENOMEM),
            0 | SignalStack::ON_STACK => SignalStack { flags, padding: 0, ..new },
            _ => return err(EINVAL),
        };
        Ok(())
    }
}

impl Task {
    pub fn signal_mask(&self) -> SignalSet {
        self.signals.lock().mask
    }

    /// The mask without the temporary one of a syscall.
    pub fn saved_or_current_signal_mask(&self) -> SignalSet {
        let signals = self.signals.lock();
        signals.saved_mask.unwrap_or(signals.mask)
    }

    /// Only the task itself may call it, or its tracer while it is stopped.
    pub fn set_signal_mask(&self, mask: SignalSet) {
        let state = self.process.state.lock();
        let mask = mask - SignalSet::UNBLOCKABLE;
        let old = std::mem::replace(&mut self.signals.lock().mask, mask);
        if !(state.pending.set() & (mask - old)).is_empty() {
            state.retarget_shared_pending();
        }
        self.recalc_signal_pending(&state);
    }

    /// Blocks `mask` instead of the usual signals until this syscall has returned, as `ppoll` does.
    pub fn set_temporary_mask(&self, mask: SignalSet) {
        let usual = self.signal_mask();
        self.signals.lock().saved_mask.get_or_insert(usual);
        self.set_signal_mask(mask);
    }

    pub fn restore_signal_mask(&self) {
        let saved = self.signals.lock().saved_mask.take();
        saved.into_iter().for_each(|mask| self.set_signal_mask(mask));
    }

    /// The signals that are pending for this thread or its process.
    pub fn pending_signals(&self) -> SignalSet {
        let state = self.process.state.lock();
        state.pending.set() | self.signals.lock().pending.set()
    }

    pub fn signal_action(&self, signal: Signal) -> SigAction {
        self.process.state.lock().actions.get(signal)
    }

    pub fn set_signal_action(&self, signal: Signal, action: SigAction) {
        let mut state = self.process.state.lock();
        state.actions.set(signal, action);
        if Disposition::of(signal, &action) == Disposition::Ignore {
            state.discard_signals(signal.into());
        }
    }

    /// Forgets what a new program cannot have: handlers and the alternate stack.
    pub fn reset_signals_for_exec(&self) {
        let mut state = self.process.state.lock();
        state.actions = state.actions.without_handlers(self.kernel.new_id());
        self.signals.lock().stack = SignalStack::default();
    }

    /// Takes one of `wanted` off this thread's queue or its process's.
    pub fn take_signal(&self, wanted: SignalSet) -> Option<SigInfo> {
        let mut state = self.process.state.lock();
        let own = self.signals.lock().pending.take(wanted);
        let info = own.or_else(|| state.pending.take(wanted))?;
        state.stop_is_wanted |= SignalSet::STOPS.contains(info.signal());
        drop(state);
        self.process.timers.note_taken(&info);
        Some(info)
    }

    /// sigtimedwait(2)
    pub async fn await_signal(
        &self,
        wanted: SignalSet,
        deadline: Option<platform::runtime::Instant>,
    ) -> Result<SigInfo, crate::base::WaitError> {
        self.signals.lock().awaited = wanted;
        let result = self.wait_until(deadline, || self.take_signal(wanted)).await;
        self.signals.lock().awaited = SignalSet::EMPTY;
        self.process.state.lock().retarget_shared_pending();
        result
    }

    pub fn has_joined_stop(&self, state: &ProcessState) -> bool {
        self.joined_stop.load(Relaxed) == state.stop_count
    }

    /// A tracee joins a group stop once, and is then its tracer's to resume.
    pub(super) fn must_stop(&self, state: &ProcessState) -> bool {
        state.stop.is_some() && !(self.is_traced() && self.has_joined_stop(state))
    }

    fn recalc_signal_pending(&self, state: &ProcessState) -> bool {
        let signals = self.signals.lock();
        let deliverable = (signals.pending.set() | state.pending.set()) - signals.mask;
        let needed = !deliverable.is_empty()
            || self.must_stop(state)
            || self.is_exiting()
            || self.work_flags().intersects(WorkFlags::TRAPS);
        self.signal_pending.store(needed, Relaxed);
        needed
    }

    /// Whether a signal, stop or exit is still pending: another thread may have taken the signal.
    pub fn recheck_signal_pending(&self) -> bool {
        self.recalc_signal_pending(&self.process.state.lock())
    }
}
