//! The network of a sandbox that is made from a policy.

use crate::plan::mount;
use crate::plan::network::{
    HOSTS_FILE, NetworkNamespace, NetworkPlan, RESOLVER_FILE, parse_filter, read, resolver,
};
use crate::policy::Policy;
use crate::policy::network::{NetworkMode, Publication};
use anyhow::{Context, Result, anyhow};
use gofer::net::protocol::{GATEWAY_NAME_SERVER, NAME_SERVER};
use gofer::net::{Published, Reach, SavedSecrets, SecretConfig};
use sentry::config::{MountConfig, MountSource};
use std::net::SocketAddr;

/// Container engines take 127.0.0.53 for systemd-resolved, and give containers this file instead.
const CONTAINERS_RESOLVER_FILE: &str = "/run/systemd/resolve/resolv.conf";

/// `None` if the policy lets nothing in or out, so that the sandbox needs no network gofer.
pub fn plan(policy: &Policy, saved: Option<&SavedSecrets>) -> Result<Option<NetworkPlan>> {
    let (publications, secrets) = (&policy.publish, &policy.secret);
    let filter = policy.filter.as_ref().map(parse_filter).transpose().context("filter")?.unwrap_or_default();
    let mut policy =
        policy.egress().unwrap_or(gofer::net::Policy { reach: Reach::Nothing, rules: Vec::new() });
    policy.rules.extend(secrets.iter().map(|secret| secret.rule.clone()));
    if policy.reach == Reach::Nothing && policy.rules.is_empty() && publications.is_empty() {
        return Ok(None);
    }
    let publish = |Publication { address, port }: &Publication| {
        Published::new(*address, *port).with_context(|| format!("cannot publish on {address}"))
    };
    let secret_config = (!secrets.is_empty() || !filter.headers.is_empty())
        .then(|| SecretConfig::new(secrets, &filter.headers, saved.cloned().unwrap_or_default()))
        .transpose();
    Ok(Some(NetworkPlan {
        secret_config: secret_config.map_err(|error| anyhow!("cannot prepare for --secret: {error}"))?,
        is_audited: false,
        policy,
        filter,
        resolver: resolver(RESOLVER_FILE.as_ref(), HOSTS_FILE.as_ref()),
        namespace: NetworkNamespace::Hidden,
        settings: Vec::new(),
        published: publications.iter().map(publish).collect::<Result<_>>()?,
    }))
}

/// The resolv.conf and hosts files that send all of a guest's lookups to the sandbox's name server.
pub fn guest_files(policy: &Policy, hostname: &str, is_root: bool) -> Vec<MountConfig> {
    let mut search = String::new();
    // With an allow-list, each search domain would only cause another refused lookup.
    if policy.network == Some(NetworkMode::Open) {
        let own = read(RESOLVER_FILE.as_ref());
        let searches = own.lines().filter(|line| line.starts_with("search") || line.starts_with("domain"));
        search.extend(searches.flat_map(|line| [line, "\n"]));
    }
    let hosts =
        format!("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t{hostname}\n");
    let configuration = |server: SocketAddr| format!("nameserver {}\n{search}", server.ip());
    let mut files = vec![(RESOLVER_FILE, configuration(NAME_SERVER)), (HOSTS_FILE, hosts)];
    if is_root && (policy.egress().is_some() || !policy.secret.is_empty()) {
        files.push((CONTAINERS_RESOLVER_FILE, configuration(GATEWAY_NAME_SERVER)));
    }
    files.into_iter().map(|(path, text)| mount(path, MountSource::Text(text.into()))).collect()
}
