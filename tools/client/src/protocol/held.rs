//! Held processes: those whose pipes or terminal are inside the sandbox. They depend on no connection, and a snapshot has them.

use super::{ProcessSpec, WindowSize};
use serde::{Deserialize, Serialize};

/// It comes with a non-blocking Unix stream socket, which is attached from the start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hold {
    /// Its `detach` and `events` have no effect.
    pub process: ProcessSpec,
    /// Any text, by which a client knows the process again.
    pub label: String,
    /// Standard input is a pipe, and not /dev/null.
    pub stdin: bool,
    /// A terminal takes the place of all three streams.
    pub terminal: Option<WindowSize>,
    /// It is killed after this long. Time in a snapshot does not count.
    pub timeout_ms: Option<u64>,
}

/// Only `Input` has a result that means anything.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum HeldOperation {
    /// Sends its output from now on, and then its status, to the request's non-blocking Unix stream socket.
    Attach,
    /// Copies such a socket, up to its end, to its input. The result is the number of bytes.
    Input,
    /// Not for a terminal.
    CloseInput,
    Resize(WindowSize),
    /// The reply to `SIGKILL` waits up to a second for the process to end.
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldProcess {
    pub pid: i32,
    /// It comes from the Sentry, so it may be false.
    pub label: String,
}
