//! pidfds: descriptors that refer to processes or threads.

use super::Process;
use crate::auth::NamespaceKind;
use crate::base::{Watch, Watcher};
use crate::caller::ProcessKey;
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::namespace::Namespace;
use crate::kernel::prelude::*;
use crate::pid::{PID_LIMIT, PidNamespace};
use crate::vfs::{self, File, FileOps, Io, Pollable, VfsPath};
use abi::{file::OpenFlags, poll::Events, process::PidFdInfo};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use zerocopy::IntoBytes;

/// `PIDFD_GET_INFO`, without the size of the structure, which grows.
const GET_INFO: u32 = 0xc000_ff0b;
const REQUEST_SIZE: u32 = 0x3fff << 16;

/// `PIDFD_GET_CGROUP_NAMESPACE` to `PIDFD_GET_UTS_NAMESPACE`
const GET_NAMESPACE: RangeInclusive<u32> = 0xff01..=0xff0a;

#[derive(Clone)]
pub struct PidFd {
    pub process: Arc<Process>,
    /// The id and the start time of a thread other than the leader.
    pub(super) thread: Option<(Pid, Duration)>,
}

impl PidFd {
    /// `PIDFD_THREAD`, which the open file keeps.
    pub const THREAD: OpenFlags = OpenFlags::EXCL;

    pub fn of(target: &Task) -> Self {
        let thread = (!target.is_leader()).then(|| (target.tid(), target.start_time));
        Self { process: target.process.clone(), thread }
    }

    /// `EINVAL` once the process has been reaped.
    pub fn of_key(kernel: &Kernel, ProcessKey { pid, serial }: ProcessKey) -> SysResult<Self> {
        let process = kernel.tasks.lock().process(pid).ok();
        let process = process.filter(|process| serial == 0 || process.serial.load(Relaxed) == serial);
        Ok(Self { process: process.or_errno(EINVAL)?, thread: None })
    }

    pub fn open(self, task: &Task, flags: OpenFlags) -> SysResult<Fd> {
        // No two threads start in the same nanosecond, since the task set is locked then.
        let key = match self.thread {
            Some((_, start_time)) => (start_time.as_nanos() as u64) << 1 | 1,
            None => (self.process.serial.load(Relaxed) << PID_LIMIT.ilog2() | self.process.pid as u64) << 1,
        };
        let location = VfsPath::detached(task.kernel.vfs, vfs::pidfs_inode(key), "anon_inode:[pidfd]".into());
        task.files().insert(task, File::new(location, flags | OpenFlags::RDWR, Box::new(self)), true)
    }

    /// The id of the process or the thread.
    pub fn id(&self) -> Pid {
        self.thread.map_or(self.process.pid, |(tid, _)| tid)
    }

    /// The thread until it exits, or the leader until the process is reaped.
    pub fn task(&self) -> SysResult<Arc<Task>> {
        let state = self.process.state.lock();
        let task = match self.thread {
            Some((tid, start_time)) => {
                state.threads.get(&tid).filter(|it| it.start_time == start_time).cloned()
            }
            None if state.is_reaped => None,
            None => state.leader.upgrade(),
        };
        task.or_errno(ESRCH)
    }

    /// Its lines in the fdinfo of a /proc for `viewer`.
    pub fn describe_for(&self, viewer: &PidNamespace) -> String {
        if self.task().is_err() {
            return "Pid:\t-1\nNSpid:\t-1\n".into();
        }
        format!(
            "Pid:\t{}\nNSpid:\t{}\n",
            viewer.show(self.id()),
            self.process.pids.list_from(viewer, self.id())
        )
    }

    /// With the flags of the open file.
    pub fn resolve(task: &Task, fd: Fd) -> SysResult<(Self, OpenFlags)> {
        let file = task.files().get(fd)?;
        Ok((file.downcast::<Self>().or_errno(EBADF)?.clone(), file.flags()))
    }

    fn open_namespace(&self, task: &Task, request: u32) -> SysResult<Fd> {
        let target = self.task()?;
        let namespace = match request & 0xff {
            1 => target.namespace(NamespaceKind::Cgroup),
            2 => target.namespace(NamespaceKind::Ipc),
            3 => target.namespace(NamespaceKind::Mount),
            4 => target.namespace(NamespaceKind::Network),
            5 => target.namespace(NamespaceKind::Pid),
            6 => Namespace::Pid(target.namespaces().pids_for_children.clone()),
            9 => target.namespace(NamespaceKind::User),
            10 => target.namespace(NamespaceKind::Uts),
            _ => return Err(unsupported("time namespaces", EOPNOTSUPP)),
        };
        // Asked afterwards, since a task that exits falls back to the first namespaces.
        target.memory()?;
        if task.may_inspect(&target, true) { namespace.open(task) } else { err(EACCES) }
    }

    fn information(&self, task: &Task, wanted: u64) -> SysResult<PidFdInfo> {
        let (process, is_reaped) = (&self.process, self.process.state.lock().is_reaped);
        if task.pid_to_user(process.pid) == 0 {
            return err(ESRCH);
        }
        if is_reaped && self.thread.is_none() {
            let status = process.exit_status().filter(|_| wanted & PidFdInfo::EXIT != 0).or_errno(ESRCH)?;
            return Ok(PidFdInfo {
                mask: PidFdInfo::EXIT,
                exit_status: status.encode(),
                ..Default::default()
            });
        }
        let (who, pid) = (self.task()?.credentials(), task.pid_to_user(process.pid));
        let [uids, gids] = [who.uid, who.gid].map(|ids| [ids.real, ids.effective, ids.saved, ids.fs]);
        Ok(PidFdInfo {
            mask: PidFdInfo::PIDS | PidFdInfo::CREDENTIALS,
            thread: task.pid_to_user(self.id()),
            process: pid,
            parent: task.pid_to_user(process.parent_pid()),
            ids: std::array::from_fn(|index| [task.uid_to_user(uids[index]), task.gid_to_user(gids[index])]),
            ..Default::default()
        })
    }
}

impl FileOps for PidFd {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn ioctl(&self, task: &dyn VfsCaller, _: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        let task = Task::of(task);
        if GET_NAMESPACE.contains(&request) {
            return if argument.is_null() {
                Ok(self.open_namespace(task, request)?.0 as u64)
            } else {
                err(EINVAL)
            };
        }
        let size = ((request & REQUEST_SIZE) >> 16) as usize;
        if request & !REQUEST_SIZE != GET_INFO || size < size_of::<PidFdInfo>() {
            return err(ENOTTY);
        }
        let wanted = task.read_optional(argument.cast())?.or_errno(EINVAL)?;
        let mut bytes = self.information(task, wanted)?.as_bytes().to_vec();
        bytes.resize(size, 0);
        task.write_bytes(argument, &bytes).map(|()| 0)
    }

    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }
}

impl Pollable for PidFd {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        if self.thread.is_some() {
            return if self.task().is_ok() { Events::empty() } else { Events::READABLE | Events::HUP };
        }
        match &*self.process.state.lock() {
            state if state.is_reaped => Events::READABLE | Events::HUP,
            state if state.is_zombie => Events::READABLE,
            _ => Events::empty(),
        }
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.process.ended.watch(events, watcher)
    }
}
