//! Queues of pending signals.

use crate::kernel::prelude::*;
use abi::signal::{SigInfo, Signal, SignalSet, code};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The capacity that a queue keeps once it has drained.
const KEPT_ROOM: usize = 16;

/// How many signals are queued in the whole sandbox.
#[derive(Default)]
pub struct QueueCount {
    queued: AtomicU64,
    /// This limit applies however high `RLIMIT_SIGPENDING` is raised.
    max: AtomicU64,
}

impl QueueCount {
    pub fn set_max(&self, max: u64) {
        self.max.store(max, Relaxed);
    }

    pub fn queued(&self) -> u64 {
        self.queued.load(Relaxed)
    }

    fn has_reached(&self, limit: u64) -> bool {
        self.queued.load(Relaxed) >= limit.min(self.max.load(Relaxed))
    }
}

/// Marks the signal of a real timer, in a field that no guest can set. Anyone can claim `SI_TIMER`.
pub const FROM_TIMER: i32 = 1;

struct Queued(SigInfo, &'static QueueCount);

impl Drop for Queued {
    fn drop(&mut self) {
        self.1.queued.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
pub struct Pending {
    set: SignalSet,
    queue: VecDeque<Queued>,
}

impl Pending {
    pub fn set(&self) -> SignalSet {
        self.set
    }

    pub fn queued(&self) -> impl Iterator<Item = SigInfo> {
        self.queue.iter().map(|queued| queued.0)
    }

    /// `EAGAIN` if a real-time signal cannot be queued within `limit`.
    pub(super) fn push(
        &mut self,
        mut info: SigInfo,
        count: &'static QueueCount,
        limit: u64,
    ) -> SysResult<()> {
        let signal = info.signal();
        let from_timer = std::mem::take(&mut info.padding) == FROM_TIMER;
        if from_timer && self.count_overruns(&info) {
            return Ok(());
        }
        // Each timer has room for its one signal.
        if self.set.contains(signal) && !signal.is_realtime() && !from_timer {
            return Ok(());
        }
        if signal.is_realtime() && !from_timer && count.has_reached(limit) {
            if info.code != code::USER {
                return err(EAGAIN);
            }
            if self.set.contains(signal) {
                return Ok(());
            }
        }
        self.append(info, count);
        Ok(())
    }

    pub(super) fn append(&mut self, info: SigInfo, count: &'static QueueCount) {
        count.queued.fetch_add(1, Relaxed);
        self.queue.push_back(Queued(info, count));
        self.set = self.set | info.signal();
    }

    /// Adds a timer's expiries to its signal, if that is still queued.
    fn count_overruns(&mut self, info: &SigInfo) -> bool {
        let mut queued = self.queue.iter_mut().map(|queued| &mut queued.0);
        let Some(earlier) =
            queued.find(|earlier| earlier.timer_id() == info.timer_id() && earlier.number == info.number)
        else {
            return false;
        };
        let overruns = earlier.overruns().saturating_add(info.overruns()).saturating_add(1);
        *earlier = SigInfo::timer(info.signal(), info.timer_id().unwrap_or(0), overruns, info.fields[1]);
        true
    }

    /// Dequeues the oldest instance of the lowest-numbered signal in `wanted`. Fault signals come first.
    pub(super) fn take(&mut self, wanted: SignalSet) -> Option<SigInfo> {
        let ready = self.set & wanted;
        let signal = (ready & SignalSet::SYNCHRONOUS).lowest().or(ready.lowest())?;
        let is_it = |queued: &Queued| queued.0.signal() == signal;
        let position = self.queue.iter().position(is_it)?;
        let taken = self.queue.remove(position)?;
        if !self.queue.range(position..).any(is_it) {
            self.set = self.set - signal;
        }
        self.trim();
        Some(taken.0)
    }

    fn trim(&mut self) {
        if self.queue.capacity() > KEPT_ROOM.max(4 * self.queue.len()) {
            self.queue.shrink_to(KEPT_ROOM.max(2 * self.queue.len()));
        }
    }

    pub(super) fn discard(&mut self, signals: SignalSet) {
        if !(self.set & signals).is_empty() {
            self.discard_if(|info| signals.contains(info.signal()));
        }
    }

    pub(super) fn discard_if(&mut self, unwanted: impl Fn(&SigInfo) -> bool) {
        self.queue.retain(|queued| !unwanted(&queued.0));
        self.trim();
        self.set = self
            .queue
            .iter()
            .map(|queued| queued.0.signal())
            .fold(SignalSet::EMPTY, |set, signal: Signal| set | signal);
    }
}
