//! Pauses and resumes a sandbox without the Sentry's help.
//!
//! This uses SIGSTOP and not the cgroup freezer, which needs a cgroup and would freeze the supervisor too. The Sentry
//! is stopped first, since it could continue a stub. While it is stopped it reaps no stub, so their pids cannot be
//! reused.

use super::memory_stats;
use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process};
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// A thread cannot stop in the middle of a slow write to a disk.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

fn signal_stub(stub: i32, signal: Signal) {
    // The stub may have exited.
    let _ = Pid::from_raw(stub).map(|stub| kill_process(stub, signal));
}

pub fn pause(sentry: Pid) -> Result<()> {
    stop(sentry).or_else(|error| resume(sentry).and(Err(error)))
}

/// Stops the sandbox. Even if it fails, every process has been sent SIGSTOP.
pub fn stop(sentry: Pid) -> Result<()> {
    let outcome = stop_sentry(sentry);
    stop_stubs(sentry);
    let finds_stubs = std::path::Path::new(&format!("/proc/{sentry}/task/{sentry}/children")).exists();
    ensure!(finds_stubs, "this host's kernel was built without CONFIG_PROC_CHILDREN");
    outcome
}

fn stop_sentry(sentry: Pid) -> Result<()> {
    kill_process(sentry, Signal::STOP)?;
    let options =
        WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let started = Instant::now();
    while rustix::process::waitid(WaitId::Pid(sentry), options)?.is_none() {
        ensure!(started.elapsed() < STOP_TIMEOUT, "the container does not stop");
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn stop_stubs(sentry: Pid) {
    // A fork that the Sentry approved before it stopped may still add a stub, so repeat until there is no new one.
    let mut stopped = HashSet::new();
    loop {
        let running: Vec<_> =
            memory_stats::stubs(sentry).into_iter().filter(|stub| stopped.insert(*stub)).collect();
        if running.is_empty() {
            return;
        }
        running.into_iter().for_each(|stub| signal_stub(stub, Signal::STOP));
    }
}

pub fn resume(sentry: Pid) -> Result<()> {
    resume_stubs(sentry);
    resume_sentry(sentry)
}

pub fn resume_stubs(sentry: Pid) {
    memory_stats::stubs(sentry).into_iter().for_each(|stub| signal_stub(stub, Signal::CONT));
}

pub fn resume_sentry(sentry: Pid) -> Result<()> {
    Ok(kill_process(sentry, Signal::CONT)?)
}
