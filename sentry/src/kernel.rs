//! The sandbox as a whole, and the starting of processes in it from outside.

use crate::config::{KernelConfig, ProcessConfig, Streams, WindowSize};
use crate::prelude::*;
use crate::{fs, mm::Budget, net, tty, vfs};
use abi::signal::Signal;
use platform::Platform;

pub struct Kernel {
    pub(crate) platform: &'static Platform,
    pub(crate) config: KernelConfig,
    /// What the Sentry may hold on guests' behalf: tmpfs data, pipe and socket buffers.
    pub(crate) budget: Arc<Budget>,
    pub(crate) vfs: vfs::Vfs,
    pub(crate) host_files: fs::host::HostFiles,
    pub(crate) memory_files: fs::tmpfs::MemoryFiles,
    pub(crate) network: net::Network,
    pub(crate) terminals: tty::Terminals,
}

/// One line that names the cause.
#[derive(Debug)]
pub struct BootError(pub String);

#[derive(Debug)]
pub enum SpawnError {
    /// A shell would exit with 127.
    NotFound(String),
    /// A shell would exit with 126.
    NotExecutable(String),
    Other(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(u8),
    Killed(Signal),
}

/// A process that was started from outside the sandbox.
pub struct Child;

impl Kernel {
    /// Builds the sandbox. Call it from within `Platform::run`.
    pub fn boot(
        platform: &'static Platform,
        config: KernelConfig,
        gofer: gofer::Client,
    ) -> Result<&'static Self, BootError> {
        let kernel: &'static Self = Box::leak(Box::new(Self {
            platform,
            budget: Budget::new(config.memory_bytes / 2),
            config,
            vfs: Default::default(),
            host_files: fs::host::HostFiles::new(gofer),
            memory_files: Default::default(),
            network: Default::default(),
            terminals: Default::default(),
        }));
        fs::mount_all(&Task::for_kernel(kernel)).map_err(BootError)?;
        Ok(kernel)
    }

    /// Finds and loads a program. It runs once `Child::start` is called.
    pub async fn spawn(
        &'static self,
        _config: ProcessConfig,
        _streams: Streams,
    ) -> Result<Child, SpawnError> {
        todo!()
    }
}

impl Child {
    pub fn start(&self) {
        todo!()
    }

    /// Signals the process.
    pub fn signal(&self, _signal: Signal) {
        todo!()
    }

    /// Signals its process group, as a terminal would.
    pub fn signal_group(&self, _signal: Signal) {
        todo!()
    }

    pub fn resize_terminal(&self, _size: WindowSize) {
        todo!()
    }

    /// Waits for the process to end and for its terminal's last output to be relayed.
    pub async fn wait(&self) -> Exit {
        todo!()
    }
}
