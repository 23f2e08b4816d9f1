//! Detaches a process for an engine to reap, and sets up its pid file, its terminal and its descriptors.

use super::logger;
use crate::failure::Failure;
use anyhow::{Context, Result, anyhow, ensure};
use client::protocol::WindowSize;
use gofer::wire;
use rustix::fs::{FileType, OFlags};
use rustix::process::{Pid, WaitOptions};
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions, Winsize};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

const FIRST_PRESERVED: RawFd = 3;
/// The standard streams travel in the same message.
const MAX_PRESERVED: usize = wire::MAX_DESCRIPTORS - FIRST_PRESERVED as usize;

/// Lets a detached process tell its parent that it is ready, so that the parent exits. The default has no parent.
#[derive(Default)]
pub struct Readiness(Option<OwnedFd>);

impl Readiness {
    pub fn announce(&mut self) -> Result<()> {
        let tell = |parent| wire::send(parent, &Ok::<(), Failure>(()), &[]);
        self.0.take().map_or(Ok(()), tell).context("the caller has gone")
    }
}

/// Runs `work`, which returns an exit status, in a child with a session of its own. Returns when the child announces
/// that it is ready, or with its error if it fails before that. No other thread may be running.
pub fn detach(preserved: usize, work: impl FnOnce(&mut Readiness) -> Result<u8>) -> Result<Pid> {
    let (own_end, far_end) = wire::pair()?;
    // SAFETY: with one thread, no lock is held in the copy.
    let child = match unsafe { libc::fork() } {
        -1 => return Err(std::io::Error::last_os_error()).context("cannot start a process"),
        pid => Pid::from_raw(pid),
    };
    let Some(child) = child else {
        drop(own_end);
        let mut readiness = Readiness(Some(far_end));
        let outcome = detach_from_caller(preserved).and_then(|()| work(&mut readiness));
        crate::jail::process::exit(outcome.unwrap_or_else(|error| {
            let Some(parent) = &readiness.0 else { return logger::fail(error) };
            // This fails only if the parent has exited, and then there is nobody to tell.
            let _ = wire::send(parent, &Err::<(), _>(Failure::from(error)), &[]);
            crate::failure::OWN_FAILURE
        }))
    };
    drop(far_end);
    let error = match wire::receive::<Result<(), Failure>>(&own_end) {
        Ok((Ok(()), _)) => return Ok(child),
        Ok((Err(failure), _)) => failure.into(),
        Err(_) => anyhow!("the supervisor was killed: is the limit on memory too low?"),
    };
    rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()))?;
    Err(error)
}

/// Whether a descriptor is open and came from the caller. All of our own are close-on-exec.
fn is_inherited(fd: RawFd) -> bool {
    // SAFETY: this only reads flags, and fails for a descriptor that is not open.
    unsafe { libc::fcntl(fd, libc::F_GETFD) == 0 }
}

/// Starts a new session and closes the inherited descriptors, since an engine may wait for end of file on one that it
/// leaked.
fn detach_from_caller(preserved: usize) -> Result<()> {
    rustix::process::setsid()?;
    let open = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for fd in open.collect::<Vec<RawFd>>() {
        if fd >= FIRST_PRESERVED + preserved as RawFd && is_inherited(fd) {
            // SAFETY: nothing in this program owns an inherited descriptor.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

/// Replaces the standard streams with /dev/null, since the caller may wait for end of file on them. A regular file is
/// kept if there is a command to use it.
pub fn release_streams(has_command: bool) -> Result<()> {
    use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    let is_file = |fd| {
        has_command && rustix::fs::fstat(fd).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file())
    };
    (!is_file(stdin())).then(|| dup2_stdin(&null)).transpose()?;
    (!is_file(stdout())).then(|| dup2_stdout(&null)).transpose()?;
    (!is_file(stderr())).then(|| dup2_stderr(&null)).transpose()?;
    Ok(())
}

/// The caller's first `count` descriptors after the standard streams.
pub fn preserved(count: usize) -> Result<Vec<BorrowedFd<'static>>> {
    ensure!(count <= MAX_PRESERVED, "--preserve-fds can be at most {MAX_PRESERVED}");
    let borrow = |fd| {
        ensure!(is_inherited(fd), "cannot preserve descriptor {fd}: it is not open");
        // SAFETY: it is open, and nothing closes it.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) })
    };
    (FIRST_PRESERVED..).take(count).map(borrow).collect()
}

/// Makes a new terminal this process's own and its standard streams, and sends its master to the engine. It is raw,
/// since it is only relayed to the guest's. A resize then reaches this process as SIGWINCH.
pub fn open_console(socket: &Path, size: WindowSize) -> Result<()> {
    let open = || {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        let mut mode = termios::tcgetattr(&slave)?;
        mode.make_raw();
        termios::tcsetattr(&slave, OptionalActions::Now, &mode)?;
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        termios::tcsetwinsize(&slave, size)?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        rustix::fs::fcntl_setfl(&slave, OFlags::empty())?;
        rustix::stdio::dup2_stdin(&slave)?;
        rustix::stdio::dup2_stdout(&slave)?;
        rustix::stdio::dup2_stderr(&slave)?;
        wire::send_bytes(UnixStream::connect(socket)?.as_fd(), b"/dev/ptmx", &[master.as_fd()])?;
        anyhow::Ok(())
    };
    open().with_context(|| format!("cannot send a terminal to {}", socket.display()))
}

/// Writes the pid file atomically.
pub fn write_pid_file(path: &Path, pid: Pid) -> Result<()> {
    let temporary = path.with_file_name(format!(".cloison-{pid}"));
    std::fs::write(&temporary, pid.to_string())
        .and_then(|()| std::fs::rename(&temporary, path))
        .inspect_err(|_| _ = std::fs::remove_file(&temporary))
        .with_context(|| format!("cannot write {}", path.display()))
}
