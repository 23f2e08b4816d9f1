//! The restart block: the state that an interrupted syscall saves, so that its restart continues where it stopped.

use crate::checkpoint::{Deserialize, Epoch, Saver, Serialize, nanoseconds};
use abi::errno::*;
use platform::runtime::Instant;
use platform::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// Linux's `restart_block`. After a signal a call keeps only its deadline, as there. The freezer must not be noticed, so
/// a call that it unwinds also keeps its progress. Only its own task uses it.
#[derive(Default)]
pub struct RestartBlock {
    deadline: Mutex<Deadline>,
    is_unwound: AtomicBool,
    progress: AtomicUsize,
    messages: AtomicUsize,
}

#[derive(Default)]
struct Deadline {
    last: Option<Due>,
    /// The current syscall is the restart of the one that set it.
    is_kept: bool,
}

#[derive(Clone, Copy)]
enum Due {
    Monotonic(Instant),
    Cpu(Duration),
}

#[derive(Serialize, Deserialize)]
pub struct RestartRecord {
    deadline: Option<i64>,
    /// In nanoseconds on a CPU clock.
    cpu_deadline: Option<u64>,
    keeps_deadline: bool,
    progress: u32,
    messages: u32,
}

impl RestartBlock {
    pub fn save(&self, saver: &Saver) -> RestartRecord {
        let Deadline { last, is_kept } = *self.deadline.lock();
        RestartRecord {
            deadline: if let Some(Due::Monotonic(due)) = last { Some(saver.instant(due)) } else { None },
            cpu_deadline: if let Some(Due::Cpu(due)) = last { Some(nanoseconds(due)) } else { None },
            keeps_deadline: is_kept,
            progress: self.progress() as u32,
            messages: self.messages() as u32,
        }
    }

    pub fn restore(&self, record: RestartRecord, epoch: Epoch) {
        let cpu = record.cpu_deadline.map(|due| Due::Cpu(Duration::from_nanos(due)));
        let last = record.deadline.map(|due| Due::Monotonic(epoch.instant(due))).or(cpu);
        *self.deadline.lock() = Deadline { last, is_kept: record.keeps_deadline };
        self.set_progress(record.progress as usize);
        self.set_messages(record.messages as usize);
    }

    /// `timeout` from now; or, in a restarted call, the deadline that it had.
    pub fn deadline_after(&self, timeout: Duration) -> Instant {
        let new = Instant::after(timeout);
        if let Due::Monotonic(due) = self.kept_or(Due::Monotonic(new)) { due } else { new }
    }

    /// Likewise, for a time on a CPU clock.
    pub fn cpu_deadline_or(&self, new: Duration) -> Duration {
        if let Due::Cpu(due) = self.kept_or(Due::Cpu(new)) { due } else { new }
    }

    fn kept_or(&self, new: Due) -> Due {
        let mut deadline = self.deadline.lock();
        let kept = deadline.last.filter(|_| std::mem::take(&mut deadline.is_kept));
        *deadline.last.insert(kept.unwrap_or(new))
    }

    /// Says whether the next syscall is a restart that keeps its deadline.
    pub fn keep_deadline(&self, keep: bool) {
        self.deadline.lock().is_kept = keep;
    }

    /// Whether the freezer has ended a wait of the current call. If the call now fails with `EINTR` or a restart code,
    /// its handler is called again after the thaw, and the guest sees only the second result.
    pub fn is_unwound(&self) -> bool {
        self.is_unwound.load(Relaxed)
    }

    pub fn set_unwound(&self) {
        self.is_unwound.store(true, Relaxed);
    }

    /// How many bytes or events the call had transferred when it was unwound. It must skip them.
    pub fn progress(&self) -> usize {
        self.progress.load(Relaxed)
    }

    pub fn set_progress(&self, count: usize) {
        self.progress.store(count, Relaxed);
    }

    /// The result of a transfer that has skipped `progress`: the whole count, or a restart code if it is unwound again.
    pub fn add_progress(&self, result: SysResult<usize>) -> SysResult<usize> {
        let earlier = self.progress();
        let total = earlier + result.unwrap_or(0);
        if self.is_unwound() {
            self.set_progress(total);
            return err(ERESTARTSYS);
        }
        self.set_progress(0);
        if earlier > 0 { Ok(total) } else { result }
    }

    /// How many messages sendmmsg(2) or recvmmsg(2) had transferred when it was unwound, or requests io_submit(2).
    pub fn messages(&self) -> usize {
        self.messages.load(Relaxed)
    }

    pub fn set_messages(&self, count: usize) {
        self.messages.store(count, Relaxed);
    }

    /// Takes the result of a handler, and gives that of its syscall; or `None` if it is to be called again.
    pub fn end_call(&self, result: SysResult<u64>) -> Option<SysResult<u64>> {
        let is_cut_short = result.is_err_and(|error| error == EINTR || error.is_restart());
        let is_repeated = self.is_unwound() && is_cut_short;
        self.is_unwound.store(false, Relaxed);
        let mut deadline = self.deadline.lock();
        *deadline = Deadline { last: deadline.last.filter(|_| is_cut_short), is_kept: is_repeated };
        if is_repeated {
            return None;
        }
        // A repeated call can fail before it has counted what it did earlier, as when its descriptor is gone.
        let earlier = [self.messages(), self.progress()].into_iter().find(|count| *count > 0);
        self.set_progress(0);
        self.set_messages(0);
        Some(result.or_else(|error| earlier.map(|count| count as u64).ok_or(error)))
    }
}
