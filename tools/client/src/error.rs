//! Why a request failed.

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    /// One line that names the cause. It may quote a guest, so escape it before it reaches a terminal.
    pub message: String,
    /// The Linux error number, for `ErrorKind::Io`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The sandbox has ended, or never existed.
    NotRunning,
    /// Its supervisor speaks another version of the protocol.
    Incompatible,
    /// No reply came in time. The request may still take effect.
    TimedOut,
    /// The request is malformed or unknown, or has a value that cannot be used.
    InvalidRequest,
    /// The request does not apply to the sandbox now, as `exec` does not while it is paused.
    WrongState,
    /// No process has this id, or it has ended.
    NoSuchProcess,
    /// The program to execute does not exist. A shell would exit with 127.
    CommandNotFound,
    /// The program cannot be executed. A shell would exit with 126.
    NotExecutable,
    /// A file operation in the sandbox failed, or a system call of the client's did.
    Io,
    /// Any other cause, including the kinds that later releases add.
    #[serde(other)]
    Failed,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), errno: None }
    }

    pub fn not_running() -> Self {
        // Container engines match on these words.
        Self::new(ErrorKind::NotRunning, "container not running")
    }

    pub(crate) fn timed_out() -> Self {
        Self::new(ErrorKind::TimedOut, "the container does not answer")
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        // A `Download` or an `Upload` wraps the sandbox's own error.
        error.downcast().unwrap_or_else(|error| Self {
            errno: error.raw_os_error(),
            ..Self::new(ErrorKind::Io, error.to_string())
        })
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        std::io::Error::from(error).into()
    }
}
