//! What a bundle may ask of the namespaces other than the network's. The guest's are all the Sentry's own.

use super::network;
use super::spec::{IdMapping, Spec};
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::os::fd::AsFd;

/// Annotations by which containerd, and CRI-O and Podman, name a container's pod.
const POD_ANNOTATIONS: [&str; 2] = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"];

pub fn check(spec: &Spec) -> Result<()> {
    let linux = &spec.linux;
    let is_in_pod = POD_ANNOTATIONS.iter().any(|name| spec.annotations.contains_key(*name));
    for (index, namespace) in linux.namespaces.iter().enumerate() {
        let is_new = linux.namespaces[..index].iter().all(|other| other.r#type != namespace.r#type);
        ensure!(is_new, "linux.namespaces lists {} twice", namespace.r#type);
        match namespace.r#type.as_str() {
            network::NAMESPACE | "uts" => {}
            // Every pod asks for this, though few use it. What they do use, /dev/shm, is a mount.
            "ipc" if is_in_pod => {}
            "pid" | "ipc" | "mount" | "user" | "cgroup" | "time" if namespace.path.is_empty() => {}
            kind if namespace.path.is_empty() => bail!("unknown namespace \"{kind}\""),
            kind => bail!("joining the {kind} namespace {} is not supported", namespace.path),
        }
    }
    // No engine leaves out the mount namespace. A bundle that does is taken to list only what matters to it.
    let has = |kind| linux.namespaces.iter().any(|namespace| namespace.r#type == kind);
    for kind in ["pid", "ipc"] {
        ensure!(has(kind) || !has("mount"), "sharing the host's {kind} namespace is not supported");
    }
    // An ordinary user's files are the process's anyway, which is all that such a mapping says.
    let is_implied = |mappings: &[IdMapping], container_id, host_id| {
        mappings.is_empty()
            || !crate::host::is_privileged() && mappings == [IdMapping { container_id, host_id, size: 1 }]
    };
    let (user, uid, gid) = (&spec.process.user, rustix::process::geteuid(), rustix::process::getegid());
    ensure!(is_implied(&linux.uid_mappings, user.uid, uid.as_raw()), "linux.uidMappings is not supported");
    ensure!(is_implied(&linux.gid_mappings, user.gid, gid.as_raw()), "linux.gidMappings is not supported");
    Ok(())
}

/// The bundle's, or else that of the UTS namespace that it joins or starts from.
pub fn hostname(spec: &Spec) -> Result<String> {
    let current = || match spec.hostname.as_str() {
        "" => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        given => given.into(),
    };
    let joined = spec.linux.namespaces.iter().find(|it| it.r#type == "uts" && !it.path.is_empty());
    ensure!(spec.hostname.len() <= 64, "hostname is longer than 64 bytes");
    let Some(joined) = joined else { return Ok(current()) };
    let visit = || {
        let namespace = std::fs::File::open(&joined.path)?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::HostNameAndNISDomainName))?;
        anyhow::Ok(current())
    };
    let name =
        std::thread::scope(|scope| scope.spawn(visit).join()).map_err(|_| anyhow!("a thread has failed"))?;
    name.with_context(|| format!("cannot join the uts namespace {}", joined.path))
}
