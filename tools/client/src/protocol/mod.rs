//! The requests, results and events, as they are sent.
//!
//! A frame is a 32-bit little-endian length and then that many bytes of JSON. Descriptors travel with its first byte.
//! The supervisor refuses a request or a field that it does not know, and a client ignores the fields and events that it
//! does not know. So an addition needs only a new name in `FEATURES`. Any other change needs a new `VERSION`.

mod files;
mod held;
mod process;
mod settings;
mod snapshot;
mod stats;

pub use files::*;
pub use held::*;
pub use process::*;
pub use settings::*;
pub use snapshot::*;
pub use stats::*;

use crate::bytes::Bytes;
use crate::error::Error;
use oci_spec::runtime::LinuxResources;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const VERSION: u32 = 1;
/// The groups of requests that this release serves.
pub const FEATURES: &[&str] = &[
    "archive",
    "connect",
    "deadline",
    "exec",
    "files",
    "filter",
    "freeze",
    "held",
    "messages",
    "metadata",
    "pause",
    "quarantine",
    "snapshot",
    "stats",
    "update",
    "usage",
    "watch",
];

/// The supervisor's socket, in the sandbox's state directory.
pub const SOCKET_FILE: &str = "supervisor.sock";
/// The socket of release 0.1.0, whose protocol had no greeting.
pub const OLD_SOCKET_FILE: &str = "control";

/// The most bytes of JSON in a frame.
pub const MAX_FRAME: usize = 8 << 20;
/// The most descriptors that go with a request.
pub const MAX_DESCRIPTORS: usize = 32;
/// The most requests of one connection that may wait for their replies.
pub const MAX_PENDING: usize = 512;

/// The client chooses it, and the reply repeats it.
pub type RequestId = u64;

/// A frame from a client. The supervisor reads `R` as a `Value` first, so that it can answer a request that is malformed.
#[derive(Serialize, Deserialize)]
pub struct ClientFrame<R> {
    /// Without an id, the request gets no reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<RequestId>,
    pub request: R,
}

/// A frame from the supervisor: the greeting, an event, or an `id` with a `result` or an `error`. An `error` in place of
/// the greeting says why the sandbox did not start.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerFrame {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub greeting: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<RequestId>,
    /// Absent for a request that has no result.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub result: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

/// What the supervisor sends first on each connection. Every version of the protocol has `version` in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub version: u32,
    pub features: Vec<String>,
    /// The sandbox's name, or the container's id.
    pub name: String,
}

/// A request has no result unless its comment names one.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Starts the first process of a container that has been created.
    Start,
    /// Signals the first process, or with `all` every process. `SIGKILL` ends the sandbox.
    Kill {
        signal: i32,
        #[serde(default)]
        all: bool,
    },
    Pause,
    Resume,
    /// Has the Sentry stop every process where no syscall is half done. Unlike `Pause`, it leaves the Sentry running.
    Freeze,
    Thaw,
    /// Writes a snapshot. The reply comes once it is synced.
    Save(Save),
    /// Writes a snapshot to unnamed files. It comes with a directory on whose file system they are made, and a Unix socket
    /// that gets their descriptors. The result is `Forked`.
    Fork,
    /// Changes the limits that are named, and leaves the others.
    Update(Box<LinuxResources>),
    /// Replaces the deadline, unless that has passed.
    SetDeadline(Deadline),
    /// Replaces the network filter. The reply comes once new connections are judged by it.
    SetFilter(Box<NetworkFilter>),
    /// The result is `Usage`.
    Usage,
    /// Freezes the sandbox for good and cuts its network. The result is a `QuarantineReport`.
    Quarantine,
    /// The result is a list of `ProcessInfo`. While the sandbox is paused, it is the last list that was asked for.
    ListProcesses,
    /// The result is `Stats`.
    Stats,
    /// The result is `Messages`: those that are still kept, without the first `after`.
    Messages {
        #[serde(default)]
        after: usize,
    },
    /// The result is `Started`, once the process runs.
    Exec(Box<Exec>),
    /// The result is `Exit`, once the process has ended.
    Wait {
        process: ProcessId,
    },
    /// Signals a process, or with `group` its process group.
    Signal {
        process: ProcessId,
        signal: i32,
        #[serde(default)]
        group: bool,
    },
    /// Sets the size of a process's terminal.
    Resize {
        process: ProcessId,
        size: WindowSize,
    },
    /// The result is `ProcessDefaults`.
    ProcessDefaults,
    /// Starts a held process. The result is its pid.
    Hold(Box<Hold>),
    /// The result is a list of `HeldProcess`, oldest first.
    ListHeld,
    Held {
        pid: i32,
        operation: HeldOperation,
    },
    /// Makes the request's non-blocking Unix stream socket a connection to a guest's TCP port. Without `loopback`, a
    /// listener that is bound to a loopback address does not get it.
    Connect {
        port: u16,
        loopback: bool,
    },
    /// The result depends on the operation.
    File(FileRequest),
    /// Gives up the reply to an earlier request. That request may still take effect.
    Cancel {
        id: RequestId,
    },
}

/// Sent unasked to a connection, while a process runs that it started with `ProcessSpec::events`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// A line for the user, such as a denial. It may quote a guest.
    Message(String),
    Terminal {
        process: ProcessId,
        notice: TerminalNotice,
    },
}

/// The supervisor's messages for the user, such as denials. It keeps the last 2,048.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Messages {
    pub lines: Vec<String>,
    /// How many there have been in all. Pass it as `after` to get only newer ones.
    pub count: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuarantineReport {
    pub processes: Vec<ProcessInfo>,
    pub messages: Vec<String>,
    /// A line for each host path that was changed. `None` if the sandbox does not track changes.
    pub changes: Option<Vec<String>>,
    /// The host path of the audit log.
    pub audit_log: Option<Bytes>,
    /// A review has the sandbox's name.
    pub has_review: bool,
    /// Why a process may still run or a connection may still be open.
    pub isolation_error: Option<String>,
}
