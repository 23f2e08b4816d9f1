//! A bundle's network: its namespace, its settings, and the policy that narrows it.

use super::spec::{Config, joined_path, source_of};
use crate::plan::network::{self, HOSTS_FILE, NetworkNamespace, NetworkPlan, RESOLVER_FILE};
use anyhow::{Result, ensure};
use gofer::net::{Policy, Reach};
use oci_spec::runtime::LinuxNamespaceType;
use std::path::Path;

/// Whether the Sentry applies this `linux.sysctl`. The network gofer applies `net.*`, and tells the Sentry.
pub fn is_sentrys(setting: &str) -> bool {
    !setting.starts_with("net.")
}

pub fn plan(bundle: &Path, config: &Config, policy: Option<Policy>) -> Result<NetworkPlan> {
    let namespace = match config.namespace(LinuxNamespaceType::Network).map(joined_path) {
        None => NetworkNamespace::Inherited,
        Some(None) => NetworkNamespace::New,
        Some(Some(path)) => NetworkNamespace::Joined(path.into()),
    };
    let settings: Vec<_> =
        config.sysctls().into_iter().filter(|(name, _)| name.starts_with("net.")).collect();
    for (name, _) in &settings {
        let is_plain = name.split('.').all(|part| !matches!(part, "" | "/" | "//"));
        ensure!(is_plain, "linux.sysctl {name} is not a valid name");
        ensure!(namespace != NetworkNamespace::Inherited, "linux.sysctl {name} needs a network namespace");
    }
    // An engine bind-mounts its own resolv.conf and hosts. Without such a mount, the host's file is used.
    let source = |path: &str| {
        let bound = config.mounts().iter().rfind(|mount| mount.destination() == Path::new(path));
        bound.map_or(path.into(), |mount| source_of(bundle, mount))
    };
    Ok(NetworkPlan {
        secret_config: None,
        is_audited: false,
        filter: Default::default(),
        policy: policy.unwrap_or(Policy { reach: Reach::Everything, rules: Vec::new() }),
        resolver: network::resolver(&source(RESOLVER_FILE), &source(HOSTS_FILE)),
        namespace,
        settings,
        published: Vec::new(),
    })
}
