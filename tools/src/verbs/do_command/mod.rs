//! `cloison do`

mod tree;
mod user;

use crate::cli::Global;
use crate::host;
use crate::network::{PolicyArguments, Publication};
use crate::plan::{Plan, TerminalUse, path_bytes};
use crate::supervisor::Sandbox;
use abi::capability::Caps;
use anyhow::{Context, Result, ensure};
use sentry::config::{CapabilityConfig, KernelConfig, ProcessConfig};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use user::User;

const EXAMPLES: &str = "\
Examples:
  cloison do -- python3 -m pytest
  cloison do --ro ~/datasets:/data --env SEED=1 -- ./train.sh
  cloison do --allow-host pypi.org --allow-host files.pythonhosted.org -- pip install rich
  cloison do --publish 8080:3000 -- npm run dev
  cloison do --user 0 --rootfs ./debian -- sh";

const HOSTNAME: &str = "cloison";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Each is asked for by name, so that no copy of the rest of the environment is ever made.
const INHERITED_VARIABLES: [&str; 18] = [
    "PATH",
    "TERM",
    "TZ",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_ADDRESS",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The directory that the command starts in and may change [default: the current one]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Show a host directory or file, read-only
    #[arg(long, value_name = "SRC[:DST]")]
    ro: Vec<OsString>,
    /// Show a host directory or file, writable
    #[arg(long, value_name = "SRC[:DST]")]
    rw: Vec<OsString>,
    /// Set a variable, or pass one in from your environment
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Run as this user inside the sandbox [default: your own ids]
    #[arg(short, long, value_name = "UID[:GID]", value_parser = user::parse_ids)]
    user: Option<(u32, u32)>,
    /// Use this directory, under a throw-away layer, instead of the host's system directories
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    network: PolicyArguments,
    /// Let the host reach a server of the guest's, on 127.0.0.1 unless ADDR is given
    #[arg(long, value_name = "[ADDR:]HOSTPORT:PORT")]
    publish: Vec<Publication>,
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    let user = User::new(arguments.user, arguments.rootfs.as_deref());
    let workspace = workspace(arguments.workspace.as_deref())?;
    let (exports, mounts) = tree::plan(&arguments, &workspace, &user)?;
    let network = arguments.network.plan(&arguments.publish)?;
    let kernel = KernelConfig {
        hostname: HOSTNAME.into(),
        mounts,
        masked_paths: Vec::new(),
        read_only_paths: Vec::new(),
        memory_bytes: host::memory_bytes(),
        strace: global.strace,
    };
    // These are the guest kernel's capabilities, and mean nothing on the host.
    let (all, none) = (Caps::all().bits(), 0);
    let held = if user.uid == 0 { all } else { none };
    let umask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(umask);
    let process = ProcessConfig {
        environment: environment(&arguments.env, &user.home)?,
        arguments: arguments.command.into_iter().map(OsString::into_vec).collect(),
        directory: path_bytes(workspace),
        uid: user.uid,
        gid: user.gid,
        groups: Vec::new(),
        capabilities: CapabilityConfig {
            bounding: all,
            effective: held,
            permitted: held,
            inheritable: none,
            ambient: none,
        },
        no_new_privileges: true,
        umask: umask.as_raw_mode(),
        limits: Vec::new(),
        is_init: false,
    };
    Sandbox::create(Plan {
        backend: global.backend(),
        exports,
        network,
        kernel,
        process,
        terminal: TerminalUse::AsCaller,
        limits: Default::default(),
    })?
    .run()
}

fn workspace(chosen: Option<&Path>) -> Result<PathBuf> {
    if let Some(chosen) = chosen {
        let path = chosen.canonicalize().with_context(|| format!("workspace {}", chosen.display()))?;
        ensure!(path.is_dir(), "workspace {} is not a directory", chosen.display());
        return Ok(path);
    }
    let current = std::env::current_dir().context("cannot find the current directory")?;
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    ensure!(
        current != Path::new("/") && !home.is_some_and(|home| home.starts_with(&current)),
        "{0} holds your home directory, so it is not shared unasked: run from a project's directory, or pass --workspace {0}",
        current.display()
    );
    Ok(current)
}

fn environment(requests: &[OsString], home: &Path) -> Result<Vec<Vec<u8>>> {
    let mut variables = BTreeMap::<&OsStr, OsString>::new();
    variables.extend([("PATH".as_ref(), DEFAULT_PATH.into()), ("HOME".as_ref(), home.into())]);
    for request in INHERITED_VARIABLES.iter().map(OsStr::new).chain(requests.iter().map(OsString::as_os_str))
    {
        let mut parts = request.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().filter(|name| !name.is_empty()).context("--env needs a name")?;
        variables.extend(
            parts.next().map(OsString::from).or_else(|| std::env::var_os(name)).map(|value| (name, value)),
        );
    }
    Ok(variables
        .into_iter()
        .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat())
        .collect())
}
