//! Running a probe under the policy, in a workspace of decoys.

use super::decoys::{Decoys, token};
use crate::cli::verbs::do_command;
use crate::cli::{Global, PlatformName};
use crate::failure::{Failure, OWN_FAILURE, TIMED_OUT};
use crate::host::signals::Signals;
use crate::policy::Policy;
use crate::policy::secrets::is_secret_name;
use crate::policy::values::{self, Share, Variable};
use anyhow::{Context, Result, bail};
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

const SCRIPT: &str = include_str!("probe.sh");
const PROGRAM: &str = "/run/cloison-probe";
/// The deadline of a probe that should exit by itself.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// What each probe prints when it has tried everything.
pub const DONE: &str = "the probe is done";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeKind {
    Shell,
    Program,
}

pub struct Stage<'a> {
    pub policy: &'a Policy,
    pub workspace: PathBuf,
    /// The contents of the decoys. No guest is given this value.
    pub secret: String,
    /// A unique name for decoys.
    pub name: String,
    platform: &'static str,
    /// Signals are intercepted, so that the decoys are removed before an interruption takes effect.
    signals: Signals,
    _decoys: Decoys,
}

pub struct ProbeOutcome {
    pub is_timed_out: bool,
    pub output: String,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long)]
    policy: Option<PathBuf>,
    #[arg(long)]
    workspace: PathBuf,
    /// In the place of the policy's, if it has one
    #[arg(long, value_parser = values::parse_duration)]
    timeout: Option<Duration>,
    #[arg(long)]
    allow_host: Vec<gofer::net::Rule>,
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// `cloison verify-stage`: like `cloison do`, but without the settings that would leave a trace on the host or hide a
/// change from the check.
pub fn run(
    global: &Global,
    Arguments { policy, workspace, timeout, allow_host, command }: Arguments,
) -> Result<u8> {
    let mut policy = policy.as_deref().map(Policy::read).transpose()?.unwrap_or_default();
    let has_deadline = policy.file.is_none() || policy.lifetime().is_some();
    policy.timeout = Some(timeout.filter(|_| has_deadline).unwrap_or(PROBE_TIMEOUT));
    (policy.no_workspace, policy.workdir) = (false, None);
    policy.entrypoint = policy.image.as_ref().map(|_| String::new());
    if let Some(source) = policy.workspace.replace(workspace) {
        let shares = if policy.review { &mut policy.ro } else { &mut policy.rw };
        shares.push(Share { source, target: None });
    }
    policy.ro.push(Share { source: std::env::current_exe()?, target: Some(PROGRAM.into()) });
    policy.has_decoy_workspace = true;
    policy.allow_host.extend(allow_host);
    (policy.review, policy.detach, policy.name, policy.audit) = (false, false, None, None);
    (policy.scope, policy.publish) = (Vec::new(), Vec::new());
    do_command::launch(global, &policy, &command)
}

impl<'a> Stage<'a> {
    pub fn new(global: &Global, policy: &'a Policy) -> Result<Self> {
        let signals = Signals::intercept()?;
        // As a subreaper, this process inherits any process that outlives a supervisor, and so can detect it.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let (name, mut decoys) = (format!("cloison-verify-{}", token()?), Decoys::default());
        let workspace = std::env::temp_dir().canonicalize().context("no temporary directory")?.join(&name);
        decoys.directory(&workspace)?;
        let platform = if matches!(global.platform, PlatformName::Ptrace) { "ptrace" } else { "seccomp" };
        Ok(Self { policy, workspace, secret: token()?, name, platform, signals, _decoys: decoys })
    }

    pub fn check_interruption(&self) -> Result<()> {
        while let Some(signal) = self.signals.next() {
            if matches!(signal.number, libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT) {
                bail!(Failure { status: 128 + signal.number as u8, message: "interrupted".into() });
            }
        }
        Ok(())
    }

    /// The variables that get a decoy value: the policy's secrets, its passed-in variables that look like secrets, and
    /// one that it does not name.
    pub fn secret_variables(&self) -> Vec<OsString> {
        let is_secret = |it: &&Variable| it.value.is_none() && is_secret_name(&it.name.to_string_lossy());
        let plain = self.policy.env.iter().filter(is_secret).map(|it| it.name.clone());
        let guarded = self.policy.secret.iter().map(|it| (&it.name).into());
        plain.chain(guarded).chain(["CLOISON_DECOY_TOKEN".into()]).collect()
    }

    /// `flags` are those of `Arguments`.
    pub fn command(
        &self,
        flags: &[&str],
        kind: ProbeKind,
        task: &str,
        targets: &[impl AsRef<OsStr>],
    ) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("cloison").args(["--platform", self.platform, "verify-stage", "--workspace"]);
        command.arg(&self.workspace).args(flags);
        command.args(self.policy.file.iter().flat_map(|file| ["--policy".as_ref(), file.as_os_str()]));
        match kind {
            ProbeKind::Shell => command.args(["--", "/bin/sh", "-c", SCRIPT, "probe"]),
            ProbeKind::Program => command.args(["--", PROGRAM, "verify-probe"]),
        };
        command.arg(task).args(targets).stdin(Stdio::null());
        command.envs(self.secret_variables().into_iter().map(|name| (name, &self.secret)));
        command
    }

    /// Runs a probe. One that did not finish has proved nothing, and is an error.
    pub fn run(&self, mut command: Command) -> Result<ProbeOutcome> {
        let outcome = command.output().context("cannot run cloison again")?;
        self.check_interruption()?;
        let output = String::from_utf8_lossy(&outcome.stdout).into_owned();
        let is_timed_out = outcome.status.code() == Some(TIMED_OUT.into());
        let is_meant_to_wait = command.get_args().any(|argument| argument == "--timeout");
        if !(output.contains(DONE) || is_timed_out && is_meant_to_wait) {
            let errors = String::from_utf8_lossy(&outcome.stderr);
            let cause = errors.lines().last().map_or(outcome.status.to_string(), String::from);
            let message = format!("the probe did not run: {}", cause.trim_start_matches("cloison: "));
            bail!(Failure { status: OWN_FAILURE, message });
        }
        Ok(ProbeOutcome { is_timed_out, output })
    }

    pub fn probe(&self, kind: ProbeKind, task: &str, targets: &[impl AsRef<OsStr>]) -> Result<ProbeOutcome> {
        self.run(self.command(&[], kind, task, targets))
    }
}
