//! Plans a sandbox's mounts, and the exports behind them.

use super::image::OpenImage;
use super::user::User;
use crate::git::discover::Repository;
use crate::host::{self, SYSTEM_DIRECTORIES, is_reserved};
use crate::plan::{ExportPlan, Exports, mount, path_bytes, target_of};
use crate::policy::toolchain::{self, Installation};
use crate::policy::values::{Share, goes_up};
use crate::policy::{Policy, rules};
use crate::review;
use abi::file::FileKind;
use anyhow::{Context, Result, bail, ensure};
use gofer::rules::{Effect, PathRule, Pattern};
use sentry::config::{MountConfig, MountSource};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub fn plan(
    policy: &Policy,
    workspace: Option<&Path>,
    image: Option<&OpenImage>,
    user: &User,
    toolchains: &[Installation],
    repository: Option<&Repository>,
) -> Result<(Exports, Vec<MountConfig>)> {
    let mut exports = Exports { report_changes: log::log_enabled!(log::Level::Debug), ..Exports::default() };
    let mut mounts = match (image, &policy.rootfs) {
        (Some(image), _) => vec![mount("/", MountSource::Image { disk_bytes: image.disk_bytes })],
        (None, Some(rootfs)) => {
            let root = exports.add(ExportPlan::new(rules::resolved(rootfs), false, host::caller_as(0, 0)));
            vec![mount("/", MountSource::ThrowAway(root))]
        }
        (None, None) => {
            let system = SYSTEM_DIRECTORIES
                .iter()
                .filter_map(|path| system_directory(path.as_ref(), user, &mut exports));
            [tmpfs("/".as_ref(), 0o755, 0, 0)].into_iter().chain(system).collect()
        }
    };
    mounts.extend([
        mount("/proc", MountSource::Proc),
        MountConfig { read_only: true, ..mount("/sys", MountSource::Sys) },
        mount("/dev", MountSource::Dev),
        mount("/dev/pts", MountSource::DevPts),
        mount("/dev/mqueue", MountSource::MessageQueues),
    ]);
    mounts.push(tmpfs("/dev/shm".as_ref(), 0o1777, 0, 0));
    if image.is_some() {
        mounts.push(mount("/etc/hostname", MountSource::Text(format!("{}\n", super::HOSTNAME).into())));
    } else {
        mounts.extend(["/tmp", "/var/tmp"].map(|path| tmpfs(path.as_ref(), 0o1777, 0, 0)));
        mounts.push(tmpfs("/run".as_ref(), 0o755, 0, 0));
        if policy.rootfs.is_none() {
            mounts.push(mount("/var/run", MountSource::Symlink("../run".into())));
        }
    }
    mounts.extend(
        user.databases.iter().map(|(path, contents)| mount(path, MountSource::Text(contents.clone()))),
    );
    mounts.extend(super::network::guest_files(policy, super::HOSTNAME, user.uid == 0));

    mounts.extend(shared(policy, workspace, user, toolchains, repository, &mut exports)?);
    exports.protect_nested(&mounts);
    Ok((exports, mounts))
}

/// The mounts for the home directory, the workspace, the shares and the toolchains, in mounting order.
fn shared(
    policy: &Policy,
    workspace: Option<&Path>,
    user: &User,
    toolchains: &[Installation],
    repository: Option<&Repository>,
    exports: &mut Exports,
) -> Result<Vec<MountConfig>> {
    let mut shares = Vec::from_iter(workspace.map(|it| (it.to_owned(), it.to_owned(), true)));
    for (share, writable) in policy.shares() {
        let (source, target) = locate(share)?;
        let given = &share.source;
        // A share in a policy file must not leave the workspace by a symbolic link, which an earlier guest may have
        // made.
        ensure!(
            policy.file.is_none()
                || goes_up(given)
                || workspace.is_none_or(|it| !given.starts_with(it) || source.starts_with(it)),
            "{} leads out of the workspace: if you mean to share {}, name that",
            given.display(),
            source.display()
        );
        shares.push((source, target, writable));
    }
    // A git directory that is within a share keeps that share's mode.
    let repository =
        repository.filter(|it| !shares.iter().any(|(_, target, _)| it.common.starts_with(target)));
    let mut sources: Vec<_> =
        shares[workspace.iter().len()..].iter().map(|(source, ..)| source.as_path()).collect();
    sources.extend(repository.map(Repository::holder));
    if !policy.has_decoy_workspace {
        policy.check_patterns(workspace, &sources)?;
    }
    let mut rules = policy.path_rules(workspace, &sources)?;
    let repository = repository.filter(|it| rules.locate(&it.common, FileKind::Directory).hidden.is_none());
    exports.git_directory = repository.map(|it| it.common.clone());
    shares.extend(repository.map(|it| (it.common.clone(), it.common.clone(), true)));
    if let Some(store) = review::store_within(shares.iter().map(|(source, ..)| source.as_path())) {
        rules.0.extend(rules::exactly(Effect::Hide, &store, "cloison keeps its reviews there"));
    }

    let owners = host::caller_as(user.uid, user.gid);
    let mut private = BTreeSet::from_iter(policy.image.is_none().then_some(user.home.as_path()));
    let mut mounts = Vec::new();
    for path in toolchains.iter().flat_map(|toolchain| &toolchain.paths).collect::<BTreeSet<_>>() {
        let source = rules::resolved(path);
        for pattern in toolchain::CREDENTIALS.iter().filter_map(|text| text.parse::<Pattern>().ok()) {
            let label = "--with leaves out files that may hold credentials".into();
            rules.0.push(PathRule { effect: Effect::Hide, pattern: pattern.below(&source), label });
        }
        // Tools write locks and logs beside the shared paths, so the directories above those get a tmpfs.
        private.extend(
            path.ancestors().skip(1).take_while(|above| !is_reserved(above) && !user.home.starts_with(above)),
        );
        mounts.push(mount(path, MountSource::ThrowAway(exports.add(ExportPlan::new(source, false, owners)))));
    }
    // A tmpfs must not cover a directory that the policy shares.
    private.retain(|path| !shares.iter().any(|(_, target, _)| path.starts_with(target)));
    mounts.splice(..0, private.iter().map(|path| tmpfs(path, 0o700, user.uid, user.gid)));
    for (source, target, writable) in shares {
        if !rules.0.is_empty() {
            let kind = if source.is_dir() { FileKind::Directory } else { FileKind::Regular };
            if let Some(rule) = rules.locate(&source, kind).hidden {
                bail!("cannot share {}, which is hidden: {}", source.display(), rules.0[rule].label);
            }
        }
        let guards_git = !policy.writable_git && source.is_dir();
        let export = exports.add(ExportPlan {
            guards_git,
            breaks_hard_links: writable,
            ..ExportPlan::new(source, writable, owners)
        });
        mounts.push(MountConfig {
            read_only: !writable,
            no_suid: true,
            ..mount(target, MountSource::Host(export))
        });
    }
    // A mount must come before those below it.
    mounts.sort_by_key(|mount| target_of(mount).components().count());
    exports.rules = rules;
    Ok(mounts)
}

fn tmpfs(target: &Path, mode: u32, uid: u32, gid: u32) -> MountConfig {
    mount(target, MountSource::Tmpfs { mode, uid, gid, size: None })
}

/// `None` if this host has no such directory.
fn system_directory(path: &Path, user: &User, exports: &mut Exports) -> Option<MountConfig> {
    let status = path.symlink_metadata().ok()?;
    if status.is_symlink() {
        return Some(mount(path, MountSource::Symlink(path_bytes(path.read_link().ok()?))));
    }
    // For a privileged caller, root's files appear as root's whichever user the guest runs as.
    let owners =
        if host::is_privileged() { host::caller_as(0, 0) } else { host::caller_as(user.uid, user.gid) };
    let export = ExportPlan { public: true, ..ExportPlan::new(path, false, owners) };
    status.is_dir().then(|| mount(path, MountSource::ThrowAway(exports.add(export))))
}

/// A share's canonical host path, and its path in the sandbox.
pub fn locate(Share { source: given, target }: &Share) -> Result<(PathBuf, PathBuf)> {
    let source = given.canonicalize().with_context(|| format!("cannot mount {}", given.display()))?;
    let target = match target {
        Some(target) => target.clone(),
        None if goes_up(given) => source.clone(),
        None => std::path::absolute(given)?,
    };
    Ok((source, target))
}
