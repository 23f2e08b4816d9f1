//! What other processes do to a container. Most of it goes through a `Client`; ending it also works without one.

use super::hooks::Stage;
use super::state::Container;
use crate::cgroup::Cgroup;
use crate::supervisor::Status;
use anyhow::{Result, ensure};
use client::{Client, Error, ErrorKind};
use std::time::{Duration, Instant};

/// How long to wait for the supervisor to exit after it has been told to, or killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the supervisor has to act on `SIGKILL`, before it is killed itself.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

impl Container {
    pub fn connect(&self) -> Result<Client> {
        self.connect_within(Client::DEFAULT_TIMEOUT)
    }

    /// `timeout` bounds the greeting and each request.
    pub fn connect_within(&self, timeout: Duration) -> Result<Client> {
        self.ensure_created()?;
        Ok(Client::connect(&self.directory_path(), timeout)?)
    }

    fn ensure_created(&self) -> Result<()> {
        let message = format!("{}: it is still being created", Error::not_running());
        ensure!(self.record()?.status != Status::Creating, Error::new(ErrorKind::NotRunning, message));
        Ok(())
    }

    /// Runs the `startContainer` hooks, starts the container, and runs the `poststart` hooks. If a hook fails, `abort`
    /// is called. The container's own supervisor passes its cgroup, for the hooks to leave.
    pub fn start(&self, own_cgroup: Option<&Cgroup>, abort: impl Fn()) -> Result<()> {
        let _lock = self.lock_for_start()?;
        let mut record = self.record()?;
        ensure!(record.status == Status::Created, "cannot start a container that is {}", record.status);
        let state = record.describe(&self.id);
        for hook in record.origin.hooks.of(Stage::StartContainer) {
            hook.run_inside(&self.connect()?, &state).inspect_err(|_| abort())?;
        }
        self.connect()?.start()?;
        record.status = Status::Running;
        record
            .origin
            .hooks
            .run(Stage::Poststart, &record.describe(&self.id), own_cgroup)
            .inspect_err(|_| abort())
    }

    /// Asks the supervisor to end the sandbox.
    pub(super) fn request_end(&self) -> client::Result<()> {
        Client::connect(&self.directory_path(), KILL_TIMEOUT)?.kill(libc::SIGKILL, true)
    }

    /// Signals the first process, or with `all` every process.
    pub fn signal(&self, signal: i32, all: bool) -> Result<()> {
        self.ensure_created()?;
        if signal == libc::SIGKILL {
            return self.kill();
        }
        match Client::connect(&self.directory_path(), Client::DEFAULT_TIMEOUT) {
            Err(error) if error.kind == ErrorKind::Incompatible => {
                // The supervisor of every release forwards the signals that it gets to the first process.
                let record = self.record()?;
                let hint = "another release of cloison started this sandbox, so";
                ensure!(!all, "{hint} only KILL can be sent to all of its processes");
                ensure!(
                    signal == 0 || record.supervisor_forwards(signal),
                    "{hint} signal {signal} cannot reach it"
                );
                record.signal_supervisor(signal);
                Ok(())
            }
            client => Ok(client?.kill(signal, all)?),
        }
    }

    /// A supervisor that is stopped, is blocked on its caller's output or speaks another protocol is killed itself.
    fn kill(&self) -> Result<()> {
        let started = Instant::now();
        let Err(error) = self.request_end() else { return Ok(()) };
        while self.is_alive() {
            if error.kind == ErrorKind::Incompatible || started.elapsed() >= KILL_TIMEOUT {
                return self.record().map(|record| record.signal_supervisor(libc::SIGKILL));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Err(error.into())
    }

    /// Kills the container if it is alive, and removes all that is left of it.
    pub fn destroy(&self) -> Result<()> {
        let started = Instant::now();
        let is_ending = self.record()?.status != Status::Creating && self.request_end().is_ok();
        while !self.try_destroy()? {
            ensure!(
                started.elapsed() < EXIT_TIMEOUT,
                "the supervisor of container {} does not exit",
                self.id
            );
            if !is_ending || started.elapsed() > KILL_TIMEOUT {
                self.record()?.signal_supervisor(libc::SIGKILL);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}
