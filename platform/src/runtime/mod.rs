//! The Sentry's executor and its view of host time and readiness.
//!
//! Each core has a run queue and one pinned worker, started on demand. The monitor is the only other thread
//! here: it fires timers, watches host descriptors and children, and replaces a worker that is stuck.

mod cores;
pub(crate) mod monitor;
pub(crate) mod spin;
mod timer;
mod watch;
mod worker;

pub use crate::host::time::Instant;
pub use timer::{Timer, without_timers};
pub use watch::{HostWatch, ready};

use crate::layout::{Globals, RequestBitmap};
use abi::errno::*;
use std::sync::OnceLock;

pub(crate) struct Runtime {
    pub cores: cores::Cores,
    pub spin: spin::Spin,
    pub monitor: monitor::Monitor,
    timers: timer::Timers,
    watches: watch::Watches,
    spare_workers: worker::Spares,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

pub(crate) fn get() -> &'static Runtime {
    RUNTIME.get().expect("the platform is started first")
}

/// `on_request` is called for each slot whose bit is set in a request bitmap.
pub(crate) fn create(
    globals: &'static Globals,
    bitmaps: impl Iterator<Item = &'static RequestBitmap>,
    on_request: &'static (dyn Fn(usize) + Sync),
    cpu_quota: Option<f64>,
) -> SysResult<()> {
    let cores = cores::Cores::new(globals, bitmaps, on_request)?;
    let timers = timer::Timers::new()?;
    let runtime = Runtime {
        spin: spin::Spin::new(globals, cores.all().len(), cpu_quota),
        monitor: monitor::Monitor::new(timers.descriptor())?,
        cores,
        timers,
        watches: Default::default(),
        spare_workers: Default::default(),
    };
    RUNTIME.set(runtime).map_err(|_| EEXIST)
}

/// Runs a future to its end on the workers.
pub fn spawn(future: impl Future<Output = ()> + Send + 'static) {
    let (runnable, task) = async_task::spawn(future, worker::schedule);
    task.detach();
    runnable.schedule();
}

/// Runs a host call that is known to be slow (`fsync`), after giving this core to another worker.
/// A call that is only sometimes slow needs no wrapper: the monitor replaces a worker that is stuck.
pub fn blocking<T>(call: impl FnOnce() -> T) -> T {
    if let Some(core) = worker::own_core() {
        worker::replace(core);
    }
    call()
}

/// The host core that the calling thread is on. Workers are pinned.
pub fn current_cpu() -> usize {
    rustix::thread::sched_getcpu()
}

/// How many cores the sandbox may run on. Guests number them from 0.
pub fn cpu_count() -> usize {
    get().cores.cpu_count()
}
