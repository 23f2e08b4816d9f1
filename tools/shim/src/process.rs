//! The container's first process, or one that is executed in it.

use crate::streams::Streams;
use containerd_shim::api::Status;
use containerd_shim::protos::events::task::TaskIO;
use containerd_shim::protos::protobuf::MessageField;
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

pub const KILLED: u32 = 128 + 9;
/// How long to wait for an exec after its container has ended. One that is stopped on the host does not exit.
const EXEC_EXIT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);

pub struct Process {
    /// Empty for the container's first process.
    pub exec_id: String,
    /// The stem of its files in the bundle. The client chooses an exec's id, which may not be a valid file name.
    pub name: String,
    pub io: TaskIO,
    state: Mutex<State>,
    ended: Condvar,
}

/// A process's state. It stays locked until a change has been queued for publishing, so that events come in order.
#[derive(Default)]
pub struct State {
    pub status: Status,
    pub pid: u32,
    pub exit_status: u32,
    pub exited_at: MessageField<Timestamp>,
    pub streams: Streams,
}

impl Process {
    pub fn new(exec_id: String, name: String, io: TaskIO) -> Self {
        let state = State { status: Status::CREATED, ..State::default() }.into();
        Self { exec_id, name, io, state, ended: Condvar::new() }
    }

    pub fn is_first(&self) -> bool {
        self.exec_id.is_empty()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        crate::util::lock(&self.state)
    }

    pub fn end(&self, state: &mut State, exit_status: u32) {
        (state.status, state.exit_status) = (Status::STOPPED, exit_status);
        state.exited_at = Some(Timestamp::now()).into();
        self.ended.notify_all();
    }

    /// Waits briefly for an exec to exit, after its container has ended.
    pub fn wait_for_exec(&self) {
        let mut state = self.state();
        if state.status == Status::CREATED {
            self.end(&mut state, KILLED);
        }
        let _ =
            self.ended.wait_timeout_while(state, EXEC_EXIT_TIMEOUT, |state| state.status != Status::STOPPED);
    }

    pub fn wait(&self) -> MutexGuard<'_, State> {
        let state = self.ended.wait_while(self.state(), |state| state.status != Status::STOPPED);
        state.unwrap_or_else(PoisonError::into_inner)
    }
}
