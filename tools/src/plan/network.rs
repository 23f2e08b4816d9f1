//! The plan for a network gofer, and the host's files and variables that it needs.

use anyhow::{Result, ensure};
use gofer::net::{Policy, Proxies, Published, Resolver, SecretConfig, can_be_masked};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

pub const RESOLVER_FILE: &str = "/etc/resolv.conf";
pub const HOSTS_FILE: &str = "/etc/hosts";
/// A limit on all secrets together, so that they fit in the head of an HTTP request.
const MAX_SECRET_BYTES: usize = 16 << 10;

pub struct NetworkPlan {
    pub policy: Policy,
    pub resolver: Resolver,
    pub namespace: NetworkNamespace,
    /// Settings below /proc/sys/net for a container's namespace, by their dotted names.
    pub settings: Vec<(String, String)>,
    pub published: Vec<Published>,
    pub secret_config: Option<SecretConfig>,
    /// The gofer reports each decision to the supervisor.
    pub is_audited: bool,
}

/// The network namespace in which the network gofer runs.
#[derive(PartialEq, Eq)]
pub enum NetworkNamespace {
    /// The supervisor's, whose interfaces the guest does not see.
    Hidden,
    /// The supervisor's, which the container shares.
    Inherited,
    Joined(PathBuf),
    New,
}

/// Reads the secrets' values from the environment. The Sentry must have been forked already, so that it has no copy of
/// them.
pub fn read_secrets(secret_config: &SecretConfig) -> Result<Vec<Vec<u8>>> {
    let read = |(name, _)| {
        let value = std::env::var_os(name).unwrap_or_default().into_vec().trim_ascii().to_vec();
        ensure!(!value.is_empty(), "--secret {name}: you have no such variable, or it is empty");
        ensure!(
            !value.iter().any(u8::is_ascii_control),
            "--secret {name}: no header can hold its control character"
        );
        ensure!(
            can_be_masked(&value),
            "--secret {name}: the value is too short to tell from ordinary data in a reply; it needs 12 characters, \
             or 16 if it has only letters or only digits. To let the guest see it, use --env {name}"
        );
        Ok(value)
    };
    let values = secret_config.placeholders().map(read).collect::<Result<Vec<_>>>()?;
    ensure!(
        values.iter().map(Vec::len).sum::<usize>() <= MAX_SECRET_BYTES,
        "the secrets are longer than 16 KiB"
    );
    Ok(values)
}

/// Reads the proxy variables. They may hold passwords, so the Sentry must have been forked already.
pub fn read_proxies() -> Result<Proxies> {
    Proxies::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into()))
        .map_err(anyhow::Error::msg)
}

/// Reads a resolver's file. As in the C library, one that cannot be read counts as empty.
pub fn read(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
}

pub fn resolver(configuration: &Path, hosts: &Path) -> Resolver {
    Resolver::new(&read(configuration), &read(hosts))
}
