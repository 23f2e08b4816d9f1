//! Reading clocks, and sleeping on them.

use crate::prelude::*;
use crate::time::{self, Clock};
use crate::wait::WaitError;
use abi::raw::general::{CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_THREAD_CPUTIME_ID, TIMER_ABSTIME};
use abi::time::{Timespec, Timeval, to_ticks};

pub fn time(task: &Task, out: UserPtr<u64>) -> SysResult<u64> {
    let seconds = time::file_time().seconds as u64;
    task.write_optional(out, &seconds).map(|()| seconds)
}

pub fn gettimeofday(task: &Task, out: UserPtr<Timeval>, zone: UserPtr<[i32; 2]>) -> SysResult<()> {
    task.write_optional(out, &Clock::REALTIME.now()?.into())?;
    task.write_optional(zone, &[0; 2])
}

pub fn clock_gettime(task: &Task, id: i32, out: UserPtr<Timespec>) -> SysResult<()> {
    task.write(out, &Clock::from_id(task, id)?.now()?.into())
}

pub fn clock_getres(task: &Task, id: i32, out: UserPtr<Timespec>) -> SysResult<()> {
    task.write_optional(out, &Clock::from_id(task, id)?.resolution().into())
}

pub fn clock_settime(task: &Task, id: i32, time: UserPtr<Timespec>) -> SysResult<()> {
    Clock::from_id(task, id)?;
    if id > CLOCK_REALTIME as i32 {
        return Err(EINVAL);
    }
    task.read(time)?.to_duration().and(Err(EPERM))
}

pub fn settimeofday(task: &Task, time: UserPtr<Timeval>, zone: UserPtr<[i32; 2]>) -> SysResult<()> {
    task.read_optional(time)?.map(Timeval::to_duration).transpose()?;
    task.read_optional(zone).and(Err(EPERM))
}

pub async fn nanosleep(task: &Task, time: UserPtr<Timespec>, remaining: UserPtr<Timespec>) -> SysResult<()> {
    clock_nanosleep(task, CLOCK_MONOTONIC as i32, 0, time, remaining).await
}

pub async fn clock_nanosleep(
    task: &Task,
    id: i32,
    flags: u32,
    time: UserPtr<Timespec>,
    remaining: UserPtr<Timespec>,
) -> SysResult<()> {
    let clock = Clock::from_id(task, id)?;
    if !clock.supports_timers() || id == CLOCK_THREAD_CPUTIME_ID as i32 {
        return Err(EOPNOTSUPP);
    }
    let time = task.read(time)?.to_duration()?;
    if flags & TIMER_ABSTIME != 0 {
        return clock.sleep_until(task, time).await;
    }
    let left = if let Clock::Host(_) = clock {
        let deadline = task.restartable_deadline(time);
        if task.wait_until(Some(deadline), || None::<()>).await == Err(WaitError::TimedOut) {
            return Ok(());
        }
        deadline.remaining()
    } else {
        let end = clock.now()?.saturating_add(time);
        match clock.sleep_until(task, end).await {
            Err(ERESTARTNOHAND) => end.saturating_sub(clock.now()?),
            result => return result,
        }
    };
    task.write_optional(remaining, &left.into()).and(Err(ERESTART_RESTARTBLOCK))
}

pub fn times(task: &Task, out: UserPtr<[u64; 4]>) -> SysResult<u64> {
    let (own, children) = (task.process.usage().cpu, task.process.children_usage().cpu);
    task.write_optional(out, &[own.user, own.system, children.user, children.system].map(to_ticks))?;
    Ok(to_ticks(time::uptime()))
}
