//! The stub: the small program that every guest process starts as, and that stays above the guest's memory.

mod filter;
mod image;
mod launch;
pub mod title;
mod vdso;

pub use filter::is_loader_call;
pub use image::Image;
pub use launch::{explain_death, launch};
pub use vdso::host_vdso_hash;

use crate::layout::*;
use abi::registers::{Registers, UContext};
use abi::sysno;
use std::mem::offset_of;

/// How a slot is mapped.
pub const SLOT_PROTECTION: i32 = libc::PROT_READ | libc::PROT_WRITE;
pub const SLOT_FLAGS: i32 = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;

std::arch::global_asm!(
    // The order matters: the filter and the signal handler tell the parts by their addresses.
    include_str!("code/prologue.s"),
    include_str!("code/vdso.s"),
    include_str!("code/control.s"),
    include_str!("code/fast_paths.s"),
    include_str!("code/futex.s"),
    include_str!("code/copies.s"),
    include_str!("code/exchange.s"),
    include_str!("code/epilogue.s"),
    AT_SYSINFO_EHDR = const libc::AT_SYSINFO_EHDR,
    A_NUMBER = const offset_of!(SlotReply, number),
    A_PATTERNS = const offset_of!(SlotReply, patterns),
    A_RESULT = const offset_of!(SlotReply, result),
    A_SIZE = const size_of::<SlotReply>(),
    A_VALUES = const offset_of!(SlotReply, values),
    CACHED_REPLY_TICKS = const CACHED_REPLY_TICKS,
    G_GENERATION = const offset_of!(Globals, generation),
    PATTERN_EMPTY_PATH = const pattern::EMPTY_PATH,
    PATTERN_ANCESTOR_OF = const pattern::ANCESTOR_OF,
    PATTERN_IN_SET = const pattern::IN_SET,
    PATTERN_IS = const pattern::IS,
    PATTERN_ONE_OF = const pattern::ONE_OF,
    PATTERN_OUTPUT = const pattern::OUTPUT,
    R_R10 = const offset_of!(Registers, r10),
    GUEST_TOP = const BASE,
    S_DELEGATED_DESCRIPTOR = const offset_of!(Slot, delegation.descriptor),
    S_DELEGATED_POSITION = const offset_of!(Slot, delegation.position),
    S_READAHEAD_ENDS_FILE = const offset_of!(Slot, delegation.readahead_ends_file),
    S_READAHEAD_SIZE = const offset_of!(Slot, delegation.readahead_size),
    S_READAHEAD_START = const offset_of!(Slot, delegation.readahead_start),
    SEEK_CUR = const libc::SEEK_CUR,
    SYS_LSEEK = const sysno::lseek,
    SYS_PREAD = const sysno::pread64,
    SYS_READ = const sysno::read,
    SYS_CLOSE = const sysno::close,
    S_REPLIES = const offset_of!(Slot, replies),
    S_REPLY_COUNT = const offset_of!(Slot, reply_count),
    S_REPLY_GENERATION = const offset_of!(Slot, reply_generation),
    S_REPLY_MATCHES = const offset_of!(Slot, reply_matches),
    S_REPLY_OUTPUT = const offset_of!(Slot, reply_output),
    S_REPLY_OUTPUT_SIZE = const offset_of!(Slot, reply_output_size),
    S_REPLY_SET = const offset_of!(Slot, reply_set),
    S_REPLY_TIME = const offset_of!(Slot, reply_time),
    S_CLOSABLE = const offset_of!(Slot, closable),
    S_MAY_CLOSE = const offset_of!(Slot, may_close),
    S_CONSTANT_COUNT = const offset_of!(Slot, constant_count),
    AWAITED = const state::AWAITED,
    BLOCKED = const state::BLOCKED,
    PENDING = const state::PENDING,
    TAKEN = const state::TAKEN,
    G_MAX_GUESTS = const offset_of!(Globals, max_guests_beside_spinner),
    G_RUNNING_GUESTS = const offset_of!(Globals, running_guests),
    COMMAND_EXCHANGE = const command::EXCHANGE,
    COMMAND_MAKE_FRAME = const command::MAKE_FRAME,
    COMMAND_YIELD_AND_RESUME = const command::YIELD_AND_RESUME,
    SYS_SCHED_YIELD = const sysno::sched_yield,
    COMMAND_RESUME = const command::RESUME,
    CODE_OFFSET = const CODE_OFFSET,
    DATA_SIZE = const DATA_SIZE,
    BITMAPS = const BITMAPS,
    B_ASLEEP = const offset_of!(RequestBitmap, asleep),
    B_NO_YIELD_UNTIL = const offset_of!(RequestBitmap, no_yield_until),
    YIELD_SHIFT = const YIELD_SHIFT,
    SLOW_YIELD_TICKS = const SLOW_YIELD_TICKS,
    MAX_YIELD_DELAY = const MAX_YIELD_DELAY,
    B_SUMMARY = const offset_of!(RequestBitmap, summary),
    B_WORDS = const offset_of!(RequestBitmap, words),
    EFAULT = const libc::EFAULT,
    EVENT_CALL = const event::CALL,
    EVENT_DONE = const event::DONE,
    EVENT_FRAME = const event::FRAME,
    EVENT_NOT_RESUMED = const event::NOT_RESUMED,
    EVENT_SIGNAL = const event::SIGNAL,
    FUTEX_WAIT = const libc::FUTEX_WAIT,
    FUTEX_WAKE = const libc::FUTEX_WAKE,
    EAGAIN = const libc::EAGAIN,
    FUTEX_CLOCK_REALTIME = const libc::FUTEX_CLOCK_REALTIME,
    FUTEX_HASH_BITS = const FUTEX_HASH_BITS,
    FUTEX_HASH_FACTOR = const FUTEX_HASH_FACTOR,
    FUTEX_PRIVATE_FLAG = const libc::FUTEX_PRIVATE_FLAG,
    FUTEX_WAIT_BITSET = const libc::FUTEX_WAIT_BITSET,
    G_FUTEX_QUEUES = const offset_of!(Globals, futex_queues),
    MAX_STUB_WAITERS = const MAX_STUB_WAITERS,
    MAX_STUB_WAIT_NANOS = const MAX_STUB_WAIT_NANOS,
    R_R9 = const offset_of!(Registers, r9),
    SLOT_SHIFT = const SLOT_SIZE.ilog2(),
    S_DEADLINE_MARGIN = const offset_of!(Slot, futex.deadline_margin),
    S_FUTEX_ADDRESS = const offset_of!(Slot, futex.address),
    S_FUTEX_IS_SHORT = const offset_of!(Slot, futex.is_short),
    S_FUTEX_SLEEPS = const offset_of!(Slot, futex.sleeps),
    S_FUTEX_SALT = const offset_of!(Slot, futex.salt),
    S_FUTEX_WAITERS = const offset_of!(Slot, futex_waiters),
    S_TIMED_OPERATION = const offset_of!(Slot, futex.timed_operation),
    WOKEN = const futex_word::WOKEN,
    NO_FUTEX = const futex_word::NO_FUTEX,
    CLOCK_MONOTONIC = const libc::CLOCK_MONOTONIC,
    ETIMEDOUT = const libc::ETIMEDOUT,
    EVENT_CALL_AFTER_WAIT = const event::CALL_AFTER_WAIT,
    SYS_CLOCK_NANOSLEEP = const sysno::clock_nanosleep,
    SYS_NANOSLEEP = const sysno::nanosleep,
    GLOBALS_FROM_CODE = const GLOBALS_OFFSET - CODE_OFFSET,
    G_ASKS_FOR_CPU = const offset_of!(Globals, asks_for_cpu),
    SYS_GETCPU = const sysno::getcpu,
    G_CPU_NUMBERS = const offset_of!(Globals, cpu_numbers),
    G_CLOCK_OFFSETS = const offset_of!(Globals, clock_offsets),
    G_HOST_CLOCKS = const offset_of!(Globals, host_clocks),
    G_SPIN_TICKS = const offset_of!(Globals, spin_ticks),
    G_PREFETCH = const offset_of!(Globals, prefetch),
    G_ROUTES = const offset_of!(Globals, routes),
    G_SPINNERS = const offset_of!(Globals, spinners),
    INTERRUPT_SIGNAL = const INTERRUPT_SIGNAL,
    LOADER_CALL_FROM_CODE = const LOADER_OFFSET + PAGE - 2 - CODE_OFFSET,
    MAX_CPUS = const MAX_CPUS,
    MAX_TEXT = const MAX_TEXT,
    REQUEST = const state::REQUEST,
    R_R8 = const offset_of!(Registers, r8),
    R_RAX = const offset_of!(Registers, rax),
    R_RBP = const offset_of!(Registers, rbp),
    R_RBX = const offset_of!(Registers, rbx),
    R_RCX = const offset_of!(Registers, rcx),
    R_RDI = const offset_of!(Registers, rdi),
    R_RDX = const offset_of!(Registers, rdx),
    R_RFLAGS = const offset_of!(Registers, rflags),
    R_RIP = const offset_of!(Registers, rip),
    R_RSI = const offset_of!(Registers, rsi),
    R_RSP = const offset_of!(Registers, rsp),
    R_SIZE = const size_of::<Registers>(),
    STARTUP_FROM_CODE = const image::STARTUP_CALLS_OFFSET as isize - CODE_OFFSET as isize,
    SIGNAL_STACK_SIZE = const SIGNAL_STACK_SIZE,
    SIGSYS = const libc::SIGSYS,
    SLEEPING = const state::SLEEPING,
    SLOTS = const SLOTS,
    SLOT_FLAGS = const SLOT_FLAGS,
    SLOT_PROTECTION = const SLOT_PROTECTION,
    SLOT_SIZE = const SLOT_SIZE,
    COMMAND_RUN_CALLS_AND_RESUME = const command::RUN_CALLS_AND_RESUME,
    SUMMARY_SHIFT = const (64 * WORDS_PER_SUMMARY_BIT).ilog2(),
    SYSCALL_LIMIT = const sysno::LIMIT,
    SYS_CLOCK_GETTIME = const sysno::clock_gettime,
    SYS_CLONE = const sysno::clone,
    SYS_EXIT = const sysno::exit,
    SYS_FUTEX = const sysno::futex,
    SYS_GETTIMEOFDAY = const sysno::gettimeofday,
    SYS_MMAP = const sysno::mmap,
    SYS_MUNMAP = const sysno::munmap,
    SYS_RT_SIGRETURN = const sysno::rt_sigreturn,
    SYS_TIME = const sysno::time,
    S_ADDRESS = const offset_of!(Slot, address),
    S_PENDING_CLONE = const offset_of!(Slot, pending_clone),
    S_CPU = const offset_of!(Slot, cpu),
    S_DATA = const offset_of!(Slot, data),
    S_FAULT = const offset_of!(Slot, fault),
    S_FS_BASE = const offset_of!(Slot, fs_base),
    S_GS_BASE = const offset_of!(Slot, gs_base),
    S_INTERRUPT = const offset_of!(Slot, interrupt),
    S_KIND = const offset_of!(Slot, kind),
    S_NUMBER = const offset_of!(Slot, number),
    S_CALLS = const offset_of!(Slot, calls),
    S_CALL_COUNT = const offset_of!(Slot, call_count),
    S_PREFETCHED = const offset_of!(Slot, prefetched),
    S_RESULT = const offset_of!(Slot, result),
    S_SIGNAL = const offset_of!(Slot, signal),
    S_SIGNAL_STACK = const offset_of!(Slot, signal_stack),
    S_STATE = const offset_of!(Slot, state),
    S_WRITES_END = const offset_of!(Slot, writes_end),
    S_WRITES_START = const offset_of!(Slot, writes_start),
    UC_CS = const offset_of!(UContext, machine.cs),
    UC_ERROR_CODE = const offset_of!(UContext, machine.error_code),
    UC_REGISTERS = const offset_of!(UContext, machine.registers),
    UC_STACK = const offset_of!(UContext, stack),
);

macro_rules! labels {
    ($($(#[$attribute:meta])* $name:ident),*) => {
        /// The addresses of the stub's labels in a guest process.
        pub mod address {$(
            $(#[$attribute])*
            pub fn $name() -> u64 {
                unsafe extern "C" {
                    #[link_name = concat!("cloison_stub_", stringify!($name))]
                    static LABEL: u8;
                }
                super::BASE + (super::CODE_OFFSET + (&raw const LABEL).addr() - super::code().as_ptr().addr()) as u64
            }
        )*}
    };
}

labels!(
    clock_gettime,
    gettimeofday,
    time,
    getcpu,
    #[cfg(test)]
    private,
    privileged,
    boot,
    traced_call,
    traced_exchange,
    sigreturn,
    handler,
    cloned,
    entry,
    end
);

fn code() -> &'static [u8] {
    unsafe extern "C" {
        static cloison_stub_start: u8;
        static cloison_stub_end: u8;
    }
    let (start, end) = (&raw const cloison_stub_start, &raw const cloison_stub_end);
    // SAFETY: the two labels enclose the bytes of code/, which lie in a read-only section.
    unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) }
}
