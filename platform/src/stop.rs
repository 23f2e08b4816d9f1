//! A guest thread's registers, and why it has stopped.

use abi::errno::*;
use abi::registers::Registers;
use abi::signal::{SigInfo, Signal, SignalSet};

#[derive(Clone, Copy, Debug, Default)]
pub struct Context {
    pub registers: Registers,
    pub fs_base: u64,
    pub gs_base: u64,
}

#[derive(Debug)]
pub enum Stop {
    /// The number is in `rax`, and `rip` is past the instruction. `trapped` says that the site is not patched.
    Syscall {
        trapped: bool,
    },
    /// `int 0x80` or `sysenter`.
    ForeignSyscall,
    Fault(Fault),
    Interrupted,
    /// A deferred injected call has failed, and no guest code has run.
    InjectedCallFailed(Errno),
    /// The host process is dead, most likely of this signal from the host's out-of-memory killer.
    Died(Signal),
}

impl Stop {
    pub(crate) fn from_trap(architecture: u32) -> Self {
        if architecture == abi::raw::ptrace::AUDIT_ARCH_X86_64 {
            Self::Syscall { trapped: true }
        } else {
            Self::ForeignSyscall
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub signal: Signal,
    pub code: i32,
    pub address: u64,
    pub trap_number: u64,
    pub error_code: u64,
}

impl Fault {
    /// `None` for a signal that no instruction raises.
    pub(crate) fn new(info: SigInfo, trap_number: u64, error_code: u64) -> Option<Self> {
        let fault =
            Self { signal: info.signal(), code: info.code, address: info.address(), trap_number, error_code };
        SignalSet::SYNCHRONOUS.contains(fault.signal).then_some(fault)
    }
}
