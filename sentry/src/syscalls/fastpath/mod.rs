//! The calls that a thread is likely to make next, and that its stub can answer with no hand-off.
//!
//! - Its ids, once it has asked for them.
//! - What programs ask about a file that they have just opened, and which signals have the default action.
//! - Seeks and small reads, through offset delegation: see `readahead`.
//! - `close` of a descriptor whose closing nobody waits for. It takes effect when any thread that has it next stops.

mod readahead;

pub use readahead::Readahead;

use super::files::stat_of;
use crate::kernel::prelude::*;
use crate::vfs::{Attributes, File};
use abi::file::{AtFlags, OpenFlags};
use abi::raw::general::{F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFD};
use abi::raw::ioctl::TCGETS;
use abi::signal::{SigAction, SignalSet};
use abi::sysno::*;
use platform::Pattern::{EmptyPath, InSet, Is, Output};
use platform::{CachedReplies, CachedReply, Generation, Thread};
use zerocopy::IntoBytes;

/// Whether a call leaves every file, lock and existing descriptor as it was.
fn leaves_files_unchanged(number: u32, arguments: &[u64; 6]) -> bool {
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

/// Applies the closes that stubs have answered and that this stop could depend on. Call it first at each stop of a
/// thread. `call` is the number and arguments of its syscall.
pub fn apply_deferred_closes(task: &Task, call: Option<(u32, [u64; 6])>) {
    let Some(files) = task.files_with_deferred_closes() else { return };
    match call {
        // A tracer can change the syscall number.
        Some((number, arguments)) if !leaves_files_unchanged(number, &arguments) || task.is_traced() => {
            files.collect_closes(|_, _| true)
        }
        Some((number, [closed, ..])) if number == close => {
            files.collect_closes(|fd, _| fd.0 == closed as i32)
        }
        _ => files.collect_closes(|_, _| false),
    }
}

/// Sets up the stub's fast paths after each call that the Sentry has served. Code that still traps could make no use of
/// an offset delegation, so it has no `read_ahead`.
pub fn prepare_next_calls(
    task: &Task,
    thread: &Thread,
    read_ahead: Option<&mut Readahead>,
    number: u32,
    arguments: &[u64; 6],
    result: SysResult<u64>,
) {
    let leaves_files_unchanged = leaves_files_unchanged(number, arguments);
    // Another thread's cached replies may be about the descriptor.
    if !leaves_files_unchanged || number == close && task.shares_files() {
        task.kernel.platform.end_generation();
    }
    // A tracer or a filter must see every call.
    let is_observed = || !task.work_flags().is_empty() || task.kernel.config.strace;
    #[expect(non_upper_case_globals)]
    match (number, result) {
        _ if !task.kernel.platform.can_patch() || is_observed() => return,
        (getpid | gettid, Ok(id)) => thread.cache_constant_reply(number, id as i32),
        // A map of ids can be written from outside.
        (getuid | geteuid | getgid | getegid, Ok(id)) if !task.maps_ids() => {
            i32::try_from(id).into_iter().for_each(|id| thread.cache_constant_reply(number, id));
        }
        (rt_sigaction, Ok(_)) if arguments[1] == 0 => cache_signal_actions(task, thread),
        (open | openat, Ok(fd)) if leaves_files_unchanged => {
            let Some(read_ahead) = read_ahead else { return };
            let generation = task.kernel.platform.generation();
            let Some(file) = stored_file(task, fd) else { return };
            let Ok(attributes) = file.location.inode().attributes() else { return };
            read_ahead.after_open(task, Fd(fd as i32), &file, generation, &attributes);
            cache_file_replies(task, thread, fd as u32, generation, attributes);
            if task.kernel.vfs.watches.is_idle() && task.kernel.vfs.locks.is_idle() {
                task.files().allow_deferred_close(thread, Fd(fd as i32), &file);
            }
        }
        (read, Ok(count)) => {
            let (Some(read_ahead), Some(file)) = (read_ahead, stored_file(task, arguments[0])) else {
                return;
            };
            read_ahead.after_read(task, Fd(arguments[0] as i32), &file, arguments[2], count);
        }
        _ => return,
    }
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    if is_observed() {
        thread.disable_fast_paths();
    }
}

/// A directory or a plain file, whose attributes only a call can change.
fn stored_file(task: &Task, fd: u64) -> Option<Arc<File>> {
    let file = task.files().get(Fd(fd as i32)).ok()?;
    let is_plain = file.content().is_some() || file.location.is_directory();
    (is_plain && file.location.mount().fs().is_stored()).then_some(file)
}

fn cache_file_replies(task: &Task, thread: &Thread, fd: u32, generation: Generation, attributes: Attributes) {
    let replies = [
        CachedReply {
            number: newfstatat,
            arguments: &[Is(fd), EmptyPath, Output, Is(AtFlags::EMPTY_PATH.bits())],
            result: 0,
        },
        CachedReply { number: fstat, arguments: &[Is(fd), Output], result: 0 },
        CachedReply { number: ioctl, arguments: &[Is(fd), Is(TCGETS)], result: -ENOTTY.raw() },
    ];
    thread.cache_replies(&CachedReplies {
        generation,
        replies: &replies,
        output: stat_of(task, attributes).as_bytes(),
        set: 0,
    });
}

/// Before they execute a program, many libraries ask about every signal.
fn cache_signal_actions(task: &Task, thread: &Thread) {
    let state = task.process.state.lock();
    if state.threads.len() > 1 || Arc::strong_count(&state.actions) > 1 {
        return;
    }
    let arguments = [InSet, Is(0), Output, Is(size_of::<SignalSet>() as u32)];
    thread.cache_replies(&CachedReplies {
        generation: task.kernel.platform.generation(),
        replies: &[CachedReply { number: rt_sigaction, arguments: &arguments, result: 0 }],
        output: SigAction::default().as_bytes(),
        set: state.actions.untouched().0,
    });
}
