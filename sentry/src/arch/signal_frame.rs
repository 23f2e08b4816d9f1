//! `struct rt_sigframe`: what a signal handler finds on its stack, and what rt_sigreturn(2) reads back.

use abi::registers::{self, RED_ZONE, Registers, SigContext, SignalFrame, UContext, flags};
use abi::signal::{SigAction, SigInfo, SignalSet, SignalStack};
use platform::{Context, Fault, FpState};
use std::mem::offset_of;
use zerocopy::IntoBytes;

/// From the stack pointer of `rt_sigreturn` to the end of the vector registers.
pub fn size() -> usize {
    size_of::<SignalFrame>().next_multiple_of(16) + FpState::frame_size()
}

/// `AT_MINSIGSTKSZ`
pub fn min_stack_size() -> u64 {
    (FpState::frame_size() + size_of::<SignalFrame>()) as u64 + RED_ZONE
}

/// The address below which the thread's stack is free: the stack pointer less the red zone.
pub fn free_stack(context: &Context) -> u64 {
    context.registers.rsp.wrapping_sub(RED_ZONE)
}

/// What a frame saves besides the registers.
pub struct Saved {
    pub mask: SignalSet,
    pub stack: SignalStack,
    /// Every frame shows the thread's last fault.
    pub last_fault: Option<Fault>,
}

pub struct Frame {
    pub address: u64,
    contents: SignalFrame,
}

impl Frame {
    /// Lays out a frame below `top`. The vector registers are saved between the frame and `top`.
    pub fn new(top: u64, context: &Context, info: &SigInfo, action: &SigAction, saved: Saved) -> Self {
        let Saved { mask, stack, last_fault } = saved;
        let fp_state = top.wrapping_sub(FpState::frame_size() as u64) & !63;
        // Aligned as after a `call`.
        let address = (fp_state.wrapping_sub(size_of::<SignalFrame>() as u64) & !15).wrapping_sub(8);
        let [trap_number, error_code, fault_address] =
            last_fault.map_or([0; 3], |fault| [fault.trap_number, fault.error_code, fault.address]);
        let machine = SigContext {
            registers: context.registers,
            cs: registers::USER_CODE_SEGMENT,
            ss: registers::USER_DATA_SEGMENT,
            trap_number,
            error_code,
            fault_address,
            old_mask: mask.0,
            fp_state,
            ..SigContext::default()
        };
        let context = UContext { flags: UContext::FLAGS, link: 0, stack, machine, mask };
        Self { address, contents: SignalFrame { return_address: action.restorer, context, info: *info } }
    }

    pub fn bytes(&self) -> &[u8] {
        self.contents.as_bytes()
    }

    pub fn fp_state_address(&self) -> u64 {
        self.contents.context.machine.fp_state
    }

    /// Sets the registers to call the handler on this frame.
    pub fn enter(&self, context: &mut Context, handler: u64) {
        let old = context.registers;
        context.registers = Registers {
            rip: handler,
            rsp: self.address,
            rdi: self.contents.info.number as u64,
            rsi: self.address + offset_of!(SignalFrame, info) as u64,
            rdx: self.address + offset_of!(SignalFrame, context) as u64,
            rax: 0,
            rflags: old.rflags & !(flags::DIRECTION | flags::TRAP | flags::RESUME),
            ..old
        };
    }
}

/// Takes the general registers from the `UContext` at the stack pointer of `rt_sigreturn`. Returns the address of the
/// vector registers, or 0.
pub fn restore(context: &mut Context, saved: &UContext) -> u64 {
    let registers = saved.machine.registers;
    let rflags = context.registers.rflags & !flags::RESTORABLE | registers.rflags & flags::RESTORABLE;
    context.registers = Registers { rflags, ..registers };
    saved.machine.fp_state
}
