//! Waiting for any of a list of descriptors: the common part of poll(2) and select(2).

use crate::base::{WaitError, Watch};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::poll::Events;
use platform::runtime::Instant;

pub struct Interest {
    pub fd: Fd,
    /// Exactly what counts as ready. `NVAL` stands for a descriptor that is not open.
    pub wanted: Events,
    pub found: Events,
}

/// How long to wait.
#[derive(Clone, Copy)]
pub enum Timeout {
    /// Only look, which needs no clock.
    None,
    Until(Instant),
    Forever,
}

impl Timeout {
    pub fn of(task: &dyn VfsCaller, timeout: Option<std::time::Duration>) -> Self {
        match timeout {
            Some(timeout) if timeout.is_zero() => Self::None,
            Some(timeout) => Self::Until(task.deadline_after(timeout)),
            None => Self::Forever,
        }
    }

    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::None => Some(Instant::now()),
            Self::Until(deadline) => Some(deadline),
            Self::Forever => None,
        }
    }
}

/// Charges the budget for `count` polled descriptors, each of which is on a wait queue while the call waits.
pub fn charge(task: &dyn VfsCaller, count: usize) -> SysResult<impl Sized + use<>> {
    let mut quota = crate::base::Quota::<256, 128>::default();
    if quota.cover(task.budget(), count) { Ok(quota) } else { err(ENOMEM) }
}

/// Fills in `found`, waiting until that is not empty for one of them. A signal gives `ERESTARTNOHAND`.
pub async fn poll(task: &dyn VfsCaller, interests: &mut [Interest], wait: Timeout) -> SysResult<()> {
    let files = task.files();
    let scan = |interests: &mut [Interest]| {
        let mut any = false;
        for interest in interests.iter_mut().filter(|interest| interest.fd.0 >= 0) {
            let events = files.get(interest.fd).map_or(Events::NVAL, |file| file.readiness(task));
            interest.found = events & interest.wanted;
            any |= !interest.found.is_empty();
        }
        any.then_some(())
    };
    if scan(interests).is_some() {
        return Ok(());
    }
    if let Timeout::None = wait {
        return if task.is_interrupted() { err(ERESTARTNOHAND) } else { Ok(()) };
    }
    // As in Linux, the files stay open for as long as the call waits on them.
    let mut watched = (Watch::default(), Vec::with_capacity(interests.len()));
    for interest in &*interests {
        if let Ok(file) = files.get(interest.fd) {
            watched.0 = watched.0.and(file.watch(task, interest.wanted, task.watcher()));
            watched.1.push(file);
        }
    }
    match task.wait_until(wait.deadline(), || scan(interests)).await {
        Ok(()) | Err(WaitError::TimedOut) => Ok(()),
        Err(WaitError::Interrupted) => err(ERESTARTNOHAND),
    }
}
