//! Events that the Sentry reports to the supervisor: audit events, and limits that a guest has reached.

use abi::{Pid, Uid};
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

#[derive(Serialize, Deserialize)]
pub enum AuditEvent {
    /// A program is about to run. For a script, `program` is the interpreter.
    Exec {
        pid: Pid,
        uid: Uid,
        program: Vec<u8>,
        /// The arguments, concatenated, each ending in a NUL.
        arguments: Vec<u8>,
    },
    /// A process or a thread was refused, since there are too many.
    TaskLimit,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    Tasks,
    /// The host has refused a process or a thread.
    HostTasks,
    /// The host has killed a process, perhaps for want of memory.
    Memory,
}

type Listener<T> = OnceLock<Box<dyn Fn(T) + Send + Sync>>;

/// One sandbox's listeners. Each kind of event has at most one.
#[derive(Default)]
pub struct Listeners {
    audit: Listener<AuditEvent>,
    limits: Listener<Limit>,
    /// A bit for each `Limit`.
    reported_limits: AtomicU8,
}

impl Listeners {
    pub fn on_audit_event(&self, listener: impl Fn(AuditEvent) + Send + Sync + 'static) {
        self.audit.get_or_init(|| Box::new(listener));
    }

    pub fn on_limit(&self, listener: impl Fn(Limit) + Send + Sync + 'static) {
        self.limits.get_or_init(|| Box::new(listener));
    }

    /// Calls `event` only if there is a listener.
    pub(crate) fn audit(&self, event: impl FnOnce() -> AuditEvent) {
        if let Some(listener) = self.audit.get() {
            listener(event());
        }
    }

    /// A limit on tasks is reported once until `rearm_limits`, since a fork bomb reaches it without end.
    pub(crate) fn limit_reached(&self, limit: Limit) {
        let bit = 1 << limit as u8;
        if limit == Limit::Memory || self.reported_limits.fetch_or(bit, Relaxed) & bit == 0 {
            self.limits.get().inspect(|listener| listener(limit));
        }
    }

    pub(crate) fn rearm_limits(&self) {
        self.reported_limits.store(0, Relaxed);
    }
}
