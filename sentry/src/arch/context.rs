//! A thread's registers, accessed by role: syscall number, arguments, result, stack pointer and so on.

use super::TASK_SIZE_MAX;
use crate::base::unsupported;
use abi::errno::*;
use abi::registers::{Registers, base, flags};
use platform::Context;

/// The length of the `syscall` instruction.
const SYSCALL_LENGTH: u64 = 2;

pub trait ArchContext {
    /// The registers that a new program starts with.
    fn at_entry(instruction_pointer: u64, stack_pointer: u64) -> Self;

    fn instruction_pointer(&self) -> u64;

    fn set_instruction_pointer(&mut self, address: u64);

    fn stack_pointer(&self) -> u64;

    fn set_stack_pointer(&mut self, address: u64);

    fn set_tls(&mut self, address: u64);

    /// Valid only until the return value is set, since both are in `rax`.
    fn syscall_number(&self) -> u64;

    fn syscall_arguments(&self) -> [u64; 6];

    fn return_value(&self) -> u64;

    fn set_return_value(&mut self, value: u64);

    /// Has the thread make the syscall again, as its next instruction.
    fn restart_syscall(&mut self, number: u64);

    /// Whether the guest has set the GS base. Patched syscall sites need that register to find the thread's slot.
    fn uses_gs_base(&self) -> bool;

    /// Makes the thread trap after one instruction. False if the guest has asked for that itself.
    fn enable_single_step(&mut self) -> bool;

    /// Undoes `enable_single_step`, and hides it from the guest.
    fn disable_single_step(&mut self, is_in_syscall: bool);
}

impl ArchContext for Context {
    fn at_entry(rip: u64, rsp: u64) -> Self {
        // Bit 1 of the flags is always set.
        let registers = Registers { rip, rsp, rflags: flags::INTERRUPT | 2, ..Registers::default() };
        Self { registers, ..Self::default() }
    }

    fn instruction_pointer(&self) -> u64 {
        self.registers.rip
    }

    fn set_instruction_pointer(&mut self, address: u64) {
        self.registers.rip = address;
    }

    fn stack_pointer(&self) -> u64 {
        self.registers.rsp
    }

    fn set_stack_pointer(&mut self, address: u64) {
        self.registers.rsp = address;
    }

    fn set_tls(&mut self, address: u64) {
        self.fs_base = address;
    }

    fn syscall_number(&self) -> u64 {
        self.registers.rax
    }

    fn syscall_arguments(&self) -> [u64; 6] {
        self.registers.syscall_arguments()
    }

    fn return_value(&self) -> u64 {
        self.registers.rax
    }

    fn set_return_value(&mut self, value: u64) {
        self.registers.rax = value;
    }

    fn restart_syscall(&mut self, number: u64) {
        self.registers.rax = number;
        self.registers.rip = self.registers.rip.wrapping_sub(SYSCALL_LENGTH);
    }

    fn uses_gs_base(&self) -> bool {
        self.gs_base != 0
    }

    fn enable_single_step(&mut self) -> bool {
        let was_clear = self.registers.rflags & flags::TRAP == 0;
        self.registers.rflags |= flags::TRAP;
        was_clear
    }

    fn disable_single_step(&mut self, is_in_syscall: bool) {
        self.registers.rflags &= !flags::TRAP;
        // The `syscall` instruction copies the flags to r11.
        if is_in_syscall {
            self.registers.r11 &= !flags::TRAP;
        }
    }
}

/// arch_prctl(2). `store` writes a word to the guest, at `argument`.
pub fn arch_prctl(
    context: &mut Context,
    request: u32,
    argument: u64,
    store: impl FnOnce(u64) -> SysResult<()>,
) -> SysResult<u64> {
    const GET_CPUID: u32 = 0x1011;
    const SET_CPUID: u32 = 0x1012;
    match request {
        base::SET_FS | base::SET_GS | base::GET_FS | base::GET_GS => {
            access_base(context, request, argument, store).map(|()| 0)
        }
        GET_CPUID => Ok(1),
        SET_CPUID => err(ENODEV),
        _ => Err(unsupported("this arch_prctl request", EINVAL)),
    }
}

/// The requests of `arch_prctl` that get or set the FS or GS base. A tracer can make them too.
pub fn access_base(
    context: &mut Context,
    request: u32,
    argument: u64,
    store: impl FnOnce(u64) -> SysResult<()>,
) -> SysResult<()> {
    match request {
        base::SET_FS | base::SET_GS if argument >= TASK_SIZE_MAX => return err(EPERM),
        base::SET_FS => context.fs_base = argument,
        base::SET_GS => context.gs_base = argument,
        base::GET_FS => store(context.fs_base)?,
        base::GET_GS => store(context.gs_base)?,
        _ => return err(EINVAL),
    }
    Ok(())
}
