//! A guest thread, as the Sentry drives it on either back end.

use crate::backend::process::{Exited, HostProcess, Stub};
use crate::backend::seccomp::reply_cache::{CachedReplies, ReplyCache};
use crate::host::process::{self, CpuClock, Death};
use crate::layout::{Slot, futex_word};
use crate::{Context, DeferredClose, FpState, InjectedCall, OffsetDelegation, ReadaheadBuffer, Stop};
use abi::errno::*;
use abi::signal::Signal;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// How many host processes of ended threads an address space keeps for its next ones.
const MAX_PARKED: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuTime {
    pub user: Duration,
    pub system: Duration,
}

impl CpuTime {
    pub fn total(self) -> Duration {
        self.user + self.system
    }
}

impl std::ops::Add for CpuTime {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { user: self.user + other.user, system: self.system + other.system }
    }
}

/// The host processes of one address space that run no guest thread just now.
#[derive(Default)]
struct Parked(Mutex<Vec<Arc<HostProcess>>>);

impl Drop for Parked {
    fn drop(&mut self) {
        self.0.get_mut().iter().for_each(|process| process.kill());
    }
}

/// Dropping it ends the thread, and the address space with its last thread.
///
/// The `async` methods are for the task that owns the thread, one at a time and always run to their end.
/// They fail with `ESRCH` if the thread is dead.
pub struct Thread {
    process: Arc<HostProcess>,
    parked: Arc<Parked>,
    has_started: AtomicBool,
    /// What the host process had used before it was this thread.
    earlier_use: Duration,
    earlier_spin: Duration,
    last_time: Mutex<CpuTime>,
}

/// Calls the same method on either back end.
macro_rules! on_stub {
    ($thread:expr, $method:ident($($argument:expr),*)) => {
        match &$thread.process.stub {
            Stub::Seccomp(stub) => stub.$method(&$thread.process, $($argument),*).await,
            Stub::Ptrace(stub) => stub.$method(&$thread.process, $($argument),*).await,
        }
    };
}

fn spin_time(process: &HostProcess) -> Duration {
    if let Stub::Seccomp(stub) = &process.stub { stub.spin_time() } else { Duration::ZERO }
}

impl Thread {
    pub(crate) fn first_in_space(process: Arc<HostProcess>) -> Self {
        Self::new(process, Arc::default(), None)
    }

    fn new(process: Arc<HostProcess>, parked: Arc<Parked>, earlier_use: Option<Duration>) -> Self {
        process.space.store(Arc::as_ptr(&parked).addr(), Relaxed);
        let has_started = AtomicBool::new(earlier_use.is_some());
        Self {
            earlier_spin: spin_time(&process),
            process,
            parked,
            has_started,
            earlier_use: earlier_use.unwrap_or_default(),
            last_time: Mutex::default(),
        }
    }

    /// Waits until a new thread can be used. Call it before anything else.
    pub async fn wait_for_start(&self) -> SysResult<()> {
        if !self.has_started.load(Relaxed) {
            on_stub!(self, wait_for_start())?;
            self.has_started.store(true, Relaxed);
        }
        Ok(())
    }

    /// Runs guest code from `context` until it stops, and leaves the new state there.
    pub async fn run(&self, context: &mut Context) -> Stop {
        on_stub!(self, run(context)).unwrap_or_else(|Exited| Stop::Died(self.cause_of_death()))
    }

    fn cause_of_death(&self) -> Signal {
        match self.process.death() {
            Some(Death::Killed(signal)) => Signal::new(signal).unwrap_or(Signal::KILL),
            _ => Signal::KILL,
        }
    }

    /// For a stopped thread: waits until the host kills it.
    pub async fn death(&self) -> Signal {
        let _ = self.process.wait_for(|| None::<()>).await;
        self.cause_of_death()
    }

    /// Makes the current or next `run` return soon.
    pub fn interrupt(&self) {
        self.process.interrupt();
    }

    pub fn kill(&self) {
        self.process.kill();
    }

    /// Says that the thread will stay stopped for a while, so that it gives up its core.
    pub fn expect_long_wait(&self) {
        if let Stub::Seccomp(stub) = &self.process.stub {
            stub.expect_long_wait();
        }
    }

    /// Has the thread give up its core before it runs again. A ptrace stop has done that already.
    pub fn yield_on_resume(&self) {
        if let Stub::Seccomp(stub) = &self.process.stub {
            stub.yield_on_resume();
        }
    }

    /// Under ptrace every call stops the thread anyway.
    fn with_reply_cache<T: Default>(&self, work: impl FnOnce(&mut ReplyCache, &Slot) -> T) -> T {
        match &self.process.stub {
            Stub::Seccomp(stub) => stub.with_reply_cache(work),
            Stub::Ptrace(_) => T::default(),
        }
    }

    /// Lets the stub answer a call without arguments, until `disable_fast_paths`.
    pub fn cache_constant_reply(&self, number: u32, result: i32) {
        self.with_reply_cache(|reply_cache, slot| reply_cache.add_constant(slot, number, result));
    }

    pub fn cache_replies(&self, replies: &CachedReplies<'_>) {
        if let Stub::Seccomp(stub) = &self.process.stub {
            stub.cache_replies(replies);
        }
    }

    /// How many times the thread says that a `Pattern::OneOf` has matched since the last call of this.
    pub fn take_matches(&self) -> u8 {
        self.with_reply_cache(ReplyCache::take_matches)
    }

    /// The most that a `ReadaheadBuffer` can hold just now.
    pub fn readahead_capacity(&self) -> usize {
        if let Stub::Seccomp(stub) = &self.process.stub { stub.readahead_capacity() } else { 0 }
    }

    /// Delegates the offset of `fd` to the stub, and lets it serve reads from `readahead`. A thread can have one
    /// delegation.
    pub fn delegate_offset(
        &self,
        fd: u32,
        position: u64,
        readahead: Option<ReadaheadBuffer<'_>>,
    ) -> Option<OffsetDelegation> {
        matches!(self.process.stub, Stub::Seccomp(_))
            .then(|| OffsetDelegation::new(&self.process, fd, position, readahead))
    }

    pub fn holds(&self, close: &DeferredClose) -> bool {
        close.is_of(&self.process)
    }

    pub fn allow_deferred_close(&self, fd: u32) -> Option<DeferredClose> {
        matches!(self.process.stub, Stub::Seccomp(_)).then(|| DeferredClose::new(&self.process, fd))?
    }

    /// Lets the stub serve yields, short sleeps and waits for private futexes, and their wakes, until `disable_fast_paths`. `timed` is an
    /// operation that takes a deadline, and the time on its clock.
    pub fn allow_short_waits(&self, space: u64, timed: Option<(u32, Duration)>) {
        if let Stub::Seccomp(stub) = &self.process.stub {
            stub.allow_short_waits(space, timed);
        }
    }

    /// Whether the thread says that it sleeps in its stub, in a call that will time out there. One that may yet come to the
    /// Sentry must not be shown as asleep, since a wake could miss it meanwhile.
    pub fn is_in_short_wait(&self) -> bool {
        matches!(&self.process.stub, Stub::Seccomp(stub) if stub.is_in_short_wait())
    }

    /// How many times the thread says that it has slept in its stub since the last call of this.
    pub fn take_sleeps(&self) -> u64 {
        if let Stub::Seccomp(stub) = &self.process.stub { stub.take_sleeps().into() } else { 0 }
    }

    /// How much of the current call's timeout has passed in the stub.
    pub fn time_waited(&self) -> Duration {
        if let Stub::Seccomp(stub) = &self.process.stub { stub.time_waited() } else { Duration::ZERO }
    }

    /// Wakes up to `limit` threads of this address space that wait for a futex in their stubs, and returns how many.
    pub fn wake_stub_waiters(&self, address: u64, limit: usize) -> usize {
        let Stub::Seccomp(stub) = &self.process.stub else { return 0 };
        stub.end_futex_waits(address, limit, futex_word::WOKEN)
    }

    /// Has all such threads make their calls again, in the Sentry.
    pub fn recall_stub_waiters(&self, address: u64) {
        if let Stub::Seccomp(stub) = &self.process.stub {
            stub.end_futex_waits(address, usize::MAX, futex_word::RECALLED);
        }
    }

    /// Has every call come to the Sentry from now on. Any task may call it.
    pub fn disable_fast_paths(&self) {
        self.with_reply_cache(ReplyCache::withdraw);
    }

    pub async fn fp_state(&self) -> SysResult<FpState> {
        Ok(on_stub!(self, fp_state())?)
    }

    pub async fn set_fp_state(&self, state: &FpState) -> SysResult<()> {
        Ok(on_stub!(self, set_fp_state(state))?)
    }

    /// Has the stub make `calls`, and stops at the first that fails.
    pub async fn execute(&self, calls: &[InjectedCall]) -> SysResult<()> {
        match &self.process.stub {
            Stub::Seccomp(stub) => stub.execute(&self.process, calls).await.map(drop),
            Stub::Ptrace(stub) => stub.execute(&self.process, calls).await,
        }
    }

    /// Like `execute`, for a stub that still has the loader page. It has not afterwards, unless this fails.
    pub(crate) async fn load(&self, calls: &[InjectedCall]) -> SysResult<()> {
        match &self.process.stub {
            Stub::Seccomp(stub) => stub.load(&self.process, calls).await,
            Stub::Ptrace(stub) => stub.execute(&self.process, calls).await,
        }
    }

    /// Leaves injected calls for the next `run` or `execute`, which saves a round trip. False if it cannot, as when
    /// another thread could act on the address space before they are made.
    pub fn defer(&self, calls: &[InjectedCall]) -> bool {
        Arc::strong_count(&self.parked) == 1
            && matches!(&self.process.stub, Stub::Seccomp(stub) if stub.defer(calls))
    }

    /// Atomically replaces a word if it is `old`, and returns what it was.
    pub async fn compare_exchange(&self, address: u64, old: u32, new: u32) -> SysResult<u32> {
        on_stub!(self, compare_exchange(address, old, new))
    }

    pub(crate) async fn update_inherited_fds(&self) {
        if let Stub::Seccomp(stub) = &self.process.stub {
            stub.update_inherited_fds(&self.process).await;
        }
    }

    /// A thread in a copy of this address space.
    pub async fn fork(&self) -> SysResult<Self> {
        on_stub!(self, spawn(false)).map(Self::first_in_space)
    }

    /// Another thread in this address space.
    pub async fn sibling(&self) -> SysResult<Self> {
        let parked = std::iter::from_fn(|| self.parked.0.lock().pop()).find(|process| process.is_stopped());
        Ok(match parked {
            Some(process) => {
                let used = process::cpu_time(process.pid(), CpuClock::Exact).unwrap_or_default();
                Self::new(process, self.parked.clone(), Some(used))
            }
            None => Self::new(on_stub!(self, spawn(true))?, self.parked.clone(), None),
        })
    }

    /// Copies the start of what the current syscall's arguments point to, if the stub sent it along.
    /// Returns how much that was. It must come before any other read by this thread's task.
    pub fn read_prefetched(&self, address: u64, bytes: &mut [u8]) -> usize {
        match &self.process.stub {
            Stub::Seccomp(stub) => stub.read_prefetched(&self.process, address, bytes),
            Stub::Ptrace(_) => 0,
        }
    }

    /// Copies as much as is readable, and returns how much that was. Any task may call it.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> usize {
        let length = below_stub(address, bytes.len());
        process::read_memory(self.process.pid(), address, &mut bytes[..length])
    }

    /// Copies as much as is writable, and returns how much that was. Any task may call it.
    pub fn write(&self, address: u64, bytes: &[u8]) -> usize {
        if let Stub::Seccomp(stub) = &self.process.stub {
            stub.before_write(&self.process, address, bytes.len());
        }
        process::write_memory(self.process.pid(), address, &bytes[..below_stub(address, bytes.len())])
    }

    /// Has the stub write to memory that is known to be writable, as it resumes. False if it cannot.
    pub fn defer_write(&self, address: u64, bytes: &[u8]) -> bool {
        matches!(&self.process.stub, Stub::Seccomp(stub) if stub.defer_write(address, bytes))
    }

    /// Has the host's `ps` show this address space with these arguments, each of which ends in a NUL.
    pub fn set_title(&self, arguments: &[u8]) {
        if let Some((address, bytes)) = crate::stub::title::of(arguments)
            && !self.defer_write(address, &bytes)
        {
            process::write_memory(self.process.pid(), address, &bytes);
        }
    }

    /// Makes the deferred writes now, so that other threads see them.
    pub fn flush(&self) {
        if let Stub::Seccomp(stub) = &self.process.stub {
            stub.flush(&self.process);
        }
    }

    /// The exact total. It is cheaper than `cpu_time`.
    pub fn cpu_total(&self) -> Duration {
        match process::cpu_time(self.process.pid(), CpuClock::Exact) {
            Some(total) => total.saturating_sub(self.earlier_use),
            None => self.last_time.lock().total(),
        }
    }

    /// The exact total, divided as the host's ticks sampled it, but that spinning for a reply is system time. Neither part
    /// ever decreases.
    pub fn cpu_time(&self) -> CpuTime {
        let total = self.cpu_total();
        let sample = |clock| process::cpu_time(self.process.pid(), clock).unwrap_or_default();
        let sampled = sample(CpuClock::SampledTotal);
        let share =
            if sampled.is_zero() { 1.0 } else { sample(CpuClock::SampledUser).div_duration_f64(sampled) };
        let spun = spin_time(&self.process).saturating_sub(self.earlier_spin);
        let mut last = self.last_time.lock();
        let growth = total.saturating_sub(last.total());
        let user = total.mul_f64(share.min(1.0)).saturating_sub(spun + last.user).min(growth);
        *last = *last + CpuTime { user, system: growth - user };
        *last
    }

    /// The id of the host process, in the Sentry's PID namespace.
    pub fn host_pid(&self) -> i32 {
        self.process.pid()
    }
}

/// How many of `length` bytes at `address` are the guest's own. Guests may read their vDSO too.
fn below_stub(address: u64, length: usize) -> usize {
    let end = if crate::VDSO.contains(&address) { crate::VDSO.end } else { crate::GUEST_TOP };
    length.min(end.saturating_sub(address) as usize)
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.expect_long_wait();
        if Arc::strong_count(&self.parked) > 1 {
            self.flush();
            self.disable_fast_paths();
            let mut parked = self.parked.0.lock();
            if *self.has_started.get_mut() && self.process.is_stopped() && parked.len() < MAX_PARKED {
                return parked.push(self.process.clone());
            }
        }
        self.process.kill();
    }
}
