//! Runs guest code and touches its memory.

pub mod host;
pub mod runtime;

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
}

#[derive(Debug)]
pub struct StartError(String);

impl std::fmt::Display for StartError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for StartError {}

pub struct Platform;

impl Platform {
    /// Starts the first stub. Call it once, with no other thread running, after capabilities are dropped and
    /// Landlock is applied, and before the Sentry's seccomp filter is.
    pub fn start(_options: &Options) -> Result<&'static Self, StartError> {
        todo!()
    }

    /// Runs `main` on the workers, with the calling thread as their monitor. It never returns: `main`
    /// ends the process, whose PID namespace takes every stub with it.
    pub fn run(&'static self, _main: impl Future<Output = ()> + Send + 'static) -> ! {
        todo!()
    }
}
