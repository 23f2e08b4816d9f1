//! System V IPC and POSIX message queues.
//!
//! Each kind of System V object has one lock in a namespace, which covers its table and every object in it.
//! Unmapping a segment takes that of segments, so guest memory is never touched under it. Lock order: a table or
//! the directory of POSIX queues, then an undo list or a POSIX queue, then wait queues.

mod checkpoint;
pub mod messages;
pub mod queue;
pub mod queue_fs;
pub mod segments;
pub mod semaphores;
mod table;

pub use checkpoint::IpcRestorer;
pub use table::{StatTarget, Table};

use crate::prelude::*;
use std::sync::OnceLock;

pub type IpcNamespace = crate::auth::SimpleNamespace<Ipc>;

/// What System V IPC needs of the calling task.
pub trait IpcCaller: crate::mm::MmCaller {
    fn ipc(&self) -> Arc<IpcNamespace>;

    /// The task's `SEM_UNDO` list, created on first use.
    fn undo_list(&self) -> Arc<semaphores::UndoList>;
}

/// The objects of one IPC namespace.
#[derive(Default)]
pub struct Ipc {
    pub limits: RwLock<Limits>,
    pub messages: Mutex<Table<messages::Queue>>,
    pub semaphores: Mutex<Table<semaphores::Set>>,
    pub segments: Mutex<Table<segments::Segment>>,
    queues: OnceLock<Arc<queue_fs::QueueFs>>,
}

/// Named as in /proc/sys. It is its own record in a snapshot.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Limits {
    pub msgmax: u64,
    pub msgmnb: u64,
    pub msgmni: u64,
    pub semmsl: u64,
    pub semmns: u64,
    pub semopm: u64,
    pub semmni: u64,
    pub shmmax: u64,
    pub shmall: u64,
    pub shmmni: u64,
    #[serde(default)]
    pub shm_rmid_forced: u64,
    pub queues_max: u64,
    pub msg_max: u64,
    pub msgsize_max: u64,
    pub msg_default: u64,
    pub msgsize_default: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            msgmax: 8192,
            msgmnb: 16384,
            msgmni: 32000,
            semmsl: 32000,
            semmns: 1_024_000_000,
            semopm: 500,
            semmni: 32000,
            shmmax: u64::MAX - (1 << 24),
            shmall: u64::MAX - (1 << 24),
            shmmni: 4096,
            shm_rmid_forced: 0,
            queues_max: 256,
            msg_max: 10,
            msgsize_max: 8192,
            msg_default: 10,
            msgsize_default: 8192,
        }
    }
}

impl Ipc {
    pub fn limits(&self) -> Limits {
        *self.limits.read()
    }
}

fn now() -> i64 {
    crate::base::clock::file_time().seconds
}
