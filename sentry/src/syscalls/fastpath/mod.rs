//! The calls that a thread is likely to make next, and that its stub can answer with no hand-off.
//!
//! - Its ids, once it has asked for them.
//! - What programs ask about a file that they have just opened, and which signals have the default action.
//! - That a directory has no more entries.
//! - What realpath(3) asks: see `realpath`.
//! - The status of the next files of a directory: see `statahead`.
//! - Seeks and small reads, through offset delegation: see `readahead`.
//! - Yields, short sleeps and waits for private futexes, and the wakes that end them.
//! - `close` of a descriptor whose closing nobody waits for. It takes effect when any thread that has it next stops.

mod readahead;
mod realpath;
mod statahead;

use super::files::stat_of;
use crate::kernel::prelude::*;
use crate::kernel::task::DEFAULT_TIMER_SLACK;
use crate::kernel::time::Clock;
use crate::vfs::{Attributes, File, OpenDirectory};
use abi::file::{AtFlags, OpenFlags};
use abi::raw::general::{F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFD, FD_CLOEXEC};
use abi::raw::general::{FUTEX_CLOCK_REALTIME, FUTEX_WAIT_BITSET_PRIVATE};
use abi::raw::ioctl::TCGETS;
use abi::signal::{SigAction, SignalSet};
use abi::sysno::*;
use platform::Pattern::{EmptyPath, InSet, Is, Output};
use platform::{CachedReplies, CachedReply, Generation, Thread};
use zerocopy::IntoBytes;

/// What is kept of one task's recent calls, to guess its next ones.
#[derive(Default)]
pub struct History {
    pub readahead: readahead::Readahead,
    realpaths: realpath::Realpaths,
    statahead: statahead::Statahead,
    /// The last call that the Sentry served was a stat that succeeded.
    follows_stat: bool,
}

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
/// an offset delegation, so it has no `history`.
pub fn prepare_next_calls(
    task: &Task,
    thread: &Thread,
    mut history: Option<&mut History>,
    number: u32,
    arguments: &[u64; 6],
    result: SysResult<u64>,
) {
    let leaves_files_unchanged = leaves_files_unchanged(number, arguments);
    // Another task's cached replies may be about the descriptor, or about the position in a directory.
    let changes_descriptor = number == close || number == fcntl && arguments[1] as u32 == F_SETFD;
    if !leaves_files_unchanged
        || changes_descriptor && task.shares_files()
        || number == lseek && stored_file(task, arguments[0]).is_some_and(|file| file.location.is_directory())
    {
        task.kernel.platform.end_generation();
    }
    let is_stat = [stat, lstat, newfstatat].contains(&number) && result.is_ok();
    let follows_stat = history.as_mut().is_some_and(|it| std::mem::replace(&mut it.follows_stat, is_stat));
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
        (open | openat, Ok(fd)) => {
            let Some(History { readahead: read_ahead, .. }) = history else { return };
            let generation = task.kernel.platform.generation();
            let Some(file) = stored_file(task, fd) else { return };
            let Ok(attributes) = file.location.inode().attributes() else { return };
            read_ahead.after_open(task, Fd(fd as i32), &file, generation, &attributes);
            cache_file_replies(task, thread, fd as u32, &file, generation, attributes);
            if leaves_files_unchanged && task.kernel.vfs.watches.is_idle() && task.kernel.vfs.locks.is_idle()
            {
                task.files().allow_deferred_close(thread, Fd(fd as i32), &file);
            }
        }
        (read, Ok(count)) => {
            let (Some(history), Some(file)) = (history, stored_file(task, arguments[0])) else { return };
            history.readahead.after_read(task, Fd(arguments[0] as i32), &file, arguments[2], count);
        }
        (futex, _) => {
            allow_short_waits(task, thread, Some(arguments[1] as u32).filter(|_| arguments[3] != 0))
        }
        (nanosleep | clock_nanosleep | sched_yield, _) => allow_short_waits(task, thread, None),
        _ if is_stat && follows_stat => {
            let Some(history) = history else { return };
            history.statahead.after_stat(task, thread, number, arguments);
        }
        (getdents64, Ok(1..)) => cache_end_of_directory(task, thread, arguments[0] as u32),
        (readlink, Err(error @ (EINVAL | ENOENT))) => {
            let Some(history) = history else { return };
            history.realpaths.after_readlink(task, thread, arguments, error == ENOENT);
        }
        _ => return,
    }
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    if is_observed() {
        thread.disable_fast_paths();
    }
}

/// `timed` is the operation of a futex call that may have had a timeout.
fn allow_short_waits(task: &Task, thread: &Thread, timed: Option<u32>) {
    // The host gives the stub's timers the usual slack.
    let allows_slack = task.info.lock().scheduling.timer_slack() >= DEFAULT_TIMER_SLACK;
    let (Ok(memory), true) = (task.memory(), allows_slack) else { return };
    let with_time = |operation| {
        let is_realtime = operation & FUTEX_CLOCK_REALTIME != 0;
        let clock = if is_realtime { Clock::REALTIME } else { Clock::monotonic(task.kernel) };
        Some((operation, clock.now().ok()?))
    };
    let with_deadline =
        timed.filter(|operation| operation & !FUTEX_CLOCK_REALTIME == FUTEX_WAIT_BITSET_PRIVATE);
    thread.allow_short_waits(memory.id.into(), with_deadline.and_then(with_time));
}

/// A directory or a plain file, whose attributes only a call can change.
fn stored_file(task: &Task, fd: u64) -> Option<Arc<File>> {
    let file = task.files().get(Fd(fd as i32)).ok()?;
    let is_plain = file.content().is_some() || file.location.is_directory();
    (is_plain && file.location.mount().fs().is_stored()).then_some(file)
}

fn cache_file_replies(
    task: &Task,
    thread: &Thread,
    fd: u32,
    file: &File,
    generation: Generation,
    attributes: Attributes,
) {
    let by_path = [Is(fd), EmptyPath, Output, Is(AtFlags::EMPTY_PATH.bits())];
    let by_descriptor = [Is(fd), Output];
    let [is_terminal, get_flags] = [TCGETS, F_GETFL].map(|command| [Is(fd), Is(command)]);
    let set_close_on_exec = [Is(fd), Is(F_SETFD), Is(FD_CLOEXEC)];
    let mut replies = smallvec::SmallVec::<[_; 4]>::new();
    let mut add = |number, arguments, result| replies.push(CachedReply { number, arguments, result });
    add(newfstatat, &by_path[..], 0);
    add(fstat, &by_descriptor, 0);
    if file.location.is_directory() {
        // For fdopendir(3).
        add(fcntl, &get_flags, (file.flags() - OpenFlags::CLOEXEC).bits() as i32);
        if task.files().closes_on_exec(Fd(fd as i32)) == Ok(true) {
            add(fcntl, &set_close_on_exec, 0);
        }
    } else {
        add(ioctl, &is_terminal, -ENOTTY.raw());
    }
    let output = stat_of(task, attributes);
    thread.cache_replies(&CachedReplies {
        output: output.as_bytes(),
        ..CachedReplies::new(generation, &replies)
    });
}

fn cache_end_of_directory(task: &Task, thread: &Thread, fd: u32) {
    let generation = task.kernel.platform.generation();
    readahead::revoke_others_close(task, Fd(fd as i32));
    let is_at_end = |file: Arc<File>| file.downcast::<OpenDirectory>().is_some_and(|it| it.is_at_end(&file));
    // A watcher must hear of each read.
    if task.kernel.vfs.watches.is_idle() && stored_file(task, fd.into()).is_some_and(is_at_end) {
        let replies = [CachedReply { number: getdents64, arguments: &[Is(fd)], result: 0 }];
        thread.cache_replies(&CachedReplies::new(generation, &replies));
    }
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
        paths: &[],
    });
}
