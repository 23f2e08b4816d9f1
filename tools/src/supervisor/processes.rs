//! The guest processes that were started from outside, with the statuses of those that have ended.

use client::protocol::{Exit, ExitStatus, ProcessId};
use std::collections::{HashMap, VecDeque};

/// How many ended processes can still be waited for.
const MAX_ENDED: usize = 1024;

/// The Sentry's reports can change only entries that the supervisor has made, so they cannot make the table grow.
pub struct ProcessTable {
    entries: HashMap<ProcessId, State>,
    /// Oldest first.
    ended: VecDeque<ProcessId>,
    last_id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The Sentry has not yet said whether it could load the program.
    Loading,
    Running {
        pid: i32,
    },
    Ended(Exit),
}

impl ProcessTable {
    pub fn new(has_first_process: bool) -> Self {
        let first = has_first_process.then_some((ProcessId::FIRST, State::Loading));
        Self { entries: first.into_iter().collect(), ended: VecDeque::new(), last_id: ProcessId::FIRST.0 }
    }

    pub fn add(&mut self) -> ProcessId {
        self.last_id += 1;
        self.entries.insert(ProcessId(self.last_id), State::Loading);
        ProcessId(self.last_id)
    }

    pub fn get(&self, id: ProcessId) -> Option<State> {
        self.entries.get(&id).copied()
    }

    pub fn any_running(&self) -> bool {
        self.entries.len() > self.ended.len()
    }

    pub fn any_loading(&self) -> bool {
        self.entries.values().any(|state| *state == State::Loading)
    }

    pub fn set_running(&mut self, id: ProcessId, pid: i32) {
        if let Some(state @ State::Loading) = self.entries.get_mut(&id) {
            *state = State::Running { pid };
        }
    }

    pub fn remove_unloaded(&mut self, id: ProcessId) {
        if self.get(id) == Some(State::Loading) {
            self.entries.remove(&id);
        }
    }

    pub fn set_ended(&mut self, id: ProcessId, status: ExitStatus) {
        let Some(State::Running { pid }) = self.get(id) else { return };
        self.entries.insert(id, State::Ended(Exit { pid, status, timed_out: false }));
        self.ended.push_back(id);
        if self.ended.len() > MAX_ENDED {
            self.ended.pop_front().and_then(|oldest| self.entries.remove(&oldest));
        }
    }

    /// Records that the end of the sandbox has killed every process that still ran.
    pub fn set_all_killed(&mut self, timed_out: bool) {
        for state in self.entries.values_mut() {
            if let State::Running { pid } = *state {
                *state = State::Ended(Exit { pid, status: ExitStatus::KILLED, timed_out });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_old_processes_nor_false_reports_fill_the_table() {
        let mut table = ProcessTable::new(false);
        for pid in 0..2 * MAX_ENDED as i32 {
            let id = table.add();
            for id in [id, id, ProcessId(u64::MAX - id.0)] {
                table.set_running(id, pid);
                table.set_ended(id, ExitStatus::Exited(1));
            }
        }
        assert_eq!((table.entries.len(), table.ended.len()), (MAX_ENDED, MAX_ENDED));
        assert_eq!(table.get(ProcessId(MAX_ENDED as u64)), None);
        assert!(matches!(table.get(ProcessId(MAX_ENDED as u64 + 1)), Some(State::Ended(_))));
    }
}
