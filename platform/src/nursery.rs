//! Empty address spaces for exec, forked ahead of need from the first stub, which never runs guest code.

use crate::{Order, Thread, runtime};
use abi::errno::*;
use parking_lot::Mutex;

/// How many are kept ready, once a sandbox has shown that it starts programs.
const READY: usize = 2;

pub struct Nursery {
    first: async_lock::Mutex<First>,
    stock: Mutex<Stock>,
}

struct First {
    thread: Thread,
    /// Its seccomp listener, which no child may inherit.
    holds_listener: bool,
}

#[derive(Default)]
struct Stock {
    ready: Vec<Thread>,
    ordered: usize,
    taken: usize,
}

impl First {
    async fn fork(&mut self) -> SysResult<Thread> {
        self.thread.settle().await?;
        if self.holds_listener {
            self.thread.execute(&[Order::release_file()]).await?;
            self.holds_listener = false;
        }
        self.thread.restock().await;
        let child = self.thread.fork().await;
        self.thread.expect_long_wait();
        child
    }
}

impl Nursery {
    pub fn new(thread: Thread, holds_listener: bool) -> Self {
        Self { first: First { thread, holds_listener }.into(), stock: Mutex::default() }
    }

    pub async fn take(&'static self) -> SysResult<Thread> {
        let ready = self.stock.lock().ready.pop();
        let thread = match ready {
            Some(thread) if thread.host_pid() != 0 => thread,
            _ => self.make().await?,
        };
        let mut stock = self.stock.lock();
        if stock.ready.len() + stock.ordered < stock.taken.min(READY) {
            stock.ordered += 1;
            runtime::spawn(async {
                let made = self.make().await;
                let mut stock = self.stock.lock();
                stock.ordered -= 1;
                stock.ready.extend(made.inspect(Thread::expect_long_wait));
            });
        }
        stock.taken += 1;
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
        child.settle().await?;
        Ok(child)
    }
}
