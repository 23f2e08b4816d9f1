//! Tasks, and the subsystems that are tightly coupled to them: signals, ptrace, seccomp, futexes, timers, core dumps,
//! cgroups and membership of namespaces. As in Linux's kernel/, these use each other.

pub mod cgroup;
mod checkpoint;
pub mod core_dump;
mod freezer;
pub mod futex;
mod memory_stats;
pub mod namespace;
pub mod prelude;
pub mod ptrace;
pub mod seccomp;
pub mod signal;
pub mod task;
pub mod time;

pub use checkpoint::{ClocksRecord, KernelRestorer};
pub use task::Task;

use crate::auth::UserNamespace;
use crate::base::{Budget, ObjectId};
use crate::config::{KernelConfig, ResourceLimits};
use crate::events::Listeners;
use crate::fs::host::HostFiles;
use crate::fs::tmpfs::MemoryFiles;
use crate::prelude::*;
use crate::vfs::Vfs;
use abi::file::DeviceId;
use namespace::NsProxy;
use platform::{Platform, runtime::Instant};
use std::sync::OnceLock;

/// The Linux that guests are told they run on.
pub const RELEASE: &str = "6.12.0-cloison";
pub const VERSION: &str = concat!("#1 SMP cloison ", env!("CARGO_PKG_VERSION"));

/// All the state of one sandbox.
pub struct Kernel {
    pub platform: &'static Platform,
    pub config: KernelConfig,
    clock_offsets: crate::base::clock::Offsets,
    pub listeners: Listeners,
    pub resource_limits: Mutex<ResourceLimits>,
    /// What the Sentry may hold on guests' behalf: tmpfs data, pipe and socket buffers.
    pub budget: Arc<Budget>,
    /// Counts the events that contexts of asynchronous I/O have room for.
    pub aio_events: Arc<Budget>,
    posix_timers: Arc<Budget>,
    pub queued_signals: signal::QueueCount,
    pub initial_user_namespace: Arc<UserNamespace>,
    /// The namespaces that processes from outside start in.
    pub initial_namespaces: Arc<NsProxy>,
    nsfs_device: DeviceId,
    /// Made when it is first read.
    pub boot_id: OnceLock<SysResult<Vec<u8>>>,
    /// The files of pages that it has saved or been restored from.
    pub pages_files: Mutex<Vec<Weak<crate::checkpoint::PagesFile>>>,
    /// What a restore has left to do.
    pub before_thaw: Mutex<Vec<crate::checkpoint::BeforeThaw>>,
    pub tasks: Mutex<task::TaskSet>,
    pub freezer: freezer::Freezer,
    pub cgroups: cgroup::Hierarchy,
    load: Mutex<task::Load>,
    memory_stats: memory_stats::MemoryStats,
    pub futexes: futex::Futexes,
    texts: crate::mm::Texts,
    premaps: crate::mm::Premaps,
    pub vfs: &'static Vfs,
    pub host_files: HostFiles,
    pub memory_files: MemoryFiles,
    sockets: &'static crate::net::Stack,
}

impl Kernel {
    /// A kernel with no drivers, mounts or tasks, which lives as long as the Sentry.
    pub fn new(
        platform: &'static Platform,
        config: KernelConfig,
        gofer: gofer_protocol::Client,
    ) -> &'static Self {
        let (user_namespace, budget) = (UserNamespace::initial(), Budget::new(config.memory_bytes / 2));
        let vfs = Vfs::new(&user_namespace);
        let sockets = crate::net::Stack::new(&budget, namespace::find_network);
        let cgroups = cgroup::Hierarchy::default();
        let kernel = Box::leak(Box::new(Self {
            platform,
            clock_offsets: Default::default(),
            listeners: Listeners::default(),
            resource_limits: Mutex::default(),
            aio_events: Budget::new(crate::fd::aio::MAX_EVENTS),
            posix_timers: Budget::new(0),
            queued_signals: Default::default(),
            initial_namespaces: NsProxy::initial(&config.hostname, &user_namespace, sockets, &cgroups.root),
            initial_user_namespace: user_namespace,
            nsfs_device: vfs.new_device_id(),
            boot_id: OnceLock::new(),
            pages_files: Mutex::default(),
            before_thaw: Mutex::default(),
            tasks: Mutex::default(),
            freezer: Default::default(),
            cgroups,
            load: task::Load::since(Instant::now().0).into(),
            memory_stats: Default::default(),
            futexes: Default::default(),
            texts: Default::default(),
            premaps: Default::default(),
            vfs,
            host_files: HostFiles::new(vfs, gofer, platform.has_fast_paths()),
            memory_files: MemoryFiles::new(vfs, &budget),
            sockets,
            budget,
            config,
        }));
        kernel.fit_to_memory();
        kernel.set_clock_offsets(kernel.config.clock_offsets);
        kernel
    }

    pub fn new_id(&self) -> ObjectId {
        self.vfs.ids.next()
    }

    pub fn set_resource_limits(&self, resource_limits: ResourceLimits) {
        *self.resource_limits.lock() = resource_limits;
        self.tasks.lock().limit = resource_limits.tasks;
        self.fit_to_memory();
    }

    /// As in Linux, less memory allows fewer queued signals and timers.
    fn fit_to_memory(&self) {
        let bytes = self.memory_bytes();
        self.budget.set_limit(bytes / 2);
        self.queued_signals.set_max((bytes >> 12).min(128_000));
        self.posix_timers.set_limit((bytes >> 14).min(32_000));
    }

    /// The memory that the sandbox may use.
    pub fn memory_bytes(&self) -> u64 {
        self.resource_limits.lock().memory_bytes.unwrap_or(self.config.memory_bytes)
    }
}
