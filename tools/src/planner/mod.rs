//! Turns a `Policy` into the `Plan` of a sandbox: its mounts, user, environment, network, audit log and review.

mod environment;
pub mod fork;
mod git;
mod image;
mod network;
mod restore;
mod root;
mod tree;
pub mod trust;
mod user;

use crate::container::StateRoot;
use crate::image::Store;
use crate::plan::{Limits, Plan, RestorePlan, SavePlan, SentryOptions, Supervision, TerminalUse, path_bytes};
use crate::policy::{Policy, rules, values::Name};
use crate::review::{self, Review};
use crate::snapshot::{self, Snapshot};
use crate::{audit, host};
use abi::capability::Caps;
use anyhow::{Context, Error, Result, ensure};
use environment::{Environment, INHERITED_VARIABLES};
use image::OpenImage;
use root::HostRoot;
use sentry::config::{CapabilityConfig, KernelConfig, ProcessConfig};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use user::User;

const HOSTNAME: &str = "cloison";

/// Without a `command` the sandbox has no first process. An empty one stands for the image's own, if there is one.
///
/// If the policy asks for a review, this opens and locks it. Keep it for as long as the sandbox runs.
pub fn plan(
    policy: &Policy,
    command: Option<&[OsString]>,
    options: SentryOptions,
    root: &StateRoot,
) -> Result<(Plan, Option<Review>)> {
    plan_with(policy, command, None, options, root)
}

/// Like `plan`, for a sandbox that starts from a snapshot. With an empty `command` the saved first process goes on with
/// the caller's streams, and with none it goes on without them. The snapshot of a fork has no `name`.
pub fn plan_restore(
    given: &Policy,
    command: Option<&[OsString]>,
    (mut snapshot, name): (Snapshot, Option<&Name>),
    options: SentryOptions,
    root: &StateRoot,
) -> Result<(Plan, Option<Review>)> {
    let (manifest, refused) = (&snapshot.manifest, "cannot restore the snapshot");
    let entrypoint = given.entrypoint.iter().filter(|it| !it.is_empty()).map(OsString::from);
    let arguments = Vec::from_iter(entrypoint.chain(command.unwrap_or_default().iter().cloned()));
    let resumes_first_process = arguments.is_empty() && manifest.has_first_process;
    ensure!(
        resumes_first_process || !arguments.is_empty() || given.detach || command.is_none(),
        "the snapshot has no first process: give a command, or --detach"
    );
    given.validate()?;
    let policy = restore::inherit(given, manifest).context(refused)?;
    policy.validate().context("it is damaged").context(refused)?;
    let image = restore::image(given, &manifest.settings).context(refused)?;
    snapshot.make_executable()?;
    let restored = Restored { snapshot: &snapshot, image, given };
    let (mut plan, review) = plan_with(&policy, Some(&arguments), Some(restored), options, root)?;
    plan.supervision.outlives_first_process = policy.detach || command.is_none();
    restore::warn_of_absent(&snapshot.manifest, &plan);
    if let Some(audit) = &mut plan.audit {
        audit.start_record["restored_from"] = snapshot.manifest.describe(name.map(|name| &*name.0));
    }
    plan.restore = Some(RestorePlan { snapshot, resumes_first_process, has_null_streams: command.is_none() });
    Ok((plan, review))
}

struct Restored<'a> {
    snapshot: &'a Snapshot,
    image: Option<OpenImage>,
    /// The policy before it inherited anything.
    given: &'a Policy,
}

fn plan_with(
    policy: &Policy,
    command: Option<&[OsString]>,
    restored: Option<Restored<'_>>,
    options: SentryOptions,
    root: &StateRoot,
) -> Result<(Plan, Option<Review>)> {
    policy.validate()?;
    policy.check_combinations()?;
    for name in policy.secret.iter().map(|secret| &*secret.name) {
        let is_passed =
            policy.env.iter().any(|variable| variable.name == name) || INHERITED_VARIABLES.contains(&name);
        ensure!(!is_passed, "{name} cannot be both a secret and a plain variable");
    }
    let workspace = (!policy.no_workspace).then(|| policy.find_workspace()).transpose()?;
    let (workspace, name) = (workspace.as_deref(), policy.name.as_ref().map(|name| name.0.as_str()));
    let snapshot = restored.as_ref().map(|restored| restored.snapshot);
    let mut plan = base_plan(options, policy, workspace, command, restored)?;
    for root in root.candidates() {
        // A container's state file names hooks that the host runs, so no guest may write one.
        plan.exports.hide_path(&root, "cloison keeps the state of sandboxes there")?;
    }
    if let Ok(store) = Store::directory() {
        plan.exports.hide_path(&rules::resolved(&store), "cloison keeps its images there")?;
    }
    if let Ok(store) = snapshot::Store::directory() {
        plan.exports.hide_path(&rules::resolved(&store), "cloison keeps its snapshots there")?;
    }
    if let Some(directory) = host::serve_directory() {
        plan.exports.hide_path(&rules::resolved(&directory), "cloison serve keeps its key there")?;
    }
    // Only a sandbox with a name can be saved.
    if name.is_some() {
        plan.save = restore::save_plan(policy, workspace, &plan)?;
    }
    plan.audit = audit::plan(policy, name, workspace, &mut plan.exports)?;
    if let Some((audit, image)) = plan.audit.as_mut().zip(plan.image.as_ref()) {
        audit.start_record["image"] =
            serde_json::json!({"name": policy.image, "digest": image.digest, "id": image.id});
    }
    plan.exports.report_changes |= name.is_some();
    let saved = snapshot.and_then(|Snapshot { review, manifest, .. }| {
        Some(review::snapshot::Saved { file: review.as_ref()?, is_imported: manifest.is_imported })
    });
    let review =
        workspace.filter(|_| policy.review).map(|it| review::begin(policy, it, saved, &mut plan.exports));
    let review = review.transpose()?;
    plan.save.review = review.as_ref().map(|review| review.directory.clone());
    Ok((plan, review))
}

fn base_plan(
    options: SentryOptions,
    policy: &Policy,
    workspace: Option<&Path>,
    command: Option<&[OsString]>,
    restored: Option<Restored<'_>>,
) -> Result<Plan> {
    let saved = restored.as_ref().map(|restored| &restored.snapshot.manifest.settings);
    let inherits_user = restored.as_ref().is_some_and(|restored| restored.given.user.is_none());
    let image = match restored {
        Some(restored) => restored.image,
        None => policy.image.as_deref().map(|source| OpenImage::get(source, policy)).transpose()?,
    };
    let arguments = match (&image, command) {
        (Some(image), Some(command)) if saved.is_none() => image.arguments(policy, command)?,
        _ => command.unwrap_or_default().to_vec(),
    };
    ensure!(
        policy.detach || command.is_none() || saved.is_some() || !arguments.is_empty(),
        "there is no command to run"
    );
    let network = network::plan(policy, saved.map(|saved| &saved.secrets))?;
    let secret_config = network.as_ref().and_then(|network| network.secret_config.as_ref());
    // A restored sandbox's stores are as its guests have left them.
    let to_install = secret_config.filter(|_| saved.is_none());
    let (mut user, trust_stores) = match &image {
        Some(image) => image.inspect(policy, to_install)?,
        None => {
            let root = HostRoot::new(policy.rootfs.as_deref());
            let stores = to_install.map(|it| trust::system_stores(it, &root)).unwrap_or_default();
            (User::new(policy.user.as_ref(), &root).map_err(Error::msg)?, stores)
        }
    };
    if let Some(saved) = saved.filter(|_| inherits_user) {
        user.groups = saved.groups.clone();
    }
    let toolchains: Vec<_> = policy.with.iter().map(|toolchain| toolchain.find()).collect();
    let repository = workspace.and_then(|workspace| git::find(policy, workspace));
    let (mut exports, mut mounts) =
        tree::plan(policy, workspace, image.as_ref(), &user, &toolchains, repository.as_ref())?;
    git::prepare(workspace, repository.as_ref(), &user, &mut exports, &mut mounts)?;
    secret_config.inspect(|secret_config| trust::install(secret_config, trust_stores, &mut mounts));

    let mut environment = match (saved, &image) {
        (Some(saved), _) => Environment::of_snapshot(&saved.env),
        (None, Some(image)) => Environment::of_image(image.environment(), HOSTNAME),
        (None, None) => Environment::of_caller(&user.home),
    };
    toolchains.iter().for_each(|toolchain| environment.add_toolchain(toolchain, &user.home));
    let earlier = saved.map(|saved| saved.secrets.clone()).unwrap_or_default();
    secret_config
        .inspect(|it| environment.add_secrets(it, it.saved.authorities.len() > earlier.authorities.len()));
    let mut save = SavePlan::default();
    save.settings.secrets = secret_config.map_or(earlier, |secret_config| secret_config.saved.clone());
    if let Some((name, value)) = workspace.and_then(|workspace| git::variable(workspace, repository.as_ref()))
    {
        environment.set(name, value);
    }
    let image_directory = image.as_ref().and_then(OpenImage::directory);
    // The image's own command is written for the image's own directory.
    let runs_own = command.is_some_and(<[_]>::is_empty) && !arguments.is_empty() && policy.workdir.is_none();
    let first_directory = image_directory.as_deref().filter(|_| runs_own).map(path_bytes);
    let directory = [policy.workdir.as_deref(), workspace, image_directory.as_deref()];
    let saved_directory =
        saved.map(|saved| policy.workdir.as_deref().unwrap_or(saved.workdir.as_os_str().as_ref()));
    let directory = saved_directory.or(directory.into_iter().flatten().next());
    let directory = path_bytes(directory.unwrap_or(if image.is_some() { "/".as_ref() } else { &user.home }));
    let kernel = KernelConfig {
        hostname: HOSTNAME.into(),
        mounts,
        memory_bytes: host::memory_bytes(),
        host_has_swap: host::has_swap(),
        strace: options.strace,
        // Docker makes a missing working directory too.
        directories: image.iter().map(|_| directory.clone()).chain(first_directory.clone()).collect(),
        ..Default::default()
    };
    let defaults = process_defaults(user, image.is_some());
    let process = ProcessConfig {
        environment: environment.finish(policy),
        arguments: arguments.into_iter().map(OsString::into_vec).collect(),
        directory,
        umask: saved.map_or(defaults.umask, |saved| saved.umask),
        ..defaults
    };
    Ok(Plan {
        backend: options.backend,
        has_fast_paths: options.has_fast_paths,
        exports,
        network,
        kernel,
        terminal: TerminalUse::AsCaller,
        limits: Limits { memory: policy.memory, cpus: policy.cpus, pids: policy.pids },
        has_default_limits: true,
        supervision: Supervision {
            timeout: policy.lifetime(),
            outlives_first_process: policy.detach || process.arguments.is_empty(),
            has_review: policy.review,
            // With no workspace, the user expects nothing to be kept.
            reports_unsaved: workspace.is_some(),
        },
        process,
        first_directory,
        audit: None,
        restore: None,
        save,
        image: image.map(OpenImage::into_plan),
    })
}

/// A process of the user's, with no command, environment or directory.
fn process_defaults(user: User, has_image: bool) -> ProcessConfig {
    // These are the guest kernel's capabilities, and mean nothing on the host.
    let (all, none) = (Caps::all().bits(), 0);
    let held = if user.uid == 0 { all } else { none };
    let umask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(umask);
    ProcessConfig {
        environment: Vec::new(),
        arguments: Vec::new(),
        directory: Vec::new(),
        uid: user.uid,
        gid: user.gid,
        groups: user.groups,
        capabilities: CapabilityConfig {
            bounding: all,
            effective: held,
            permitted: held,
            inheritable: none,
            ambient: none,
        },
        // An image's programs are written for Docker, where sudo works and the umask is 022.
        // Root has nothing to gain, and the containers that it starts may need sudo too.
        no_new_privileges: !has_image && user.uid != 0,
        umask: if has_image { 0o022 } else { umask.as_raw_mode() },
        limits: Vec::new(),
        program: None,
        oom_score_adjustment: 0,
        is_init: false,
    }
}
