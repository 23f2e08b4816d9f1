//! The processor's state, as signal frames and ptrace lay it out.

use crate::signal::{SigInfo, SignalSet, SignalStack};

pub const USER_CODE_SEGMENT: u16 = 0x33;
pub const USER_DATA_SEGMENT: u16 = 0x2b;
/// The bytes below the stack pointer that belong to the running function.
pub const RED_ZONE: u64 = 128;

pub mod flags {
    pub const TRAP: u64 = 1 << 8;
    /// It is always set.
    pub const FIXED: u64 = 1 << 1;
    pub const INTERRUPT: u64 = 1 << 9;
    pub const DIRECTION: u64 = 1 << 10;
    pub const RESUME: u64 = 1 << 16;
    pub const ALIGNMENT_CHECK: u64 = 1 << 18;
    pub const ID: u64 = 1 << 21;
    /// The flags that `sigreturn` restores from a frame.
    pub const RESTORABLE: u64 = 0x5_0dd5;
}

crate::wire_structs! {
    /// The general registers, in the order of `struct sigcontext`.
    #[derive(Default)]
    pub struct Registers {
        pub r8: u64,
        pub r9: u64,
        pub r10: u64,
        pub r11: u64,
        pub r12: u64,
        pub r13: u64,
        pub r14: u64,
        pub r15: u64,
        pub rdi: u64,
        pub rsi: u64,
        pub rbp: u64,
        pub rbx: u64,
        pub rdx: u64,
        pub rax: u64,
        pub rcx: u64,
        pub rsp: u64,
        pub rip: u64,
        pub rflags: u64,
    }

    #[derive(Default)]
    pub struct SigContext {
        pub registers: Registers,
        pub cs: u16,
        pub gs: u16,
        pub fs: u16,
        pub ss: u16,
        pub error_code: u64,
        pub trap_number: u64,
        pub old_mask: u64,
        pub fault_address: u64,
        pub fp_state: u64,
        pub reserved: [u64; 8],
    }

    #[derive(Default)]
    pub struct UContext {
        pub flags: u64,
        pub link: u64,
        pub stack: SignalStack,
        pub machine: SigContext,
        pub mask: SignalSet,
    }

    /// What a signal handler finds at its stack pointer.
    pub struct SignalFrame {
        pub return_address: u64,
        pub context: UContext,
        pub info: SigInfo,
    }
}

impl UContext {
    /// `UC_FP_XSTATE | UC_SIGCONTEXT_SS | UC_STRICT_RESTORE_SS`
    pub const FLAGS: u64 = 0x7;
}

impl Registers {
    pub const fn syscall_arguments(&self) -> [u64; 6] {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9]
    }

    pub const fn set_syscall_arguments(&mut self, arguments: [u64; 6]) {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9] = arguments;
    }
}

/// The codes of arch_prctl(2) for the bases of FS and GS.
pub mod base {
    pub const SET_GS: u32 = 0x1001;
    pub const SET_FS: u32 = 0x1002;
    pub const GET_FS: u32 = 0x1003;
    pub const GET_GS: u32 = 0x1004;
}
