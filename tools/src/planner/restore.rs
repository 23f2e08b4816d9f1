//! What a sandbox takes from the snapshot that it is restored from, and what its own snapshots will say of it.
//!
//! A manifest may be a stranger's. It can name an image of the store and lower a limit, and has no other say in the policy.

use super::image::OpenImage;
use super::tree;
use crate::image::{Digest, Image, Store};
use crate::plan::{Plan, SavePlan, path_bytes};
use crate::policy::user::{Id, UserSpec};
use crate::policy::values::Share as SharedPath;
use crate::policy::{Policy, rules};
use crate::snapshot::Manifest;
use crate::snapshot::manifest::{Root, Settings, Share, ShareFlag};
use crate::supervisor;
use crate::text::shell_quote;
use anyhow::{Context, Result, bail, ensure};
use client::Bytes;
use sentry::config::MountSource;
use std::path::Path;

/// The caller's policy, with what it leaves open taken from the snapshot.
pub fn inherit(policy: &Policy, manifest: &Manifest) -> Result<Policy> {
    let (mut policy, saved) = (policy.clone(), &manifest.settings);
    match &saved.root {
        Root::Bundle => bail!("it is of an OCI container, which `cloison restore` restores"),
        Root::Host => ensure!(
            policy.image.is_none() && policy.rootfs.is_none(),
            "it has the host's system directories, so it takes neither --image nor --rootfs"
        ),
        Root::Rootfs(path) => {
            ensure!(
                policy.rootfs.is_some(),
                "it needs its root directory: add --rootfs {}",
                shell_quote(&path.0)
            )
        }
        Root::Image { name, .. } => _ = policy.image.get_or_insert_with(|| name.clone()),
    }
    policy.no_workspace |= policy.workspace.is_none();
    let workspace = saved.shares.iter().find(|share| share.flag == ShareFlag::Workspace);
    if let Some(Share { target, .. }) = workspace.filter(|_| manifest.review.is_some()) {
        let given = (!policy.no_workspace).then(|| policy.find_workspace()).transpose()?;
        let is_same = given.is_some_and(|given| given == target.as_os_str());
        ensure!(
            policy.review == is_same,
            "it has a review of its workspace, so it takes --workspace {} and --review together",
            shell_quote(&target.0)
        );
    }
    ensure!(!policy.review || !policy.no_workspace, "--review needs --workspace");
    policy.user.get_or_insert(UserSpec { user: Id::Number(saved.uid), group: Some(Id::Number(saved.gid)) });
    policy.memory = policy.memory.or(saved.memory.filter(|bytes| *bytes <= supervisor::default_memory()));
    policy.pids = policy.pids.or(saved.pids.filter(|count| *count <= supervisor::default_pids_limit()));
    policy.cpus = policy.cpus.or(saved.cpus);
    Ok(policy)
}

/// The snapshot's image. Only a source that the caller has `given` is pulled or imported.
pub fn image(given: &Policy, saved: &Settings) -> Result<Option<OpenImage>> {
    let Root::Image { name, id, .. } = &saved.root else { return Ok(None) };
    let (id, store) = (Digest::try_from(id.clone()).context("it is damaged: its image")?, Store::open()?);
    let image: Image = match &given.image {
        Some(source) => store.get(source, crate::image::Pull::Missing)?,
        None => store.image(&id)?.with_context(|| {
            format!("it needs the image {name} ({id}), which is not in the store: pull or load that first")
        })?,
    };
    ensure!(image.id == id, "it needs the image {name} ({id}), and --image names {}", image.id);
    let mut image = OpenImage::new(image, given)?;
    if given.disk.is_none() {
        image.disk_bytes = image.disk_bytes.min(saved.disk.unwrap_or(u64::MAX));
    }
    Ok(Some(image))
}

fn shares(policy: &Policy, workspace: Option<&Path>) -> Result<Vec<Share>> {
    let mut shares = Vec::from_iter(workspace.map(|path| Share {
        flag: ShareFlag::Workspace,
        value: path.into(),
        target: path.into(),
    }));
    for (share, is_writable) in policy.shares() {
        let ((source, target), flag) =
            (tree::locate(share)?, if is_writable { ShareFlag::Rw } else { ShareFlag::Ro });
        let parts = [path_bytes(&source), path_bytes(&target)];
        let value = Bytes(parts[..if source == target { 1 } else { 2 }].join(&b':'));
        shares.push(Share { flag, value, target: target.into() });
    }
    for toolchain in &policy.with {
        let share =
            |path| Share { flag: ShareFlag::With, value: toolchain.name().into(), target: Bytes::from(path) };
        shares.extend(toolchain.find().paths.into_iter().next().map(share));
    }
    Ok(shares)
}

/// The same policy, for a process in another directory.
fn with_absolute_paths(policy: &Policy, workspace: Option<&Path>) -> Result<Policy> {
    let locate = |shares: &[SharedPath]| {
        let located = shares.iter().map(tree::locate);
        located
            .map(|it| it.map(|(source, target)| SharedPath { source, target: Some(target) }))
            .collect::<Result<_>>()
    };
    Ok(Policy {
        workspace: workspace.map(Into::into),
        ro: locate(&policy.ro)?,
        rw: locate(&policy.rw)?,
        rootfs: policy.rootfs.as_deref().map(rules::resolved),
        audit: policy.audit.as_deref().map(std::path::absolute).transpose()?,
        ..policy.clone()
    })
}

/// What a save of the sandbox needs to know, but for its review.
pub fn save_plan(policy: &Policy, workspace: Option<&Path>, plan: &Plan) -> Result<SavePlan> {
    let root = match (&plan.image, &policy.rootfs) {
        (Some(image), _) => Root::Image {
            name: policy.image.clone().unwrap_or_default(),
            id: image.id.clone(),
            digest: image.digest.clone(),
        },
        (None, Some(path)) => Root::Rootfs(rules::resolved(path).into()),
        (None, None) => Root::Host,
    };
    let disk = plan.kernel.mounts.iter().find_map(|mount| match mount.source {
        MountSource::Image { disk_bytes } => Some(disk_bytes),
        _ => None,
    });
    let settings = Settings {
        root,
        memory: policy.memory,
        cpus: policy.cpus,
        pids: policy.pids,
        disk,
        shares: shares(policy, workspace)?,
        secrets: plan.save.settings.secrets.clone(),
        ..SavePlan::of_process(&plan.process).settings
    };
    Ok(SavePlan { settings, policy: Some(with_absolute_paths(policy, workspace)?), review: None })
}

/// Tells the user of the host's files that the snapshot had and the plan lacks.
pub fn warn_of_absent(manifest: &Manifest, plan: &Plan) {
    let is_absent = |share: &&Share| {
        !plan.kernel.mounts.iter().any(|mount| {
            mount.target == share.target.0
                && matches!(mount.source, MountSource::Host(_) | MountSource::ThrowAway(_))
        })
    };
    let describe = |Share { flag, value, target }: &Share| {
        let (flag, more) = match flag {
            ShareFlag::Workspace => ("workspace", if manifest.review.is_some() { " --review" } else { "" }),
            ShareFlag::Ro => ("ro", ""),
            ShareFlag::Rw => ("rw", ""),
            ShareFlag::With => ("with", ""),
        };
        format!("{} (--{flag} {}{more})", target.as_os_str().display(), shell_quote(&value.0))
    };
    let absent = Vec::from_iter(manifest.settings.shares.iter().filter(is_absent).map(describe));
    if !absent.is_empty() {
        log::warn!("a snapshot shares no host files, so these are absent: {}", absent.join(", "));
    }
}
