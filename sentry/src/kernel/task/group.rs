//! Process groups and sessions.

use super::{Process, TaskSet};
use crate::kernel::prelude::*;
use crate::pid::PidRef;
use abi::signal::{SigInfo, Signal};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

pub struct Session {
    pub id: Pid,
    pub(super) pid_ref: PidRef,
    /// The controlling terminal.
    pub terminal: Mutex<Option<Arc<dyn ControllingTerminal>>>,
}

/// What a session needs of its terminal.
pub trait ControllingTerminal: std::any::Any + Send + Sync {
    /// The leader of the session has exited.
    fn leader_exited(&self);

    /// For `RestoreTerminal`.
    fn save(self: Arc<Self>, saver: &mut crate::checkpoint::Saver) -> crate::checkpoint::Ref;
}

pub struct ProcessGroup {
    pub id: Pid,
    pub(super) pid_ref: PidRef,
    pub session: Arc<Session>,
    members: Mutex<BTreeMap<Pid, Arc<Process>>>,
}

impl Session {
    pub(super) fn new((id, pid_ref): (Pid, PidRef)) -> Arc<Self> {
        Arc::new(Self { id, pid_ref, terminal: Mutex::default() })
    }
}

impl ProcessGroup {
    pub(super) fn new((id, pid_ref): (Pid, PidRef), session: Arc<Session>) -> Arc<Self> {
        Arc::new(Self { id, pid_ref, session, members: Mutex::default() })
    }

    pub fn members(&self) -> Vec<Arc<Process>> {
        self.members.lock().values().cloned().collect()
    }

    /// Sends every member a signal from the kernel.
    pub fn signal(&self, signal: Signal) {
        for process in self.members() {
            let _ = process.send_signal(SigInfo::kernel(signal));
        }
    }

    /// Whether no member has a parent that could resume it: one in the same session but another group.
    pub fn is_orphaned(&self) -> bool {
        !self.members().iter().any(|member| {
            member.exit_status().is_none()
                && (member.is_job.load(Relaxed)
                    || member.parent().is_some_and(|parent| self.is_tended_by(&parent)))
        })
    }

    pub(super) fn is_tended_by(&self, parent: &Process) -> bool {
        let group = parent.group();
        group.id != self.id && Arc::ptr_eq(&group.session, &self.session)
    }

    /// For a group that has lost a parent: stopped jobs that nobody can resume are hung up.
    pub(super) fn hang_up_if_orphaned(&self) {
        if self.is_orphaned() && self.members().iter().any(|member| member.state.lock().stop.is_some()) {
            self.signal(Signal::HUP);
            self.signal(Signal::CONT);
        }
    }
}

impl TaskSet {
    pub(super) fn join_group(&mut self, process: &Arc<Process>, group: Arc<ProcessGroup>) {
        group.members.lock().insert(process.pid, process.clone());
        self.groups.insert(group.id, group.clone());
        process.relations.lock().group = group;
    }

    pub(super) fn leave_group(&mut self, process: &Process) {
        let group = process.group();
        let mut members = group.members.lock();
        members.remove(&process.pid);
        if members.is_empty() {
            self.groups.remove(&group.id);
        }
    }

    /// setsid(2)
    pub fn start_session(&mut self, process: &Arc<Process>) -> SysResult<()> {
        if self.groups.contains_key(&process.pid) {
            return err(EPERM);
        }
        self.leave_group(process);
        let id = || (process.pid, process.pid_ref.clone());
        self.join_group(process, ProcessGroup::new(id(), Session::new(id())));
        Ok(())
    }

    /// setpgid(2), with the kernel's ids.
    pub fn set_group(&mut self, caller: &Arc<Process>, pid: Pid, id: Pid) -> SysResult<()> {
        let process = self.task(pid)?.process.clone();
        if process.pid != pid {
            return err(EINVAL);
        }
        let session = caller.session();
        if !Arc::ptr_eq(&process, caller) {
            if !caller.relations.lock().children.contains_key(&pid) {
                return err(ESRCH);
            }
            if !Arc::ptr_eq(&process.session(), &session) {
                return err(EPERM);
            }
            if process.relations.lock().has_executed {
                return err(EACCES);
            }
        }
        let group = match self.group(id) {
            _ if session.id == pid => return err(EPERM),
            Ok(group) if Arc::ptr_eq(&group.session, &session) => group,
            Err(_) if id == pid => ProcessGroup::new((id, process.pid_ref.clone()), session),
            _ => return err(EPERM),
        };
        self.leave_group(&process);
        self.join_group(&process, group);
        Ok(())
    }
}
