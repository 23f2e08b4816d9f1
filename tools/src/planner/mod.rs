//! Turns a `Policy` into the `Plan` of a sandbox: its mounts, user, environment, network, audit log and review.

mod git;
mod network;
mod tree;
mod trust;
mod user;

use crate::container::StateRoot;
use crate::plan::{Limits, Plan, SentryOptions, Supervision, TerminalUse, path_bytes};
use crate::policy::{Policy, toolchain::Installation, values::Variable};
use crate::review::{self, Review};
use crate::{audit, host};
use abi::capability::Caps;
use anyhow::{Result, ensure};
use gofer::net::SecretConfig;
use sentry::config::{CapabilityConfig, KernelConfig, ProcessConfig};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use user::User;

const HOSTNAME: &str = "cloison";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The variables that a guest inherits. Each is read by name, so that the rest of the environment is never copied to
/// the heap that the Sentry inherits.
const INHERITED_VARIABLES: [&str; 18] = [
    "PATH",
    "TERM",
    "TZ",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_ADDRESS",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
];

/// With an empty `command`, the sandbox has no first process.
///
/// If the policy asks for a review, this opens and locks it. Keep it for as long as the sandbox runs.
pub fn plan(
    policy: &Policy,
    command: &[OsString],
    options: SentryOptions,
    root: &StateRoot,
) -> Result<(Plan, Option<Review>)> {
    policy.validate()?;
    ensure!(policy.review || policy.scope.is_empty(), "--scope needs --review");
    ensure!(!policy.detach || policy.name.is_some(), "--detach needs --name");
    for name in policy.secret.iter().map(|secret| &*secret.name) {
        let is_passed =
            policy.env.iter().any(|variable| variable.name == name) || INHERITED_VARIABLES.contains(&name);
        ensure!(!is_passed, "{name} cannot be both a secret and a plain variable");
    }
    let workspace = policy.find_workspace()?;
    let name = policy.name.as_ref().map(|name| name.0.as_str());
    let mut plan = base_plan(options, policy, &workspace, command)?;
    for root in root.candidates() {
        // A container's state file names hooks that the host runs, so no guest may write one.
        plan.exports.hide_path(&root, "cloison keeps the state of sandboxes there")?;
    }
    plan.audit = audit::plan(policy, name, Some(&workspace), &mut plan.exports)?;
    plan.exports.report_changes |= name.is_some();
    let review = policy.review.then(|| review::begin(policy, &workspace, &mut plan.exports)).transpose()?;
    Ok((plan, review))
}

fn base_plan(
    options: SentryOptions,
    policy: &Policy,
    workspace: &Path,
    command: &[OsString],
) -> Result<Plan> {
    let user = User::new(policy.user, policy.rootfs.as_deref());
    let toolchains: Vec<_> = policy.with.iter().map(|toolchain| toolchain.find()).collect();
    let repository = git::find(policy, workspace);
    let (mut exports, mut mounts) = tree::plan(policy, workspace, &user, &toolchains, repository.as_ref())?;
    git::prepare(workspace, repository.as_ref(), &user, &mut exports, &mut mounts)?;
    let network = network::plan(policy)?;
    let secret_config = network.as_ref().and_then(|network| network.secret_config.as_ref());
    secret_config
        .inspect(|secret_config| trust::install(secret_config, policy.rootfs.as_deref(), &mut mounts));
    let kernel = KernelConfig {
        hostname: HOSTNAME.into(),
        mounts,
        masked_paths: Vec::new(),
        read_only_paths: Vec::new(),
        memory_bytes: host::memory_bytes(),
        host_has_swap: host::has_swap(),
        strace: options.strace,
        ..Default::default()
    };
    // These are the guest kernel's capabilities, and mean nothing on the host.
    let (all, none) = (Caps::all().bits(), 0);
    let held = if user.uid == 0 { all } else { none };
    let umask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(umask);
    let process = ProcessConfig {
        environment: environment(
            policy,
            &user.home,
            &toolchains,
            secret_config,
            git::variable(workspace, repository.as_ref()),
        ),
        arguments: command.iter().cloned().map(OsString::into_vec).collect(),
        directory: path_bytes(workspace),
        uid: user.uid,
        gid: user.gid,
        groups: Vec::new(),
        capabilities: CapabilityConfig {
            bounding: all,
            effective: held,
            permitted: held,
            inheritable: none,
            ambient: none,
        },
        no_new_privileges: true,
        umask: umask.as_raw_mode(),
        limits: Vec::new(),
        program: None,
        oom_score_adjustment: 0,
        is_init: false,
    };
    Ok(Plan {
        backend: options.backend,
        has_fast_paths: options.has_fast_paths,
        exports,
        network,
        kernel,
        process,
        terminal: TerminalUse::AsCaller,
        limits: Limits { memory: policy.memory, cpus: policy.cpus, pids: policy.pids },
        has_default_limits: true,
        supervision: Supervision {
            timeout: policy.lifetime(),
            outlives_first_process: policy.detach || command.is_empty(),
            has_review: policy.review,
            reports_unsaved: true,
        },
        audit: None,
    })
}

fn environment(
    policy: &Policy,
    home: &Path,
    toolchains: &[Installation],
    secret_config: Option<&SecretConfig>,
    for_git: Option<(&str, &str)>,
) -> Vec<Vec<u8>> {
    let mut variables = BTreeMap::<&OsStr, OsString>::new();
    variables.extend([("PATH".as_ref(), DEFAULT_PATH.into()), ("HOME".as_ref(), home.into())]);
    let inherit = |name| Some((name, std::env::var_os(name)?));
    variables.extend(INHERITED_VARIABLES.map(OsStr::new).into_iter().filter_map(inherit));
    for toolchain in toolchains {
        let elsewhere =
            toolchain.default_directories.iter().filter(|(_, place)| !Path::new(place).starts_with(home));
        variables.extend(
            toolchain.variables.iter().chain(elsewhere).map(|(name, value)| (name.as_ref(), value.clone())),
        );
        let search_path = variables.entry("PATH".as_ref()).or_default();
        for directory in
            toolchain.paths.iter().filter(|path| path.ends_with("bin") || path.ends_with("shims"))
        {
            if !std::env::split_paths(search_path).any(|known| known == *directory) {
                search_path.extend([":".as_ref(), directory.as_os_str()]);
            }
        }
    }
    if let Some(secret_config) = secret_config {
        let pairs = secret_config.placeholders().chain(trust::VARIABLES.map(|name| (name, trust::BUNDLE)));
        variables.extend(pairs.map(|(name, value)| (name.as_ref(), value.into())));
    }
    variables.extend(for_git.map(|(name, value)| (name.as_ref(), value.into())));
    for Variable { name, value } in &policy.env {
        variables.extend(value.clone().map(|value| (&**name, value)).or_else(|| inherit(name)));
    }
    variables.into_iter().map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat()).collect()
}
