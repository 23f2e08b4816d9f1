//! The operator's policy, which no request can raise.

use super::error::{Error, Result};
use crate::cgroup::Cgroup;
use crate::image::{self, Reference};
use crate::policy::Policy;
use crate::supervisor::default_memory;
use anyhow::ensure;
use client::protocol::NetworkFilter;
use gofer::net::{Reach, RouteSocket, Rule};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const DEFAULT_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const MIN_MEMORY_MB: u64 = 32;
const MAX_CPU_COUNT: u32 = 1024;

/// The keys of a policy that apply to a server. The others name a host path, or are each sandbox's own.
const KEYS: &str =
    "no-workspace env disk timeout audit audit-limit memory cpus pids allow-host network secret file digest";

pub struct Ceiling {
    /// What every sandbox has at most: limits, egress and secrets. It has no workspace, and shares nothing of the host's.
    pub policy: Policy,
    /// Patterns for the images that a request may name.
    pub images: Vec<String>,
    /// How many sandboxes may run at once.
    pub sandboxes: usize,
    /// No sandbox is created while this many are paused.
    pub paused: usize,
    /// The longest that a paused sandbox is kept.
    pub retention: Option<Duration>,
}

/// The limits that a request or a template has named.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Size {
    pub cpu_count: Option<u32>,
    pub memory_mb: Option<u64>,
}

/// Makes the operator's policy one for the sandboxes of a server that listens on `port`.
pub fn policy_for_server(policy: Policy, port: u16) -> anyhow::Result<Policy> {
    policy.validate()?;
    let (given, default) = (serde_json::to_value(&policy)?, serde_json::to_value(Policy::default())?);
    for (key, value) in given.as_object().into_iter().flatten() {
        ensure!(
            KEYS.split(' ').any(|it| it == key) || *value == default[key],
            "a server's policy cannot have {key}"
        );
    }
    for (key, controller, is_set) in
        [("memory", "memory", policy.memory.is_some()), ("cpus", "cpu", policy.cpus.is_some())]
    {
        ensure!(
            !is_set || Cgroup::can_have(controller),
            "cannot enforce --{key}: no cgroup is delegated to this user"
        );
    }
    // Even if the network is closed: an earlier server's sandboxes may have one.
    let filter = Some(NetworkFilter { never: own_addresses(port)?, ..NetworkFilter::default() });
    Ok(Policy { no_workspace: true, filter, ..policy })
}

/// Every address by which this host may reach a port of its own.
fn own_addresses(port: u16) -> anyhow::Result<Vec<String>> {
    let found = RouteSocket::new().and_then(|socket| socket.addresses());
    let found = found.map_err(|error| anyhow::anyhow!("cannot list the host's addresses: {error}"))?;
    let assigned = found.iter().map(|it| it.block.address.to_string());
    let all = assigned.chain(["127.0.0.0/8", "0.0.0.0/8", "::1", "::"].map(String::from));
    Ok(all.map(|block| format!("[{block}]:{port}")).collect())
}

fn egress(policy: &Policy) -> gofer::net::Policy {
    let mut egress =
        policy.egress().unwrap_or(gofer::net::Policy { reach: Reach::Nothing, rules: Vec::new() });
    egress.rules.extend(policy.secret.iter().map(|secret| secret.rule.clone()));
    egress
}

/// `*` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    (0..=text.len()).filter_map(|at| text.get(at..)).any(|end| matches(rest, end))
}

/// A pattern is completed as a name would be, so that `python*` does not match the registry `python.example`.
fn covers(pattern: &str, reference: &Reference) -> bool {
    let pattern = match pattern.split_once('/') {
        None if pattern == "*" => return true,
        None => format!("docker.io/library/{pattern}"),
        Some((host, _)) if host == "localhost" || host.contains(['.', ':']) => pattern.into(),
        Some(_) => format!("docker.io/{pattern}"),
    };
    let Some((host, path)) = pattern.split_once('/') else { return false };
    let (repository, version) = (&reference.repository, reference.version.as_str());
    let separator = if version.contains(':') { '@' } else { ':' };
    matches(host, &reference.host)
        && (matches(path, repository) || matches(path, &format!("{repository}{separator}{version}")))
}

impl Ceiling {
    /// Refuses an image that a request may not name, such as a file of the host's.
    pub fn check_image(&self, name: &str) -> Result<()> {
        if image::is_file(name) {
            return Err(Error::bad_request("a request cannot name a file of the host's"));
        }
        if name.starts_with("sha256:") {
            return Err(Error::bad_request("a request cannot name an image by its id"));
        }
        let reference = Reference::parse(name).map_err(|error| Error::bad_request(format!("{error:#}")))?;
        match self.images.iter().any(|pattern| covers(pattern, &reference)) {
            true => Ok(()),
            false => Err(Error::forbidden(format!(
                "the operator has not allowed the image {name} (--allow-image)"
            ))),
        }
    }

    /// Refuses a destination of which the operator has allowed no part.
    pub fn check_destination(&self, rule: &Rule) -> Result<()> {
        match egress(&self.policy).overlaps(rule) {
            true => Ok(()),
            false => Err(Error::forbidden(format!("the operator has not allowed {rule} (--allow-host)"))),
        }
    }

    /// For the message at the start.
    pub fn describe_network(&self) -> String {
        let gofer::net::Policy { reach, rules } = egress(&self.policy);
        let public = (reach == Reach::Public).then(|| "every public address".to_owned());
        match Vec::from_iter(public.into_iter().chain(rules.iter().map(Rule::to_string))) {
            none if none.is_empty() => {
                "the network is closed: --network open or --allow-host opens it".into()
            }
            all => format!("sandboxes may reach {}", all.join(", ")),
        }
    }

    /// The longest that a sandbox runs without a pause.
    pub fn lifetime(&self) -> Duration {
        self.policy.timeout.unwrap_or(DEFAULT_LIFETIME)
    }

    /// Refuses a run of this length.
    pub fn check_lifetime(&self, time: Duration) -> Result<()> {
        let most = humantime::format_duration(self.lifetime());
        match time <= self.lifetime() {
            true => Ok(()),
            false => Err(Error::forbidden(format!(
                "the operator lets a sandbox run for at most {most} (--timeout)"
            ))),
        }
    }

    pub fn check_size(&self, asked: Size) -> Result<()> {
        if asked.cpu_count.is_some_and(|it| !(1..=MAX_CPU_COUNT).contains(&it)) {
            return Err(Error::bad_request(format!("cpuCount must be from 1 to {MAX_CPU_COUNT}")));
        }
        if asked.memory_mb.is_some_and(|it| it < MIN_MEMORY_MB) {
            return Err(Error::bad_request(format!("memoryMB must be at least {MIN_MEMORY_MB}")));
        }
        let (cores, memory) =
            (self.policy.cpus.map_or(MAX_CPU_COUNT, |it| it.ceil() as u32), self.memory() >> 20);
        if asked.cpu_count > Some(cores) {
            return Err(Error::forbidden(format!(
                "the operator allows a cpuCount of at most {cores} (--cpus)"
            )));
        }
        if asked.memory_mb > Some(memory) {
            return Err(Error::forbidden(format!(
                "the operator allows a memoryMB of at most {memory} (--memory)"
            )));
        }
        Ok(())
    }

    /// What a sandbox gets that has `asked` for something and otherwise wants `default`. Only the first can be refused.
    pub fn grant(&self, asked: Size, default: Size) -> Result<Size> {
        self.check_size(asked)?;
        Ok(Size {
            cpu_count: enforceable("cpu", asked.cpu_count, default.cpu_count)?,
            memory_mb: enforceable("memory", asked.memory_mb, default.memory_mb)?,
        })
    }

    /// In bytes.
    pub fn memory(&self) -> u64 {
        self.policy.memory.unwrap_or_else(default_memory)
    }

    /// The policy for a sandbox of this size. The ceiling may be lower than when the size was granted.
    pub fn policy_for(&self, Size { cpu_count, memory_mb }: Size) -> Policy {
        let memory = memory_mb.map(|it| it.saturating_mul(1 << 20).min(self.memory()));
        let cpus = cpu_count.map(|it| f64::from(it).min(self.policy.cpus.unwrap_or(f64::MAX)));
        Policy {
            memory: memory.or(self.policy.memory),
            cpus: cpus.or(self.policy.cpus),
            ..self.policy.clone()
        }
    }
}

fn enforceable<T>(controller: &str, asked: Option<T>, default: Option<T>) -> Result<Option<T>> {
    match (asked.is_some(), asked.or(default).filter(|_| Cgroup::can_have(controller))) {
        (true, None) => {
            Err(Error::bad_request(format!("this server has no cgroup with which to limit {controller}")))
        }
        (_, limit) => Ok(limit),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_stays_within_its_registry() {
        for (pattern, name, is_covered) in [
            ("*", "10.0.0.1:5000/a", true),
            ("docker.io/*", "python:3.12", true),
            ("docker.io/*", "localhost:5000/a", false),
            ("python", "docker.io/library/python:3.12", true),
            ("python:3.*", "python:3.12", true),
            ("python:3.*", "python:2.7", false),
            ("python*", "python.example/a", false),
            ("team/*", "team/a:1", true),
            ("*.example/a", "x.example/a", true),
            ("*.example/a", "other.test/x.example/a", false),
        ] {
            assert_eq!(covers(pattern, &Reference::parse(name).unwrap()), is_covered, "{pattern} {name}");
        }
    }
}
