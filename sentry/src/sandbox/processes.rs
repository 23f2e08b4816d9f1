//! Listing and signalling every process, for the supervisor.

use crate::base::Notify;
use crate::config::ProcessSummary;
use crate::kernel::prelude::*;
use crate::kernel::task::Process;
use abi::signal::{SigInfo, Signal, code};
use platform::runtime::{Instant, Timer};
use std::time::Duration;

/// How much of a command line a listing shows.
const MAX_COMMAND: u64 = 200;
/// A guest can keep its child's stub from starting.
const MAX_START: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

impl super::Sandbox {
    fn processes(&self) -> Vec<Arc<Process>> {
        self.kernel.tasks.lock().processes().cloned().collect()
    }

    pub fn signal_all(&self, signal: Signal) {
        for process in self.processes() {
            let _ = process.send_signal(SigInfo::from_sender(signal, code::USER, 0, 0));
        }
    }

    pub async fn list_processes(&self) -> Vec<ProcessSummary> {
        // fork(2) returns before the child's stub has told its id, which the list needs.
        let is_starting = |process: &Arc<Process>| {
            process.threads().iter().any(|task| task.with_space(|thread, _| thread.host_pid()) == Some(0))
        };
        let (processes, deadline) = (self.processes(), Instant::after(MAX_START));
        while processes.iter().any(is_starting) && Instant::now() < deadline {
            let notify = Arc::new(Notify::default());
            let waker = notify.clone();
            let _timer = Timer::new(Instant::after(POLL_INTERVAL), move || waker.wake());
            notify.notified().await;
        }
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
