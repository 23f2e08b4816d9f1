//! What the supervisor and the Sentry say to each other, framed by `gofer::wire`.

use crate::failure::Failure;
use client::protocol::{ExitStatus, ProcessId, Stream, Terminal, TerminalNotice, WindowSize};
use sentry::config::{ProcessConfig, ProcessSummary, ResourceLimits, WrittenFile};
use serde::{Deserialize, Serialize};

/// The supervisor's first message, sent once the Sentry's user namespace has its ids.
#[derive(Serialize, Deserialize)]
pub struct StartOptions(pub platform::Options);

/// To the file gofer, once it has said something of git.
#[derive(Serialize, Deserialize)]
pub enum GoferCommand {
    /// It then serves no request until `Resume`.
    Settle,
    Resume,
    /// It comes with the file, if there can be one.
    Journal,
}

/// A process to be made. It comes with a descriptor for each `Stream::Descriptor`, and then the terminal's.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub config: ProcessConfig,
    pub streams: Vec<Stream>,
    pub terminal: Option<Terminal>,
}

/// What reaches a process through the host process that stands in for it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ProcessControl {
    Signal { number: i32, whole_group: bool },
    Resize(WindowSize),
}

#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Loads the first process, which waits for `Start`.
    Create(Box<Program>),
    /// Loads another process and starts it.
    Exec(ProcessId, Box<Program>),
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
    Start,
    Control(ProcessId, ProcessControl),
    SignalAll(i32),
    SetLimits(ResourceLimits),
    /// Keep headroom from now on.
    EnableMemoryHeadroom,
    ListProcesses,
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
    /// With its pid in the sandbox.
    Spawned(ProcessId, i32),
    NotSpawned(ProcessId, Failure),
    Exited(ProcessId, ExitStatus),
    Notice(ProcessId, TerminalNotice),
    Limit(sentry::events::Limit),
    Processes(Vec<ProcessSummary>),
    Unsaved(Vec<WrittenFile>),
}
