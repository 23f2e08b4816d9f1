//! Matches the Sentry's list of processes with the host's stubs.
//!
//! A process that calls exec between the two looks has another stub by the second, and the host's list of children may
//! skip one while another exits. So the Sentry is asked again about each process whose stub was not found.

use client::protocol::ProcessInfo;
use sentry::config::ProcessSummary;
use std::collections::{HashMap, HashSet};

/// A broken Sentry may name a stub that never exists.
const MAX_RETRIES: u32 = 32;

/// The host's id of each stub, by its id in the Sentry's namespace.
type HostIds = HashMap<i32, i32>;

#[derive(Default)]
pub struct ProcessList {
    last: Vec<ProcessSummary>,
    retry: Option<Retry>,
}

struct Retry {
    count: u32,
    /// The host pid of each process whose stub an earlier try found.
    found: HashMap<i32, i32>,
    /// The processes that every try has listed and none has found.
    missing: HashSet<i32>,
}

impl ProcessList {
    /// Takes in a list of the Sentry's. `None` if it must be asked again.
    pub fn update(&mut self, listed: Vec<ProcessSummary>, mut host_ids: HostIds) -> Option<Vec<ProcessInfo>> {
        self.last = listed;
        let earlier = self.retry.take();
        let processes = self.describe(|process| {
            host_ids.remove(&process.stub).or_else(|| earlier.as_ref()?.found.get(&process.pid).copied())
        });
        let found: HashMap<_, _> = processes.iter().map(|process| (process.pid, process.host_pid)).collect();
        // Those that started after the first try are not waited for, or a busy sandbox would never be done.
        let is_missing = |pid: &i32| {
            !found.contains_key(pid) && earlier.as_ref().is_none_or(|it| it.missing.contains(pid))
        };
        let missing: HashSet<_> = self.last.iter().map(|process| process.pid).filter(is_missing).collect();
        let count = earlier.map_or(0, |it| it.count);
        if missing.is_empty() || count == MAX_RETRIES {
            return Some(processes);
        }
        self.retry = Some(Retry { count: count + 1, found, missing });
        None
    }

    /// For a Sentry that can no longer be asked.
    pub fn give_up(&mut self) {
        self.retry = None;
    }

    /// The Sentry's last list, without the processes whose stubs have gone since.
    pub fn remaining(&self, mut host_ids: HostIds) -> Vec<ProcessInfo> {
        self.describe(|process| host_ids.remove(&process.stub))
    }

    fn describe(&self, mut host_pid: impl FnMut(&ProcessSummary) -> Option<i32>) -> Vec<ProcessInfo> {
        let describe = |process: &ProcessSummary| {
            let host_pid = host_pid(process)?;
            let ProcessSummary { pid, parent, uid, threads, command, .. } = process.clone();
            Some(ProcessInfo { pid, parent, uid, threads, host_pid, command })
        };
        self.last.iter().filter_map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `listed` has pids and stubs. Each of `living` is a stub, whose host pid is 1000 more.
    fn update(list: &mut ProcessList, listed: &[(i32, i32)], living: &[i32]) -> Option<Vec<(i32, i32)>> {
        let summary = |&(pid, stub): &(i32, i32)| ProcessSummary {
            pid,
            parent: 0,
            uid: 0,
            threads: 1,
            stub,
            command: String::new(),
        };
        let host_ids = living.iter().map(|stub| (*stub, stub + 1000)).collect();
        let processes = list.update(listed.iter().map(summary).collect(), host_ids)?;
        Some(processes.iter().map(|process| (process.pid, process.host_pid)).collect())
    }

    #[test]
    fn processes_that_call_exec_in_turn_are_all_listed() {
        let mut list = ProcessList::default();
        assert_eq!(update(&mut list, &[(1, 10), (2, 20)], &[10, 21]), None);
        let processes = update(&mut list, &[(1, 10), (2, 21), (3, 30)], &[11, 21]);
        assert_eq!(processes, Some(vec![(1, 1010), (2, 1021)]));
        // The next list owes nothing to that one.
        assert_eq!(update(&mut list, &[(1, 11)], &[]), None);
        assert_eq!(update(&mut list, &[], &[]), Some(vec![]));
    }

    #[test]
    fn a_stub_that_never_exists_is_given_up() {
        let mut list = ProcessList::default();
        (0..MAX_RETRIES).for_each(|_| assert_eq!(update(&mut list, &[(1, 10), (2, 20)], &[10]), None));
        assert_eq!(update(&mut list, &[(1, 10), (2, 20)], &[10]), Some(vec![(1, 1010)]));
    }
}
