//! The part of execve(2) after the point of no return: the task switches to a program that has been loaded.

use super::AddressSpace;
use crate::auth::Credentials;
use crate::events::AuditEvent;
use crate::kernel::prelude::*;
use platform::Context;
use std::sync::atomic::Ordering::Relaxed;

/// A program that is loaded in an address space of its own, which no task has entered. Linux has `struct linux_binprm`.
pub struct Binprm {
    pub space: AddressSpace,
    pub credentials: Credentials,
    pub context: Context,
    /// What the task is to be called.
    pub name: Vec<u8>,
    /// The arguments, concatenated, each ending in a NUL.
    pub arguments: Vec<u8>,
}

impl Task {
    /// Has the other threads exit.
    pub fn begin_de_thread(&self) -> SysResult<()> {
        let mut state = self.process.state.lock();
        if self.is_exiting() {
            return err(EINTR);
        }
        state.executing = Some(self.tid());
        state.threads.values().filter(|task| task.tid() != self.tid()).for_each(|task| task.request_exit());
        Ok(())
    }

    pub fn is_only_thread(&self) -> bool {
        self.process.state.lock().threads.len() == 1
    }

    /// For the only thread of a process. `EINTR` if it was killed while it waited to become that.
    pub async fn commit_exec(&self, program: Binprm) -> SysResult<()> {
        if !self.is_only_thread() {
            return err(EINTR);
        }
        self.become_leader();
        self.unshare_files()?;
        self.release_mm().await;
        take_on(self, program.credentials);
        let executable = program.space.memory.executable.clone();
        self.set_space(Some(program.space));
        self.files().close_for_exec();
        self.reset_signals_for_exec();
        self.process.delete_posix_timers();
        {
            let mut relations = self.process.relations.lock();
            (relations.has_executed, relations.exit_signal) = (true, Some(abi::signal::Signal::CHLD));
        }
        self.kernel.listeners.audit(|| AuditEvent::Exec {
            pid: self.process.pid,
            uid: self.credentials().uid.effective,
            program: executable.location.path(self),
            arguments: program.arguments,
        });
        self.info.lock().name = program.name;
        *self.context.lock() = program.context;
        Ok(())
    }

    fn become_leader(&self) {
        let process = &self.process;
        let mut task_set = self.kernel.tasks.lock();
        if let Some(leader) = process.leader().filter(|_| !self.is_leader()) {
            task_set.forget_tracer(&leader);
        }
        let mut state = process.state.lock();
        state.executing = None;
        if self.tid() != process.pid
            && let Some(task) = task_set.tasks.remove(&self.tid())
        {
            self.tid.store(process.pid, Relaxed);
            state.leader = Arc::downgrade(&task);
            state.threads = [(process.pid, task.clone())].into();
            task_set.tasks.insert(process.pid, task);
            drop(state);
            process.ended.notify_all();
        }
    }
}

fn take_on(task: &Task, mut credentials: Credentials) {
    let old = task.credentials();
    // A tracer may have attached while the program was being loaded. None can while the task set is locked.
    let task_set = credentials.exposes_more_than(&old).then(|| task.kernel.tasks.lock());
    let is_unsafe = task_set.is_some() && !task.is_tracer_privileged(&old.namespace);
    if is_unsafe {
        let confined = Credentials { no_new_privileges: true, ..Credentials::clone(&old) }
            .after_exec(Default::default());
        credentials = Credentials { no_new_privileges: old.no_new_privileges, ..confined };
    }
    task.set_credentials(credentials);
}
