//! From a bundle to a container that is ready to launch.

use super::spec::Config;
use super::{Options, mounts, namespaces, network, pod, policy, process, seccomp};
use crate::cgroup::Placement;
use crate::container::{Launch, OomScore, Origin};
use crate::host;
use crate::plan::{Plan, SavePlan};
use anyhow::{Context, Result, ensure};
use gofer::net::{Policy, Reach};
use oci_spec::runtime::LinuxPersonalityDomain;
use sentry::config::KernelConfig;
use std::path::Path;

/// The devices that the Sentry provides, which a bundle may list too.
const STANDARD_DEVICES: [(&str, i64, i64); 7] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
    ("/dev/ptmx", 5, 2),
];

/// `narrowed` is the network policy from `--allow-host` and `--network`, if they were given.
pub fn load_bundle(
    options: &Options,
    id: &str,
    bundle: &Path,
    mut narrowed: Option<Policy>,
) -> Result<Launch> {
    let path = bundle.join("config.json");
    let config = Config::load(&path)?;
    let named = policy::read(options, &config.annotations())?;
    if let Some(named) = &named {
        ensure!(
            narrowed.is_none(),
            "--allow-host and --network cannot be given to a container that has a policy"
        );
        narrowed = named.egress().or(Some(Policy { reach: Reach::Nothing, rules: Vec::new() }));
    }
    let mut launch =
        translate(options, bundle, &config, narrowed).with_context(|| path.display().to_string())?;
    named.iter().try_for_each(|named| policy::apply(named, id, &mut launch.plan))?;
    Ok(launch)
}

fn check(config: &Config) -> Result<()> {
    let (version, linux) = (&config.spec.oci_version, &config.linux);
    ensure!(version.starts_with("1."), "ociVersion {version:?} is not supported");
    for device in linux.devices().iter().flatten() {
        let numbers = (device.major(), device.minor());
        let is_it = |&(path, major, minor): &(&str, _, _)| {
            device.path() == path && [(major, minor), (0, 0)].contains(&numbers)
        };
        ensure!(
            STANDARD_DEVICES.iter().any(is_it),
            "linux.devices: the host device {} is not supported",
            device.path().display()
        );
    }
    let propagation = linux.rootfs_propagation().as_deref().unwrap_or_default();
    ensure!(!propagation.ends_with("shared"), "linux.rootfsPropagation {propagation} is not supported");
    let personality = linux.personality().as_ref().map_or(LinuxPersonalityDomain::PerLinux, |it| it.domain());
    ensure!(
        personality == LinuxPersonalityDomain::PerLinux,
        "linux.personality {personality} is not supported"
    );
    namespaces::check(config)
}

fn translate(options: &Options, bundle: &Path, config: &Config, policy: Option<Policy>) -> Result<Launch> {
    check(config)?;
    let Config { spec, linux, .. } = config;
    let resources = linux.resources().clone().unwrap_or_default().try_into()?;
    let policy =
        if options.no_network { Some(Policy { reach: Reach::Nothing, rules: Vec::new() }) } else { policy };
    let network = Some(network::plan(bundle, config, policy)?);
    let (exports, mounts) = mounts::plan(bundle, config)?;
    let mut settings = namespaces::ipc_settings(config)?;
    settings.extend(config.sysctls().into_iter().filter(|(name, _)| network::is_sentrys(name)));
    let domain_name = spec.domainname.clone().filter(|name| !name.is_empty());
    settings.extend(domain_name.map(|name| ("kernel.domainname".into(), name)));
    let ((terminal, console_size), is_rank) =
        (process::terminal(&config.process), pod::uid(config).is_some());
    let oom_score = config.process.oom_score_adj.map(|adjustment| OomScore { adjustment, is_rank });
    let mut process = process::translate(&config.process)?;
    process.limits.insert(0, process::inherited_file_limit());
    let filter = linux.seccomp().as_ref().map(seccomp::compile).transpose().context("linux.seccomp")?;
    let kernel = KernelConfig {
        limits: Vec::new(),
        clock_offsets: namespaces::clock_offsets(config).context("linux.timeOffsets")?,
        hostname: namespaces::hostname(config)?,
        mounts,
        masked_paths: process::bytes(linux.masked_paths()),
        read_only_paths: process::bytes(linux.readonly_paths()),
        memory_bytes: host::memory_bytes(),
        host_has_swap: host::has_swap(),
        strace: options.sentry.strace,
        directories: vec![process.directory.clone()],
        settings,
        filter: filter.unwrap_or_default(),
    };
    let placement = match linux.cgroups_path().clone().filter(|path| *path != *"") {
        path if options.systemd_cgroup => {
            Some(Placement::Systemd(path.map_or("::".into(), |path| path.to_string_lossy().into())))
        }
        path => path.map(Placement::Path),
    };
    // The state file keeps hooks in a form of its own, which has the same keys.
    let hooks = spec.hooks.as_ref().map(|hooks| serde_json::from_value(serde_json::json!(hooks)));
    let origin = Origin {
        bundle: bundle.to_string_lossy().into(),
        rootfs: bundle.join(config.root.path()).to_string_lossy().into(),
        annotations: config.annotations(),
        hooks: hooks.transpose().context("hooks")?.unwrap_or_default(),
    };
    let plan = Plan {
        has_default_limits: false,
        backend: options.sentry.backend,
        has_fast_paths: options.sentry.has_fast_paths,
        exports,
        network,
        kernel,
        restore: None,
        save: SavePlan::of_process(&process),
        first_directory: None,
        process,
        terminal,
        limits: Default::default(),
        supervision: Default::default(),
        audit: None,
        image: None,
    };
    Ok(Launch { plan, origin, placement, resources, oom_score, console_size, creator: None })
}
