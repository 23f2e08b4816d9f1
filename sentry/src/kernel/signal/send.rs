//! Sending signals, and their effects that do not wait for delivery.

use super::actions::Disposition;
use crate::kernel::prelude::*;
use crate::kernel::task::{Process, ProcessState, TaskState, WorkFlags};
use abi::poll::Events;
use abi::process::WaitStatus;
use abi::resource::Resource;
use abi::signal::{SigAction, SigInfo, Signal, SignalSet, code};

impl ProcessState {
    pub(super) fn discard_signals(&mut self, signals: SignalSet) {
        self.pending.discard(signals);
        self.threads.values().for_each(|task| task.signals.lock().pending.discard(signals));
    }

    /// Forgets the queued signals of one POSIX timer, or of all.
    pub fn discard_timer_signals(&mut self, id: Option<i32>) {
        let unwanted = |info: &SigInfo| info.timer_id().is_some_and(|found| id.is_none_or(|id| id == found));
        self.pending.discard_if(unwanted);
        self.threads.values().for_each(|task| task.signals.lock().pending.discard_if(unwanted));
    }

    /// Alerts threads that can take what is pending for the process.
    pub fn retarget_shared_pending(&self) {
        let mut unclaimed = self.pending.set();
        for task in
            self.threads.values().filter(|task| !task.is_exiting() && task.task_state() != TaskState::Traced)
        {
            if unclaimed.is_empty() {
                break;
            }
            let accepted = task.signals.lock().accepts() & unclaimed;
            if !accepted.is_empty() {
                unclaimed = unclaimed - accepted;
                task.alert();
            }
        }
    }

    /// If the last thread has now stopped, records that and returns what to tell the parent.
    pub fn complete_stop(&mut self) -> Option<WaitStatus> {
        let status = WaitStatus::Stopped(self.stop?);
        (self.stopped_threads == self.threads.len() && !std::mem::replace(&mut self.is_stopped, true))
            .then(|| *self.report.insert(status))
    }

    /// Returns whether the process was stopped.
    fn resume(&mut self) -> bool {
        self.discard_signals(SignalSet::STOPS);
        self.stop_is_wanted = false;
        self.threads
            .values()
            .filter(|task| task.is_traced())
            .for_each(|task| _ = task.request_trap(WorkFlags::CONTINUED));
        let was_stopped = self.stop.take().is_some();
        if was_stopped {
            (self.is_stopped, self.report) = (false, Some(WaitStatus::Continued));
            self.threads.values().for_each(|task| task.notify.wake());
        }
        was_stopped
    }
}

impl Process {
    /// `info` names its sender by the kernel's ids. `EAGAIN` if too many real-time signals are queued.
    pub fn send_signal(&self, info: SigInfo) -> SysResult<()> {
        self.send(None, info)
    }

    fn send(&self, target: Option<&Task>, info: SigInfo) -> SysResult<()> {
        let signal = info.signal();
        let limits = {
            let limits = self.limits.read();
            [Resource::PendingSignals, Resource::Core].map(|resource| limits.get(resource).soft)
        };
        let mut state = self.state.lock();
        if state.exit.is_some() {
            if signal == Signal::KILL {
                state.begin_exit(WaitStatus::Killed(signal));
            }
            return Ok(());
        }
        if SignalSet::STOPS.contains(signal) {
            state.discard_signals(Signal::CONT.into());
        }
        let continued = signal == Signal::CONT && state.resume();
        let queued = self.queue(&mut state, target, info, limits);
        drop(state);
        if continued {
            self.notify_parent(WaitStatus::Continued);
        }
        if queued? {
            self.signalled.notify(Events::READABLE);
        }
        Ok(())
    }

    /// Whether the signal was queued, rather than dealt with at once.
    fn queue(
        &self,
        state: &mut ProcessState,
        target: Option<&Task>,
        info: SigInfo,
        [limit, core_limit]: [u64; 2],
    ) -> SysResult<bool> {
        let signal = info.signal();
        let action = state.actions.get(signal);
        let leader = state.leader.upgrade();
        // A blocked signal is kept whatever its action, since that may change before it is unblocked.
        let is_blocked = target.or(leader.as_deref()).is_some_and(|task| task.signal_mask().contains(signal));
        let info = target.or(leader.as_deref()).map_or(info, |task| task.info_to_user(info));
        let from_outside = info.code == code::KERNEL
            || matches!(info.code, code::USER | code::TKILL) && info.sender_pid() == 0;
        // A tracer hears of every signal that it could do something about.
        let is_traced = target.or(leader.as_deref()).is_some_and(Task::is_traced);
        let shielded = self.is_init()
            && action.handler == SigAction::DEFAULT
            && !(from_outside && SignalSet::UNBLOCKABLE.contains(signal));
        match Disposition::of(signal, &action) {
            _ if is_blocked || is_traced && signal != Signal::KILL => {}
            Disposition::Ignore => return Ok(false),
            _ if shielded => return Ok(false),
            // A thread must dequeue the signal, to write the core dump.
            _ if crate::kernel::core_dump::is_wanted(signal, core_limit) => {}
            // Exit at once, so that killable waits end too.
            Disposition::Terminate
                if signal == Signal::KILL
                    || state.stop.is_none() && !target.is_some_and(Task::is_exiting) =>
            {
                state.begin_exit(WaitStatus::Killed(signal));
                return Ok(false);
            }
            _ => {}
        }
        let Some(task) = target else {
            state.pending.push(info, &self.kernel.queued_signals, limit)?;
            state.retarget_shared_pending();
            return Ok(true);
        };
        let mut signals = task.signals.lock();
        signals.pending.push(info, &self.kernel.queued_signals, limit)?;
        if signals.accepts().contains(signal) {
            task.alert();
        }
        Ok(true)
    }
}

impl Task {
    /// With the sender as this task is to see it.
    pub fn info_to_user(&self, info: SigInfo) -> SigInfo {
        match info.has_sender() {
            true => {
                info.with_sender(self.pid_to_user(info.sender_pid()), self.uid_to_user(info.sender_uid()))
            }
            false => info,
        }
    }

    /// Sends a signal to this thread. `EAGAIN` if too many real-time signals are queued.
    pub fn try_send_signal(&self, info: SigInfo) -> SysResult<()> {
        self.process.send(Some(self), info)
    }

    /// Like Linux's `force_sig_info`: if the signal is blocked or ignored, it kills the task.
    pub fn force_signal(&self, info: SigInfo) {
        let signal = info.signal();
        if self.signal_action(signal).handler <= SigAction::IGNORE || self.signal_mask().contains(signal) {
            if !self.is_traced() || self.process.is_init() && signal != Signal::TRAP {
                return self.die_by(info);
            }
            if self.signal_action(signal).handler != SigAction::DEFAULT {
                self.process.state.lock().actions.reset(signal);
            }
            self.set_signal_mask(self.signal_mask() - signal);
        }
        let _ = self.try_send_signal(info);
    }

    /// Queues for this task a signal that a tracer has passed, and that is already in the task's own terms.
    pub fn requeue_signal(&self, info: SigInfo) {
        let limit = self.limit(Resource::PendingSignals).soft;
        let _ = self.signals.lock().pending.push(info, &self.kernel.queued_signals, limit);
        self.recheck_signal_pending();
    }

    pub fn take_fault(&self, fault: &platform::Fault) {
        self.signals.lock().last_fault = Some(*fault);
        self.force_signal(SigInfo::fault(fault.signal, fault.code, fault.address));
    }

    /// The permission check of kill(2).
    pub fn may_signal(&self, target: &Task, signal: Option<Signal>) -> SysResult<()> {
        let (ours, theirs) = (self.credentials(), target.credentials());
        if Arc::ptr_eq(&self.process, &target.process) {
            return Ok(());
        }
        crate::vfs::landlock::check_scope(&ours, abi::landlock::Scope::SIGNAL, theirs.security.as_ref())?;
        let allowed = [ours.uid.real, ours.uid.effective]
            .iter()
            .any(|uid| [theirs.uid.real, theirs.uid.saved].contains(uid))
            || signal == Some(Signal::CONT)
                && Arc::ptr_eq(&self.process.session(), &target.process.session());
        if allowed { Ok(()) } else { ours.require_in(&theirs.namespace, Caps::KILL) }
    }
}
