//! ptrace requests. Each must come from the tracing thread, and fails with `ESRCH` once the tracee is killed.

use super::check;
use abi::{errno::*, signal::SigInfo};
use zerocopy::FromZeros;

pub type TracedRegisters = libc::user_regs_struct;

const XSTATE: usize = 0x202;
/// Larger than any XSAVE area.
const XSTATE_LIMIT: usize = 16 << 10;

/// # Safety
/// `data` must be what the request expects.
unsafe fn request(request: u32, pid: i32, address: usize, data: usize) -> SysResult<()> {
    // SAFETY: the caller's promise.
    check(unsafe { libc::syscall(libc::SYS_ptrace, request, pid, address, data) }).map(drop)
}

/// Traces the tracee's children too, and kills them all if the tracer dies.
pub fn adopt(pid: i32) -> SysResult<()> {
    let options = libc::PTRACE_O_EXITKILL
        | libc::PTRACE_O_TRACESYSGOOD
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACECLONE;
    // SAFETY: the data is a value.
    unsafe { request(libc::PTRACE_SETOPTIONS, pid, 0, options as usize) }
}

/// With `emulate`, the next syscall stops the tracee and is not run.
pub fn resume(pid: i32, emulate: bool) -> SysResult<()> {
    // SAFETY: the data is a value: no signal.
    unsafe { request(if emulate { libc::PTRACE_SYSEMU } else { libc::PTRACE_CONT }, pid, 0, 0) }
}

pub fn zeroed_registers() -> TracedRegisters {
    // SAFETY: the structure is plain integers.
    unsafe { std::mem::zeroed() }
}

pub fn registers(pid: i32) -> SysResult<TracedRegisters> {
    let mut registers = zeroed_registers();
    // SAFETY: the request fills this structure.
    unsafe { request(libc::PTRACE_GETREGS, pid, 0, &raw mut registers as usize) }.map(|()| registers)
}

pub fn set_registers(pid: i32, registers: &TracedRegisters) -> SysResult<()> {
    // SAFETY: the request reads this structure.
    unsafe { request(libc::PTRACE_SETREGS, pid, 0, &raw const *registers as usize) }
}

pub fn signal_info(pid: i32) -> SysResult<SigInfo> {
    let mut info = SigInfo::new_zeroed();
    // SAFETY: the request fills a `siginfo_t`.
    unsafe { request(libc::PTRACE_GETSIGINFO, pid, 0, &raw mut info as usize) }.map(|()| info)
}

/// The child that the tracee has just made.
pub fn new_child(pid: i32) -> SysResult<i32> {
    let mut child = 0u64;
    // SAFETY: the request fills an unsigned long.
    unsafe { request(libc::PTRACE_GETEVENTMSG, pid, 0, &raw mut child as usize) }.map(|()| child as i32)
}

/// The `AUDIT_ARCH_*` of the syscall at which the tracee stands.
pub fn syscall_architecture(pid: i32) -> SysResult<u32> {
    let mut head = [0u32; 2];
    // SAFETY: the request writes no more than the size that it is given.
    unsafe { request(libc::PTRACE_GET_SYSCALL_INFO, pid, size_of_val(&head), &raw mut head as usize) }
        .map(|()| head[1])
}

pub fn xsave_area(pid: i32) -> SysResult<Vec<u8>> {
    let mut area = vec![0u8; XSTATE_LIMIT];
    let mut vector = libc::iovec { iov_base: area.as_mut_ptr().cast(), iov_len: area.len() };
    // SAFETY: the vector describes `area`.
    unsafe { request(libc::PTRACE_GETREGSET, pid, XSTATE, &raw mut vector as usize) }?;
    area.truncate(vector.iov_len);
    Ok(area)
}

pub fn set_xsave_area(pid: i32, area: &mut [u8]) -> SysResult<()> {
    let mut vector = libc::iovec { iov_base: area.as_mut_ptr().cast(), iov_len: area.len() };
    // SAFETY: the vector describes `area`.
    unsafe { request(libc::PTRACE_SETREGSET, pid, XSTATE, &raw mut vector as usize) }
}
