//! Entering a signal handler, and returning from it.

use crate::arch::signal_frame::{self, Frame, Saved};
use crate::kernel::prelude::*;
use abi::registers::UContext;
use abi::signal::{ActionFlags, SigAction, SigInfo, Signal, SignalSet, SignalStack};
use platform::FpState;

pub(super) async fn enter_handler(task: &Task, info: &SigInfo, action: &SigAction) -> SysResult<()> {
    if !action.has(ActionFlags::RESTORER) {
        return err(EFAULT);
    }
    let thread = task.thread()?;
    let fp_state = thread.fp_state().await?;
    let frame = lay_out(task, info, action)?;
    let memory = task.memory()?;
    if memory.with_vma(frame.address, |_| ()).is_none() {
        memory.grow_stack(task, frame.address).await;
    }
    task.write_bytes(UserAddr(frame.fp_state_address()), fp_state.as_frame())?;
    task.write_bytes(UserAddr(frame.address), frame.bytes())?;
    thread.set_fp_state(&FpState::initial()).await?;

    frame.enter(&mut task.context.lock(), action.handler);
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

/// Places the frame on the thread's stack or on its alternate one.
fn lay_out(task: &Task, info: &SigInfo, action: &SigAction) -> SysResult<Frame> {
    let context = *task.context.lock();
    let (signals, pointer) = (task.signals.lock(), context.stack_pointer());
    let mut top = signal_frame::free_stack(&context);
    let switches = action.has(ActionFlags::ONSTACK) && signals.stack.size != 0 && !signals.is_on_stack(top);
    if switches {
        top = signals.stack.base.wrapping_add(signals.stack.size);
    }
    let mask = signals.saved_mask.unwrap_or(signals.mask);
    let saved = Saved { mask, stack: signals.stack(pointer), last_fault: signals.last_fault };
    let frame = Frame::new(top, &context, info, action, saved);
    let overflows = (switches || signals.is_on_stack(pointer)) && !signals.is_within_stack(frame.address);
    if overflows { err(EFAULT) } else { Ok(frame) }
}

/// rt_sigreturn(2). Returns what the return register is restored to. A bad frame gets `SIGSEGV`.
pub async fn return_from_handler(task: &Task) -> u64 {
    restore(task).await.unwrap_or_else(|_| {
        task.force_signal(SigInfo::kernel(Signal::SEGV));
        0
    })
}

async fn restore(task: &Task) -> SysResult<u64> {
    let pointer = task.context.lock().stack_pointer();
    let saved: UContext = task.read(UserAddr(pointer).cast())?;
    task.set_signal_mask(saved.mask - SignalSet::UNBLOCKABLE);
    let fp_state_address = signal_frame::restore(&mut task.context.lock(), &saved);
    let fp_state = match fp_state_address {
        0 => FpState::initial(),
        address => FpState::from_frame(|bytes| task.read_some(UserAddr(address), bytes))?,
    };
    task.thread()?.set_fp_state(&fp_state).await?;
    // As in Linux, a stack that cannot be set is no error here.
    let _ = task.signals.lock().set_stack(saved.stack, pointer);
    Ok(task.context.lock().return_value())
}
