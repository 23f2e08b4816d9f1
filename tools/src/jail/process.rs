//! Starts a process that is PID 1 of a new PID namespace, and inherits only the descriptors that it is given.

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

unsafe extern "C" {
    static environ: *const *mut libc::c_char;
}

/// A child process. Dropping it kills the process, and does not wait for it.
pub struct Process {
    pid: Pid,
    reaped: bool,
}

/// The descriptors that a new process keeps.
pub struct Inheritance<'a> {
    /// Becomes its standard input, output and error.
    pub log: BorrowedFd<'a>,
    pub descriptors: &'a [BorrowedFd<'a>],
}

impl Process {
    /// Runs `main`, which returns an exit status, in a copy of this process. No other thread may be running.
    /// `main` must use no descriptor but those in `inheritance`.
    pub fn start(
        new_user_namespace: bool,
        inheritance: Inheritance<'_>,
        main: impl FnOnce() -> u8,
    ) -> Result<Self> {
        let namespaces = libc::CLONE_NEWPID | if new_user_namespace { libc::CLONE_NEWUSER } else { 0 };
        Self::clone(namespaces, inheritance, main)
            .context("cannot make user and PID namespaces (see `cloison doctor`)")
    }

    /// Like `start`, but with no new namespace.
    pub fn start_unconfined(inheritance: Inheritance<'_>, main: impl FnOnce() -> u8) -> Result<Self> {
        Self::clone(0, inheritance, main).context("cannot start a process")
    }

    fn clone(namespaces: i32, inheritance: Inheritance<'_>, main: impl FnOnce() -> u8) -> Result<Self> {
        // SAFETY: without a new stack this is a fork, and with one thread no lock is held in the copy.
        match unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD | namespaces, 0, 0, 0, 0) } {
            0 => exit(drop_inherited_state(&inheritance).map_or_else(
                |error| {
                    log::error!("cannot close the caller's descriptors: {error}");
                    crate::failure::OWN_FAILURE
                },
                |()| main(),
            )),
            -1 => Err(std::io::Error::last_os_error().into()),
            pid => Ok(Self { pid: Pid::from_raw(pid as i32).context("no process id")?, reaped: false }),
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn kill(&self) {
        if !self.reaped {
            // This cannot fail for a child that has not been reaped.
            let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        }
    }

    /// Reaps the process. Every other process of its PID namespace is gone by then.
    pub fn wait(&mut self) -> Result<WaitStatus> {
        let outcome =
            rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(self.pid), WaitOptions::empty()));
        self.reaped = true;
        Ok(outcome?.context("no exit status")?.1)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs `work` in a copy of this process, so that nothing of what it reads stays in this one's memory. No other thread
/// may be running.
pub fn run_in_child<T: serde::Serialize + serde::de::DeserializeOwned>(
    work: impl FnOnce() -> T,
) -> Result<T> {
    let (own_end, far_end) = gofer::wire::pair()?;
    // SAFETY: with one thread, no lock is held in the copy.
    let child = match unsafe { libc::fork() } {
        0 => exit(gofer::wire::send(&far_end, &work(), &[]).is_err().into()),
        -1 => return Err(std::io::Error::last_os_error()).context("cannot start a process"),
        pid => Pid::from_raw(pid),
    };
    drop(far_end);
    let outcome = gofer::wire::receive(&own_end);
    // The wait fails only if the caller ignores SIGCHLD, and then the host has reaped the child.
    let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(child, WaitOptions::empty()));
    Ok(outcome.context("a process of cloison's ended without its result")?.0)
}

/// Like `run_in_child`, but the copy keeps only these descriptors, and can make only the calls of an allow-list.
pub fn run_with_filter<T: serde::Serialize + serde::de::DeserializeOwned>(
    allowed: &[&[super::seccomp::Rule]],
    descriptors: &[BorrowedFd<'_>],
    work: impl FnOnce() -> T,
) -> Result<T> {
    let ((own_end, far_end), null) = (gofer::wire::pair()?, std::fs::File::create("/dev/null")?);
    let inheritance =
        Inheritance { log: null.as_fd(), descriptors: &[descriptors, &[far_end.as_fd()]].concat() };
    let mut process = Process::start(true, inheritance, || {
        let confined = rustix::thread::set_no_new_privs(true).map_err(Into::into);
        let confined = confined.and_then(|()| super::seccomp::install_filter(allowed));
        let outcome = confined.map(|()| work()).map_err(crate::failure::Failure::from);
        gofer::wire::send(&far_end, &outcome, &[]).is_err().into()
    })?;
    drop(far_end);
    let outcome = gofer::wire::receive::<Result<T, crate::failure::Failure>>(&own_end);
    process.kill();
    // The wait fails only if the caller ignores SIGCHLD, and then the host has reaped the child.
    let _ = process.wait();
    let outcome = outcome.context("a jailed process ended without its result")?.0;
    outcome.map_err(|failure| anyhow::anyhow!(failure.message))
}

/// Runs `serve` in a copy of this process, and returns the other end of its socket. No other thread may be running.
pub fn serve_in_child(serve: fn(std::os::fd::OwnedFd)) -> Result<std::os::fd::OwnedFd> {
    let (own_end, far_end) = gofer::wire::pair()?;
    // SAFETY: with one thread, no lock is held in the copy.
    match unsafe { libc::fork() } {
        0 => {
            drop(own_end);
            serve(far_end);
            exit(0)
        }
        -1 => Err(std::io::Error::last_os_error()).context("cannot start a process"),
        _ => Ok(own_end),
    }
}

/// Gives the host back the pages that setting up has left unused in the heap and the stack. The process, and any child,
/// would otherwise keep them for life. Only the first thread may call it.
#[inline(never)]
pub fn trim_memory() {
    use abi::memory::{PAGE_SIZE, page_down};
    const DEPTH: u64 = 64 << 10;
    let here = 0u8;
    // SAFETY: no frame is a page below this one, and the first thread's stack, or the gap that guards it, reaches much
    // further. `malloc_trim` has no precondition.
    unsafe {
        libc::malloc_trim(0);
        libc::madvise(
            (page_down(&raw const here as u64) - PAGE_SIZE - DEPTH) as _,
            DEPTH as usize,
            libc::MADV_DONTNEED,
        );
    }
}

/// Ends the process at once, with no destructor or exit handler run.
pub fn exit(status: u8) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(status.into()) }
}

/// Sets `PR_SET_PDEATHSIG`, which a change of user clears. Only the parent holds the other end of `socket`, so a
/// hang-up there shows that the parent has died already.
pub fn die_with_parent(socket: BorrowedFd<'_>) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let hung_up =
        rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default()))?;
    anyhow::ensure!(hung_up == 0, "the supervisor has gone");
    Ok(())
}

/// Drops the parent's descriptors, environment, signal mask and process group.
fn drop_inherited_state(inheritance: &Inheritance<'_>) -> Result<()> {
    crate::messages::set_jailed();
    rustix::stdio::dup2_stdin(inheritance.log)?;
    rustix::stdio::dup2_stdout(inheritance.log)?;
    rustix::stdio::dup2_stderr(inheritance.log)?;
    let mut kept: Vec<u32> = inheritance.descriptors.iter().map(|fd| fd.as_raw_fd() as u32).collect();
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([u32::MAX]) {
        // SAFETY: the owners of these descriptors are in frames that this process never returns to.
        if next > first && unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) } != 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        first = next.saturating_add(1);
    }
    // SAFETY: there is one thread, and `environ` is a null-terminated array of writable C strings.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            libc::explicit_bzero((*entry).cast(), libc::strlen(*entry));
            entry = entry.add(1);
        }
        libc::clearenv();
    }
    crate::host::signals::unblock_all();
    // A process group of its own keeps ^C and ^Z at the caller's terminal from reaching this process.
    Ok(rustix::process::setpgid(None, None)?)
}
