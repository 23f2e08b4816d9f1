//! A container's state file.

use super::hooks::Hooks;
use crate::cgroup::Cgroup;
use crate::supervisor::Status;
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::os::fd::AsRawFd;

/// The version of the OCI runtime specification that `Record::describe` follows.
pub const OCI_VERSION: &str = "1.2.1";
/// The version of the state file's format. The supervisor's protocol has a version of its own.
const VERSION: u32 = 1;

/// The contents of the state file. Only the supervisor writes it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    supervisor: i32,
    /// The supervisor's start time, which tells it from a later process with the same pid.
    start_time: u64,
    /// A process in the container's network namespace: the supervisor, if it may join that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    pub status: Status,
    pub created: String,
    pub origin: Origin,
    pub cgroup: Option<Cgroup>,
}

/// What a container keeps of its bundle. All of it is empty for a sandbox that was made from a policy.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub bundle: String,
    pub rootfs: String,
    pub annotations: BTreeMap<String, String>,
    pub hooks: Hooks,
}

fn start_time(pid: i32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    status.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()
}

impl Record {
    /// For a container whose supervisor is this process.
    pub fn new(origin: Origin) -> Result<Self> {
        let supervisor = std::process::id() as i32;
        Ok(Self {
            start_time: start_time(supervisor).context("cannot read this process's start time")?,
            supervisor,
            origin,
            ..Self::blank(crate::text::now())
        })
    }

    pub(super) fn blank(created: String) -> Self {
        let (origin, status) = (Origin::default(), Status::Creating);
        Self {
            version: VERSION,
            supervisor: 0,
            start_time: 0,
            pid: None,
            status,
            created,
            origin,
            cgroup: None,
        }
    }

    /// The state as the OCI specification has it.
    pub fn describe(&self, id: &str) -> Value {
        json!({
            "ociVersion": OCI_VERSION,
            "id": id,
            "pid": self.pid.filter(|_| self.status != Status::Stopped).unwrap_or(0),
            "status": self.status,
            "bundle": self.origin.bundle,
            "rootfs": self.origin.rootfs,
            "created": self.created,
            "annotations": self.origin.annotations,
        })
    }

    /// Whether the supervisor would pass this signal on to the first process. It blocks those, to read them from a signalfd.
    pub(super) fn supervisor_forwards(&self, signal: i32) -> bool {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.supervisor)).unwrap_or_default();
        let blocked = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigBlk:")?.trim(), 16).ok());
        // SIGTSTP would stop the supervisor too.
        (1..=64).contains(&signal) && signal != libc::SIGTSTP && blocked.unwrap_or(0) >> (signal - 1) & 1 == 1
    }

    /// Does nothing if the supervisor has exited. `SIGKILL` ends the sandbox with it.
    pub(super) fn signal_supervisor(&self, signal: i32) {
        let process = Pid::from_raw(self.supervisor.max(0))
            .and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok());
        if let Some(process) = process.filter(|_| start_time(self.supervisor) == Some(self.start_time)) {
            // SAFETY: with no `siginfo`, the call takes only numbers. rustix's `Signal` cannot name a real-time signal.
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, process.as_raw_fd(), signal, 0usize, 0) };
        }
    }
}

impl Origin {
    /// False for a sandbox that was made from a policy.
    pub fn is_bundle(&self) -> bool {
        !self.bundle.is_empty()
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<Record> {
    let record: Value = serde_json::from_slice(bytes)?;
    let version = &record["version"];
    ensure!(
        *version == VERSION,
        "it has format {version}, of another version of cloison: this one reads {VERSION}"
    );
    Ok(serde_json::from_value(record)?)
}
