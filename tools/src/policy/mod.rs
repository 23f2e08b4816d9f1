//! What a sandbox is granted. Flags and a TOML file each give a `Policy`, and the plan is made from their union.

mod aliases;
pub mod check;
mod file;
pub mod placing;
#[cfg(test)]
mod properties;
pub mod rules;
pub mod secrets;
pub mod toolchain;
pub mod values;

use crate::network::{PolicyArguments, Publication};
use anyhow::{Context, Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use std::path::{Path, PathBuf};
use std::time::Duration;
use toolchain::Toolchain;
use values::{Glob, Name, Share, Variable};

/// How long a detached sandbox lives, unless it is told.
const DETACHED_TIMEOUT: Duration = Duration::from_secs(3600);

// Each flag's name is also its key in a file.
#[derive(clap::Args, Default)]
pub struct Policy {
    /// The directory that the command starts in and may change [default: the current one]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Show a host directory or file, read-only
    #[arg(long, value_name = "SRC[:DST]", value_parser = OsStringValueParser::new().try_map(Share::parse))]
    pub ro: Vec<Share>,
    /// Show a host directory or file, writable
    #[arg(long, value_name = "SRC[:DST]", value_parser = OsStringValueParser::new().try_map(Share::parse))]
    pub rw: Vec<Share>,
    /// Show toolchains from your home directory, under a throw-away layer
    #[arg(long, value_name = "TOOLCHAIN", value_delimiter = ',')]
    pub with: Vec<Toolchain>,
    /// Set a variable, or pass one in from your environment
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    pub env: Vec<Variable>,
    /// Run as this user inside the sandbox [default: your own ids]
    #[arg(short, long, value_name = "UID[:GID]", value_parser = values::parse_ids)]
    pub user: Option<(u32, u32)>,
    /// Use this directory, under a throw-away layer, instead of the host's system directories
    #[arg(long, value_name = "DIR")]
    pub rootfs: Option<PathBuf>,

    /// Make these files invisible, in gitignore syntax
    #[arg(long, value_name = "GLOB", help_heading = "Path rules")]
    pub hide: Vec<Glob>,
    /// Make these files read-only, in gitignore syntax
    #[arg(long, value_name = "GLOB", help_heading = "Path rules")]
    pub protect: Vec<Glob>,
    /// Let the command read and change all of git's files, even the hooks and config that the host runs
    #[arg(long, help_heading = "Path rules")]
    pub writable_git: bool,

    /// Keep changes to the workspace in a layer, for `cloison diff` and `cloison apply`
    #[arg(long, help_heading = "Review")]
    pub review: bool,
    /// Where changes are expected, in gitignore syntax; `cloison diff` flags the others
    #[arg(long, value_name = "GLOB", help_heading = "Review")]
    pub scope: Vec<Glob>,

    /// End every process after this long, such as 90s or 10m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = values::parse_duration, help_heading = "Lifetime")]
    pub timeout: Option<Duration>,
    /// Return at once, and keep the sandbox for `cloison exec`: for an hour, without --timeout
    #[arg(short, long, help_heading = "Lifetime")]
    pub detach: bool,
    /// The name of the sandbox while it runs, and of its review
    #[arg(long, help_heading = "Lifetime")]
    pub name: Option<Name>,

    /// Add a record of the run to this file, or to a new one in this directory
    #[arg(long, value_name = "FILE", help_heading = "Audit")]
    pub audit: Option<PathBuf>,
    /// Stop the run when the log reaches this size [default: 64M]
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Audit")]
    pub audit_limit: Option<u64>,
    /// Your own name for the task, to go in the log
    #[arg(long, value_name = "TEXT", help_heading = "Audit")]
    pub task_id: Option<String>,

    /// The most memory that the sandbox may use, such as 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Limits")]
    pub memory: Option<u64>,
    /// How many cores' worth of time it may use, such as 0.5 or 2
    #[arg(long, value_name = "NUMBER", value_parser = values::parse_cores, help_heading = "Limits")]
    pub cpus: Option<f64>,
    /// The most processes and threads that it may have
    #[arg(long, value_name = "NUMBER", value_parser = values::parse_count, help_heading = "Limits")]
    pub pids: Option<u64>,

    #[command(flatten)]
    pub network: PolicyArguments,
    /// Let the host reach a server of the guest's, on 127.0.0.1 unless ADDR is given
    #[arg(long, value_name = "[ADDR:]HOSTPORT:PORT", help_heading = "Network")]
    pub publish: Vec<Publication>,
    /// Let the command use a variable of yours in HTTPS headers to this host, without seeing it
    #[arg(long, value_name = "NAME@HOST[:PORT]", help_heading = "Network")]
    pub secret: Vec<gofer::net::Secret>,

    /// The absolute path of the file that it came from, which a guest must not change.
    #[arg(skip)]
    pub file: Option<PathBuf>,
    /// Its workspace is not the one that its patterns were written for.
    #[arg(skip)]
    pub has_decoy_workspace: bool,
    /// The SHA-256 of that file.
    #[arg(skip)]
    pub digest: Option<String>,
}

fn joined<T>(first: Vec<T>, second: Vec<T>) -> Vec<T> {
    first.into_iter().chain(second).collect()
}

impl Policy {
    /// Lists are joined, and of two single values that of `flags` wins.
    pub fn overlaid_with(self, flags: Self) -> Self {
        Self {
            workspace: flags.workspace.or(self.workspace),
            ro: joined(self.ro, flags.ro),
            rw: joined(self.rw, flags.rw),
            with: joined(self.with, flags.with),
            env: joined(self.env, flags.env),
            user: flags.user.or(self.user),
            rootfs: flags.rootfs.or(self.rootfs),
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
            network: PolicyArguments {
                allow_host: joined(self.network.allow_host, flags.network.allow_host),
                network: flags.network.network.or(self.network.network),
            },
            publish: joined(self.publish, flags.publish),
            secret: joined(self.secret, flags.secret),
            file: self.file,
            digest: self.digest,
            has_decoy_workspace: self.has_decoy_workspace,
        }
    }

    pub fn lifetime(&self) -> Option<Duration> {
        self.timeout.or(self.detach.then_some(DETACHED_TIMEOUT))
    }

    /// Without links.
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

    /// Each with whether it is writable.
    pub fn shares(&self) -> impl Iterator<Item = (&Share, bool)> {
        self.rw.iter().map(|share| (share, true)).chain(self.ro.iter().map(|share| (share, false)))
    }
}

/// The caller's, without links.
pub fn home() -> Option<PathBuf> {
    std::env::home_dir()?.canonicalize().ok()
}
