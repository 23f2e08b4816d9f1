//! The supervisor's side of the client protocol. It never waits for a client or for the Sentry.

mod connection;
mod exec;
mod files;
mod held;
mod process_list;
mod requests;
mod settings;

use super::jailed::error_from_report;
use super::processes::State;
use super::socket::Received;
use super::{Sandbox, Status, memory_stats};
use crate::control::{Command, ProcessControl, Report};
use crate::failure::for_client;
use crate::messages;
use anyhow::Result;
use client::protocol::{
    ClientFrame, Event, Forked, MAX_PENDING, PidsStats, ProcessId, ProcessInfo, Request, RequestId, Started,
    Stats,
};
use client::{Error, ErrorKind};
use connection::{Awaited, Connection};
use process_list::ProcessList;
use requests::Outcome;
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde_json::Value;
use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

/// Further connections wait in the listener's queue.
const MAX_CONNECTIONS: usize = 4096;

/// Is called with each new status, before the client that asked for the change gets its reply.
pub type Observer<'a> = &'a mut dyn FnMut(Status) -> Result<()>;

pub struct ControlServer<'a> {
    name: &'a str,
    listener: UnixListener,
    observer: Observer<'a>,
    connections: Vec<Connection>,
    process_list: ProcessList,
    last_file_command: u64,
    /// The commands about files, held processes and ports that a save must wait for.
    file_commands: HashSet<u64>,
    /// `accept` failed with `EMFILE`, and would again until a connection has closed.
    is_full: bool,
    /// How many of the supervisor's messages have been sent as events.
    messages_seen: usize,
    /// How many freezes and thaws have been asked for.
    freezer_requests: u64,
    /// How many requests to set a filter have been answered.
    filters_set: u64,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidRequest, message)
}

impl<'a> ControlServer<'a> {
    pub fn new(name: &'a str, listener: UnixListener, observer: Observer<'a>) -> Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            name,
            listener,
            observer,
            connections: Vec::new(),
            process_list: ProcessList::default(),
            last_file_command: 0,
            file_commands: HashSet::new(),
            is_full: false,
            messages_seen: 0,
            freezer_requests: 0,
            filters_set: 0,
        })
    }

    /// Serves a client that is connected already. With `owns_sandbox`, the sandbox is killed when it disconnects.
    pub fn add_connection(&mut self, socket: OwnedFd, owns_sandbox: bool) -> Result<()> {
        self.connections.push(Connection { owns_sandbox, ..Connection::new(socket, self.name)? });
        Ok(())
    }

    /// The listener, and then each connection.
    pub(super) fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let has_room = self.connections.len() < MAX_CONNECTIONS && !self.is_full;
        let listener = PollFd::new(&self.listener, if has_room { PollFlags::IN } else { PollFlags::empty() });
        [listener].into_iter().chain(self.connections.iter().map(|it| PollFd::new(&it.socket, it.interest())))
    }

    /// Takes at most one request from each connection. `ready` says which of `sources` are ready.
    pub(super) fn serve(&mut self, sandbox: &mut Sandbox, ready: &[bool]) {
        for index in (0..self.connections.len()).rev().filter(|index| ready[index + 1]) {
            let connection = &mut self.connections[index];
            connection.socket.flush();
            if connection.is_backlogged() {
                continue;
            }
            match connection.socket.receive_with(|body| serde_json::from_slice(body).ok()) {
                Received::Message(frame) => self.handle_frame(sandbox, index, frame),
                Received::Incomplete => {}
                Received::Closed => self.disconnect(sandbox, index),
            }
        }
        self.release_held(sandbox);
        if sandbox.status == Status::Paused
            && (self.is_awaited(Awaited::ProcessList) || self.is_awaited(Awaited::Stats))
        {
            self.complete_process_lists(sandbox, self.remaining_processes(sandbox));
        }
        if ready[0] {
            match self.listener.accept() {
                // If this fails, the client sees its connection close.
                Ok((socket, _)) => _ = self.add_connection(socket.into(), false),
                Err(error) => self.is_full = error.raw_os_error() == Some(libc::EMFILE),
            }
        }
    }

    fn handle_frame(
        &mut self,
        sandbox: &mut Sandbox,
        index: usize,
        ClientFrame { id, request }: ClientFrame<Value>,
    ) {
        let connection = &mut self.connections[index];
        let fds = connection.socket.take_descriptors();
        // An exec adds two entries to `pending`. A connection that is full must still be able to end its processes.
        let is_full = connection.pending.len() + 2 * connection.held.len() + 2 > MAX_PENDING;
        let outcome = match serde_json::from_value(request) {
            Err(error) => Err(invalid(format!("invalid request: {error}"))),
            Ok(request) if is_full && (may_wait(&request) || self.must_hold(sandbox, &request)) => {
                Err(invalid(format!("a connection may have at most {MAX_PENDING} requests that wait")))
            }
            Ok(request) if self.must_hold(sandbox, &request) => {
                return self.connections[index].held.push_back((id, request, fds));
            }
            Ok(request) => self.perform(sandbox, index, request, fds).map_err(for_client),
        };
        self.conclude(index, id, outcome);
    }

    /// Whether a request must wait for the end of a save, or is a save that must wait for file requests.
    fn must_hold(&self, sandbox: &Sandbox, request: &Request) -> bool {
        use Request::*;
        // What came after the save at a deadline would succeed, and then be lost.
        let is_late = sandbox.is_past_deadline() && !matches!(request, Freeze | Save(_));
        let is_saving = (sandbox.saves.is_running() || is_late) && !sandbox.is_quarantined;
        match request {
            // A paused Sentry would never answer them.
            Save(_) | Fork => is_saving || !self.file_commands.is_empty() && sandbox.status != Status::Paused,
            Pause | Resume | Freeze | Thaw | Exec(_) | File(_) => is_saving,
            Hold(_) | ListHeld | Held { .. } | Connect { .. } => is_saving,
            _ => false,
        }
    }

    fn release_held(&mut self, sandbox: &mut Sandbox) {
        // Saves come last, so that a row of them does not starve the other requests.
        for takes_saves in [false, true] {
            for index in 0..self.connections.len() {
                let is_free = |server: &Self, sandbox: &Sandbox, request: &Request| {
                    matches!(request, Request::Save(_) | Request::Fork) == takes_saves
                        && !server.must_hold(sandbox, request)
                };
                while let Some(at) =
                    self.connections[index].held.iter().position(|it| is_free(self, sandbox, &it.1))
                    && let Some((id, request, fds)) = self.connections[index].held.remove(at)
                {
                    let outcome = self.perform(sandbox, index, request, fds).map_err(for_client);
                    self.conclude(index, id, outcome);
                }
            }
        }
    }

    pub(super) fn complete_save(&mut self, outcome: Result<Option<Forked>>) {
        self.complete(Awaited::Save, outcome.map_err(for_client));
    }

    fn conclude(&mut self, index: usize, id: Option<RequestId>, outcome: client::Result<Outcome>) {
        let (Some(id), connection) = (id, &mut self.connections[index]) else { return };
        match outcome {
            Ok(Outcome::Waits(awaited)) => connection.pending.push((id, awaited)),
            Ok(Outcome::Done(result)) => connection.reply(id, Ok(result)),
            Err(error) => connection.reply(id, Err(error)),
        }
    }

    fn disconnect(&mut self, sandbox: &mut Sandbox, index: usize) {
        let connection = self.connections.swap_remove(index);
        self.is_full = false;
        if connection.owns_sandbox && !sandbox.is_quarantined {
            return sandbox.kill();
        }
        for process in connection.processes.iter().filter(|process| !process.is_detached) {
            let kill = ProcessControl::Signal { number: libc::SIGKILL, whole_group: false };
            // The send fails only if the Sentry has stopped reading its commands.
            let _ = sandbox.send(Command::Control(process.id, kill));
        }
    }

    fn complete(&mut self, awaited: Awaited, reply: client::Result<impl Serialize>) {
        self.connections.iter_mut().for_each(|connection| connection.complete(awaited, &reply));
    }

    fn is_awaited(&self, awaited: Awaited) -> bool {
        self.connections.iter().flat_map(|connection| &connection.pending).any(|(_, it)| *it == awaited)
    }

    /// Replies to the requests that wait for this report. `sandbox.processes` must have taken it in already.
    pub(super) fn handle_report(&mut self, sandbox: &mut Sandbox, report: Report) {
        match report {
            Report::Processes(processes) => match self.process_list.update(processes, host_ids(sandbox)) {
                Some(processes) => self.complete_process_lists(sandbox, processes),
                None if sandbox.send(Command::ListProcesses).is_ok() => {}
                None => {
                    self.process_list.give_up();
                    self.complete_process_lists(sandbox, self.remaining_processes(sandbox))
                }
            },
            Report::Disk(space) if self.is_awaited(Awaited::Usage) => {
                self.complete(Awaited::Usage, Ok(sandbox.usage(&self.remaining_processes(sandbox), space)))
            }
            Report::Notice(process, notice) => {
                let wants_it = |it: &&mut Connection| {
                    it.processes.iter().any(|own| own.id == process && own.wants_events)
                };
                let event = Event::Terminal { process, notice };
                self.connections.iter_mut().filter(wants_it).for_each(|connection| connection.notify(&event));
            }
            Report::Freezer(number, result) => self.complete(
                Awaited::Freezer(number),
                result.map_err(|cause| Error::new(ErrorKind::Failed, cause)),
            ),
            Report::Spawned(process, pid) => {
                self.complete(Awaited::Spawn(process), Ok(Started { process, pid }))
            }
            Report::NotSpawned(process, _) if sandbox.processes.get(process).is_none() => {
                let error = for_client(error_from_report(report));
                self.complete(Awaited::Spawn(process), Err::<(), _>(error.clone()));
                self.complete_exit(process, Err(error));
            }
            Report::FileResult(number, reply) => {
                self.file_commands.remove(&number);
                self.complete(Awaited::File(number), files::result(reply));
                self.release_held(sandbox);
            }
            Report::HeldResult(number, reply) => {
                self.file_commands.remove(&number);
                self.complete(Awaited::File(number), held::result(reply));
                self.release_held(sandbox);
            }
            Report::Exited(process, _) => {
                if let Some(State::Ended(exit)) = sandbox.processes.get(process) {
                    self.complete_exit(process, Ok(exit));
                }
            }
            _ => {}
        }
    }

    fn complete_exit(&mut self, process: ProcessId, exit: client::Result<client::protocol::Exit>) {
        self.connections
            .iter_mut()
            .for_each(|connection| connection.processes.retain(|own| own.id != process));
        self.complete(Awaited::Exit(process), exit);
    }

    /// Sends the supervisor's new messages to each connection that wants events.
    pub(super) fn relay_messages(&mut self) {
        for event in messages::transcript(&mut self.messages_seen).into_iter().map(Event::Message) {
            let wants_it = |it: &&mut Connection| it.processes.iter().any(|own| own.wants_events);
            self.connections.iter_mut().filter(wants_it).for_each(|connection| connection.notify(&event));
        }
    }

    /// Replies to each wait for a process, once the sandbox has ended. Other requests fail as the connections close.
    pub(super) fn close(self, sandbox: &Sandbox) {
        for mut connection in self.connections {
            for (id, awaited) in std::mem::take(&mut connection.pending) {
                if let Awaited::Exit(process) = awaited
                    && let Some(State::Ended(exit)) = sandbox.processes.get(process)
                {
                    connection.reply(id, Ok(serde_json::json!(exit)));
                }
            }
        }
    }

    fn complete_process_lists(&mut self, sandbox: &Sandbox, processes: Vec<ProcessInfo>) {
        if self.is_awaited(Awaited::Stats) {
            let current = processes.iter().map(|process| u64::from(process.threads)).sum();
            let (pids, cgroup) =
                (PidsStats { current, limit: sandbox.task_limit.unwrap_or(0) }, sandbox.any_cgroup());
            let (cpu, memory) =
                (cgroup.and_then(|it| it.cpu_stats()), cgroup.and_then(|it| it.memory_stats()));
            self.complete(Awaited::Stats, Ok(Stats { cpu, memory, pids }));
        }
        self.complete(Awaited::ProcessList, Ok(processes));
    }

    fn remaining_processes(&self, sandbox: &Sandbox) -> Vec<ProcessInfo> {
        self.process_list.remaining(host_ids(sandbox))
    }
}

fn host_ids(sandbox: &Sandbox) -> HashMap<i32, i32> {
    memory_stats::host_ids(sandbox.sentry.process.pid())
}

/// Whether the reply to a request may have to wait for the Sentry.
fn may_wait(request: &Request) -> bool {
    matches!(
        request,
        Request::Exec(_)
            | Request::Wait { .. }
            | Request::ListProcesses
            | Request::Stats
            | Request::Usage
            | Request::SetFilter(_)
            | Request::Freeze
            | Request::Thaw
            | Request::Save(_)
            | Request::Fork
            | Request::File(_)
            | Request::Hold(_)
            | Request::ListHeld
            | Request::Held { .. }
            | Request::Connect { .. }
    )
}
