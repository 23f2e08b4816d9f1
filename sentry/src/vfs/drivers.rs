//! The files that the VFS opens but higher layers implement. They are registered at boot.

use super::{File, FileOps, Vfs, VfsCaller, VfsPath};
use crate::base::BoxFuture;
use crate::prelude::*;
use abi::bpf::{DEVCG_ACC_READ, DEVCG_ACC_WRITE};
use abi::file::{DeviceId, FileKind, OpenFlags};
use std::any::Any;

pub struct Drivers {
    pub fifos: Box<dyn FifoDriver>,
    pub char_devices: Vec<Box<dyn CharDriver>>,
    pub shared_memory: &'static dyn SharedMemory,
}

pub trait FifoDriver: Any + Send + Sync {
    /// Opens a FIFO, or reopens a pipe through /proc. Waits for the other end as open(2) does.
    fn open<'a>(
        &'a self,
        task: &'a dyn VfsCaller,
        location: &'a VfsPath,
        flags: OpenFlags,
    ) -> BoxFuture<'a, SysResult<Box<dyn FileOps>>>;
}

pub trait CharDriver: Any + Send + Sync {
    /// `None` if the device is not this driver's.
    fn open(
        &self,
        task: &dyn VfsCaller,
        location: &VfsPath,
        device: DeviceId,
        flags: OpenFlags,
    ) -> SysResult<Option<Box<dyn FileOps>>>;
}

pub trait SharedMemory: Send + Sync {
    /// The file behind shared anonymous memory of this size. It is charged to the budget until it is closed.
    fn create(&self, task: &dyn VfsCaller, size: u64) -> SysResult<Arc<File>>;
}

impl Vfs {
    pub fn register_drivers(&self, drivers: Drivers) {
        self.drivers.get_or_init(|| drivers);
    }

    pub(super) fn drivers(&self) -> &Drivers {
        self.drivers.get().expect("drivers are registered at boot")
    }

    pub fn fifo_driver<T: FifoDriver>(&self) -> &T {
        (&*self.drivers().fifos as &dyn Any).downcast_ref().expect("drivers are registered at boot")
    }

    /// The registered driver of this type.
    pub fn char_driver<T: CharDriver>(&self) -> &T {
        let mut drivers = self.drivers().char_devices.iter();
        drivers
            .find_map(|driver| (&**driver as &dyn Any).downcast_ref())
            .expect("drivers are registered at boot")
    }

    /// There are no drivers of block devices.
    pub(super) fn open_device(
        &self,
        task: &dyn VfsCaller,
        location: &VfsPath,
        flags: OpenFlags,
    ) -> SysResult<Box<dyn FileOps>> {
        let device = location.inode().attributes()?.rdev;
        let access =
            (DEVCG_ACC_READ * u32::from(flags.readable())) | (DEVCG_ACC_WRITE * u32::from(flags.writable()));
        task.check_device(location.kind(), device, access)?;
        let mut drivers =
            self.drivers().char_devices.iter().filter(|_| location.kind() == FileKind::CharDevice);
        drivers.find_map(|driver| driver.open(task, location, device, flags).transpose()).or_errno(ENXIO)?
    }

    pub fn shared_memory(&self, task: &dyn VfsCaller, size: u64) -> SysResult<Arc<File>> {
        self.drivers().shared_memory.create(task, size)
    }
}
