//! The frame that a handler runs on, and returning through it.

use crate::kernel::prelude::*;
use abi::registers::{self, RED_ZONE, Registers, SigContext, SignalFrame, UContext, flags};
use abi::signal::{ActionFlags, SigAction, SigInfo, Signal, SignalSet, SignalStack};
use platform::FpState;
use std::mem::offset_of;

pub(super) async fn enter_handler(task: &Task, info: &SigInfo, action: &SigAction) -> SysResult<()> {
    if !action.has(ActionFlags::RESTORER) {
        return Err(EFAULT);
    }
    let thread = task.thread()?;
    let fp_state = thread.fp_state().await?;
    let old = task.context.lock().registers;
    let (address, frame) = lay_out(task, &old, info, action)?;
    let memory = task.memory()?;
    if memory.with_vma(address, |_| ()).is_none() {
        memory.grow_stack(task, address).await;
    }
    task.write_bytes(UserAddr(frame.context.machine.fp_state), fp_state.as_frame())?;
    task.write(UserAddr(address).cast(), &frame)?;
    thread.set_fp_state(&FpState::initial()).await?;

    task.context.lock().registers = Registers {
        rip: action.handler,
        rsp: address,
        rdi: info.number as u64,
        rsi: address + offset_of!(SignalFrame, info) as u64,
        rdx: address + offset_of!(SignalFrame, context) as u64,
        rax: 0,
        rflags: old.rflags & !(flags::DIRECTION | flags::TRAP | flags::RESUME),
        ..old
    };
    let mask = {
        let mut signals = task.signals.lock();
        signals.saved_mask = None;
        if signals.stack.flags & SignalStack::AUTO_DISARM != 0 {
            signals.stack = SignalStack::default();
        }
        signals.mask | action.mask
    };
    task.set_signal_mask(if action.has(ActionFlags::NODEFER) { mask } else { mask | info.signal() });
    Ok(())
}

/// From the stack pointer of `rt_sigreturn` to the end of the vector registers.
pub fn frame_size() -> usize {
    size_of::<SignalFrame>().next_multiple_of(16) + FpState::frame_size()
}

/// The frame and its address. The vector registers go above it.
fn lay_out(
    task: &Task,
    old: &Registers,
    info: &SigInfo,
    action: &SigAction,
) -> SysResult<(u64, SignalFrame)> {
    let signals = task.signals.lock();
    let mut top = old.rsp.wrapping_sub(RED_ZONE);
    let switches = action.has(ActionFlags::ONSTACK) && signals.stack.size != 0 && !signals.is_on_stack(top);
    if switches {
        top = signals.stack.base.wrapping_add(signals.stack.size);
    }
    let fp_state = top.wrapping_sub(FpState::frame_size() as u64) & !63;
    // Aligned as after a `call`.
    let address = (fp_state.wrapping_sub(size_of::<SignalFrame>() as u64) & !15).wrapping_sub(8);
    if (switches || signals.is_on_stack(old.rsp)) && !signals.is_within_stack(address) {
        return Err(EFAULT);
    }
    let (mask, [trap_number, error_code, fault_address]) =
        (signals.saved_mask.unwrap_or(signals.mask), signals.last_fault);
    let machine = SigContext {
        registers: *old,
        cs: registers::USER_CODE_SEGMENT,
        ss: registers::USER_DATA_SEGMENT,
        trap_number,
        error_code,
        fault_address,
        old_mask: mask.0,
        fp_state,
        ..SigContext::default()
    };
    let context = UContext { flags: UContext::FLAGS, link: 0, stack: signals.stack(old.rsp), machine, mask };
    Ok((address, SignalFrame { return_address: action.restorer, context, info: *info }))
}

/// rt_sigreturn(2). Returns the restored `rax`. A bad frame gets `SIGSEGV`.
pub async fn return_from_handler(task: &Task) -> u64 {
    restore(task).await.unwrap_or_else(|_| {
        task.force_signal(SigInfo::kernel(Signal::SEGV));
        0
    })
}

async fn restore(task: &Task) -> SysResult<u64> {
    let current = task.context.lock().registers;
    let context: UContext = task.read(UserAddr(current.rsp).cast())?;
    task.set_signal_mask(context.mask - SignalSet::UNBLOCKABLE);
    let saved = context.machine.registers;
    let rflags = current.rflags & !flags::RESTORABLE | saved.rflags & flags::RESTORABLE;
    task.context.lock().registers = Registers { rflags, ..saved };
    let fp_state = match context.machine.fp_state {
        0 => FpState::initial(),
        address => FpState::from_frame(|bytes| task.read_some(UserAddr(address), bytes))?,
    };
    task.thread()?.set_fp_state(&fp_state).await?;
    // As in Linux, a stack that cannot be set is no error here.
    let _ = task.signals.lock().set_stack(context.stack, current.rsp);
    Ok(saved.rax)
}
