//! The messages between the supervisor and the Sentry or a gofer, framed by `gofer::wire`.

use crate::failure::Failure;
use client::protocol::{ExitStatus, ProcessId, Stream, Terminal, TerminalNotice, WindowSize};
use sentry::config::{ProcessConfig, ProcessSummary, ResourceLimits, WrittenFile};
use serde::{Deserialize, Serialize};

/// The supervisor's first message to the Sentry, sent once it has written the id maps of the Sentry's user namespace.
#[derive(Serialize, Deserialize)]
pub struct StartOptions(pub platform::Options);

/// Sent to the file gofer if it has an audit log, or after it has reported that it has work on git pending.
#[derive(Serialize, Deserialize)]
pub enum GoferCommand {
    /// After the check, the gofer serves no request until `Resume`.
    CheckGit,
    Resume,
    /// The gofer finishes its current change, reports `ChangesStopped`, and makes no other.
    StopChanges,
    /// The answer to a report that the gofer waits on. It comes with the descriptor, if one was asked for.
    Answer(bool),
}

/// A process for the Sentry to create. It comes with a descriptor for each `Stream::Descriptor`, and then the
/// terminal's.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub config: ProcessConfig,
    pub streams: Vec<Stream>,
    pub terminal: Option<Terminal>,
}

/// An operation on a guest's file, for the Sentry to perform.
#[derive(Serialize, Deserialize)]
pub struct FileCommand {
    pub access: sentry::FileAccess,
    pub path: Vec<u8>,
    pub operation: sentry::FileOperation,
}

#[derive(Serialize, Deserialize)]
pub enum HeldCommand {
    Start(Box<sentry::Hold>),
    List,
    /// For the held process with this pid.
    Access(i32, sentry::HeldOperation),
}

#[derive(Serialize, Deserialize)]
pub enum HeldReply {
    Started(Result<i32, Failure>),
    List(Vec<(i32, String)>),
    /// How many bytes were copied, or an errno.
    Accessed(Result<u64, i32>),
}

/// What a `ProcessProxy` or a client can do to a running process.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ProcessControl {
    Signal { number: i32, whole_group: bool },
    Resize(WindowSize),
}

/// What the Sentry has saved, or why it could not.
pub type SaveReport = Result<Saved, String>;

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub has_first_process: bool,
    /// The numbers of the files of pages that a later save may point to.
    pub pages_files: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Restores the snapshot that the Sentry was started with. It stays frozen until `Start`. With streams, which are as
    /// in a `Program`, the saved first process is the first process. Earlier commands take effect with this one.
    Restore(Option<(Vec<Stream>, Option<Terminal>)>),
    /// Freezes, and saves to the socket that it carries. The number is that of the new file of pages.
    Save(u32),
    /// Thaws, unless `SetFrozen` has frozen the sandbox too.
    EndSave,
    /// Loads the first process, which waits for `Start`.
    Create(Box<Program>),
    /// Loads another process and starts it.
    Exec(ProcessId, Box<Program>),
    /// Carries the socket for `Sandbox::attach_memory_stats`.
    AttachMemoryStats,
    /// Carries the Sentry's socket to the network gofer.
    AttachNetwork,
    /// Report the events that the audit log records.
    EnableAudit,
    /// Report the unsaved files when a process ends, and shortly before this deadline.
    ReportUnsaved(Option<std::time::Duration>),
    /// Keep running after the first process has exited.
    OutliveFirstProcess,
    Start,
    Control(ProcessId, ProcessControl),
    SignalAll(i32),
    SetLimits(ResourceLimits),
    /// From now on, keep some memory in reserve, so that the host's OOM killer picks a guest and not the Sentry.
    EnableMemoryHeadroom,
    MeasureDisk,
    ListProcesses,
    /// Freezes or thaws. `Report::Freezer` repeats the number.
    SetFrozen(u64, bool),
    /// A read, a write or a tar stream comes with its descriptor. The number comes back in `Report::FileResult`.
    File(u64, Box<FileCommand>),
    /// The number comes back in `Report::HeldResult`. All but a list may come with a client's socket.
    Held(u64, Box<HeldCommand>),
    /// Carries the connection to this port, and says whether loopback is reached. The outcome is a `Report::FileResult`.
    Connect(u64, u16, bool),
}

/// A message to the supervisor from the Sentry or a gofer. The Sentry is untrusted, so its reports may be false.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The network gofer has entered its namespace and its jail.
    Ready,
    /// Accepted only from the file gofer.
    File(gofer::Event),
    /// Accepted only from the file gofer.
    Git(gofer::git_guard::Notice),
    /// The file gofer waits for a socket to `host::access::serve`.
    NeedsAccessServer,
    /// The file gofer waits to hear whether the audit log has all its reports, and can take more.
    NeedsAuditLog,
    ChangesStopped,
    Network(gofer::net::event::Event),
    /// The network gofer has put the next filter in force.
    FilterSet,
    /// The bytes that are used of the root file system, and its size.
    Disk((u64, u64)),
    AuditEvent(sentry::events::AuditEvent),
    /// The sandbox could not be built.
    Failed(Failure),
    /// A process has started, with this pid in the sandbox.
    Spawned(ProcessId, i32),
    NotSpawned(ProcessId, Failure),
    Exited(ProcessId, ExitStatus),
    Notice(ProcessId, TerminalNotice),
    Limit(sentry::events::Limit),
    Processes(Vec<ProcessSummary>),
    Freezer(u64, Result<(), String>),
    /// No stub that is continued now would run guest code.
    Freezing,
    Saved(SaveReport),
    Unsaved(Vec<WrittenFile>),
    /// The outcome of a `Command::File`. The error is an errno.
    FileResult(u64, Result<sentry::FileReply, i32>),
    HeldResult(u64, HeldReply),
}
