//! The zygote: the first stub, which never runs guest code. It is forked ahead of need, to give exec empty address
//! spaces.

use crate::{InjectedCall, Thread, runtime};
use abi::errno::*;
use parking_lot::Mutex;

/// How many are kept ready, once a sandbox has shown that it starts programs.
const READY: usize = 2;

pub struct Zygote {
    first: async_lock::Mutex<First>,
    pool: Mutex<Pool>,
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
    pub fn new(thread: Thread, holds_listener: bool) -> Self {
        Self { first: First { thread, holds_listener }.into(), pool: Mutex::default() }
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

    pub async fn take(&'static self) -> SysResult<Thread> {
        let ready = self.pool.lock().ready.pop();
        let thread = match ready {
            Some(thread) if thread.host_pid() != 0 => thread,
            _ => self.make().await?,
        };
        let mut pool = self.pool.lock();
        if pool.ready.len() + pool.requested < pool.taken.min(READY) {
            pool.requested += 1;
            runtime::spawn(async {
                let made = self.make().await;
                let mut pool = self.pool.lock();
                pool.requested -= 1;
                pool.ready.extend(made.inspect(Thread::expect_long_wait));
            });
        }
        pool.taken += 1;
        Ok(thread)
    }

    async fn make(&self) -> SysResult<Thread> {
        let mut first = self.first.lock().await;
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
