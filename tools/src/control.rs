//! What the supervisor and the Sentry say to each other, framed by `gofer::wire`.

use crate::failure::Failure;
use sentry::config::{Notice, ProcessConfig, ProcessSummary, ResourceLimits, WindowSize, WrittenFile};
use serde::{Deserialize, Serialize};

/// Names a process that was started from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId(pub u32);

impl ProcessId {
    /// The process with which the sandbox ends.
    pub const FIRST: Self = Self(0);
}

/// The supervisor's first message, sent once the Sentry's user namespace has its ids.
#[derive(Serialize, Deserialize)]
pub struct StartOptions(pub platform::Options);

/// To the file gofer, once it has said that git is unsettled.
#[derive(Serialize, Deserialize)]
pub enum GoferCommand {
    Settle,
}

/// A process to be made. It comes with a descriptor for each `StreamKind::Host`, and then the terminal's.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub config: ProcessConfig,
    pub streams: Vec<StreamKind>,
    pub terminal: Option<WindowSize>,
}

/// What reaches a process through the host process that stands in for it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ProcessControl {
    Signal { number: i32, whole_group: bool },
    Resize(WindowSize),
}

#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Loads a program, which waits for `Start`.
    Spawn(ProcessId, Box<Program>),
    /// It comes with the socket for `Sandbox::attach_memory_stats`.
    AttachMemoryStats,
    /// It comes with the link to the network gofer.
    AttachNetwork,
    /// Report what an audit log wants.
    EnableAudit,
    /// Report what is `Unsaved` before the end of each process that matters, and before this deadline.
    ReportUnsaved(Option<std::time::Duration>),
    /// Do not end with the first process.
    OutliveFirstProcess,
    Start(ProcessId),
    Control(ProcessId, ProcessControl),
    SignalAll(i32),
    SetLimits(ResourceLimits),
    /// Keep headroom from now on.
    EnableMemoryHeadroom,
    ListProcesses,
}

/// A `sentry::config::Stream` without its descriptor.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamKind {
    Null,
    Host,
    SameAs(usize),
    Terminal,
    /// The terminal, when its keys are relayed, with what `HostTerminal` says of it.
    Keyboard {
        is_shared: bool,
        is_job: bool,
    },
}

/// From the Sentry, which may be lying, or from a gofer.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The network gofer is in its namespace and its jail.
    Ready,
    /// It counts only from the file gofer.
    File(gofer::Event),
    /// So does this.
    Git(gofer::guard_git::Notice),
    Network(gofer::net::event::Event),
    AuditEvent(sentry::events::AuditEvent),
    /// The sandbox could not be built.
    Failed(Failure),
    Spawned(ProcessId),
    NotSpawned(ProcessId, Failure),
    /// With the status as a shell would give it.
    Exited(ProcessId, u8),
    Notice(ProcessId, Notice),
    Limit(sentry::events::Limit),
    Processes(Vec<ProcessSummary>),
    Unsaved(Vec<WrittenFile>),
}
