//! The host process that runs one guest thread: its lifecycle, interrupting it, and waiting for it.

use super::Stubs;
use crate::backend::{ptrace, seccomp};
use crate::host::process::{self, CpuClock, Death};
use crate::layout::INTERRUPT_SIGNAL;
use crate::runtime::{Instant, Timer};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Duration;

/// A guest can block our interrupts. One that runs on for this long after one is killed.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct HostProcess {
    pub stubs: &'static Stubs,
    /// 0 before it is known, and once it is reaped.
    pid: AtomicI32,
    /// An id that the processes of one address space share.
    pub space: AtomicUsize,
    life: Mutex<ProcessState>,
    pub stub: Stub,
}

#[expect(
    clippy::large_enum_variant,
    reason = "it lies in an `Arc` already, and the large one is the usual one"
)]
pub enum Stub {
    Seccomp(seccomp::SeccompStub),
    Ptrace(ptrace::PtraceStub),
}

#[derive(Default)]
struct ProcessState {
    death: Option<Death>,
    killed: bool,
    /// Guest code has been resumed and its next stop has not been taken.
    running: bool,
    interrupted: bool,
    deadline: Option<Timer>,
    waker: Option<Waker>,
}

/// The process is dead.
pub struct Exited;

impl From<Exited> for abi::errno::Errno {
    fn from(_: Exited) -> Self {
        abi::errno::ESRCH
    }
}

/// Says why a process is about to be killed. Guests choose how often that is, so the number of such lines is limited.
pub fn log_kill(reason: std::fmt::Arguments<'_>) {
    const MAX_LINES: u64 = 100;
    static LINES: AtomicU64 = AtomicU64::new(0);
    match LINES.fetch_add(1, Relaxed) {
        ..MAX_LINES => log::warn!("killing a guest process: {reason}"),
        MAX_LINES => log::warn!("killing a guest process: from now on, without a message"),
        _ => {}
    }
}

impl HostProcess {
    pub fn new(stubs: &'static Stubs, stub: Stub) -> Arc<Self> {
        Arc::new(Self { stubs, pid: 0.into(), space: 0.into(), life: Mutex::default(), stub })
    }

    /// Records which host process this is. False if it has been abandoned meanwhile.
    pub fn identify(self: &Arc<Self>, pid: i32) -> bool {
        let life = self.life.lock();
        if !life.killed {
            self.pid.store(pid, Relaxed);
            self.stubs.living.write().insert(pid, self.clone());
        }
        !life.killed
    }

    /// False if the process is not one that we knew.
    pub fn reaped(stubs: &Stubs, pid: i32, death: Death) -> bool {
        let Some(process) = stubs.living.write().remove(&pid) else { return false };
        let mut life = process.life.lock();
        process.pid.store(0, Relaxed);
        life.death = Some(death);
        drop(life);
        process.wake();
        true
    }

    pub fn pid(&self) -> i32 {
        self.pid.load(Relaxed)
    }

    pub fn death(&self) -> Option<Death> {
        self.life.lock().death
    }

    /// Whether we have killed it.
    pub fn was_killed(&self) -> bool {
        self.life.lock().killed
    }

    /// The ids of the processes that share its memory and have not been reaped.
    pub fn others_in_space(&self) -> Vec<i32> {
        let (space, living) = (self.space.load(Relaxed), self.stubs.living.read());
        let sharers = living.iter().filter(|(_, other)| space != 0 && other.space.load(Relaxed) == space);
        sharers.map(|(pid, _)| *pid).filter(|pid| *pid != self.pid()).collect()
    }

    /// Whether the process is alive and waiting for the Sentry.
    pub fn is_stopped(&self) -> bool {
        let life = self.life.lock();
        self.pid() != 0 && !life.killed && !life.running
    }

    pub fn kill(&self) {
        let mut life = self.life.lock();
        life.killed = true;
        if !process::kill(self.pid(), libc::SIGKILL) {
            if let (None, Stub::Seccomp(stub)) = (life.death, &self.stub) {
                stub.abandon_clone();
            }
            life.death.get_or_insert(Death::Killed(libc::SIGKILL));
            drop(life);
            self.wake();
        }
    }

    /// Kills a process that broke the protocol, and waits for its end.
    pub async fn kill_for(&self, reason: &str) -> Exited {
        log_kill(format_args!("{reason}"));
        self.kill();
        let _ = self.wait_for(|| None::<()>).await;
        Exited
    }

    pub fn wake(&self) {
        let waker = self.life.lock().waker.take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Calls `attempt` now and after each `wake`, until it gives a value or the process dies.
    pub async fn wait_for<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Result<T, Exited> {
        std::future::poll_fn(|context| {
            let mut life = self.life.lock();
            if life.death.is_some() {
                return Poll::Ready(Err(Exited));
            }
            if let Some(value) = (!life.killed).then(&mut attempt).flatten() {
                return Poll::Ready(Ok(value));
            }
            life.waker = Some(context.waker().clone());
            Poll::Pending
        })
        .await
    }

    /// To be called before guest code is resumed. False if an interrupt has come since the last stop.
    pub fn begin_run(&self) -> bool {
        let mut life = self.life.lock();
        life.running = !std::mem::take(&mut life.interrupted);
        life.running
    }

    pub fn end_run(&self) {
        let mut life = self.life.lock();
        life.running = false;
        if std::mem::take(&mut life.interrupted) {
            life.deadline = None;
            if let Stub::Seccomp(stub) = &self.stub {
                stub.flag_interrupt(false);
            }
        }
    }

    pub fn interrupt(self: &Arc<Self>) {
        let mut life = self.life.lock();
        if std::mem::replace(&mut life.interrupted, true) || !life.running {
            return;
        }
        if let Stub::Seccomp(stub) = &self.stub {
            stub.flag_interrupt(true);
        }
        process::kill(self.pid(), INTERRUPT_SIGNAL);
        life.deadline = Some(self.start_interrupt_watchdog(None));
    }

    /// The watchdog counts CPU time, so that it does not kill a thread that is frozen or waiting for a page.
    fn start_interrupt_watchdog(self: &Arc<Self>, first_seen: Option<Duration>) -> Timer {
        let process = self.clone();
        Timer::new(Instant::after(INTERRUPT_TIMEOUT), move || {
            let Some(used) = process::cpu_time(process.pid(), CpuClock::Exact) else { return };
            let first_seen = first_seen.unwrap_or(used);
            let mut life = process.life.lock();
            if used - first_seen < INTERRUPT_TIMEOUT {
                life.deadline =
                    life.deadline.take().map(|_| process.start_interrupt_watchdog(Some(first_seen)));
            } else if life.deadline.take().is_some() {
                drop(life);
                log_kill(format_args!("it ignores interrupts"));
                process.kill();
            }
        })
    }
}
