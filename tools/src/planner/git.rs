//! What git needs in order to work inside as it does outside.

use super::user::User;
use crate::git::discover::{self, Repository};
use crate::git::removed;
use crate::plan::{Exports, mount, path_bytes, target_of};
use crate::policy::{Policy, rules};
use anyhow::Result;
use sentry::config::{MountConfig, MountSource};
use std::path::Path;

pub fn find(policy: &Policy, workspace: &Path) -> Option<Repository> {
    // Only the guard keeps git from taking the files beside the workspace for deleted.
    Repository::of(workspace).filter(|repository| repository.top == workspace || !policy.writable_git)
}

/// The workspace is a mount of its own, at whose top git would stop looking.
pub fn variable(workspace: &Path, repository: Option<&Repository>) -> Option<(&'static str, &'static str)> {
    repository.filter(|it| it.top != workspace).and(Some(("GIT_DISCOVERY_ACROSS_FILESYSTEM", "1")))
}

pub fn prepare(
    workspace: &Path,
    repository: Option<&Repository>,
    user: &User,
    exports: &mut Exports,
    mounts: &mut Vec<MountConfig>,
) -> Result<()> {
    let findings = discover::findings(&exports.guarded(), Some((workspace, repository)))?;
    exports.guard_git(findings.surroundings, &findings.linked_hooks);
    if let Ok(place) = removed::place() {
        exports.withhold(&rules::resolved(&place), "cloison keeps removed repositories there")?;
    }
    let is_shared = |mounts: &[MountConfig], path: &Path| {
        mounts
            .iter()
            .any(|mount| matches!(mount.source, MountSource::Host(_)) && path.starts_with(target_of(mount)))
    };
    let mut files: Vec<_> =
        findings.files.into_iter().map(|(path, text)| (user.home.join(path), text)).collect();
    if let Some(Repository { top, own, .. }) = repository.filter(|it| is_shared(mounts, &it.own)) {
        let dot_git = top.join(".git");
        if !is_shared(mounts, &dot_git) {
            mounts
                .push(mount(dot_git, MountSource::Text([b"gitdir: ", &path_bytes(own)[..], b"\n"].concat())));
        }
    }
    files.retain(|(path, _)| !is_shared(mounts, path));
    let (uid, gid) = (user.uid, user.gid);
    mounts.extend(
        files.into_iter().map(|(path, contents)| mount(path, MountSource::File { contents, uid, gid })),
    );
    Ok(())
}
