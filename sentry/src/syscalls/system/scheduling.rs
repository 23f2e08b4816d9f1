//! Priorities, policies and affinity.

use crate::kernel::prelude::*;
use crate::kernel::task::Scheduling;
use abi::raw::general::{
    PRIO_PGRP, PRIO_PROCESS, PRIO_USER, SCHED_BATCH, SCHED_DEADLINE, SCHED_FIFO, SCHED_IDLE, SCHED_NORMAL,
    SCHED_RESET_ON_FORK, SCHED_RR,
};
use abi::resource::Resource;
use platform::runtime::cpu_count;
use std::ops::RangeInclusive;

pub fn sched_yield(task: &Task) -> SysResult<()> {
    task.thread()?.yield_on_resume();
    Ok(())
}

fn target(task: &Task, tid: Pid) -> SysResult<Arc<Task>> {
    if tid < 0 { err(EINVAL) } else { task.find_or_self(tid) }
}

fn check_owner(task: &Task, target: &Task) -> SysResult<()> {
    let (ours, theirs) = (task.credentials(), target.credentials());
    if [theirs.uid.real, theirs.uid.effective].contains(&ours.uid.effective) {
        Ok(())
    } else {
        ours.require_in(&theirs.namespace, Caps::SYS_NICE)
    }
}

/// A bit for each core, in whole words.
fn all_cores() -> Vec<u8> {
    let count = cpu_count();
    (0..count.div_ceil(64) * 8)
        .map(|index| ((1u16 << count.saturating_sub(index * 8).min(8)) - 1) as u8)
        .collect()
}

pub fn sched_getaffinity(task: &Task, tid: Pid, size: u32, out: UserAddr) -> SysResult<usize> {
    if (size as usize) < cpu_count().div_ceil(8) || !size.is_multiple_of(8) {
        return err(EINVAL);
    }
    let mask = task.find_or_self(tid)?.info.lock().scheduling.affinity.clone().unwrap_or_else(all_cores);
    task.write_bytes(out, &mask).map(|()| mask.len())
}

pub fn sched_setaffinity(task: &Task, tid: Pid, size: u32, address: UserPtr<u8>) -> SysResult<()> {
    let mut mask = all_cores();
    let wanted = task.read_array(address, mask.len().min(size as usize))?;
    let target = task.find_or_self(tid)?;
    check_owner(task, &target)?;
    mask.iter_mut().enumerate().for_each(|(index, byte)| *byte &= wanted.get(index).unwrap_or(&0));
    if mask.iter().all(|byte| *byte == 0) {
        return err(EINVAL);
    }
    if mask != all_cores() {
        task.kernel.platform.intercept_getcpu();
    }
    target.info.lock().scheduling.affinity = Some(mask);
    Ok(())
}

fn priorities(policy: u32) -> SysResult<RangeInclusive<i32>> {
    match policy {
        SCHED_FIFO | SCHED_RR => Ok(1..=99),
        SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE | SCHED_DEADLINE => Ok(0..=0),
        _ => err(EINVAL),
    }
}

pub fn sched_get_priority_min(_task: &Task, policy: u32) -> SysResult<i32> {
    Ok(*priorities(policy)?.start())
}

pub fn sched_get_priority_max(_task: &Task, policy: u32) -> SysResult<i32> {
    Ok(*priorities(policy)?.end())
}

pub fn sched_getscheduler(task: &Task, tid: Pid) -> SysResult<u32> {
    Ok(target(task, tid)?.info.lock().scheduling.policy)
}

pub fn sched_setscheduler(task: &Task, tid: Pid, policy: u32, priority: UserPtr<i32>) -> SysResult<()> {
    let (priority, base) = (task.read_optional(priority)?.or_errno(EINVAL)?, policy & !SCHED_RESET_ON_FORK);
    let target = target(task, tid)?;
    if !priorities(base)?.contains(&priority) || base == SCHED_DEADLINE {
        return err(EINVAL);
    }
    if priority != 0 {
        return err(EPERM);
    }
    check_policy_change(task, &target, policy)?;
    target.info.lock().scheduling.policy = policy;
    Ok(())
}

fn check_policy_change(task: &Task, target: &Task, policy: u32) -> SysResult<()> {
    let old = target.info.lock().scheduling.policy;
    if old & !policy & SCHED_RESET_ON_FORK != 0 {
        task.credentials().require(Caps::SYS_NICE)?;
    }
    check_owner(task, target)
}

pub fn sched_getparam(task: &Task, tid: Pid, priority: UserPtr<i32>) -> SysResult<()> {
    if priority.is_null() { err(EINVAL) } else { target(task, tid).and_then(|_| task.write(priority, &0)) }
}

pub fn sched_setparam(task: &Task, tid: Pid, priority: UserPtr<i32>) -> SysResult<()> {
    sched_setscheduler(task, tid, sched_getscheduler(task, tid)?, priority)
}

/// The tasks that getpriority(2) and setpriority(2) mean. There is at least one.
fn chosen(task: &Task, kind: u32, who: u32) -> SysResult<Vec<Arc<Task>>> {
    let tasks: Vec<_> = match kind {
        PRIO_PROCESS => vec![task.find_or_self(who as Pid)?],
        PRIO_PGRP => task
            .kernel
            .tasks
            .lock()
            .group(if who == 0 { task.process.group().id } else { task.pid_from_user(who as Pid)? })?
            .members()
            .iter()
            .flat_map(|member| member.threads())
            .collect(),
        PRIO_USER => {
            let uid = if who == 0 {
                task.credentials().uid.real
            } else {
                task.uid_from_user(who).or_errno(ESRCH)?
            };
            task.kernel
                .tasks
                .lock()
                .tasks()
                .filter(|other| other.credentials().uid.real == uid && task.pid_to_user(other.tid()) != 0)
                .cloned()
                .collect()
        }
        _ => return err(EINVAL),
    };
    if tasks.is_empty() { err(ESRCH) } else { Ok(tasks) }
}

pub fn getpriority(task: &Task, kind: u32, who: u32) -> SysResult<i32> {
    Ok(chosen(task, kind, who)?
        .iter()
        .map(|target| 20 - target.info.lock().scheduling.nice)
        .max()
        .unwrap_or(0))
}

pub fn setpriority(task: &Task, kind: u32, who: u32, nice: i32) -> SysResult<()> {
    let (nice, privileged) = (nice.clamp(-20, 19), task.credentials().has(Caps::SYS_NICE));
    let set = |target: &Arc<Task>| {
        check_owner(task, target)?;
        let may_raise = privileged || (20 - nice) as u64 <= target.limit(Resource::Nice).soft;
        let scheduling = &mut target.info.lock().scheduling;
        scheduling.nice = if nice >= scheduling.nice || may_raise { nice } else { return err(EACCES) };
        Ok(())
    };
    // An error for one task does not stop the change to the others.
    let results: Vec<_> = chosen(task, kind, who)?.iter().map(set).collect();
    results.into_iter().collect()
}

/// The sizes of the first and the last `struct sched_attr`.
const ATTRIBUTE_SIZES: RangeInclusive<u32> = 48..=56;

pub fn sched_getattr(task: &Task, tid: Pid, out: UserPtr<u32>, size: u32, flags: u32) -> SysResult<()> {
    if out.is_null() || !(*ATTRIBUTE_SIZES.start()..=4096).contains(&size) || flags != 0 {
        return err(EINVAL);
    }
    let Scheduling { policy, nice, .. } = target(task, tid)?.info.lock().scheduling;
    let (size, mut words) = (size.min(*ATTRIBUTE_SIZES.end()), [0; 14]);
    let flags = u32::from(policy & SCHED_RESET_ON_FORK != 0);
    words[..5].copy_from_slice(&[size, policy & !SCHED_RESET_ON_FORK, flags, 0, nice as u32]);
    task.write_array(out, &words[..size as usize / 4])
}

pub fn sched_setattr(task: &Task, tid: Pid, attributes: UserPtr<u32>, flags: u32) -> SysResult<()> {
    const RESET_ON_FORK: u32 = 1;
    const KEEP_POLICY: u32 = 8;
    const KEEP_PARAMETERS: u32 = 16;
    if attributes.is_null() || tid < 0 || flags != 0 {
        return err(EINVAL);
    }
    let (first, last) = ATTRIBUTE_SIZES.into_inner();
    let size = Some(task.read(attributes)?).filter(|size| *size != 0).unwrap_or(first);
    let words =
        (first..=4096).contains(&size).then(|| task.read_array(attributes, size as usize / 4)).transpose()?;
    let Some(words) = words.filter(|words| words.iter().skip(last as usize / 4).all(|word| *word == 0))
    else {
        return task.write(attributes, &last).and(err(E2BIG));
    };
    let [_, mut policy, flags, high_flags, nice, priority, ..] = words[..] else { return err(EINVAL) };
    let target = target(task, tid)?;
    if flags > 0x7f || high_flags != 0 {
        return err(EINVAL);
    }
    if flags > 0x1f {
        return Err(unsupported("utilisation clamps", EOPNOTSUPP));
    }
    if flags & KEEP_POLICY != 0 {
        policy = target.info.lock().scheduling.policy & !SCHED_RESET_ON_FORK;
    }
    if !priorities(policy)?.contains(&(priority as i32)) {
        return err(EINVAL);
    }
    if priority != 0 || policy == SCHED_DEADLINE {
        return err(EPERM);
    }
    let reset = match flags {
        _ if flags & KEEP_POLICY != 0 => target.info.lock().scheduling.policy & SCHED_RESET_ON_FORK,
        _ if flags & RESET_ON_FORK != 0 => SCHED_RESET_ON_FORK,
        _ => 0,
    };
    check_policy_change(task, &target, policy | reset)?;
    if flags & KEEP_PARAMETERS == 0 && policy != SCHED_IDLE {
        setpriority(task, PRIO_PROCESS, tid as u32, nice as i32).or_errno(EPERM)?;
    }
    target.info.lock().scheduling.policy = policy | reset;
    Ok(())
}

/// No thread has a real-time policy, and Linux's answer for others is their slice in whole ticks, which is none.
pub fn sched_rr_get_interval(task: &Task, tid: Pid, out: UserPtr<abi::time::Timespec>) -> SysResult<()> {
    target(task, tid).and_then(|_| task.write(out, &Default::default()))
}

const IO_CLASS_SHIFT: u32 = 13;
const IO_BEST_EFFORT: u32 = 2;

pub fn ioprio_get(task: &Task, kind: u32, who: u32) -> SysResult<u32> {
    let priority = |target: &Arc<Task>| match target.info.lock().scheduling {
        // Only a query for a single process reports that no priority was set.
        Scheduling { io_priority: 0, nice, .. } if kind != 1 => {
            IO_BEST_EFFORT << IO_CLASS_SHIFT | ((nice + 20) as u32 / 5)
        }
        Scheduling { io_priority, .. } => io_priority,
    };
    chosen(task, kind.wrapping_sub(1), who)?.iter().map(priority).min().or_errno(ESRCH)
}

pub fn ioprio_set(task: &Task, kind: u32, who: u32, priority: u32) -> SysResult<()> {
    let ours = task.credentials();
    match (priority >> IO_CLASS_SHIFT & 7, priority & ((1 << IO_CLASS_SHIFT) - 1)) {
        (1, _) if !ours.has(Caps::SYS_NICE) && !ours.has(Caps::SYS_ADMIN) => return err(EPERM),
        (0, 0) | (1 | IO_BEST_EFFORT, 0..8) | (3, _) => {}
        _ => return err(EINVAL),
    }
    chosen(task, kind.wrapping_sub(1), who)?.iter().try_for_each(|target| {
        if ![ours.uid.real, ours.uid.effective].contains(&target.credentials().uid.real) {
            ours.require(Caps::SYS_NICE)?;
        }
        target.info.lock().scheduling.io_priority = priority & 0xffff;
        Ok(())
    })
}
