//! From a bundle to a container that is ready to launch.

use super::spec::{self, Spec};
use super::{Options, mounts, namespaces, network, policy, process};
use crate::cgroup::Placement;
use crate::container::{Launch, Origin};
use crate::host;
use crate::plan::Plan;
use anyhow::{Context, Result, ensure};
use gofer::net::{Policy, Reach};
use sentry::config::KernelConfig;
use std::path::Path;

/// The Sentry's own, which a bundle may list too.
const STANDARD_DEVICES: [(&str, u32, u32); 7] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
    ("/dev/ptmx", 5, 2),
];

/// `narrowed` is the network that flags ask for.
pub fn load_bundle(
    options: &Options,
    id: &str,
    bundle: &Path,
    mut narrowed: Option<Policy>,
) -> Result<Launch> {
    let path = bundle.join("config.json");
    let spec: Spec = spec::load(&path, "")?;
    let named = policy::read(options, &spec.annotations)?;
    if let Some(named) = &named {
        ensure!(
            narrowed.is_none(),
            "--allow-host and --network cannot be given to a container that has a policy"
        );
        narrowed = named.egress().or(Some(Policy { reach: Reach::Nothing, rules: Vec::new() }));
    }
    let mut launch =
        translate(options, bundle, spec, narrowed).with_context(|| path.display().to_string())?;
    named.iter().try_for_each(|named| policy::apply(named, id, &mut launch.plan))?;
    Ok(launch)
}

fn check(spec: &Spec) -> Result<()> {
    ensure!(spec.oci_version.starts_with("1."), "ociVersion {} is not supported", spec.oci_version);
    for spec::Device { path, major, minor } in &spec.linux.devices {
        let is_standard =
            STANDARD_DEVICES.iter().any(|it| *it == (path, major.unwrap_or(it.1), minor.unwrap_or(it.2)));
        ensure!(is_standard, "linux.devices: the host device {path} is not supported");
    }
    let (propagation, personality) = (&spec.linux.rootfs_propagation, &spec.linux.personality.domain);
    ensure!(!propagation.ends_with("shared"), "linux.rootfsPropagation {propagation} is not supported");
    ensure!(matches!(personality.as_str(), "" | "LINUX"), "linux.personality {personality} is not supported");
    namespaces::check(spec)
}

fn translate(options: &Options, bundle: &Path, spec: Spec, policy: Option<Policy>) -> Result<Launch> {
    check(&spec)?;
    let policy =
        if options.no_network { Some(Policy { reach: Reach::Nothing, rules: Vec::new() }) } else { policy };
    let network = Some(network::plan(bundle, &spec, policy)?);
    let (exports, mounts) = mounts::plan(bundle, &spec)?;
    let hostname = namespaces::hostname(&spec)?;
    let linux = spec.linux;
    let mut settings: Vec<_> =
        linux.sysctl.into_iter().filter(|(name, _)| network::is_sentrys(name)).collect();
    settings.extend((!spec.domainname.is_empty()).then(|| ("kernel.domainname".into(), spec.domainname)));
    let ((terminal, console_size), oom_score) =
        (process::terminal(&spec.process), spec.process.oom_score_adj);
    let mut process = process::translate(spec.process)?;
    process.limits.insert(0, process::inherited_file_limit());
    let kernel = KernelConfig {
        limits: Vec::new(),
        hostname,
        mounts,
        masked_paths: process::bytes(linux.masked_paths),
        read_only_paths: process::bytes(linux.readonly_paths),
        memory_bytes: host::memory_bytes(),
        strace: options.sentry.strace,
        directories: vec![process.directory.clone()],
        settings,
        filter: linux.seccomp.compile().context("linux.seccomp")?,
    };
    let placement = match linux.cgroups_path {
        path if options.systemd_cgroup => {
            Some(Placement::Systemd(if path.is_empty() { "::".into() } else { path }))
        }
        path => (!path.is_empty()).then(|| Placement::Path(path.into())),
    };
    let origin = Origin {
        bundle: bundle.to_string_lossy().into(),
        rootfs: bundle.join(spec.root.path).to_string_lossy().into(),
        annotations: spec.annotations,
        hooks: spec.hooks,
    };
    let plan = Plan {
        has_default_limits: false,
        backend: options.sentry.backend,
        has_fast_paths: options.sentry.has_fast_paths,
        exports,
        network,
        kernel,
        process,
        terminal,
        limits: Default::default(),
        supervision: Default::default(),
        audit: None,
    };
    Ok(Launch { plan, origin, placement, resources: linux.resources, oom_score, console_size, creator: None })
}
