//! pidfds: descriptors that refer to processes.

use super::Process;
use crate::base::{Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::prelude::*;
use crate::pid::PidNamespace;
use crate::vfs::{File, FileOps, Io, Pollable};
use abi::{file::OpenFlags, poll::Events, process::PidFdInfo};
use zerocopy::IntoBytes;

/// `PIDFD_GET_INFO`, without the size of the structure, which grows.
const GET_INFO: u32 = 0xc000_ff0b;
const REQUEST_SIZE: u32 = 0x3fff << 16;

pub struct PidFd(pub(super) Arc<Process>);

impl PidFd {
    pub fn open(task: &Task, process: Arc<Process>, flags: OpenFlags) -> SysResult<Fd> {
        task.files().insert(
            task,
            File::anonymous(task, "anon_inode:[pidfd]", flags | OpenFlags::RDWR, Self(process)),
            true,
        )
    }

    /// Its lines in the fdinfo of a /proc for `viewer`.
    pub fn describe_for(&self, viewer: &PidNamespace) -> String {
        if self.0.state.lock().is_reaped {
            return "Pid:\t-1\nNSpid:\t-1\n".into();
        }
        format!("Pid:\t{}\nNSpid:\t{}\n", viewer.show(self.0.pid), self.0.pids.list_from(viewer, self.0.pid))
    }

    /// The process, and whether the descriptor is non-blocking.
    pub fn resolve(task: &Task, fd: Fd) -> SysResult<(Arc<Process>, bool)> {
        let file = task.files().get(fd)?;
        Ok((file.downcast::<Self>().or_errno(EBADF)?.0.clone(), file.flags().contains(OpenFlags::NONBLOCK)))
    }
}

impl PidFd {
    fn information(&self, task: &Task, wanted: u64) -> SysResult<PidFdInfo> {
        let (process, is_reaped) = (&self.0, self.0.state.lock().is_reaped);
        if task.pid_to_user(process.pid) == 0 {
            return err(ESRCH);
        }
        if is_reaped {
            let status = process.exit_status().filter(|_| wanted & PidFdInfo::EXIT != 0).or_errno(ESRCH)?;
            return Ok(PidFdInfo {
                mask: PidFdInfo::EXIT,
                exit_status: status.encode(),
                ..Default::default()
            });
        }
        let (who, pid) = (process.leader().or_errno(ESRCH)?.credentials(), task.pid_to_user(process.pid));
        let [uids, gids] = [who.uid, who.gid].map(|ids| [ids.real, ids.effective, ids.saved, ids.fs]);
        Ok(PidFdInfo {
            mask: PidFdInfo::PIDS | PidFdInfo::CREDENTIALS,
            thread: pid,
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
        match &*self.0.state.lock() {
            state if state.is_reaped => Events::READABLE | Events::HUP,
            state if state.is_zombie => Events::READABLE,
            _ => Events::empty(),
        }
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.0.ended.watch(events, watcher)
    }
}
