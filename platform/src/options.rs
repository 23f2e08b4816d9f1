//! The platform's start-up options and errors.

use abi::errno::*;
use serde::{Deserialize, Serialize};

/// How a guest's syscalls are caught.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    Seccomp,
    Ptrace,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub backend: Backend,
    /// How many cores' worth of time the sandbox's cgroup allows, if it is limited.
    pub cpu_quota: Option<f64>,
    pub has_memory_limit: bool,
    pub has_fast_paths: bool,
}

/// One line that names the cause.
#[derive(Debug)]
pub struct StartError(pub(crate) String);

impl std::fmt::Display for StartError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for StartError {}

impl From<Errno> for StartError {
    fn from(error: Errno) -> Self {
        Self(format!("cannot start a guest process: {error}"))
    }
}

pub(crate) fn unreachable_guest(error: Errno) -> String {
    if error == ESRCH {
        return "cannot start a guest process: its stub was killed".into();
    }
    format!("cannot reach a guest process's memory: {error} (kernel.yama.ptrace_scope must be 0 or 1)")
}
