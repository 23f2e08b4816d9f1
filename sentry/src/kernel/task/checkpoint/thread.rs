//! The record of a task.

use super::run_state::RunStateRecord;
use super::{CpuRecord, MAX_COUNT, StatusRecord};
use crate::caller::RestartRecord;
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::kernel::ptrace::TracingRecord;
use crate::kernel::seccomp::{Mode, ModeRecord};
use crate::kernel::signal::{ThreadSignals, ThreadSignalsRecord};
use crate::kernel::task::{Resources, RunState, Scheduling, TaskState};
use crate::mm::MemoryManager;
use crate::pid::PidRecord;
use crate::vfs::{FdTable, FdTableUser, FsContext};
use abi::registers::{Registers, flags};
use hashbrown::HashMap;
use platform::FpState;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const MAX_NAME: usize = 15;
/// The most bytes of a mask of CPUs.
const MAX_AFFINITY: usize = 1024;

/// In the context of a `Saver`, by thread id: what the freezer and the stub have of each task that has not exited.
#[derive(Default)]
pub struct ParkedTasks(pub HashMap<Pid, SavedThread>);

pub struct SavedThread {
    run_state: RunStateRecord,
    fp_state: FpState,
}

impl SavedThread {
    pub fn new(state: &RunState) -> impl FnOnce(FpState) -> Self + use<> {
        let run_state = RunStateRecord::new(state);
        |fp_state| Self { run_state, fp_state }
    }
}

/// In the context of a `Loader`: the tasks that need a host thread.
#[derive(Default)]
pub struct RestoredTasks(pub Vec<RestoredTask>);

pub struct RestoredTask {
    pub task: Arc<Task>,
    pub memory: Arc<MemoryManager>,
    pub fp_state: FpState,
    pub run_state: RunState,
}

#[derive(Serialize, Deserialize)]
pub struct TaskRecord {
    tid: PidRecord,
    process: Ref,
    credentials: Ref,
    comm: ByteBuf,
    /// In nanoseconds since the sandbox's boot.
    start_time: u64,
    cpu: CpuRecord,
    switches: u64,
    personality: u64,
    scheduling: SchedulingRecord,
    signals: ThreadSignalsRecord,
    seccomp: ModeRecord,
    ptrace: Option<TracingRecord>,
    joined_stop: u64,
    is_exiting: bool,
    own_exit: Option<StatusRecord>,
    /// `None` once it has exited.
    living: Option<LivingRecord>,
}

#[derive(Serialize, Deserialize)]
struct LivingRecord {
    address_space: Ref,
    files: Ref,
    fs: Ref,
    nsproxy: Ref,
    sem_undo: Option<Ref>,
    clear_child_tid: u64,
    robust_list: u64,
    /// As they start a `struct sigcontext`.
    registers: Wire<Registers>,
    fs_base: u64,
    gs_base: u64,
    /// As in a signal frame.
    xsave: ByteBuf,
    is_trace_stopped: bool,
    run_state: RunStateRecord,
    restart: RestartRecord,
}

#[derive(Serialize, Deserialize)]
struct SchedulingRecord {
    nice: i32,
    policy: u32,
    ioprio: u32,
    timer_slack: u64,
    default_timer_slack: Option<u64>,
    mempolicy: u16,
    affinity: Option<ByteBuf>,
}

impl From<Scheduling> for SchedulingRecord {
    fn from(it: Scheduling) -> Self {
        Self {
            nice: it.nice,
            policy: it.policy,
            ioprio: it.io_priority,
            timer_slack: it.timer_slack,
            default_timer_slack: it.inherited_timer_slack,
            mempolicy: it.memory_policy,
            affinity: it.affinity.map(ByteBuf::from),
        }
    }
}

impl From<SchedulingRecord> for Scheduling {
    fn from(it: SchedulingRecord) -> Self {
        // A mask that names none of this host's cores stands for all of them.
        let has_a_core = |mask: &ByteBuf| {
            (0..platform::runtime::cpu_count())
                .any(|cpu| mask.get(cpu / 8).is_some_and(|it| it >> (cpu % 8) & 1 != 0))
        };
        Self {
            nice: it.nice.clamp(-20, 19),
            policy: it.policy,
            io_priority: it.ioprio,
            timer_slack: it.timer_slack,
            inherited_timer_slack: it.default_timer_slack,
            memory_policy: it.mempolicy,
            affinity: it
                .affinity
                .filter(|mask| mask.len() <= MAX_AFFINITY && has_a_core(mask))
                .map(ByteBuf::into_vec),
        }
    }
}

impl Task {
    fn save_living(&self, memory: &Arc<MemoryManager>, saver: &mut Saver) -> Result<LivingRecord> {
        let parked = saver.context.state::<ParkedTasks>().0.remove(&self.tid());
        let SavedThread { run_state, fp_state } = parked
            .ok_or_else(|| Error(format!("process {} has been created but not started", self.tid())))?;
        let (context, sem_undo) = (*self.context.lock(), self.info.lock().semaphore_undo.clone());
        Ok(LivingRecord {
            address_space: saver.object(memory),
            files: saver.object(&self.files()),
            fs: saver.object(&self.fs()),
            nsproxy: saver.object(&self.namespaces()),
            sem_undo: sem_undo.map(|list| saver.object(&list)),
            clear_child_tid: self.clear_tid().0,
            robust_list: self.robust_list().0,
            registers: Wire(context.registers),
            fs_base: context.fs_base,
            gs_base: context.gs_base,
            xsave: fp_state.as_frame().to_vec().into(),
            is_trace_stopped: self.task_state() == TaskState::Traced,
            run_state,
            restart: self.restart_block.save(saver),
        })
    }

    fn restore_living(self: Arc<Self>, record: LivingRecord, loader: &mut Loader) -> Result<()> {
        let listed = self.kernel.tasks.lock().task(self.tid());
        check(listed.is_ok_and(|it| Arc::ptr_eq(&it, &self)), "a thread is not listed")?;
        self.set_namespaces(loader.object(record.nsproxy)?);
        self.set_fs(loader.object(record.fs)?);
        self.set_files(loader.object::<FdTable>(record.files)?.into());
        let sem_undo = loader.optional(record.sem_undo)?;
        self.info.lock().semaphore_undo = sem_undo;
        self.set_clear_tid(UserAddr(record.clear_child_tid));
        self.set_robust_list(UserAddr(record.robust_list));
        let LivingRecord { registers: Wire(mut registers), fs_base, gs_base, xsave, .. } = record;
        check(fs_base.max(gs_base) < crate::arch::USER_ADDRESS_END, "a segment's base is not valid")?;
        registers.rflags =
            registers.rflags & (flags::RESTORABLE | flags::ID) | flags::FIXED | flags::INTERRUPT;
        *self.context.lock() = platform::Context { registers, fs_base, gs_base };
        let task = self.clone();
        loader.when_clocks_start(move |_, epoch| task.restart_block.restore(record.restart, epoch));
        if record.is_trace_stopped {
            self.set_task_state(TaskState::Traced);
        }
        let fp_state = FpState::from_frame(|frame| std::io::Read::read(&mut &xsave[..], frame).unwrap_or(0));
        let fp_state = fp_state.map_err(|_| damaged("a thread's vector registers are not valid"))?;
        let (memory, run_state) = (loader.object(record.address_space)?, record.run_state.restore(&self)?);
        self.process.state.lock().threads.insert(self.tid(), self.clone());
        loader.context.state::<RestoredTasks>().0.push(RestoredTask {
            task: self,
            memory,
            fp_state,
            run_state,
        });
        Ok(())
    }
}

impl Save for Task {
    const KIND: &'static str = "task";
    type Record = TaskRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let living = self.memory().ok().map(|memory| self.save_living(&memory, saver)).transpose()?;
        let (comm, scheduling, own_exit) = {
            let info = self.info.lock();
            (info.name.clone().into(), info.scheduling.clone().into(), info.own_exit.map(Into::into))
        };
        let signals = self.signals.lock().save();
        Ok(TaskRecord {
            tid: PidRecord::new(self.tid(), &self.pid_ref, saver),
            process: saver.object(&self.process),
            credentials: saver.object(&self.credentials()),
            comm,
            start_time: nanoseconds(self.start_time),
            cpu: self.cpu_time().into(),
            switches: self.sleeps(),
            personality: self.personality.load(Relaxed),
            scheduling,
            signals,
            seccomp: self.seccomp_mode().save(saver),
            ptrace: self.save_tracing(saver),
            joined_stop: self.joined_stop.load(Relaxed),
            is_exiting: self.is_exiting(),
            own_exit,
            living,
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        check(record.comm.len() <= MAX_NAME, "a task's name is too long")?;
        let kernel = Kernel::of(loader);
        let resources = Resources {
            credentials: loader.object(record.credentials)?,
            files: FdTableUser::new(kernel.vfs),
            fs: FsContext::new(kernel.vfs, 0),
            namespaces: kernel.initial_namespaces.clone(),
            space: None,
        };
        let task = Arc::new(Self {
            start_time: Duration::from_nanos(record.start_time),
            signals: ThreadSignals::restore(record.signals, kernel)?.into(),
            joined_stop: record.joined_stop.into(),
            exiting: record.is_exiting.into(),
            sleeps: record.switches.min(MAX_COUNT).into(),
            personality: record.personality.into(),
            earlier_time: Mutex::new(record.cpu.into()),
            has_left_futexes: true.into(),
            ..Self::new(kernel, loader.object(record.process)?, record.tid.restore(loader)?, resources)
        });
        task.set_seccomp_mode(Mode::restore(record.seccomp, loader)?);
        {
            let mut info = task.info.lock();
            (info.name, info.scheduling) = (record.comm.into_vec(), record.scheduling.into());
            info.own_exit = record.own_exit.map(StatusRecord::restore).transpose()?;
        }
        if record.living.is_none() {
            task.set_task_state(TaskState::Exited);
        }
        let (this, ptrace, living) = (task.clone(), record.ptrace, record.living);
        loader.later(move |loader| {
            ptrace.map(|record| this.restore_tracing(record, loader)).transpose()?;
            living.map_or(Ok(()), |record| this.restore_living(record, loader))
        });
        Ok(task)
    }
}
