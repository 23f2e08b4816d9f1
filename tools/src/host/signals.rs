//! Intercepts this process's signals with a signalfd, so that they can be forwarded to a guest process.

use anyhow::{Context, Result};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

/// Signals that are never forwarded, since they concern this process. The host uses SIGTTIN and SIGTTOU to keep a
/// background job off its terminal.
const OWN: [i32; 10] = [
    libc::SIGCHLD,
    libc::SIGPIPE,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGXFSZ,
];

pub struct Signals(OwnedFd);

pub struct Received {
    pub number: i32,
    /// The terminal sent the signal to the whole process group, for a key or a hang-up.
    pub from_terminal: bool,
}

fn set_of(signals: impl Iterator<Item = i32>) -> libc::sigset_t {
    // SAFETY: all zeroes is the empty set, and `sigaddset` checks the number.
    unsafe {
        let mut set = std::mem::zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn change_mask(how: i32, set: &libc::sigset_t) {
    // SAFETY: the set is valid, and the old mask is not asked for.
    unsafe { libc::pthread_sigmask(how, set, std::ptr::null_mut()) };
}

pub fn unblock_all() {
    change_mask(libc::SIG_SETMASK, &set_of(std::iter::empty()));
}

/// Makes this thread's reads of a terminal fail while the job is in the background, instead of stopping it.
pub fn never_stop_for_input() {
    change_mask(libc::SIG_BLOCK, &set_of([libc::SIGTTIN].into_iter()));
}

/// Stops this process, or its group, with SIGTSTP as ^Z would. Returns false if it was not stopped, which happens in an
/// orphaned process group. SIGTSTP must be intercepted.
pub fn stop_as_job(with_group: bool) -> bool {
    let stop = set_of([libc::SIGTSTP].into_iter());
    // SAFETY: `kill` takes only numbers. This process is among those that it signals, so it cannot fail.
    unsafe { libc::kill(if with_group { 0 } else { libc::getpid() }, libc::SIGTSTP) };
    change_mask(libc::SIG_UNBLOCK, &stop);
    change_mask(libc::SIG_BLOCK, &stop);
    let mut pending = set_of(std::iter::empty());
    // SAFETY: the set is valid.
    unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGCONT) == 1 }
}

/// The ids of our process group and our session. One whose leader is outside our PID namespace is 0, which rustix's
/// `Pid` cannot hold.
pub fn group_and_session() -> (i32, i32) {
    // SAFETY: both take only numbers.
    unsafe { (libc::getpgrp(), libc::getsid(0)) }
}

/// Whether the caller ignores the signal, as nohup does. A command run directly would then ignore it too.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: with no new action, `sigaction` only fills in the old one, for which zeroes are valid.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Signals {
    /// Blocks the signals and opens a signalfd. Call it before starting any thread or process, so that they inherit the
    /// mask.
    pub fn intercept() -> Result<Self> {
        let is_declined =
            |signal| matches!(signal, libc::SIGHUP | libc::SIGINT | libc::SIGQUIT) && is_ignored(signal);
        let set =
            set_of((1..=libc::SIGRTMAX()).filter(|signal| !OWN.contains(signal) && !is_declined(*signal)));
        change_mask(libc::SIG_BLOCK, &set);
        // SAFETY: neither disposition runs any code. The new descriptor, if there is one, has no other owner.
        unsafe {
            // If SIGCHLD were ignored, the host would discard our children's exit statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            // A write past `RLIMIT_FSIZE` must fail with EFBIG, and not kill the supervisor.
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(std::io::Error::last_os_error()).context("cannot intercept signals"),
                fd => Ok(Self(OwnedFd::from_raw_fd(fd))),
            }
        }
    }

    pub fn next(&self) -> Option<Received> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut info).ok()?;
        let field = |offset: usize| Some(i32::from_ne_bytes(*info[offset..].first_chunk()?));
        let number = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_signo))?;
        let code = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_code))?;
        Some(Received { number, from_terminal: code == libc::SI_KERNEL })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
