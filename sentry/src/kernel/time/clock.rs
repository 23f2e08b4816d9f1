//! The clocks that guests can name.

use crate::base::WaitError;
use crate::base::clock::{Offsets, host_time, shift};
use crate::kernel::prelude::*;
use crate::kernel::task::Process;
use abi::raw::general as raw;
use platform::runtime::{Instant, cpu_count};
use rustix::time::ClockId;
use std::time::Duration;

/// CPU clocks are polled, and no more often than this.
const CPU_POLL: Duration = Duration::from_millis(1);
/// The wall clock can be set, so a long wait on it rereads the clock this often.
const WALL_POLL: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum Clock {
    /// A host clock, and the sandbox's offsets if it has one from it.
    Host(ClockId, Option<&'static Offsets>),
    Process {
        process: Weak<Process>,
        user_only: bool,
    },
    Thread {
        task: Weak<Task>,
        user_only: bool,
    },
}

impl Clock {
    pub const REALTIME: Self = Self::Host(ClockId::Realtime, None);

    pub fn monotonic(kernel: &'static Kernel) -> Self {
        Self::of_host(kernel, ClockId::Monotonic)
    }

    pub(super) fn of_host(kernel: &'static Kernel, id: ClockId) -> Self {
        Self::Host(id, Some(&kernel.clock_offsets))
    }

    pub fn without_offset(self) -> Self {
        if let Self::Host(id, _) = self { Self::Host(id, None) } else { self }
    }

    /// A `clockid_t` by which `owner` can name it.
    pub(super) fn id_for(&self, owner: &Process) -> i32 {
        const OF_THREAD: i32 = 4;
        let of_cpu = |id: Option<Pid>, user_only| {
            !owner.pids.show(id.unwrap_or(0)) << 3 | if user_only { 1 } else { 2 }
        };
        match self {
            Self::Host(id, _) => *id as i32,
            Self::Process { process, user_only } => {
                of_cpu(process.upgrade().map(|it| it.pid).filter(|pid| *pid != owner.pid), *user_only)
            }
            Self::Thread { task, user_only } => {
                of_cpu(task.upgrade().map(|it| it.tid()), *user_only) | OF_THREAD
            }
        }
    }

    pub fn from_id(task: &Task, id: i32) -> SysResult<Self> {
        Ok(Self::of_host(
            task.kernel,
            match id as u32 {
                raw::CLOCK_REALTIME | raw::CLOCK_REALTIME_ALARM => ClockId::Realtime,
                raw::CLOCK_MONOTONIC => ClockId::Monotonic,
                raw::CLOCK_MONOTONIC_RAW => ClockId::MonotonicRaw,
                raw::CLOCK_REALTIME_COARSE => ClockId::RealtimeCoarse,
                raw::CLOCK_MONOTONIC_COARSE => ClockId::MonotonicCoarse,
                raw::CLOCK_BOOTTIME | raw::CLOCK_BOOTTIME_ALARM => ClockId::Boottime,
                raw::CLOCK_TAI => ClockId::Tai,
                raw::CLOCK_PROCESS_CPUTIME_ID => return Self::of_cpu(task, 0, false, false),
                raw::CLOCK_THREAD_CPUTIME_ID => return Self::of_cpu(task, 0, true, false),
                // A CPU clock id holds the complement of a pid, a bit that marks a thread, and two bits for the kind of
                // CPU time.
                _ if id < 0 && id & 3 != 3 => {
                    return Self::of_cpu(task, !(id >> 3), id & 4 != 0, id & 3 == 1);
                }
                _ => return err(EINVAL),
            },
        ))
    }

    pub fn of_cpu(caller: &Task, pid: Pid, per_thread: bool, user_only: bool) -> SysResult<Self> {
        let pid = if pid == 0 { 0 } else { caller.pid_from_user(pid).or_errno(EINVAL)? };
        if per_thread {
            let state = caller.process.state.lock();
            let task = state.threads.get(&if pid == 0 { caller.tid() } else { pid }).or_errno(EINVAL)?;
            return Ok(Self::Thread { task: Arc::downgrade(task), user_only });
        }
        let process = if pid == 0 || pid == caller.tid() {
            caller.process.clone()
        } else {
            caller.kernel.tasks.lock().process(pid).or_errno(EINVAL)?
        };
        Ok(Self::Process { process: Arc::downgrade(&process), user_only })
    }

    /// `EINVAL` for the clock of a task that is gone.
    pub fn now(&self) -> SysResult<Duration> {
        Ok(match self {
            Self::Host(id, offsets) => shift(host_time(*id), offsets.map_or(0, |it| it.of(*id))),
            Self::Process { process, user_only: true } => {
                process.upgrade().or_errno(EINVAL)?.usage().cpu.user
            }
            Self::Process { process, .. } => process.upgrade().or_errno(EINVAL)?.cpu_total(),
            Self::Thread { task, user_only: true } => task.upgrade().or_errno(EINVAL)?.cpu_time().user,
            Self::Thread { task, .. } => task.upgrade().or_errno(EINVAL)?.cpu_total(),
        })
    }

    pub fn resolution(&self) -> Duration {
        match self {
            Self::Host(ClockId::RealtimeCoarse | ClockId::MonotonicCoarse, _) => *platform::host::TICK,
            _ => Duration::from_nanos(1),
        }
    }

    pub fn supports_timers(&self) -> bool {
        !matches!(
            self,
            Self::Host(ClockId::MonotonicRaw | ClockId::RealtimeCoarse | ClockId::MonotonicCoarse, _)
        )
    }

    /// When to read the clock next, if the deadline is `remaining` away on this clock.
    pub(super) fn next_check(&self, remaining: Duration) -> Instant {
        Instant::after(match self {
            Self::Host(ClockId::Monotonic, _) => remaining,
            Self::Host(..) => remaining.min(WALL_POLL),
            Self::Process { .. } => (remaining / cpu_count() as u32).max(CPU_POLL),
            Self::Thread { .. } => remaining.max(CPU_POLL),
        })
    }

    /// The monotonic instant at which a host clock will show `time`, unless it is set meanwhile.
    pub fn instant_of(&self, time: Duration) -> Instant {
        match self {
            Self::Host(id @ ClockId::Monotonic, Some(offsets)) => {
                Instant(shift(time, offsets.of(*id).saturating_neg()))
            }
            _ => Instant::after(time.saturating_sub(self.now().unwrap_or_default())),
        }
    }

    /// Sleeps until the clock shows `time`. `ERESTARTNOHAND` if a signal comes first.
    pub async fn sleep_until(&self, task: &Task, time: Duration) -> SysResult<()> {
        while let Some(remaining) = time.checked_sub(self.now()?).filter(|remaining| !remaining.is_zero()) {
            if task.wait_until(Some(self.next_check(remaining)), || None::<()>).await
                == Err(WaitError::Interrupted)
            {
                return err(ERESTARTNOHAND);
            }
        }
        Ok(())
    }
}
