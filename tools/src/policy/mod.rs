//! What a sandbox is granted. Flags, a TOML file and other programs each fill a `Policy`.

mod aliases;
pub mod check;
mod file;
pub mod network;
pub mod patterns;
#[cfg(test)]
mod properties;
pub mod rules;
pub mod secrets;
pub(crate) mod serialize;
pub mod toolchain;
pub mod user;
pub mod values;

pub use file::KEYS;
pub use gofer::net::{Rule, Secret};

use anyhow::{Context, Result, anyhow, ensure};
use gofer::net::Reach;
use network::{NetworkMode, Publication};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::time::Duration;
use toolchain::Toolchain;
use user::UserSpec;
use values::{Glob, Name, Share, Variable};

/// How long a detached sandbox lives, unless the policy sets a timeout.
const DETACHED_TIMEOUT: Duration = Duration::from_secs(3600);

/// The most that may be written over an image, unless the policy says or the host has less than twice as much free.
pub const DEFAULT_DISK: u64 = 32 << 30;

/// The fields are named as the flags of `cloison do` and the keys of a policy file are.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Policy {
    /// The directory that commands start in and may change. By default it is the current one.
    pub workspace: Option<PathBuf>,
    /// No directory is shared as the workspace.
    pub no_workspace: bool,
    /// Where commands start, in the sandbox. By default it is the workspace.
    pub workdir: Option<PathBuf>,
    /// Host paths to show read-only.
    pub ro: Vec<Share>,
    /// Host paths to show writable.
    pub rw: Vec<Share>,
    /// Toolchains to show from the caller's home directory, under a throw-away layer.
    pub with: Vec<Toolchain>,
    #[serde(with = "serialize")]
    pub env: Vec<Variable>,
    /// The guest's user and group. By default they are the image's, or else the caller's.
    #[serde(with = "serialize")]
    pub user: Option<UserSpec>,
    /// A directory to use, under a throw-away layer, instead of the host's system directories.
    pub rootfs: Option<PathBuf>,

    /// An image to use instead of the host's system directories: a name, an id, `oci:DIR[:TAG]` or `docker-archive:FILE`.
    pub image: Option<String>,
    /// The program that takes the place of the image's `ENTRYPOINT`. Empty for none.
    pub entrypoint: Option<String>,
    /// The limit on what is written over the image, in bytes.
    pub disk: Option<u64>,

    /// Files that the guest cannot see.
    #[serde(with = "serialize")]
    pub hide: Vec<Glob>,
    /// Files that the guest cannot change.
    #[serde(with = "serialize")]
    pub protect: Vec<Glob>,
    /// Lets the guest change git's hooks and config, which the host runs.
    pub writable_git: bool,

    /// Keeps changes to the workspace in a layer, until they are applied.
    pub review: bool,
    /// Where a review expects changes.
    #[serde(with = "serialize")]
    pub scope: Vec<Glob>,

    /// Every process is killed this long after the start.
    #[serde(with = "serialize")]
    pub timeout: Option<Duration>,
    /// The sandbox outlives its caller and its first process.
    pub detach: bool,
    /// Names the sandbox while it runs, and its review.
    #[serde(with = "serialize")]
    pub name: Option<Name>,

    /// The audit log, or a directory for a new one.
    pub audit: Option<PathBuf>,
    /// The size in bytes at which the audit log stops the sandbox.
    pub audit_limit: Option<u64>,
    /// The caller's own name for the task, for the audit log.
    pub task_id: Option<String>,

    /// The limit on memory, in bytes.
    pub memory: Option<u64>,
    /// The limit on CPU time, in cores.
    pub cpus: Option<f64>,
    /// The limit on processes and threads.
    pub pids: Option<u64>,

    #[serde(with = "serialize")]
    pub allow_host: Vec<Rule>,
    pub network: Option<NetworkMode>,
    /// Guest ports that the host may connect to.
    #[serde(with = "serialize")]
    pub publish: Vec<Publication>,
    /// Variables of the caller's that the guest may use in HTTPS headers, without seeing their values.
    #[serde(with = "serialize")]
    pub secret: Vec<Secret>,
    /// Narrows the network from the start, until `Client::set_filter` replaces it. No flag sets it. The Sentry gets a copy of
    /// the policy's memory, so leave confidential headers to `set_filter`, and name only their hosts here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<client::protocol::NetworkFilter>,

    /// The absolute path of the file that the policy came from, which a guest must not change.
    pub file: Option<PathBuf>,
    /// The SHA-256 of that file.
    pub digest: Option<String>,
    /// `cloison verify` has replaced the workspace, so the patterns need not match anything in it.
    #[serde(skip)]
    pub has_decoy_workspace: bool,
}

fn joined<T>(first: Vec<T>, second: Vec<T>) -> Vec<T> {
    first.into_iter().chain(second).collect()
}

impl Policy {
    /// Adds `flags` to a policy from a file. Lists are joined, and a single value in `flags` replaces the file's.
    pub fn overlaid_with(self, flags: Self) -> Self {
        Self {
            no_workspace: flags.no_workspace || self.no_workspace && flags.workspace.is_none(),
            workspace: flags.workspace.or(self.workspace.filter(|_| !flags.no_workspace)),
            workdir: flags.workdir.or(self.workdir),
            ro: joined(self.ro, flags.ro),
            rw: joined(self.rw, flags.rw),
            with: joined(self.with, flags.with),
            env: joined(self.env, flags.env),
            user: flags.user.or(self.user),
            rootfs: flags.rootfs.or(self.rootfs),
            image: flags.image.or(self.image),
            entrypoint: flags.entrypoint.or(self.entrypoint),
            disk: flags.disk.or(self.disk),
            hide: joined(self.hide, flags.hide),
            protect: joined(self.protect, flags.protect),
            writable_git: self.writable_git || flags.writable_git,
            review: self.review || flags.review,
            name: flags.name.or(self.name),
            scope: joined(self.scope, flags.scope),
            timeout: flags.timeout.or(self.timeout),
            detach: self.detach || flags.detach,
            audit: flags.audit.or(self.audit),
            audit_limit: flags.audit_limit.or(self.audit_limit),
            task_id: flags.task_id.or(self.task_id),
            memory: flags.memory.or(self.memory),
            cpus: flags.cpus.or(self.cpus),
            pids: flags.pids.or(self.pids),
            allow_host: joined(self.allow_host, flags.allow_host),
            network: flags.network.or(self.network),
            publish: joined(self.publish, flags.publish),
            secret: joined(self.secret, flags.secret),
            filter: flags.filter.or(self.filter),
            file: self.file,
            digest: self.digest,
            has_decoy_workspace: self.has_decoy_workspace,
        }
    }

    /// Refuses the values that no flag or file could have given.
    pub fn validate(&self) -> Result<()> {
        fn check<T>(
            key: &str,
            value: Option<impl ToString>,
            parse: fn(&str) -> Result<T, &'static str>,
        ) -> Result<()> {
            value
                .map(|value| parse(&value.to_string()))
                .transpose()
                .map(drop)
                .map_err(|error| anyhow!("{key}: {error}"))
        }
        check("memory", self.memory, values::parse_size)?;
        check("audit-limit", self.audit_limit, values::parse_size)?;
        check("cpus", self.cpus, values::parse_cores)?;
        check("pids", self.pids, values::parse_count)?;
        check("timeout", self.timeout.map(humantime::format_duration), values::parse_duration)?;
        check("disk", self.disk, values::parse_size)?;
        check("user", self.user.as_ref(), str::parse::<UserSpec>)?;
        check("workdir", self.workdir.as_deref().map(Path::display), values::parse_guest_path)?;
        check("name", self.name.as_ref().map(|name| &name.0), str::parse::<Name>)?;
        for (share, writable) in self.shares() {
            let is_valid = share.target.as_deref().is_none_or(|it| it.is_absolute() && !values::goes_up(it));
            ensure!(
                is_valid,
                "{}: the destination must be absolute, without \"..\"",
                if writable { "rw" } else { "ro" }
            );
        }
        for Variable { name, value } in &self.env {
            let (name, value) =
                (name.as_encoded_bytes(), value.as_deref().unwrap_or_default().as_encoded_bytes());
            ensure!(!name.is_empty() && !name.contains(&b'='), "env: a variable needs a name, without =");
            ensure!(!name.contains(&0) && !value.contains(&0), "env: a variable cannot hold a NUL");
        }
        Ok(())
    }

    /// Refuses settings that exclude each other, and those that need another.
    pub fn check_combinations(&self) -> Result<()> {
        let has_image = self.image.is_some();
        ensure!(self.review || self.scope.is_empty(), "--scope needs --review");
        ensure!(!self.detach || self.name.is_some(), "--detach needs --name");
        ensure!(has_image || self.entrypoint.is_none(), "--entrypoint needs --image");
        ensure!(
            has_image || self.disk.is_none(),
            "--disk needs --image: other sandboxes keep their own files in memory"
        );
        ensure!(!has_image || self.rootfs.is_none(), "--image and --rootfs cannot be used together");
        ensure!(
            !self.no_workspace || self.workspace.is_none(),
            "--workspace and --no-workspace cannot be used together"
        );
        ensure!(!self.no_workspace || !self.review, "--review needs a workspace");
        Ok(())
    }

    /// The rules for the network gofer. `None` if neither `network` nor `allow-host` is set.
    pub fn egress(&self) -> Option<gofer::net::Policy> {
        let reach = if self.network == Some(NetworkMode::Open) { Reach::Public } else { Reach::Nothing };
        (self.network.is_some() || !self.allow_host.is_empty())
            .then(|| gofer::net::Policy { reach, rules: self.allow_host.clone() })
    }

    /// How long the sandbox may run. `None` if it has no deadline.
    pub fn lifetime(&self) -> Option<Duration> {
        self.timeout.or(self.detach.then_some(DETACHED_TIMEOUT))
    }

    /// The workspace's canonical path.
    pub fn find_workspace(&self) -> Result<PathBuf> {
        if let Some(chosen) = &self.workspace {
            let path = chosen.canonicalize().with_context(|| format!("workspace {}", chosen.display()))?;
            ensure!(path.is_dir(), "workspace {} is not a directory", chosen.display());
            return Ok(path);
        }
        let current = std::env::current_dir().context("cannot find the current directory")?;
        ensure!(
            current != Path::new("/") && !home().is_some_and(|home| home.starts_with(&current)),
            "{0} holds your home directory, so it is not shared unasked: run from a project's directory, or pass --workspace {0}",
            current.display()
        );
        Ok(current)
    }

    /// The `rw` and `ro` shares, each with whether it is writable.
    pub fn shares(&self) -> impl Iterator<Item = (&Share, bool)> {
        self.rw.iter().map(|share| (share, true)).chain(self.ro.iter().map(|share| (share, false)))
    }
}

/// The canonical path of the caller's home directory.
pub fn home() -> Option<PathBuf> {
    std::env::home_dir()?.canonicalize().ok()
}
