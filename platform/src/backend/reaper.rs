//! Handles the exit of a stub, and decides when to report it to the stub's task.
//!
//! The host's OOM killer kills every process of an address space, but waits only for the one that it chose before it
//! may kill again. The memory is freed when the last has exited. Until then no death is reported, since handling it
//! would allocate pages.

use super::Stubs;
use crate::backend::process::HostProcess;
use crate::backend::{ptrace, seccomp};
use crate::host::headroom;
use crate::host::process::{self, Change, Death};
use crate::runtime::Instant;
use std::time::Duration;

/// How long to wait for the rest of the address space to die. It does not if a user, and not the OOM killer, sent the
/// signal.
const WAIT_FOR_OTHERS: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// For the monitor's thread.
pub fn child_changed(stubs: &Stubs, pid: i32, change: Change) {
    let was_killed = matches!(change, Change::Died(Death::Killed(libc::SIGKILL)));
    let victim = was_killed.then(|| stubs.find(pid)).flatten().filter(|it| !it.was_killed());
    let others =
        victim.and_then(|victim| headroom::give_up_during(|| await_deaths(victim.others_in_space())));
    announce(stubs, pid, change);
    others.into_iter().flatten().for_each(|(pid, change)| announce(stubs, pid, change));
}

fn await_deaths(mut living: Vec<i32>) -> Vec<(i32, Change)> {
    let (deadline, mut changes) = (Instant::after(WAIT_FOR_OTHERS), Vec::new());
    while let Some(&pid) = living.last().filter(|_| Instant::now() < deadline) {
        match process::wait(pid, false) {
            Some(change) => {
                living.pop_if(|_| matches!(change.1, Change::Died(_)));
                changes.push(change);
            }
            None => std::thread::park_timeout(POLL_INTERVAL),
        }
    }
    changes
}

fn announce(stubs: &Stubs, pid: i32, change: Change) {
    match change {
        Change::Stopped { signal, event } => ptrace::tracer::stopped(stubs, pid, signal, event),
        Change::Died(death) => {
            if !HostProcess::reaped(stubs, pid, death) {
                seccomp::approver::child_died_early(stubs, pid);
                ptrace::tracer::forget_early(stubs, pid);
            }
        }
    }
}
