//! The life of a task: run guest code, serve the stop, attend to signals, and again.

use crate::prelude::*;
use crate::signal::{self, Interrupted};
use crate::syscalls;
use crate::task::Newborn;
use abi::process::WaitStatus;
use abi::signal::{SigInfo, Signal, code};
use platform::{Fault, Stop};
use std::sync::atomic::Ordering::Relaxed;

pub fn start(newborn: Newborn) {
    platform::runtime::spawn(async move {
        let task = newborn.task.clone();
        if task.tid() == task.process.pid {
            task.process.enforce_cpu_limit();
        }
        if newborn.prepare().await.is_err() {
            task.exit_process(WaitStatus::Killed(Signal::KILL));
        }
        drop(newborn);
        run(&task).await;
        task.finish().await;
    });
}

async fn run(task: &Task) {
    let mut interrupted = None;
    loop {
        if interrupted.is_some() || task.attention.load(Relaxed) {
            signal::attend(task, interrupted.take()).await;
        }
        let Some(thread) = task.thread().ok().filter(|_| !task.is_doomed()) else { return };
        let mut context = *task.context.lock();
        let stop = thread.run(&mut context).await;
        drop(thread);
        *task.context.lock() = context;
        match stop {
            Stop::Syscall { .. } => {
                let number = context.registers.rax;
                let result = syscalls::dispatch(task, number, context.registers.syscall_arguments()).await;
                task.context.lock().registers.rax = result.unwrap_or_else(Errno::to_register);
                interrupted =
                    result.err().filter(|code| code.is_restart()).map(|code| Interrupted { number, code });
                // An interrupted call's temporary mask holds until its signal has been delivered.
                if result == Err(EINTR) {
                    task.attention.store(true, Relaxed);
                } else if interrupted.is_none() {
                    task.restore_signal_mask();
                }
            }
            // As on a Linux built without 32-bit support.
            Stop::ForeignSyscall => task.force_signal(SigInfo::kernel(Signal::SEGV)),
            Stop::Fault(fault) => serve_fault(task, &fault).await,
            Stop::Interrupted => {}
            Stop::Died(signal) => task.exit_process(WaitStatus::Killed(signal)),
        }
    }
}

async fn serve_fault(task: &Task, fault: &Fault) {
    if (fault.signal, fault.code) == (Signal::SEGV, code::SEGV_MAPERR)
        && let Ok(memory) = task.memory()
        && memory.grow_stack(task, fault.address).await
    {
        return;
    }
    if task.kernel.config.strace {
        syscalls::trace_fault(task, fault);
    }
    task.take_fault(fault);
}
