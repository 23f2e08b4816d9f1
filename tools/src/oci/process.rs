//! A process object, of config.json or of `exec --process`.

use super::labels;
use super::spec::{self, Process};
use crate::plan::{TerminalUse, last_of_each_name, path_bytes};
use abi::capability::Caps;
use anyhow::{Context, Result, ensure};
use client::Bytes;
use client::protocol::{Capabilities, ProcessSpec, Rlimit, WindowSize};
use oci_spec::runtime::{LinuxCapabilities, PosixRlimit, PosixRlimitType};
use sentry::config::{CapabilityConfig, LimitConfig, ProcessConfig};
use std::path::Path;

/// Reads the file of `exec --process`. What it leaves out of capabilities and limits is as for the first process.
pub fn load_process(path: &Path) -> Result<(ProcessSpec, (TerminalUse, WindowSize))> {
    let process = spec::load_process(path)?;
    let (terminal, has_capabilities) = (terminal(&process), process.capabilities.is_some());
    let config = translate(&process).with_context(|| path.display().to_string())?;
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
    let size = process.console_size.unwrap_or_default();
    let [rows, columns] = [size.height(), size.width()].map(|length| length.try_into().unwrap_or(u16::MAX));
    (
        if process.terminal == Some(true) { TerminalUse::Always } else { TerminalUse::Never },
        WindowSize { rows, columns },
    )
}

pub fn bytes(strings: &Option<Vec<String>>) -> Vec<Vec<u8>> {
    strings.iter().flatten().map(|string| string.as_bytes().into()).collect()
}

pub fn translate(process: &Process) -> Result<ProcessConfig> {
    let (arguments, environment) = (bytes(&process.args), bytes(&process.env));
    ensure!(!arguments.is_empty(), "process.args is empty");
    ensure!(process.cwd.is_absolute(), "process.cwd must be an absolute path");
    ensure!(
        !arguments.iter().chain(&environment).any(|text| text.contains(&0)),
        "process.args or env has a NUL"
    );
    let rlimits = process.rlimits.as_deref().unwrap_or_default();
    for (index, limit) in rlimits.iter().enumerate() {
        ensure!(
            rlimits[..index].iter().all(|other| other.typ() != limit.typ()),
            "process.rlimits lists {} twice",
            limit.typ()
        );
    }
    let oom_score_adjustment = process.oom_score_adj.unwrap_or(0);
    ensure!((-1000..=1000).contains(&oom_score_adjustment), "process.oomScoreAdj must be from -1000 to 1000");
    labels::check_profile(process.apparmor_profile.as_deref().unwrap_or_default())?;
    labels::enforced(process.selinux_label.as_deref())?;
    let (user, mut environment) = (&process.user, last_of_each_name(environment));
    // As under runc, an empty one is replaced with the user's.
    environment.retain(|entry| entry != b"HOME=");
    Ok(ProcessConfig {
        capabilities: process.capabilities.as_ref().map(capabilities).unwrap_or_default(),
        program: None,
        arguments,
        environment,
        directory: path_bytes(&process.cwd),
        uid: user.uid(),
        gid: user.gid(),
        groups: user.additional_gids().clone().unwrap_or_default(),
        no_new_privileges: process.no_new_privileges.unwrap_or(false),
        umask: user.umask().unwrap_or(0o022) & 0o777,
        limits: rlimits.iter().map(limit).collect::<Result<_>>()?,
        oom_score_adjustment,
        is_init: true,
    })
}

fn capabilities(sets: &LinuxCapabilities) -> CapabilityConfig {
    let [bounding, effective, permitted, inheritable, ambient] =
        [sets.bounding(), sets.effective(), sets.permitted(), sets.inheritable(), sets.ambient()].map(
            |set| {
                set.iter()
                    .flatten()
                    .filter_map(|it| Caps::from_name(&it.to_string()))
                    .collect::<Caps>()
                    .bits()
            },
        );
    CapabilityConfig { bounding, effective, permitted, inheritable, ambient }
}

/// The caller's `RLIMIT_NOFILE`, which a container inherits unless its bundle sets one, as under other runtimes.
pub fn inherited_file_limit() -> LimitConfig {
    let own = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let [soft, hard] = [own.current, own.maximum].map(|limit| limit.unwrap_or(u64::MAX).min(1 << 20));
    LimitConfig { resource: abi::resource::Resource::OpenFiles as u32, soft, hard }
}

fn limit(limit: &PosixRlimit) -> Result<LimitConfig> {
    use PosixRlimitType::*;
    ensure!(limit.soft() <= limit.hard(), "the soft {} is above the hard one", limit.typ());
    let resource = match limit.typ() {
        RlimitCpu => libc::RLIMIT_CPU,
        RlimitFsize => libc::RLIMIT_FSIZE,
        RlimitData => libc::RLIMIT_DATA,
        RlimitStack => libc::RLIMIT_STACK,
        RlimitCore => libc::RLIMIT_CORE,
        RlimitRss => libc::RLIMIT_RSS,
        RlimitNproc => libc::RLIMIT_NPROC,
        RlimitNofile => libc::RLIMIT_NOFILE,
        RlimitMemlock => libc::RLIMIT_MEMLOCK,
        RlimitAs => libc::RLIMIT_AS,
        RlimitLocks => libc::RLIMIT_LOCKS,
        RlimitSigpending => libc::RLIMIT_SIGPENDING,
        RlimitMsgqueue => libc::RLIMIT_MSGQUEUE,
        RlimitNice => libc::RLIMIT_NICE,
        RlimitRtprio => libc::RLIMIT_RTPRIO,
        RlimitRttime => libc::RLIMIT_RTTIME,
    };
    Ok(LimitConfig { resource, soft: limit.soft(), hard: limit.hard() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oci_spec_has_every_capability_under_our_name() {
        let names: Vec<_> = Caps::all().iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
        let sets = capabilities(&serde_json::from_value(serde_json::json!({"bounding": names})).unwrap());
        assert_eq!((sets.bounding, sets.effective), (Caps::all().bits(), 0));
    }
}
