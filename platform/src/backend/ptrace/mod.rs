//! The ptrace back end: guest code runs under `PTRACE_SYSEMU`, and the tracer sets up each injected call.
//!
//! Every ptrace request must come from one thread, the monitor; `tracer` is the part that runs there.

mod fd_sender;
pub mod tracer;

use crate::backend::process::{Exited, HostProcess};
use crate::host::{process, trace};
use crate::stub::address;
use crate::{Context, Fault, FpState, InjectedCall, Stop, layout, runtime};
use abi::registers::{self, Registers};
use abi::signal::{SigInfo, Signal};
use abi::{errno::*, sysno};
pub use fd_sender::FdSender;
use parking_lot::Mutex;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use trace::TracedRegisters;
use zerocopy::IntoBytes;

pub struct PtraceStub {
    fd_sender: &'static FdSender,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the tracee was resumed to do.
    running: Running,
    report: Option<Report>,
    /// The child that the current injected `clone` has made.
    child: Option<Arc<HostProcess>>,
    /// What is on the stub's `FILE_FD`, if anything.
    held_file: Option<Weak<OwnedFd>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Running {
    #[default]
    Starting,
    GuestCode,
    StubCode,
}

struct Report {
    registers: TracedRegisters,
    cause: Cause,
}

enum Cause {
    Born,
    Syscall { architecture: u32 },
    Signal(Box<SigInfo>),
}

impl PtraceStub {
    fn new_process(
        stubs: &'static super::Stubs,
        fd_sender: &'static FdSender,
        held_file: Option<Weak<OwnedFd>>,
    ) -> Arc<HostProcess> {
        let state = Mutex::new(State { held_file, ..State::default() });
        HostProcess::new(stubs, crate::backend::process::Stub::Ptrace(Self { fd_sender, state }))
    }

    async fn report(&self, process: &HostProcess) -> Result<Report, Exited> {
        process.wait_for(|| self.state.lock().report.take()).await
    }

    pub async fn wait_for_start(&self, process: &HostProcess) -> Result<(), Exited> {
        self.report(process).await.map(drop)
    }

    async fn send(
        &self,
        process: &HostProcess,
        running: Running,
        context: &Context,
    ) -> Result<Report, Exited> {
        self.state.lock().running = running;
        let (pid, registers) = (process.pid(), to_traced(context));
        runtime::get().monitor.post(move || {
            if trace::set_registers(pid, &registers)
                .and_then(|()| trace::resume(pid, running == Running::GuestCode))
                .is_err()
            {
                process::kill(pid, libc::SIGKILL);
            }
        });
        self.report(process).await
    }

    pub async fn run(&self, process: &HostProcess, context: &mut Context) -> Result<Stop, Exited> {
        if !process.begin_run() {
            return Ok(Stop::Interrupted);
        }
        let report = self.send(process, Running::GuestCode, context).await?;
        process.end_run();
        *context = from_traced(&report.registers);
        let info = match report.cause {
            Cause::Signal(info) => *info,
            Cause::Born => return Ok(Stop::Interrupted),
            Cause::Syscall { .. }
                if (address::privileged()..=address::end()).contains(&context.registers.rip) =>
            {
                return Err(process.kill_for("it tried a host call that was not injected").await);
            }
            Cause::Syscall { architecture } => {
                context.registers.rax = report.registers.orig_rax;
                return Ok(Stop::from_trap(architecture));
            }
        };
        Ok(match info.signal() {
            // The vsyscall page is caught by the filter and not by SYSEMU.
            Signal::SYS if info.code > 0 => Stop::from_trap((info.fields[1] >> 32) as u32),
            // ptrace does not tell the trap's number, so give the usual one for the signal.
            signal => {
                let trap_number = match signal {
                    Signal::SEGV if info.code == abi::signal::code::KERNEL => 13,
                    Signal::SEGV | Signal::BUS => 14,
                    Signal::ILL => 6,
                    Signal::TRAP => 3,
                    _ => 0,
                };
                Fault::new(SigInfo::fault(signal, info.code, info.address()), trap_number, 0)
                    .map_or(Stop::Interrupted, Stop::Fault)
            }
        })
    }

    /// Runs one of the stub's snippets, which end in `int3`, and returns its `rax`.
    async fn run_snippet(&self, process: &HostProcess, registers: Registers) -> SysResult<u64> {
        let report =
            self.send(process, Running::StubCode, &Context { registers, ..Context::default() }).await?;
        match report.cause {
            Cause::Signal(info) if info.signal() == Signal::TRAP => {
                Errno::from_register(report.registers.rax)
            }
            _ => Err(EFAULT),
        }
    }

    async fn call(&self, process: &HostProcess, number: u32, arguments: [u64; 6]) -> SysResult<u64> {
        let mut registers =
            Registers { rip: address::traced_call(), rax: number.into(), ..Registers::default() };
        registers.set_syscall_arguments(arguments);
        if number == sysno::close {
            self.state.lock().held_file = None;
        }
        self.run_snippet(process, registers).await
    }

    async fn give_file(&self, process: &HostProcess, file: &Arc<OwnedFd>) -> SysResult<()> {
        let held = self.state.lock().held_file.clone();
        match held {
            Some(held) if held.as_ptr() == Arc::as_ptr(file) => return Ok(()),
            Some(_) => _ = self.call(process, sysno::close, InjectedCall::release_file().arguments).await,
            None => {}
        }
        let _delivery = self.fd_sender.send(file).await?;
        // A `msghdr` with no data, whose control buffer follows it. The file takes the lowest free number.
        let header = [0, 0, 0, 0, layout::SCRATCH + 64, 24, 0u64];
        process::write_memory(process.pid(), layout::SCRATCH, header.as_bytes());
        self.call(
            process,
            sysno::recvmsg,
            [layout::CHANNEL_FD as u64, layout::SCRATCH, libc::MSG_DONTWAIT as u64, 0, 0, 0],
        )
        .await?;
        self.state.lock().held_file = Some(Arc::downgrade(file));
        Ok(())
    }

    pub async fn execute(&self, process: &HostProcess, calls: &[InjectedCall]) -> SysResult<()> {
        for injected in calls {
            if let Some(file) = &injected.file {
                self.give_file(process, file).await?;
            }
            self.call(process, injected.number, injected.arguments).await?;
        }
        Ok(())
    }

    pub async fn compare_exchange(
        &self,
        process: &HostProcess,
        address: u64,
        old: u32,
        new: u32,
    ) -> SysResult<u32> {
        let registers = Registers {
            rip: address::traced_exchange(),
            rdi: address,
            rax: old.into(),
            rdx: new.into(),
            ..Registers::default()
        };
        Ok(self.run_snippet(process, registers).await? as u32)
    }

    pub async fn spawn(&self, process: &HostProcess, share_memory: bool) -> SysResult<Arc<HostProcess>> {
        let result = self.execute(process, &[InjectedCall::clone_process(share_memory)]).await;
        let child = self.state.lock().child.take();
        match (result, child) {
            (Ok(()), Some(child)) => Ok(child),
            (result, child) => {
                child.inspect(|child| child.kill());
                result.and(Err(EAGAIN))
            }
        }
    }

    pub async fn fp_state(&self, process: &Arc<HostProcess>) -> Result<FpState, Exited> {
        let area = tracer::ask(process, trace::xsave_area).await?;
        Ok(FpState::from_host(|bytes| bytes.iter_mut().zip(area).for_each(|(byte, value)| *byte = value)))
    }

    pub async fn set_fp_state(&self, process: &Arc<HostProcess>, state: &FpState) -> Result<(), Exited> {
        let state = state.clone();
        tracer::ask(process, move |pid| {
            // The host takes only an area of its own full size.
            let mut area = trace::xsave_area(pid)?;
            for (offset, bytes) in state.parts() {
                area.get_mut(offset..offset + bytes.len()).ok_or(EINVAL)?.copy_from_slice(bytes);
            }
            trace::set_xsave_area(pid, &mut area)
        })
        .await
    }
}

macro_rules! convert_registers {
    ($($name:ident)*) => {
        fn to_traced(context: &Context) -> TracedRegisters {
            TracedRegisters {
                $($name: context.registers.$name,)*
                eflags: context.registers.rflags,
                fs_base: context.fs_base,
                gs_base: context.gs_base,
                cs: registers::USER_CODE_SEGMENT.into(),
                ss: registers::USER_DATA_SEGMENT.into(),
                // Not in a syscall, so the host restarts nothing.
                orig_rax: u64::MAX,
                ..trace::zeroed_registers()
            }
        }

        fn from_traced(traced: &TracedRegisters) -> Context {
            let registers = Registers { $($name: traced.$name,)* rflags: traced.eflags };
            Context { registers, fs_base: traced.fs_base, gs_base: traced.gs_base }
        }
    };
}

convert_registers!(r8 r9 r10 r11 r12 r13 r14 r15 rdi rsi rbp rbx rdx rax rcx rsp rip);
