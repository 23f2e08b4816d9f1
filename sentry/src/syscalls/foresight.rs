//! The calls that a thread is likely to make next, and that its stub can answer with no hand-off.
//!
//! - Its ids, once it has asked for them.
//! - What programs ask about a file that they have just opened, and which signals have the default action.
//! - `close` of a descriptor whose closing nobody waits for. It takes effect at the thread's next stop.

use super::files::stat_of;
use crate::prelude::*;
use crate::vfs::{File, Io};
use abi::file::{AtFlags, FileKind, OpenFlags};
use abi::raw::general::{F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFD, SEEK_CUR};
use abi::raw::ioctl::TCGETS;
use abi::signal::{SigAction, SignalSet};
use abi::sysno::*;
use platform::Pattern::{EmptyText, InSet, Is, Output};
use platform::{Answer, Forecast, Thread};
use zerocopy::IntoBytes;

/// Whether a call leaves every file, lock and existing descriptor as it was.
fn is_inert(number: u32, arguments: &[u64; 6]) -> bool {
    let only_reads = |flags: u64| {
        !OpenFlags::from_bits_retain(flags as u32)
            .intersects(OpenFlags::ACCESS_MODE | OpenFlags::CREAT | OpenFlags::TRUNC)
    };
    #[expect(non_upper_case_globals)]
    match number {
        open => only_reads(arguments[1]),
        openat => only_reads(arguments[2]),
        fcntl => matches!(arguments[1] as u32, F_GETFD | F_SETFD | F_GETFL | F_DUPFD_CLOEXEC),
        ioctl => arguments[1] as u32 == TCGETS,
        read | pread64 | lseek | getdents64 | fadvise64 | close => true,
        stat | lstat | fstat | newfstatat | statx | access | faccessat | readlink | readlinkat => true,
        mmap | munmap | mprotect | brk | rt_sigaction | rt_sigprocmask => true,
        _ => false,
    }
}

/// For each stop of a thread, before anything else.
pub fn catch_up(task: &Task, mut closed: u64) {
    while closed != 0 {
        let _ = task.files().close(Fd(closed.trailing_zeros() as i32));
        closed &= closed - 1;
    }
}

/// For each call that the Sentry has served.
pub fn look_ahead(task: &Task, thread: &Thread, number: u32, arguments: &[u64; 6], result: SysResult<u64>) {
    let is_inert = is_inert(number, arguments);
    if !is_inert {
        task.kernel.platform.end_era();
        thread.change_closable(|_| 0);
    }
    let bit = |fd: u64| 1u64.checked_shl(fd as u32).unwrap_or(0);
    // A tracer or a filter must see every call.
    let is_observed = || !task.hooks().is_empty() || task.kernel.config.strace;
    #[expect(non_upper_case_globals)]
    match (number, result) {
        (close, _) => return thread.change_closable(|closable| closable & !bit(arguments[0])),
        _ if !task.kernel.platform.can_patch() || is_observed() => return,
        (getpid | gettid, Ok(id)) => thread.foresee_constant(number, id as i32),
        // A map of ids can be written from outside.
        (getuid | geteuid | getgid | getegid, Ok(id)) if !task.maps_ids() => {
            i32::try_from(id).into_iter().for_each(|id| thread.foresee_constant(number, id));
        }
        (rt_sigaction, Ok(_)) if arguments[1] == 0 => foresee_actions(task, thread),
        (open | openat, Ok(fd)) if is_inert && !task.shares_files() => {
            let Some(file) = task.files().get(Fd(fd as i32)).ok().filter(|file| is_stored(file)) else {
                return;
            };
            foresee_questions(task, thread, fd as u32, &file);
            let vfs = &task.kernel.vfs;
            if vfs.watches.is_idle() && vfs.locks.is_idle() {
                thread.change_closable(|closable| closable | bit(fd));
            }
        }
        _ => return,
    }
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    if is_observed() {
        thread.withdraw_foresight();
    }
}

/// Whether it is a directory or a plain file, whose attributes only a call can change.
fn is_stored(file: &File) -> bool {
    let kind = file.location.kind();
    let is_plain = kind == FileKind::Regular && matches!(file.ops().io(), Io::Content(_));
    (is_plain || kind == FileKind::Directory) && file.location.mount().fs().is_stored()
}

fn foresee_questions(task: &Task, thread: &Thread, fd: u32, file: &File) {
    let era = task.kernel.platform.era();
    let Ok(attributes) = file.location.inode().attributes() else { return };
    let answers = [
        Answer {
            number: newfstatat,
            arguments: &[Is(fd), EmptyText, Output, Is(AtFlags::EMPTY_PATH.bits())],
            result: 0,
        },
        Answer { number: fstat, arguments: &[Is(fd), Output], result: 0 },
        Answer { number: ioctl, arguments: &[Is(fd), Is(TCGETS)], result: -ENOTTY.raw() },
        Answer { number: lseek, arguments: &[Is(fd), Is(0), Is(SEEK_CUR)], result: 0 },
    ];
    thread.foresee(&Forecast {
        era,
        answers: &answers,
        output: stat_of(task, attributes).as_bytes(),
        set: 0,
    });
}

/// Before they execute a program, many libraries ask about every signal.
fn foresee_actions(task: &Task, thread: &Thread) {
    let state = task.process.state.lock();
    if state.threads.len() > 1 || Arc::strong_count(&state.actions) > 1 {
        return;
    }
    let arguments = [InSet, Is(0), Output, Is(size_of::<SignalSet>() as u32)];
    thread.foresee(&Forecast {
        era: task.kernel.platform.era(),
        answers: &[Answer { number: rt_sigaction, arguments: &arguments, result: 0 }],
        output: SigAction::default().as_bytes(),
        set: state.actions.untouched().0,
    });
}
