//! The repositories at and above the shared directories, and what the host's git runs in them.

use super::tracked::Tracked;
use super::{HostFiles, journal, user};
use abi::file::FileKind;
use anyhow::{Result, anyhow};
use gofer::git::credentials::without_credentials;
use gofer::git::programs::{Files, PathRole, ProgramScanner, Unreadable};
use gofer::git_guard::HostGitConfig;
use gofer::rules::PathRules;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const GIT_METADATA_FILES: [&str; 6] =
    [".git", ".gitignore", ".gitattributes", ".gitmodules", ".mailmap", ".lfsconfig"];

/// The repository that git finds from the workspace. Its paths are canonical.
#[derive(Clone)]
pub struct Repository {
    pub top: PathBuf,
    pub git_dir: PathBuf,
    /// Git's common directory, which is `git_dir` or contains it.
    pub common: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub host_config: HostGitConfig,
    /// Hooks that have other hard links, which only the gofer can find.
    pub linked_hooks: Vec<OsString>,
    /// Git's configuration files for the guest, by their paths in its home directory.
    pub files: Vec<(OsString, Vec<u8>)>,
    /// A tracked file or directory that is hidden.
    pub hidden: Option<OsString>,
    /// Tracked entries outside the workspace, each with whether it is a directory.
    pub neighbours: Vec<(OsString, bool)>,
}

/// What the scan must know of a sandbox that gets the user's git settings.
#[derive(Clone, Copy)]
pub struct Guest<'a> {
    pub workspace: &'a Path,
    /// The workspace's repository.
    pub repository: Option<&'a Repository>,
    pub rules: &'a PathRules,
    /// Whether a mount of the sandbox covers a path, or lies below it.
    pub is_taken: &'a dyn Fn(&Path) -> bool,
}

impl Repository {
    /// Finds the workspace's repository. `None` unless the caller owns it and it really belongs to this workspace,
    /// since a `.git` file may point anywhere.
    pub fn of(workspace: &Path) -> Option<Self> {
        let top = workspace.ancestors().find(|above| above.join(".git").symlink_metadata().is_ok())?;
        let (scanner, dot_git) = (ProgramScanner::new(&HostFiles, None), top.join(".git"));
        let git_dir = scanner.pointer(&dot_git, "gitdir: ").unwrap_or(dot_git.clone());
        let common = scanner.common_directory(&git_dir);
        let is_submodule = || {
            top.ancestors().skip(1).any(|above| {
                let outer = scanner.git_directory(above).map(|it| it.join("modules"));
                outer.is_some_and(|modules| git_dir.starts_with(modules))
            })
        };
        let is_joined = match git_dir == common {
            true => git_dir == dot_git && !dot_git.is_symlink() || is_submodule(),
            false => {
                git_dir.parent() == Some(&common.join("worktrees"))
                    && scanner.pointer(&git_dir.join("gitdir"), "") == Some(dot_git)
            }
        };
        // A repository of dotfiles, or of /etc, is not the project's.
        let is_too_wide = top != workspace
            && (top.parent().is_none_or(|it| it.parent().is_none() && crate::host::is_reserved(top))
                || crate::policy::home().is_some_and(|home| home.starts_with(top)));
        let is_callers = common.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
        let is_found = is_joined && !is_too_wide && is_callers && git_dir.join("HEAD").exists();
        is_found.then(|| Self { top: top.into(), git_dir, common })
    }

    /// The directory from which a pattern such as `.git` means the common directory.
    pub fn holder(&self) -> &Path {
        let outermost = self.common.ancestors().filter(|above| above.ends_with(".git")).last();
        outermost.unwrap_or(&self.common).parent().unwrap_or(&self.common)
    }
}

/// The directories below `top`, breadth first. Their number is bounded, so that a larger workspace does not start more
/// slowly.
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

fn scan_shares(shares: &[&Path]) -> Result<Findings, Unreadable> {
    let home = std::env::home_dir();
    let mut scanner = ProgramScanner::new(&HostFiles, home.as_deref());
    let mut settings = Vec::new();
    for (file, _) in user::files() {
        settings.extend(scanner.load(&file, false)?);
    }
    let mut hook_directories = Vec::new();
    for share in shares {
        // A guest could turn the share into a repository, so scan it as one.
        scanner.worktree(share, None, &settings)?;
    }
    for top in shares.iter().flat_map(|share| share.ancestors()).collect::<BTreeSet<_>>() {
        if let Some(git_dir) = top.join(".git").exists().then(|| scanner.git_directory(top)).flatten() {
            scanner.worktree(top, Some(&git_dir), &settings)?;
            hook_directories.push(scanner.common_directory(&git_dir).join("hooks"));
        }
    }
    let mut guarded = scanner.found;
    // The gofer finds a nested repository only when a guest enters it, which is too late to guard the files that it
    // uses outside its own tree.
    for top in
        shares.iter().flat_map(|share| nearest_directories(share)).filter(|it| it.join(".git").exists())
    {
        let mut scanner = ProgramScanner::new(&HostFiles, home.as_deref());
        if scanner.worktree(&top, scanner.git_directory(&top).as_deref(), &settings).is_ok() {
            scanner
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
    let host_config = HostGitConfig {
        home: home.map(Into::into),
        settings: without_credentials(&settings),
        guarded,
        has_warned_of_hidden: false,
    };
    Ok(Findings { host_config, linked_hooks, ..Findings::default() })
}

/// The paths in these worktrees that git runs or reads as configuration, because of the user's settings or of a
/// repository nearby. `worktrees` is as `GitDir::worktrees` returns it.
pub fn guarded_in(worktrees: &[[PathBuf; 2]]) -> BTreeSet<PathBuf> {
    let found = scan_shares(&Vec::from_iter(worktrees.iter().map(|[_, top]| &**top))).unwrap_or_default();
    found.host_config.guarded.into_iter().map(|(path, _)| path.into()).collect()
}

/// Fills in `hidden` and `neighbours` from the commit that is checked out.
fn scan_head(findings: &mut Findings, guest: &Guest, repository: &Repository) {
    let (rules, is_below) = (guest.rules, repository.top != guest.workspace);
    let may_hide = rules.may_hide(&rules.locate(&repository.top, FileKind::Directory));
    let is_shared = rules.locate(&repository.common, FileKind::Directory).hidden.is_none();
    let Some(tracked) = (is_shared && (may_hide || is_below)).then(|| Tracked::of(repository)).flatten()
    else {
        return;
    };
    findings.hidden = may_hide.then(|| tracked.first_hidden(rules)).flatten().map(Into::into);
    findings.host_config.has_warned_of_hidden = findings.hidden.is_some();
    // In a sparse checkout, git would take the placeholder links for the tracked files themselves.
    if !repository.git_dir.join("info/sparse-checkout").exists() {
        // Git reads its own files, and complains of a link in their place.
        let is_gits = |path: &Path| {
            path.file_name().is_some_and(|it| GIT_METADATA_FILES.iter().any(|name| it == *name))
        };
        let neighbours = tracked.neighbours(guest.workspace).into_iter();
        let neighbours = neighbours.filter(|(path, _)| !is_gits(path) && !(guest.is_taken)(path));
        findings.neighbours = neighbours.map(|(path, is_directory)| (path.into(), is_directory)).collect();
    }
}

/// Surveys the shares in which git is to be guarded. Their paths must be canonical.
pub fn findings(shares: &[&Path], guest: Option<Guest>) -> Result<Findings> {
    if !shares.is_empty() {
        // Check an earlier guest's commits first, or this run would take them for the user's.
        journal::finish_abandoned();
    }
    // Git's settings may hold credentials, and the Sentry will be a fork of this process, so a child reads them.
    let outcome = crate::jail::process::run_in_child(|| {
        let mut findings = if shares.is_empty() {
            Findings::default()
        } else {
            scan_shares(shares).map_err(|Unreadable(file)| file.into_os_string())?
        };
        if let Some(guest @ Guest { workspace, repository, .. }) = guest {
            repository.inspect(|repository| scan_head(&mut findings, &guest, repository));
            let trusted = repository.map(|it| &*it.top).filter(|top| *top != workspace);
            let top = repository.map_or(workspace, |it| &it.top);
            let hooks = findings.host_config.guarded.iter().filter(|(_, kind)| *kind == PathRole::Hooks);
            let directories = findings.neighbours.iter().filter(|(_, is_directory)| *is_directory);
            let ignored = hooks.map(|it| &it.0).chain(directories.map(|it| &it.0));
            let ignored: Vec<_> = ignored.filter_map(|path| Path::new(path).strip_prefix(top).ok()).collect();
            let files = user::for_guest(repository.map(|it| [&*it.git_dir, &*it.common]), trusted, &ignored);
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
