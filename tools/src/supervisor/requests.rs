//! What other commands ask of a supervisor through its socket, framed by `gofer::wire`.
//!
//! A change here needs a new version of the state on disk, since a container may outlive an upgrade.

use crate::control::{ProcessControl, Program};
use crate::failure::Failure;
use crate::plan::TerminalUse;
use sentry::config::{ProcessConfig, ProcessSummary};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Each has one `Response`, unless it says otherwise.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Start,
    Kill {
        number: i32,
        all: bool,
    },
    Pause,
    Resume,
    /// While the sandbox is paused, the answer is the last one.
    Census,
    /// The cgroup's limits have changed, and perhaps that on tasks.
    Relimit {
        tasks: Option<Option<u64>>,
    },
    Template,
    /// `Done` once the process runs, and then `Exited`. It is killed if the connection ends first.
    Exec(Box<Program>),
    /// For the process of this connection's `Exec`. No response.
    ProcessControl(ProcessControl),
    Quarantine,
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    Done,
    Refused(Failure),
    Census(Census),
    Template(Box<Template>),
    Exited(u8),
    /// Unasked, to a connection that has a process: a line for its user.
    Message(String),
    Evidence(Box<Evidence>),
    /// Unasked, to a connection whose process has the keyboard.
    Notice(sentry::config::Notice),
}

/// What a quarantine saves.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub census: Census,
    pub messages: Vec<String>,
    /// `None` if the gofer was not told to report them.
    pub changes: Option<Vec<String>>,
    pub audit_log: Option<std::ffi::OsString>,
    pub has_review: bool,
    /// Why some connection may still be open.
    pub not_cut: Option<Failure>,
}

#[derive(Serialize, Deserialize)]
pub struct Census {
    /// Each with its id on the host, which the supervisor has checked. The rest is the Sentry's word.
    pub processes: Vec<(i32, ProcessSummary)>,
    pub task_limit: Option<u64>,
}

/// How the first process was started, and so how others are by default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Template {
    pub config: ProcessConfig,
    pub terminal: TerminalUse,
}
