//! Descriptors that stand for processes.

use super::Process;
use crate::namespace::PidNamespace;
use crate::prelude::*;
use crate::vfs::{File, FileOps, Io, Pollable};
use crate::wait::{Watch, Watcher};
use abi::{file::OpenFlags, poll::Events};

pub struct PidFd(Arc<Process>);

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
        Ok((file.downcast::<Self>().ok_or(EBADF)?.0.clone(), file.flags().contains(OpenFlags::NONBLOCK)))
    }
}

impl FileOps for PidFd {
    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }
}

impl Pollable for PidFd {
    fn readiness(&self, _task: &Task) -> Events {
        match &*self.0.state.lock() {
            state if state.is_reaped => Events::READABLE | Events::HUP,
            state if state.is_zombie => Events::READABLE,
            _ => Events::empty(),
        }
    }

    fn watch(&self, _task: &Task, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.0.ended.watch(events, watcher)
    }
}
