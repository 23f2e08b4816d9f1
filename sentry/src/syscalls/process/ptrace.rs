//! ptrace(2).

use crate::arch::user_regs::{GENERAL_SIZE, RegisterSet};
use crate::kernel::prelude::*;
use crate::kernel::ptrace::{Cause, Event, Options, ResumeMode, Stop};
use crate::kernel::seccomp::{Filter, Mode};
use crate::kernel::task::{TaskState, WorkFlags};
use abi::raw::ptrace::*;
use abi::signal::{SigInfo, Signal, SignalSet};
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

pub async fn ptrace(task: &Task, request: u64, tid: Pid, address: u64, data: UserAddr) -> SysResult<usize> {
    let request = u32::try_from(request).unwrap_or(u32::MAX);
    if request == PTRACE_TRACEME {
        return task.trace_me().map(|()| 0);
    }
    let tracee = task.kernel.tasks.lock().task(task.pid_from_user(tid)?)?;
    if !matches!(request, PTRACE_ATTACH | PTRACE_SEIZE) {
        tracee.check_tracer(task)?;
    }
    match request {
        PTRACE_ATTACH => attach(task, &tracee, None).await,
        PTRACE_SEIZE if address != 0 => err(EIO),
        PTRACE_SEIZE => attach(task, &tracee, Some(Options::new(data.0).or_errno(EIO)?)).await,
        PTRACE_KILL => tracee.try_send_signal(SigInfo::kernel(Signal::KILL)),
        PTRACE_INTERRUPT => {
            let _state = tracee.process.state.lock();
            tracee.request_trap(WorkFlags::INTERRUPTED).then_some(()).or_errno(EIO)
        }
        _ => return on_stopped(task, &tracee, request, address, data).await,
    }?;
    Ok(0)
}

/// A task that was stopped already is stopped for its tracer by the time that this returns.
async fn attach(task: &Task, tracee: &Arc<Task>, options: Option<Options>) -> SysResult<()> {
    let was_stopped = tracee.task_state() == TaskState::Stopped;
    task.attach_to(tracee, options)?;
    let _watch = task.process.child_events.watch(abi::poll::Events::all(), task.watcher());
    task.wait_killably(|| !was_stopped || tracee.current_stop().is_ok() || tracee.is_exiting()).await
}

async fn on_stopped(
    task: &Task,
    tracee: &Arc<Task>,
    request: u32,
    address: u64,
    data: UserAddr,
) -> SysResult<usize> {
    let stop = tracee.current_stop()?;
    let signal = || Signal::or_none(data.0.try_into().or_errno(EIO)?).or_errno(EIO);
    let resume = |steps, stops_at_syscalls, skips_syscalls| {
        signal().map(|signal| tracee.resume(ResumeMode { steps, stops_at_syscalls, skips_syscalls }, signal))
    };
    match request {
        PTRACE_CONT => resume(false, false, false),
        PTRACE_SYSCALL => resume(false, true, false),
        PTRACE_SINGLESTEP => resume(true, false, false),
        PTRACE_SYSEMU => resume(false, false, true),
        PTRACE_SYSEMU_SINGLESTEP => resume(true, false, true),
        PTRACE_LISTEN => tracee.listen(),
        PTRACE_DETACH => signal().map(|signal| task.kernel.tasks.lock().detach(tracee, signal)),
        PTRACE_SETOPTIONS | PTRACE_OLDSETOPTIONS => {
            Options::new(data.0).map(|it| tracee.set_trace_options(it))
        }
        PTRACE_GETEVENTMSG => task.write(data.cast(), &stop.message),
        PTRACE_GET_SYSCALL_INFO => return syscall_info(task, tracee, &stop, address as usize, data),
        PTRACE_SECCOMP_GET_FILTER => {
            let filter = filter_of(task, tracee, address)?;
            let program = filter.program.instructions();
            return if data.is_null() { Ok(()) } else { task.write_bytes(data, program.as_bytes()) }
                .map(|()| program.len());
        }
        PTRACE_SECCOMP_GET_METADATA if address < size_of::<u64>() as u64 => err(EINVAL),
        PTRACE_SECCOMP_GET_METADATA => {
            let index: u64 = task.read(data.cast())?;
            let flags = if filter_of(task, tracee, index)?.is_logged { SECCOMP_FILTER_FLAG_LOG } else { 0 };
            let (metadata, size) = ([index, flags.into()], address.min(16) as usize);
            return task.write_bytes(data, &metadata.as_bytes()[..size]).map(|()| size);
        }

        PTRACE_PEEKTEXT | PTRACE_PEEKDATA => task.write(data.cast(), &peek(tracee, address)?),
        PTRACE_POKETEXT | PTRACE_POKEDATA => poke(task, tracee, address, data.as_bytes()).await,
        PTRACE_PEEKUSR => task.write(data.cast(), &tracee.user_regs().word(address as usize)?),
        PTRACE_POKEUSR => {
            tracee.user_regs().with_word(address as usize, data.0).map(|new| tracee.set_user_regs(new))
        }
        PTRACE_ARCH_PRCTL => transfer_base(task, tracee, data.0 as u32, address),
        PTRACE_GETREGS => task.write_bytes(data, &task.registers_of(tracee, RegisterSet::General).await?),
        PTRACE_GETFPREGS => task.write_bytes(data, &task.registers_of(tracee, RegisterSet::Legacy).await?),
        PTRACE_SETREGS => {
            task.set_registers_of(tracee, RegisterSet::General, task.read_array(data.cast(), GENERAL_SIZE)?)
                .await
        }
        PTRACE_SETFPREGS => {
            let set = RegisterSet::Legacy;
            task.set_registers_of(tracee, set, task.read_array(data.cast(), set.size())?).await
        }
        PTRACE_GETREGSET | PTRACE_SETREGSET => {
            transfer_set(task, tracee, request, address, data.cast()).await
        }

        PTRACE_GETSIGINFO => task.write(data.cast(), &stop.info.or_errno(EINVAL)?),
        PTRACE_SETSIGINFO => tracee.set_stop_info(task.read(data.cast())?),
        PTRACE_PEEKSIGINFO => return peek_signals(task, tracee, UserAddr(address), data.cast()),
        PTRACE_GETSIGMASK | PTRACE_SETSIGMASK if address != size_of::<SignalSet>() as u64 => err(EINVAL),
        PTRACE_GETSIGMASK => task.write(data.cast(), &tracee.saved_or_current_signal_mask()),
        PTRACE_SETSIGMASK => task.read(data.cast()).map(|mask| {
            tracee.restore_signal_mask();
            tracee.set_signal_mask(mask);
        }),
        _ => Err(unsupported("this ptrace request", EIO)),
    }?;
    Ok(0)
}

/// The oldest filter has the index 0.
fn filter_of(task: &Task, tracee: &Task, index: u64) -> SysResult<Arc<Filter>> {
    if !task.credentials().has(Caps::SYS_ADMIN) || !matches!(task.seccomp_mode(), Mode::Off) {
        return err(EACCES);
    }
    let mode @ Mode::Filtered(_) = tracee.seccomp_mode() else { return err(EINVAL) };
    Vec::from_iter(mode.filters()).into_iter().rev().nth(index as usize).cloned().or_errno(ENOENT)
}

fn transfer_base(task: &Task, tracee: &Task, code: u32, value: u64) -> SysResult<()> {
    let mut context = *tracee.context.lock();
    crate::arch::access_base(&mut context, code, value, |word| task.write(UserAddr(value).cast(), &word))?;
    *tracee.context.lock() = context;
    Ok(())
}

/// A tracee may have executed a program that its tracer is not allowed to read.
fn open_memory(tracee: &Task) -> SysResult<Arc<crate::mm::MemoryManager>> {
    let is_privileged = || tracee.is_tracer_privileged(&tracee.credentials().program_namespace);
    tracee.memory().ok().filter(|memory| memory.dumpable.load(Relaxed) || is_privileged()).or_errno(EIO)
}

fn peek(tracee: &Task, address: u64) -> SysResult<[u8; 8]> {
    let (_memory, mut word) = (open_memory(tracee)?, [0; 8]);
    if tracee.read_remotely(UserAddr(address), &mut word) == word.len() { Ok(word) } else { err(EIO) }
}

async fn poke(task: &Task, tracee: &Arc<Task>, address: u64, word: &[u8]) -> SysResult<()> {
    let mut done = 0;
    while done < word.len() {
        done += task
            .force_write(tracee, open_memory(tracee)?, address + done as u64, word[done..].into())
            .await?;
    }
    Ok(())
}

async fn transfer_set(
    task: &Task,
    tracee: &Arc<Task>,
    request: u32,
    note: u64,
    vector: UserPtr<[u64; 2]>,
) -> SysResult<()> {
    let ([start, room], set) = (task.read(vector)?, RegisterSet::new(note)?);
    if !room.is_multiple_of(8) {
        return err(EINVAL);
    }
    let size = set.size().min(room as usize);
    if request == PTRACE_GETREGSET {
        task.write_bytes(UserAddr(start), &task.registers_of(tracee, set).await?[..size])?;
    } else {
        task.set_registers_of(tracee, set, task.read_array(UserAddr(start).cast(), size)?).await?;
    }
    task.write(vector, &[start, size as u64])
}

fn peek_signals(task: &Task, tracee: &Task, arguments: UserAddr, out: UserPtr<SigInfo>) -> SysResult<usize> {
    let [skipped, rest] = task.read::<[u64; 2]>(arguments.cast())?;
    let (skipped, count) = (skipped as usize, usize::try_from((rest >> 32) as i32).or_errno(EINVAL)?);
    let found: Vec<_> = match rest as u32 {
        0 => tracee.signals.lock().pending.queued().skip(skipped).take(count).collect(),
        PTRACE_PEEKSIGINFO_SHARED => {
            tracee.process.state.lock().pending.queued().skip(skipped).take(count).collect()
        }
        _ => return err(EINVAL),
    };
    task.write_array(out, &found).map(|()| found.len())
}

/// Writes as much of a `struct ptrace_syscall_info` as there is room for, and returns its whole size.
fn syscall_info(task: &Task, tracee: &Task, stop: &Stop, room: usize, out: UserAddr) -> SysResult<usize> {
    let context = *tracee.context.lock();
    let call = [&[tracee.traced_syscall()][..], &context.syscall_arguments()].concat();
    let (kind, details) = match stop.cause {
        Cause::SyscallEntry => (PTRACE_SYSCALL_INFO_ENTRY, call.as_bytes().into()),
        Cause::SyscallExit => {
            let is_error = Errno::from_register(context.return_value()).is_err();
            (PTRACE_SYSCALL_INFO_EXIT, [context.return_value().as_bytes(), is_error.as_bytes()].concat())
        }
        Cause::Event(Event::Seccomp, _) => {
            (PTRACE_SYSCALL_INFO_SECCOMP, [call.as_bytes(), (stop.message as u32).as_bytes()].concat())
        }
        _ => (PTRACE_SYSCALL_INFO_NONE, Vec::new()),
    };
    let info = [
        [kind, crate::arch::AUDIT_ARCH].as_bytes(),
        [context.instruction_pointer(), context.stack_pointer()].as_bytes(),
        &details,
    ]
    .concat();
    task.write_bytes(out, &info[..info.len().min(room)]).map(|()| info.len())
}
