//! Calls on the Sentry's children, the stubs, and on its own threads.

use super::{check, headroom};
use abi::errno::*;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    Exited(i32),
    Killed(i32),
}

pub enum Change {
    Died(Death),
    /// A ptrace stop, with its signal and its `PTRACE_EVENT_*`.
    Stopped {
        signal: i32,
        event: i32,
    },
}

/// The next change in `pid`, or in any child for -1. `None` if there is none and `block` is false.
pub fn wait(pid: i32, block: bool) -> Option<(i32, Change)> {
    let mut status = 0;
    let options = libc::__WALL | if block { 0 } else { libc::WNOHANG };
    // SAFETY: `status` is a live local.
    let pid = unsafe { libc::wait4(pid, &mut status, options, std::ptr::null_mut()) };
    let change = if libc::WIFSTOPPED(status) {
        Change::Stopped { signal: libc::WSTOPSIG(status), event: status >> 16 }
    } else if libc::WIFSIGNALED(status) {
        Change::Died(Death::Killed(libc::WTERMSIG(status)))
    } else {
        Change::Died(Death::Exited(libc::WEXITSTATUS(status)))
    };
    (pid > 0).then_some((pid, change))
}

/// False if there is no such process.
pub fn kill(pid: i32, signal: i32) -> bool {
    // SAFETY: no memory is involved.
    pid > 0 && unsafe { libc::kill(pid, signal) } == 0
}

/// Copies as much as is readable, and returns how much that was.
pub fn read_memory(pid: i32, address: u64, bytes: &mut [u8]) -> usize {
    headroom::copy_within(bytes.len(), |part| {
        let remote = libc::iovec { iov_base: (address + part.start as u64) as _, iov_len: part.len() };
        let local = libc::iovec { iov_base: bytes[part].as_mut_ptr().cast(), ..remote };
        // SAFETY: `local` describes a part of `bytes`.
        unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) }.max(0) as usize
    })
}

/// Copies as much as is writable, and returns how much that was.
pub fn write_memory(pid: i32, address: u64, bytes: &[u8]) -> usize {
    headroom::copy_within(bytes.len(), |part| {
        let remote = libc::iovec { iov_base: (address + part.start as u64) as _, iov_len: part.len() };
        let local = libc::iovec { iov_base: bytes[part].as_ptr().cast_mut().cast(), ..remote };
        // SAFETY: `local` describes a part of `bytes`, which is only read.
        unsafe { libc::process_vm_writev(pid, &local, 1, &remote, 1, 0) }.max(0) as usize
    })
}

#[derive(Clone, Copy)]
pub enum CpuClock {
    /// User and system time, sampled at each tick.
    SampledTotal = 0,
    SampledUser = 1,
    Exact = 2,
}

pub fn cpu_time(pid: i32, clock: CpuClock) -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a live local.
    let read = pid > 0 && unsafe { libc::clock_gettime(!pid << 3 | clock as i32, &mut time) } == 0;
    read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Blocks `SIGCHLD` in this thread and those that it starts, and returns a signalfd for it.
pub fn child_signals() -> SysResult<OwnedFd> {
    // SAFETY: the set is a live local, and the new descriptor has no other owner.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        check(libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut()))?;
        let fd = check(libc::signalfd(-1, &signals, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC))?;
        Ok(OwnedFd::from_raw_fd(fd as i32))
    }
}

/// Asks for the shortest time slice, with which a waking thread preempts others (Linux 6.12 and later).
pub fn prefer_low_latency() {
    const KEEP_POLICY: u64 = 0x8;
    const SLICE_NANOS: u64 = 100_000;
    // SAFETY: the structure is plain integers, and is live during the call.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        attributes.size = size_of::<libc::sched_attr>() as u32;
        attributes.sched_flags = KEEP_POLICY;
        attributes.sched_nice = *NICENESS;
        attributes.sched_runtime = SLICE_NANOS;
        libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
    }
}

/// What the Sentry was started with. It must be forced before the Sentry's seccomp filter is installed.
pub static NICENESS: std::sync::LazyLock<i32> =
    std::sync::LazyLock::new(|| rustix::process::getpriority_process(None).unwrap_or(0));
