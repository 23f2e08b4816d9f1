//! The seccomp user-notification listener, on which stubs' host calls wait for the approver.

use super::check;
use abi::errno::*;
use rustix::event::{PollFd, PollFlags};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

const SYNC_WAKE_UP: u64 = 1;

/// The flags with which the stub's filter is installed.
pub fn listener_flags() -> u64 {
    let preferred = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: with a null program the call can only fail: with EFAULT if it knows the flags (Linux 5.19).
    let probe =
        check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, preferred, 0) });
    if probe == Err(EFAULT) { preferred } else { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER }
}

pub struct Listener(OwnedFd);

pub struct Notification {
    id: u64,
    pub pid: i32,
    /// Just past the `syscall` instruction.
    pub address: u64,
    pub number: u32,
    pub arguments: [u64; 6],
}

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        let listener = Self(fd);
        listener.set_flags(SYNC_WAKE_UP);
        listener
    }

    /// Linux 6.6 and later can hand over on the waker's core, which is far cheaper than waking another.
    fn set_flags(&self, flags: u64) {
        // SAFETY: the argument is a value.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, flags) };
    }

    /// Like `answer`, but wakes the caller on its own core. `answer` would migrate it here, and in time every guest.
    pub fn answer_on_callers_core(&self, call: &Notification, verdict: SysResult<()>) {
        self.set_flags(0);
        self.answer(call, verdict);
        self.set_flags(SYNC_WAKE_UP);
    }

    /// Blocks. `ENOENT` means that the caller was killed or interrupted meanwhile.
    pub fn receive(&self) -> SysResult<Notification> {
        // SAFETY: the structure is plain integers, and is what this request fills.
        let received = unsafe {
            let mut received: libc::seccomp_notif = std::mem::zeroed();
            check(libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut received))?;
            received
        };
        let libc::seccomp_notif { id, pid, data, .. } = received;
        Ok(Notification {
            id,
            pid: pid as i32,
            address: data.instruction_pointer,
            number: data.nr as u32,
            arguments: data.args,
        })
    }

    /// Whether every process that had the filter has gone. `receive` then no longer blocks.
    pub fn has_no_filter_users(&self) -> bool {
        let mut polled = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::event::poll(&mut polled, Some(&Default::default())).is_ok()
            && polled[0].revents().contains(PollFlags::HUP)
    }

    /// Puts `file` on the caller's descriptor `number`. It returns once the caller has run to take it.
    pub fn give_file(&self, call: &Notification, file: BorrowedFd<'_>, number: i32) -> SysResult<()> {
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: number as u32,
            newfd_flags: 0,
        };
        // SAFETY: the structure is what this request reads.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) }).map(drop)
    }

    /// Lets the call run, or makes it fail with the given error.
    pub fn answer(&self, call: &Notification, verdict: SysResult<()>) {
        let (error, flags) = match verdict {
            Ok(()) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Err(error) => (-error.raw(), 0),
        };
        let response = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: the structure is what this request reads. It fails only if the caller is gone.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
    }
}
