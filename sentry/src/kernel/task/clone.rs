//! Creating threads and processes, for clone(2) and fork(2).

use super::{AddressSpace, Limits, Process, Resources, TaskSet};
use crate::base::Notify;
use crate::kernel::cgroup::Cgroup;
use crate::kernel::namespace::NsSet;
use crate::kernel::prelude::*;
use crate::pid::{PidNamespace, PidRef};
use abi::process::CloneFlags;
use abi::resource::{Resource, UNLIMITED};
use abi::signal::{Signal, SignalSet};
use platform::FpState;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct CloneRequest {
    pub flags: CloneFlags,
    pub exit_signal: Option<Signal>,
    /// The child's stack pointer, or 0 for the parent's.
    pub stack: u64,
    pub tls: u64,
    pub child_tid: UserPtr<Pid>,
    /// That of `CLONE_INTO_CGROUP`.
    pub cgroup: Option<Arc<Cgroup>>,
}

/// A task that exists but has yet to run.
pub struct NewTask {
    pub task: Arc<Task>,
    /// `None` if the host process has it already.
    fp_state: Option<FpState>,
    has_copied_memory: bool,
    tid_address: UserPtr<Pid>,
}

/// A parent's wait for its vfork child to leave their address space.
pub struct VforkWait {
    pub child: Pid,
    pub(super) is_over: AtomicBool,
    pub(super) parent: Arc<Notify>,
}

impl VforkWait {
    pub(super) fn end(&self) {
        self.is_over.store(true, Relaxed);
        self.parent.wake();
    }

    pub async fn wait(&self, parent: &Task) -> Result<(), super::Unwound> {
        parent.wait_or_unwind(|| self.is_over.load(Relaxed)).await
    }
}

impl CloneRequest {
    /// The child's cgroup, if that has room for it.
    fn choose_cgroup(&self, task: &Task, task_set: &TaskSet) -> SysResult<Arc<Cgroup>> {
        let own = task.process.cgroup();
        if let Some(chosen) = &self.cgroup {
            chosen.check_destination()?;
            if self.flags.contains(CloneFlags::THREAD) && chosen.id != own.id {
                return err(EOPNOTSUPP);
            }
        }
        let cgroup = self.cgroup.clone().unwrap_or(own);
        cgroup.make_room(task.kernel, task_set).map(|()| cgroup)
    }

    fn check(&self, task: &Task) -> SysResult<()> {
        let has = |flags| self.flags.contains(flags);
        let inconsistent = has(CloneFlags::THREAD) && !has(CloneFlags::SIGHAND)
            || has(CloneFlags::SIGHAND) && !has(CloneFlags::VM)
            || has(CloneFlags::SIGHAND | CloneFlags::CLEAR_SIGHAND)
            || has(CloneFlags::NEWNS | CloneFlags::FS)
            || has(CloneFlags::NEWUSER | CloneFlags::FS)
            || has(CloneFlags::NEWIPC | CloneFlags::SYSVSEM)
            || has(CloneFlags::THREAD)
                && (self.flags.intersects(CloneFlags::NEWUSER | CloneFlags::NEWPID)
                    || !Arc::ptr_eq(&task.namespaces().pids_for_children, &task.process.pids))
            || has(CloneFlags::PARENT) && task.process.is_init();
        if inconsistent {
            return err(EINVAL);
        }
        if has(CloneFlags::SETTLS) && self.tls >= crate::arch::USER_ADDRESS_END {
            return err(EPERM);
        }
        let (limit, credentials) = (task.limit(Resource::Processes).soft, task.credentials());
        let exempt = credentials.uid.real == 0
            || credentials.has(Caps::SYS_ADMIN)
            || credentials.has(Caps::SYS_RESOURCE);
        if limit != UNLIMITED && !exempt {
            let task_set = task.kernel.tasks.lock();
            let is_ours = |other: &&Arc<Task>| other.credentials().uid.real == credentials.uid.real;
            if task_set.tasks().len() as u64 >= limit
                && task_set.tasks().filter(is_ours).count() as u64 >= limit
            {
                return err(EAGAIN);
            }
        }
        Ok(())
    }
}

impl Task {
    /// A process without a parent or a program, for a command from outside the sandbox.
    pub fn from_outside(
        kernel: &'static Kernel,
        resources: Resources,
        limits: Limits,
        is_init: bool,
    ) -> SysResult<NewTask> {
        let mut task_set = kernel.tasks.lock();
        let id = match is_init {
            true if task_set.tasks.contains_key(&1) => return err(EEXIST),
            true => (1, PidRef::default()),
            false => task_set.allocate_pid(kernel, &kernel.initial_namespaces.pids_for_children)?,
        };
        let task = Arc::new(Self::new(kernel, Process::alone(kernel, id.0, limits), id, resources));
        task_set.add(&task)?;
        Ok(NewTask { task, fp_state: None, has_copied_memory: false, tid_address: UserPtr::NULL })
    }

    /// clone(2), except for the writes to the parent's memory and the wait of a vfork.
    pub async fn clone_task(&self, request: &CloneRequest) -> SysResult<NewTask> {
        request.check(self)?;
        let has = |flags| request.flags.contains(flags);
        let mut ns_set = NsSet::of(self);
        ns_set.create(self, request.flags, request.cgroup.as_ref())?;
        let NsSet { credentials, fs, namespaces } = ns_set;
        let pids = namespaces.pids_for_children.clone();
        let (memory, thread) = (self.memory()?, self.thread()?);
        // Checked first, so that a fork bomb at its limit does not make the host create processes.
        {
            let mut task_set = self.kernel.tasks.lock();
            request.choose_cgroup(self, &task_set)?;
            task_set.make_room(self.kernel)?;
        }
        let fp_state = thread.fp_state().await?;
        let note_refusal = |error: &Errno| {
            if *error == EAGAIN {
                self.kernel.listeners.limit_reached(crate::events::Limit::HostTasks);
            }
        };
        let (memory, thread) = if has(CloneFlags::VM) {
            (memory, thread.sibling().await.inspect_err(note_refusal)?)
        } else {
            memory.fork(self, &thread).await.inspect_err(note_refusal)?
        };
        let resources = Resources {
            credentials,
            files: if has(CloneFlags::FILES) { self.files().into() } else { self.files().fork(self)? },
            fs: if has(CloneFlags::FS) { fs } else { fs.fork() },
            namespaces,
            space: Some(AddressSpace { memory: memory.into(), thread: Arc::new(thread) }),
        };

        let mut task_set = self.kernel.tasks.lock();
        if self.is_exiting() || !has(CloneFlags::THREAD) && self.may_have_group_signal() {
            return err(ERESTARTNOINTR);
        }
        let cgroup = request.choose_cgroup(self, &task_set)?;
        let id = task_set.allocate_pid(self.kernel, &pids)?;
        let process = if has(CloneFlags::THREAD) {
            self.process.clone()
        } else {
            self.new_process(id.clone(), pids, request)
        };
        let task = Arc::new(Self::new(self.kernel, process, id, resources));
        self.pass_on(&task, request);
        if !cgroup.is_root() {
            if task.is_leader() {
                *task.process.membership.lock() = cgroup.clone().into();
            }
            cgroup.update_hold(&task);
        }
        task_set.add(&task)?;
        request.cgroup.iter().for_each(|cgroup| cgroup.note_arrival(self.kernel, &task_set));
        if self.is_traced() {
            let event = crate::kernel::ptrace::Event::of_clone(request.flags, request.exit_signal);
            task_set.inherit_tracer(self, &task, request.flags, event);
        }
        let tid_address = if has(CloneFlags::CHILD_SETTID) { request.child_tid } else { UserPtr::NULL };
        Ok(NewTask { task, fp_state: Some(fp_state), has_copied_memory: !has(CloneFlags::VM), tid_address })
    }

    /// A signal that was sent to our group before the child joined it must not miss the child. Other signals
    /// do not restart the call: a profiler's could keep a slow fork from ever finishing.
    fn may_have_group_signal(&self) -> bool {
        const FOR_GROUPS: SignalSet = SignalSet::of(&[Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM]);
        let pending = (self.pending_signals() - self.signal_mask()) & (FOR_GROUPS | SignalSet::STOPS);
        !pending.is_empty() || self.process.state.lock().stop.is_some()
    }

    fn new_process(
        &self,
        id: (Pid, PidRef),
        pids: Arc<PidNamespace>,
        request: &CloneRequest,
    ) -> Arc<Process> {
        let (parent, exit_signal) = match request.flags.contains(CloneFlags::PARENT) {
            true => (self.process.parent(), self.process.relations.lock().exit_signal),
            false => (Some(self.process.clone()), request.exit_signal),
        };
        let process = Process::new(
            self.kernel,
            id,
            pids,
            parent,
            self.process.group(),
            self.process.limits.read().clone(),
        );
        {
            let mut relations = process.relations.lock();
            (relations.exit_signal, relations.parent_thread) = (exit_signal, self.tid());
        }
        process.oom_score_adjustment.store(self.process.oom_score_adjustment.load(Relaxed), Relaxed);
        process.coredump_filter.store(self.process.coredump_filter.load(Relaxed), Relaxed);
        let actions = self.process.state.lock().actions.clone();
        process.state.lock().actions = match request.flags {
            flags if flags.contains(CloneFlags::SIGHAND) => actions,
            flags if flags.contains(CloneFlags::CLEAR_SIGHAND) => {
                actions.without_handlers(self.kernel.new_id())
            }
            _ => actions.copy(self.kernel.new_id()),
        };
        process
    }

    fn pass_on(&self, child: &Task, request: &CloneRequest) {
        let mut context = *self.context.lock();
        context.set_return_value(0);
        if request.stack != 0 {
            context.set_stack_pointer(request.stack);
        }
        if request.flags.contains(CloneFlags::SETTLS) {
            context.set_tls(request.tls);
        }
        *child.context.lock() = context;
        let shares_stack = request.flags & (CloneFlags::VM | CloneFlags::VFORK) != CloneFlags::VM;
        *child.signals.lock() = self.signals.lock().for_child(shares_stack);
        if self.work_flags().contains(super::WorkFlags::FILTERED) {
            child.set_seccomp_mode(self.seccomp_mode());
            // Another thread may have added a filter since the child's credentials were copied.
            if self.credentials().no_new_privileges {
                child.forbid_new_privileges();
            }
        }
        let (name, scheduling) = {
            let info = self.info.lock();
            (info.name.clone(), info.scheduling.for_child())
        };
        child.info.lock().name = name;
        child.info.lock().scheduling = scheduling;
        child.personality.store(self.personality.load(Relaxed), Relaxed);
        child.info.lock().semaphore_undo =
            request.flags.contains(CloneFlags::SYSVSEM).then(|| self.undo_list());
        if request.flags.contains(CloneFlags::CHILD_CLEARTID) {
            child.set_clear_tid(request.child_tid.addr());
        }
    }
}

impl NewTask {
    pub fn hold_parent(&self, parent: &Task) -> Arc<VforkWait> {
        let wait = Arc::new(VforkWait {
            child: self.task.tid(),
            is_over: false.into(),
            parent: parent.notify.clone(),
        });
        self.task.info.lock().mm_release.vfork_parent = Some(wait.clone());
        wait
    }

    /// Has a new process end before it runs, unknown to its parent. It must still be started.
    pub fn abandon(&self) {
        let (process, _task_set) = (&self.task.process, self.task.kernel.tasks.lock());
        let parent = process.relations.lock().parent.take();
        parent.inspect(|parent| _ = parent.relations.lock().children.remove(&process.pid));
        process.state.lock().begin_exit(abi::process::WaitStatus::Killed(Signal::KILL));
    }

    /// The new task's first steps, which its parent need not wait for.
    pub async fn prepare(&self) -> SysResult<()> {
        let thread = self.task.thread()?;
        thread.wait_for_start().await?;
        if self.has_copied_memory {
            self.task.memory()?.finish_fork(&*self.task, &thread).await?;
        }
        if let Some(state) = &self.fp_state {
            thread.set_fp_state(state).await?;
        }
        // Linux ignores a bad address here too.
        let _ = self.task.write_optional(self.tid_address, &self.task.own_tid());
        Ok(())
    }
}
