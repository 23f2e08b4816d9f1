//! A process (thread group): what its threads share, and its place in the process tree.

use super::{Limits, ProcessGroup, Session, Usage};
use crate::base::WaitQueue;
use crate::kernel::cgroup::Membership;
use crate::kernel::prelude::*;
use crate::kernel::signal::{Actions, Pending};
use crate::kernel::time::ProcessTimers;
use crate::pid::{PidNamespace, PidRef};
use abi::process::WaitStatus;
use abi::signal::Signal;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub struct Process {
    pub kernel: &'static Kernel,
    /// The kernel's id for it. A guest sees `Task::pid_to_user` of that.
    pub pid: Pid,
    pub(super) pid_ref: PidRef,
    /// See `ProcessKey`.
    pub(super) serial: AtomicU64,
    pub pids: Arc<PidNamespace>,
    is_init: bool,
    pub relations: Mutex<Relations>,
    pub state: Mutex<ProcessState>,
    pub limits: RwLock<Limits>,
    pub(in crate::kernel) membership: Mutex<Membership>,
    pub timers: ProcessTimers,
    /// Notified when a child has something to report, or the process itself if it has no parent.
    pub child_events: WaitQueue,
    /// Notified when the process becomes a zombie, when it is reaped, and when a thread other than its leader ends.
    pub ended: WaitQueue,
    /// Notified when a signal is queued for the process or one of its threads.
    pub signalled: WaitQueue,
    pub reads: IoCounters,
    pub writes: IoCounters,
    pub oom_score_adjustment: AtomicI32,
    /// A `DumpFilter`.
    pub coredump_filter: AtomicU32,
    /// The process has given up its session's terminal, with `TIOCNOTTY`.
    pub has_left_terminal: AtomicBool,
    /// The process has no parent, but a shell outside the sandbox can resume it.
    pub is_job: AtomicBool,
    /// One of the process's threads is waiting for a child, and has asked for the child's resource usage.
    pub awaits_usage: AtomicBool,
}

/// A process's parent, children, tracees and process group.
pub struct Relations {
    /// `None` for a process that was started from outside, or that the kernel has adopted.
    pub parent: Option<Arc<Process>>,
    pub children: BTreeMap<Pid, Arc<Process>>,
    /// The thread that made this process.
    pub parent_thread: Pid,
    /// The tracees of all the process's threads.
    pub tracees: Vec<Arc<Task>>,
    pub group: Arc<ProcessGroup>,
    /// What the parent gets when this process ends.
    pub exit_signal: Option<Signal>,
    pub parent_death_signal: Option<Signal>,
    pub is_child_subreaper: bool,
    pub was_reparented: bool,
    pub has_executed: bool,
}

impl Relations {
    /// A copy without the children and the tracees.
    pub(super) fn without_members(&self) -> Self {
        let (parent, group) = (self.parent.clone(), self.group.clone());
        Self { parent, group, children: BTreeMap::new(), tracees: Vec::new(), ..*self }
    }
}

pub struct ProcessState {
    /// The threads that have not exited.
    pub threads: BTreeMap<Pid, Arc<Task>>,
    /// The task set keeps the leader alive, even after it exits, until the process is reaped.
    pub leader: Weak<Task>,
    pub actions: Arc<Actions>,
    pub pending: Pending,
    /// The signal that is stopping the process or has stopped it.
    pub stop: Option<Signal>,
    /// No `SIGCONT` has come since a stop signal was last taken off a queue.
    pub stop_is_wanted: bool,
    /// How many group stops have begun, and how many threads have joined the last.
    pub stop_count: u64,
    pub stopped_threads: usize,
    /// Every thread has stopped.
    pub is_stopped: bool,
    /// A stop or a continuation that the parent has yet to collect.
    pub report: Option<WaitStatus>,
    /// Set once the process as a whole is exiting.
    pub exit: Option<WaitStatus>,
    /// The process was killed by `SIGKILL`, so no tracer can delay its exit.
    pub is_killed: bool,
    /// The thread that is ending the others, to execute a program.
    pub executing: Option<Pid>,
    pub crash: Option<Box<crate::kernel::core_dump::Crash>>,
    pub is_zombie: bool,
    /// The parent may reap the process: no tracer is still to be told of its exit.
    pub is_announced: bool,
    pub is_reaped: bool,
    pub exited_threads: Usage,
    pub reaped_children: Usage,
}

impl ProcessState {
    fn new(actions: Arc<Actions>) -> Self {
        Self {
            threads: BTreeMap::new(),
            leader: Weak::new(),
            actions,
            pending: Pending::default(),
            stop: None,
            stop_is_wanted: false,
            stop_count: 0,
            stopped_threads: 0,
            is_stopped: false,
            report: None,
            exit: None,
            is_killed: false,
            executing: None,
            crash: None,
            is_zombie: false,
            is_announced: false,
            is_reaped: false,
            exited_threads: Usage::default(),
            reaped_children: Usage::default(),
        }
    }
}

/// Calls of the read or write family, and the bytes that they moved.
#[derive(Default)]
pub struct IoCounters {
    pub calls: AtomicU64,
    pub bytes: AtomicU64,
}

impl IoCounters {
    pub(super) fn add(&self, bytes: usize) {
        self.calls.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }
}

impl Process {
    pub(super) fn new(
        kernel: &'static Kernel,
        (pid, pid_ref): (Pid, PidRef),
        pids: Arc<PidNamespace>,
        parent: Option<Arc<Self>>,
        group: Arc<ProcessGroup>,
        limits: Limits,
    ) -> Arc<Self> {
        let has_left_terminal = parent.as_ref().is_some_and(|parent| parent.has_left_terminal.load(Relaxed));
        let relations = Relations {
            parent,
            children: BTreeMap::new(),
            parent_thread: 0,
            tracees: Vec::new(),
            group,
            exit_signal: Some(Signal::CHLD),
            parent_death_signal: None,
            is_child_subreaper: false,
            was_reparented: false,
            has_executed: false,
        };
        Arc::new(Self {
            kernel,
            pid,
            pid_ref,
            serial: 0.into(),
            is_init: pids.show(pid) == 1,
            pids,
            relations: relations.into(),
            state: ProcessState::new(Actions::new(kernel.new_id())).into(),
            limits: limits.into(),
            membership: Mutex::new(kernel.cgroups.root.clone().into()),
            timers: ProcessTimers::default(),
            child_events: WaitQueue::default(),
            ended: WaitQueue::default(),
            signalled: WaitQueue::default(),
            reads: IoCounters::default(),
            writes: IoCounters::default(),
            oom_score_adjustment: 0.into(),
            coredump_filter: crate::kernel::core_dump::DumpFilter::DEFAULT.into(),
            has_left_terminal: has_left_terminal.into(),
            is_job: false.into(),
            awaits_usage: false.into(),
        })
    }

    /// A process without a parent, in a session of its own.
    pub(super) fn alone(kernel: &'static Kernel, pid: Pid, limits: Limits) -> Arc<Self> {
        let id = || (pid, PidRef::default());
        Self::new(
            kernel,
            id(),
            kernel.initial_namespaces.pids_for_children.clone(),
            None,
            ProcessGroup::new(id(), Session::new(id())),
            limits,
        )
    }

    pub fn parent(&self) -> Option<Arc<Self>> {
        self.relations.lock().parent.clone()
    }

    /// getppid(2). In a sandbox without a PID 1, the kernel stands in for it.
    pub fn parent_pid(&self) -> Pid {
        let relations = self.relations.lock();
        relations.parent.as_ref().map_or(relations.was_reparented.into(), |parent| parent.pid)
    }

    pub fn group(&self) -> Arc<ProcessGroup> {
        self.relations.lock().group.clone()
    }

    pub fn session(&self) -> Arc<Session> {
        self.relations.lock().group.session.clone()
    }

    pub fn leader(&self) -> Option<Arc<Task>> {
        self.state.lock().leader.upgrade()
    }

    pub fn threads(&self) -> Vec<Arc<Task>> {
        self.state.lock().threads.values().cloned().collect()
    }

    /// Identifies the group stop that blocks it: its own, or that of a vfork child, for which it waits and so cannot
    /// stop.
    pub fn blocking_stop(&self) -> Option<(Pid, u64)> {
        let own_stop = |process: &Self| {
            let state = process.state.lock();
            state.is_stopped.then_some((process.pid, state.stop_count))
        };
        let holds_us = |child: &Self| {
            child.threads().iter().any(|task| task.info.lock().mm_release.vfork_parent.is_some())
        };
        own_stop(self).or_else(|| {
            let children: Vec<_> = self.relations.lock().children.values().cloned().collect();
            children.iter().find_map(|child| own_stop(child).filter(|_| holds_us(child)))
        })
    }

    /// Whether it is the first process of its PID namespace.
    pub fn is_init(&self) -> bool {
        self.is_init
    }

    /// How it ended, once it has.
    pub fn exit_status(&self) -> Option<WaitStatus> {
        let state = self.state.lock();
        state.exit.filter(|_| state.is_zombie)
    }

    pub fn usage(&self) -> Usage {
        let state = self.state.lock();
        state.threads.values().fold(state.exited_threads, |sum, task| sum + task.usage())
    }

    pub fn children_usage(&self) -> Usage {
        self.state.lock().reaped_children
    }

    pub fn cpu_total(&self) -> Duration {
        let state = self.state.lock();
        state.exited_threads.cpu.total()
            + state.threads.values().map(|task| task.cpu_total()).sum::<Duration>()
    }
}
