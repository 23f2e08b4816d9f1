//! The seccomp back end: a guest's syscall traps or jumps to the stub, which posts it in a shared slot.
//!
//! Whatever is read from a slot is read once and is untrusted.

pub mod approver;
mod calls;
mod data;
pub mod deferred_close;
pub mod delegation;
mod first;
pub mod futex;
pub mod inherited_fds;
pub mod reply_cache;
pub mod slots;

pub use data::Prefetch;
pub use first::{adopt_first, prepare_first};

use crate::backend::process::{Exited, HostProcess};
use crate::host::{load_bytes, store_bytes};
use crate::layout::{self, Globals, Slot, command, event, state};
use crate::runtime::{self, Instant, spin};
use crate::{Context, Fault, FpState, Stop};
use abi::errno::*;
use abi::signal::{SigInfo, Signal};
use approver::{Cookie, ExpectedCalls};
use parking_lot::Mutex;
use rustix::thread::futex::{Flags, wake};
use slots::{SlotHandle, SlotSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::Duration;
use zerocopy::{transmute_mut, transmute_ref};

pub struct SeccompStub {
    slot_handle: SlotHandle,
    globals: &'static Globals,
    pending_clone: Mutex<Option<PendingClone>>,
    expected: Mutex<ExpectedCalls>,
    stub_state: Mutex<StubState>,
}

/// What is kept until a clone's child has reported.
struct PendingClone {
    _cookie: Cookie,
    /// The slots that it has inherited.
    parent_slots: Arc<SlotSet>,
}

/// What we know of the stub's state.
#[derive(Default)]
struct StubState {
    /// The stub is in its signal handler, with every register in a frame. Otherwise it came from a patched
    /// site, and can return only to the address in `rcx`.
    has_frame: bool,
    /// This thread is counted in `Globals::running_guests`.
    counted: bool,
    /// As last read from the slot.
    context: Context,
    buffer: data::SlotBuffer,
    reply_cache: reply_cache::ReplyCache,
    /// How many injected calls the stub is to make as it resumes the guest.
    deferred_calls: usize,
    yields: bool,
    /// The current event is `CALL_AFTER_WAIT`.
    has_waited: bool,
    /// Counts events, to choose those that are timed.
    events: u32,
    /// When the current event was taken, if it is one of those.
    timed_since: Option<Instant>,
    /// An estimate of how long the stub has spun while its events were served.
    spin_time: Duration,
}

/// One event in this many is timed. A prime, so that a loop of a few calls is sampled evenly.
const TIMING_PERIOD: u32 = 61;
/// A stub sleeps before it has spun this long. A longer wait means that it was preempted.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

impl SeccompStub {
    fn new_process(
        stubs: &'static super::Stubs,
        slot_handle: SlotHandle,
        globals: &'static Globals,
    ) -> Arc<HostProcess> {
        let stub = Self {
            slot_handle,
            globals,
            pending_clone: Mutex::default(),
            expected: Mutex::default(),
            stub_state: Mutex::default(),
        };
        let process = HostProcess::new(stubs, crate::backend::process::Stub::Seccomp(stub));
        Self::of(&process).slot_handle.assign(&process);
        process
    }

    fn of(process: &HostProcess) -> &Self {
        match &process.stub {
            crate::backend::process::Stub::Seccomp(stub) => stub,
            crate::backend::process::Stub::Ptrace(_) => unreachable!("a sandbox has one back end"),
        }
    }

    fn slot(&self) -> &'static Slot {
        self.slot_handle.slot
    }

    pub fn flag_interrupt(&self, raised: bool) {
        self.slot().interrupt.store(raised.into(), std::sync::atomic::Ordering::SeqCst);
        if raised {
            self.recall_futex_wait();
        }
    }

    /// Tells the stub to sleep rather than spin.
    pub fn expect_long_wait(&self) {
        if std::mem::take(&mut self.stub_state.lock().counted) {
            self.slot().state.fetch_or(state::BLOCKED, Relaxed);
            runtime::get().spin.guest_blocks();
        }
    }

    /// Returns whether the spinner is to wait here for the next event.
    fn reply(&self, stub_state: &mut StubState, command: u8) -> bool {
        if !std::mem::replace(&mut stub_state.counted, true) {
            runtime::get().spin.guest_runs();
        }
        let (slot, lingers) = (self.slot(), spin::may_spin_for_event());
        slot.kind.store(command, Relaxed);
        let timed_since = stub_state.timed_since.take();
        if slot.state.swap(if lingers { state::AWAITED } else { state::REPLY }, AcqRel) & state::SLEEPING != 0
        {
            let _ = wake(&slot.state, Flags::empty(), i32::MAX as u32);
        } else if let Some(since) = timed_since
            && usize::from(slot.cpu.load(Relaxed)) != runtime::current_cpu()
        {
            stub_state.spin_time +=
                Instant::now().0.saturating_sub(since.0).min(LONGEST_SPIN) * TIMING_PERIOD;
        }
        lingers
    }

    /// The host counts it as user time, although the guest was in a syscall.
    pub fn spin_time(&self) -> Duration {
        self.stub_state.lock().spin_time
    }

    /// Spins for this thread's next event, and returns whether it came and was taken. That saves a notification and a
    /// trip through the run queue.
    fn spin_for_event(&self) -> bool {
        let word = &self.slot().state;
        let posted = spin::spin_for_event(|| Some(word.load(Acquire)).filter(|now| *now != state::AWAITED))
            .or_else(|| word.compare_exchange(state::AWAITED, state::REPLY, Acquire, Acquire).err());
        posted.is_some_and(|posted| posted & state::PENDING == state::TAKEN)
    }

    async fn next_event(&self, process: &HostProcess, lingers: bool) -> Result<u8, Exited> {
        let slot = self.slot();
        if !(lingers && self.spin_for_event()) {
            process
                .wait_for(|| (slot.state.load(Acquire) & !state::SLEEPING == state::REQUEST).then_some(()))
                .await?;
            slot.state.fetch_add(state::TAKEN - state::REQUEST, Relaxed);
        }
        slot.prefetch_request();
        spin::note_request(slot.cpu.load(Relaxed), self.waiting_siblings());
        Ok(slot.kind.load(Relaxed))
    }

    async fn expect_event(&self, process: &HostProcess, wanted: u8, lingers: bool) -> Result<(), Exited> {
        match self.next_event(process, lingers).await? {
            event if event == wanted => Ok(()),
            _ => Err(process.kill_for("its stub is out of step").await),
        }
    }

    /// Called when a process is abandoned. A clone's child that never identified itself cannot be killed, and may live
    /// on.
    pub fn abandon_clone(&self) {
        let pending_clone = self.pending_clone.lock().take();
        if pending_clone.is_some() {
            self.slot_handle.slot_set.file.note_untracked_process();
        }
    }

    /// Approval does not prove that a forked child has unmapped them, and they may later be those of a stub that has the
    /// loader page.
    fn has_kept_parents_slots(&self, process: &HostProcess) -> bool {
        let inherited = self.pending_clone.lock().as_ref().map(|pending| pending.parent_slots.clone());
        let is_mapped = |address| crate::host::process::read_memory(process.pid(), address, &mut [0]) > 0;
        inherited.is_some_and(|slots| {
            !Arc::ptr_eq(&slots, &self.slot_handle.slot_set) && slots.further_addresses().any(is_mapped)
        })
    }

    /// Waits for a new process to report.
    pub async fn wait_for_start(&self, process: &HostProcess) -> Result<(), Exited> {
        self.expect_event(process, event::FRAME, false).await?;
        self.check_calls_made(process).await?;
        if self.has_kept_parents_slots(process) {
            return Err(process.kill_for("it kept its parent's slots").await);
        }
        *self.pending_clone.lock() = None;
        let mut stub_state = self.stub_state.lock();
        stub_state.has_frame = true;
        if !std::mem::replace(&mut stub_state.counted, true) {
            runtime::get().spin.guest_runs();
        }
        Ok(())
    }

    async fn ensure_frame(&self, process: &HostProcess) -> Result<(), Exited> {
        let lingers = {
            let mut stub_state = self.stub_state.lock();
            if std::mem::replace(&mut stub_state.has_frame, true) {
                return Ok(());
            }
            self.reply(&mut stub_state, command::MAKE_FRAME)
        };
        self.expect_event(process, event::FRAME, lingers).await
    }

    pub async fn run(&self, process: &HostProcess, context: &mut Context) -> Result<Stop, Exited> {
        if !self.can_resume(context) {
            self.ensure_frame(process).await?;
        }
        if !process.begin_run() {
            return Ok(Stop::Interrupted);
        }
        let (had_calls, lingers) = self.resume(context);
        let event = self.next_event(process, lingers).await?;
        process.end_run();
        if had_calls && event == event::DONE {
            self.expected.lock().replace(&[]);
            return Ok(Stop::InjectedCallFailed(self.result().err().unwrap_or(EIO)));
        }
        if had_calls {
            self.check_calls_made(process).await?;
        }
        match self.take_stop(event, context) {
            Some(stop) => Ok(stop),
            None => Err(process.kill_for("its stub is out of step").await),
        }
    }

    fn can_resume(&self, context: &Context) -> bool {
        let (stub_state, registers) = (self.stub_state.lock(), &context.registers);
        stub_state.has_frame
            || registers.rip == registers.rcx
                && registers.rflags == stub_state.context.registers.rflags
                && (context.fs_base, context.gs_base) == (stub_state.context.fs_base, 0)
    }

    /// Returns whether deferred injected calls were sent too, and the result of `reply`.
    fn resume(&self, context: &Context) -> (bool, bool) {
        let (slot, mut stub_state) = (self.slot(), self.stub_state.lock());
        // Only what has changed, so that the guest's core keeps its cache lines.
        stub_state.context.registers.rax = context.registers.rax;
        let old: &mut [u64; 18] = transmute_mut!(&mut stub_state.context.registers);
        let new: &[u64; 18] = transmute_ref!(&context.registers);
        for ((register, old), new) in slot.registers.iter().zip(old).zip(new) {
            if old != new {
                *old = *new;
                register.store(*new, Relaxed);
            }
        }
        slot.result.store(context.registers.rax, Relaxed);
        if stub_state.has_frame {
            slot.fs_base.store(context.fs_base, Relaxed);
            slot.gs_base.store(
                if context.gs_base == 0 { self.slot_handle.address() } else { context.gs_base },
                Relaxed,
            );
        }
        (stub_state.context.fs_base, stub_state.context.gs_base) = (context.fs_base, context.gs_base);
        stub_state.buffer.leave_to_stub(slot);
        let has_calls = std::mem::take(&mut stub_state.deferred_calls) > 0;
        let command = match std::mem::take(&mut stub_state.yields) {
            _ if has_calls => command::RUN_CALLS_AND_RESUME,
            true => command::YIELD_AND_RESUME,
            false => command::RESUME,
        };
        (has_calls, self.reply(&mut stub_state, command))
    }

    fn take_stop(&self, event: u8, context: &mut Context) -> Option<Stop> {
        let (slot, mut stub_state) = (self.slot(), self.stub_state.lock());
        let gs_base = match event {
            event::CALL | event::CALL_AFTER_WAIT | event::NOT_RESUMED => 0,
            event::SIGNAL => Some(slot.gs_base.load(Relaxed))
                .filter(|base| *base != self.slot_handle.address())
                .unwrap_or(0),
            _ => return None,
        };
        let own: &mut [u64; 18] = transmute_mut!(&mut stub_state.context.registers);
        let given: &mut [u64; 18] = transmute_mut!(&mut context.registers);
        for ((register, own), given) in slot.registers.iter().zip(own).zip(given) {
            *own = register.load(Relaxed);
            *given = *own;
        }
        (context.fs_base, context.gs_base) = (slot.fs_base.load(Relaxed), gs_base);
        (stub_state.context.fs_base, stub_state.context.gs_base) = (context.fs_base, gs_base);
        (stub_state.has_frame, stub_state.has_waited) =
            (event == event::SIGNAL, event == event::CALL_AFTER_WAIT);
        stub_state.events = (stub_state.events + 1) % TIMING_PERIOD;
        stub_state.timed_since = (stub_state.events == 0).then(Instant::now);
        if event == event::NOT_RESUMED {
            context.registers.rax = slot.result.load(Relaxed);
            return Some(Stop::Interrupted);
        }
        let stop = if stub_state.has_frame { self.signal_stop()? } else { Stop::Syscall { trapped: false } };
        if let Stop::Syscall { .. } = stop {
            stub_state.buffer.note_arguments(slot, self.globals, &context.registers);
        }
        Some(stop)
    }

    fn signal_stop(&self) -> Option<Stop> {
        let [number, code, address, rest] = self.slot().signal.each_ref().map(|word| word.load(Relaxed));
        let [error_code, trap_number, ..] = self.slot().fault.each_ref().map(|word| word.load(Relaxed));
        Some(match Signal::new(number as i32).ok()? {
            Signal::SYS => Stop::from_trap((rest >> 32) as u32),
            signal if signal.number() == layout::INTERRUPT_SIGNAL => Stop::Interrupted,
            signal => Stop::Fault(Fault::new(
                SigInfo::fault(signal, code as i32, address),
                trap_number,
                error_code,
            )?),
        })
    }

    /// The XSAVE area in the stub's signal frame.
    async fn xsave_area(
        &self,
        process: &HostProcess,
    ) -> Result<&'static [std::sync::atomic::AtomicU8], Exited> {
        self.ensure_frame(process).await?;
        let stack = self.slot_handle.address() + std::mem::offset_of!(Slot, signal_stack) as u64;
        let offset = self.slot().fault[4].load(Relaxed).wrapping_sub(stack) as usize;
        match self.slot().signal_stack.get(offset..).filter(|area| area.len() >= FpState::frame_size()) {
            Some(area) => Ok(area),
            None => Err(process.kill_for("its signal frame is not in its slot").await),
        }
    }

    pub async fn fp_state(&self, process: &HostProcess) -> Result<FpState, Exited> {
        let area = self.xsave_area(process).await?;
        Ok(FpState::from_host(|bytes| load_bytes(area, bytes)))
    }

    pub async fn set_fp_state(&self, process: &HostProcess, state: &FpState) -> Result<(), Exited> {
        let area = self.xsave_area(process).await?;
        state.parts().into_iter().for_each(|(offset, bytes)| store_bytes(&area[offset..], bytes));
        Ok(())
    }

    pub fn with_reply_cache<T>(&self, work: impl FnOnce(&mut reply_cache::ReplyCache, &Slot) -> T) -> T {
        work(&mut self.stub_state.lock().reply_cache, self.slot())
    }

    pub fn yield_on_resume(&self) {
        self.stub_state.lock().yields = true;
    }
}
