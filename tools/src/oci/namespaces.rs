//! What a bundle may ask of the namespaces other than the network's. The guest's are all the Sentry's own.

use super::pod;
use super::spec::{Config, joined_path};
use crate::plan::{IPC_SYSCTLS, sysctl_path};
use anyhow::{Context, Result, anyhow, bail, ensure};
use oci_spec::runtime::{LinuxIdMapping, LinuxNamespaceType as Kind};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use rustix::time::ClockId;
use sentry::config::ClockOffsets;
use std::os::fd::AsFd;

/// As config.json spells it. oci-spec displays the names of /proc/PID/ns.
fn name(kind: Kind) -> String {
    format!("{kind:?}").to_lowercase()
}

pub fn check(config: &Config) -> Result<()> {
    let (namespaces, is_in_pod) = (config.namespaces(), pod::is_member(config));
    for (index, namespace) in namespaces.iter().enumerate() {
        let kind = namespace.typ();
        ensure!(
            namespaces[..index].iter().all(|other| other.typ() != kind),
            "linux.namespaces lists {} twice",
            name(kind)
        );
        match (kind, joined_path(namespace)) {
            (Kind::Network | Kind::Uts, _) | (_, None) => {}
            // Every pod asks for this, though few use it. What they do use, /dev/shm, is a mount.
            (Kind::Ipc, _) if is_in_pod => {}
            (_, Some(path)) => {
                bail!("joining the {} namespace {} is not supported", name(kind), path.display())
            }
        }
    }
    // No engine leaves out the mount namespace. A bundle that does is taken to list only what matters to it.
    let has = |kind| config.namespace(kind).is_some();
    for kind in [Kind::Pid, Kind::Ipc] {
        ensure!(
            has(kind) || !has(Kind::Mount),
            "sharing the host's {} namespace is not supported",
            name(kind)
        );
    }
    // An ordinary user's files already appear as the process's own, which is all that such a mapping asks for.
    let is_implied = |mappings: &Option<Vec<LinuxIdMapping>>, container_id, host_id| match mappings.as_deref()
    {
        None | Some([]) => true,
        Some([only]) => {
            !crate::host::is_privileged()
                && (only.container_id(), only.host_id(), only.size()) == (container_id, host_id, 1)
        }
        Some(_) => false,
    };
    let (user, uid, gid) = (&config.process.user, rustix::process::geteuid(), rustix::process::getegid());
    ensure!(
        is_implied(config.linux.uid_mappings(), user.uid(), uid.as_raw()),
        "linux.uidMappings is not supported"
    );
    ensure!(
        is_implied(config.linux.gid_mappings(), user.gid(), gid.as_raw()),
        "linux.gidMappings is not supported"
    );
    Ok(())
}

/// The bundle's host name, or else that of the UTS namespace that it joins or starts from.
pub fn hostname(config: &Config) -> Result<String> {
    let given = config.spec.hostname.as_deref().unwrap_or_default();
    let current = || match given {
        "" => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        given => given.into(),
    };
    ensure!(given.len() <= 64, "hostname is longer than 64 bytes");
    Ok(visit(config, Kind::Uts, LinkNameSpaceType::HostNameAndNISDomainName, current)?
        .unwrap_or_else(current))
}

/// The sysctls of the IPC namespace that the bundle joins. An engine gives a pod's only to its first container.
pub fn ipc_settings(config: &Config) -> Result<Vec<(String, String)>> {
    let read = |name: &&str| Some((name.to_string(), std::fs::read_to_string(sysctl_path(name)).ok()?));
    let read_all = || IPC_SYSCTLS.iter().filter_map(read).collect();
    match visit(config, Kind::Ipc, LinkNameSpaceType::InterProcessCommunication, read_all) {
        // An ordinary user's first container has made no namespace.
        Err(_) if !crate::host::is_privileged() => Ok(Vec::new()),
        settings => Ok(settings?.unwrap_or_default()),
    }
}

/// Runs `work` in the namespace of this kind that the bundle joins, if there is one.
fn visit<T: Send>(
    config: &Config,
    kind: Kind,
    link: LinkNameSpaceType,
    work: impl FnOnce() -> T + Send,
) -> Result<Option<T>> {
    let Some(joined) = config.namespace(kind).and_then(joined_path) else { return Ok(None) };
    let join = || {
        move_into_link_name_space(std::fs::File::open(joined)?.as_fd(), Some(link))?;
        anyhow::Ok(Some(work()))
    };
    let outcome =
        std::thread::scope(|scope| scope.spawn(join).join()).map_err(|_| anyhow!("a thread has failed"))?;
    outcome.with_context(|| format!("cannot join the {} namespace {}", name(kind), joined.display()))
}

/// As in Linux, an offset may not make its clock negative.
pub fn clock_offsets(config: &Config) -> Result<ClockOffsets> {
    const SECOND: i64 = 1_000_000_000;
    let mut offsets = ClockOffsets::default();
    for (name, given) in config.linux.time_offsets().iter().flatten() {
        ensure!(config.namespace(Kind::Time).is_some(), "there is no time namespace in linux.namespaces");
        let (offset, clock) = match name.as_str() {
            "monotonic" => (&mut offsets.monotonic, ClockId::MonotonicCoarse),
            "boottime" => (&mut offsets.boottime, ClockId::Boottime),
            _ => bail!("there is no clock {name:?}; expected monotonic or boottime"),
        };
        let (seconds, nanoseconds) = (given.secs().unwrap_or(0), i64::from(given.nanosecs().unwrap_or(0)));
        let now = rustix::time::clock_gettime(clock).tv_sec;
        ensure!(
            (-now..i64::MAX / 2 / SECOND - now).contains(&seconds) && nanoseconds < SECOND,
            "the offset of {name} is out of range"
        );
        *offset = seconds * SECOND + nanoseconds;
    }
    Ok(ClockOffsets { monotonic_raw: offsets.monotonic, ..offsets })
}
