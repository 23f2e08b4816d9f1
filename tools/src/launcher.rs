//! Starts sandboxes for another program, and finds them again.
//!
//! Each sandbox's supervisor is a new execution of the `cloison` binary. So the caller may have threads, and none of its
//! memory is copied into the Sentry.

use crate::container::{Container, StateRoot};
use crate::failure::for_client;
use crate::policy::Policy;
use anyhow::Context;
use client::protocol::VERSION;
use client::{Client, Error, ErrorKind, Result};
use platform::Backend;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

/// How much is quoted of what a supervisor that failed has printed.
const MAX_OUTPUT: usize = 1024;

/// What `cloison supervise` reads from the socket that is its standard input. It reads `P` as a `Value` first, so that it
/// can check the version.
#[derive(Serialize, Deserialize)]
pub struct StartRequest<P> {
    pub version: u32,
    pub policy: P,
    /// The snapshot to start from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
}

/// The settings that all of a program's sandboxes share.
#[derive(Clone, Debug)]
pub struct Launcher {
    /// The `cloison` binary. A name without a slash is looked up in `PATH`.
    pub binary: PathBuf,
    /// As `--root`: the directory that holds each sandbox's state and socket.
    pub state_root: Option<PathBuf>,
    pub backend: Backend,
    /// Variables that the supervisor gets besides the caller's. A policy's `secret` and `env` take their values from both.
    pub env: Vec<(OsString, OsString)>,
    /// As `--log`: a file to which the supervisor appends its messages.
    pub log: Option<PathBuf>,
    /// The timeout for a start, and for each request of the clients that this launcher makes.
    pub timeout: Duration,
}

impl Launcher {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            state_root: None,
            backend: Backend::Seccomp,
            env: Vec::new(),
            log: None,
            timeout: Client::DEFAULT_TIMEOUT,
        }
    }

    fn root(&self) -> StateRoot {
        StateRoot(self.state_root.clone())
    }

    /// Starts a sandbox with no process in it. It gets a random name unless the policy has one.
    ///
    /// It ends when the returned client's connection closes, unless the policy says `detach`.
    pub fn start(&self, policy: &Policy) -> Result<Client> {
        self.start_from(None, policy)
    }

    /// Like `start`, but the sandbox goes on from a snapshot of the store, as with `cloison do --from`. Its first process
    /// has no input, and its output is discarded.
    pub fn restore(&self, snapshot: &str, policy: &Policy) -> Result<Client> {
        let client = self.start_from(Some(snapshot.into()), policy)?;
        if !client.greeting().features.iter().any(|feature| feature == "snapshot") {
            // It has ignored the snapshot.
            let _ = client.kill(libc::SIGKILL, true);
            return Err(Error::new(
                ErrorKind::Incompatible,
                format!("{} has no snapshots", self.binary.display()),
            ));
        }
        Ok(client)
    }

    /// Starts copies of a named sandbox, as `cloison fork` does. They are detached, so `delete` ends them.
    pub fn fork(&self, name: &str, clones: &[&str]) -> Result<Vec<Client>> {
        let mut command = self.command().map_err(for_client)?;
        let output = command.args(["fork", "--", name]).args(clones).stdin(Stdio::null()).output()?;
        if !output.status.success() {
            let text = String::from_utf8_lossy(&output.stderr);
            let cause =
                text.lines().rev().find_map(|line| line.strip_prefix("cloison: ")).or(text.lines().next());
            return Err(Error::new(ErrorKind::Failed, cause.unwrap_or("the fork has failed")));
        }
        clones.iter().map(|clone| self.connect(clone)).collect()
    }

    fn start_from(&self, from: Option<String>, policy: &Policy) -> Result<Client> {
        policy.validate().map_err(|error| Error::new(ErrorKind::InvalidRequest, error.to_string()))?;
        let (socket, far_end) = UnixStream::pair()?;
        socket.set_write_timeout(Some(self.timeout))?;
        let output = File::from(rustix::fs::memfd_create("supervisor", rustix::fs::MemfdFlags::CLOEXEC)?);
        let mut child = self.spawn(far_end, &output).map_err(for_client)?;
        let sent = client::send_frame(&socket, &StartRequest { version: VERSION, policy, from });
        let client = sent.and_then(|()| Client::from_socket(socket, self.timeout));
        if client
            .as_ref()
            .is_err_and(|error| matches!(error.kind, ErrorKind::TimedOut | ErrorKind::InvalidRequest))
        {
            // The child may have exited already.
            let _ = child.kill();
        }
        // The child forks the supervisor and exits. The wait fails only if the caller ignores SIGCHLD.
        let _ = child.wait();
        client.map_err(|error| {
            if error.kind != ErrorKind::NotRunning {
                return error;
            }
            let mut text = [0; MAX_OUTPUT];
            let length = output.read_at(&mut text, 0).unwrap_or(0);
            let text = String::from_utf8_lossy(&text[..length]);
            let cause = text.lines().next().unwrap_or("it printed nothing");
            Error::new(
                ErrorKind::Failed,
                format!("{} did not start a sandbox: {cause}", self.binary.display()),
            )
        })
    }

    fn command(&self) -> anyhow::Result<Command> {
        let platform = if self.backend == Backend::Ptrace { "ptrace" } else { "seccomp" };
        let mut command = Command::new(&self.binary);
        command.args(["--platform", platform, "--root"]).arg(self.root().path()?);
        command.args(self.log.iter().flat_map(|log| ["--log".as_ref(), log.as_os_str()]));
        command.envs(self.env.iter().map(|(name, value)| (name, value)));
        Ok(command)
    }

    fn spawn(&self, socket: UnixStream, output: &File) -> anyhow::Result<std::process::Child> {
        let mut command = self.command()?;
        command
            .arg("supervise")
            .stdin(OwnedFd::from(socket))
            .stdout(Stdio::null())
            .stderr(output.try_clone()?);
        command.spawn().with_context(|| format!("cannot run {}", self.binary.display()))
    }

    /// Connects to a running sandbox or container, whoever started it.
    pub fn connect(&self, name: &str) -> Result<Client> {
        let container = Container::find(&self.root(), name).map_err(for_client)?;
        container.ok_or_else(Error::not_running)?.connect_within(self.timeout).map_err(for_client)
    }

    /// The names of the sandboxes and containers that exist, in order. Some may have stopped.
    pub fn list(&self) -> Result<Vec<String>> {
        Container::ids(&self.root()).map_err(for_client)
    }

    /// Ends a sandbox if it runs, and returns once its name is free.
    pub fn delete(&self, name: &str) -> Result<()> {
        Container::find(&self.root(), name)
            .and_then(|found| found.iter().try_for_each(Container::destroy))
            .map_err(for_client)
    }
}
