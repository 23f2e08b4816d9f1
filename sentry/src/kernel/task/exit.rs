//! Thread and process exit.

use super::{Process, ProcessState, RunState, TaskSet, TaskState};
use crate::kernel::core_dump::Crash;
use crate::kernel::futex;
use crate::kernel::prelude::*;
use crate::vfs::{FdTableUser, FsContext};
use abi::process::WaitStatus;
use abi::signal::{SigInfo, Signal};
use platform::runtime::{Instant, Timer};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How long an exiting thread has to stop, so that its robust futexes can be released, before it is killed.
const GRACE: Duration = Duration::from_millis(200);

impl ProcessState {
    /// Has every thread exit. The first status stands.
    pub fn begin_exit(&mut self, status: WaitStatus) {
        self.exit.get_or_insert(status);
        self.stop = None;
        self.is_killed |= status == WaitStatus::Killed(Signal::KILL);
        self.threads.values().for_each(|task| task.request_exit());
    }
}

impl Task {
    pub(super) fn request_exit(&self) {
        if self.exiting.swap(true, Relaxed) {
            return self.notify.wake();
        }
        self.alert();
        self.start_exit_deadline();
    }

    fn start_exit_deadline(&self) {
        let Ok(thread) = self.thread().map(|thread| Arc::downgrade(&thread)) else { return };
        let kill = move || _ = thread.upgrade().map(|thread| thread.kill());
        let mm_release = &mut self.info.lock().mm_release;
        match &mut mm_release.deadline_after_thaw {
            Some(is_due) => *is_due = true,
            None => mm_release.deadline = Some(Timer::new(Instant::after(GRACE), kill)),
        }
    }

    /// A parked task cannot release its robust futexes, so its stub must last until the thaw.
    pub(in crate::kernel) fn suspend_exit_deadline(&self) {
        let mm_release = &mut self.info.lock().mm_release;
        mm_release.deadline_after_thaw = Some(mm_release.deadline.take().is_some());
    }

    pub(in crate::kernel) fn resume_exit_deadline(&self) {
        let is_due = self.info.lock().mm_release.deadline_after_thaw.take();
        if is_due == Some(true) {
            self.start_exit_deadline();
        }
    }

    /// exit(2)
    pub fn exit_thread(&self, status: WaitStatus) {
        self.info.lock().own_exit = Some(status);
        self.exiting.store(true, Relaxed);
        self.signal_pending.store(true, Relaxed);
    }

    /// exit_group(2), or death by a signal.
    pub fn exit_process(&self, status: WaitStatus) {
        self.exit_process_with(status, None)
    }

    pub fn exit_process_with(&self, status: WaitStatus, crash: Option<Box<Crash>>) {
        let mut state = self.process.state.lock();
        // A thread that another's execve(2) has ended must not set the process's exit status.
        if !self.exiting.swap(true, Relaxed) {
            if state.exit.is_none() {
                state.crash = crash;
            }
            state.begin_exit(status);
        }
        self.signal_pending.store(true, Relaxed);
    }

    /// Linux's `mm_release`. On exit and exec: releases robust futexes, clears and wakes `clear_child_tid`, and wakes a
    /// vfork parent.
    pub async fn release_mm(&self) {
        let mm_release = std::mem::take(&mut self.info.lock().mm_release);
        futex::release_robust_list(self, mm_release.robust_list).await;
        self.kernel.futexes.abandon_locks(self);
        let is_shared = self.memory().is_ok_and(|memory| memory.is_shared());
        if is_shared {
            self.with_space(|thread, _| thread.flush());
            if !mm_release.clear_tid.is_null() && self.publish(mm_release.clear_tid.cast(), &0u32).is_ok() {
                futex::wake_one(self, mm_release.clear_tid);
            }
        }
        if let Some(parent) = mm_release.vfork_parent {
            parent.end();
        }
    }

    /// The first thing that an exiting task does: it takes part in a core dump, and tells its tracer.
    pub async fn begin_exit(&self) -> RunState {
        if self.process.state.lock().crash.is_some() {
            self.info.lock().mm_release.deadline = None;
            Box::pin(self.take_part_in_dump()).await;
        }
        if self.is_traced() {
            self.info.lock().mm_release.deadline = None;
            let status = self.process.state.lock().exit.unwrap_or(self.own_status());
            if self.begin_exit_stop(status).await {
                return RunState::ExitStop;
            }
        }
        RunState::Exit
    }

    /// The last thing that a task does.
    pub async fn finish(&self) {
        self.close_task_work();
        self.release_mm().await;
        self.record_memory_use();
        // This thread's slot may be reused by a task with another descriptor table.
        self.files().collect_closes(|_, _| true);
        self.set_space(None);
        self.leave_undo_list();
        self.leave_listeners();
        self.set_files(FdTableUser::new(self.kernel.vfs));
        self.set_fs(FsContext::new(self.kernel.vfs, 0));
        let ipc = self.ipc();
        self.set_namespaces(self.kernel.initial_namespaces.clone());
        self.set_task_state(TaskState::Exited);
        let status = self.leave_process();
        if !self.is_leader() {
            self.process.ended.notify_all();
        }
        status.inspect(|_| ipc.remove_orphans(self.pid()));
        drop(ipc);
        if let Some(status) = status {
            if self.process.is_init() {
                self.end_namespace().await;
            }
            self.finish_process(status);
        }
    }

    fn own_status(&self) -> WaitStatus {
        self.info.lock().own_exit.unwrap_or(WaitStatus::Exited(0))
    }

    /// If this was the last thread, returns how the process has ended.
    fn leave_process(&self) -> Option<WaitStatus> {
        let process = &self.process;
        let mut task_set = self.kernel.tasks.lock();
        task_set.departed = (task_set.departed.0 + self.cpu_time(), task_set.departed.1 + self.sleeps());
        task_set.detach_all(self);
        if self.work_flags().contains(super::WorkFlags::FROZEN) {
            // Its cgroup may have been waiting for it alone.
            process.cgroup().report_status(self.kernel, &task_set);
        }
        let status = process.state.lock().exit.unwrap_or(self.own_status());
        if !self.is_leader() && !self.leave_exit_to_tracer(status) {
            task_set.release_thread(self);
        }
        let mut state = process.state.lock();
        if state.stop.is_some() && self.has_joined_stop(&state) {
            state.stopped_threads -= 1;
        }
        state.threads.remove(&self.tid());
        state.exited_threads = state.exited_threads + self.usage();
        if state.threads.is_empty() {
            let status = state.leader.upgrade().map_or(status, |leader| leader.own_status());
            return Some(*state.exit.get_or_insert(status));
        }
        if let Some(executing) = state.executing.and_then(|tid| state.threads.get(&tid)) {
            executing.notify.wake();
        }
        if state.crash.is_some() {
            state.threads.values().for_each(|thread| thread.notify.wake());
        }
        state.retarget_shared_pending();
        let stopped = state.complete_stop();
        drop((state, task_set));
        stopped.into_iter().for_each(|status| _ = process.notify_parent(status));
        None
    }

    /// When an init exits, every process of its PID namespace is killed. The exit of a nested namespace's init is
    /// reported only after they have ended.
    async fn end_namespace(&self) {
        let pids = &self.process.pids;
        let others: Vec<_> = {
            let task_set = self.kernel.tasks.lock();
            pids.close();
            let is_ours = |other: &&Arc<Process>| other.pid != self.process.pid && other.pids.is_within(pids);
            task_set.processes().filter(is_ours).cloned().collect()
        };
        others.iter().for_each(|other| other.state.lock().begin_exit(WaitStatus::Killed(Signal::KILL)));
        for other in others.iter().filter(|_| !pids.is_initial()) {
            let _watch = other.ended.watch(abi::poll::Events::all(), self.watcher());
            while other.exit_status().is_none() {
                self.notify.notified().await;
            }
        }
    }

    fn finish_process(&self, status: WaitStatus) {
        let process = &self.process;
        process.timers.clear();
        let session = process.session();
        let terminal = session.terminal.lock().clone();
        if let Some(terminal) = terminal.filter(|_| session.id == process.pid) {
            terminal.leader_exited();
        }

        let mut task_set = self.kernel.tasks.lock();
        process.state.lock().is_zombie = true;
        process.leave_cgroup(&task_set);
        task_set.reparent_children(process);
        let group = process.group();
        if process.parent().is_some_and(|parent| group.is_tended_by(&parent)) {
            group.hang_up_if_orphaned();
        }
        process.ended.notify_all();
        if !process.leader().is_some_and(|leader| leader.leave_exit_to_tracer(status)) {
            task_set.announce_exit(process, status);
        }
    }
}

impl TaskSet {
    fn reparent_children(&mut self, process: &Process) {
        let children = std::mem::take(&mut process.relations.lock().children);
        if children.is_empty() {
            return;
        }
        let ancestors = std::iter::successors(process.parent(), |ancestor| ancestor.parent());
        let mut candidates = ancestors
            .take_while(|ancestor| Arc::ptr_eq(&ancestor.pids, &process.pids))
            .filter(|ancestor| ancestor.relations.lock().is_child_subreaper)
            .chain(process.pids.resolve(1).and_then(|init| self.process(init)));
        let adopter = candidates.find(|candidate| candidate.exit_status().is_none());
        for child in children.into_values() {
            let death_signal = {
                let mut relations = child.relations.lock();
                (relations.parent, relations.was_reparented, relations.exit_signal) =
                    (adopter.clone(), true, Some(Signal::CHLD));
                relations.parent_death_signal
            };
            if let Some(adopter) = &adopter {
                adopter.relations.lock().children.insert(child.pid, child.clone());
            }
            if let Some(signal) = death_signal {
                let _ =
                    child.send_signal(SigInfo::from_sender(signal, abi::signal::code::USER, process.pid, 0));
            }
            let group = child.group();
            let is_announced = child.state.lock().is_announced;
            if child.exit_status().is_some_and(|status| is_announced && !child.notify_parent(status)) {
                self.release(&child);
            } else if group.is_tended_by(process) {
                group.hang_up_if_orphaned();
            }
        }
    }
}
