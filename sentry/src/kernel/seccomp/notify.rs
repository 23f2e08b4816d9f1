//! User notification: a filter holds a syscall until whoever has its listener answers.
//!
//! A listener's lock comes after the task set's, and only wait queues' come after it.

use super::Filter;
use crate::base::{Notify, WaitQueue, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::prelude::*;
use crate::kernel::task::Unwound;
use crate::vfs::{File, FileOps, Io, Pollable};
use abi::raw::ptrace::*;
use abi::seccomp::*;
use abi::{file::OpenFlags, poll::Events};
use std::collections::BTreeMap;
use zerocopy::FromZeros;

const WRITABLE: Events = Events::OUT.union(Events::WRNORM);

#[derive(Default)]
pub struct Listener {
    /// `SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV`
    pub(super) waits_killably: bool,
    pub(super) state: Mutex<ListenerState>,
    pub(super) changed: WaitQueue,
}

#[derive(Default)]
pub(super) struct ListenerState {
    pub last_id: u64,
    /// Its file has been closed.
    pub is_closed: bool,
    /// No task has its filter any more.
    pub is_orphaned: bool,
    /// By id, so oldest first. A task has at most one.
    pub calls: BTreeMap<u64, HeldCall>,
}

pub(super) struct HeldCall {
    task: Weak<Task>,
    tid: Pid,
    notify: Arc<Notify>,
    pub data: SeccompData,
    pub stage: Stage,
    /// How many descriptors are being added to the task. It does not go on until they are there.
    additions: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Queued,
    Received,
    Over(Answer),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    /// The syscall is not made, and this value is left in `rax`.
    Skip(u64),
    Continue,
    /// A signal came first.
    Interrupted,
}

impl HeldCall {
    pub fn new(task: &Arc<Task>, data: SeccompData, stage: Stage) -> Self {
        let notify = task.notify.clone();
        Self { task: Arc::downgrade(task), tid: task.tid(), notify, data, stage, additions: 0 }
    }

    /// The first answer stands.
    fn answer(&mut self, answer: Answer) {
        if !matches!(self.stage, Stage::Over(_)) {
            self.stage = Stage::Over(answer);
        }
        self.notify.wake();
    }
}

impl ListenerState {
    /// A call that has been received and not yet answered.
    fn received(&mut self, id: u64) -> SysResult<&mut HeldCall> {
        let call = self.calls.get_mut(&id).filter(|call| call.stage != Stage::Over(Answer::Interrupted));
        Some(call.or_errno(ENOENT)?).filter(|call| call.stage == Stage::Received).or_errno(EINPROGRESS)
    }
}

/// A task's hold on its call in a listener's queue.
pub struct Notification {
    pub(super) listener: Arc<Listener>,
    pub(super) id: u64,
}

impl Notification {
    /// `None` if the filter has no listener, or that has been closed.
    pub(super) fn send(task: &Task, filter: &Filter, data: SeccompData) -> Option<Self> {
        let (listener, task) = (filter.listener.clone()?, task.kernel.tasks.lock().task(task.tid()).ok()?);
        let mut state = Some(listener.state.lock()).filter(|state| !state.is_closed)?;
        let id = state.last_id.wrapping_add(1);
        state.last_id = id;
        state.calls.insert(id, HeldCall::new(&task, data, Stage::Queued));
        drop(state);
        listener.changed.notify(Events::READABLE);
        Some(Self { listener, id })
    }

    pub async fn wait(&self, task: &Task) -> Result<(), Unwound> {
        while !self.is_over(task) {
            if task.must_unwind() {
                return Err(Unwound);
            }
            task.sleep().await;
        }
        Ok(())
    }

    fn is_over(&self, task: &Task) -> bool {
        let is_interrupted = task.is_interrupted();
        let mut state = self.listener.state.lock();
        let Some(call) = state.calls.get_mut(&self.id) else { return true };
        let gives_up = task.is_exiting()
            || is_interrupted && (call.stage == Stage::Queued || !self.listener.waits_killably);
        if call.additions == 0 && gives_up && !matches!(call.stage, Stage::Over(_)) {
            call.stage = Stage::Over(Answer::Interrupted);
        }
        call.additions == 0 && matches!(call.stage, Stage::Over(_))
    }

    /// For after `wait`.
    pub fn answer(self) -> Answer {
        match self.listener.state.lock().calls.get(&self.id).map(|call| call.stage) {
            Some(Stage::Over(answer)) => answer,
            _ => Answer::Interrupted,
        }
    }
}

impl Drop for Notification {
    fn drop(&mut self) {
        self.listener.state.lock().calls.remove(&self.id);
    }
}

impl Listener {
    pub fn new(waits_killably: bool) -> Arc<Self> {
        Arc::new(Self { waits_killably, ..Self::default() })
    }

    pub(super) fn is_open(&self) -> bool {
        !self.state.lock().is_closed
    }

    pub(super) fn orphan(&self) {
        self.state.lock().is_orphaned = true;
        self.changed.notify(Events::HUP);
    }

    /// `None` if it must be waited for.
    fn take_oldest(&self) -> Option<SysResult<SeccompNotif>> {
        let state = &mut *self.state.lock();
        let Some((&id, call)) = state.calls.iter_mut().find(|(_, call)| call.stage == Stage::Queued) else {
            return state.is_orphaned.then(|| err(ENOENT));
        };
        call.stage = Stage::Received;
        Some(Ok(SeccompNotif { id, pid: call.tid, flags: 0, data: call.data }))
    }

    fn put_back(&self, id: u64) {
        if let Ok(call) = self.state.lock().received(id) {
            call.stage = Stage::Queued;
            call.notify.wake();
        }
        self.changed.notify(Events::READABLE);
    }

    fn answer(&self, response: SeccompNotifResp) -> SysResult<()> {
        let answer = match (response.flags, response.error, response.value) {
            (SECCOMP_USER_NOTIF_FLAG_CONTINUE, 0, 0) => Answer::Continue,
            (0, 0, value) => Answer::Skip(value as u64),
            (0, error, _) => Answer::Skip(i64::from(error) as u64),
            _ => return err(EINVAL),
        };
        self.state.lock().received(response.id).map(|call| call.answer(answer))
    }

    fn add_descriptor(&self, task: &Task, request: SeccompNotifAddfd) -> SysResult<Fd> {
        let [is_fixed, answers] =
            [SECCOMP_ADDFD_FLAG_SETFD, SECCOMP_ADDFD_FLAG_SEND].map(|flag| request.flags & flag != 0);
        if request.new_fd_flags & !OpenFlags::CLOEXEC.bits() != 0
            || request.flags & !(SECCOMP_ADDFD_FLAG_SETFD | SECCOMP_ADDFD_FLAG_SEND) != 0
            || request.new_fd != 0 && !is_fixed
        {
            return err(EINVAL);
        }
        let (file, close_on_exec) = (task.files().get(Fd(request.source))?, request.new_fd_flags != 0);
        let target = self.state.lock().received(request.id).map(|call| {
            call.additions += 1;
            call.task.clone()
        })?;
        let added = target.upgrade().or_errno(ESRCH).and_then(|target| {
            let (files, fd) = (target.files_after_deferred_closes(), Fd(request.new_fd));
            match is_fixed {
                true => files.replace(&*target, fd, file, close_on_exec).map(|()| fd),
                false => files.insert(&*target, file, close_on_exec),
            }
        });
        if let Some(call) = self.state.lock().calls.get_mut(&request.id) {
            call.additions -= 1;
            match added {
                Ok(fd) if answers => call.answer(Answer::Skip(fd.0 as u64)),
                _ => call.notify.wake(),
            }
        }
        added
    }
}

/// The open file of a listener.
pub struct ListenerFile(pub(super) Arc<Listener>);

impl ListenerFile {
    pub fn open(task: &Task, listener: Arc<Listener>) -> SysResult<Fd> {
        let file = File::anonymous(task, "anon_inode:seccomp notify", OpenFlags::RDWR, Self(listener));
        task.files().insert(task, file, true)
    }

    /// `SECCOMP_IOCTL_NOTIF_RECV`. It waits even if the file is non-blocking.
    pub async fn receive(&self, task: &Task, out: UserPtr<SeccompNotif>) -> SysResult<()> {
        if task.read(out)? != SeccompNotif::new_zeroed() {
            return err(EINVAL);
        }
        let call =
            task.wait_on(&self.0.changed, None, || self.0.take_oldest()).await.or_errno(ERESTARTSYS)??;
        self.0.changed.notify(WRITABLE);
        task.write(out, &SeccompNotif { pid: task.pid_to_user(call.pid), ..call })
            .inspect_err(|_| self.0.put_back(call.id))
    }
}

impl Drop for ListenerFile {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.is_closed = true;
        state.calls.values_mut().for_each(|call| call.answer(Answer::Skip(ENOSYS.to_register())));
    }
}

impl FileOps for ListenerFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self.0))
    }

    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn ioctl(&self, task: &dyn VfsCaller, _: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        let task = Task::of(task);
        match request {
            NOTIF_SEND => self.0.answer(task.read(argument.cast())?).map(|()| 0),
            NOTIF_ID_VALID | NOTIF_ID_VALID_WRONG_DIR => {
                let id = task.read(argument.cast())?;
                self.0.state.lock().received(id).map(|_| 0).or_errno(ENOENT)
            }
            // The one flag is a hint to the scheduler.
            NOTIF_SET_FLAGS if argument.0 <= SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP.into() => Ok(0),
            _ if request & 0xffff == NOTIF_ADDFD => {
                let size = (request >> 16 & 0x3fff) as usize;
                let request = task.read_extensible(argument.cast(), size, size_of::<SeccompNotifAddfd>())?;
                self.0.add_descriptor(task, request).map(|fd| fd.0 as u64)
            }
            _ => err(EINVAL),
        }
    }
}

impl Pollable for ListenerFile {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        let state = self.0.state.lock();
        let events = state.calls.values().map(|call| match call.stage {
            Stage::Queued => Events::READABLE,
            Stage::Received => WRITABLE,
            Stage::Over(_) => Events::empty(),
        });
        events.chain(state.is_orphaned.then_some(Events::HUP)).collect()
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.0.changed.watch(events, watcher)
    }
}
