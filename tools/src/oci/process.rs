//! A process object, of config.json or of `exec --process`.

use super::spec::{self, Process};
use crate::plan::{TerminalUse, last_of_each_name};
use abi::capability::Caps;
use anyhow::{Context, Result, bail, ensure};
use client::Bytes;
use client::protocol::{Capabilities, ProcessSpec, Rlimit, WindowSize};
use sentry::config::{CapabilityConfig, LimitConfig, ProcessConfig};
use std::path::Path;

/// Engines send these unasked. They guard files and calls of the host's kernel, which no guest reaches.
const DEFAULT_APPARMOR_PROFILES: [&str; 5] =
    ["unconfined", "docker-default", "cri-containerd.apparmor.d", "containers-default-", "crio-default"];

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

/// Reads the file of `exec --process`. What it leaves out of capabilities and limits is as for the first process.
pub fn load_process(path: &Path) -> Result<(ProcessSpec, (TerminalUse, WindowSize))> {
    let process: Process = spec::load(path, "/process")?;
    let (terminal, has_capabilities) = (terminal(&process), process.capabilities.is_some());
    let config = translate(process).with_context(|| path.display().to_string())?;
    let CapabilityConfig { bounding, effective, permitted, inheritable, ambient } = config.capabilities;
    let rlimits =
        config.limits.iter().map(|&LimitConfig { resource, soft, hard }| Rlimit { resource, soft, hard });
    let spec = ProcessSpec {
        args: config.arguments.into_iter().map(Bytes).collect(),
        env: config.environment.into_iter().map(Bytes).collect(),
        clear_env: true,
        cwd: Some(Bytes(config.directory)),
        uid: Some(config.uid),
        gid: Some(config.gid),
        groups: Some(config.groups),
        capabilities: has_capabilities.then_some(Capabilities {
            bounding,
            effective,
            permitted,
            inheritable,
            ambient,
        }),
        no_new_privileges: config.no_new_privileges,
        umask: Some(config.umask),
        rlimits: rlimits.collect(),
        oom_score_adj: Some(config.oom_score_adjustment),
        ..ProcessSpec::default()
    };
    Ok((spec, terminal))
}

pub fn terminal(process: &Process) -> (TerminalUse, WindowSize) {
    let size = WindowSize { rows: process.console_size.height, columns: process.console_size.width };
    (if process.terminal { TerminalUse::Always } else { TerminalUse::Never }, size)
}

pub fn bytes(strings: Vec<String>) -> Vec<Vec<u8>> {
    strings.into_iter().map(String::into_bytes).collect()
}

pub fn translate(process: Process) -> Result<ProcessConfig> {
    ensure!(!process.args.is_empty(), "process.args is empty");
    ensure!(process.cwd.starts_with('/'), "process.cwd must be an absolute path");
    ensure!(
        !process.args.iter().chain(&process.env).any(|text| text.contains('\0')),
        "process.args or env has a NUL"
    );
    let mut kinds = std::collections::HashSet::new();
    if let Some(again) = process.rlimits.iter().find(|limit| !kinds.insert(&limit.r#type)) {
        bail!("process.rlimits lists {} twice", again.r#type);
    }
    let oom_score_adjustment = process.oom_score_adj.unwrap_or(0);
    ensure!((-1000..=1000).contains(&oom_score_adjustment), "process.oomScoreAdj must be from -1000 to 1000");
    let profile = &process.apparmor_profile;
    ensure!(
        profile.is_empty() || DEFAULT_APPARMOR_PROFILES.iter().any(|name| profile.starts_with(name)),
        "process.apparmorProfile {profile} is not supported"
    );
    let sets = process.capabilities.unwrap_or_default();
    Ok(ProcessConfig {
        capabilities: CapabilityConfig {
            bounding: capabilities(&sets.bounding),
            effective: capabilities(&sets.effective),
            permitted: capabilities(&sets.permitted),
            inheritable: capabilities(&sets.inheritable),
            ambient: capabilities(&sets.ambient),
        },
        program: None,
        arguments: bytes(process.args),
        environment: last_of_each_name(bytes(process.env)),
        directory: process.cwd.into_bytes(),
        uid: process.user.uid,
        gid: process.user.gid,
        groups: process.user.additional_gids,
        no_new_privileges: process.no_new_privileges,
        umask: process.user.umask.unwrap_or(0o022) & 0o777,
        limits: process.rlimits.iter().map(limit).collect::<Result<_>>()?,
        oom_score_adjustment,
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
pub fn inherited_file_limit() -> LimitConfig {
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
