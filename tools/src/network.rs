//! The flags that give a sandbox a network, and the plan for its network gofer.

use crate::plan::mount;
use anyhow::{Context, Result, anyhow, ensure};
use gofer::net::protocol::NAME_SERVER;
use gofer::net::{Policy, Proxies, Published, Reach, Resolver, Rule, Secret, Vault, can_be_masked};
use sentry::config::{MountConfig, MountSource};
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

pub const RESOLVER_FILE: &str = "/etc/resolv.conf";
pub const HOSTS_FILE: &str = "/etc/hosts";
/// So that the values fit in the head of a request.
const MAX_SECRET_BYTES: usize = 16 << 10;

pub struct NetworkPlan {
    pub policy: Policy,
    pub resolver: Resolver,
    pub namespace: NetworkNamespace,
    /// Settings below /proc/sys/net for a container's namespace, by their dotted names.
    pub settings: Vec<(String, String)>,
    pub published: Vec<Published>,
    pub vault: Option<Vault>,
    /// The supervisor is told of each verdict.
    pub is_audited: bool,
}

/// Where the network gofer lives.
#[derive(PartialEq, Eq)]
pub enum NetworkNamespace {
    /// In ours, which the guest does not see.
    Hidden,
    /// In ours, which is also the container's.
    Inherited,
    Joined(PathBuf),
    New,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Network")]
pub struct PolicyArguments {
    /// Allow a name, *.example.com, an address or a CIDR block, each with an optional :PORT
    #[arg(long, value_name = "RULE")]
    pub allow_host: Vec<Rule>,
    /// What is allowed without a rule
    #[arg(long, value_name = "MODE")]
    pub network: Option<Mode>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Mode {
    /// Nothing
    None,
    /// Every public address
    Open,
}

/// The argument of `--publish`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publication {
    pub address: SocketAddr,
    pub port: u16,
}

impl std::str::FromStr for Publication {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.rsplit_once(':').and_then(|(host, port)| {
            let address = host.parse().or(host.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()));
            let address = address.ok().filter(|address: &SocketAddr| address.port() != 0)?;
            Some(Self { address, port: port.parse::<NonZeroU16>().ok()?.get() })
        });
        parsed.ok_or("expected [ADDR:]HOSTPORT:PORT, with ports from 1 to 65535")
    }
}

impl PolicyArguments {
    /// `None` if neither flag is given.
    pub fn policy(&self) -> Option<Policy> {
        let reach = if matches!(self.network, Some(Mode::Open)) { Reach::Public } else { Reach::Nothing };
        (self.network.is_some() || !self.allow_host.is_empty())
            .then(|| Policy { reach, rules: self.allow_host.clone() })
    }

    /// The gofer of `cloison do`, which has one only if something may go in or out.
    pub fn plan(&self, publications: &[Publication], secrets: &[Secret]) -> Result<Option<NetworkPlan>> {
        let mut policy = self.policy().unwrap_or(Policy { reach: Reach::Nothing, rules: Vec::new() });
        policy.rules.extend(secrets.iter().map(|secret| secret.rule.clone()));
        if policy.reach == Reach::Nothing && policy.rules.is_empty() && publications.is_empty() {
            return Ok(None);
        }
        let publish = |Publication { address, port }: &Publication| {
            Published::new(*address, *port).with_context(|| format!("cannot publish on {address}"))
        };
        let vault = (!secrets.is_empty()).then(|| Vault::new(secrets)).transpose();
        Ok(Some(NetworkPlan {
            vault: vault.map_err(|error| anyhow!("cannot prepare for --secret: {error}"))?,
            is_audited: false,
            policy,
            resolver: resolver(RESOLVER_FILE.as_ref(), HOSTS_FILE.as_ref()),
            namespace: NetworkNamespace::Hidden,
            settings: Vec::new(),
            published: publications.iter().map(publish).collect::<Result<_>>()?,
        }))
    }

    /// The files that send all of a guest's lookups to the sandbox's name server.
    pub fn guest_files(&self, hostname: &str) -> [MountConfig; 2] {
        let mut configuration = format!("nameserver {}\n", NAME_SERVER.ip());
        // Under rules, each search domain would only add a name to refuse.
        if matches!(self.network, Some(Mode::Open)) {
            let own = read(RESOLVER_FILE.as_ref());
            let searches =
                own.lines().filter(|line| line.starts_with("search") || line.starts_with("domain"));
            configuration.extend(searches.flat_map(|line| [line, "\n"]));
        }
        let hosts = format!(
            "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t{hostname}\n"
        );
        [(RESOLVER_FILE, configuration), (HOSTS_FILE, hosts)]
            .map(|(path, text)| mount(path, MountSource::Text(text.into())))
    }
}

/// The values, from our environment. No process that is forked after this may run a guest.
pub fn read_secrets(vault: &Vault) -> Result<Vec<Vec<u8>>> {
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
    let values = vault.placeholders().map(read).collect::<Result<Vec<_>>>()?;
    ensure!(
        values.iter().map(Vec::len).sum::<usize>() <= MAX_SECRET_BYTES,
        "the secrets are longer than 16 KiB"
    );
    Ok(values)
}

/// From our environment. Since they may have passwords, the same holds as for `read_secrets`.
pub fn read_proxies() -> Result<Proxies> {
    Proxies::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into()))
        .map_err(anyhow::Error::msg)
}

/// As for the C library, a file that cannot be read is an empty one.
pub fn read(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
}

pub fn resolver(configuration: &Path, hosts: &Path) -> Resolver {
    Resolver::new(&read(configuration), &read(hosts))
}
