//! OCI hooks: programs that run at points in a container's lifecycle, with its state as their input.

use crate::cgroup::Cgroup;
use anyhow::{Context, Result, bail, ensure};
use client::protocol::{ProcessSpec, Stream};
use client::{Client, Streams};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::Duration;

/// How much of what a failed hook wrote is quoted.
const MAX_OUTPUT: usize = 2048;

#[derive(Clone, Copy)]
pub enum Stage {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

/// In the order of `Stage`.
pub const STAGES: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Hooks(BTreeMap<String, Vec<Hook>>);

#[derive(Clone, Serialize, Deserialize)]
pub struct Hook {
    path: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<String>,
    /// In seconds.
    timeout: Option<std::num::NonZeroU32>,
}

impl Hooks {
    pub fn of(&self, stage: Stage) -> &[Hook] {
        self.0.get(STAGES[stage as usize]).map_or(&[], Vec::as_slice)
    }

    pub fn clear(&mut self, stage: Stage) {
        self.0.remove(STAGES[stage as usize]);
    }

    /// Runs a stage's hooks until one fails. If this process is in the container's cgroup, pass that, so that the hooks
    /// leave it.
    pub fn run(&self, stage: Stage, state: &Value, cgroup: Option<&Cgroup>) -> Result<()> {
        self.of(stage).iter().try_for_each(|hook| hook.run(stage, state, cgroup))
    }
}

/// A memfd for a hook's input or output. With a pipe, a hook that reads nothing or leaves a daemon behind could block
/// us.
fn memory_file(contents: &str) -> Result<File> {
    let file = File::from(rustix::fs::memfd_create("hook", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all_at(contents.as_bytes(), 0)?;
    Ok(file)
}

impl Hook {
    pub fn run(&self, stage: Stage, state: &Value, cgroup: Option<&Cgroup>) -> Result<()> {
        self.run_with(stage, state, |input, output| {
            let mut command = Command::new(&self.path);
            if let [name, arguments @ ..] = &self.args[..] {
                command.arg0(name).args(arguments);
            }
            if !self.env.is_empty() {
                command.env_clear().envs(self.env.iter().filter_map(|entry| entry.split_once('=')));
            }
            let origin_join_files = cgroup.map(Cgroup::origin_join_files).unwrap_or_default();
            let prepare = move || {
                crate::host::signals::unblock_all();
                // A hook that cannot leave the cgroup just runs within the container's limits.
                origin_join_files.iter().for_each(|exit| _ = rustix::io::write(exit, b"0"));
                Ok(())
            };
            // SAFETY: it makes only plain syscalls, which is safe between fork and exec.
            unsafe { command.pre_exec(prepare) };
            let mut child = command.stdin(input).stdout(output.try_clone()?).stderr(output).spawn()?;
            if let Some(timeout) = self.timeout() {
                let process = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
                let (mut polled, timeout) = ([PollFd::new(&process, PollFlags::IN)], timeout.try_into()?);
                if rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&timeout)))? == 0 {
                    child.kill().and_then(|()| child.wait())?;
                    return Ok(None);
                }
            }
            let status = child.wait()?;
            Ok(status.code().or(status.signal().map(|signal| 128 + signal)))
        })
    }

    /// Runs a `startContainer` hook. Its path is in the container, so it runs in the sandbox as the first process's
    /// user.
    pub fn run_inside(&self, client: &Client, state: &Value) -> Result<()> {
        let mut state = state.clone();
        // The first process's pid in the container's own PID namespace.
        state["pid"] = 1.into();
        self.run_with(Stage::StartContainer, &state, |input, output| {
            let args = if self.args.is_empty() { std::slice::from_ref(&self.path) } else { &self.args };
            let spec = ProcessSpec {
                program: Some((&self.path).into()),
                env: self.env.iter().map(Into::into).collect(),
                clear_env: !self.env.is_empty(),
                ..ProcessSpec::new(args)
            };
            let kinds = vec![Stream::Descriptor, Stream::Descriptor, Stream::SameAs(1)];
            let process = client
                .exec(spec, Streams { kinds, terminal: None, fds: vec![input.into(), output.into()] })?;
            let exit = match self.timeout() {
                Some(timeout) => process.wait_timeout(timeout)?,
                None => Some(process.wait()?),
            };
            Ok(exit.map(|exit| exit.status.shell_code().into()))
        })
    }

    fn timeout(&self) -> Option<Duration> {
        self.timeout.map(|seconds| Duration::from_secs(seconds.get().into()))
    }

    /// Calls `run` with the hook's input and output files, and turns its result into an error that quotes the output.
    /// `run` returns the exit status, or `None` on a timeout.
    fn run_with(
        &self,
        stage: Stage,
        state: &Value,
        run: impl FnOnce(File, File) -> Result<Option<i32>>,
    ) -> Result<()> {
        let attempt = || {
            ensure!(self.path.starts_with('/'), "the path must be absolute");
            let output = memory_file("")?;
            let status = run(memory_file(&state.to_string())?, output.try_clone()?)?;
            let mut text = [0; MAX_OUTPUT];
            let length = output.read_at(&mut text, 0)?;
            let text = String::from_utf8_lossy(text[..length].trim_ascii());
            match status {
                Some(0) => Ok(()),
                Some(status) if text.is_empty() => bail!("exit status {status}"),
                Some(status) => bail!("exit status {status}: {text}"),
                None => bail!("it ran past its timeout"),
            }
        };
        attempt().with_context(|| format!("{} hook {}", STAGES[stage as usize], self.path))
    }
}
