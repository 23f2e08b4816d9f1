//! Controlling terminals and job control.

use super::Terminal;
use crate::checkpoint::{Ref, Saver};
use crate::kernel::prelude::*;
use crate::kernel::task::{ControllingTerminal, Process, ProcessGroup};
use abi::signal::{SigAction, SigInfo, Signal};
use std::sync::atomic::Ordering::Relaxed;

/// The session that a terminal controls.
pub struct Control {
    /// The group remains the foreground group even when its last member has gone.
    pub(super) foreground: Arc<ProcessGroup>,
    /// The terminal has hung up. The session keeps it only so that the leader's exit reaches the foreground.
    pub(super) has_hung_up: bool,
}

pub fn controlling_terminal(process: &Process) -> Option<Arc<Terminal>> {
    let terminal = downcast(process.session().terminal.lock().clone()?)?;
    terminal.controls(process).then_some(terminal)
}

fn downcast(terminal: Arc<dyn ControllingTerminal>) -> Option<Arc<Terminal>> {
    (terminal as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()
}

/// Sends a hang-up, and lets stopped members see it.
fn hang_up_group(group: &ProcessGroup) {
    group.signal(Signal::HUP);
    group.signal(Signal::CONT);
}

impl Terminal {
    fn foreground(&self) -> Option<Arc<ProcessGroup>> {
        self.control
            .lock()
            .as_ref()
            .filter(|control| !control.has_hung_up)
            .map(|control| control.foreground.clone())
    }

    /// The foreground group, if this is the controlling terminal of `process`.
    fn foreground_for(&self, process: &Process) -> Option<Arc<ProcessGroup>> {
        self.foreground().filter(|group| {
            Arc::ptr_eq(&group.session, &process.session()) && !process.has_left_terminal.load(Relaxed)
        })
    }

    pub(super) fn controls(&self, process: &Process) -> bool {
        self.foreground_for(process).is_some()
    }

    pub fn foreground_id(&self) -> Pid {
        self.foreground().map_or(0, |group| group.id)
    }

    pub(super) fn session_id(&self) -> Option<Pid> {
        self.foreground().map(|group| group.session.id)
    }

    pub(super) fn signal_foreground(&self, signal: Signal) {
        if let Some(group) = self.foreground() {
            group.signal(signal);
        }
    }

    /// Lets a task go on unless it is in the background, where its group gets `signal` and the call restarts.
    pub(super) fn check_foreground(&self, task: &Task, signal: Signal) -> SysResult<()> {
        let group = task.process.group();
        if self.foreground_for(&task.process).is_none_or(|foreground| foreground.id == group.id) {
            return Ok(());
        }
        if task.signal_mask().contains(signal) || task.signal_action(signal).handler == SigAction::IGNORE {
            return if signal == Signal::TTIN { err(EIO) } else { Ok(()) };
        }
        if group.is_orphaned() {
            return err(EIO);
        }
        group.signal(signal);
        err(ERESTARTSYS)
    }

    /// `TIOCSPGRP`
    pub(super) fn set_foreground(&self, task: &Task, id: UserPtr<Pid>) -> SysResult<()> {
        self.check_foreground(task, Signal::TTOU)
            .map_err(|error| if error == EIO { errno(ENOTTY) } else { error })?;
        let id = Some(task.read(id)?).filter(|id| *id >= 0).or_errno(EINVAL)?;
        let session = self.foreground_for(&task.process).or_errno(ENOTTY)?.session.clone();
        let group = task.kernel.tasks.lock().group(task.pid_from_user(id)?)?;
        match &mut *self.control.lock() {
            _ if !Arc::ptr_eq(&group.session, &session) => return err(EPERM),
            Some(control) if Arc::ptr_eq(&control.foreground.session, &session) => control.foreground = group,
            _ => return err(ENOTTY),
        }
        Ok(())
    }

    /// `TIOCSCTTY`. With `steal`, a privileged task takes it from another session.
    pub(super) fn become_controlling(self: &Arc<Self>, task: &Task, steal: bool) -> SysResult<()> {
        let (process, session) = (&task.process, task.process.session());
        if session.id != process.pid {
            return err(EPERM);
        }
        if let Some(current) = controlling_terminal(process) {
            return if Arc::ptr_eq(&current, self) { Ok(()) } else { err(EPERM) };
        }
        if self.foreground().is_some() && !(steal && task.credentials().has(Caps::SYS_ADMIN)) {
            return err(EPERM);
        }
        self.end_control();
        let hung_up = session.terminal.lock().replace(self.clone());
        if let Some(hung_up) = hung_up.and_then(downcast) {
            hung_up.end_control();
        }
        let rival = self.control.lock().replace(Control { foreground: process.group(), has_hung_up: false });
        if let Some(rival) = rival {
            self.detach(&rival);
        }
        process.has_left_terminal.store(false, Relaxed);
        Ok(())
    }

    fn detach(&self, control: &Control) {
        let _old = control
            .foreground
            .session
            .terminal
            .lock()
            .take_if(|terminal| std::ptr::addr_eq(&**terminal, self));
    }

    fn end_control(&self) -> Option<Control> {
        let control = self.control.lock().take()?;
        self.detach(&control);
        Some(control)
    }

    /// `TIOCNOTTY`
    pub(super) fn stop_controlling(&self, process: &Process) {
        if process.session().id != process.pid {
            process.has_left_terminal.store(true, Relaxed);
        } else if let Some(control) = self.end_control() {
            hang_up_group(&control.foreground);
        }
    }

    /// Only the session leader gets `SIGHUP` now. The foreground group gets it when the leader exits.
    pub(super) fn hang_up_session(&self) {
        let Some(session) = self.foreground().map(|group| group.session.clone()) else { return };
        if let Some(control) = &mut *self.control.lock() {
            control.has_hung_up = true;
        }
        let leader = self.kernel.tasks.lock().process(session.id);
        for signal in [Signal::HUP, Signal::CONT] {
            let _ = leader.as_ref().map(|leader| leader.send_signal(SigInfo::kernel(signal)));
        }
    }
}

impl ControllingTerminal for Terminal {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }

    fn leader_exited(&self) {
        match self.end_control() {
            Some(control) if control.has_hung_up => hang_up_group(&control.foreground),
            Some(control) => control.foreground.signal(Signal::HUP),
            None => {}
        }
        // A `StreamRelay` may now be done.
        self.master_queue.notify(super::console::RELAYED);
    }
}
