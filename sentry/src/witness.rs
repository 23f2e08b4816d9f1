//! What only the Sentry can tell an audit log. As with `log`, the process has one listener, or none.

use crate::prelude::*;
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;

static LISTENER: OnceLock<Box<dyn Fn(Testimony) + Send + Sync>> = OnceLock::new();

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
