//! From a bundle to a plan.

use super::network;
use super::spec::{self, Spec};
use crate::cli::Global;
use crate::host;
use crate::plan::{Plan, TerminalUse};
use abi::capability::Caps;
use anyhow::{Context, Result, bail, ensure};
use gofer::net::Policy;
use sentry::config::{CapabilityConfig, KernelConfig, LimitConfig, ProcessConfig};
use std::path::Path;

/// In the order of their numbers.
const LIMITS: [&str; 16] = [
    "CPU",
    "FSIZE",
    "DATA",
    "STACK",
    "CORE",
    "RSS",
    "NPROC",
    "NOFILE",
    "MEMLOCK",
    "AS",
    "LOCKS",
    "SIGPENDING",
    "MSGQUEUE",
    "NICE",
    "RTPRIO",
    "RTTIME",
];

pub fn plan_bundle(global: &Global, bundle: &Path, policy: Option<Policy>) -> Result<Plan> {
    let path = bundle.join("config.json");
    translate(global, bundle, Spec::load(&path)?, policy).with_context(|| path.display().to_string())
}

fn translate(global: &Global, bundle: &Path, spec: Spec, policy: Option<Policy>) -> Result<Plan> {
    let mut others = spec.linux.namespaces.iter().filter(|namespace| namespace.r#type != network::NAMESPACE);
    if let Some(namespace) = others.find(|namespace| !namespace.path.is_empty()) {
        bail!("joining the {} namespace {} is not supported", namespace.r#type, namespace.path);
    }
    let network = Some(network::plan(bundle, &spec, policy)?);
    let (exports, mounts) = super::mounts::plan(bundle, &spec)?;
    let kernel = KernelConfig {
        hostname: spec.hostname.unwrap_or_else(|| "cloison".into()),
        mounts,
        masked_paths: bytes(spec.linux.masked_paths),
        read_only_paths: bytes(spec.linux.readonly_paths),
        memory_bytes: host::memory_bytes(),
        strace: global.strace,
    };
    let terminal = if spec.process.terminal { TerminalUse::Always } else { TerminalUse::Never };
    Ok(Plan {
        backend: global.backend(),
        exports,
        network,
        kernel,
        process: process(spec.process)?,
        terminal,
        limits: Default::default(),
    })
}

fn bytes(strings: Vec<String>) -> Vec<Vec<u8>> {
    strings.into_iter().map(String::into_bytes).collect()
}

fn process(process: spec::Process) -> Result<ProcessConfig> {
    ensure!(!process.args.is_empty(), "process.args is empty");
    ensure!(process.cwd.starts_with('/'), "process.cwd must be an absolute path");
    ensure!(
        !process.args.iter().chain(&process.env).any(|text| text.contains('\0')),
        "process.args or env has a NUL"
    );
    let sets = &process.capabilities;
    Ok(ProcessConfig {
        capabilities: CapabilityConfig {
            bounding: capabilities(&sets.bounding),
            effective: capabilities(&sets.effective),
            permitted: capabilities(&sets.permitted),
            inheritable: capabilities(&sets.inheritable),
            ambient: capabilities(&sets.ambient),
        },
        arguments: bytes(process.args),
        environment: bytes(process.env),
        directory: process.cwd.into_bytes(),
        uid: process.user.uid,
        gid: process.user.gid,
        groups: process.user.additional_gids,
        no_new_privileges: process.no_new_privileges,
        umask: process.user.umask.unwrap_or(0o022) & 0o777,
        limits: [Ok(inherited_file_limit())]
            .into_iter()
            .chain(process.rlimits.iter().map(limit))
            .collect::<Result<_>>()?,
        is_init: true,
    })
}

/// The specification asks for a warning, not a failure, on a capability that the kernel lacks.
fn capabilities(names: &[String]) -> u64 {
    let known = names.iter().filter_map(|name| {
        let capability = name.strip_prefix("CAP_").and_then(Caps::from_name);
        if capability.is_none() {
            log::warn!("ignoring the unknown capability {name}");
        }
        capability
    });
    known.collect::<Caps>().bits()
}

/// As under other runtimes, it is the caller's unless the bundle sets it.
fn inherited_file_limit() -> LimitConfig {
    let own = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let [soft, hard] = [own.current, own.maximum].map(|limit| limit.unwrap_or(u64::MAX).min(1 << 20));
    LimitConfig { resource: abi::resource::Resource::OpenFiles as u32, soft, hard }
}

fn limit(limit: &spec::Rlimit) -> Result<LimitConfig> {
    let name = &limit.r#type;
    let resource = LIMITS.iter().position(|known| name.strip_prefix("RLIMIT_") == Some(known));
    ensure!(limit.soft <= limit.hard, "the soft {name} is above the hard one");
    let resource = resource.with_context(|| format!("unknown limit {name}"))? as u32;
    Ok(LimitConfig { resource, soft: limit.soft, hard: limit.hard })
}
