//! Everything that is decided about a sandbox before it starts.

pub mod network;

use crate::policy::Policy;
use crate::snapshot::{Snapshot, manifest::Settings};
use client::Bytes;
use gofer::{ExportId, Owners};
use sentry::config::{HostMount, ImageFiles, KernelConfig, MountConfig, MountSource, ProcessConfig};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The settings of an IPC namespace.
pub const IPC_SYSCTLS: [&str; 13] = [
    "fs.mqueue.msg_default",
    "fs.mqueue.msg_max",
    "fs.mqueue.msgsize_default",
    "fs.mqueue.msgsize_max",
    "fs.mqueue.queues_max",
    "kernel.msgmax",
    "kernel.msgmnb",
    "kernel.msgmni",
    "kernel.sem",
    "kernel.shm_rmid_forced",
    "kernel.shmall",
    "kernel.shmmax",
    "kernel.shmmni",
];

pub struct Plan {
    pub backend: platform::Backend,
    pub has_fast_paths: bool,
    pub exports: Exports,
    /// `None` for a sandbox with no way in or out.
    pub network: Option<network::NetworkPlan>,
    pub kernel: KernelConfig,
    pub process: ProcessConfig,
    /// Where the first process starts, if not where the later ones do.
    pub first_directory: Option<Vec<u8>>,
    pub terminal: TerminalUse,
    pub limits: Limits,
    /// The sandbox gets default limits on processes and memory where `limits` has none, and the user is warned when a
    /// limit is reached.
    pub has_default_limits: bool,
    pub supervision: Supervision,
    pub audit: Option<AuditPlan>,
    /// The files behind `MountSource::Image`.
    pub image: Option<ImagePlan>,
    pub restore: Option<RestorePlan>,
    pub save: SavePlan,
}

/// The snapshot that a sandbox starts from. Of `Plan::kernel`, the mounts then only say which host files it may reach.
pub struct RestorePlan {
    pub snapshot: Snapshot,
    /// The saved first process is the first process, and `Plan::process` only has the defaults for others.
    pub resumes_first_process: bool,
    /// The first process gets none of the caller's streams.
    pub has_null_streams: bool,
}

/// What a save needs besides the Sentry's part.
#[derive(Default)]
pub struct SavePlan {
    pub settings: Settings,
    /// What a fork's clones get. `None` for an OCI container.
    pub policy: Option<Policy>,
    /// The directory of the workspace's review.
    pub review: Option<PathBuf>,
}

impl SavePlan {
    pub fn of_process(process: &ProcessConfig) -> Self {
        let settings = Settings {
            uid: process.uid,
            gid: process.gid,
            groups: process.groups.clone(),
            umask: process.umask & 0o777,
            env: process.environment.iter().cloned().map(Bytes).collect(),
            workdir: Bytes(process.directory.clone()),
            ..Settings::default()
        };
        Self { settings, policy: None, review: None }
    }
}

pub struct ImagePlan {
    pub files: ImageFiles,
    /// The digests of its configuration and of its manifest.
    pub id: String,
    pub digest: String,
    /// Where the writable layer's unnamed files go.
    pub disk_directory: PathBuf,
    /// Keeps the image in the store until it is dropped.
    pub lease: Box<dyn Send>,
}

/// How the Sentry runs guest code.
#[derive(Clone, Copy)]
pub struct SentryOptions {
    pub backend: platform::Backend,
    /// The Sentry patches syscall sites, caches replies and defers work.
    pub has_fast_paths: bool,
    /// The Sentry logs each syscall.
    pub strace: bool,
}

impl Default for SentryOptions {
    fn default() -> Self {
        Self { backend: platform::Backend::Seccomp, has_fast_paths: true, strace: false }
    }
}

/// Where the audit log goes, and what it starts with.
pub struct AuditPlan {
    /// The log file. Only its last component may be a symbolic link.
    pub path: PathBuf,
    pub limit: u64,
    /// What the first record says of the policy and the workspace.
    pub start_record: serde_json::Value,
    /// The caller's variables whose values must not be written.
    pub confidential: Vec<std::ffi::OsString>,
    /// The directory whose `.env` files hold further secrets that must not be written.
    pub workspace: Option<PathBuf>,
}

/// How long the supervisor keeps a sandbox, and what it reports at the end.
#[derive(Clone, Copy, Default)]
pub struct Supervision {
    pub timeout: Option<std::time::Duration>,
    /// The sandbox keeps running after its first process has exited, and has none if `Plan::process` has no arguments.
    /// Its messages go to the clients.
    pub outlives_first_process: bool,
    /// There is a review with the sandbox's name.
    pub has_review: bool,
    /// The user is told of the files that are lost when the sandbox ends.
    pub reports_unsaved: bool,
}

/// Limits on the sandbox as a whole. If the host cannot enforce one, the sandbox does not start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    /// In bytes, cloison's own processes included.
    pub memory: Option<u64>,
    /// In cores' worth of time.
    pub cpus: Option<f64>,
    /// Counts the guest's processes and threads.
    pub pids: Option<u64>,
}

impl Plan {
    /// Whether the sandbox's review, if it has one, was made for it from a snapshot.
    pub fn restores_review(&self) -> bool {
        self.restore.as_ref().is_some_and(|restore| restore.snapshot.review.is_some())
    }

    pub fn has_first_process(&self) -> bool {
        !self.process.arguments.is_empty() || self.restore.as_ref().is_some_and(|it| it.resumes_first_process)
    }

    /// Whether these limits need a cgroup. The Sentry counts processes itself.
    pub fn needs_cgroup(&self) -> bool {
        let Limits { memory, cpus, pids } = self.limits;
        memory.is_some() || cpus.is_some() || pids.is_some() && !self.has_default_limits
    }
}

/// When the process gets a terminal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TerminalUse {
    Never,
    /// On those of its streams that are the caller's terminal.
    AsCaller,
    Always,
}

/// A host directory or file for the gofer to serve.
pub struct ExportPlan {
    pub source: PathBuf,
    pub writable: bool,
    pub public: bool,
    pub owners: Owners,
    /// The gofer creates these before it makes the export read-only.
    pub mount_points: Vec<MountPoint>,
    pub overmounts: Vec<Overmount>,
    /// The gofer keeps guests from changing the git hooks and settings in it that the host would run.
    pub guards_git: bool,
    /// A file that has a hard link outside the exports with this flag is copied before it is changed.
    pub breaks_hard_links: bool,
    /// It has the mounts that are below `source` at the start.
    pub is_recursive: bool,
    /// Mounts that the host makes later appear in it. `source` must be a directory.
    pub is_slave: bool,
    /// A Unix socket in it may connect this sandbox to another.
    pub shares_sockets: bool,
    /// A review's layer, which takes the changes in place of `source`.
    pub layer: Option<LayerPlan>,
}

pub struct LayerPlan {
    pub directory: PathBuf,
    pub journal: PathBuf,
    /// It is from a snapshot, so it has changes that no gofer of this review has seen.
    pub is_restored: bool,
}

/// A path within an export that is made read-only or masked. A path that does not exist is skipped.
pub struct Overmount {
    pub path: PathBuf,
    pub kind: OvermountKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OvermountKind {
    ReadOnly,
    Mask,
}

pub struct MountPoint {
    /// Relative to the export.
    pub path: PathBuf,
    pub is_directory: bool,
    /// Only in the root does a link resolve within the export as it does for the guest.
    pub follows_dangling_links: bool,
}

#[derive(Default)]
pub struct Exports {
    pub list: Vec<ExportPlan>,
    /// The rules match host paths without symbolic links, so if there is any rule, each `source` must be such a path.
    pub rules: gofer::rules::PathRules,
    /// The workspace's git directory, if it is outside the workspace and was exported for that reason alone.
    pub git_directory: Option<PathBuf>,
    /// What the gofer must know of the host's git settings, for the exports that have `guards_git`.
    pub git: gofer::git_guard::HostGitConfig,
    /// The gofer reports each change to a file to the supervisor. It always reports denials.
    pub report_changes: bool,
}

impl Exports {
    pub fn add(&mut self, export: ExportPlan) -> HostMount {
        let ExportPlan { writable: is_writable, is_slave, shares_sockets, .. } = export;
        let mount =
            HostMount { export: ExportId(self.list.len() as u32), is_writable, is_slave, shares_sockets };
        self.list.push(export);
        mount
    }

    /// Hides a host path from the guest, if an export would show it. The path must have no symbolic links.
    pub fn hide_path(&mut self, path: &Path, label: &str) -> anyhow::Result<()> {
        let mut sources = self.list.iter().map(|export| &export.source);
        if let Some(source) = sources.clone().find(|source| source.starts_with(path)) {
            anyhow::bail!("cannot share {}: {label}", source.display());
        }
        if sources.any(|source| path.starts_with(source)) {
            self.rules.0.extend(crate::policy::rules::exactly(gofer::rules::Effect::Hide, path, label));
        }
        Ok(())
    }

    /// The directories in which git is guarded.
    pub fn guarded(&self) -> Vec<&Path> {
        self.list.iter().filter(|export| export.guards_git).map(|export| &*export.source).collect()
    }

    pub fn enable_git_guard(
        &mut self,
        host_config: gofer::git_guard::HostGitConfig,
        linked_hooks: &[std::ffi::OsString],
    ) {
        self.git = host_config;
        // With a rule for the hook, the gofer also protects its other hard links.
        let protect = |hook: &std::ffi::OsString| {
            crate::policy::rules::exactly(
                gofer::rules::Effect::Protect,
                hook.as_ref(),
                "git on the host runs it",
            )
        };
        self.rules.0.extend(linked_hooks.iter().flat_map(protect));
    }

    /// The exports mounted at or above a guest's path, last first, each with the rest of the path.
    fn exports_above<'a>(
        mounts: &'a [MountConfig],
        path: &'a Path,
    ) -> impl Iterator<Item = (usize, &'a Path)> {
        mounts.iter().rev().filter_map(move |mount| {
            let MountSource::Host(host) = &mount.source else { return None };
            Some((host.export.0 as usize, path.strip_prefix(target_of(mount)).ok()?))
        })
    }

    /// If a read-only mount shows a part of a writable export at that part's own path, makes the part read-only in the
    /// export too.
    pub fn protect_nested(&mut self, mounts: &[MountConfig]) {
        for (index, mount) in mounts.iter().enumerate().filter(|(_, mount)| mount.read_only) {
            let MountSource::Host(inner) = &mount.source else { continue };
            let source = self.list[inner.export.0 as usize].source.clone();
            for (outer, rest) in Self::exports_above(&mounts[..index], target_of(mount)) {
                let outer = &mut self.list[outer];
                if outer.writable
                    && let Ok(place) = outer.source.join(rest).canonicalize()
                    && source.canonicalize().is_ok_and(|source| source == place)
                    && let Ok(top) = outer.source.canonicalize()
                    && let Ok(path) = place.strip_prefix(top)
                {
                    outer.overmount(path, OvermountKind::ReadOnly);
                }
            }
        }
    }

    /// Adds an overmount for a guest's path, so that the gofer enforces the restriction too, and not only the Sentry.
    pub fn overmount(&mut self, mounts: &[MountConfig], path: &Path, kind: OvermountKind) {
        let top = mounts.iter().rposition(|mount| path.starts_with(target_of(mount))).unwrap_or(0);
        // The usual case is a path in /proc, which is not in any export.
        if matches!(mounts[top].source, MountSource::Host(_)) {
            Self::exports_above(mounts, path)
                .for_each(|(export, rest)| self.list[export].overmount(rest, kind));
        }
    }
}

impl ExportPlan {
    pub fn new(source: impl Into<PathBuf>, writable: bool, owners: Owners) -> Self {
        Self {
            source: source.into(),
            writable,
            public: false,
            owners,
            mount_points: Vec::new(),
            overmounts: Vec::new(),
            guards_git: false,
            breaks_hard_links: false,
            is_recursive: true,
            is_slave: false,
            shares_sockets: false,
            layer: None,
        }
    }

    fn overmount(&mut self, path: &Path, kind: OvermountKind) {
        match kind {
            OvermountKind::ReadOnly if !self.writable => {}
            _ if path.as_os_str().is_empty() => self.writable = false,
            _ => self.overmounts.push(Overmount { path: path.into(), kind }),
        }
    }
}

pub fn target_of(mount: &MountConfig) -> &Path {
    Path::new(std::ffi::OsStr::from_bytes(&mount.target))
}

pub fn path_bytes(path: impl AsRef<Path>) -> Vec<u8> {
    path.as_ref().as_os_str().as_bytes().into()
}

/// A sysctl's file. As in sysctl.d(5), a slash in a dotted name stands for a dot.
pub fn sysctl_path(name: &str) -> PathBuf {
    Path::new("/proc/sys").join(swap_separators(name))
}

pub fn swap_separators(name: &str) -> String {
    name.split('.').map(|part| part.replace('/', ".")).collect::<Vec<_>>().join("/")
}

/// Drops each `NAME=value` entry of an environment that a later one overrides.
pub fn last_of_each_name(mut entries: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let mut names = std::collections::HashSet::new();
    entries.reverse();
    entries.retain(|entry| names.insert(entry.split(|byte| *byte == b'=').next().map(Vec::from)));
    entries.reverse();
    entries
}

/// A mount with no flag set.
pub fn mount(target: impl AsRef<Path>, source: MountSource) -> MountConfig {
    let target = path_bytes(target);
    MountConfig {
        target,
        source,
        read_only: false,
        no_exec: false,
        no_suid: false,
        no_dev: false,
        no_symfollow: false,
    }
}
