//! The calling task, as the layers below `kernel` see it. This is Linux's `current`, passed as an argument.
//!
//! `Task` is the only implementation. A subsystem that needs more of it extends the trait, as `VfsCaller` does.

mod buffer;
mod copy;
mod restart;

pub use buffer::UserBuffer;
pub use copy::UserCopy;
pub use restart::{RestartBlock, RestartRecord};

use crate::auth::{Credentials, IdKind, NsCommon};
use crate::base::{BoxFuture, Budget, Notify, WaitError, WaitQueue, Watcher};
use crate::checkpoint::{Ref, Saver};
use crate::pid::PidNamespace;
use abi::resource::{Resource, Rlimit};
use abi::signal::{SigInfo, Signal};
use abi::{Gid, Pid, Uid, UserAddr, capability::Caps, errno::*, poll::Events};
use platform::runtime::{Instant, Timer};
use std::any::Any;
use std::sync::{Arc, Weak};

/// Names a process without keeping it. `serial` tells it from a later one with the same id, unless it is 0.
#[derive(Clone, Copy)]
pub struct ProcessKey {
    pub pid: Pid,
    pub serial: u64,
}

/// Ids are those of the initial namespaces, unless a method's name says `to_user` or `from_user`.
pub trait Caller: Any + Send + Sync {
    fn tid(&self) -> Pid;

    /// The id of its process.
    fn pid(&self) -> Pid;

    fn process_key(&self) -> ProcessKey;

    fn pid_namespace(&self) -> &Arc<PidNamespace>;

    fn task_exists(&self, tid: Pid) -> bool;

    fn credentials(&self) -> Arc<Credentials>;

    /// Whether it is in a user namespace other than the initial one.
    fn maps_ids(&self) -> bool;

    fn limit(&self, resource: Resource) -> Rlimit;

    /// What the Sentry may hold on guests' behalf.
    fn budget(&self) -> &Arc<Budget>;

    /// Copies as much as is readable, and returns how much that was.
    fn read_some(&self, address: UserAddr, bytes: &mut [u8]) -> usize;

    /// Like `read_some`, but may stop early where going on would take a host call.
    fn read_start(&self, address: UserAddr, bytes: &mut [u8]) -> usize;

    /// Copies as much as is writable, and returns how much that was. Other threads may not see the bytes until
    /// this task sleeps or returns to the guest.
    fn write_some(&self, address: UserAddr, bytes: &[u8]) -> usize;

    /// Sends this thread `SIGPIPE` or the like, from its own process.
    fn raise(&self, signal: Signal);

    fn process_as_target(&self) -> Weak<dyn SignalTarget>;

    /// Whether a wait must end so that a signal can be dealt with.
    fn is_interrupted(&self) -> bool;

    /// Whether a wait must end because the sandbox or the task's cgroup is being frozen.
    fn must_unwind(&self) -> bool;

    fn restart_block(&self) -> &RestartBlock;

    /// What ends its `sleep`.
    fn notify(&self) -> &Arc<Notify>;

    fn sleep(&self) -> BoxFuture<'_, ()>;
}

/// A thread, a process or a process group, which a file or a message queue signals later.
pub trait SignalTarget: Send + Sync {
    fn id(&self) -> Pid;

    fn has_exited(&self) -> bool;

    /// For `RestoreSignalTarget`.
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref;

    /// Signals each member whose credentials `permits` accepts. One whose queue is full gets `on_overflow`, if any.
    fn signal_if(&self, info: SigInfo, on_overflow: Option<SigInfo>, permits: &dyn Fn(&Credentials) -> bool);
}

/// Waiting and id translation, for every `Caller`.
pub trait CallerExt: Caller {
    /// The deadline for a syscall's relative timeout. See `RestartBlock`.
    fn deadline_after(&self, timeout: std::time::Duration) -> Instant {
        self.restart_block().deadline_after(timeout)
    }

    /// What to put on a queue so that it wakes this task.
    fn watcher(&self) -> Arc<dyn Watcher> {
        self.notify().clone()
    }

    /// Calls `attempt` now and whenever this task is woken, until it gives a value, the deadline passes, a signal is
    /// pending or the freezer unwinds the call. Put `self.watcher()` on the queues that matter first.
    fn wait_until<T>(
        &self,
        deadline: Option<Instant>,
        mut attempt: impl FnMut() -> Option<T> + Send,
    ) -> impl Future<Output = Result<T, WaitError>> + Send {
        async move {
            let mut timer = None;
            loop {
                if let Some(value) = attempt() {
                    return Ok(value);
                }
                if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                    return Err(WaitError::TimedOut);
                }
                if self.is_interrupted() {
                    return Err(WaitError::Interrupted);
                }
                if self.must_unwind() {
                    self.restart_block().set_unwound();
                    return Err(WaitError::Interrupted);
                }
                if let (Some(deadline), None) = (deadline, &timer) {
                    let notify = self.notify().clone();
                    timer = Some(Timer::new(deadline, move || notify.wake()));
                }
                self.sleep().await;
            }
        }
    }

    /// Tries `attempt`, and only if it gives `None` waits on `queue` for it to give a value.
    fn wait_on<T>(
        &self,
        queue: &WaitQueue,
        deadline: Option<Instant>,
        mut attempt: impl FnMut() -> Option<T> + Send,
    ) -> impl Future<Output = Result<T, WaitError>> + Send {
        async move {
            if let Some(value) = attempt() {
                return Ok(value);
            }
            let _watch = queue.watch(Events::all(), self.watcher());
            self.wait_until(deadline, attempt).await
        }
    }

    /// A thread, process, group or session id as this task is to see it: 0 if it lies outside its namespace.
    fn pid_to_user(&self, id: Pid) -> Pid {
        self.pid_namespace().show(id)
    }

    /// The kernel's id for one that this task gave, or `ESRCH`. Nothing need go by that id.
    fn pid_from_user(&self, number: Pid) -> SysResult<Pid> {
        self.pid_namespace().resolve(number)
    }

    /// An id as this task is to see it.
    fn id_to_user(&self, kind: IdKind, id: u32) -> u32 {
        if self.maps_ids() { self.credentials().namespace.map(kind).show(id) } else { id }
    }

    /// The kernel's id for one that this task gave. `EINVAL` if there is none.
    fn id_from_user(&self, kind: IdKind, id: u32) -> SysResult<u32> {
        self.credentials().namespace.map(kind).to_kernel_id(id).or_errno(EINVAL)
    }

    fn uid_to_user(&self, uid: Uid) -> Uid {
        self.id_to_user(IdKind::User, uid)
    }

    fn gid_to_user(&self, gid: Gid) -> Gid {
        self.id_to_user(IdKind::Group, gid)
    }

    fn uid_from_user(&self, uid: Uid) -> SysResult<Uid> {
        self.id_from_user(IdKind::User, uid)
    }

    fn gid_from_user(&self, gid: Gid) -> SysResult<Gid> {
        self.id_from_user(IdKind::Group, gid)
    }

    /// `EPERM` unless the task has the capability in the user namespace that owns `namespace`.
    fn require_over(&self, namespace: &NsCommon, capability: Caps) -> SysResult<()> {
        self.credentials().require_in(namespace.owner(), capability)
    }
}

impl<T: Caller + ?Sized> CallerExt for T {}
