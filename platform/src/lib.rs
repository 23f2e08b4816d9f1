//! Runs guest code and touches its memory.
//!
//! Each guest thread is a host process that starts as the `stub`; threads of one guest process share their
//! memory. `Thread` is the one interface to them, over the `seccomp` and `ptrace` back ends.
//!
//! Lock order: a link's `known` or `state` and a process's `life` (either first, never both but in
//! `HostProcess::wait_for`), then the tables of processes and slots, then the runtime's.

mod fp;
pub mod host;
mod injected;
mod patch;
mod process;
mod ptrace;
mod reaper;
pub mod runtime;
mod seccomp;
mod stop;
mod stub;
pub mod sync;
mod thread;
mod zygote;

pub use fp::FpState;
pub use injected::{Advice, InjectedCall, Mapping};
pub use patch::{PatchedText, TRAMPOLINES_SIZE};
pub use seccomp::Prefetch;
pub use seccomp::deferred_close::DeferredClose;
pub use seccomp::delegation::{OffsetDelegation, ReadaheadBuffer};
pub use seccomp::reply_cache::{CachedReplies, CachedReply, Generation, Pattern};
pub use stop::{Context, Fault, Stop};
pub use stub::layout::MAX_READAHEAD;
pub use thread::{CpuTime, Thread};

use abi::errno::*;
use host::notify::Listener;
use serde::{Deserialize, Serialize};
use std::os::fd::AsFd;
use stub::layout;

/// The end of the addresses that a guest can use.
pub const GUEST_TOP: u64 = layout::BASE;
/// The vDSO, which is in every address space.
pub const VDSO: std::ops::Range<u64> =
    layout::BASE + layout::VDSO_OFFSET as u64..layout::BASE + layout::GLOBALS_OFFSET as u64;

/// Whether guest code at this address is in the host's vDSO, which ours calls. Nothing else lies above the slots.
pub fn is_in_host_vdso(address: u64) -> bool {
    address >= layout::SLOTS_END
}

/// How a guest's syscalls are caught.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    Seccomp,
    Ptrace,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub backend: Backend,
    /// How many cores' worth of time the sandbox's cgroup allows, if it is limited.
    pub cpu_quota: Option<f64>,
    pub has_memory_limit: bool,
    pub has_fast_paths: bool,
}

/// One line that names the cause.
#[derive(Debug)]
pub struct StartError(String);

impl std::fmt::Display for StartError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for StartError {}

impl From<Errno> for StartError {
    fn from(error: Errno) -> Self {
        Self(format!("cannot start a guest process: {error}"))
    }
}

fn unreachable_guest(error: Errno) -> String {
    if error == ESRCH {
        return "cannot start a guest process: its stub was killed".into();
    }
    format!("cannot reach a guest process's memory: {error} (kernel.yama.ptrace_scope must be 0 or 1)")
}

pub struct Platform {
    backend: Backend,
    has_fast_paths: bool,
    globals: &'static layout::Globals,
    zygote: zygote::Zygote,
    listener: Option<Listener>,
}

impl Platform {
    /// Starts the first stub. Call it once, with no other thread running, after capabilities are dropped and
    /// Landlock is applied, and before the Sentry's seccomp filter is.
    pub fn start(options: &Options) -> Result<&'static Self, StartError> {
        let &Options { backend, has_fast_paths, .. } = options;
        check_processor(backend)?;
        std::sync::LazyLock::force(&host::process::NICENESS);
        std::sync::LazyLock::force(&host::TICK);
        let shared_size = seccomp::slots::file_size().map_err(StartError)?;
        let doorbell_count = seccomp::slots::doorbell_count();
        let image = stub::Image::new(backend, doorbell_count)?;
        let shared_file = host::memfd(c"cloison-slots", shared_size as u64, false)?;
        let shared = host::SharedMemory::map(&shared_file, shared_size)?.leak();
        let doorbells = (0..doorbell_count).map(|core| shared.view(core * layout::PAGE));
        runtime::create(image.globals, doorbells, seccomp::slots::wake_holder, options.cpu_quota)?;
        let (first, listener) = match backend {
            Backend::Seccomp => {
                let first = seccomp::prepare_first(shared, &image)?;
                first.identify(stub::launch(&image, shared_file.as_fd(), backend)?);
                let listener = seccomp::adopt_first(&first, &image, shared).map_err(StartError)?;
                (first, Some(listener))
            }
            Backend::Ptrace => {
                let fd_sender = Box::leak(Box::new(ptrace::FdSender::new()?));
                let pid = stub::launch(&image, fd_sender.receiver(), backend)?;
                (ptrace::tracer::adopt_first(pid, &image, fd_sender).map_err(StartError)?, None)
            }
        };
        stub::title::locate(first.pid());
        seccomp::slots::keep_file(shared_file);
        if options.has_memory_limit {
            host::headroom::keep()?;
        }
        let zygote = zygote::Zygote::new(Thread::first_in_space(first), listener.is_some());
        Ok(Box::leak(Box::new(Self { backend, has_fast_paths, globals: image.globals, zygote, listener })))
    }

    /// The number that guests know the calling worker's core by.
    pub fn cpu_number(&self) -> u32 {
        self.globals.cpu_numbers[runtime::current_cpu() % layout::MAX_CPUS]
            .load(std::sync::atomic::Ordering::Relaxed)
            .into()
    }

    /// Has guests ask for their core from now on, since the host's is no longer always the answer.
    pub fn intercept_getcpu(&self) {
        self.globals.asks_for_cpu.store(1, std::sync::atomic::Ordering::Relaxed);
    }

    /// Has the vDSO add this to a clock. Call it before any guest code runs.
    pub fn set_clock_offset(&self, id: rustix::time::ClockId, nanoseconds: i64) {
        use std::sync::atomic::Ordering::Relaxed;
        const SECOND: i64 = 1_000_000_000;
        let [seconds, rest] = &self.globals.clock_offsets[id as usize];
        seconds.store(nanoseconds.div_euclid(SECOND) as u64, Relaxed);
        rest.store(nanoseconds.rem_euclid(SECOND) as u64, Relaxed);
        self.globals.shifted_clocks.fetch_or(u32::from(nanoseconds != 0) << id as u32, Relaxed);
    }

    /// For a sandbox that has been given a memory limit since it started.
    pub fn heed_memory_limit(&self) -> SysResult<()> {
        host::headroom::keep()
    }

    /// Whether work may be cached, guessed or put off. No result depends on it.
    pub fn has_fast_paths(&self) -> bool {
        self.has_fast_paths
    }

    /// Whether syscall sites can be patched.
    pub fn can_patch(&self) -> bool {
        self.backend == Backend::Seccomp && self.has_fast_paths
    }

    /// Has the stub send along up to two of a syscall's arguments.
    pub fn set_prefetch(&self, number: u32, arguments: impl Iterator<Item = Prefetch>) {
        for (rule, argument) in self.globals.prefetch[number as usize].iter().zip(arguments) {
            rule.store(argument.encode(), std::sync::atomic::Ordering::Relaxed);
        }
    }

    pub fn generation(&self) -> Generation {
        Generation::current(self.globals)
    }

    /// Ends every forecast. Call it after a change, before any guest can know of that.
    pub fn end_generation(&self) {
        Generation::end(self.globals);
    }

    /// The first thread of a new address space, in which nothing is mapped and no guest code has run.
    pub async fn new_address_space(&'static self) -> SysResult<Thread> {
        self.zygote.take().await
    }

    /// Runs `main` on the workers, with the calling thread as their monitor. It never returns: `main`
    /// ends the process, whose PID namespace takes every stub with it.
    pub fn run(&'static self, main: impl Future<Output = ()> + Send + 'static) -> ! {
        let cores = &runtime::get().cores;
        let mut started = cores.ensure_worker(&cores.all()[0]);
        if let Some(listener) = &self.listener {
            let thread = std::thread::Builder::new().stack_size(256 << 10);
            started &= thread.spawn(|| seccomp::approver::serve(listener)).is_ok();
        }
        assert!(started, "the host allows the Sentry no threads");
        runtime::spawn(main);
        runtime::monitor::run(reaper::child_changed)
    }
}

fn check_processor(backend: Backend) -> Result<(), StartError> {
    const FSGSBASE: usize = 2;
    if !fp::is_supported() {
        return Err(StartError("this processor lacks XSAVE".into()));
    }
    if backend == Backend::Seccomp && rustix::param::linux_hwcap().1 & FSGSBASE == 0 {
        return Err(StartError("this host lacks FSGSBASE; use --platform ptrace".into()));
    }
    Ok(())
}
