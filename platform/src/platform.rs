//! Starting the first stub and the executor, and what all guest threads of a sandbox share.

use crate::backend::seccomp::{self, Prefetch, reply_cache::Generation, slots::SlotFile};
use crate::backend::{Stubs, ptrace, reaper};
use crate::host::{self, notify::Listener};
use crate::options::{Backend, Options, StartError};
use crate::thread::Thread;
use crate::x86_64::fp;
use crate::{layout, runtime, stub, zygote};
use abi::errno::*;
use std::os::fd::AsFd;

pub struct Platform {
    stubs: &'static Stubs,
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
        let bitmap_count = seccomp::slots::bitmap_count();
        let has_loader_page = backend == Backend::Seccomp && has_fast_paths;
        let image = stub::Image::new(backend, bitmap_count, has_loader_page)?;
        let stubs = Stubs::new(SlotFile::new(shared_size)?);
        let shared = stubs.slots.memory;
        let on_request = Box::leak(Box::new(|number| stubs.slots.wake_holder(number)));
        let bitmaps = (0..bitmap_count).map(|core| shared.view(core * layout::PAGE));
        runtime::create(image.globals, bitmaps, on_request, options.cpu_quota)?;
        let (first, listener) = match backend {
            Backend::Seccomp => {
                let first = seccomp::prepare_first(stubs, &image)?;
                first.identify(stub::launch(&image, stubs.slots.file.as_fd(), backend)?);
                let listener = seccomp::adopt_first(&first, &image, shared).map_err(StartError)?;
                (first, Some(listener))
            }
            Backend::Ptrace => {
                let fd_sender = Box::leak(Box::new(ptrace::FdSender::new()?));
                let pid = stub::launch(&image, fd_sender.receiver(), backend)?;
                (ptrace::tracer::adopt_first(stubs, pid, &image, fd_sender).map_err(StartError)?, None)
            }
        };
        stub::title::locate(first.pid());
        if options.has_memory_limit {
            host::headroom::keep()?;
        }
        let zygote = zygote::Zygote::new(Thread::first_in_space(first), listener.is_some(), has_loader_page);
        Ok(Box::leak(Box::new(Self {
            stubs,
            backend,
            has_fast_paths,
            globals: image.globals,
            zygote,
            listener,
        })))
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
    }

    /// For a sandbox that has been given a memory limit since it started.
    pub fn enable_headroom(&self) -> SysResult<()> {
        host::headroom::keep()
    }

    /// Whether work may be cached, prefetched or deferred. No result depends on it.
    pub fn has_fast_paths(&self) -> bool {
        self.has_fast_paths
    }

    /// Lets every stub inherit these files however large they are, since the Sentry holds them until it ends.
    pub fn allow_inheriting(&self, files: &[std::sync::Arc<std::os::fd::OwnedFd>]) {
        self.stubs.popularity.lock().lasting.extend_from_slice(files);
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

    /// For a private futex of the address space that `space` stands for.
    pub fn mark_futex_queue(&self, space: u64, address: u64) -> crate::FutexQueueMark {
        crate::FutexQueueMark::new(self.globals, space, address)
    }

    pub fn generation(&self) -> Generation {
        Generation::current(self.globals)
    }

    /// Invalidates all cached replies and read-ahead. Call it after a change, before any guest can learn of that
    /// change.
    pub fn end_generation(&self) {
        Generation::end(self.globals);
    }

    pub async fn new_address_space(&'static self) -> SysResult<zygote::EmptySpace> {
        self.zygote.take().await
    }

    /// Runs `main` on the workers, with the calling thread as their monitor. This never returns: `main`
    /// ends the process, whose PID namespace takes every stub with it.
    pub fn run(&'static self, main: impl Future<Output = ()> + Send + 'static) -> ! {
        let cores = &runtime::get().cores;
        let mut started = cores.ensure_worker(&cores.all()[0]);
        if let Some(listener) = &self.listener {
            let thread = std::thread::Builder::new().stack_size(256 << 10);
            started &= thread.spawn(|| seccomp::approver::serve(self.stubs, listener)).is_ok();
        }
        assert!(started, "the host allows the Sentry no threads");
        runtime::spawn(main);
        runtime::spawn(self.zygote.wait_for_start());
        runtime::monitor::run(|pid, change| reaper::child_changed(self.stubs, pid, change))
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
