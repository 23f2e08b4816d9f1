//! Tracks whether guests are waiting for terminal input. While none is, the console leaves the input to other host
//! processes.

use crate::base::{WaitQueue, Watcher};
use crate::kernel::prelude::*;
use abi::poll::Events;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

#[derive(Default)]
pub struct InputWaiters {
    /// Reads, polls and epoll entries that wait for input.
    waiters: AtomicUsize,
    /// A read that could not wait has found nothing since keys last came.
    has_missed: AtomicBool,
    /// How often keys have come. Each time uses up the request for a line.
    pub deliveries: AtomicU64,
    /// Notified when this state or the terminal's mode changes.
    pub changes: WaitQueue,
}

struct Waiter(Arc<dyn Watcher>, Arc<InputWaiters>);

impl InputWaiters {
    /// A watcher that counts as a waiter until it is dropped.
    pub fn count(self: &Arc<Self>, watcher: Arc<dyn Watcher>) -> Arc<dyn Watcher> {
        self.waiters.fetch_add(1, SeqCst);
        self.changes.notify_all();
        Arc::new(Waiter(watcher, self.clone()))
    }

    pub fn note_miss(&self) {
        if !self.has_missed.swap(true, SeqCst) {
            self.changes.notify_all();
        }
    }

    pub fn note_delivery(&self) {
        self.has_missed.store(false, SeqCst);
        self.deliveries.fetch_add(1, SeqCst);
        self.changes.notify_all();
    }

    pub fn exists(&self) -> bool {
        self.waiters.load(SeqCst) > 0 || self.has_missed.load(SeqCst)
    }
}

impl Watcher for Waiter {
    fn notify(&self, events: Events) {
        self.0.notify(events);
    }

    fn is_exclusive(&self) -> bool {
        self.0.is_exclusive()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.1.waiters.fetch_sub(1, SeqCst);
        self.1.changes.notify_all();
    }
}
