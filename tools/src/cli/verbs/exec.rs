//! `cloison exec`

use crate::cli::Global;
use crate::cli::{detach, engine::EngineFlags};
use crate::container::Container;
use crate::host::signals::Signals;
use crate::oci;
use crate::plan::{TerminalUse, path_bytes};
use crate::proxy::ProcessProxy;
use crate::supervisor::requests::Template;
use abi::capability::Caps;
use anyhow::{Context, Result, ensure};
use sentry::config::{ProcessConfig, WindowSize};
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
    #[arg(short, long, value_name = "UID[:GID]", value_parser = parse_user)]
    user: Option<(u32, Option<u32>)>,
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

fn parse_user(text: &str) -> Result<(u32, Option<u32>), &'static str> {
    let id = |text: &str| {
        text.parse().ok().filter(|id| *id != u32::MAX).ok_or("expected numbers, such as 1000:1000")
    };
    let (uid, gid) = text.split_once(':').map_or((text, None), |(uid, gid)| (uid, Some(gid)));
    Ok((id(uid)?, gid.map(id).transpose()?))
}

fn parse_capability(name: &str) -> Result<Caps, &'static str> {
    Caps::from_name(name.strip_prefix("CAP_").unwrap_or(name)).ok_or("unknown capability")
}

impl Arguments {
    fn describe(&self, template: Template) -> Result<(ProcessConfig, (TerminalUse, WindowSize))> {
        let (mut config, (mut terminal, size)) = match &self.process {
            Some(path) => oci::load_process(path, &template.config)?,
            None => {
                let arguments = self.command.iter().cloned().map(OsString::into_vec).collect();
                let follows_caller = template.terminal == TerminalUse::AsCaller && !self.detach;
                let terminal = if follows_caller { TerminalUse::AsCaller } else { TerminalUse::Never };
                (ProcessConfig { arguments, ..template.config }, (terminal, WindowSize::default()))
            }
        };
        if self.tty {
            terminal = TerminalUse::Always;
        }
        if let Some(directory) = &self.cwd {
            ensure!(directory.is_absolute(), "--cwd must be an absolute path");
            config.directory = path_bytes(directory);
        }
        for request in &self.env {
            let mut parts = request.as_bytes().splitn(2, |byte| *byte == b'=');
            let name = parts.next().filter(|name| !name.is_empty()).context("--env needs a name")?;
            let own = || std::env::var_os(std::ffi::OsStr::from_bytes(name)).map(OsString::into_vec);
            if let Some(value) = parts.next().map(Vec::from).or_else(own) {
                let prefix = [name, b"="].concat();
                config.environment.retain(|entry| !entry.starts_with(&prefix));
                config.environment.push([prefix, value].concat());
            }
        }
        if let Some((uid, gid)) = self.user {
            (config.uid, config.gid) = (uid, gid.unwrap_or(config.gid));
        }
        config.groups.extend(&self.additional_gids);
        let sets = &mut config.capabilities;
        for set in [&mut sets.bounding, &mut sets.effective, &mut sets.permitted] {
            *set |= self.cap.iter().copied().collect::<Caps>().bits();
        }
        config.no_new_privileges |= self.no_new_privs;
        Ok((config, (terminal, size)))
    }
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    let preserved = detach::preserved(arguments.engine.preserve_fds)?;
    let connection = Container::open(&global.state_root(), &arguments.id)?.connect()?;
    let (config, terminal) = arguments.describe(connection.template()?)?;
    arguments.engine.run(arguments.detach, terminal, |announce| {
        let (proxy, program, fds) = ProcessProxy::new(Signals::intercept()?, config, terminal.0, &preserved)?;
        connection.exec(program, fds)?;
        announce()?;
        connection.follow(proxy)
    })
}
