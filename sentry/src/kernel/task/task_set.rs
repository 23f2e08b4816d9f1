//! The task set: every task and process group, by its id in the initial PID namespace.

use super::{Process, ProcessGroup};
use crate::events::{AuditEvent, Limit};
use crate::kernel::prelude::*;
use crate::pid::{FIRST_REUSED_PID, PID_LIMIT, PidNamespace, PidRef};
use platform::CpuTime;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

/// `kernel.threads-max`. Zombies count too.
pub const MAX_TASKS: usize = 32_000;

#[derive(Default)]
pub struct TaskSet {
    pub(super) tasks: BTreeMap<Pid, Arc<Task>>,
    pub(super) groups: BTreeMap<Pid, Arc<ProcessGroup>>,
    /// `pids.max`. The host cannot enforce it, since its count takes in the Sentry's own threads.
    pub limit: Option<u64>,
    /// Zombies have no host process for the host to count, or to kill when memory runs out.
    pub(super) quota: crate::base::Quota<128, { 16 << 10 }>,
    pub(super) last_pid: Pid,
    pub(super) has_wrapped: bool,
    /// How many tasks there have ever been.
    pub created: u64,
    /// The CPU time of the tasks that have exited, and how often they slept.
    pub(super) departed: (CpuTime, u64),
}

impl TaskSet {
    /// A thread, or the exited leader of a process that has not been reaped.
    pub fn task(&self, tid: Pid) -> SysResult<Arc<Task>> {
        self.tasks.get(&tid).cloned().or_errno(ESRCH)
    }

    pub fn process(&self, pid: Pid) -> SysResult<Arc<Process>> {
        self.tasks
            .get(&pid)
            .map(|task| &task.process)
            .filter(|process| process.pid == pid)
            .cloned()
            .or_errno(ESRCH)
    }

    pub fn group(&self, id: Pid) -> SysResult<Arc<ProcessGroup>> {
        self.groups.get(&id).cloned().or_errno(ESRCH)
    }

    pub fn tasks(&self) -> impl ExactSizeIterator<Item = &Arc<Task>> {
        self.tasks.values()
    }

    pub fn processes(&self) -> impl Iterator<Item = &Arc<Process>> {
        self.tasks.iter().filter(|(tid, task)| task.process.pid == **tid).map(|(_, task)| &task.process)
    }

    fn living(&self) -> impl Iterator<Item = &Arc<Task>> {
        self.tasks().filter(|task| task.process.state.lock().threads.contains_key(&task.tid()))
    }

    /// The CPU time of all tasks, running or exited.
    pub fn cpu_time(&self) -> CpuTime {
        self.living().fold(self.departed.0, |sum, task| sum + task.cpu_time())
    }

    /// How many times all tasks, running or exited, have slept.
    pub fn sleeps(&self) -> u64 {
        self.living().fold(self.departed.1, |sum, task| sum + task.sleeps())
    }

    pub fn last_pid(&self) -> Pid {
        self.last_pid
    }

    pub fn last_pid_in(&self, pids: &PidNamespace) -> Pid {
        if pids.is_initial() { self.last_pid } else { pids.last_number() }
    }

    pub fn set_last_pid_in(&mut self, pids: &PidNamespace, pid: Pid) {
        let pid = pid.min(PID_LIMIT - 1);
        if pids.is_initial() {
            (self.last_pid, self.has_wrapped) = (pid, true);
        } else {
            pids.set_last_number(pid);
        }
    }

    /// Fails unless there may be one more task.
    pub(super) fn make_room(&mut self, kernel: &Kernel) -> SysResult<()> {
        if self.tasks.len() >= MAX_TASKS || self.limit.is_some_and(|limit| self.tasks.len() as u64 >= limit) {
            kernel.listeners.audit(|| AuditEvent::TaskLimit);
            kernel.listeners.limit_reached(Limit::Tasks);
            return err(EAGAIN);
        }
        if self.quota.cover(&kernel.budget, self.tasks.len() + 1) { Ok(()) } else { err(ENOMEM) }
    }

    /// Never 1, which only a sandbox's init has.
    pub(super) fn allocate_pid(
        &mut self,
        kernel: &Kernel,
        pids: &Arc<PidNamespace>,
    ) -> SysResult<(Pid, PidRef)> {
        self.make_room(kernel)?;
        loop {
            self.last_pid = self.last_pid.max(1) + 1;
            if self.last_pid == PID_LIMIT {
                (self.last_pid, self.has_wrapped) = (FIRST_REUSED_PID, true);
            }
            let pid = self.last_pid;
            let names_group = || self.groups.values().any(|group| group.id == pid || group.session.id == pid);
            if !self.has_wrapped || !self.tasks.contains_key(&pid) && !names_group() && !pids.is_numbered(pid)
            {
                return Ok((pid, pids.pid_ref(pid)?));
            }
        }
    }

    /// Makes a new task known. The first of a process adds the process to its parent's children and to its group.
    pub(super) fn add(&mut self, task: &Arc<Task>) -> SysResult<()> {
        let process = &task.process;
        {
            let mut state = process.state.lock();
            if state.exit.is_some() || state.executing.is_some() {
                return err(ERESTARTNOINTR);
            }
            state.threads.insert(task.tid(), task.clone());
            if task.tid() == process.pid {
                state.leader = Arc::downgrade(task);
            }
        }
        if task.tid() == process.pid {
            if let Some(parent) = process.parent() {
                parent.relations.lock().children.insert(process.pid, process.clone());
            }
            self.join_group(process, process.group());
            process.serial.store(self.created + 1, Relaxed);
        }
        self.tasks.insert(task.tid(), task.clone());
        self.created += 1;
        Ok(())
    }

    /// Hands a zombie to its parent.
    pub fn announce_exit(&mut self, process: &Process, status: abi::process::WaitStatus) {
        process.state.lock().is_announced = true;
        if !process.notify_parent(status) {
            self.release(process);
        }
    }

    pub fn reap(&mut self, parent: &Process, child: &Process, usage: super::Usage) {
        self.release(child);
        let mut state = parent.state.lock();
        state.reaped_children = state.reaped_children + usage;
    }

    /// Forgets a thread that has exited, and is not a leader.
    pub fn release_thread(&mut self, task: &Task) {
        self.tasks.remove(&task.tid());
        self.quota.shrink(self.tasks.len());
    }

    /// Forgets a zombie.
    pub(super) fn release(&mut self, process: &Process) {
        let parent = process.relations.lock().parent.take();
        if let Some(parent) = parent {
            parent.relations.lock().children.remove(&process.pid);
        }
        self.leave_group(process);
        self.tasks.remove(&process.pid);
        self.quota.shrink(self.tasks.len());
        process.state.lock().is_reaped = true;
        process.ended.notify_all();
    }
}

impl Task {
    /// The task that this one knows by this id, where 0 means itself.
    pub fn find_or_self(&self, tid: Pid) -> SysResult<Arc<Task>> {
        self.kernel.tasks.lock().task(if tid == 0 { self.tid() } else { self.pid_from_user(tid)? })
    }
}
