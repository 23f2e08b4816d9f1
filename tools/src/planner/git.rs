//! What git needs in order to work inside as it does outside.

use super::user::User;
use crate::git::discover::{self, Guest, Repository};
use crate::git::{journal, removed};
use crate::plan::{Exports, mount, path_bytes, target_of};
use crate::policy::{Policy, rules};
use anyhow::Result;
use sentry::config::{MountConfig, MountSource};
use std::path::Path;

/// The targets of the symbolic links that take the place of tracked entries outside the workspace. Git must not get
/// `ENOENT` for a path below a directory's link.
const NO_DIRECTORY: &str = "/dev/null";
const NO_FILE: &str = "/outside the sandbox: run cloison at the top of the repository";

pub fn find(policy: &Policy, workspace: &Path) -> Option<Repository> {
    // A repository above the workspace is shared only if git is guarded: otherwise git would record the files outside
    // the workspace as deleted.
    Repository::of(workspace).filter(|repository| repository.top == workspace || !policy.writable_git)
}

/// The variable that lets git find a repository above the workspace, which is a mount point at which git would stop
/// looking.
pub fn variable(workspace: &Path, repository: Option<&Repository>) -> Option<(&'static str, &'static str)> {
    repository.filter(|it| it.top != workspace).and(Some(("GIT_DISCOVERY_ACROSS_FILESYSTEM", "1")))
}

pub fn prepare(
    workspace: Option<&Path>,
    repository: Option<&Repository>,
    user: &User,
    exports: &mut Exports,
    mounts: &mut Vec<MountConfig>,
) -> Result<()> {
    if workspace.is_none() && exports.list.is_empty() {
        return Ok(());
    }
    let is_shared = |mounts: &[MountConfig], path: &Path| {
        mounts
            .iter()
            .any(|mount| matches!(mount.source, MountSource::Host(_)) && path.starts_with(target_of(mount)))
    };
    let is_taken =
        |path: &Path| is_shared(mounts, path) || mounts.iter().any(|it| target_of(it).starts_with(path));
    let guest = workspace.map(|workspace| Guest {
        workspace,
        repository,
        rules: &exports.rules,
        is_taken: &is_taken,
    });
    let findings = discover::findings(&exports.guarded(), guest)?;
    findings
        .hidden
        .inspect(|path| log::warn!("{}: {}", path.display(), gofer::git_guard::HIDDEN_BUT_TRACKED));
    // Git will not replace a tracked file that has changed, so it refuses such a checkout before it writes anything.
    // To other programs these lead nowhere.
    mounts.extend(findings.neighbours.into_iter().map(|(path, is_directory)| {
        mount(path, MountSource::Symlink(if is_directory { NO_DIRECTORY } else { NO_FILE }.into()))
    }));
    exports.enable_git_guard(findings.host_config, &findings.linked_hooks);
    if let Ok(place) = removed::storage_directory() {
        exports.hide_path(&rules::resolved(&place), "cloison keeps removed repositories there")?;
    }
    if let Ok(place) = journal::journal_directory() {
        exports.hide_path(&rules::resolved(&place), "cloison keeps its journals there")?;
    }
    let mut files: Vec<_> =
        findings.files.into_iter().map(|(path, text)| (user.home.join(path), text)).collect();
    if let Some(Repository { top, git_dir, .. }) = repository.filter(|it| is_shared(mounts, &it.git_dir)) {
        let dot_git = top.join(".git");
        if !is_shared(mounts, &dot_git) {
            mounts.push(mount(
                dot_git,
                MountSource::Text([b"gitdir: ", &path_bytes(git_dir)[..], b"\n"].concat()),
            ));
        }
    }
    files.retain(|(path, _)| !is_shared(mounts, path));
    let (uid, gid) = (user.uid, user.gid);
    mounts.extend(
        files.into_iter().map(|(path, contents)| mount(path, MountSource::File { contents, uid, gid })),
    );
    Ok(())
}
