//! `cloison exec`

use crate::cli::Global;
use crate::cli::{detach, engine::EngineFlags};
use crate::container::Container;
use crate::host::signals::Signals;
use crate::oci;
use crate::plan::TerminalUse;
use crate::policy::user::{Account, Id, MAX_DATABASE_SIZE, UserSpec};
use crate::proxy::ProcessProxy;
use abi::capability::Caps;
use anyhow::{Context, Result, ensure};
use client::protocol::{ProcessSpec, WindowSize};
use client::{Bytes, Client};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cloison exec --tty web -- sh")]
pub struct Arguments {
    /// A file that holds a process object, as in config.json, instead of COMMAND
    #[arg(short, long, value_name = "FILE", conflicts_with = "command")]
    process: Option<PathBuf>,
    /// Return once the process runs
    #[arg(short, long)]
    detach: bool,
    /// Give the process a terminal
    #[arg(short, long)]
    tty: bool,
    /// The directory to start in
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Set a variable, or pass one in from your environment
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Run as this user
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<UserSpec>,
    /// Add a supplementary group
    #[arg(short = 'g', long, value_name = "GID")]
    additional_gids: Vec<u32>,
    /// Add a capability of the guest's kernel
    #[arg(short, long, value_name = "NAME", value_parser = parse_capability)]
    cap: Vec<Caps>,
    /// Let no program that the process executes gain privileges
    #[arg(long)]
    no_new_privs: bool,
    #[command(flatten)]
    engine: EngineFlags,
    /// The container
    id: String,
    /// The program and its arguments. All else is as for the container's first process
    #[arg(required_unless_present = "process", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Numbers change only the ids that they give, as under runc. A name brings its groups from the sandbox's files.
fn set_user(spec: &mut ProcessSpec, user: &UserSpec, client: &Client) -> Result<()> {
    let has_name = [&user.user].into_iter().chain(&user.group).any(|id| matches!(id, Id::Name(_)));
    let (mut passwd, mut group) = (Vec::new(), Vec::new());
    for (path, contents) in
        [("/etc/passwd", &mut passwd), ("/etc/group", &mut group)].into_iter().filter(|_| has_name)
    {
        client
            .files_as(0, 0)
            .read(path, 0..MAX_DATABASE_SIZE, contents)
            .with_context(|| format!("cannot read {path}"))?;
    }
    let Account { uid, gid, groups, .. } = user.look_up(&passwd, &group).map_err(anyhow::Error::msg)?;
    (spec.uid, spec.gid) = (Some(uid), gid.or(spec.gid));
    if has_name {
        spec.groups = Some(groups.into_iter().chain(gid).collect());
    }
    Ok(())
}

fn parse_capability(name: &str) -> Result<Caps, &'static str> {
    Caps::from_name(name.strip_prefix("CAP_").unwrap_or(name)).ok_or("unknown capability")
}

impl Arguments {
    /// A sandbox that was made from a policy gives a command the caller's terminal, as `cloison do` does.
    fn describe(&self, is_bundle: bool) -> Result<(ProcessSpec, (TerminalUse, WindowSize))> {
        let (mut spec, (mut terminal, size)) = match &self.process {
            Some(path) => oci::load_process(path)?,
            None => {
                let terminal =
                    if is_bundle || self.detach { TerminalUse::Never } else { TerminalUse::AsCaller };
                (ProcessSpec::new(&self.command), (terminal, WindowSize::default()))
            }
        };
        if self.tty {
            terminal = TerminalUse::Always;
        }
        if let Some(directory) = &self.cwd {
            ensure!(directory.is_absolute(), "--cwd must be an absolute path");
            spec.cwd = Some(directory.into());
        }
        for request in &self.env {
            let mut parts = request.as_bytes().splitn(2, |byte| *byte == b'=');
            let name = parts.next().filter(|name| !name.is_empty()).context("--env needs a name")?;
            let own = || std::env::var_os(std::ffi::OsStr::from_bytes(name)).map(OsString::into_vec);
            let value = parts.next().map(Vec::from).or_else(own);
            spec.env.extend(value.map(|value| Bytes([name, b"=", &value].concat())));
        }
        spec.additional_groups.extend(&self.additional_gids);
        spec.additional_capabilities = self.cap.iter().copied().collect::<Caps>().bits();
        spec.no_new_privileges |= self.no_new_privs;
        spec.events = true;
        Ok((spec, (terminal, size)))
    }
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    let preserved = detach::preserved(arguments.engine.preserve_fds)?;
    let container = Container::open(&global.state_root(), &arguments.id)?;
    let client = container.connect()?;
    let (mut spec, terminal) = arguments.describe(container.record()?.origin.is_bundle())?;
    arguments.user.iter().try_for_each(|user| set_user(&mut spec, user, &client))?;
    arguments.engine.run(arguments.detach, terminal, |announce| {
        let (proxy, streams) = ProcessProxy::new(Signals::intercept()?, terminal.0, &preserved)?;
        let process = client.exec(spec, streams)?;
        announce()?;
        proxy.follow(&client, &process)
    })
}
