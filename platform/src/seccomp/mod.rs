//! The seccomp back end: a guest's syscall traps or jumps to the stub, which posts it in a shared slot.
//!
//! Whatever is read from a slot is read once and is only the guest's word.

pub mod approver;
mod data;
mod first;
pub mod foresight;
pub mod loan;
mod orders;
mod shelf;
pub mod slots;
pub mod ticket;

pub use data::Prefetch;
pub use first::{adopt_first, prepare_first};

use crate::host::{load_bytes, store_bytes};
use crate::process::{Gone, HostProcess};
use crate::runtime::spin;
use crate::stub::layout::{self, Globals, Slot, command, event, state};
use crate::{Context, Fault, FpState, Stop, runtime};
use abi::errno::*;
use abi::signal::{SigInfo, Signal};
use approver::{Cookie, Expected};
use parking_lot::Mutex;
use rustix::thread::futex;
use slots::{Bench, Seat};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use zerocopy::{transmute_mut, transmute_ref};

pub struct Link {
    seat: Seat,
    globals: &'static Globals,
    birth: Mutex<Option<Birth>>,
    expected: Mutex<Expected>,
    known: Mutex<Known>,
}

/// What is kept until a clone's child has reported.
struct Birth {
    _cookie: Cookie,
    /// The slots that it has inherited.
    _parent_bench: Arc<Bench>,
}

/// What we know of the stub's state.
#[derive(Default)]
struct Known {
    /// The stub is in its signal handler, with every register in a frame. Otherwise it came from a patched
    /// site, and can return only to the address in `rcx`.
    has_frame: bool,
    /// It counts as a guest that wants a core.
    counted: bool,
    /// As last read from the slot.
    context: Context,
    cargo: data::Cargo,
    foresight: foresight::Foresight,
    /// How many orders are to be carried out as the guest resumes.
    deferred_orders: usize,
    yields: bool,
}

impl Link {
    fn new_process(seat: Seat, globals: &'static Globals) -> Arc<HostProcess> {
        let link = Self {
            seat,
            globals,
            birth: Mutex::default(),
            expected: Mutex::default(),
            known: Mutex::default(),
        };
        let process = HostProcess::new(crate::process::Link::Seccomp(link));
        Self::of(&process).seat.assign(&process);
        process
    }

    fn of(process: &HostProcess) -> &Self {
        match &process.link {
            crate::process::Link::Seccomp(link) => link,
            crate::process::Link::Ptrace(_) => unreachable!("a sandbox has one back end"),
        }
    }

    fn slot(&self) -> &'static Slot {
        self.seat.slot
    }

    pub fn flag_interrupt(&self, raised: bool) {
        self.slot().interrupt.store(raised.into(), std::sync::atomic::Ordering::SeqCst);
    }

    /// Tells the stub to sleep rather than spin.
    pub fn expect_long_wait(&self) {
        if std::mem::take(&mut self.known.lock().counted) {
            self.slot().state.fetch_or(state::BLOCKED, Relaxed);
            runtime::get().spin.guest_blocks();
        }
    }

    /// Returns whether the spinner is to wait here for the next event.
    fn reply(&self, known: &mut Known, command: u8) -> bool {
        if !std::mem::replace(&mut known.counted, true) {
            runtime::get().spin.guest_runs();
        }
        let (slot, lingers) = (self.slot(), spin::may_linger());
        slot.kind.store(command, Relaxed);
        if slot.state.swap(if lingers { state::AWAITED } else { state::REPLY }, AcqRel) & state::SLEEPING != 0
        {
            let _ = futex::wake(&slot.state, futex::Flags::empty(), i32::MAX as u32);
        }
        lingers
    }

    /// Whether the next event came, and is taken. It saves the doorbell and a trip through the run queue.
    fn linger(&self) -> bool {
        let word = &self.slot().state;
        let posted = spin::linger(|| Some(word.load(Acquire)).filter(|now| *now != state::AWAITED))
            .or_else(|| word.compare_exchange(state::AWAITED, state::REPLY, Acquire, Acquire).err());
        posted.is_some_and(|posted| posted & state::PENDING == state::TAKEN)
    }

    async fn next_event(&self, process: &HostProcess, lingers: bool) -> Result<u8, Gone> {
        let slot = self.slot();
        if !(lingers && self.linger()) {
            process
                .wait_for(|| (slot.state.load(Acquire) & !state::SLEEPING == state::REQUEST).then_some(()))
                .await?;
            slot.state.fetch_add(state::TAKEN - state::REQUEST, Relaxed);
        }
        spin::note_request(slot.cpu.load(Relaxed));
        Ok(slot.kind.load(Relaxed))
    }

    async fn expect_event(&self, process: &HostProcess, wanted: u8, lingers: bool) -> Result<(), Gone> {
        match self.next_event(process, lingers).await? {
            event if event == wanted => Ok(()),
            _ => Err(process.condemn("its stub is out of step").await),
        }
    }

    /// For a process that is given up. If it is a clone's child that never said who it is, it cannot be
    /// killed and may live on.
    pub fn give_up_unknown(&self) {
        let birth = self.birth.lock().take();
        if birth.is_some() {
            slots::suspect_stranger();
        }
    }

    /// Waits for a new process to report.
    pub async fn settle(&self, process: &HostProcess) -> Result<(), Gone> {
        self.expect_event(process, event::FRAME, false).await?;
        self.close_orders(process).await?;
        *self.birth.lock() = None;
        let mut known = self.known.lock();
        known.has_frame = true;
        if !std::mem::replace(&mut known.counted, true) {
            runtime::get().spin.guest_runs();
        }
        Ok(())
    }

    async fn ensure_frame(&self, process: &HostProcess) -> Result<(), Gone> {
        let lingers = {
            let mut known = self.known.lock();
            if std::mem::replace(&mut known.has_frame, true) {
                return Ok(());
            }
            self.reply(&mut known, command::MAKE_FRAME)
        };
        self.expect_event(process, event::FRAME, lingers).await
    }

    pub async fn run(&self, process: &HostProcess, context: &mut Context) -> Result<Stop, Gone> {
        if !self.can_resume(context) {
            self.ensure_frame(process).await?;
        }
        if !process.begin_run() {
            return Ok(Stop::Interrupted);
        }
        let (had_orders, lingers) = self.resume(context);
        let event = self.next_event(process, lingers).await?;
        process.end_run();
        if had_orders && event == event::DONE {
            self.expected.lock().replace(&[]);
            return Ok(Stop::OrderFailed(self.result().err().unwrap_or(EIO)));
        }
        if had_orders {
            self.close_orders(process).await?;
        }
        match self.take_stop(event, context) {
            Some(stop) => Ok(stop),
            None => Err(process.condemn("its stub is out of step").await),
        }
    }

    fn can_resume(&self, context: &Context) -> bool {
        let (known, registers) = (self.known.lock(), &context.registers);
        known.has_frame
            || registers.rip == registers.rcx
                && registers.rflags == known.context.registers.rflags
                && (context.fs_base, context.gs_base) == (known.context.fs_base, 0)
    }

    /// Returns whether orders went along, and what `reply` does.
    fn resume(&self, context: &Context) -> (bool, bool) {
        let (slot, mut known) = (self.slot(), self.known.lock());
        // Only what has changed, so that the guest's core keeps its cache lines.
        known.context.registers.rax = context.registers.rax;
        let old: &mut [u64; 18] = transmute_mut!(&mut known.context.registers);
        let new: &[u64; 18] = transmute_ref!(&context.registers);
        for ((register, old), new) in slot.registers.iter().zip(old).zip(new) {
            if old != new {
                *old = *new;
                register.store(*new, Relaxed);
            }
        }
        slot.result.store(context.registers.rax, Relaxed);
        if known.has_frame {
            slot.fs_base.store(context.fs_base, Relaxed);
            slot.gs_base
                .store(if context.gs_base == 0 { self.seat.address() } else { context.gs_base }, Relaxed);
        }
        (known.context.fs_base, known.context.gs_base) = (context.fs_base, context.gs_base);
        known.cargo.hand_over(slot);
        let has_orders = std::mem::take(&mut known.deferred_orders) > 0;
        let command = match std::mem::take(&mut known.yields) {
            _ if has_orders => command::RUN_ORDERS_AND_RESUME,
            true => command::YIELD_AND_RESUME,
            false => command::RESUME,
        };
        (has_orders, self.reply(&mut known, command))
    }

    fn take_stop(&self, event: u8, context: &mut Context) -> Option<Stop> {
        let (slot, mut known) = (self.slot(), self.known.lock());
        let gs_base = match event {
            event::CALL | event::NOT_RESUMED => 0,
            event::SIGNAL => {
                Some(slot.gs_base.load(Relaxed)).filter(|base| *base != self.seat.address()).unwrap_or(0)
            }
            _ => return None,
        };
        let own: &mut [u64; 18] = transmute_mut!(&mut known.context.registers);
        let given: &mut [u64; 18] = transmute_mut!(&mut context.registers);
        for ((register, own), given) in slot.registers.iter().zip(own).zip(given) {
            *own = register.load(Relaxed);
            *given = *own;
        }
        (context.fs_base, context.gs_base) = (slot.fs_base.load(Relaxed), gs_base);
        (known.context.fs_base, known.context.gs_base) = (context.fs_base, gs_base);
        known.has_frame = event == event::SIGNAL;
        if event == event::NOT_RESUMED {
            context.registers.rax = slot.result.load(Relaxed);
            return Some(Stop::Interrupted);
        }
        let stop = if known.has_frame { self.signal_stop()? } else { Stop::Syscall { trapped: false } };
        if let Stop::Syscall { .. } = stop {
            known.cargo.note_arguments(slot, self.globals, &context.registers);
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
    ) -> Result<&'static [std::sync::atomic::AtomicU8], Gone> {
        self.ensure_frame(process).await?;
        let stack = self.seat.address() + std::mem::offset_of!(Slot, signal_stack) as u64;
        let offset = self.slot().fault[4].load(Relaxed).wrapping_sub(stack) as usize;
        match self.slot().signal_stack.get(offset..).filter(|area| area.len() >= FpState::frame_size()) {
            Some(area) => Ok(area),
            None => Err(process.condemn("its signal frame is not in its slot").await),
        }
    }

    pub async fn fp_state(&self, process: &HostProcess) -> Result<FpState, Gone> {
        let area = self.xsave_area(process).await?;
        Ok(FpState::from_host(|bytes| load_bytes(area, bytes)))
    }

    pub async fn set_fp_state(&self, process: &HostProcess, state: &FpState) -> Result<(), Gone> {
        let area = self.xsave_area(process).await?;
        state.parts().into_iter().for_each(|(offset, bytes)| store_bytes(&area[offset..], bytes));
        Ok(())
    }

    pub fn with_foresight<T>(&self, work: impl FnOnce(&mut foresight::Foresight, &Slot) -> T) -> T {
        work(&mut self.known.lock().foresight, self.slot())
    }

    pub fn yield_on_resume(&self) {
        self.known.lock().yields = true;
    }
}
