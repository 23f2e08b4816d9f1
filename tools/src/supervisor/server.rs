//! Serving the commands that connect to a supervisor's socket. Nothing here waits for one of them or for the Sentry.

use super::jailed::error_from_report;
use super::requests::{Census, Request, Response, Status};
use super::socket::{ControlSocket, Received};
use super::{Sandbox, memory_stats, pause};
use crate::control::{Command, ProcessControl, ProcessId, Report};
use crate::{host, messages};
use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags};
use sentry::config::ProcessSummary;
use std::os::unix::net::UnixListener;

/// More wait in the socket's queue.
const MAX_CLIENTS: usize = 4096;

/// Hears of each change of status before whoever asked for it does.
pub type Observer<'a> = &'a mut dyn FnMut(Status) -> Result<()>;

pub struct ControlServer<'a> {
    listener: UnixListener,
    observer: Observer<'a>,
    clients: Vec<Client>,
    last_id: u32,
    last_census: Vec<ProcessSummary>,
    /// Accepting failed, for want of descriptors, and would again until a client has gone.
    is_full: bool,
    /// How many of the supervisor's messages have been passed on.
    messages_seen: usize,
}

struct Client {
    socket: ControlSocket,
    /// The process that it stands in for.
    process: Option<ProcessId>,
    wants_census: bool,
}

impl Client {
    /// One that is behind must keep room for its status.
    fn is_listening(&self) -> bool {
        self.process.is_some() && self.socket.interest() == PollFlags::IN
    }

    fn answer(&mut self, response: &Response) {
        // One that does not read its answers goes without.
        let _ = self.socket.send(response, Vec::new());
    }
}

impl<'a> ControlServer<'a> {
    pub fn new(listener: UnixListener, observer: Observer<'a>) -> Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            observer,
            clients: Vec::new(),
            last_id: 0,
            last_census: Vec::new(),
            is_full: false,
            messages_seen: 0,
        })
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let has_room = self.clients.len() < MAX_CLIENTS && !self.is_full;
        let listener = PollFd::new(&self.listener, if has_room { PollFlags::IN } else { PollFlags::empty() });
        [listener]
            .into_iter()
            .chain(self.clients.iter().map(|it| PollFd::new(&it.socket, it.socket.interest())))
    }

    /// `ready` says which of `sources` are.
    pub(super) fn serve(&mut self, sandbox: &mut Sandbox, ready: &[bool]) {
        for index in (0..self.clients.len()).rev().filter(|index| ready[index + 1]) {
            self.clients[index].socket.flush();
            match self.clients[index].socket.receive() {
                Received::Message(request) => {
                    let response = self.perform(sandbox, index, request);
                    let response = response.unwrap_or_else(|error| Some(Response::Refused(error.into())));
                    response.iter().for_each(|response| self.clients[index].answer(response));
                }
                Received::Incomplete => {}
                Received::Closed => {
                    self.is_full = false;
                    if let Some(id) = self.clients.swap_remove(index).process {
                        let kill = ProcessControl::Signal { number: libc::SIGKILL, whole_group: false };
                        // It fails only if the Sentry has stopped obeying.
                        let _ = sandbox.send(Command::Control(id, kill));
                    }
                }
            }
        }
        if ready[0] {
            match self.listener.accept() {
                Ok((socket, _)) => {
                    let socket = ControlSocket::accepting_descriptors(socket.into());
                    self.clients.extend(socket.map(|socket| Client {
                        socket,
                        process: None,
                        wants_census: false,
                    }));
                }
                Err(error) => self.is_full = error.raw_os_error() == Some(libc::EMFILE),
            }
        }
    }

    /// `None` if the response comes later, or there is none.
    fn perform(&mut self, sandbox: &mut Sandbox, index: usize, request: Request) -> Result<Option<Response>> {
        let (client, sentry, status) =
            (&mut self.clients[index], sandbox.sentry.process.pid(), sandbox.status);
        ensure!(status != Status::Stopped, "container not running");
        match request {
            Request::Start => {
                ensure!(status == Status::Created, "cannot start a container that is {status}");
                sandbox.start()?;
            }
            Request::Kill { number: libc::SIGKILL, .. } => sandbox.kill(),
            Request::Kill { number, all } => {
                let control =
                    Command::Control(ProcessId::FIRST, ProcessControl::Signal { number, whole_group: false });
                sandbox.send(if all { Command::SignalAll(number) } else { control })?;
                sandbox.note_signal(number);
            }
            Request::Quarantine => {
                let evidence = sandbox.quarantine(|sandbox| self.census(sandbox))?;
                self.answer_census(sandbox);
                // A full disk must not keep the evidence back.
                let _ = (self.observer)(sandbox.status);
                return Ok(Some(Response::Evidence(evidence.into())));
            }
            Request::Pause => {
                ensure!(status == Status::Running, "cannot pause a container that is {status}");
                pause::pause(sentry)?;
                sandbox.status = Status::Paused;
            }
            Request::Resume => {
                ensure!(status == Status::Paused, "container not paused");
                ensure!(!sandbox.is_quarantined, "a sandbox in quarantine cannot go on");
                pause::resume(sentry)?;
                sandbox.status = Status::Running;
            }
            Request::Census if status == Status::Paused => {
                return Ok(Some(Response::Census(self.census(sandbox))));
            }
            Request::Census => {
                sandbox.send(Command::ListProcesses)?;
                client.wants_census = true;
                return Ok(None);
            }
            Request::Relimit { tasks } => {
                sandbox.task_limit = tasks.unwrap_or(sandbox.task_limit);
                let allowance = host::allowance(sandbox.task_limit);
                if allowance.memory_bytes.is_some() {
                    sandbox.send(Command::EnableMemoryHeadroom)?;
                }
                sandbox.send(Command::SetLimits(allowance))?;
            }
            Request::Template => return Ok(Some(Response::Template(sandbox.template.clone().into()))),
            Request::Exec(mut program) => {
                ensure!(status != Status::Paused, "cannot exec in a paused container");
                ensure!(client.process.is_none(), "a connection serves one process");
                self.last_id = self.last_id.wrapping_add(1).max(1);
                let id = ProcessId(self.last_id);
                program.config.is_init = false;
                sandbox.events.forget_printed();
                sandbox.warnings.iter_mut().for_each(super::LimitWarnings::forget_printed);
                if let Some(log) = &mut sandbox.events.audit {
                    log.enter(&program.config);
                    log.check()?;
                }
                sandbox.sentry.socket.send(&Command::Spawn(id, program), client.socket.take_descriptors())?;
                client.process = Some(id);
                return sandbox.send(Command::Start(id)).map(|()| None);
            }
            Request::ProcessControl(control) => {
                client.process.map(|id| sandbox.send(Command::Control(id, control))).transpose()?;
                return Ok(None);
            }
        }
        // A container is stopped only once its supervisor has gone.
        if sandbox.status != status && sandbox.status != Status::Stopped {
            (self.observer)(sandbox.status)?;
        }
        if sandbox.status == Status::Paused {
            self.answer_census(sandbox);
        }
        Ok(Some(Response::Done))
    }

    /// Takes a report that is not about the first process. One that nobody waits for is dropped.
    pub(super) fn handle_report(&mut self, sandbox: &Sandbox, report: Report) {
        let (id, response) = match report {
            Report::Processes(processes) => {
                self.last_census = processes;
                return self.answer_census(sandbox);
            }
            Report::Notice(id, notice) => {
                let client = self.clients.iter_mut().find(|it| it.process == Some(id) && it.is_listening());
                return client.into_iter().for_each(|client| client.answer(&Response::Notice(notice)));
            }
            Report::Spawned(id) => (id, Response::Done),
            Report::Exited(id, status) => (id, Response::Exited(status)),
            Report::NotSpawned(id, _) => (id, Response::Refused(error_from_report(report).into())),
            _ => return,
        };
        if let Some(client) = self.clients.iter_mut().find(|client| client.process == Some(id)) {
            client.process.take_if(|_| !matches!(response, Response::Done));
            client.answer(&response);
        }
    }

    /// Passes the supervisor's new messages on to each `exec`.
    pub(super) fn relay_messages(&mut self) {
        for line in messages::transcript(&mut self.messages_seen) {
            let (message, clients) = (Response::Message(line), self.clients.iter_mut());
            clients.filter(|client| client.is_listening()).for_each(|client| client.answer(&message));
        }
    }

    /// Gives each `exec` the status with which the whole sandbox ends.
    pub(super) fn close(mut self, status: u8) {
        let clients = self.clients.iter_mut().filter(|client| client.process.is_some());
        clients.for_each(|client| client.answer(&Response::Exited(status)));
    }

    fn answer_census(&mut self, sandbox: &Sandbox) {
        if self.clients.iter().any(|client| client.wants_census) {
            let census = Response::Census(self.census(sandbox));
            for client in self.clients.iter_mut().filter(|client| client.wants_census) {
                client.wants_census = false;
                client.answer(&census);
            }
        }
    }

    fn census(&self, sandbox: &Sandbox) -> Census {
        let mut host_ids = memory_stats::host_ids(sandbox.sentry.process.pid());
        let identify = |process: &ProcessSummary| Some((host_ids.remove(&process.stub)?, process.clone()));
        let processes = self.last_census.iter().filter_map(identify).collect();
        Census { processes, task_limit: sandbox.task_limit }
    }
}
