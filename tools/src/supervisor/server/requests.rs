//! Carries out each request.

use super::connection::{Awaited, OwnProcess};
use super::{ControlServer, exec, files, held, invalid};
use crate::cgroup::Resources;
use crate::control::{Command, HeldCommand, ProcessControl};
use crate::supervisor::processes::State;
use crate::supervisor::save::Destination;
use crate::supervisor::{LimitWarnings, Sandbox, Status, pause};
use crate::{host, messages};
use anyhow::{Context, Result, bail, ensure};
use client::protocol::{Exec, HeldOperation, Messages, ProcessDefaults, ProcessId, Request, Save};
use client::{Error, ErrorKind, LinuxResources};
use sentry::config::ProcessConfig;
use serde_json::{Value, json};
use std::os::fd::OwnedFd;

const LAST_SIGNAL: i32 = 64;
const IN_QUARANTINE: &str = "a sandbox in quarantine cannot be saved";

pub enum Outcome {
    Done(Value),
    /// The reply follows when this has happened.
    Waits(Awaited),
}

pub fn wrong_state(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::WrongState, message)
}

fn no_such_process(ProcessId(id): ProcessId) -> Error {
    Error::new(ErrorKind::NoSuchProcess, format!("no running process has the id {id}"))
}

fn check_signal(signal: i32) -> Result<()> {
    ensure!((0..=LAST_SIGNAL).contains(&signal), invalid(format!("there is no signal {signal}")));
    Ok(())
}

impl ControlServer<'_> {
    /// `index` is that of the connection on which the request came, with `fds`.
    pub(super) fn perform(
        &mut self,
        sandbox: &mut Sandbox,
        index: usize,
        request: Request,
        fds: Vec<OwnedFd>,
    ) -> Result<Outcome> {
        let (sentry, status) = (sandbox.sentry.process.pid(), sandbox.status);
        ensure!(status != Status::Stopped, Error::not_running());
        let mut result = Value::Null;
        match request {
            Request::Start => {
                ensure!(
                    status == Status::Created,
                    wrong_state(format!("cannot start a container that is {status}"))
                );
                sandbox.start()?;
            }
            Request::Kill { signal: libc::SIGKILL, .. } => sandbox.kill(),
            Request::Kill { signal, all } => {
                check_signal(signal)?;
                let control = ProcessControl::Signal { number: signal, whole_group: false };
                sandbox.send(if all {
                    Command::SignalAll(signal)
                } else {
                    Command::Control(ProcessId::FIRST, control)
                })?;
                sandbox.note_signal(signal);
            }
            Request::Pause => {
                ensure!(
                    status == Status::Running,
                    wrong_state(format!("cannot pause a container that is {status}"))
                );
                pause::pause(sentry)?;
                sandbox.status = Status::Paused;
            }
            Request::Resume => {
                ensure!(status == Status::Paused, wrong_state("container not paused"));
                ensure!(!sandbox.is_quarantined, wrong_state("a sandbox in quarantine cannot go on"));
                pause::resume(sentry)?;
                sandbox.thaw_after_save()?;
                sandbox.status = Status::Running;
            }
            Request::Freeze | Request::Thaw => {
                ensure!(status != Status::Paused, wrong_state("cannot freeze or thaw a paused container"));
                self.freezer_requests += 1;
                sandbox
                    .send(Command::SetFrozen(self.freezer_requests, matches!(request, Request::Freeze)))?;
                return Ok(Outcome::Waits(Awaited::Freezer(self.freezer_requests)));
            }
            Request::Save(request) => return self.save(sandbox, Some(request), fds),
            Request::Fork => return self.save(sandbox, None, fds),
            Request::Quarantine => {
                let report = sandbox.quarantine(|sandbox| self.remaining_processes(sandbox))?;
                self.complete(Awaited::Save, Err::<(), _>(wrong_state(IN_QUARANTINE)));
                // A full disk must not keep the report from the client.
                let _ = (self.observer)(sandbox.status);
                return Ok(Outcome::Done(json!(report)));
            }
            Request::Update(resources) => sandbox.update(*resources)?,
            Request::SetDeadline(deadline) => self.set_deadline(sandbox, deadline)?,
            Request::SetFilter(filter) => return sandbox.set_filter(*filter),
            Request::Usage => {
                ensure!(status != Status::Paused, wrong_state("cannot measure a paused container"));
                [Command::ListProcesses, Command::MeasureDisk]
                    .into_iter()
                    .try_for_each(|it| sandbox.send(it))?;
                return Ok(Outcome::Waits(Awaited::Usage));
            }
            Request::ListProcesses => return sandbox.ask_for_process_list(Awaited::ProcessList),
            Request::Stats => return sandbox.ask_for_process_list(Awaited::Stats),
            Request::Messages { after: mut count } => {
                sandbox.drain_reports();
                let lines = messages::transcript(&mut count);
                result = json!(Messages { lines, count });
            }
            Request::Exec(request) => return self.exec(sandbox, index, *request, fds),
            Request::Wait { process } => match sandbox.processes.get(process) {
                Some(State::Ended(exit)) => result = json!(exit),
                Some(_) => return Ok(Outcome::Waits(Awaited::Exit(process))),
                None => bail!(no_such_process(process)),
            },
            Request::Signal { process, signal, group } => {
                check_signal(signal)?;
                sandbox.control(process, ProcessControl::Signal { number: signal, whole_group: group })?
            }
            Request::Resize { process, size } => sandbox.control(process, ProcessControl::Resize(size))?,
            Request::File(request) => {
                ensure!(
                    status != Status::Paused,
                    wrong_state("cannot reach the files of a paused container")
                );
                let command = files::command(request, &fds, &sandbox.process_defaults)?;
                return self.ask(sandbox, |number| Command::File(number, command.into()), fds);
            }
            Request::ProcessDefaults => {
                let ProcessConfig { uid, gid, groups, directory, .. } = sandbox.process_defaults.clone();
                result = json!(ProcessDefaults { uid, gid, groups, cwd: client::Bytes(directory) });
            }
            Request::Hold(_) | Request::ListHeld | Request::Held { .. } | Request::Connect { .. }
                if status == Status::Paused =>
            {
                bail!(wrong_state("cannot reach the processes or ports of a paused container"))
            }
            Request::Hold(request) => {
                let hold = held::start(*request, &fds, &sandbox.process_defaults)?;
                sandbox.note_exec(&hold.config)?;
                return self.ask(
                    sandbox,
                    |number| Command::Held(number, HeldCommand::Start(hold.into()).into()),
                    fds,
                );
            }
            Request::ListHeld => {
                return self.ask(
                    sandbox,
                    |number| Command::Held(number, HeldCommand::List.into()),
                    Vec::new(),
                );
            }
            Request::Held { pid, operation } => {
                if let HeldOperation::Signal(signal) = operation {
                    check_signal(signal)?;
                }
                let command = held::access(pid, operation, &fds)?;
                let outcome = self.ask(sandbox, |number| Command::Held(number, command.into()), fds)?;
                // Input lasts for as long as the process does not read it, so a save does not wait for it.
                if matches!(operation, HeldOperation::Input) {
                    self.file_commands.remove(&self.last_file_command);
                }
                return Ok(outcome);
            }
            Request::Connect { port, loopback } => {
                exec::check_socket(&fds)?;
                return self.ask(sandbox, |number| Command::Connect(number, port, loopback), fds);
            }
            Request::Cancel { id } => {
                self.connections[index].pending.retain(|(pending, _)| *pending != id);
                self.connections[index].held.retain(|(held, ..)| *held != Some(id));
            }
        }
        // The state file says "stopped" only once the supervisor has gone.
        if sandbox.status != status && sandbox.status != Status::Stopped {
            (self.observer)(sandbox.status)?;
        }
        Ok(Outcome::Done(result))
    }

    /// Sends the Sentry a command whose reply repeats its number.
    fn ask(
        &mut self,
        sandbox: &mut Sandbox,
        command: impl FnOnce(u64) -> Command,
        fds: Vec<OwnedFd>,
    ) -> Result<Outcome> {
        self.last_file_command += 1;
        sandbox.sentry.socket.send(&command(self.last_file_command), fds)?;
        self.file_commands.insert(self.last_file_command);
        Ok(Outcome::Waits(Awaited::File(self.last_file_command)))
    }

    /// Without a `request` it is a fork.
    fn save(&mut self, sandbox: &mut Sandbox, request: Option<Save>, fds: Vec<OwnedFd>) -> Result<Outcome> {
        let status = sandbox.status;
        ensure!(!sandbox.is_quarantined, wrong_state(IN_QUARANTINE));
        ensure!(
            matches!(status, Status::Running | Status::Paused),
            wrong_state(format!("cannot save a container that is {status}"))
        );
        ensure!(self.file_commands.is_empty(), wrong_state("it was paused while files were being copied"));
        // The Sentry reads no command while it loads a program, which needs a stub that runs.
        ensure!(
            status != Status::Paused || !sandbox.processes.any_loading(),
            wrong_state("it was paused while a command was starting")
        );
        ensure!(
            request.is_some() || sandbox.saves.can_fork(),
            wrong_state("an OCI container cannot be forked")
        );
        let is_directory = |fd: &OwnedFd| {
            rustix::fs::fstat(fd).is_ok_and(|it| rustix::fs::FileType::from_raw_mode(it.st_mode).is_dir())
        };
        let mut fds = fds.into_iter();
        let destination = match (&request, fds.next().filter(is_directory), fds.next(), fds.next()) {
            (Some(_), Some(directory), None, None) => Destination::Named(directory.into()),
            (None, Some(directory), Some(socket), None) => {
                Destination::Unnamed { directory: directory.into(), socket }
            }
            (Some(_), ..) => bail!(invalid("a save needs the descriptor of a directory")),
            (None, ..) => bail!(invalid("a fork needs the descriptors of a directory and a socket")),
        };
        let Save { name, exit } = request.unwrap_or_default();
        sandbox.begin_save(self.name, destination, name, exit)?;
        Ok(Outcome::Waits(Awaited::Save))
    }

    fn exec(
        &mut self,
        sandbox: &mut Sandbox,
        index: usize,
        request: Exec,
        fds: Vec<OwnedFd>,
    ) -> Result<Outcome> {
        ensure!(sandbox.status != Status::Paused, wrong_state("cannot exec in a paused container"));
        let (wait, is_detached, wants_events) =
            (request.wait, request.process.detach, request.process.events);
        let program = exec::program(request, &fds, &sandbox.process_defaults)?;
        sandbox.note_exec(&program.config)?;
        let id = sandbox.processes.add();
        let sent = sandbox.sentry.socket.send(&Command::Exec(id, program.into()), fds);
        sent.inspect_err(|_| sandbox.processes.remove_unloaded(id))?;
        let connection = &mut self.connections[index];
        connection.processes.push(OwnProcess { id, is_detached, wants_events });
        connection.pending.extend(wait.map(|wait| (wait, Awaited::Exit(id))));
        Ok(Outcome::Waits(Awaited::Spawn(id)))
    }
}

impl Sandbox {
    fn note_exec(&mut self, config: &ProcessConfig) -> Result<()> {
        // The new command's user is told of a denial or a limit even if an earlier command's was.
        self.events.forget_printed();
        self.warnings.iter_mut().for_each(LimitWarnings::forget_printed);
        let Some(log) = &mut self.events.audit else { return Ok(()) };
        log.enter(config);
        log.check()
    }

    fn control(&mut self, process: ProcessId, control: ProcessControl) -> Result<()> {
        ensure!(matches!(self.processes.get(process), Some(State::Running { .. })), no_such_process(process));
        self.send(Command::Control(process, control))
    }

    /// A paused Sentry is not asked: `ControlServer::serve` then answers from the last list.
    fn ask_for_process_list(&mut self, awaited: Awaited) -> Result<Outcome> {
        if self.status != Status::Paused {
            self.send(Command::ListProcesses)?;
        }
        Ok(Outcome::Waits(awaited))
    }

    fn update(&mut self, resources: LinuxResources) -> Result<()> {
        let resources = Resources::try_from(resources).map_err(|error| invalid(error.to_string()))?;
        let outcome =
            self.cgroup.as_ref().context("the container has no cgroup to limit")?.update(&resources);
        if let (Ok(()), Some(tasks)) = (&outcome, resources.task_limit()) {
            self.task_limit = tasks;
        }
        // Even an update that failed may have changed some of the limits.
        let limits = host::resource_limits(self.task_limit);
        if limits.memory_bytes.is_some() {
            self.send(Command::EnableMemoryHeadroom)?;
        }
        self.send(Command::SetLimits(limits)).and(outcome)
    }
}
