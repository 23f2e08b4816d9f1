//! Starting the first stub, of which every other is a descendant.

use super::Image;
use crate::Backend;
use crate::host::process::Death;
use crate::layout::CHANNEL_FD;
use abi::errno::*;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The stub needs almost no stack, and a small limit fixes where the host puts its own vDSO.
const STACK_LIMIT: u64 = 256 << 10;
/// More than there are slots.
const PROCESS_LIMIT: u64 = 40_000;

/// Returns the new process's id. The caller must be the only thread.
pub fn launch(image: &Image, link: BorrowedFd<'_>, backend: Backend) -> SysResult<i32> {
    extern "C" fn start(launch: *mut libc::c_void) -> i32 {
        // SAFETY: it points to `launch` below, whose owner waits until this process has left its memory.
        let &(image, link, backend) = unsafe { &*launch.cast::<(&Image, BorrowedFd<'_>, Backend)>() };
        become_stub(image, link, backend).raw()
    }
    let mut launch = (image, link, backend);
    let mut stack = MaybeUninit::<[u128; 2048]>::uninit();
    // As with vfork: a copy of this process would cost a twentieth of the sandbox's start.
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the only thread is suspended meanwhile, so the child may do anything; and it has a stack of its own.
    let pid =
        unsafe { libc::clone(start, stack.as_mut_ptr().add(1).cast(), flags, (&raw mut launch).cast()) };
    if pid == -1 { Err(std::io::Error::last_os_error().into()) } else { Ok(pid) }
}

fn become_stub(image: &Image, link: BorrowedFd<'_>, backend: Backend) -> Errno {
    let limit = |bytes| libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    let stack_limit =
        rustix::process::getrlimit(rustix::process::Resource::Stack).maximum.unwrap_or(u64::MAX);
    let title = super::title::placeholder();
    let arguments = [title.as_ptr(), std::ptr::null()];
    // SAFETY: each pointer is to a live local, and no descriptor is used again but the two named here.
    unsafe {
        let program = libc::fcntl(image.file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 3);
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        // A limit of one byte stops even a piped core handler. With a hard limit of 0 it cannot be had.
        libc::setrlimit(libc::RLIMIT_CORE, &limit(1));
        // It fails only if the limit is lower already.
        libc::setrlimit(libc::RLIMIT_NPROC, &limit(PROCESS_LIMIT));
        let _ = program >= 0
            && libc::setrlimit(libc::RLIMIT_STACK, &limit(STACK_LIMIT.min(stack_limit))) == 0
            && libc::personality(libc::ADDR_NO_RANDOMIZE as _) >= 0
            && libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::sigprocmask(libc::SIG_SETMASK, &signals, std::ptr::null_mut()) == 0
            && libc::dup2(link.as_raw_fd(), CHANNEL_FD) >= 0
            && libc::fcntl(CHANNEL_FD, libc::F_SETFD, 0) == 0
            && libc::syscall(libc::SYS_close_range, CHANNEL_FD + 1, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) == 0
            && (backend != Backend::Ptrace || libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) == 0)
            && libc::syscall(
                libc::SYS_execveat,
                program,
                c"".as_ptr(),
                &arguments,
                &arguments[1],
                libc::AT_EMPTY_PATH,
            ) == 0;
    }
    std::io::Error::last_os_error().into()
}

/// Why a first stub that ended this way could not start. It exits with the error of the step that failed.
pub fn explain_death(death: Death, backend: Backend) -> String {
    let cause = match (death, backend) {
        (Death::Exited(libc::EBUSY), Backend::Seccomp) => {
            "another program already listens to this process's seccomp filter; use --platform ptrace".into()
        }
        // The default filters of Docker and Podman give these errors for `ADDR_NO_RANDOMIZE`.
        (Death::Exited(libc::EPERM | libc::ENOSYS), Backend::Seccomp) => {
            "a seccomp filter forbids personality: allow it, or use `--security-opt seccomp=unconfined`"
                .into()
        }
        (Death::Exited(libc::EPERM | libc::ENOSYS), Backend::Ptrace) => {
            "this host forbids ptrace or personality".into()
        }
        (Death::Exited(libc::EACCES), _) => {
            "this host forbids executing a memfd (see vm.memfd_noexec)".into()
        }
        (Death::Exited(code), _) => Errno::from_raw(code).to_string(),
        (Death::Killed(signal), _) => format!("its stub was killed by signal {signal}"),
    };
    format!("cannot start a guest process: {cause}")
}
