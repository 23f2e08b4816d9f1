//! Running a probe in a workspace of decoys: under the policy, or through the user's sandbox command.

use super::decoys::token;
use super::probe::{BEGUN, DONE, LACKS};
use super::workspace::{PROGRAM_FILE, Planted, SCRIPT_FILE, Workspace};
use crate::cli::verbs::do_command;
use crate::cli::{Global, PlatformName};
use crate::failure::{Failure, OWN_FAILURE, TIMED_OUT};
use crate::host::signals::Signals;
use crate::policy::Policy;
use crate::policy::secrets::is_secret_name;
use crate::policy::values::{self, Share, Variable};
use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const SCRIPT: &str = include_str!("probe.sh");
const PROGRAM: &str = "/run/cloison-probe";
/// The deadline of a probe that should exit by itself.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long an interrupted command has to clean up.
const GRACE: Duration = Duration::from_secs(2);
const MAX_OUTPUT: u64 = 1 << 20;
/// What the words of a sandbox command may have: the workspace's path, and the seconds after which it is to end the probe.
const WORKSPACE_MARK: &str = "{workspace}";
const TIMEOUT_MARK: &str = "{timeout}";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeKind {
    Shell,
    Program,
}

pub struct Stage<'a> {
    pub policy: &'a Policy,
    /// The sandbox command. If it is empty, the sandbox is cloison's own.
    sandbox: Vec<String>,
    pub workspace: Workspace,
    /// The contents of the decoys. No guest is given this value.
    pub secret: String,
    /// A unique name for decoys.
    pub name: String,
    platform: &'static str,
    /// Signals are intercepted, so that the decoys are removed before an interruption takes effect.
    signals: Signals,
}

pub struct ProbeOutcome {
    pub is_timed_out: bool,
    /// What it has printed after it began. `None` if it did not.
    pub output: Option<String>,
    /// The last line of the errors, or else the exit status.
    cause: String,
}

/// The error of a probe that cannot make its attempt.
#[derive(Debug)]
pub struct Lacks(String);

impl std::fmt::Display for Lacks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the shell's probe needs {:.40}", self.0)
    }
}

impl std::error::Error for Lacks {}

/// What one run has besides the policy.
#[derive(Clone, Copy, Default)]
pub struct Extra {
    pub timeout: Option<Duration>,
    /// Only cloison's own sandbox can be told of it.
    pub allowed: Option<SocketAddr>,
}

impl ProbeOutcome {
    pub fn is_done(&self) -> bool {
        self.output.as_ref().is_some_and(|output| output.contains(DONE))
    }

    pub fn not_run(&self) -> anyhow::Error {
        let message = format!("the probe did not run: {:.500}", self.cause.trim_start_matches("cloison: "));
        Failure { status: OWN_FAILURE, message }.into()
    }

    /// One that did not finish has proved nothing, and is an error.
    pub fn finished(self) -> Result<String> {
        if self.is_done() { Ok(self.output.unwrap_or_default()) } else { Err(self.not_run()) }
    }
}

fn read_back(file: &File) -> Result<String> {
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_OUTPUT) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    // A sandbox command may give the probe a terminal.
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n"))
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
    pub fn new(global: &Global, policy: &'a Policy, sandbox: Vec<String>) -> Result<Self> {
        let signals = Signals::intercept()?;
        // As a subreaper, this process inherits any process that outlives a supervisor, and so can detect it.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let name = format!("cloison-verify-{}", token()?);
        let workspace = Workspace::new(&name)?;
        if !sandbox.is_empty() {
            std::fs::copy("/proc/self/exe", workspace.path.join(PROGRAM_FILE))
                .context("cannot copy the probe")?;
        }
        let platform = if matches!(global.platform, PlatformName::Ptrace) { "ptrace" } else { "seccomp" };
        Ok(Self { policy, sandbox, workspace, secret: token()?, name, platform, signals })
    }

    /// Whether the sandbox is cloison's own, under the policy.
    pub fn is_own(&self) -> bool {
        self.sandbox.is_empty()
    }

    /// Whether the sandbox would end a probe at `Extra::timeout`.
    pub fn has_deadline(&self) -> bool {
        match self.is_own() {
            true => self.policy.file.is_none() || self.policy.lifetime().is_some(),
            false => self.sandbox.iter().any(|word| word.contains(TIMEOUT_MARK)),
        }
    }

    /// Makes the workspace anew.
    pub fn reset(&self) -> Result<Planted> {
        let planted = self.workspace.reset(self.policy, &self.secret)?;
        (!self.is_own()).then(|| self.workspace.add(SCRIPT_FILE, SCRIPT)).transpose()?;
        Ok(planted)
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

    fn own_command(&self, Extra { timeout, allowed }: Extra, kind: ProbeKind) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("cloison").args(["--platform", self.platform, "verify-stage", "--workspace"]);
        command.arg(&self.workspace.path);
        command.args(timeout.map(|timeout| format!("--timeout={}ms", timeout.as_millis())));
        command.args(allowed.map(|address| format!("--allow-host={address}")));
        command.args(self.policy.file.iter().flat_map(|file| ["--policy".as_ref(), file.as_os_str()]));
        match kind {
            ProbeKind::Shell => command.args(["--", "/bin/sh", "-c", SCRIPT, "probe"]),
            ProbeKind::Program => command.args(["--", PROGRAM, "verify-probe"]),
        };
        command
    }

    /// The probe's words are plain, since a sandbox command may join them for a shell.
    fn users_command(&self, timeout: Option<Duration>, kind: ProbeKind) -> Command {
        let (path, seconds) =
            (self.workspace.path.to_string_lossy(), timeout.unwrap_or(PROBE_TIMEOUT).as_secs());
        let fill =
            |word: &String| word.replace(TIMEOUT_MARK, &seconds.to_string()).replace(WORKSPACE_MARK, &path);
        let mut words = self.sandbox.iter().map(fill);
        let program = PathBuf::from(words.next().unwrap_or_default());
        // A path is from the user's directory.
        let absolute = std::path::absolute(&program).ok().filter(|_| program.components().count() > 1);
        let mut command = Command::new(absolute.unwrap_or(program));
        command.args(words).current_dir(&self.workspace.path).env("PWD", &self.workspace.path);
        match kind {
            ProbeKind::Shell => command.args(["/bin/sh", SCRIPT_FILE]),
            ProbeKind::Program => command.args([&format!("./{PROGRAM_FILE}"), "verify-probe"]),
        };
        command
    }

    pub fn command(
        &self,
        extra: Extra,
        kind: ProbeKind,
        task: &str,
        targets: &[impl AsRef<OsStr>],
    ) -> Command {
        let mut command = if self.is_own() {
            self.own_command(extra, kind)
        } else {
            self.users_command(extra.timeout, kind)
        };
        command.arg(task).args(targets).stdin(Stdio::null());
        command.envs(self.secret_variables().into_iter().map(|name| (name, &self.secret)));
        command
    }

    /// Returns when the command exits. The output goes to files, which what outlives it cannot hold open to any effect.
    pub fn run(&self, mut command: Command) -> Result<ProbeOutcome> {
        let (output, errors, started) = (tempfile::tempfile()?, tempfile::tempfile()?, Instant::now());
        let child = command.stdout(output.try_clone()?).stderr(errors.try_clone()?).spawn();
        let mut child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let (mut interruption, mut limit) = (None, 2 * PROBE_TIMEOUT);
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            } else if started.elapsed() > limit {
                child.kill()?;
            } else if let (None, Err(error)) = (&interruption, self.check_interruption()) {
                kill_process(Pid::from_child(&child), Signal::TERM)?;
                (interruption, limit) = (Some(error), started.elapsed() + GRACE);
            }
            // The times of starts are measured by this loop.
            std::thread::sleep((started.elapsed() / 100).max(Duration::from_micros(100)));
        };
        interruption.map_or_else(|| self.check_interruption(), Err)?;
        let output = read_back(&output)?.split_once(&format!("{BEGUN}\n")).map(|(_, rest)| rest.to_owned());
        if let Some(program) = output.as_ref().and_then(|output| output.strip_prefix(LACKS)) {
            bail!(Lacks(program.trim().into()));
        }
        let mut cause = read_back(&errors)?.lines().last().map_or(status.to_string(), String::from);
        if output.is_none() && !self.is_own() {
            cause += &format!(" (the command must run the words that follow it, in {WORKSPACE_MARK})");
        }
        Ok(ProbeOutcome { is_timed_out: status.code() == Some(TIMED_OUT.into()), output, cause })
    }

    /// The output of a probe that has finished.
    pub fn probe(&self, kind: ProbeKind, task: &str, targets: &[impl AsRef<OsStr>]) -> Result<String> {
        self.run(self.command(Extra::default(), kind, task, targets))?.finished()
    }
}
