//! Works out which repository a directory belongs to and which guarded paths concern it, from the top of its export
//! down. Nothing is searched for in advance.

use super::{Creator, FileId, Git, GuardedDirectory, REMOVED_PREFIX, is};
use crate::files::resolve::{PathFd, join, split};
use crate::files::{Export, Server};
use crate::git::config::{self, Setting};
use crate::git::layout::{Class, Filter, Pointer};
use crate::git::programs::{PathRole, ProgramScanner};
use abi::{errno::*, file::FileKind};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How long a change of the host's to its settings or hooks may go unnoticed.
const LIFETIME: Duration = Duration::from_millis(200);
const MAX_CACHED_BYTES: usize = 1 << 20;
const MAX_GUARDED_OUTSIDE_WORKTREE: usize = 1024;
const ENTRY_OVERHEAD: usize = 128;

/// A git directory. Lengths are of paths from the top of the export.
#[derive(Clone, Copy)]
pub struct Repository {
    pub length: usize,
    /// The path length of the common directory, which differs for a linked worktree.
    pub common_length: usize,
    pub(super) creator: Creator,
    /// The git directory belongs to a linked worktree that lies outside the sandbox.
    is_worktree_outside_sandbox: bool,
}

pub struct Scope {
    id: FileId,
    /// The innermost git directory at or above this directory.
    pub repository: Option<Repository>,
    /// The guarded host paths at, above or below this directory.
    pub guarded: Vec<(PathBuf, PathRole)>,
    /// For a common directory, the cached result of `can_track_hooks`.
    pub(super) can_track_hooks: OnceLock<bool>,
}

#[derive(Default)]
pub struct Cache {
    /// By the address of the export, and the path.
    scopes: BTreeMap<usize, BTreeMap<Vec<u8>, Arc<Scope>>>,
    bytes: usize,
    started: Option<Instant>,
}

impl Cache {
    fn of(&mut self, export: &Export) -> &mut BTreeMap<Vec<u8>, Arc<Scope>> {
        if self.bytes > MAX_CACHED_BYTES || self.started.is_none_or(|started| started.elapsed() > LIFETIME) {
            *self = Self { started: Some(Instant::now()), ..Self::default() };
        }
        self.scopes.entry(std::ptr::from_ref(export).addr()).or_default()
    }
}

/// Whether `path` is `top` or lies below it, on a file system that may ignore case.
pub fn is_within(path: &Path, top: &Path) -> bool {
    let (path, top) = (path.as_os_str().as_bytes(), top.as_os_str().as_bytes());
    let is_whole = |rest: &[u8]| rest.is_empty() || rest.starts_with(b"/") || top == b"/";
    path.split_at_checked(top.len())
        .is_some_and(|(start, rest)| start.eq_ignore_ascii_case(top) && is_whole(rest))
}

/// Whether git would take a directory with these entries for a git directory, or for a worktree's common one.
pub fn looks_like_git_directory(has: impl Fn(&str) -> bool) -> bool {
    if has("HEAD") {
        has("objects") && has("refs") || has("commondir")
    } else {
        has("worktrees") && has("objects") && has("refs")
    }
}

impl Repository {
    /// The part of `path` that lies within this git directory.
    pub fn path_in_git_dir<'p>(&self, path: &'p [u8]) -> &'p [u8] {
        let rest = path.get(self.length..).unwrap_or_default();
        rest.strip_prefix(b"/").unwrap_or(rest)
    }
}

impl Scope {
    pub fn is_plain(&self) -> bool {
        self.repository.is_none() && self.guarded.is_empty()
    }

    pub fn role_of(&self, path: &Path) -> Option<PathRole> {
        self.guarded.iter().filter(|(top, _)| is_within(path, top)).map(|(_, kind)| *kind).max()
    }
}

impl Git {
    /// Drops cached scopes. Call it after a change that could reclassify this directory or any below it.
    pub(super) fn forget_scopes(&self, export: &Export, path: &[u8]) {
        let mut cache = self.scopes.lock();
        // Another export may show the same directory.
        cache.scopes.retain(|address, _| *address == std::ptr::from_ref(export).addr());
        let scopes = cache.of(export);
        let below =
            scopes.range(path.to_vec()..).map(|(known, _)| known).take_while(|it| it.starts_with(path));
        below.cloned().collect::<Vec<_>>().iter().for_each(|known| _ = scopes.remove(known));
    }
}

impl Server {
    fn cached_scope(git: &Git, export: &Export, path: &[u8]) -> Option<Arc<Scope>> {
        git.scopes.lock().of(export).get(path).cloned()
    }

    pub(super) fn scope_at(&self, git: &Git, export: &Export, path: &[u8]) -> SysResult<Arc<Scope>> {
        if let Some(scope) = Self::cached_scope(git, export, path) {
            return Ok(scope);
        }
        let mut directory = export.open_root()?;
        let mut scope = self.scope_below(git, &directory, None);
        for name in path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            directory = directory.child(name)?;
            scope = self.scope_below(git, &directory, Some(&scope));
        }
        Ok(scope)
    }

    pub(super) fn scope_of(&self, git: &Git, directory: &PathFd) -> SysResult<Arc<Scope>> {
        let (export, path) = (directory.export, directory.relative_path());
        if let Some(scope) =
            Self::cached_scope(git, export, path).filter(|it| it.id == FileId::of(&directory.status))
        {
            return Ok(scope);
        }
        let above = (!path.is_empty()).then(|| self.scope_at(git, export, split(path).0)).transpose()?;
        Ok(self.scope_below(git, directory, above.as_deref()))
    }

    fn scope_below(&self, git: &Git, directory: &PathFd, above: Option<&Scope>) -> Arc<Scope> {
        let (export, path, id) = (directory.export, directory.relative_path(), FileId::of(&directory.status));
        if let Some(scope) = Self::cached_scope(git, export, path).filter(|scope| scope.id == id) {
            return scope;
        }
        let (top, outer) = (export.host_path(path), above.and_then(|above| above.repository));
        let class = outer.map(|outer| Class::of_directory(outer.path_in_git_dir(path)));
        let known = git.repositories.lock().get(&id).copied();
        let is_repository = match class {
            None if top.file_name().is_some_and(|name| is(name.as_bytes(), ".git")) => true,
            None | Some(Class::Module) => {
                known.is_some() || looks_like_git_directory(|name| directory.has(name))
            }
            class => class == Some(Class::Worktree),
        };
        let repository = is_repository.then(|| Repository {
            length: path.len(),
            common_length: outer
                .filter(|_| class == Some(Class::Worktree))
                .map_or(path.len(), |it| it.length),
            creator: *git.repositories.lock().entry(id).or_insert(Creator::User),
            is_worktree_outside_sandbox: class == Some(Class::Worktree)
                && self.is_worktree_outside_sandbox(&top),
        });
        let repository = repository.or(outer);
        let mut guarded = match above {
            Some(above) => above.guarded.clone(),
            None => {
                let given = git.host_config.guarded.iter().map(|(path, kind)| (path.into(), *kind));
                given.chain(git.guarded_outside_worktree.lock().clone()).collect()
            }
        };
        if repository.is_none() && directory.has(".git") {
            let found = self.scan_programs(git, &top, |scanner| scanner.git_directory(&top));
            let is_outside_worktree =
                |path: &PathBuf| !is_within(path, &top) && self.export_of(path).is_some();
            for (path, kind) in found.iter().filter(|(path, _)| is_outside_worktree(path)) {
                let is_news = {
                    let mut known = git.guarded_outside_worktree.lock();
                    known.len() < MAX_GUARDED_OUTSIDE_WORKTREE && known.insert(path.clone(), *kind).is_none()
                };
                if is_news {
                    *git.scopes.lock() = Cache::default();
                }
            }
            guarded.extend(found);
        }
        guarded.retain(|(path, _)| is_within(path, &top) || is_within(&top, path));
        let scope = Arc::new(Scope { id, repository, guarded, can_track_hooks: OnceLock::new() });
        let mut cache = git.scopes.lock();
        cache.of(export).insert(path.into(), scope.clone());
        cache.bytes += path.len() + ENTRY_OVERHEAD * (1 + scope.guarded.len());
        scope
    }

    /// Whether the sandbox has no part of the worktree of this git directory.
    fn is_worktree_outside_sandbox(&self, git_directory: &Path) -> bool {
        let dot_git = ProgramScanner::new(self, None).pointer(&git_directory.join("gitdir"), "");
        let is_shown = |top: &Path| {
            self.exports
                .iter()
                .any(|it| it.guards_git && (top.starts_with(&it.source) || it.source.starts_with(top)))
        };
        dot_git.is_some_and(|it| it.ends_with(".git") && !it.parent().is_some_and(is_shown))
    }

    /// The files that git runs in a worktree. If they cannot be determined, any file may be one.
    pub(super) fn scan_programs(
        &self,
        git: &Git,
        top: &Path,
        git_directory: impl FnOnce(&ProgramScanner) -> Option<PathBuf>,
    ) -> BTreeMap<PathBuf, PathRole> {
        let mut scanner = ProgramScanner::new(self, git.host_config.home.as_deref().map(Path::new));
        match scanner.worktree(top, git_directory(&scanner).as_deref(), &git.host_config.settings) {
            Ok(()) => scanner.found,
            Err(_) => BTreeMap::from([(top.into(), PathRole::ScriptOrConfig)]),
        }
    }
}

impl<'a> GuardedDirectory<'a, '_> {
    pub(super) fn host_path(&self, name: &[u8]) -> PathBuf {
        self.directory.export.host_path(&join(self.directory.relative_path(), name))
    }

    /// Whether nothing in its repository can be the user's.
    pub(super) fn is_new(&self) -> bool {
        self.scope.repository.is_some_and(|repository| repository.creator == Creator::ThisCommand)
    }

    pub(super) fn is_created_by_guest(&self) -> bool {
        self.scope.repository.is_some_and(|repository| repository.creator != Creator::User)
    }

    /// The path of an entry within its git directory.
    pub(super) fn path_in_git_dir(&self, name: &[u8]) -> Option<Vec<u8>> {
        Some(join(self.scope.repository?.path_in_git_dir(self.directory.relative_path()), name))
    }

    /// The git directory that this one is or lies in, and the common one.
    pub(super) fn repository(&self) -> SysResult<[PathFd<'a>; 2]> {
        let Repository { length, common_length, .. } = self.scope.repository.ok_or(ESTALE)?;
        let follow = |length| self.directory.export.follow(&self.directory.relative_path()[..length]);
        Ok([follow(length)?, follow(common_length)?])
    }

    /// The settings in the common directory's `config`.
    pub(super) fn settings(&self) -> SysResult<Vec<Setting>> {
        config::parse(&self.repository()?[1].contents_of(b"config", config::MAX_SIZE)?).ok_or(EINVAL)
    }

    /// For the top of a git directory: where its files are checked out.
    pub(super) fn worktree(&self) -> Option<PathBuf> {
        let (git_dir, scanner) = (self.host_path(b""), ProgramScanner::new(self.server, None));
        if let Some(dot_git) = scanner.pointer(&git_dir.join("gitdir"), "") {
            return dot_git.parent().map(Into::into);
        }
        match self.settings().ok().as_deref().and_then(|settings| config::last(settings, "core", "worktree"))
        {
            Some(path) => Some(scanner.trace(&git_dir.join(OsStr::from_bytes(path))).0),
            None => git_dir.parent().filter(|_| git_dir.ends_with(".git")).map(Into::into),
        }
    }

    pub(super) fn class(&self, name: &[u8], kind: FileKind) -> Class {
        let (path, guarded) = (|| self.host_path(name), &self.scope.guarded);
        let used = if guarded.is_empty() { None } else { self.scope.role_of(&path()) };
        let path_class = match (self.path_in_git_dir(name), kind) {
            (Some(inner), FileKind::Directory) => Class::of_directory(&inner),
            (Some(inner), _) => match (Class::of_file(&inner), &inner[..]) {
                (_, b"index.lock") if self.is_index_locked(self.directory) => Class::Invisible,
                // To rename a branch changes the HEAD of every worktree that is on it.
                (
                    Class::Unrestricted
                    | Class::PrivateRemovable
                    | Class::Filtered(Filter::Index | Filter::Todo),
                    path,
                ) if path != b"HEAD.lock"
                    && self.scope.repository.is_some_and(|it| it.is_worktree_outside_sandbox) =>
                {
                    Class::Private
                }
                (Class::Private, path)
                    if self.is_created_by_guest() && path.starts_with(b"objects/") && !is(name, ".git") =>
                {
                    Class::Unrestricted
                }
                // The user has nothing there to compare the guest's files with.
                (Class::Filtered(Filter::Patterns), _) if self.is_created_by_guest() => Class::Undeletable,
                (class, _) => class,
            },
            (None, _) if is(name, ".git") => Class::Pointer(Pointer::DotGit),
            (None, _) if name.starts_with(REMOVED_PREFIX.as_bytes()) => Class::Invisible,
            (None, _) if guarded.iter().any(|(below, _)| is_within(below, &path())) => Class::HookAncestor,
            (None, _) => Class::Unrestricted,
        };
        match used {
            _ if matches!(path_class, Class::Invisible | Class::Filtered(Filter::Config)) => path_class,
            Some(PathRole::Credentials) => Class::Invisible,
            Some(PathRole::Hooks) => Class::Hook,
            Some(PathRole::ScriptOrConfig) if path_class.is_private() => path_class,
            // A checkout must be able to make it, as in a new worktree.
            Some(PathRole::ScriptOrConfig) if matches!(self.directory.status_of(name), Ok(None)) => {
                Class::Hook
            }
            Some(PathRole::ScriptOrConfig) => Class::Protected,
            None => path_class,
        }
    }
}
