//! The stub as an executable in a memfd, with the table of host calls that the zygote makes at startup.

use super::{SLOT_FLAGS, SLOT_PROTECTION, address, filter, vdso};
use crate::Backend;
use crate::host::{SharedMemory, memfd, notify};
use crate::layout::*;
use abi::elf::{self, FileHeader, ProgramHeader};
use abi::signal::{ActionFlags, SigAction, Signal, SignalSet};
use abi::{errno::*, sysno};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

const ACTION_OFFSET: usize = 0x100;
const PROGRAM_OFFSET: usize = 0x140;
pub const STARTUP_CALLS_OFFSET: usize = 0x180;
const FILTER_OFFSET: usize = 0x600;
/// The `ret` is on the next page, so that the loader page can unmap itself.
const SYSCALL_AND_RETURN: [u8; 3] = [0x0f, 0x05, 0xc3];
const UNUSED_STACK: std::ops::Range<u64> = 0x7fff_ff00_0000..HOST_STACK_TOP - PAGE as u64;

pub struct Image {
    pub(super) file: OwnedFd,
    pub globals: &'static Globals,
}

impl Image {
    pub fn new(backend: Backend, bitmap_count: usize, has_loader_page: bool) -> SysResult<Self> {
        let file = memfd(c"cloison-stub", IMAGE_SIZE as u64, true)?;
        let memory = SharedMemory::map(&file, IMAGE_SIZE)?.leak();
        let filter = filter::build(backend, has_loader_page);
        let calls = startup_calls(backend, (bitmap_count * PAGE) as u64);
        assert!(STARTUP_CALLS_OFFSET + calls.as_bytes().len() <= FILTER_OFFSET);
        assert!(FILTER_OFFSET + filter.as_bytes().len() <= VDSO_OFFSET && super::code().len() <= PAGE);

        let header = FileHeader::new(elf::EXECUTABLE, address::boot(), 2);
        let stack =
            ProgramHeader { kind: elf::GNU_STACK, flags: elf::READ | elf::WRITE, ..Default::default() };
        memory.write(0, header.as_bytes());
        memory
            .write(size_of::<FileHeader>(), [ProgramHeader::code(BASE, IMAGE_SIZE as u64), stack].as_bytes());
        memory.write(ACTION_OFFSET, signal_action().as_bytes());
        memory.write(PROGRAM_OFFSET, [filter.len() as u64, BASE + FILTER_OFFSET as u64].as_bytes());
        memory.write(STARTUP_CALLS_OFFSET, calls.as_bytes());
        memory.write(FILTER_OFFSET, filter.as_bytes());
        memory.write(VDSO_OFFSET, &vdso::tables());
        memory.write(CODE_OFFSET, super::code());
        if has_loader_page {
            memory.write(LOADER_OFFSET + PAGE - 2, &SYSCALL_AND_RETURN);
        }
        Ok(Self { file, globals: memory.view(GLOBALS_OFFSET) })
    }

    /// Lets our vDSO read the clocks through the host's, which a stub has at `base`.
    pub fn use_host_clocks(&self, base: u64) -> Result<(), String> {
        if base == 0 {
            return Ok(());
        }
        if base < SLOTS_END {
            return Err("this host uses the legacy memory layout; set vm.legacy_va_layout to 0".into());
        }
        for (function, offset) in self.globals.host_clocks.iter().zip(vdso::host_clock_offsets()) {
            function.store(offset.map_or(0, |offset| base + offset), Relaxed);
        }
        Ok(())
    }
}

fn signal_action() -> SigAction {
    use ActionFlags as Flags;
    SigAction {
        handler: address::handler(),
        flags: (Flags::SIGINFO | Flags::ONSTACK | Flags::RESTORER | Flags::RESTART | Flags::NODEFER).bits(),
        restorer: address::sigreturn(),
        // The handler copies to and from the guest, and recovers if that faults.
        mask: !SignalSet::of(&[Signal::SEGV, Signal::BUS]),
    }
}

/// The host calls that the zygote makes at startup, as rows of a number and six arguments. The last row's number says
/// which back end takes over.
fn startup_calls(backend: Backend, bitmaps_size: u64) -> Vec<[u64; 7]> {
    let mut calls = Vec::new();
    let mut step = |number: u32, [a, b, c, d, e, f]: [u64; 6]| calls.push([number.into(), a, b, c, d, e, f]);
    let (read_write, link) = (SLOT_PROTECTION as u64, CHANNEL_FD as u64);
    let mut filter_flags = 0;
    match backend {
        Backend::Seccomp => {
            let faults = Signal::all().filter(|signal| SignalSet::SYNCHRONOUS.contains(*signal));
            for signal in faults.map(Signal::number).chain([INTERRUPT_SIGNAL]) {
                step(sysno::rt_sigaction, [signal as u64, BASE + ACTION_OFFSET as u64, 0, 8, 0, 0]);
            }
            let shared = (libc::MAP_SHARED | libc::MAP_FIXED_NOREPLACE) as u64;
            step(sysno::mmap, [BITMAPS, bitmaps_size, read_write, shared, link, 0]);
            step(sysno::mmap, [SLOTS, SLOT_SIZE as u64, read_write, SLOT_FLAGS as u64, link, bitmaps_size]);
            filter_flags = notify::listener_flags();
        }
        Backend::Ptrace => {
            let private = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
            step(sysno::mmap, [SCRATCH, PAGE as u64, read_write, private, u64::MAX, 0]);
        }
    }
    step(sysno::munmap, [UNUSED_STACK.start, UNUSED_STACK.end - UNUSED_STACK.start, 0, 0, 0, 0]);
    let install = libc::SECCOMP_SET_MODE_FILTER.into();
    step(sysno::seccomp, [install, filter_flags, BASE + PROGRAM_OFFSET as u64, 0, 0, 0]);
    calls.push([if backend == Backend::Ptrace { -1i64 } else { -2 } as u64; 7]);
    calls
}
