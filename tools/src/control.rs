//! What the supervisor and the Sentry say to each other, framed by `gofer::wire`.

use crate::failure::Failure;
use sentry::config::{ProcessConfig, WindowSize};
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
pub struct Proceed(pub platform::Options);

#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Loads a program. It comes with a descriptor for each `StreamKind::Host`, and then the terminal's.
    Spawn {
        id: ProcessId,
        config: Box<ProcessConfig>,
        streams: Vec<StreamKind>,
        terminal: Option<WindowSize>,
    },
    /// It comes with the socket for `Kernel::attach_meter`.
    Meter,
    /// It comes with the link to the network gofer.
    Network,
    Start(ProcessId),
    Signal {
        id: ProcessId,
        number: i32,
        whole_group: bool,
    },
    Resize(ProcessId, WindowSize),
}

/// A `sentry::config::Stream` without its descriptor.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamKind {
    Null,
    Host,
    SameAs(usize),
    Terminal,
}

/// From the Sentry, which may be lying, or from a gofer.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The network gofer is in its namespace and its jail.
    Ready,
    /// It counts only from the file gofer.
    File(gofer::Event),
    /// The sandbox could not be built.
    Failed(Failure),
    NotSpawned(ProcessId, Failure),
    /// With the status as a shell would give it.
    Exited(ProcessId, u8),
}
