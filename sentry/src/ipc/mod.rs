//! System V and POSIX IPC.

/// The objects of one IPC namespace.
#[derive(Default)]
pub struct Ipc {}
