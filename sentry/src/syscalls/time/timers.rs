//! Interval timers, POSIX timers and timerfd.

use crate::kernel::prelude::*;
use crate::kernel::time::{Clock, Notification, Setting, TimerFd};
use crate::vfs::File;
use abi::file::OpenFlags;
use abi::raw::general as raw;
use abi::signal::{SigEvent, Signal};
use abi::time::{Itimerspec, Itimerval};
use std::time::Duration;

pub fn alarm(task: &Task, seconds: u32) -> SysResult<u64> {
    let setting = Setting { value: Duration::from_secs(seconds.into()), ..Setting::default() };
    let left = task.process.interval_timer(raw::ITIMER_REAL)?.set(setting, false).value;
    // To the nearest second, but an alarm that was set never reads as none.
    Ok((left + Duration::from_millis(500)).as_secs().max((!left.is_zero()).into()))
}

fn to_itimerval(setting: Setting) -> Itimerval {
    let at_least = if setting.value.is_zero() { Duration::ZERO } else { Duration::from_micros(1) };
    Itimerval { interval: setting.interval.into(), value: setting.value.max(at_least).into() }
}

pub fn getitimer(task: &Task, which: u32, out: UserPtr<Itimerval>) -> SysResult<()> {
    task.write(out, &to_itimerval(task.process.interval_timer(which)?.get()))
}

pub fn setitimer(task: &Task, which: u32, new: UserPtr<Itimerval>, old: UserPtr<Itimerval>) -> SysResult<()> {
    let new = task.read_optional(new)?.unwrap_or_default();
    let (value, interval) = (new.value.to_duration()?, new.interval.to_duration()?);
    let setting = if value.is_zero() { Setting::default() } else { Setting { value, interval } };
    task.write_optional(old, &to_itimerval(task.process.interval_timer(which)?.set(setting, false)))
}

fn timer_clock(task: &Task, id: i32) -> SysResult<Clock> {
    if matches!(id as u32, raw::CLOCK_REALTIME_ALARM | raw::CLOCK_BOOTTIME_ALARM) {
        // As on a machine without a real-time clock to wake it.
        return err(EOPNOTSUPP);
    }
    Some(Clock::from_id(task, id)?).filter(Clock::supports_timers).or_errno(EOPNOTSUPP)
}

pub fn timer_create(task: &Task, clock: i32, event: UserPtr<SigEvent>, id: UserPtr<i32>) -> SysResult<()> {
    let (event, clock) = (task.read_optional(event)?, timer_clock(task, clock)?);
    let notification = match event {
        None => Some(Notification { signal: Signal::ALRM, value: None, thread: None }),
        Some(event) if event.notify == raw::SIGEV_NONE => None,
        Some(event) => {
            let thread = match event.notify {
                raw::SIGEV_SIGNAL | raw::SIGEV_THREAD => None,
                raw::SIGEV_THREAD_ID => {
                    let tid = task.pid_from_user(event.thread).or_errno(EINVAL)?;
                    Some(Arc::downgrade(task.process.state.lock().threads.get(&tid).or_errno(EINVAL)?))
                }
                _ => return err(EINVAL),
            };
            Some(Notification { signal: Signal::new(event.signal)?, value: Some(event.value), thread })
        }
    };
    let created = task.process.create_timer(clock, notification)?;
    task.write(id, &created).inspect_err(|_| _ = task.process.delete_timer(created))
}

pub fn timer_settime(
    task: &Task,
    id: i32,
    flags: u32,
    new: UserPtr<Itimerspec>,
    old: UserPtr<Itimerspec>,
) -> SysResult<()> {
    let new: Setting = task.read_optional(new)?.or_errno(EINVAL)?.try_into()?;
    let setting = if new.value.is_zero() { Setting::default() } else { new };
    task.write_optional(
        old,
        &task.process.timers.posix(id)?.set(setting, flags & raw::TIMER_ABSTIME != 0).into(),
    )
}

pub fn timer_gettime(task: &Task, id: i32, out: UserPtr<Itimerspec>) -> SysResult<()> {
    task.write(out, &task.process.timers.posix(id)?.get().into())
}

pub fn timer_getoverrun(task: &Task, id: i32) -> SysResult<i32> {
    task.process.timers.overruns(id)
}

pub fn timer_delete(task: &Task, id: i32) -> SysResult<()> {
    task.process.delete_timer(id)
}

pub fn timerfd_create(task: &Task, clock: u32, flags: OpenFlags) -> SysResult<Fd> {
    let clocks = [
        raw::CLOCK_REALTIME,
        raw::CLOCK_MONOTONIC,
        raw::CLOCK_BOOTTIME,
        raw::CLOCK_REALTIME_ALARM,
        raw::CLOCK_BOOTTIME_ALARM,
    ];
    if !clocks.contains(&clock) || !(OpenFlags::CLOEXEC | OpenFlags::NONBLOCK).contains(flags) {
        return err(EINVAL);
    }
    if matches!(clock, raw::CLOCK_REALTIME_ALARM | raw::CLOCK_BOOTTIME_ALARM) {
        task.credentials().require(Caps::WAKE_ALARM)?;
    }
    let timer = TimerFd::new(timer_clock(task, clock as i32)?);
    let file =
        File::anonymous(task, "anon_inode:[timerfd]", flags & OpenFlags::NONBLOCK | OpenFlags::RDWR, timer);
    task.files().insert(task, file, flags.contains(OpenFlags::CLOEXEC))
}

pub fn timerfd_settime(
    task: &Task,
    fd: Fd,
    flags: u32,
    new: UserPtr<Itimerspec>,
    old: UserPtr<Itimerspec>,
) -> SysResult<()> {
    let setting = task.read(new)?.try_into()?;
    if flags & !(raw::TFD_TIMER_ABSTIME | raw::TFD_TIMER_CANCEL_ON_SET) != 0 {
        return err(EINVAL);
    }
    let previous = task
        .files()
        .get(fd)?
        .downcast::<TimerFd>()
        .or_errno(EINVAL)?
        .set(setting, flags & raw::TFD_TIMER_ABSTIME != 0);
    task.write_optional(old, &previous.into())
}

pub fn timerfd_gettime(task: &Task, fd: Fd, out: UserPtr<Itimerspec>) -> SysResult<()> {
    task.write(out, &task.files().get(fd)?.downcast::<TimerFd>().or_errno(EINVAL)?.timer.get().into())
}
