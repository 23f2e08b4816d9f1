//! What only the Sentry can tell an audit log, and the user of limits. As with `log`, each has one listener, or none.

use crate::prelude::*;
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

static LISTENER: OnceLock<Box<dyn Fn(Testimony) + Send + Sync>> = OnceLock::new();
static LIMIT_LISTENER: OnceLock<Box<dyn Fn(Limit) + Send + Sync>> = OnceLock::new();
/// A bit for each `Limit`.
static LIMITS_TOLD: AtomicU8 = AtomicU8::new(0);

#[derive(Serialize, Deserialize)]
pub enum Testimony {
    /// A program is about to run. A script's is its interpreter.
    Exec {
        pid: Pid,
        uid: Uid,
        program: Vec<u8>,
        /// End to end, each with its NUL.
        arguments: Vec<u8>,
    },
    /// A process or a thread was refused, since there are too many.
    TaskLimit,
}

pub fn listen(listener: impl Fn(Testimony) + Send + Sync + 'static) {
    LISTENER.get_or_init(|| Box::new(listener));
}

/// `testimony` is called only if there is a listener.
pub(crate) fn report(testimony: impl FnOnce() -> Testimony) {
    if let Some(listener) = LISTENER.get() {
        listener(testimony());
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    Tasks,
    /// The host has refused a process or a thread.
    HostTasks,
    /// The host has killed a process, perhaps for want of memory.
    Memory,
}

pub fn listen_for_limits(listener: impl Fn(Limit) + Send + Sync + 'static) {
    LIMIT_LISTENER.get_or_init(|| Box::new(listener));
}

/// A refusal is told once for each command from outside, since a fork bomb meets it without end.
pub(crate) fn reach(limit: Limit) {
    let bit = 1 << limit as u8;
    if limit == Limit::Memory || LIMITS_TOLD.fetch_or(bit, Relaxed) & bit == 0 {
        LIMIT_LISTENER.get().inspect(|listener| listener(limit));
    }
}

pub(crate) fn forget_limits() {
    LIMITS_TOLD.store(0, Relaxed);
}
