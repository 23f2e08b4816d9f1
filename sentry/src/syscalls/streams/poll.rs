//! poll(2) and ppoll(2).

use crate::fd::poll::{self, Interest, Timeout};
use crate::kernel::prelude::*;
use abi::poll::{Events, PollFd};
use abi::{resource::Resource, signal::SignalSet, time::Timespec};
use smallvec::SmallVec;
use std::time::Duration;
use zerocopy::{Immutable, IntoBytes};

pub async fn poll(task: &Task, list: UserPtr<PollFd>, count: u32, milliseconds: i32) -> SysResult<usize> {
    let wait = match u64::try_from(milliseconds) {
        Ok(0) => Timeout::None,
        Ok(milliseconds) => Timeout::Until(task.deadline_after(Duration::from_millis(milliseconds))),
        Err(_) => Timeout::Forever,
    };
    match poll_list(task, list, count, wait).await {
        Err(ERESTARTNOHAND) if milliseconds > 0 => err(ERESTART_RESTARTBLOCK),
        result => result,
    }
}

pub async fn ppoll(
    task: &Task,
    list: UserPtr<PollFd>,
    count: u32,
    timeout: UserPtr<Timespec>,
    mask: UserPtr<SignalSet>,
    mask_size: usize,
) -> SysResult<usize> {
    let wait = Timeout::of(task, task.read_optional(timeout)?.map(Timespec::to_duration).transpose()?);
    super::apply_mask(task, mask, mask_size)?;
    store_time_left(task, timeout, wait, poll_list(task, list, count, wait).await)
}

/// A restart reads its timeout from there, so there can be none if that fails.
pub fn store_time_left<T: From<Duration> + IntoBytes + Immutable>(
    task: &Task,
    timeout: UserPtr<T>,
    wait: Timeout,
    result: SysResult<usize>,
) -> SysResult<usize> {
    const STICKY_TIMEOUTS: u64 = 0x400_0000;
    let Timeout::Until(deadline) = wait else { return result };
    let is_sticky = task.personality.load(std::sync::atomic::Ordering::Relaxed) & STICKY_TIMEOUTS != 0;
    match (!is_sticky && task.write(timeout, &deadline.remaining().into()).is_ok(), result) {
        (false, Err(ERESTARTNOHAND)) => err(EINTR),
        _ => result,
    }
}

async fn poll_list(task: &Task, list: UserPtr<PollFd>, count: u32, wait: Timeout) -> SysResult<usize> {
    if u64::from(count) > task.limit(Resource::OpenFiles).soft {
        return err(EINVAL);
    }
    let _charge = poll::charge(task, count as usize)?;
    let mut entries = task.read_array(list, count as usize)?;
    let mut interests: SmallVec<[Interest; 8]> = (entries.iter())
        .map(|entry| Interest {
            fd: entry.fd,
            wanted: Events::from_bits_truncate(entry.wanted.into()) | Events::ALWAYS | Events::NVAL,
            found: Events::empty(),
        })
        .collect();
    let outcome = poll::poll(task, &mut interests, wait).await;
    let mut changed = false;
    for (entry, interest) in entries.iter_mut().zip(&interests) {
        let found = interest.found.bits() as u16;
        changed |= std::mem::replace(&mut entry.found, found) != found;
    }
    if changed {
        task.write_array(list, &entries)?;
    }
    outcome.map(|()| entries.iter().filter(|entry| entry.found != 0).count())
}
