//! Detects OOM kills in the container's cgroup.

use rustix::event::{EventfdFlags, PollFd, PollFlags};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

const ROOT: &str = "/sys/fs/cgroup";
/// cgroup v1 signals just before the kill, so the count is read this much later.
const KILL_DELAY: Duration = Duration::from_millis(100);

pub struct OomWatcher {
    counters: File,
    /// The eventfd that cgroup v1 signals. In v2, the counter's file itself can be polled.
    signal: Option<OwnedFd>,
    kills: Mutex<u64>,
}

pub fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

impl OomWatcher {
    /// `None` if the process has no memory cgroup.
    pub fn of(pid: u32) -> Option<Self> {
        let controller = if is_unified() { "" } else { "memory" };
        let memberships = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        let mut paths = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let group = Path::new(ROOT).join(controller).join(paths.find(|(name, _)| *name == controller)?.1);
        if is_unified() {
            return Some(Self {
                counters: File::open(group.join("memory.events")).ok()?,
                signal: None,
                kills: 0.into(),
            });
        }
        let counters = File::open(group.join("memory.oom_control")).ok()?;
        let signal = rustix::event::eventfd(0, EventfdFlags::CLOEXEC).ok()?;
        let request = format!("{} {}", signal.as_raw_fd(), counters.as_raw_fd());
        std::fs::write(group.join("cgroup.event_control"), request).ok()?;
        Some(Self { counters, signal: Some(signal), kills: 0.into() })
    }

    /// Calls `report` if there has been a kill since the last check. Returns `None` once the cgroup has gone.
    pub fn check(&self, report: impl Fn()) -> Option<()> {
        let (mut kills, mut text) = (crate::util::lock(&self.kills), [0; 512]);
        let length = self.counters.read_at(&mut text, 0).ok()?;
        let mut lines = str::from_utf8(&text[..length]).ok()?.lines();
        let count = lines.find_map(|line| line.strip_prefix("oom_kill "))?.parse().ok()?;
        if std::mem::replace(&mut *kills, count) < count {
            report();
        }
        Some(())
    }

    pub fn has_reported(&self) -> bool {
        *crate::util::lock(&self.kills) > 0
    }

    /// Checks after each notification, until the cgroup has gone.
    pub fn follow(&self, report: impl Fn()) {
        while self.check(&report).is_some() {
            if let Some(signal) = &self.signal {
                let _ = rustix::io::read(signal, &mut [0; 8]);
                std::thread::sleep(KILL_DELAY);
            } else {
                let _ = rustix::event::poll(&mut [PollFd::new(&self.counters, PollFlags::PRI)], None);
            }
        }
    }
}
