//! Listing and signalling every process, for the supervisor.

use crate::config::ProcessSummary;
use crate::kernel::prelude::*;
use crate::kernel::task::Process;
use abi::signal::{SigInfo, Signal, code};

/// How much of a command line a listing shows.
const MAX_COMMAND: u64 = 200;

impl super::Sandbox {
    fn processes(&self) -> Vec<Arc<Process>> {
        self.kernel.tasks.lock().processes().cloned().collect()
    }

    pub fn signal_all(&self, signal: Signal) {
        for process in self.processes() {
            let _ = process.send_signal(SigInfo::from_sender(signal, code::USER, 0, 0));
        }
    }

    pub fn list_processes(&self) -> Vec<ProcessSummary> {
        self.processes().iter().filter_map(|process| summarise(process)).collect()
    }
}

/// `None` for a zombie.
fn summarise(process: &Process) -> Option<ProcessSummary> {
    let threads = process.threads();
    let (task, stub) = threads.iter().find_map(|task| Some((task, task.thread().ok()?.host_pid())))?;
    let arguments = task.memory().ok()?.layout().arguments;
    let mut line = vec![0; arguments.end.saturating_sub(arguments.start).min(MAX_COMMAND) as usize];
    task.read_remotely(UserAddr(arguments.start), &mut line);
    Some(ProcessSummary {
        pid: process.pid,
        parent: process.parent_pid(),
        uid: task.credentials().uid.effective,
        threads: threads.len() as u32,
        stub,
        command: String::from_utf8_lossy(&line).replace('\0', " ").trim_end().into(),
    })
}
