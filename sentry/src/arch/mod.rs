//! The Sentry's x86-64-specific code. No other module names a register.

mod context;
pub mod cpuid;
pub mod signal_frame;
pub mod user_regs;

pub use context::{ArchContext, access_base, arch_prctl};

/// `utsname.machine`
pub const MACHINE: &str = "x86_64";
/// `AT_PLATFORM`
pub const PLATFORM: &[u8] = b"x86_64\0";
pub const ELF_MACHINE: u16 = abi::elf::MACHINE_X86_64;
pub const AUDIT_ARCH: u32 = abi::raw::ptrace::AUDIT_ARCH_X86_64;
/// The end of the lower half of the address space.
pub const USER_ADDRESS_END: u64 = 1 << 47;
/// Linux leaves the last page of that half unused.
pub const TASK_SIZE_MAX: u64 = USER_ADDRESS_END - abi::memory::PAGE_SIZE;
