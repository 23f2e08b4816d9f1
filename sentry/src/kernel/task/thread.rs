//! A guest thread.

use super::{Process, TaskState};
use crate::auth::{Credentials, Ids};
use crate::base::Notify;
use crate::caller::RestartBlock;
use crate::kernel::namespace::NsProxy;
use crate::kernel::prelude::*;
use crate::kernel::signal::ThreadSignals;
use crate::mm::MemoryManager;
use crate::pid::PidRef;
use crate::vfs::{FdTable, FdTableUser, FsContext};
use platform::{Context, CpuTime, Thread};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

/// In nanoseconds.
pub const DEFAULT_TIMER_SLACK: u64 = 50_000;

pub struct Task {
    pub kernel: &'static Kernel,
    pub process: Arc<Process>,
    /// Changes only when a thread other than the leader executes a program.
    pub(super) tid: AtomicI32,
    pub(super) pid_ref: PidRef,
    /// The task is in a user namespace other than the initial one.
    pub(super) maps_ids: AtomicBool,
    /// The time since the sandbox's boot.
    pub start_time: Duration,
    pub(crate) notify: Arc<Notify>,
    pub(super) resources: RwLock<Resources>,
    /// The guest's registers, while it is stopped.
    pub context: Mutex<Context>,
    pub signals: Mutex<ThreadSignals>,
    /// There may be a signal to take, a stop to join or an exit to make.
    pub signal_pending: AtomicBool,
    pub(super) work_flags: AtomicU8,
    pub(super) task_works: Mutex<super::task_work::TaskWorks>,
    /// A leaf lock.
    pub info: Mutex<TaskInfo>,
    pub tracing: Mutex<crate::kernel::ptrace::Tracing>,
    /// The `ProcessState::stop_count` of the last group stop that it joined.
    pub joined_stop: AtomicU64,
    /// The task is to exit instead of returning to the guest.
    pub(super) exiting: AtomicBool,
    /// The task waits for its cgroup to let it go on.
    pub(in crate::kernel) is_held: AtomicBool,
    pub(super) task_state: AtomicU8,
    pub(super) sleeps: AtomicU64,
    pub personality: AtomicU64,
    /// The task has handed on its priority-inheriting locks, so that nobody may wait for it.
    pub has_left_futexes: AtomicBool,
    pub(super) restart_block: RestartBlock,
    /// The CPU time that the task used in address spaces that it has left.
    pub(super) earlier_time: Mutex<CpuTime>,
}

/// The parts of a task that few syscalls use.
#[derive(Default)]
pub struct TaskInfo {
    /// At most 15 bytes.
    pub name: Vec<u8>,
    pub scheduling: Scheduling,
    pub seccomp: crate::kernel::seccomp::Mode,
    pub semaphore_undo: Option<Arc<crate::ipc::semaphores::UndoList>>,
    /// The thread's exit status, if it exited without the rest of its process.
    pub(super) own_exit: Option<abi::process::WaitStatus>,
    pub(super) mm_release: MmRelease,
    /// What the handler of the current syscall has left to do. Only while `WorkFlags::SYSCALL_WORK` is set.
    pub(super) syscall_work: Option<super::SyscallWork>,
}

/// What a task may share with others, as the flags of clone(2) say.
pub struct Resources {
    pub credentials: Arc<Credentials>,
    pub files: FdTableUser,
    pub fs: Arc<FsContext>,
    pub namespaces: Arc<NsProxy>,
    /// `None` before the first program is loaded, and after exit.
    pub space: Option<AddressSpace>,
}

/// An address space, and the host thread that runs this task in it.
pub struct AddressSpace {
    pub memory: crate::mm::MmUser,
    pub thread: Arc<Thread>,
}

/// What is to be done when a task leaves its address space.
#[derive(Default)]
pub(super) struct MmRelease {
    pub clear_tid: UserAddr,
    pub robust_list: UserAddr,
    pub vfork_parent: Option<Arc<super::clone::VforkWait>>,
    /// Kills the host process if the task has been told to exit and does not stop.
    pub deadline: Option<platform::runtime::Timer>,
    /// While the task is parked: whether `deadline` is to start when it goes on.
    pub deadline_after_thaw: Option<bool>,
}

bitflags::bitflags! {
    /// The conditions that take a task off the fast path, like Linux's `TIF_*` flags.
    #[derive(Clone, Copy)]
    pub struct WorkFlags: u8 {
        const FILTERED = 1;
        const TRACED = 1 << 1;
        /// The tracer wants the task to stop.
        const INTERRUPTED = 1 << 2;
        /// The tracer has yet to be told that job control has continued the task.
        const CONTINUED = 1 << 3;
        const TRAPS = Self::INTERRUPTED.bits() | Self::CONTINUED.bits();
        const TASK_WORK = 1 << 4;
        const SYSCALL_WORK = 1 << 5;
        /// These two are by the task's cgroup.
        const THROTTLED = 1 << 6;
        const FROZEN = 1 << 7;
        const HELD = Self::THROTTLED.bits() | Self::FROZEN.bits();
    }
}

/// What a guest has asked of the scheduler. The host does the scheduling, and is not told.
#[derive(Clone, Default)]
pub struct Scheduling {
    pub nice: i32,
    pub policy: u32,
    pub io_priority: u32,
    /// 0 for `inherited_timer_slack`.
    pub timer_slack: u64,
    pub(super) inherited_timer_slack: Option<u64>,
    /// As set_mempolicy(2) takes it.
    pub memory_policy: u16,
    /// `None` for every core.
    pub affinity: Option<Vec<u8>>,
}

impl Scheduling {
    pub fn timer_slack(&self) -> u64 {
        if self.timer_slack == 0 {
            self.inherited_timer_slack.unwrap_or(DEFAULT_TIMER_SLACK)
        } else {
            self.timer_slack
        }
    }

    pub(super) fn for_child(&self) -> Self {
        let mut child = Self { inherited_timer_slack: Some(self.timer_slack()), ..self.clone() };
        if self.policy & abi::raw::general::SCHED_RESET_ON_FORK != 0 {
            (child.policy, child.nice) =
                (self.policy & !abi::raw::general::SCHED_RESET_ON_FORK, self.nice.max(0));
        }
        child
    }
}

impl Task {
    pub(super) fn new(
        kernel: &'static Kernel,
        process: Arc<Process>,
        (tid, pid_ref): (Pid, PidRef),
        resources: Resources,
    ) -> Self {
        Self {
            kernel,
            process,
            tid: tid.into(),
            pid_ref,
            maps_ids: (!resources.credentials.namespace.is_initial()).into(),
            start_time: kernel.start_time(),
            notify: Arc::default(),
            resources: resources.into(),
            context: Mutex::default(),
            signals: Mutex::default(),
            signal_pending: true.into(),
            work_flags: 0.into(),
            task_works: Mutex::default(),
            info: Mutex::default(),
            tracing: Mutex::default(),
            joined_stop: 0.into(),
            exiting: false.into(),
            is_held: false.into(),
            task_state: (TaskState::Running as u8).into(),
            sleeps: 0.into(),
            personality: 0.into(),
            has_left_futexes: false.into(),
            restart_block: RestartBlock::default(),
            earlier_time: Mutex::default(),
        }
    }

    /// A task that runs no guest code and has no memory, with every privilege: for the kernel's own work.
    pub fn for_kernel(kernel: &'static Kernel) -> Arc<Self> {
        let resources = Resources {
            credentials: Credentials::root(&kernel.initial_user_namespace).into(),
            files: FdTableUser::new(kernel.vfs),
            fs: FsContext::new(kernel.vfs, 0),
            namespaces: kernel.initial_namespaces.clone(),
            space: None,
        };
        Arc::new(Self::new(
            kernel,
            Process::alone(kernel, 0, Default::default()),
            Default::default(),
            resources,
        ))
    }

    pub fn is_leader(&self) -> bool {
        self.tid() == self.process.pid
    }

    pub fn work_flags(&self) -> WorkFlags {
        WorkFlags::from_bits_retain(self.work_flags.load(Relaxed))
    }

    pub fn set_work_flags(&self, work_flags: WorkFlags, are_on: bool) {
        match are_on {
            true => self.work_flags.fetch_or(work_flags.bits(), SeqCst),
            false => self.work_flags.fetch_and(!work_flags.bits(), Relaxed),
        };
        if are_on && work_flags.intersects(WorkFlags::FILTERED | WorkFlags::TRACED) {
            self.with_space(|thread, _| thread.disable_fast_paths());
        }
    }

    pub fn namespaces(&self) -> Arc<NsProxy> {
        self.resources.read_recursive().namespaces.clone()
    }

    pub fn set_namespaces(&self, namespaces: Arc<NsProxy>) {
        let _old = std::mem::replace(&mut self.resources.write().namespaces, namespaces);
    }

    /// The one change to a task's credentials that another may make.
    pub fn forbid_new_privileges(&self) {
        Arc::make_mut(&mut self.resources.write().credentials).no_new_privileges = true;
    }

    pub fn set_credentials(&self, mut credentials: Credentials) {
        self.maps_ids.store(!credentials.namespace.is_initial(), Relaxed);
        let old = {
            let current = &mut self.resources.write().credentials;
            credentials.no_new_privileges |= current.no_new_privileges;
            std::mem::replace(current, Arc::new(credentials))
        };
        self.with_space(|thread, _| thread.disable_fast_paths());
        if self.credentials().exposes_more_than(&old) {
            self.with_space(|_, memory| memory.dumpable.store(false, Relaxed));
            self.process.relations.lock().parent_death_signal = None;
        }
    }

    /// The task's descriptor table with all deferred closes applied, for use by another task.
    pub fn files_after_deferred_closes(&self) -> Arc<FdTable> {
        let files = self.files();
        files.apply_all_deferred_closes();
        files
    }

    /// The task's descriptor table, if a stub may have closed something in it.
    pub fn files_with_deferred_closes(&self) -> Option<Arc<FdTable>> {
        Some(self.resources.read_recursive().files.table())
            .filter(|files| files.has_deferred_closes())
            .cloned()
    }

    pub fn set_files(&self, files: FdTableUser) {
        // Files are closed after the lock is let go.
        let _old = std::mem::replace(&mut self.resources.write().files, files);
    }

    /// Whether another task has this one's table of descriptors.
    pub fn shares_files(&self) -> bool {
        !self.resources.read_recursive().files.is_alone()
    }

    pub fn unshare_files(&self) -> SysResult<()> {
        if self.shares_files() {
            self.set_files(self.files().fork(self)?);
        }
        Ok(())
    }

    pub fn set_fs(&self, fs: Arc<FsContext>) {
        let _old = std::mem::replace(&mut self.resources.write().fs, fs);
    }

    pub fn with_space<T>(&self, work: impl FnOnce(&Thread, &MemoryManager) -> T) -> Option<T> {
        self.resources.read_recursive().space.as_ref().map(|space| work(&space.thread, &space.memory))
    }

    /// Moves to another address space, or to none.
    pub fn set_space(&self, space: Option<AddressSpace>) {
        self.has_left_futexes.store(space.is_none(), Relaxed);
        let mut earlier = self.earlier_time.lock();
        let old = std::mem::replace(&mut self.resources.write().space, space);
        *earlier = *earlier + old.as_ref().map(|old| old.thread.cpu_time()).unwrap_or_default();
        drop(earlier);
        self.sleeps.fetch_add(old.as_ref().map_or(0, |old| old.thread.take_sleeps()), Relaxed);
    }

    pub fn cpu_time(&self) -> CpuTime {
        let earlier = self.earlier_time.lock();
        *earlier + self.with_space(|thread, _| thread.cpu_time()).unwrap_or_default()
    }

    /// Cheaper than `cpu_time().total()`.
    pub fn cpu_total(&self) -> Duration {
        let earlier = self.earlier_time.lock();
        earlier.total() + self.with_space(|thread, _| thread.cpu_total()).unwrap_or_default()
    }

    /// Adds to the counts of /proc/PID/io, for one call of the read family.
    pub fn count_read(&self, bytes: usize) {
        self.process.reads.add(bytes);
    }

    pub fn count_write(&self, bytes: usize) {
        self.process.writes.add(bytes);
    }

    /// gettid(2)
    pub fn own_tid(&self) -> Pid {
        self.pid_to_user(self.tid())
    }

    pub fn leave_undo_list(&self) {
        let _list = self.info.lock().semaphore_undo.take();
    }

    /// set_tid_address(2)
    pub fn set_clear_tid(&self, address: UserAddr) {
        self.info.lock().mm_release.clear_tid = address;
    }

    pub fn clear_tid(&self) -> UserAddr {
        self.info.lock().mm_release.clear_tid
    }

    pub fn set_robust_list(&self, head: UserAddr) {
        self.info.lock().mm_release.robust_list = head;
    }

    pub fn robust_list(&self) -> UserAddr {
        self.info.lock().mm_release.robust_list
    }

    /// Whether this task may look into another, as ptrace(2) decides it. /proc goes by the file system ids.
    pub fn may_inspect(&self, other: &Task, by_fs_ids: bool) -> bool {
        let (ours, theirs) = (self.credentials(), other.credentials());
        let same = |ours: Ids, theirs: Ids| {
            [theirs.real, theirs.effective, theirs.saved] == [if by_fs_ids { ours.fs } else { ours.real }; 3]
        };
        let is_peer = same(ours.uid, theirs.uid)
            && same(ours.gid, theirs.gid)
            && ours.namespace == theirs.namespace
            && (if by_fs_ids { ours.effective } else { ours.permitted }).contains(theirs.permitted);
        let is_dumpable = || other.with_space(|_, memory| memory.dumpable.load(Relaxed)).unwrap_or(true);
        Arc::ptr_eq(&self.process, &other.process)
            || (is_peer || ours.has_in(&theirs.namespace, Caps::SYS_PTRACE))
                && (is_dumpable() || ours.has_in(&theirs.program_namespace, Caps::SYS_PTRACE))
                && crate::vfs::landlock::may_trace(&ours, &theirs)
    }
}
