//! Booting a sandbox, and what the supervisor can ask of it.

mod checkpoint;
mod copy_up;
mod files;
mod first_process;
mod held;
mod kinds;
mod mounts;
mod peer;
mod processes;
mod spawn;
mod tar;
mod watch;

pub use checkpoint::Restore;
pub use files::{FileAccess, FileOperation, FileReply, FileRoot, FileStatus, MAX_ENTRIES, MAX_XATTR_BYTES};
pub use held::{HeldOperation, Hold, MAX_HELD_BYTES};
pub use spawn::{Child, Exit, SpawnError};
pub use tar::{Extraction, ModeChange, NewMount};

use crate::config::{DiskFiles, ImageFiles, KernelConfig, ResourceLimits, WrittenFile};
use crate::events::Listeners;
use crate::fd::Fifos;
use crate::fs::dev::MemDevices;
use crate::fs::tmpfs::{Filter, Tmpfs};
use crate::kernel::prelude::*;
use crate::syscalls;
use crate::tty::Terminals;
use crate::vfs::Drivers;
use platform::Platform;
use std::os::fd::OwnedFd;

/// The same timeout as Linux's freezer.
const FREEZE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);

/// The supervisor's handle to the kernel.
#[derive(Clone, Copy)]
pub struct Sandbox {
    kernel: &'static Kernel,
    held: &'static held::Table,
}

/// One line that names the cause.
#[derive(Debug)]
pub struct BootError(pub String);

impl Sandbox {
    /// Must be called from within `Platform::run`.
    pub fn boot(
        platform: &'static Platform,
        config: KernelConfig,
        gofer: gofer_protocol::Client,
        image: Option<(ImageFiles, DiskFiles)>,
    ) -> Result<Self, BootError> {
        let sandbox = Self::new(platform, config, gofer);
        let task = Task::for_kernel(sandbox.kernel);
        mounts::mount_all(&task, image).map_err(BootError)?;
        if let Ok(layer) = Tmpfs::layer_at(&task.fs().root()) {
            layer.exclude_changes(&Default::default());
        }
        Ok(sandbox)
    }

    /// A kernel with its drivers, and no mounts or tasks.
    fn new(platform: &'static Platform, config: KernelConfig, gofer: gofer_protocol::Client) -> Self {
        syscalls::declare_prefetches(platform);
        let kernel = Kernel::new(platform, config, gofer);
        kernel.vfs.register_drivers(Drivers {
            fifos: Box::<Fifos>::default(),
            char_devices: vec![Box::new(MemDevices), Box::new(Terminals::new(kernel.vfs))],
            shared_memory: &kernel.memory_files,
        });
        Self { kernel, held: Box::leak(Box::new(held::Table::new(kernel))) }
    }

    pub fn listeners(self) -> &'static Listeners {
        &self.kernel.listeners
    }

    pub fn set_resource_limits(self, resource_limits: ResourceLimits) {
        self.kernel.set_resource_limits(resource_limits);
    }

    /// Stops every task at a point where no syscall handler is in flight. If it fails, the sandbox runs on, and the error
    /// is one line that names the cause.
    pub async fn freeze(self) -> Result<(), String> {
        let explain =
            |threads| format!("these threads were still in a syscall after {FREEZE_TIMEOUT:?}: {threads:?}");
        self.kernel.freeze(FREEZE_TIMEOUT).await.map_err(explain)
    }

    pub async fn thaw(self) {
        let before_thaw = std::mem::take(&mut *self.kernel.before_thaw.lock());
        before_thaw.into_iter().for_each(|work| work());
        self.kernel.thaw(FREEZE_TIMEOUT).await;
    }

    /// Gives the kernel a socket on which to send each `MemoryQuery`.
    pub fn attach_memory_stats(self, link: OwnedFd) {
        self.kernel.attach_memory_stats(link);
    }

    /// Gives the sandbox network access, through the network gofer at the other end of `link`.
    pub fn attach_network(self, link: OwnedFd) {
        self.kernel.initial_namespaces.network.attach_gofer(link);
    }

    /// The bytes that are used of the root file system, and its size.
    pub fn root_space(self) -> Option<(u64, u64)> {
        let fs = crate::kernel::Task::for_kernel(self.kernel).fs().root().statistics().ok()?;
        let bytes = |blocks: u64| blocks.saturating_mul(fs.block_size);
        Some((bytes(fs.blocks.saturating_sub(fs.free_blocks)), bytes(fs.blocks)))
    }

    /// Makes a non-blocking Unix stream socket a connection to a guest's TCP listener.
    pub fn connect(self, port: u16, reaches_loopback: bool, stream: OwnedFd) -> SysResult<()> {
        crate::net::admit_client(&self.kernel.initial_namespaces.network, port, reaches_loopback, stream)
    }

    /// Some of the files that guests have written to the sandbox's file systems in memory.
    pub fn written_in_memory(self, filter: Filter<'_>) -> Vec<WrittenFile> {
        self.kernel.memory_files.find_written(filter)
    }
}
