//! The zygote: the first stub, which never runs guest code. It is forked ahead of need, to give exec empty address
//! spaces. While it is busy, forks of it stand in for it, so that many cores do not queue on one process.

use crate::{InjectedCall, Thread, runtime};
use abi::errno::*;
use parking_lot::Mutex;

/// How many are kept ready, once a sandbox has shown that it starts programs: these, or one for every few cores.
const READY: usize = 2;
const CORES_FOR_EACH_READY: usize = 8;
/// A stand-in is replaced after so many forks, since it does not get the files that have become popular.
const FORKS_OF_A_STAND_IN: usize = 32;

pub struct Zygote {
    first: async_lock::Mutex<First>,
    pool: Mutex<Pool>,
    /// A permit for each stand-in that may be forking.
    stand_ins: async_lock::Semaphore,
    has_loader_page: bool,
}

/// An address space in which nothing is mapped and no guest code has run. Only such a one has the loader page.
pub struct EmptySpace {
    thread: Thread,
    has_loader_page: bool,
}

impl EmptySpace {
    /// Makes the first injected calls, and returns the first thread.
    pub async fn load(self, calls: &[InjectedCall]) -> SysResult<Thread> {
        match self.has_loader_page {
            true => self.thread.load(calls).await,
            false => self.thread.execute(calls).await,
        }
        .and(Ok(self.thread))
    }
}

struct First {
    thread: Thread,
    /// The zygote still holds its seccomp listener, which no child may inherit.
    holds_listener: bool,
}

#[derive(Default)]
struct Pool {
    ready: Vec<Thread>,
    requested: usize,
    taken: usize,
    /// Those that are not forking just now, each with how many more forks it may make.
    idle_stand_ins: Vec<(Thread, usize)>,
}

impl First {
    async fn fork(&mut self) -> SysResult<Thread> {
        self.thread.wait_for_start().await?;
        if self.holds_listener {
            self.thread.execute(&[InjectedCall::release_file()]).await?;
            self.holds_listener = false;
        }
        self.thread.update_inherited_fds().await;
        let child = self.thread.fork().await;
        self.thread.expect_long_wait();
        child
    }
}

impl Zygote {
    pub fn new(thread: Thread, holds_listener: bool, has_loader_page: bool) -> Self {
        Self {
            first: First { thread, holds_listener }.into(),
            pool: Mutex::default(),
            stand_ins: async_lock::Semaphore::new(runtime::cpu_count() / 2),
            has_loader_page,
        }
    }

    /// Takes the zygote's first report. A stub repeats its report until then, which would keep waking a sandbox that has
    /// started no program.
    pub async fn wait_for_start(&self) {
        let first = self.first.lock().await;
        // If it has died, the first fork says so.
        if first.thread.wait_for_start().await.is_ok() {
            first.thread.expect_long_wait();
        }
    }

    pub async fn take(&'static self) -> SysResult<EmptySpace> {
        let ready = self.pool.lock().ready.pop();
        let thread = match ready {
            Some(thread) if thread.host_pid() != 0 => thread,
            _ => self.make().await?,
        };
        let mut pool = self.pool.lock();
        if pool.ready.len() + pool.requested
            < pool.taken.min(READY.max(runtime::cpu_count() / CORES_FOR_EACH_READY))
        {
            pool.requested += 1;
            runtime::spawn(async {
                let made = self.make().await;
                let mut pool = self.pool.lock();
                pool.requested -= 1;
                pool.ready.extend(made.inspect(Thread::expect_long_wait));
            });
        }
        pool.taken += 1;
        Ok(EmptySpace { thread, has_loader_page: self.has_loader_page })
    }

    async fn make(&self) -> SysResult<Thread> {
        if let Some(first) = self.first.try_lock() {
            return Self::fork_first(first).await;
        }
        let Some(permit) = self.stand_ins.try_acquire() else {
            return Self::fork_first(self.first.lock().await).await;
        };
        let idle = self.pool.lock().idle_stand_ins.pop();
        let (stand_in, forks_left) = match idle {
            Some(idle) if idle.0.host_pid() != 0 => idle,
            _ => (Self::fork_first(self.first.lock().await).await?, FORKS_OF_A_STAND_IN),
        };
        // A stand-in is as empty as its child, so it serves if there is no room for both.
        let Ok(child) = stand_in.fork().await else { return Ok(stand_in) };
        stand_in.expect_long_wait();
        if forks_left > 1 {
            self.pool.lock().idle_stand_ins.push((stand_in, forks_left - 1));
        }
        drop(permit);
        child.wait_for_start().await.and(Ok(child))
    }

    async fn fork_first(mut first: async_lock::MutexGuard<'_, First>) -> SysResult<Thread> {
        let child = first.fork().await;
        if child.is_err() && first.thread.host_pid() == 0 {
            // No program could ever start again.
            log::error!("the first stub was killed by signal {}", first.thread.death().await.number());
            std::process::exit(1);
        }
        drop(first);
        let child = child?;
        child.wait_for_start().await?;
        Ok(child)
    }
}
