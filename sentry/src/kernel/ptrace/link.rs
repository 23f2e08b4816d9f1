//! Attaching and detaching a tracee, and reporting its state to the tracer's wait(2).

use super::{Event, NO_SYSCALL, Options, Phase, PtraceLink, ResumeMode};
use crate::auth::Credentials;
use crate::kernel::prelude::*;
use crate::kernel::task::{Report, Selector, TaskSet, TaskState, WorkFlags};
use abi::process::{CloneFlags, WaitFlags, WaitStatus};
use abi::signal::{ActionFlags, SigAction, SigInfo, Signal};

impl PtraceLink {
    /// `options` is `Some` only for `PTRACE_SEIZE`.
    fn new(tracer: Arc<Task>, credentials: Arc<Credentials>, options: Option<Options>) -> Self {
        let (is_seized, options) = (options.is_some(), options.unwrap_or(Options::empty()));
        Self { tracer, credentials, is_seized, options, resume_mode: ResumeMode::default(), exit: None }
    }
}

impl Event {
    /// The ptrace event for a clone(2) with these flags.
    pub fn of_clone(flags: CloneFlags, exit_signal: Option<Signal>) -> Option<Self> {
        match exit_signal {
            _ if flags.contains(CloneFlags::UNTRACED) => None,
            _ if flags.contains(CloneFlags::VFORK) => Some(Self::Vfork),
            Some(Signal::CHLD) => Some(Self::Fork),
            _ => Some(Self::Clone),
        }
    }
}

impl TaskSet {
    fn link(&mut self, tracee: &Arc<Task>, link: PtraceLink) {
        link.tracer.process.relations.lock().tracees.push(tracee.clone());
        let mut tracing = tracee.tracing.lock();
        (tracing.link, tracing.syscall) = (Some(link), NO_SYSCALL);
        tracee.set_work_flags(WorkFlags::TRACED, true);
    }

    /// Removes the ptrace link, without resuming or reaping the tracee.
    pub fn forget_tracer(&mut self, tracee: &Task) -> Option<WaitStatus> {
        let link = {
            let mut tracing = tracee.tracing.lock();
            tracee.set_work_flags(WorkFlags::TRACED | WorkFlags::TRAPS, false);
            tracing.link.take()?
        };
        let tracer = &link.tracer.process;
        tracer.relations.lock().tracees.retain(|other| !std::ptr::eq(&**other, tracee));
        tracer.child_events.notify_all();
        link.exit
    }

    /// A tracee that has ended is then disposed of as if it had never been traced.
    pub fn detach(&mut self, tracee: &Task, signal: Option<Signal>) {
        match self.forget_tracer(tracee) {
            None => {
                tracee.end_stop(signal);
                tracee.alert();
            }
            Some(status) if tracee.is_leader() => self.announce_exit(&tracee.process, status),
            Some(_) => self.release_thread(tracee),
        }
    }

    /// For a tracer that is exiting.
    pub fn detach_all(&mut self, tracer: &Task) {
        let tracees = tracer.process.relations.lock().tracees.clone();
        for tracee in tracees.iter().filter(|tracee| tracee.check_tracer(tracer).is_ok()) {
            if tracee.with_link(|link| link.options.contains(Options::KILL_ON_EXIT)) == Some(true) {
                let _ = tracee.try_send_signal(SigInfo::kernel(Signal::KILL));
            }
            // A signal whose stop nobody has seen is still delivered.
            let unseen = tracee.current_stop().ok().filter(|stop| stop.phase == Phase::Unreported);
            let signal = unseen.and_then(|stop| match stop.cause {
                super::Cause::Signal(signal) if stop.info.is_some() => Some(signal),
                _ => None,
            });
            self.detach(tracee, signal);
        }
    }

    /// Puts a new task under its parent's tracer, if that is asked for. It stops before it runs.
    pub fn inherit_tracer(
        &mut self,
        parent: &Task,
        child: &Arc<Task>,
        flags: CloneFlags,
        event: Option<Event>,
    ) {
        let Some(link) = parent.with_link(|link| link.clone()) else { return };
        if flags.contains(CloneFlags::PTRACE) || event.is_some_and(|event| link.options.asks_for(event)) {
            self.link(child, PtraceLink { resume_mode: ResumeMode::default(), ..link });
            let number = parent.traced_syscall();
            child.tracing.lock().syscall = number;
            if !child.request_trap(WorkFlags::INTERRUPTED) {
                let _ = child.try_send_signal(SigInfo::kernel(Signal::STOP));
            }
        }
    }
}

impl Task {
    /// `PTRACE_ATTACH`, or with options, `PTRACE_SEIZE`.
    pub fn attach_to(&self, tracee: &Arc<Task>, options: Option<Options>) -> SysResult<()> {
        let mut task_set = self.kernel.tasks.lock();
        if Arc::ptr_eq(&self.process, &tracee.process)
            || !self.may_inspect(tracee, false)
            || tracee.task_state() == TaskState::Exited
            || tracee.is_traced()
        {
            return err(EPERM);
        }
        let tracer = task_set.task(self.tid())?;
        task_set.link(tracee, PtraceLink::new(tracer, self.credentials(), options));
        if options.is_none() {
            tracee.try_send_signal(SigInfo::kernel(Signal::STOP))?;
        }
        let state = tracee.process.state.lock();
        if state.stop.is_some() {
            tracee.set_work_flags(WorkFlags::INTERRUPTED, true);
            tracee.alert();
        }
        Ok(())
    }

    /// `PTRACE_TRACEME`. The tracer is the thread that made the process, or else another in that thread's group.
    pub fn trace_me(&self) -> SysResult<()> {
        let mut task_set = self.kernel.tasks.lock();
        let threads = self.process.parent().or_errno(EPERM)?.threads();
        let parent_thread = self.process.relations.lock().parent_thread;
        let tracer = threads
            .iter()
            .find(|thread| thread.tid() == parent_thread)
            .or(threads.first())
            .or_errno(EPERM)?;
        let (ours, theirs) = (self.credentials(), tracer.credentials());
        let is_equal = ours.namespace == theirs.namespace && theirs.permitted.contains(ours.permitted);
        let is_allowed = is_equal || theirs.has_in(&ours.namespace, Caps::SYS_PTRACE);
        if self.is_traced() || !is_allowed || !crate::vfs::landlock::may_trace(&theirs, &ours) {
            return err(EPERM);
        }
        let this = task_set.task(self.tid())?;
        task_set.link(&this, PtraceLink::new(tracer.clone(), ours, None));
        Ok(())
    }

    /// Keeps a task that has ended for its tracer to collect. False if it has none. The task set must be locked.
    pub fn leave_exit_to_tracer(&self, status: WaitStatus) -> bool {
        let is_traced = self.is_traced() && self.with_link(|link| link.exit = Some(status)).is_some();
        if is_traced {
            self.notify_tracer(status);
        }
        is_traced
    }

    pub(super) fn notify_tracer(&self, status: WaitStatus) {
        let Some(tracer) = self.tracer() else { return };
        let action = tracer.signal_action(Signal::CHLD);
        let is_unwanted = action.handler == SigAction::IGNORE || action.has(ActionFlags::NOCLDSTOP);
        let status = match status {
            WaitStatus::Trapped(_) if is_unwanted => None,
            WaitStatus::Trapped(code) => Some(WaitStatus::Trapped(code & 0x7f)),
            ended => Some(ended),
        };
        if let Some(status) = status {
            let _ = tracer.process.send_signal(self.describe(status));
        }
        tracer.process.child_events.notify_all();
    }

    fn describe(&self, status: WaitStatus) -> SigInfo {
        self.process.describe(Signal::CHLD, status).with_sender(self.tid(), self.credentials().uid.real)
    }

    fn take_trace_report(&self, flags: WaitFlags, threads: &[Arc<Task>]) -> Option<WaitStatus> {
        let tracing = &mut *self.tracing.lock();
        // A process is seen to end, or to have executed a program, after its other threads have been.
        let is_kin = |other: &Arc<Task>| Arc::ptr_eq(&other.process, &self.process) && !other.is_leader();
        let is_due = || !self.is_leader() || !threads.iter().any(is_kin);
        if let Some(exit) = tracing.link.as_ref()?.exit {
            return (is_due() && flags.contains(WaitFlags::EXITED)).then_some(exit);
        }
        let stop = tracing.stop.as_mut().filter(|stop| stop.phase == Phase::Unreported)?;
        if matches!(stop.cause, super::Cause::Event(Event::Exec, _)) && !is_due() {
            return None;
        }
        if !flags.contains(WaitFlags::NOWAIT) {
            stop.phase = Phase::Reported;
        }
        Some(WaitStatus::Trapped(stop.code))
    }
}

/// `Ok(None)` if there are tracees to wait for, but none has anything to report.
pub fn poll_tracees(
    task_set: &mut TaskSet,
    task: &Task,
    selector: Selector,
    flags: WaitFlags,
) -> SysResult<Option<Report>> {
    let tracees = task.process.relations.lock().tracees.clone();
    let mut outcome = err(ECHILD);
    for (index, tracee) in tracees.iter().enumerate() {
        let is_chosen = match selector {
            Selector::Any => true,
            Selector::Process(tid) => tracee.tid() == tid,
            Selector::Group(id) => tracee.process.group().id == id,
        };
        if !is_chosen || flags.contains(WaitFlags::NOTHREAD) && tracee.check_tracer(task).is_err() {
            continue;
        }
        outcome = Ok(None);
        let Some(status) = tracee.take_trace_report(flags, &tracees) else { continue };
        let process = &tracee.process;
        let usage = process.usage() + process.children_usage();
        let report = Report { info: task.info_to_user(tracee.describe(status)), status, usage };
        let is_own_child =
            tracee.is_leader() && process.parent().is_some_and(|it| Arc::ptr_eq(&it, &task.process));
        match status {
            _ if flags.contains(WaitFlags::NOWAIT) => {}
            // Move it to the back of the list, so that a busy tracee cannot starve the others.
            WaitStatus::Trapped(_) => task.process.relations.lock().tracees[index..].rotate_left(1),
            _ if is_own_child => {
                task_set.forget_tracer(tracee);
                task_set.reap(&task.process, process, usage);
            }
            _ => task_set.detach(tracee, None),
        }
        return Ok(Some(report));
    }
    outcome
}
