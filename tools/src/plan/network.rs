//! The plan for a network gofer, and the host's files and variables that it needs.

use anyhow::{Result, anyhow, ensure};
use client::protocol::NetworkFilter;
use gofer::net::{
    Filter, HeaderRule, Policy, Proxies, Published, Resolver, Rule, SecretConfig, can_be_masked,
};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

pub const RESOLVER_FILE: &str = "/etc/resolv.conf";
pub const HOSTS_FILE: &str = "/etc/hosts";
/// A limit on all secrets together, so that they fit in the head of an HTTP request.
const MAX_SECRET_BYTES: usize = 16 << 10;
/// Each connection is checked against every entry of a filter, and each host with headers needs a certificate.
const MAX_FILTER_ENTRIES: usize = 1024;
const MAX_HEADER_HOSTS: usize = 64;

pub struct NetworkPlan {
    pub policy: Policy,
    pub filter: Filter,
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

pub fn parse_filter(NetworkFilter { allow, deny, never, headers }: &NetworkFilter) -> Result<Filter> {
    ensure!(allow.len() + deny.len() <= MAX_FILTER_ENTRIES, "more than {MAX_FILTER_ENTRIES} destinations");
    ensure!(headers.len() <= MAX_HEADER_HOSTS, "more than {MAX_HEADER_HOSTS} hosts with headers");
    let rule = |text: &String| text.parse::<Rule>().map_err(|error| anyhow!("{text:.300}: {error}"));
    let block = |text: &String| {
        let block = Some(rule(text)?).filter(|rule| rule.port().is_none()).and_then(|rule| rule.block());
        block.ok_or_else(|| anyhow!("{text}: only an address or a CIDR block can be denied"))
    };
    let mut filter = Filter {
        allow: allow.iter().map(rule).collect::<Result<_>>()?,
        deny: deny.iter().map(block).collect::<Result<_>>()?,
        never: never.iter().map(rule).collect::<Result<_>>()?,
        headers: Vec::new(),
    };
    for (host, fields) in headers {
        let size: usize = fields.iter().map(|(name, value)| name.len() + value.len()).sum();
        ensure!(size <= MAX_SECRET_BYTES, "{host:.300}: its headers are longer than 16 KiB");
        let rule = HeaderRule::new(host, fields.clone().into_iter().collect());
        filter.headers.push(rule.map_err(|error| anyhow!("{host:.300}: {error}"))?);
    }
    Ok(filter)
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
