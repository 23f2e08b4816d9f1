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
        first.thread.settle().await?;
        if first.holds_listener {
            first.thread.execute(&[Order::release_file()]).await?;
            first.holds_listener = false;
        }
        first.thread.restock().await;
        let child = first.thread.fork().await;
        first.thread.expect_long_wait();
        drop(first);
        let child = child?;
        child.settle().await?;
        Ok(child)
    }
}
