//! The records of processes, process groups and sessions.

use super::{CpuRecord, MAX_COUNT};
use crate::checkpoint::*;
use crate::kernel::cgroup::MembershipRecord;
use crate::kernel::core_dump::DumpFilter;
use crate::kernel::prelude::*;
use crate::kernel::signal::{Pending, restore_signal};
use crate::kernel::task::{ControllingTerminal, Limits, PidFd, Process, ProcessGroup, Session, Usage};
use crate::kernel::time::TimersRecord;
use crate::pid::PidRecord;
use abi::process::WaitStatus;
use abi::resource::{Resource, Rlimit};
use abi::signal::{SigInfo, Signal};
use std::sync::atomic::Ordering::Relaxed;

/// For the `Loader`'s context: restores what `ControllingTerminal::save` saved.
#[derive(Clone, Copy)]
pub struct RestoreTerminal(pub fn(Ref, &mut Loader) -> Result<Arc<dyn ControllingTerminal>>);

#[derive(Serialize, Deserialize)]
pub struct SessionRecord {
    id: PidRecord,
    terminal: Option<Ref>,
}

impl Save for Session {
    const KIND: &'static str = "session";
    type Record = SessionRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let terminal = self.terminal.lock().clone();
        Ok(SessionRecord {
            id: PidRecord::new(self.id, &self.pid_ref, saver),
            terminal: terminal.map(|it| it.save(saver)),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let session = Self::new(record.id.restore(loader)?);
        if let Some((terminal, session)) = record.terminal.zip(Some(session.clone())) {
            loader.later(move |loader| {
                let terminal = loader.context.get::<RestoreTerminal>().0(terminal, loader)?;
                *session.terminal.lock() = Some(terminal);
                Ok(())
            });
        }
        Ok(session)
    }
}

#[derive(Serialize, Deserialize)]
pub struct GroupRecord {
    id: PidRecord,
    session: Ref,
}

impl Save for ProcessGroup {
    const KIND: &'static str = "process_group";
    type Record = GroupRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(GroupRecord {
            id: PidRecord::new(self.id, &self.pid_ref, saver),
            session: saver.object(&self.session),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Self::new(record.id.restore(loader)?, loader.object(record.session)?))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StatusRecord {
    Exited(u8),
    Killed(i32),
    Dumped(i32),
    Stopped(i32),
    Continued,
    Trapped(i32),
}

impl From<WaitStatus> for StatusRecord {
    fn from(status: WaitStatus) -> Self {
        match status {
            WaitStatus::Exited(code) => Self::Exited(code),
            WaitStatus::Killed(signal) => Self::Killed(signal.number()),
            WaitStatus::Dumped(signal) => Self::Dumped(signal.number()),
            WaitStatus::Stopped(signal) => Self::Stopped(signal.number()),
            WaitStatus::Continued => Self::Continued,
            WaitStatus::Trapped(code) => Self::Trapped(code),
        }
    }
}

impl StatusRecord {
    pub fn restore(self) -> Result<WaitStatus> {
        Ok(match self {
            Self::Exited(code) => WaitStatus::Exited(code),
            Self::Killed(signal) => WaitStatus::Killed(restore_signal(signal)?),
            Self::Dumped(signal) => WaitStatus::Dumped(restore_signal(signal)?),
            Self::Stopped(signal) => WaitStatus::Stopped(restore_signal(signal)?),
            Self::Continued => WaitStatus::Continued,
            Self::Trapped(code) => WaitStatus::Trapped(code),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct UsageRecord {
    cpu: CpuRecord,
    switches: u64,
    max_rss: u64,
    minor_faults: u64,
    major_faults: u64,
}

impl From<Usage> for UsageRecord {
    fn from(Usage { cpu, sleeps, peak, minor_faults, major_faults }: Usage) -> Self {
        Self { cpu: cpu.into(), switches: sleeps, max_rss: peak, minor_faults, major_faults }
    }
}

impl From<UsageRecord> for Usage {
    fn from(record: UsageRecord) -> Self {
        let counts = [record.switches, record.max_rss, record.minor_faults, record.major_faults];
        let [sleeps, peak, minor_faults, major_faults] = counts.map(|count| count.min(MAX_COUNT));
        Self { cpu: record.cpu.into(), sleeps, peak, minor_faults, major_faults }
    }
}

/// Its threads, its children and its tracees each name it.
#[derive(Serialize, Deserialize)]
pub struct ProcessRecord {
    pid: PidRecord,
    #[serde(default)]
    serial: u64,
    pid_namespace: Ref,
    group: Ref,
    parent: Option<Ref>,
    parent_thread: Pid,
    exit_signal: Option<i32>,
    pdeath_signal: Option<i32>,
    is_child_subreaper: bool,
    was_reparented: bool,
    has_executed: bool,
    has_left_terminal: bool,
    oom_score_adj: i32,
    #[serde(default)]
    coredump_filter: Option<u32>,
    /// The soft and the hard one, by their `RLIMIT_*` numbers.
    rlimits: Vec<(u64, u64)>,
    sighand: Ref,
    pending: Vec<Wire<SigInfo>>,
    timers: TimersRecord,
    stop_signal: Option<i32>,
    stop_is_wanted: bool,
    stop_count: u64,
    stopped_threads: u32,
    is_stopped: bool,
    unreported: Option<StatusRecord>,
    exit: Option<StatusRecord>,
    is_killed: bool,
    is_zombie: bool,
    is_announced: bool,
    is_reaped: bool,
    exited_threads: UsageRecord,
    reaped_children: UsageRecord,
    /// Calls and bytes.
    reads: (u64, u64),
    writes: (u64, u64),
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cgroup: Option<MembershipRecord>,
}

impl Save for Process {
    const KIND: &'static str = "process";
    type Record = ProcessRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let (timers, limits) = (self.save_timers(saver), self.limits.read().clone());
        let [reads, writes] =
            [&self.reads, &self.writes].map(|it| (it.calls.load(Relaxed), it.bytes.load(Relaxed)));
        if self.state.lock().crash.is_some() {
            return Err(Error(format!("process {} is in the middle of a core dump", self.pid)));
        }
        // The host's figures of memory start anew in a restored process.
        let measured = self.leader().map(|leader| Usage::from(leader.resident())).unwrap_or_default();
        let (relations, state) = (self.relations.lock().without_members(), self.state.lock());
        Ok(ProcessRecord {
            pid: PidRecord::new(self.pid, &self.pid_ref, saver),
            serial: self.serial.load(Relaxed),
            pid_namespace: saver.object(&self.pids),
            group: saver.object(&relations.group),
            parent: relations.parent.as_ref().map(|parent| saver.object(parent)),
            parent_thread: relations.parent_thread,
            exit_signal: relations.exit_signal.map(Signal::number),
            pdeath_signal: relations.parent_death_signal.map(Signal::number),
            is_child_subreaper: relations.is_child_subreaper,
            was_reparented: relations.was_reparented,
            has_executed: relations.has_executed,
            has_left_terminal: self.has_left_terminal.load(Relaxed),
            oom_score_adj: self.oom_score_adjustment.load(Relaxed),
            coredump_filter: Some(self.coredump_filter.load(Relaxed)),
            rlimits: Resource::ALL.map(|it| limits.get(it)).map(|limit| (limit.soft, limit.hard)).into(),
            sighand: saver.object(&state.actions),
            pending: state.pending.save(),
            timers,
            stop_signal: state.stop.map(Signal::number),
            stop_is_wanted: state.stop_is_wanted,
            stop_count: state.stop_count,
            stopped_threads: state.stopped_threads as u32,
            is_stopped: state.is_stopped,
            unreported: state.report.map(Into::into),
            exit: state.exit.map(Into::into),
            is_killed: state.is_killed,
            is_zombie: state.is_zombie,
            is_announced: state.is_announced,
            is_reaped: state.is_reaped,
            exited_threads: (state.exited_threads + measured).into(),
            reaped_children: state.reaped_children.into(),
            reads,
            writes,
            cgroup: MembershipRecord::new(self, saver),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let (kernel, mut limits) = (Kernel::of(loader), Limits::default());
        for (resource, (soft, hard)) in Resource::ALL.into_iter().zip(record.rlimits) {
            limits
                .set(resource, Rlimit { soft, hard }, true)
                .map_err(|_| damaged("a resource limit is not valid"))?;
        }
        let (pid, parent) = (record.pid.restore(loader)?, loader.optional::<Self>(record.parent)?);
        let (pids, group) = (loader.object(record.pid_namespace)?, loader.object(record.group)?);
        let process = Self::new(kernel, pid, pids, parent.clone(), group, limits);
        parent.inspect(|parent| _ = parent.relations.lock().children.insert(process.pid, process.clone()));
        let signal = |number: Option<i32>| number.map(restore_signal).transpose();
        {
            let mut relations = process.relations.lock();
            relations.parent_thread = record.parent_thread;
            relations.exit_signal = signal(record.exit_signal)?;
            relations.parent_death_signal = signal(record.pdeath_signal)?;
            relations.is_child_subreaper = record.is_child_subreaper;
            (relations.was_reparented, relations.has_executed) = (record.was_reparented, record.has_executed);
        }
        let actions = loader.object(record.sighand)?;
        {
            let mut state = process.state.lock();
            (state.actions, state.pending) = (actions, Pending::restore(record.pending, kernel)?);
            (state.stop, state.stop_is_wanted) = (signal(record.stop_signal)?, record.stop_is_wanted);
            (state.stop_count, state.is_stopped) = (record.stop_count.min(MAX_COUNT), record.is_stopped);
            state.stopped_threads = record.stopped_threads as usize;
            state.report = record.unreported.map(StatusRecord::restore).transpose()?;
            state.exit = record.exit.map(StatusRecord::restore).transpose()?;
            (state.is_killed, state.is_zombie) = (record.is_killed, record.is_zombie);
            (state.is_announced, state.is_reaped) = (record.is_announced, record.is_reaped);
            (state.exited_threads, state.reaped_children) =
                (record.exited_threads.into(), record.reaped_children.into());
        }
        process.serial.store(record.serial, Relaxed);
        process.has_left_terminal.store(record.has_left_terminal, Relaxed);
        process.coredump_filter.store(record.coredump_filter.unwrap_or(DumpFilter::DEFAULT), Relaxed);
        process.oom_score_adjustment.store(record.oom_score_adj.clamp(-1000, 1000), Relaxed);
        for (counters, (calls, bytes)) in [(&process.reads, record.reads), (&process.writes, record.writes)] {
            counters.calls.store(calls, Relaxed);
            counters.bytes.store(bytes, Relaxed);
        }
        record.cgroup.map(|cgroup| cgroup.restore(&process, loader)).transpose()?;
        let (owner, timers) = (process.clone(), record.timers);
        loader.later(move |loader| owner.restore_timers(timers, loader));
        Ok(process)
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.parent
    }
}

#[derive(Serialize, Deserialize)]
struct PidFdRecord {
    process: Ref,
    /// The id and the start time of a thread that is not the leader.
    #[serde(default)]
    thread: Option<(Pid, std::time::Duration)>,
}

impl PidFd {
    pub const KIND: &str = "pidfd";

    pub(in crate::kernel::task) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let process = saver.object(&self.process);
        saver.record(Self::KIND, &PidFdRecord { process, thread: self.thread })
    }

    pub fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        let PidFdRecord { process, thread } = loader.record(number, Self::KIND)?;
        Ok(Self { process: loader.object(process)?, thread })
    }
}
