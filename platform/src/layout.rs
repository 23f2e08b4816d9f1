//! Where the stub lives in every guest process, and the memory that it shares with the Sentry.

use std::arch::asm;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

pub const PAGE: usize = 4096;

/// The stub's image: headers and the table of the zygote's startup host calls, the vDSO's tables, code, `Globals`, the
/// loader page, and a page that starts with a `ret`. It is read-only.
pub const BASE: u64 = 0x7fff_d010_0000;
pub const VDSO_OFFSET: usize = PAGE;
pub const CODE_OFFSET: usize = 2 * PAGE;
pub const GLOBALS_OFFSET: usize = 3 * PAGE;
pub const LOADER_OFFSET: usize = GLOBALS_OFFSET + size_of::<Globals>();
pub const IMAGE_SIZE: usize = LOADER_OFFSET + 2 * PAGE;
/// It ends in a `syscall` instruction whose mapping calls need no approval. A stub unmaps it before it runs guest code.
pub const LOADER_PAGE: std::ops::Range<u64> =
    BASE + LOADER_OFFSET as u64..BASE + (LOADER_OFFSET + PAGE) as u64;
/// A private page where the ptrace back end puts a `msghdr`.
pub const SCRATCH: u64 = BASE + 0xf000;
/// One `RequestBitmap` for each core. They are also the start of the shared file; the slots follow them.
pub const BITMAPS: u64 = BASE + 0x1_0000;
pub const BITMAPS_SIZE: usize = MAX_CORES * PAGE;
/// The slots of this address space's threads.
pub const SLOTS: u64 = BITMAPS + BITMAPS_SIZE as u64;
pub const SLOTS_END: u64 = SLOTS + (MAX_SLOTS * SLOT_SIZE) as u64;

/// The end of the first stack of a process whose layout is not randomised. A stub keeps one page, for its `title`.
pub const HOST_STACK_TOP: u64 = 0x7fff_ffff_f000;

pub const MAX_CPUS: usize = 1024;
pub const MAX_CORES: usize = 112;
pub const MAX_SLOTS: usize = BITMAP_WORDS * 64;
pub const SLOT_SIZE: usize = 4 * PAGE;
const BITMAP_WORDS: usize = 504;
/// How many words of a request bitmap one bit of its summary stands for.
pub const WORDS_PER_SUMMARY_BIT: usize = 8;

/// The stub's descriptors. The first is the shared file, or under ptrace the socket that brings files.
pub const CHANNEL_FD: i32 = 0;
/// The file that is being mapped.
pub const FILE_FD: i32 = 1;
/// How many follow those, for the `InheritedFds`. The host copies a table of 64 with no allocation of its own.
pub const MAX_INHERITED_FDS: usize = 62;

/// The host signal that stops a running guest.
pub const INTERRUPT_SIGNAL: i32 = libc::SIGUSR1;

/// Written by the Sentry, read by every stub. The vDSO reads the first four fields, so they never move.
#[repr(C, align(4096))]
pub struct Globals {
    /// The host vDSO's `clock_gettime`, `gettimeofday` and `time`, or 0.
    pub host_clocks: [AtomicU64; 3],
    /// By clock id: seconds, which may be negative, and nanoseconds, which are not.
    pub clock_offsets: [[AtomicU64; 2]; 8],
    /// For each host CPU, the number that guests know it by.
    pub cpu_numbers: [AtomicU16; MAX_CPUS],
    /// Unless it is 0, the vDSO's `getcpu` makes the syscall.
    pub asks_for_cpu: AtomicU8,
    /// For each core, one more than the core whose worker spins for it, or 0.
    pub spinners: [AtomicU8; MAX_CORES],
    /// For how many TSC ticks a stub spins on a request to the spinner: untaken, taken, and blocked.
    pub spin_ticks: [AtomicU32; 3],
    /// How many guests can run beside a spinner, each on a core of its own.
    pub max_guests_beside_spinner: AtomicU32,
    /// For each host CPU, the core whose worker serves it.
    pub routes: [AtomicU8; MAX_CPUS],
    /// For each syscall, two arguments to copy into the slot: see `Prefetch::encode`.
    pub prefetch: [[AtomicU32; 2]; abi::sysno::LIMIT],
    /// How many guests are not blocked. It changes often, so it lies far from what each call reads.
    pub running_guests: AtomicU32,
    /// See `Generation`. It too changes often.
    pub generation: AtomicU32,
    /// By `futex_hash`, how many private futexes have waiters in the Sentry.
    pub futex_queues: [AtomicU32; 1 << FUTEX_HASH_BITS],
}

pub const FUTEX_HASH_BITS: u32 = 10;
pub const FUTEX_HASH_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
/// The longest that a thread waits for a futex in its stub.
pub const MAX_STUB_WAIT_NANOS: u64 = 2_000_000;
/// Only the threads with the first so many slots of an address space wait in their stubs.
pub const MAX_STUB_WAITERS: usize = 256;

/// Which slots have a request for one core's worker. Any guest can write it, so it is only ever a hint.
#[repr(C, align(4096))]
pub struct RequestBitmap {
    /// The futex that the worker sleeps on.
    pub asleep: AtomicU32,
    /// Until when stubs on this core sleep for a reply, and do not yield, in units of `1 << YIELD_SHIFT` TSC ticks.
    pub no_yield_until: AtomicU32,
    pub summary: AtomicU64,
    pub words: [AtomicU64; BITMAP_WORDS],
}

/// A yield that takes this many TSC ticks has given another thread a time slice: 500 µs at 3 GHz.
pub const SLOW_YIELD_TICKS: u32 = 1_500_000;
pub const YIELD_SHIFT: u32 = 20;
/// The longest that a slow yield puts off the next, in units of `1 << YIELD_SHIFT` ticks.
pub const MAX_YIELD_DELAY: u32 = 1023;
pub const MAX_INJECTED_CALLS: usize = 10;
pub const MAX_CACHED_REPLIES: usize = 10;
/// For how many TSC ticks a cached reply is valid: 50 µs at 3 GHz. It bounds how late a change on the host is seen.
/// An unoptimised Sentry takes longer than that to prepare one.
pub const CACHED_REPLY_TICKS: u32 = if cfg!(debug_assertions) { 1_500_000 } else { 150_000 };
pub const MAX_READAHEAD: usize = PAGE;
/// The most of a string that the stub copies.
pub const MAX_TEXT: usize = 1024;
pub const DATA_SIZE: usize = 4608;
pub const CACHE_LINE: usize = 64;
/// How many cache lines at the start of a slot hold a request, and how many of its data hold a path and a `stat`.
pub const REQUEST_LINES: usize = 3;
pub const DATA_LINES: usize = 4;
pub const SIGNAL_STACK_SIZE: usize = 10 * 1024;

/// A thread's channel to the Sentry, and its host signal stack.
///
/// Moving a cache line between cores can cost as much as a syscall. So a request is the first three lines, and the line
/// that a spinning reader polls holds only what is written last.
#[repr(C, align(4096))]
pub struct Slot {
    /// `abi::registers::Registers`
    pub registers: [AtomicU64; 18],
    pub fs_base: AtomicU64,
    /// One bit for each `DeferredClose` that is unused.
    pub closable: AtomicU64,
    /// How many bytes of each argument were copied. They lie one after the other in `data`.
    pub prefetched: [AtomicU16; 2],
    /// This slot's bit in the request bitmaps.
    pub number: AtomicU32,
    pub delegation: SlotDelegation,

    /// One of `state`, and the futex that the stub sleeps on.
    pub state: AtomicU32,
    /// One of `event` in a request, one of `command` in a reply.
    pub kind: AtomicU8,
    /// Set by the Sentry before it sends `INTERRUPT_SIGNAL`.
    pub interrupt: AtomicU8,
    pub cpu: AtomicU16,
    /// The `rax` to resume with, or the result of the last injected call.
    pub result: AtomicU64,
    /// The part of `data` that holds records to copy out: an address, a length, and bytes padded to eight.
    pub writes_start: AtomicU16,
    pub writes_end: AtomicU16,
    /// How many injected calls there are, or how many succeeded.
    pub call_count: AtomicU32,
    /// What a clone's child needs before it has a slot: see `PendingClone::registers`.
    pub pending_clone: [AtomicU64; 5],

    /// Where patched code jumps to.
    pub entry: AtomicU64,
    /// This slot's own address in the guest.
    pub address: AtomicU64,
    /// The head of the host's `siginfo_t`, and the `error_code` to `fp_state` of its `SigContext`.
    pub signal: [AtomicU64; 4],
    pub fault: [AtomicU64; 5],
    pub gs_base: AtomicU64,
    /// In the first slot of an address space, a bit for each slot whose `futex.address` may be set.
    pub futex_waiters: [AtomicU64; MAX_STUB_WAITERS / 64],

    pub futex: SlotFutex,
    /// The stub may use a `DeferredClose` only while this is set.
    pub may_close: AtomicU64,
    /// How many `replies` hold, and how many of those outlast the next request.
    pub reply_count: AtomicU8,
    pub constant_count: AtomicU8,
    pub reply_output_size: AtomicU8,
    /// How many times a `pattern::ONE_OF` has matched since the Sentry last looked.
    pub reply_matches: AtomicU8,
    /// These five are the parts of a `CachedReplies`, and when it was made.
    pub reply_generation: AtomicU32,
    pub reply_time: AtomicU64,
    pub reply_set: AtomicU64,
    pub replies: [SlotReply; MAX_CACHED_REPLIES],
    pub reply_output: [AtomicU8; 168],

    /// A number, six arguments, and whether to make the call from the loader page. A stub that has not run guest code
    /// has no use for `data`, so its calls run on into that.
    pub calls: [[AtomicU64; 8]; MAX_INJECTED_CALLS],
    pub data: [AtomicU8; DATA_SIZE],
    pub signal_stack: [AtomicU8; SIGNAL_STACK_SIZE],
}

impl Slot {
    /// Starts to fetch the cache lines of a request, which would otherwise come one after the other.
    pub fn prefetch_request(&self) {
        let read = (0..REQUEST_LINES).map(|line| (&raw const *self).wrapping_byte_add(line * CACHE_LINE));
        // SAFETY: a prefetch has no effect that a program can see.
        unsafe {
            read.for_each(
                |line| asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags)),
            );
            for line in self.data.iter().step_by(CACHE_LINE).take(DATA_LINES) {
                asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
    }
}

/// See `OffsetDelegation`.
#[repr(C)]
pub struct SlotDelegation {
    pub position: AtomicU64,
    /// The offset in the file of the read-ahead buffer, which is the end of the slot's `data`.
    pub readahead_start: AtomicU64,
    /// One more than the descriptor, or 0.
    pub descriptor: AtomicU32,
    pub readahead_size: AtomicU16,
    pub readahead_ends_file: AtomicU8,
}

/// See `backend::seccomp::futex`.
#[repr(C)]
pub struct SlotFutex {
    /// The futex that the thread waits for in its stub, or one of `futex_word`. The stub sleeps on its low half.
    pub address: AtomicU64,
    /// The stub may serve a wait with a deadline if that, in nanoseconds, exceeds the TSC by more than this.
    pub deadline_margin: AtomicU64,
    /// The operation for whose clock that holds.
    pub timed_operation: AtomicU32,
    /// What stands for the address space in `futex_hash`, or 0 if the stub may not serve futexes.
    pub salt: AtomicU32,
    /// How many times the thread has slept in its stub since the Sentry last looked.
    pub sleeps: AtomicU32,
    /// The current wait will time out in the stub.
    pub is_short: AtomicU8,
}

/// No futex has such an address.
pub mod futex_word {
    pub const WOKEN: u64 = 1;
    /// The thread is to make its call again, in the Sentry.
    pub const RECALLED: u64 = 2;
    /// The thread only sleeps.
    pub const NO_FUTEX: u64 = 3;
}

/// A call and its result.
#[repr(C)]
pub struct SlotReply {
    pub number: AtomicU32,
    pub result: AtomicI32,
    /// One of `pattern` in each byte, for the first four arguments.
    pub patterns: AtomicU32,
    pub values: [AtomicU32; 4],
}

pub mod pattern {
    pub const ANY: u8 = 0;
    pub const INT: u8 = 1;
    pub const IS: u8 = 2;
    pub const WITHOUT: u8 = 3;
    pub const IN_SET: u8 = 4;
    /// The rest are pointers.
    pub const OUTPUT: u8 = 5;
    pub const EMPTY_PATH: u8 = 6;
    pub const ANCESTOR_OF: u8 = 7;
    pub const DESCENDANT_OF: u8 = 8;
    pub const ONE_OF: u8 = 9;
}

const _: () = assert!(size_of::<Slot>() == SLOT_SIZE && size_of::<RequestBitmap>() == PAGE);
const _: () = assert!(std::mem::offset_of!(Slot, signal_stack) + SIGNAL_STACK_SIZE == SLOT_SIZE);
const _: () = assert!(std::mem::offset_of!(Slot, state) == REQUEST_LINES * CACHE_LINE);
const _: () = assert!(SLOTS.is_multiple_of(SLOT_SIZE as u64) && BASE + IMAGE_SIZE as u64 <= SCRATCH);

pub mod state {
    pub const REPLY: u32 = 0;
    pub const REQUEST: u32 = 1;
    pub const TAKEN: u32 = 2;
    /// Taken, and the reply will be long in coming.
    pub const BLOCKED: u32 = 3;
    /// The bits that are clear in a reply.
    pub const PENDING: u32 = 3;
    /// Added by a stub that is about to wait on the futex.
    pub const SLEEPING: u32 = 4;
    /// A reply after which the spinner watches this word. The stub may change it to `TAKEN`, and need not notify a
    /// worker.
    pub const AWAITED: u32 = 8;
}

pub mod event {
    /// A syscall from a patched site. The stub has no signal frame.
    pub const CALL: u8 = 1;
    /// A host signal stopped the guest.
    pub const SIGNAL: u8 = 2;
    /// The stub now has a signal frame; the registers are not the guest's.
    pub const FRAME: u8 = 3;
    /// An interrupt came before the guest could be resumed, with the result in the slot.
    pub const NOT_RESUMED: u8 = 4;
    pub const DONE: u8 = 5;
    /// Like `CALL`, of a wait with a timeout, of which `MAX_STUB_WAIT_NANOS` have passed in the stub.
    pub const CALL_AFTER_WAIT: u8 = 6;
}

pub mod command {
    pub const RESUME: u8 = 1;
    pub const MAKE_FRAME: u8 = 2;
    pub const RUN_CALLS: u8 = 3;
    /// Compare and exchange the word that the first entry of `calls` names.
    pub const EXCHANGE: u8 = 4;
    /// If one fails, the guest is not resumed.
    pub const RUN_CALLS_AND_RESUME: u8 = 5;
    pub const YIELD_AND_RESUME: u8 = 6;
}

/// The end of the addresses that a guest can use.
pub const GUEST_TOP: u64 = BASE;

/// The vDSO, which is in every address space.
pub const VDSO: std::ops::Range<u64> = BASE + VDSO_OFFSET as u64..BASE + GLOBALS_OFFSET as u64;

/// Whether guest code at this address is in the host's vDSO, which ours calls. Nothing else lies above the slots.
pub fn is_in_host_vdso(address: u64) -> bool {
    address >= SLOTS_END
}

pub fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}
