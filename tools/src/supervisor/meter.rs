//! Tells the Sentry how much memory its stubs use, which only the host's /proc knows.

use gofer::wire;
use rustix::process::Pid;
use sentry::config::Resident;
use std::collections::HashMap;
use std::fs;
use std::os::fd::OwnedFd;

/// Answers each list of stubs, named by their ids in the Sentry's namespace, until the Sentry goes.
pub fn serve(link: OwnedFd, sentry: Pid) {
    let mut meter = Meter { sentry, host_ids: HashMap::new() };
    while let Ok((stubs, _)) = wire::receive::<Vec<i32>>(&link)
        && wire::send(&link, &meter.measure(&stubs), &[]).is_ok()
    {}
}

struct Meter {
    sentry: Pid,
    host_ids: HashMap<i32, i32>,
}

/// The last number on the line of /proc/PID/status that starts with `name`.
fn field(status: &str, name: &str) -> Option<u64> {
    let line = status.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().rev().find_map(|word| word.parse().ok())
}

impl Meter {
    fn measure(&mut self, stubs: &[i32]) -> Vec<Resident> {
        if !stubs.iter().all(|stub| self.host_ids.contains_key(stub)) {
            self.survey();
        }
        let mut measured = HashMap::new();
        let measure =
            |stub: &i32| *measured.entry(*stub).or_insert_with(|| self.resident(*stub).unwrap_or_default());
        stubs.iter().map(measure).collect()
    }

    /// A process's id in the Sentry's namespace, and its status. `None` unless it is the Sentry's child.
    fn status(&self, host_id: i32) -> Option<(i32, String)> {
        let status = String::from_utf8_lossy(&fs::read(format!("/proc/{host_id}/status")).ok()?).into_owned();
        (field(&status, "PPid:")? == self.sentry.as_raw_pid() as u64)
            .then_some((field(&status, "NSpid:")? as i32, status))
    }

    fn resident(&mut self, stub: i32) -> Option<Resident> {
        let host_id = *self.host_ids.get(&stub)?;
        let Some((_, status)) = self.status(host_id).filter(|(id, _)| *id == stub) else {
            self.host_ids.remove(&stub);
            return None;
        };
        let bytes = |name| field(&status, name).map(|kibibytes| kibibytes << 10);
        Some(Resident {
            total: bytes("VmRSS:")?,
            shared: bytes("RssFile:")? + bytes("RssShmem:")?,
            peak: bytes("VmHWM:")?,
        })
    }

    /// Learns of new stubs and forgets dead ones.
    fn survey(&mut self) {
        let known: HashMap<i32, i32> = self.host_ids.drain().map(|(stub, host_id)| (host_id, stub)).collect();
        for thread in fs::read_dir(format!("/proc/{}/task", self.sentry)).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            for host_id in children.split_whitespace().filter_map(|word| word.parse().ok()) {
                if let Some(stub) = known.get(&host_id).copied().or_else(|| Some(self.status(host_id)?.0)) {
                    self.host_ids.insert(stub, host_id);
                }
            }
        }
    }
}
