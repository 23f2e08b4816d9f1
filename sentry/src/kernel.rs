//! The sandbox as a whole.

use crate::config::{Allowance, KernelConfig, WrittenFile};
use crate::namespace::NsProxy;
use crate::prelude::*;
use crate::{fs, futex, mm::Budget, net, syscalls, task, tty, vfs};
use platform::Platform;

/// The Linux that guests are told they run on.
pub(crate) const RELEASE: &str = "6.1.0-cloison";
pub(crate) const VERSION: &str = concat!("#1 SMP cloison ", env!("CARGO_PKG_VERSION"));

pub struct Kernel {
    pub(crate) platform: &'static Platform,
    pub(crate) config: KernelConfig,
    pub(crate) allowance: Mutex<Allowance>,
    /// What the Sentry may hold on guests' behalf: tmpfs data, pipe and socket buffers.
    pub(crate) budget: Arc<Budget>,
    /// Counts the events that contexts of asynchronous I/O have room for.
    pub(crate) aio_events: Arc<Budget>,
    /// Those that processes from outside start in.
    pub(crate) initial_namespaces: Arc<NsProxy>,
    pub(crate) tasks: Mutex<task::TaskSet>,
    pub(crate) load: Mutex<task::Load>,
    pub(crate) memory_stats: crate::mm::MemoryStats,
    pub(crate) futexes: futex::Futexes,
    pub(crate) texts: crate::mm::Texts,
    pub(crate) vfs: vfs::Vfs,
    pub(crate) host_files: fs::host::HostFiles,
    pub(crate) memory_files: fs::tmpfs::MemoryFiles,
    pub(crate) unix_sockets: net::UnixSockets,
    pub(crate) terminals: tty::Terminals,
}

/// One line that names the cause.
#[derive(Debug)]
pub struct BootError(pub String);

impl Kernel {
    /// Builds the sandbox. Call it from within `Platform::run`.
    pub fn boot(
        platform: &'static Platform,
        config: KernelConfig,
        gofer: gofer::Client,
    ) -> Result<&'static Self, BootError> {
        syscalls::declare_prefetches(platform);
        let kernel: &'static Self = Box::leak(Box::new(Self {
            platform,
            allowance: Default::default(),
            budget: Budget::new(config.memory_bytes / 2),
            aio_events: Budget::new(crate::stream::aio::MAX_EVENTS),
            initial_namespaces: NsProxy::first(&config.hostname),
            config,
            tasks: Default::default(),
            load: task::Load::since(crate::time::uptime()).into(),
            memory_stats: Default::default(),
            futexes: Default::default(),
            texts: Default::default(),
            vfs: Default::default(),
            host_files: fs::host::HostFiles::new(gofer, platform.has_fast_paths()),
            memory_files: Default::default(),
            unix_sockets: Default::default(),
            terminals: Default::default(),
        }));
        kernel.fit_to_memory();
        fs::mount_all(&Task::for_kernel(kernel)).map_err(BootError)?;
        Ok(kernel)
    }

    pub fn allow(&self, allowance: Allowance) {
        *self.allowance.lock() = allowance;
        self.tasks.lock().limit = allowance.tasks;
        self.fit_to_memory();
    }

    /// Some of the files that guests have written to the sandbox's file systems in memory.
    pub fn written_in_memory(&self, filter: fs::tmpfs::Filter<'_>) -> Vec<WrittenFile> {
        self.memory_files.find_written(filter)
    }

    fn fit_to_memory(&self) {
        let bytes = self.memory_bytes();
        self.budget.set_limit(bytes / 2);
        crate::signal::fit_to_memory(bytes);
        crate::time::fit_to_memory(bytes);
    }

    /// The memory that the sandbox may use.
    pub(crate) fn memory_bytes(&self) -> u64 {
        self.allowance.lock().memory_bytes.unwrap_or(self.config.memory_bytes)
    }
}
