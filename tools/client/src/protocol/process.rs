//! Processes that are started from outside the sandbox.

use super::RequestId;
use crate::bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Names a process that was started from outside. Unlike a pid, it is never used again in the same sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId(pub u64);

impl ProcessId {
    /// The process that the sandbox was started with, if there was one.
    pub const FIRST: Self = Self(0);
}

/// It comes with a descriptor for each `Stream::Descriptor`, and then one for the terminal.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub process: ProcessSpec,
    /// Descriptor 0 first.
    pub streams: Vec<Stream>,
    #[serde(default)]
    pub terminal: Option<Terminal>,
    /// Also makes a `Wait` request with this id. A separate one would come too late if the sandbox ended first.
    #[serde(default)]
    pub wait: Option<RequestId>,
}

/// What is left out is as for the sandbox's first process, or as its policy says.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProcessSpec {
    pub args: Vec<Bytes>,
    /// By default the first argument. It is looked up in the process's `PATH` unless it has a slash.
    pub program: Option<Bytes>,
    /// `NAME=value` entries. Each replaces an inherited or earlier one of the same name.
    pub env: Vec<Bytes>,
    /// Inherit no variable.
    pub clear_env: bool,
    /// An absolute path.
    pub cwd: Option<Bytes>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub groups: Option<Vec<u32>>,
    pub additional_groups: Vec<u32>,
    pub capabilities: Option<Capabilities>,
    /// Bits to add to the bounding, effective and permitted sets.
    pub additional_capabilities: u64,
    /// It cannot be turned off if the first process has it.
    pub no_new_privileges: bool,
    pub umask: Option<u32>,
    pub rlimits: Vec<Rlimit>,
    pub oom_score_adj: Option<i32>,
    /// Keep running when the connection closes. Otherwise the process is killed then.
    pub detach: bool,
    /// Send `Event`s to the connection while the process runs.
    pub events: bool,
}

impl ProcessSpec {
    pub fn new(args: impl IntoIterator<Item = impl Into<Bytes>>) -> Self {
        Self { args: args.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

/// What a process has where its `ProcessSpec` does not say.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessDefaults {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub cwd: Bytes,
}

/// Capabilities of the guest's kernel, with `CAP_x` as bit x, as they stand before the program is executed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rlimit {
    /// An `RLIMIT_*` number.
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

/// What one of a new process's descriptors is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Null,
    /// The request's next descriptor: a regular file, a pipe or a Unix stream socket. A pipe or socket must be
    /// non-blocking, unless it is the read end of a pipe.
    Descriptor,
    /// The same open file as this earlier descriptor of the process.
    SameAs(usize),
    Terminal,
}

/// A pty inside the sandbox. Its descriptor is a non-blocking Unix stream socket that carries keys in and output out.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Terminal {
    pub size: WindowSize,
    /// Other commands may read the user's terminal, so the client sends keys only as `TerminalNotice::Wants` asks.
    pub is_shared: bool,
    /// The user's shell can resume the client, so ^Z stops the process.
    pub is_job: bool,
    /// Its output goes to a file or a pipe, so it starts without `ONLCR`.
    pub is_redirected: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// What a client must know to treat the user's terminal as the process would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TerminalNotice {
    Stopped,
    /// Its process group has received `SIGCONT`.
    Continued,
    Wants(Input),
}

/// What a process wants from the user's terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    None,
    /// One line, which the user's terminal echoes and edits.
    Line,
    /// Each key as it is typed, until the next notice.
    Keys,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Started {
    pub process: ProcessId,
    /// In the sandbox.
    pub pid: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// In the sandbox.
    pub pid: i32,
    pub status: ExitStatus,
    /// It was killed because the sandbox reached its deadline.
    pub timed_out: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    Exited(u8),
    Signaled { signal: u8, core_dumped: bool },
}

impl ExitStatus {
    /// That of each process that still runs when its sandbox ends.
    pub const KILLED: Self = Self::Signaled { signal: 9, core_dumped: false };

    /// As a shell's `$?` gives it.
    pub const fn shell_code(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Signaled { signal, .. } => 128 | signal,
        }
    }
}

/// The supervisor has checked `host_pid`. The rest comes from the Sentry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub pid: i32,
    pub parent: i32,
    pub uid: u32,
    pub threads: u32,
    /// The host process that runs one of its threads.
    pub host_pid: i32,
    /// The start of its command line.
    pub command: String,
}
