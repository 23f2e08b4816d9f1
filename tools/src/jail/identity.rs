//! A user namespace that maps every id to itself, for a root that may not make the jail's other namespaces.
//!
//! Root in a container lacks `CAP_SYS_ADMIN`. With an ordinary user's jail, which maps one id, its Sentry would run as
//! uid 0, and its gofer could not serve other users' files.

use super::process::{Inheritance, Process};
use crate::failure::Failure;
use crate::host::{self, namespaces::SEE_DOCTOR};
use anyhow::{Context, Result, anyhow};
use gofer::wire;
use rustix::thread::{CapabilitySet, UnshareFlags};
use std::os::fd::{AsFd, OwnedFd};

/// Gives a privileged caller the capabilities that the jail needs, over namespaces of its own, if it lacks them. No
/// other thread may be running.
pub fn gain_capabilities() -> Result<()> {
    if !host::is_privileged() || host::has_capabilities(CapabilitySet::SYS_ADMIN | CapabilitySet::SETPCAP) {
        return Ok(());
    }
    // The answer is kept, and could not be found from inside.
    host::is_hosts_root();
    let enter = || {
        // Only a process that has stayed outside may map more than one id.
        let ((socket, far_end), null) = (wire::pair()?, std::fs::File::create("/dev/null")?);
        let inheritance = Inheritance { log: null.as_fd(), descriptors: &[far_end.as_fd()] };
        let mut mapper = Process::start_unconfined(inheritance, || map_parent(&far_end).is_err().into())?;
        drop(far_end);
        // SAFETY: the descriptor table, whose unsharing is what needs care, stays as it is.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }?;
        wire::send(&socket, &true, &[])?;
        let (outcome, _) = wire::receive::<Result<(), String>>(&socket)?;
        // The wait fails only if the caller ignores SIGCHLD, and then the host has reaped the child.
        let _ = mapper.wait();
        outcome.map_err(|message| anyhow!(message))
    };
    enter().with_context(|| format!("cannot make a user namespace{SEE_DOCTOR}"))
}

fn map_parent(socket: &OwnedFd) -> Result<()> {
    let map = |file| {
        // Unlike `getppid`, this is right even if /proc is that of another PID namespace.
        let status = std::fs::read_to_string("/proc/self/status")?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:\t")).context("no parent")?;
        let own = std::fs::read_to_string(format!("/proc/self/{file}"))?;
        std::fs::write(format!("/proc/{parent}/{file}"), identity_of(&own))
            .with_context(|| format!("cannot set its {file}"))
    };
    wire::receive::<bool>(socket)?;
    let outcome = ["uid_map", "gid_map"].into_iter().try_for_each(map);
    Ok(wire::send(socket, &outcome.map_err(|error| Failure::from(error).message), &[])?)
}

/// Maps each id that exists under `map` to itself.
fn identity_of(map: &str) -> String {
    let range = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [first, _, count] => Some(format!("{first} {first} {count}\n")),
        _ => None,
    };
    map.lines().filter_map(range).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_range_of_a_rootless_container_is_kept() {
        assert_eq!(super::identity_of("  0   1000  1\n  1 100000  65536\n"), "0 0 1\n1 1 65536\n");
    }
}
