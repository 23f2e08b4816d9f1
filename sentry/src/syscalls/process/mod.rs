//! Syscalls on processes.

use crate::prelude::*;

super::table::syscalls! {
    getpid() => getpid, Full;
    sched_yield() => sched_yield.await, Full;
}

fn getpid(task: &Task) -> SysResult<Pid> {
    Ok(task.process.pid)
}

async fn sched_yield(_task: &Task) -> SysResult<()> {
    platform::runtime::yield_now().await;
    Ok(())
}
