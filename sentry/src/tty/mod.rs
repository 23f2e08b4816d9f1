//! Terminals: ptys, their line discipline, and /dev/pts.

use crate::config::{HostTerminal, WindowSize};
use crate::prelude::*;
use crate::vfs::{File, FileOps, FileSystem, Location};
use abi::file::{DeviceId, OpenFlags};

#[derive(Default)]
pub struct Terminals {}

pub struct Terminal {}

impl Terminal {
    /// The leader of the session that this terminal controls has exited.
    pub fn leader_exited(&self) {
        todo!()
    }
}

pub fn new_devpts(_kernel: &'static Kernel) -> Arc<dyn FileSystem> {
    use crate::fs::synthetic::{Item, Synthetic};
    Synthetic::mount("devpts", 0x1cd1, &Item::Directory(&[]), ())
}

/// Opens /dev/tty, /dev/console, /dev/ptmx or a pty. `ENXIO` for any other character device.
pub fn open_device(
    _task: &Task,
    _location: &Location,
    _device: DeviceId,
    _flags: OpenFlags,
) -> SysResult<Box<dyn FileOps>> {
    todo!()
}

/// A pty whose master side is relayed to the supervisor.
pub struct Console {}

impl Console {
    /// Makes it the controlling terminal of `task`, a session leader, and returns its open slave side.
    pub fn attach(_task: &Task, _host: HostTerminal) -> SysResult<(Self, Arc<File>)> {
        todo!()
    }

    pub fn resize(&self, _size: WindowSize) {
        todo!()
    }

    /// Waits until what was written so far has been relayed.
    pub async fn drain(&self) {
        todo!()
    }
}
