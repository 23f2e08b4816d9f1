//! The layers that confine the Sentry and the gofers. Each process applies them to itself, and fails if it cannot.

pub mod allowed;
pub mod files;
pub mod identity;
pub mod overmounts;
pub mod process;
pub mod seccomp;
pub mod slaves;

use anyhow::{Context, Result};
use rustix::mount::MountPropagationFlags;
use rustix::process::{Resource, Rlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};

/// Enters new mount, network, IPC and UTS namespaces. This is the slow part of a start, so each process does it for
/// itself, in parallel.
pub fn enter_namespaces() -> Result<()> {
    enter_namespaces_with(true)
}

/// Like `enter_namespaces`, but keeps the network namespace unless `new_network`.
pub fn enter_namespaces_with(new_network: bool) -> Result<()> {
    unshare_namespaces(new_network)?;
    files::detach_from_host_mounts()
}

/// Like `enter_namespaces`. The bind mounts that `bind` makes are slaves of the host's mounts, where those are shared.
pub fn enter_namespaces_keeping<T>(bind: impl FnOnce() -> Result<T>) -> Result<T> {
    unshare_namespaces(true)?;
    rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .context("cannot make mounts slaves (see `cloison doctor`)")?;
    let slaves = bind()?;
    files::detach_from_host_mounts().and(Ok(slaves))
}

fn unshare_namespaces(new_network: bool) -> Result<()> {
    let mut namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    namespaces.set(UnshareFlags::NEWNET, new_network);
    // SAFETY: the descriptor table, whose unsharing is what needs care, is not among these.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }
        .context("cannot make mount, network, IPC and UTS namespaces (see `cloison doctor`)")
}

/// Enters a new user namespace in which root maps to these ids, which must be this process's own.
pub fn enter_user_namespace(uid: u32, gid: u32) -> Result<()> {
    // SAFETY: the descriptor table, whose unsharing is what needs care, stays as it is.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }?;
    map_root("self", uid, gid, false)
}

/// Maps root in the user namespace of `process`, a directory of /proc, to these ids and nothing else.
pub fn map_root(process: &str, uid: u32, gid: u32, may_set_groups: bool) -> Result<()> {
    let write = |file, text: &str| {
        std::fs::write(format!("/proc/{process}/{file}"), text)
            .with_context(|| format!("cannot set a user namespace's {file} (see `cloison doctor`)"))
    };
    if !may_set_groups {
        write("setgroups", "deny")?;
    }
    write("uid_map", &format!("0 {uid} 1"))?;
    write("gid_map", &format!("0 {gid} 1"))
}

/// Drops all other capabilities, empties the bounding set and sets `no_new_privs`.
pub fn keep_only(capabilities: CapabilitySet) -> Result<()> {
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(rustix::io::Errno::INVAL) => break,
            result => result.context("cannot drop capabilities")?,
        }
    }
    let kept = rustix::thread::capabilities(None)?.permitted & capabilities;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    rustix::thread::set_capabilities(None, sets).context("cannot drop capabilities")?;
    rustix::thread::set_no_new_privs(true).context("cannot set no_new_privs")
}

/// Raises the soft limits on descriptors and threads to the hard ones, since this process serves every guest process.
pub fn raise_limits() -> Result<()> {
    for resource in [Resource::Nofile, Resource::Nproc] {
        let maximum = rustix::process::getrlimit(resource).maximum;
        rustix::process::setrlimit(resource, Rlimit { current: maximum, maximum })
            .context("cannot raise a limit")?;
    }
    Ok(())
}
