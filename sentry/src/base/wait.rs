//! Wait queues. No syscall blocks a Sentry thread: it tries, registers on a queue, sleeps, and tries again.
//!
//! `Watcher::notify` runs with the queue locked, and often with the notifying object's lock too. It may
//! take only leaf locks and notify other queues; it must not poll a file or drop a `Watch`.

use abi::errno::*;
use abi::poll::Events;
use platform::sync::Mutex;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Poll, Waker};

pub trait Watcher: Send + Sync {
    fn notify(&self, events: Events);

    /// Whether it would take the event for itself: of such watchers, only the first hears of it.
    fn is_exclusive(&self) -> bool {
        false
    }
}

/// The watchers of one object. Clones share the queue.
#[derive(Clone, Default)]
pub struct WaitQueue(Arc<Mutex<Watchers>>);

#[derive(Default)]
struct Watchers {
    next_key: u64,
    entries: BTreeMap<u64, (Events, Arc<dyn Watcher>)>,
}

impl WaitQueue {
    /// Until the result is dropped, tells `watcher` of `events`, and always of errors and hang-ups.
    pub fn watch(&self, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        let mut watchers = self.0.lock();
        let key = watchers.next_key;
        watchers.next_key += 1;
        watchers.entries.insert(key, (events | Events::ALWAYS, watcher));
        Watch(smallvec::smallvec![(self.clone(), key)])
    }

    pub fn notify(&self, events: Events) {
        let mut is_taken = false;
        for (wanted, watcher) in self.0.lock().entries.values() {
            if wanted.intersects(events)
                && (events.intersects(Events::ALWAYS)
                    || !watcher.is_exclusive()
                    || !std::mem::replace(&mut is_taken, true))
            {
                watcher.notify(events);
            }
        }
    }

    pub fn is_watched(&self) -> bool {
        !self.0.lock().entries.is_empty()
    }

    pub fn notify_all(&self) {
        self.notify(Events::all());
    }
}

/// A registration on some wait queues, removed on drop. The default is on none.
#[derive(Default)]
#[must_use]
pub struct Watch(SmallVec<[(WaitQueue, u64); 2]>);

impl Watch {
    pub fn and(mut self, mut other: Self) -> Self {
        self.0.append(&mut other.0);
        self
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        for (queue, key) in &self.0 {
            // The watcher's own drop runs after the queue is unlocked.
            let entry = queue.0.lock().entries.remove(key);
            drop(entry);
        }
    }
}

/// Wakes one future. A wake-up that comes before the wait is remembered.
#[derive(Default)]
pub struct Notify(Mutex<(bool, Option<Waker>)>);

impl Notify {
    pub fn wake(&self) {
        let waker = {
            let mut state = self.0.lock();
            state.0 = true;
            state.1.take()
        };
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Whether its future waits, and has not been woken.
    pub fn has_sleeper(&self) -> bool {
        self.0.lock().1.is_some()
    }

    pub async fn notified(&self) {
        std::future::poll_fn(|context| {
            let mut state = self.0.lock();
            if std::mem::take(&mut state.0) {
                return Poll::Ready(());
            }
            state.1 = Some(context.waker().clone());
            Poll::Pending
        })
        .await
    }
}

impl Watcher for Notify {
    fn notify(&self, _: Events) {
        self.wake();
    }
}

/// Why a wait ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitError {
    Interrupted,
    TimedOut,
}

impl From<WaitError> for Errno {
    #[track_caller]
    fn from(error: WaitError) -> Self {
        errno(match error {
            WaitError::Interrupted => ERESTARTSYS,
            WaitError::TimedOut => ETIMEDOUT,
        })
    }
}
