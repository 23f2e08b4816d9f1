//! Reading clocks, and sleeping on them.

use crate::base::WaitError;
use crate::kernel::prelude::*;
use crate::kernel::time::Clock;
use abi::raw::general::{CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_THREAD_CPUTIME_ID, TIMER_ABSTIME};
use abi::time::{Timespec, Timeval, to_ticks};

pub fn time(task: &Task, out: UserPtr<u64>) -> SysResult<u64> {
    let seconds = crate::base::clock::file_time().seconds as u64;
    task.write_optional(out, &seconds).map(|()| seconds)
}

pub fn gettimeofday(task: &Task, out: UserPtr<Timeval>, zone: UserPtr<[i32; 2]>) -> SysResult<()> {
    task.write_optional(out, &Clock::REALTIME.now()?.into())?;
    task.write_optional(zone, &[0; 2])
}

pub fn clock_gettime(task: &Task, id: i32, out: UserPtr<Timespec>) -> SysResult<()> {
    let mut clock = Clock::from_id(task, id)?;
    // The host's vDSO makes the call when it cannot read the clock itself. Ours has called it, and adds the offset.
    if platform::is_in_host_vdso(task.context.lock().instruction_pointer()) {
        clock = clock.without_offset();
    }
    task.write(out, &clock.now()?.into())
}

pub fn clock_getres(task: &Task, id: i32, out: UserPtr<Timespec>) -> SysResult<()> {
    task.write_optional(out, &Clock::from_id(task, id)?.resolution().into())
}

pub fn clock_settime(task: &Task, id: i32, time: UserPtr<Timespec>) -> SysResult<()> {
    Clock::from_id(task, id)?;
    if id > CLOCK_REALTIME as i32 {
        return err(EINVAL);
    }
    task.read(time)?.to_duration().and(err(EPERM))
}

pub fn settimeofday(task: &Task, time: UserPtr<Timeval>, zone: UserPtr<[i32; 2]>) -> SysResult<()> {
    task.read_optional(time)?.map(Timeval::to_duration).transpose()?;
    task.read_optional(zone).and(err(EPERM))
}

/// `struct timex`, by words.
type Discipline = [i64; 26];

pub fn adjtimex(task: &Task, buffer: UserPtr<Discipline>) -> SysResult<i32> {
    clock_adjtime(task, CLOCK_REALTIME as i32, buffer)
}

pub fn clock_adjtime(task: &Task, id: i32, buffer: UserPtr<Discipline>) -> SysResult<i32> {
    const ADJTIME: u32 = 0x8000;
    const READ_ADJTIME: u32 = 0xa001;
    const UNSYNCHRONISED: i64 = 0x40;
    const TIME_ERROR: i32 = 5;
    let modes = task.read(buffer)?[0] as u32;
    Clock::from_id(task, id)?;
    match modes {
        _ if id != CLOCK_REALTIME as i32 => return err(EOPNOTSUPP),
        0 | READ_ADJTIME => {}
        _ => return err(if modes & (ADJTIME | 1) == ADJTIME { EINVAL } else { EPERM }),
    }
    let Timeval { seconds, micros } = Clock::REALTIME.now()?.into();
    let [most_error, constant, precision, tolerance, tick] = [16_000_000, 2, 1, 500 << 16, 10_000];
    let known = [
        modes.into(),
        0,
        0,
        most_error,
        most_error,
        UNSYNCHRONISED,
        constant,
        precision,
        tolerance,
        seconds,
        micros,
        tick,
    ];
    task.write(buffer, &std::array::from_fn(|index| known.get(index).copied().unwrap_or(0)))
        .map(|()| TIME_ERROR)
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
        return err(EOPNOTSUPP);
    }
    let time = task.read(time)?.to_duration()?;
    if flags & TIMER_ABSTIME != 0 {
        return clock.sleep_until(task, time).await;
    }
    let left = if let Clock::Host(..) = clock {
        let deadline = task.deadline_after(time);
        if task.wait_until(Some(deadline), || None::<()>).await == Err(WaitError::TimedOut) {
            return Ok(());
        }
        deadline.remaining()
    } else {
        let end = task.restart_block().cpu_deadline_or(clock.now()?.saturating_add(time));
        match clock.sleep_until(task, end).await {
            Err(ERESTARTNOHAND) => end.saturating_sub(clock.now()?),
            result => return result,
        }
    };
    task.write_optional(remaining, &left.into()).and(err(ERESTART_RESTARTBLOCK))
}

pub fn times(task: &Task, out: UserPtr<[u64; 4]>) -> SysResult<u64> {
    let (own, children) = (task.process.usage().cpu, task.process.children_usage().cpu);
    task.write_optional(out, &[own.user, own.system, children.user, children.system].map(to_ticks))?;
    Ok(to_ticks(task.kernel.uptime()))
}
