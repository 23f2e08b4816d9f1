//! What verbs do to a container whose supervisor is another process.

use super::hooks::Stage;
use super::state::Container;
use crate::cgroup::Cgroup;
use crate::control::Program;
use crate::messages;
use crate::proxy::ProcessProxy;
use crate::supervisor::KILLED;
use crate::supervisor::requests::{Census, Evidence, Request, Response, Status, Template};
use abi::errno::EAGAIN;
use anyhow::{Context, Result, anyhow, bail, ensure};
use gofer::wire;
use rustix::event::{PollFd, PollFlags};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// For an answer, which a stopped supervisor or a broken Sentry never gives.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// For a request that there is a way to do without.
const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Engines match on these words.
const NOT_RUNNING: &str = "container not running";

pub struct Connection(UnixStream);

impl Connection {
    fn send(&self, request: &Request, fds: &[OwnedFd]) -> Result<()> {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        wire::send(&self.0, request, &fds).map_err(describe)
    }

    fn receive(&self) -> Result<Response> {
        loop {
            match wire::receive(&self.0).map_err(describe)?.0 {
                Response::Refused(failure) => bail!(failure),
                Response::Message(line) => messages::relay_line(&line),
                response => return Ok(response),
            }
        }
    }

    pub fn ask(&self, request: &Request) -> Result<Response> {
        self.send(request, &[]).and_then(|()| self.receive())
    }

    pub fn census(&self) -> Result<Census> {
        let Response::Census(census) = self.ask(&Request::Census)? else {
            bail!("no list of processes came")
        };
        Ok(census)
    }

    pub fn template(&self) -> Result<Template> {
        let Response::Template(template) = self.ask(&Request::Template)? else { bail!("no process came") };
        Ok(*template)
    }

    /// Returns once the process runs.
    pub fn exec(&self, program: Box<Program>, fds: Vec<OwnedFd>) -> Result<()> {
        self.send(&Request::Exec(program), &fds).and_then(|()| self.receive()).map(drop)
    }

    /// The status of the process of `exec`, or `None` if it has not ended in time.
    pub fn exit_status(&self, timeout: Option<Duration>) -> Result<Option<u8>> {
        self.next_news(timeout, None)
    }

    fn next_news(&self, timeout: Option<Duration>, proxy: Option<&ProcessProxy>) -> Result<Option<u8>> {
        self.0.set_read_timeout(timeout)?;
        Ok(match wire::receive(&self.0) {
            Ok((Response::Exited(status), _)) => Some(status),
            Ok((Response::Message(line), _)) => {
                messages::relay_line(&line);
                None
            }
            Ok((Response::Notice(notice), _)) => {
                proxy.inspect(|proxy| proxy.handle_notice(notice));
                None
            }
            Ok(_) | Err(EAGAIN) => None,
            // It has gone with the container.
            Err(_) => Some(KILLED),
        })
    }

    /// Stands in for the process of `exec` until it ends.
    pub fn follow(self, mut proxy: ProcessProxy) -> Result<u8> {
        loop {
            let mut polled = [PollFd::new(&self.0, PollFlags::IN), PollFd::new(&proxy, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
            if !polled[0].revents().is_empty()
                && let Some(status) = self.next_news(None, Some(&proxy))?
            {
                return Ok(proxy.finish(status, false));
            }
            // If the supervisor has gone, the next round finds out.
            let _ = proxy.forward(|control| self.send(&Request::ProcessControl(control), &[]));
        }
    }
}

fn describe(error: abi::errno::Errno) -> anyhow::Error {
    match error {
        EAGAIN => anyhow!("the container does not answer"),
        abi::errno::EPIPE | abi::errno::ECONNRESET => anyhow!(NOT_RUNNING),
        error => error.into(),
    }
}

impl Container {
    pub fn connect(&self) -> Result<Connection> {
        let status = self.record()?.status;
        ensure!(status != Status::Creating, "{NOT_RUNNING}: it is still being created");
        self.connect_for(REPLY_TIMEOUT)
    }

    fn connect_for(&self, timeout: Duration) -> Result<Connection> {
        let socket = UnixStream::connect(self.socket_path()).ok().context(NOT_RUNNING)?;
        socket.set_read_timeout(Some(timeout))?;
        Ok(Connection(socket))
    }

    pub fn ask(&self, request: &Request) -> Result<()> {
        self.connect()?.ask(request).map(drop)
    }

    pub fn pause(&self) -> Result<()> {
        // The supervisor keeps the list, for as long as the Sentry cannot be asked.
        let _ = self.connect_for(SHORT_TIMEOUT).and_then(|connection| connection.census());
        self.ask(&Request::Pause)
    }

    pub fn quarantine(&self) -> Result<Evidence> {
        // As for `pause`.
        let _ = self.connect_for(SHORT_TIMEOUT).and_then(|connection| connection.census());
        let Response::Evidence(evidence) = self.connect()?.ask(&Request::Quarantine)? else {
            bail!("no evidence came")
        };
        Ok(*evidence)
    }

    /// Starts it, between its hooks. If one of those fails, `abort` is called. `own_cgroup` is for its supervisor.
    pub fn start(&self, own_cgroup: Option<&Cgroup>, abort: impl Fn()) -> Result<()> {
        let _lock = self.lock_for_start()?;
        let mut record = self.record()?;
        ensure!(record.status == Status::Created, "cannot start a container that is {}", record.status);
        let state = record.describe(&self.id);
        for hook in record.origin.hooks.of(Stage::StartContainer) {
            hook.run_inside(&self.connect()?, &state).inspect_err(|_| abort())?;
        }
        self.ask(&Request::Start)?;
        record.status = Status::Running;
        record
            .origin
            .hooks
            .run(Stage::Poststart, &record.describe(&self.id), own_cgroup)
            .inspect_err(|_| abort())
    }

    /// Has its supervisor end it, if that is in a state to.
    pub(super) fn request_end(&self) -> Result<()> {
        self.connect_for(SHORT_TIMEOUT)?.ask(&Request::Kill { number: libc::SIGKILL, all: true }).map(drop)
    }

    /// A supervisor that is stopped, or waits for its caller to read, does not answer, and is killed itself.
    pub fn kill(&self) -> Result<()> {
        ensure!(self.record()?.status != Status::Creating, "{NOT_RUNNING}: it is still being created");
        let started = Instant::now();
        let Err(error) = self.request_end() else { return Ok(()) };
        while self.is_alive() {
            if started.elapsed() >= SHORT_TIMEOUT {
                return self.record().map(|record| record.kill_supervisor());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Err(error)
    }

    /// Kills it if it lives, and removes all that is left of it.
    pub fn destroy(&self) -> Result<()> {
        let started = Instant::now();
        let is_ending = self.record()?.status != Status::Creating && self.request_end().is_ok();
        while !self.try_destroy()? {
            ensure!(
                started.elapsed() < REPLY_TIMEOUT,
                "the supervisor of container {} does not exit",
                self.id
            );
            if !is_ending || started.elapsed() > SHORT_TIMEOUT {
                self.record()?.kill_supervisor();
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}
