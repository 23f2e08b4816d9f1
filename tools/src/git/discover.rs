//! The repositories at and above the shared directories, and what the host's git runs in them.

use super::{HostFiles, user};
use anyhow::{Result, anyhow};
use gofer::git::credentials::without_credentials;
use gofer::git::programs::{Files, Survey, Unreadable, Use};
use gofer::guard_git::Surroundings;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The repository that git finds from the workspace. No path has a link.
#[derive(Clone)]
pub struct Repository {
    pub top: PathBuf,
    pub own: PathBuf,
    /// It holds `own`.
    pub common: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub surroundings: Surroundings,
    /// Hooks that have other names, which cannot be found from here.
    pub linked_hooks: Vec<OsString>,
    /// For the guest's home directory.
    pub files: Vec<(OsString, Vec<u8>)>,
}

impl Repository {
    /// `None` unless it is the caller's to share with this workspace. A `.git` may have come from anywhere.
    pub fn of(workspace: &Path) -> Option<Self> {
        let top = workspace.ancestors().find(|above| above.join(".git").symlink_metadata().is_ok())?;
        let (survey, dot_git) = (Survey::new(&HostFiles, None), top.join(".git"));
        let own = survey.pointer(&dot_git, "gitdir: ").unwrap_or(dot_git.clone());
        let common = survey.common_directory(&own);
        let is_submodule = || {
            top.ancestors().skip(1).any(|above| {
                let outer = survey.git_directory(above).map(|it| it.join("modules"));
                outer.is_some_and(|modules| own.starts_with(modules))
            })
        };
        let is_joined = match own == common {
            true => own == dot_git && !dot_git.is_symlink() || is_submodule(),
            false => {
                own.parent() == Some(&common.join("worktrees"))
                    && survey.pointer(&own.join("gitdir"), "") == Some(dot_git)
            }
        };
        // A repository of dotfiles, or of /etc, is not the project's.
        let is_too_wide = top != workspace
            && (top.parent().is_none_or(|it| it.parent().is_none() && crate::host::is_reserved(top))
                || crate::policy::home().is_some_and(|home| home.starts_with(top)));
        let is_callers = common.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
        let is_found = is_joined && !is_too_wide && is_callers && own.join("HEAD").exists();
        is_found.then(|| Self { top: top.into(), own, common })
    }

    /// The directory from which a pattern such as `.git` means the common directory.
    pub fn holder(&self) -> &Path {
        let outermost = self.common.ancestors().filter(|above| above.ends_with(".git")).last();
        outermost.unwrap_or(&self.common).parent().unwrap_or(&self.common)
    }
}

/// Those below it, nearest first, and only so many: the start must not take longer in a larger workspace.
fn nearest_directories(top: &Path) -> Vec<PathBuf> {
    const MAX_ENTRIES: usize = 128;
    let (mut found, mut budget, mut next) = (vec![top.to_owned()], MAX_ENTRIES, 0);
    while let Some(directory) = found.get(next).filter(|_| budget > 0) {
        for entry in directory.read_dir().into_iter().flatten().flatten().take(budget) {
            let is_wanted = entry.file_name() != ".git" && entry.file_type().is_ok_and(|kind| kind.is_dir());
            found.extend(is_wanted.then(|| entry.path()));
            budget -= 1;
        }
        next += 1;
    }
    found.split_off(1)
}

fn survey(shares: &[&Path]) -> Result<Findings, Unreadable> {
    let home = std::env::home_dir();
    let mut survey = Survey::new(&HostFiles, home.as_deref());
    let mut settings = Vec::new();
    for (file, _) in user::files() {
        settings.extend(survey.load(&file, false)?);
    }
    let mut hook_directories = Vec::new();
    for share in shares {
        // A guest can make it a repository.
        survey.worktree(share, None, &settings)?;
    }
    for top in shares.iter().flat_map(|share| share.ancestors()).collect::<std::collections::BTreeSet<_>>() {
        if let Some(own) = top.join(".git").exists().then(|| survey.git_directory(top)).flatten() {
            survey.worktree(top, Some(&own), &settings)?;
            hook_directories.push(survey.common_directory(&own).join("hooks"));
        }
    }
    let mut guarded = survey.found;
    // The gofer finds these only once a guest enters them, which is too late for what they use outside themselves.
    for top in
        shares.iter().flat_map(|share| nearest_directories(share)).filter(|it| it.join(".git").exists())
    {
        let mut survey = Survey::new(&HostFiles, home.as_deref());
        if survey.worktree(&top, survey.git_directory(&top).as_deref(), &settings).is_ok() {
            survey
                .found
                .into_iter()
                .filter(|(path, _)| !path.starts_with(&top))
                .for_each(|(path, kind)| _ = guarded.entry(path).or_insert(kind));
        }
    }
    hook_directories.extend(guarded.keys().cloned());
    let hooks = hook_directories
        .iter()
        .flat_map(|it| HostFiles.list(it).into_iter().flatten().map(|name| it.join(name)));
    let is_linked = |hook: &PathBuf| hook.symlink_metadata().is_ok_and(|it| it.is_file() && it.nlink() > 1);
    let hooks = hooks.filter(|hook| hook.extension().is_none());
    let linked_hooks = hooks.filter(is_linked).map(PathBuf::into_os_string).collect();
    guarded.retain(|path, _| shares.iter().any(|share| path.starts_with(share)));
    let guarded = guarded.into_iter().map(|(path, kind)| (path.into(), kind)).collect();
    let surroundings =
        Surroundings { home: home.map(Into::into), settings: without_credentials(&settings), guarded };
    Ok(Findings { surroundings, linked_hooks, files: Vec::new() })
}

/// `shares` are those to be guarded, without links. `user` is for a guest that gets the user's settings: its workspace,
/// and the repository of that.
pub fn findings(shares: &[&Path], user: Option<(&Path, Option<&Repository>)>) -> Result<Findings> {
    // Settings hold credentials, and the Sentry will be a copy of this process.
    let outcome = crate::jail::process::run_in_child(|| {
        let mut findings = if shares.is_empty() {
            Findings::default()
        } else {
            survey(shares).map_err(|Unreadable(file)| file.into_os_string())?
        };
        if let Some((workspace, repository)) = user {
            let trusted = repository.map(|it| &*it.top).filter(|top| *top != workspace);
            let top = repository.map_or(workspace, |it| &it.top);
            let hooks = findings.surroundings.guarded.iter().filter(|(_, kind)| *kind == Use::Hooks);
            let hooks: Vec<_> =
                hooks.filter_map(|(path, _)| Path::new(path).strip_prefix(top).ok()).collect();
            let files = user::for_guest(repository.map(|it| [&*it.own, &*it.common]), trusted, &hooks);
            findings.files = files.into_iter().map(|(path, text)| (path.into(), text)).collect();
        }
        Ok::<_, OsString>(findings)
    })?;
    outcome.map_err(|file| {
        anyhow!(
            "cannot tell what git runs on this host, since {} is not sound as its configuration: mend it, or add --writable-git",
            file.display()
        )
    })
}
