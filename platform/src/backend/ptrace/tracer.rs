//! The tracer: the ptrace requests and stop handling that run on the monitor thread.

use super::{Cause, FdSender, PtraceStub, Report, Running};
use crate::backend::Stubs;
use crate::backend::process::{Exited, HostProcess, Stub};
use crate::host::process::{self, Change};
use crate::host::trace;
use crate::stub::{self, Image};
use crate::{Backend, runtime};
use abi::errno::*;
use abi::signal::SignalSet;
use parking_lot::Mutex;
use std::sync::Arc;

const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// Traces the first stub (the zygote) through the host calls that it makes at startup.
pub fn adopt_first(
    stubs: &'static Stubs,
    pid: i32,
    image: &Image,
    fd_sender: &'static FdSender,
) -> Result<Arc<HostProcess>, String> {
    let next_stop = || match process::wait(pid, true) {
        Some((_, Change::Died(death))) => Err(stub::explain_death(death, Backend::Ptrace)),
        _ => trace::registers(pid).map_err(crate::options::unreachable_guest),
    };
    next_stop()?;
    trace::adopt(pid).and_then(|()| trace::resume(pid, false)).map_err(crate::options::unreachable_guest)?;
    let registers = next_stop()?;
    image.use_host_clocks(registers.r12)?;
    let first = PtraceStub::new_process(stubs, fd_sender, None);
    first.identify(pid);
    stopped(stubs, pid, libc::SIGSTOP, 0);
    Ok(first)
}

/// Runs a ptrace request for a stopped tracee on the tracer's thread.
pub async fn ask<T: Send + 'static>(
    process: &Arc<HostProcess>,
    request: impl FnOnce(i32) -> SysResult<T> + Send + 'static,
) -> Result<T, Exited> {
    let answer = Arc::new(Mutex::new(None));
    let (tracee, place) = (process.clone(), answer.clone());
    runtime::get().monitor.post(move || match request(tracee.pid()) {
        Ok(value) => {
            *place.lock() = Some(value);
            tracee.wake();
        }
        Err(_) => tracee.kill(),
    });
    process.wait_for(|| answer.lock().take()).await
}

pub fn stopped(stubs: &Stubs, pid: i32, signal: i32, event: i32) {
    let Some(process) = stubs.find(pid) else { return stubs.stopped_early.lock().push(pid) };
    let Stub::Ptrace(stub) = &process.stub else { return };
    match examine(process.stubs, stub, pid, signal, event) {
        Ok(None) => {}
        Ok(report) => {
            stub.state.lock().report = report;
            process.wake();
        }
        Err(_) => process.kill(),
    }
}

/// `None` if the stop was of no interest and the tracee is on its way again.
fn examine(
    stubs: &'static Stubs,
    stub: &PtraceStub,
    pid: i32,
    signal: i32,
    event: i32,
) -> SysResult<Option<Report>> {
    let running = stub.state.lock().running;
    let cause = if running == Running::Starting {
        Some(Cause::Born)
    } else if event != 0 {
        adopt_child(stubs, stub, trace::new_child(pid)?);
        None
    } else if signal == SYSCALL_STOP {
        Some(Cause::Syscall { architecture: trace::syscall_architecture(pid)? })
    } else {
        let info = trace::signal_info(pid)?;
        let is_fault = info.code > 0 && SignalSet::SYNCHRONOUS.contains(info.signal());
        (is_fault || running == Running::GuestCode).then(|| Cause::Signal(Box::new(info)))
    };
    match cause {
        Some(cause) => Ok(Some(Report { registers: trace::registers(pid)?, cause })),
        None => trace::resume(pid, false).map(|()| None),
    }
}

fn adopt_child(stubs: &'static Stubs, parent: &PtraceStub, pid: i32) {
    let child = PtraceStub::new_process(stubs, parent.fd_sender, parent.state.lock().held_file.clone());
    if process::kill(pid, 0) {
        child.identify(pid);
    } else {
        child.kill();
    }
    parent.state.lock().child = Some(child);
    if forget_early(stubs, pid) {
        stopped(stubs, pid, libc::SIGSTOP, 0);
    }
}

/// Whether the process had stopped early.
pub fn forget_early(stubs: &Stubs, pid: i32) -> bool {
    stubs.stopped_early.lock().extract_if(.., |early| *early == pid).count() > 0
}
