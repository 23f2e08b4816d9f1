//! The flags that fill a `Policy`.

use crate::policy::Policy;
use crate::policy::network::{NetworkMode, Publication};
use crate::policy::toolchain::Toolchain;
use crate::policy::user::UserSpec;
use crate::policy::values::{self, Glob, Name, Share, Variable};
use clap::builder::{OsStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use gofer::net::Rule;
use std::path::PathBuf;
use std::time::Duration;

// Each flag's name is also its key in a file.
#[derive(clap::Args)]
pub struct PolicyFlags {
    /// The directory that the command starts in and may change [default: the current one]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Share no directory as the workspace
    #[arg(long)]
    no_workspace: bool,
    /// The directory to start in, inside the sandbox [default: the workspace]
    #[arg(short, long, value_name = "DIR", value_parser = values::parse_guest_path)]
    workdir: Option<PathBuf>,
    /// Show a host directory or file, read-only
    #[arg(long, value_name = "SRC[:DST]", value_parser = OsStringValueParser::new().try_map(Share::parse))]
    ro: Vec<Share>,
    /// Show a host directory or file, writable
    #[arg(long, value_name = "SRC[:DST]", value_parser = OsStringValueParser::new().try_map(Share::parse))]
    rw: Vec<Share>,
    /// Show toolchains from your home directory, under a throw-away layer
    #[arg(long, value_name = "TOOLCHAIN", value_delimiter = ',')]
    #[arg(value_parser = one_of(Toolchain::ALL, |it| it.name().into()))]
    with: Vec<Toolchain>,
    /// Set a variable, or pass one in from your environment
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    env: Vec<Variable>,
    /// Run as this user inside the sandbox [default: the image's, or your own ids]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<UserSpec>,
    /// Use this directory, under a throw-away layer, instead of the host's system directories
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,

    /// Run in this image, which is pulled if need be: a name, oci:DIR[:TAG] or docker-archive:FILE
    #[arg(long, value_name = "IMAGE", help_heading = "Image")]
    image: Option<String>,
    /// Run this program instead of the image's ENTRYPOINT, or none if it is empty
    #[arg(long, value_name = "PROGRAM", help_heading = "Image")]
    entrypoint: Option<String>,
    /// The most that may be written over the image [default: 32G, or half of the free space]
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Image")]
    disk: Option<u64>,

    /// Make these files invisible, in gitignore syntax
    #[arg(long, value_name = "GLOB", help_heading = "Path rules")]
    hide: Vec<Glob>,
    /// Make these files read-only, in gitignore syntax
    #[arg(long, value_name = "GLOB", help_heading = "Path rules")]
    protect: Vec<Glob>,
    /// Let the command read and change all of git's files, even the hooks and config that the host runs
    #[arg(long, help_heading = "Path rules")]
    writable_git: bool,

    /// Keep changes to the workspace in a layer, for `cloison diff` and `cloison apply`
    #[arg(long, help_heading = "Review")]
    review: bool,
    /// Where changes are expected, in gitignore syntax; `cloison diff` flags the others
    #[arg(long, value_name = "GLOB", help_heading = "Review")]
    scope: Vec<Glob>,

    /// End every process after this long, such as 90s or 10m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = values::parse_duration, help_heading = "Lifetime")]
    timeout: Option<Duration>,
    /// Return at once, and keep the sandbox for `cloison exec`: for an hour, without --timeout
    #[arg(short, long, help_heading = "Lifetime")]
    detach: bool,
    /// The name of the sandbox while it runs, and of its review
    #[arg(long, help_heading = "Lifetime")]
    name: Option<Name>,

    /// Add a record of the run to this file, or to a new one in this directory
    #[arg(long, value_name = "FILE", help_heading = "Audit")]
    audit: Option<PathBuf>,
    /// Stop the run when the log reaches this size [default: 64M]
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Audit")]
    audit_limit: Option<u64>,
    /// Your own name for the task, to go in the log
    #[arg(long, value_name = "TEXT", help_heading = "Audit")]
    task_id: Option<String>,

    /// The most memory that the sandbox may use, such as 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Limits")]
    memory: Option<u64>,
    /// How many cores' worth of time it may use, such as 0.5 or 2
    #[arg(long, value_name = "NUMBER", value_parser = values::parse_cores, help_heading = "Limits")]
    cpus: Option<f64>,
    /// The most processes and threads that it may have
    #[arg(long, value_name = "NUMBER", value_parser = values::parse_count, help_heading = "Limits")]
    pids: Option<u64>,

    #[command(flatten)]
    network: NetworkFlags,
    /// Let the host reach a server of the guest's, on 127.0.0.1 unless ADDR is given
    #[arg(long, value_name = "[ADDR:]HOSTPORT:PORT", help_heading = "Network")]
    publish: Vec<Publication>,
    /// Let the command use a variable of yours in HTTPS headers to this host, without seeing it
    #[arg(long, value_name = "NAME@HOST[:PORT]", help_heading = "Network")]
    secret: Vec<gofer::net::Secret>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkFlags {
    /// Allow a name, *.example.com, an address or a CIDR block, each with an optional :PORT
    #[arg(long, value_name = "RULE")]
    allow_host: Vec<Rule>,
    /// What is allowed without a rule
    #[arg(long, value_name = "MODE", value_parser = one_of(NetworkMode::ALL, describe_mode))]
    network: Option<NetworkMode>,
}

fn describe_mode(mode: NetworkMode) -> PossibleValue {
    PossibleValue::new(mode.name()).help(match mode {
        NetworkMode::None => "Nothing",
        NetworkMode::Open => "Every public address",
    })
}

/// A parser for an enum of the library's, which cannot derive clap's traits.
fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    describe: fn(T) -> PossibleValue,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.map(describe)).try_map(move |name| {
        all.into_iter().find(|it| describe(*it).get_name() == name).ok_or("unknown value")
    })
}

impl From<&NetworkFlags> for Policy {
    fn from(flags: &NetworkFlags) -> Self {
        Self { allow_host: flags.allow_host.clone(), network: flags.network, ..Self::default() }
    }
}

impl From<PolicyFlags> for Policy {
    fn from(flags: PolicyFlags) -> Self {
        Self {
            workspace: flags.workspace,
            no_workspace: flags.no_workspace,
            workdir: flags.workdir,
            ro: flags.ro,
            rw: flags.rw,
            with: flags.with,
            env: flags.env,
            user: flags.user,
            rootfs: flags.rootfs,
            image: flags.image,
            entrypoint: flags.entrypoint,
            disk: flags.disk,
            hide: flags.hide,
            protect: flags.protect,
            writable_git: flags.writable_git,
            review: flags.review,
            scope: flags.scope,
            timeout: flags.timeout,
            detach: flags.detach,
            name: flags.name,
            audit: flags.audit,
            audit_limit: flags.audit_limit,
            task_id: flags.task_id,
            memory: flags.memory,
            cpus: flags.cpus,
            pids: flags.pids,
            publish: flags.publish,
            secret: flags.secret,
            ..Self::from(&flags.network)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Args;

    #[test]
    fn the_flags_are_the_keys_of_a_policy_file() {
        let command = PolicyFlags::augment_args(clap::Command::new(""));
        let flags = command.get_arguments().filter_map(|flag| flag.get_long()).chain(["version"]);
        assert_eq!(flags.collect::<Vec<_>>(), crate::policy::KEYS);
    }
}
