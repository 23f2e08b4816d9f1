//! A method for each request.

mod files;
mod held;
mod settings;
mod snapshot;
mod transfer;

pub use files::Files;
pub use held::Held;
pub use transfer::{Download, Upload};

use crate::connection::{Connection, Pending, incompatible};
use crate::error::{Error, Result};
use crate::protocol::*;
use crate::streams::{Streams, for_sandbox};
use oci_spec::runtime::LinuxResources;
use serde::de::DeserializeOwned;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// How long a pause waits for the Sentry's list of processes.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection to a sandbox's supervisor. Clones share it, and any number of threads may use it at once. It closes when
/// the last clone and the last `Process` have been dropped.
#[derive(Clone)]
pub struct Client {
    connection: Arc<Connection>,
    timeout: Duration,
}

/// A process that `Client::exec` has started. Dropping this does not end it.
pub struct Process {
    pub id: ProcessId,
    /// In the sandbox.
    pub pid: i32,
    exit: Pending<Exit>,
}

impl Process {
    pub fn wait(&self) -> Result<Exit> {
        self.exit.finish(None)
    }

    /// Returns `None` if the process is still running after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Exit>> {
        self.exit.wait(Some(timeout))
    }
}

impl Client {
    /// A timeout that only a stopped supervisor or a broken Sentry reaches.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    /// Connects to the sandbox that has this state directory. `timeout` bounds each request but a wait.
    pub fn connect(directory: &Path, timeout: Duration) -> Result<Self> {
        let classify = |error: std::io::Error| match error.kind() {
            std::io::ErrorKind::NotFound | std::io::ErrorKind::ConnectionRefused => Error::not_running(),
            _ => Error {
                message: format!("cannot connect to {}: {error}", directory.display()),
                ..error.into()
            },
        };
        let directory = File::open(directory).map_err(classify)?;
        // The directory's own path may be too long for a socket's address.
        let connect = |name| UnixStream::connect(format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()));
        match connect(SOCKET_FILE) {
            Ok(socket) => Self::from_socket(socket, timeout),
            Err(_) if connect(OLD_SOCKET_FILE).is_ok() => Err(incompatible("it speaks an older protocol")),
            Err(error) => Err(classify(error)),
        }
    }

    /// Takes a blocking socket on which a supervisor is about to send its greeting.
    pub fn from_socket(socket: UnixStream, timeout: Duration) -> Result<Self> {
        Ok(Self { connection: Connection::new(socket, timeout)?, timeout })
    }

    pub fn greeting(&self) -> &Greeting {
        &self.connection.greeting
    }

    /// Sends a request without waiting for its reply, whose result is a `T`.
    pub fn send<T>(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Pending<T>> {
        let pending = self.connection.expect();
        self.connection.send(Some(pending.id), request, fds)?;
        Ok(pending)
    }

    /// Sends a request that gets no reply, even if it fails.
    pub fn notify(&self, request: &Request) -> Result<()> {
        self.connection.send(None, request, &[])
    }

    fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send(request, &[])?.finish(Some(self.timeout))
    }

    /// Sends one end of a new pair of sockets with the request, and returns the other with the result.
    fn call_with_socket<T: DeserializeOwned>(&self, request: &Request) -> Result<(T, UnixStream)> {
        let (own, far) = UnixStream::pair()?;
        let reply = self.send(request, &[for_sandbox(far)?.as_fd()])?;
        Ok((reply.finish(Some(self.timeout))?, own))
    }

    /// The events that have come while some thread waited for a reply.
    pub fn take_events(&self) -> Vec<Event> {
        self.connection.take_events()
    }

    /// Starts the first process of a container that has been created. It runs no hook.
    pub fn start(&self) -> Result<()> {
        self.call(&Request::Start)
    }

    /// Signals the first process, or with `all` every process. `SIGKILL` ends the sandbox.
    pub fn kill(&self, signal: i32, all: bool) -> Result<()> {
        self.call(&Request::Kill { signal, all })
    }

    pub fn pause(&self) -> Result<()> {
        self.refresh_process_list();
        self.call(&Request::Pause)
    }

    pub fn resume(&self) -> Result<()> {
        self.call(&Request::Resume)
    }

    /// Stops every process where no syscall is half done. Other requests still work, but no guest code runs until `thaw`.
    /// It relies on the Sentry, so it does not contain a hostile guest as `pause` does.
    pub fn freeze(&self) -> Result<()> {
        self.call(&Request::Freeze)
    }

    pub fn thaw(&self) -> Result<()> {
        self.call(&Request::Thaw)
    }

    /// Freezes the sandbox for good, and cuts its network.
    pub fn quarantine(&self) -> Result<QuarantineReport> {
        self.refresh_process_list();
        self.call(&Request::Quarantine)
    }

    /// A stopped Sentry cannot list processes, so the supervisor answers with the last list that it got. A Sentry that
    /// gives none must not keep itself from being stopped, so a failure here is ignored.
    fn refresh_process_list(&self) {
        let _ = Self { timeout: LIST_TIMEOUT, ..self.clone() }.processes();
    }

    /// Changes the limits that `resources` names. The sandbox must have a cgroup that holds all of its processes.
    pub fn update(&self, resources: LinuxResources) -> Result<()> {
        self.call(&Request::Update(resources.into()))
    }

    pub fn processes(&self) -> Result<Vec<ProcessInfo>> {
        self.call(&Request::ListProcesses)
    }

    pub fn stats(&self) -> Result<Stats> {
        self.call(&Request::Stats)
    }

    pub fn usage(&self) -> Result<Usage> {
        self.call(&Request::Usage)
    }

    /// Whether `pause` holds it. The supervisor refuses to measure such a sandbox, and asks no Sentry first.
    pub fn is_paused(&self) -> bool {
        self.usage().is_err_and(|error| error.kind == crate::ErrorKind::WrongState)
    }

    /// The supervisor's messages for the user, without the first `after`.
    pub fn messages(&self, after: usize) -> Result<Messages> {
        self.call(&Request::Messages { after })
    }

    pub fn process_defaults(&self) -> Result<ProcessDefaults> {
        self.call(&Request::ProcessDefaults)
    }

    /// A connection to a guest's TCP port, or `ECONNREFUSED`. The sandbox needs no network for it. Without `loopback`, a
    /// listener that is bound to a loopback address is not reached.
    pub fn connect_port(&self, port: u16, loopback: bool) -> Result<UnixStream> {
        Ok(self.call_with_socket::<()>(&Request::Connect { port, loopback })?.1)
    }

    /// Returns once the process runs.
    pub fn exec(&self, process: ProcessSpec, Streams { kinds, terminal, fds }: Streams) -> Result<Process> {
        let exit = self.connection.expect();
        let exec = Exec { process, streams: kinds, terminal, wait: Some(exit.id) };
        let started =
            self.send(&Request::Exec(exec.into()), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        let Started { process, pid } = started.finish(Some(self.timeout))?;
        Ok(Process { id: process, pid, exit })
    }

    /// Waits for a process that any connection has started. Returns `None` if it is still running after `timeout`.
    pub fn wait(&self, process: ProcessId, timeout: Option<Duration>) -> Result<Option<Exit>> {
        self.send(&Request::Wait { process }, &[])?.wait(timeout)
    }

    pub fn signal(&self, process: ProcessId, signal: i32) -> Result<()> {
        self.call(&Request::Signal { process, signal, group: false })
    }

    /// Signals the process's group, as its terminal would.
    pub fn signal_group(&self, process: ProcessId, signal: i32) -> Result<()> {
        self.call(&Request::Signal { process, signal, group: true })
    }

    pub fn resize(&self, process: ProcessId, size: WindowSize) -> Result<()> {
        self.call(&Request::Resize { process, size })
    }
}

/// It is readable when a reply or an event has come. A wait with a zero timeout then reads it.
impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
