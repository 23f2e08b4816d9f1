//! The Sentry's process: it jails itself, boots the kernel, and carries out the supervisor's commands.

use crate::control::{
    Command, FileCommand, HeldCommand, HeldReply, ProcessControl, Program, Report, SaveReport, Saved,
    StartOptions,
};
use crate::failure::{Failure, NOT_EXECUTABLE, NOT_FOUND, OWN_FAILURE};
use crate::jail::{self, allowed, process::exit};
use crate::snapshot::Snapshot;
use abi::{poll::Events, signal::Signal};
use anyhow::{Context, Result, anyhow, ensure};
use client::protocol::{self, ExitStatus, ProcessId, Terminal, TerminalNotice};
use gofer::wire;
use platform::{Backend, Platform, runtime};
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::CapabilitySet;
use sentry::config::{
    DiskFiles, HostTerminal, ImageFiles, Input, KernelConfig, Notice, Stream, Streams, WindowSize,
};
use sentry::snapshot::SnapshotFiles;
use sentry::{Child, Exit, Restore, Sandbox, SpawnError};
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Added to the stubs' `oom_score_adj`. It counts as all of memory, so the OOM killer picks a guest process before the
/// Sentry.
const STUB_OOM_SCORE_OFFSET: i32 = 1000;

/// The Sentry reports unsaved files this long before the deadline, at which it is killed without warning.
const BEFORE_DEADLINE: Duration = Duration::from_millis(200);

/// `caller` is the ids to map in this process's user namespace. Without them the supervisor maps others.
pub fn main(
    config: &KernelConfig,
    caller: Option<(u32, u32)>,
    supervisor: BorrowedFd<'_>,
    gofer: Option<BorrowedFd<'_>>,
    image: Option<(&ImageFiles, &DiskFiles)>,
    snapshot: Option<&Snapshot>,
    stub_score: Option<i32>,
) -> u8 {
    let cpu = runtime::current_cpu();
    let start = || {
        let (socket, gofer) =
            (supervisor.try_clone_to_owned()?, gofer.map(|it| it.try_clone_to_owned()).transpose()?);
        // If the gofer has failed, `connect` finds out.
        gofer.iter().for_each(|gofer| _ = gofer::Client::call_ahead(gofer.as_fd(), cpu));
        let (image, snapshot) = (image.map(duplicate).transpose()?, snapshot.map(files_of).transpose()?);
        Ok((set_up(caller, supervisor, stub_score)?, socket, gofer, image, snapshot))
    };
    let (platform, socket, gofer, image, snapshot) = match start() {
        Ok(parts) => parts,
        Err(error) => return super::report_failure(supervisor, error),
    };
    let config = config.clone();
    let supervisor: &'static _ = Box::leak(Box::new(Supervisor {
        socket,
        sending: Mutex::new(()),
        outlives_first_process: false.into(),
        reports_unsaved: false.into(),
    }));
    jail::process::trim_memory();
    platform.run(async move {
        let Err(error) = serve(platform, config, (gofer, cpu), image, snapshot, supervisor).await;
        exit(super::report_failure(supervisor.socket.as_fd(), error))
    })
}

fn duplicate((image, disk): (&ImageFiles, &DiskFiles)) -> std::io::Result<(ImageFiles, DiskFiles)> {
    let blobs = image.blobs.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?;
    let disk = DiskFiles { file: disk.file.try_clone()?, supervisor: disk.supervisor.try_clone()? };
    Ok((ImageFiles { index: image.index.try_clone()?, blobs }, disk))
}

fn files_of(Snapshot { manifest, state, pages, .. }: &Snapshot) -> std::io::Result<SnapshotFiles> {
    let pages =
        manifest.pages.iter().zip(pages).map(|(entry, file)| Ok((entry.number, file.try_clone()?.into())));
    Ok(SnapshotFiles { state: state.try_clone()?.into(), pages: pages.collect::<std::io::Result<_>>()? })
}

/// Applies the layers of the jail that must precede the first stub. Returns the supervisor's options for the platform.
fn confine(caller: Option<(u32, u32)>, supervisor: BorrowedFd<'_>) -> Result<platform::Options> {
    if let Some((uid, gid)) = caller {
        jail::map_root("self", uid, gid, false)?;
    }
    jail::enter_namespaces()?;
    let (StartOptions(options), _) = wire::receive(supervisor)?;
    jail::files::enter_empty_root()?;
    if caller.is_none() {
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        // A change of user clears the dumpable flag. Stubs would inherit that, and the Sentry could not access their
        // memory.
        rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    }
    jail::process::die_with_parent(supervisor)?;
    jail::keep_only(CapabilitySet::empty())?;
    jail::files::forbid_all_paths()?;
    jail::raise_limits()?;
    Ok(options)
}

fn set_up(
    caller: Option<(u32, u32)>,
    supervisor: BorrowedFd<'_>,
    stub_score: Option<i32>,
) -> Result<&'static Platform> {
    let oom_score = File::options().read(true).write(true).open("/proc/self/oom_score_adj");
    let oom_score = oom_score.context("cannot open /proc/self/oom_score_adj")?;
    let options = confine(caller, supervisor)?;

    // Stubs inherit their score from the first, which inherits ours. So ours is raised while that one starts.
    let mut own_score = [0; 8];
    let length = oom_score.read_at(&mut own_score, 0)?;
    let own: i32 = str::from_utf8(&own_score[..length])?.trim().parse()?;
    let stub_score = stub_score.unwrap_or(own.min(0) + STUB_OOM_SCORE_OFFSET).max(own);
    oom_score.write_at(stub_score.to_string().as_bytes(), 0).context("cannot set oom_score_adj")?;
    let platform = Platform::start(&options)?;
    oom_score.write_at(&own_score[..length], 0).context("cannot restore oom_score_adj")?;
    drop(oom_score);

    install_filter(options.backend)?;
    Ok(platform)
}

pub fn install_filter(backend: Backend) -> Result<()> {
    jail::seccomp::install_filter(if backend == Backend::Ptrace {
        allowed::SENTRY_WITH_PTRACE
    } else {
        allowed::SENTRY
    })
}

struct Supervisor {
    socket: OwnedFd,
    sending: Mutex<()>,
    outlives_first_process: AtomicBool,
    reports_unsaved: AtomicBool,
}

impl Supervisor {
    async fn next_command(&self) -> Result<(Command, Vec<OwnedFd>)> {
        if rustix::io::ioctl_fionread(&self.socket)? == 0 {
            runtime::ready(self.socket.as_fd(), Events::IN).await?;
        }
        Ok(wire::receive(&self.socket)?)
    }

    fn report_unsaved(&self, sandbox: Sandbox) {
        let files =
            sandbox.written_in_memory(&|path, is_guests| !crate::unsaved::is_scratch(path, is_guests));
        self.report(Report::Unsaved(files));
    }

    /// Sends a report. Exits, which ends the sandbox, if the supervisor has gone or the sandbox ends with this process.
    fn report(&self, report: Report) {
        let _sending = self.sending.lock();
        let is_last =
            matches!(report, Report::Exited(ProcessId::FIRST, _) | Report::NotSpawned(ProcessId::FIRST, _));
        if wire::send(&self.socket, &report, &[]).is_err()
            || is_last && !self.outlives_first_process.load(Relaxed)
        {
            exit(0);
        }
    }
}

/// The processes that were started from outside and have not ended.
#[derive(Default)]
struct Children(Mutex<HashMap<ProcessId, Arc<Child>>>);

impl Children {
    fn all(&self) -> MutexGuard<'_, HashMap<ProcessId, Arc<Child>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get(&self, id: ProcessId) -> Option<Arc<Child>> {
        self.all().get(&id).cloned()
    }

    /// Loads a program, and reports the outcome.
    async fn spawn(
        &'static self,
        id: ProcessId,
        program: Program,
        fds: Vec<OwnedFd>,
        sandbox: Sandbox,
        supervisor: &'static Supervisor,
    ) -> Option<Arc<Child>> {
        let Program { config, streams, terminal } = program;
        let spawned = match join_streams(streams, terminal, fds) {
            Ok(streams) => sandbox.spawn(config, streams).await.map_err(spawn_failure),
            Err(error) => Err(error.into()),
        };
        let child = spawned.map_err(|failure| supervisor.report(Report::NotSpawned(id, failure))).ok()?;
        Some(self.add(id, child, sandbox, supervisor))
    }

    /// Reports a process, and from then on what becomes of it.
    fn add(
        &'static self,
        id: ProcessId,
        child: Child,
        sandbox: Sandbox,
        supervisor: &'static Supervisor,
    ) -> Arc<Child> {
        let child = Arc::new(child);
        self.all().insert(id, child.clone());
        supervisor.report(Report::Spawned(id, child.pid()));
        let watched = child.clone();
        let report = move |notice| supervisor.report(Report::Notice(id, terminal_notice(notice)));
        runtime::spawn(async move { watched.tell_notices(report).await });
        runtime::spawn(self.report_exit(id, child.clone(), sandbox, supervisor));
        child
    }

    async fn report_exit(&self, id: ProcessId, child: Arc<Child>, sandbox: Sandbox, supervisor: &Supervisor) {
        let status = match child.wait().await {
            Exit::Code(code) => ExitStatus::Exited(code),
            Exit::Killed(signal) => {
                ExitStatus::Signaled { signal: signal.number() as u8, core_dumped: false }
            }
            Exit::Dumped(signal) => ExitStatus::Signaled { signal: signal.number() as u8, core_dumped: true },
        };
        self.all().remove(&id);
        if supervisor.reports_unsaved.load(Relaxed)
            && (id == ProcessId::FIRST || supervisor.outlives_first_process.load(Relaxed))
        {
            supervisor.report_unsaved(sandbox);
        }
        supervisor.report(Report::Exited(id, status));
    }
}

/// Freezes the sandbox and saves it. It stays frozen.
async fn save(
    sandbox: Sandbox,
    children: &Children,
    socket: OwnedFd,
    number: u32,
    supervisor: &Supervisor,
) -> SaveReport {
    let (mut freeze, mut has_told) = (std::pin::pin!(sandbox.freeze()), false);
    // By the first time that the freeze waits, it has interrupted every thread.
    std::future::poll_fn(|context| {
        let progress = freeze.as_mut().poll(context);
        if !std::mem::replace(&mut has_told, true) {
            supervisor.report(Report::Freezing);
        }
        progress
    })
    .await?;
    let first = children.get(ProcessId::FIRST);
    sandbox.save(first.as_deref(), socket, number).await?;
    Ok(Saved { has_first_process: first.is_some(), pages_files: sandbox.pages_files() })
}

/// Reads commands up to `Command::Restore`. Those that a restore does not need are left in `backlog`.
async fn await_restore(
    files: SnapshotFiles,
    supervisor: &Supervisor,
    backlog: &mut VecDeque<(Command, Vec<OwnedFd>)>,
) -> Result<Restore> {
    let mut restore = Restore { files, limits: Default::default(), network: None, streams: None };
    loop {
        match supervisor.next_command().await? {
            (Command::SetLimits(limits), _) => restore.limits = limits,
            (Command::AttachNetwork, mut fds) => restore.network = fds.pop(),
            (Command::Restore(streams), fds) => {
                let streams = streams.map(|(kinds, terminal)| join_streams(kinds, terminal, fds));
                return Ok(Restore { streams: streams.transpose()?, ..restore });
            }
            other => backlog.push_back(other),
        }
    }
}

async fn serve(
    platform: &'static Platform,
    config: KernelConfig,
    (gofer, cpu): (Option<OwnedFd>, usize),
    image: Option<(ImageFiles, DiskFiles)>,
    snapshot: Option<SnapshotFiles>,
    supervisor: &'static Supervisor,
) -> Result<std::convert::Infallible> {
    let gofer =
        gofer.map(gofer::Client::connect).transpose().context("the gofer did not start")?.unwrap_or_default();
    gofer.take_first_channel(cpu);
    let (mut backlog, is_restored) = (VecDeque::new(), snapshot.is_some());
    let (sandbox, mut resumed) = match snapshot {
        None => (Sandbox::boot(platform, config, gofer, image).map_err(|error| anyhow!(error.0))?, None),
        Some(files) => {
            let restore = await_restore(files, supervisor, &mut backlog).await?;
            let wants_first = restore.streams.is_some();
            let restored = Sandbox::restore(platform, config, gofer, image, restore).await;
            let (sandbox, first) = restored.map_err(|error| anyhow!("cannot restore: {}", error.0))?;
            ensure!(first.is_some() == wants_first, "cannot restore: the snapshot has no first process");
            (sandbox, first)
        }
    };
    sandbox.listeners().on_limit(|limit| supervisor.report(Report::Limit(limit)));
    let children: &'static Children = Box::leak(Box::default());
    let mut _before_deadline = None;
    // A client has frozen the sandbox, so the end of a save does not thaw it.
    let mut is_held = false;
    loop {
        let command = match backlog.pop_front() {
            Some(command) => command,
            None => {
                // The backlog says what its exit is to bring about.
                resumed.take().map(|first| children.add(ProcessId::FIRST, first, sandbox, supervisor));
                supervisor.next_command().await?
            }
        };
        match command {
            (Command::Restore(_), _) => return Err(anyhow!("there is no snapshot to restore")),
            (Command::Save(number), mut fds) => {
                let saved = match fds.pop() {
                    Some(socket) => save(sandbox, children, socket, number, supervisor).await,
                    None => Err("the sandbox has too many open files".into()),
                };
                supervisor.report(Report::Saved(saved));
            }
            (Command::EndSave, _) if is_held => {}
            (Command::EndSave, _) => sandbox.thaw().await,
            (Command::Create(program), fds) => {
                children.spawn(ProcessId::FIRST, *program, fds, sandbox, supervisor).await;
            }
            (Command::Exec(id, program), fds) => {
                children.spawn(id, *program, fds, sandbox, supervisor).await.inspect(|child| child.start());
            }
            (Command::AttachMemoryStats, mut fds) => {
                sandbox.attach_memory_stats(fds.pop().context("the socket for memory statistics is missing")?)
            }
            (Command::AttachNetwork, mut fds) => {
                sandbox.attach_network(fds.pop().context("the network gofer's socket is missing")?)
            }
            (Command::EnableAudit, _) => {
                sandbox
                    .listeners()
                    .on_audit_event(|audit_event| supervisor.report(Report::AuditEvent(audit_event)));
                gofer::net::event::listen(|event| supervisor.report(Report::Network(event)));
            }
            (Command::ReportUnsaved(timeout), _) => {
                supervisor.reports_unsaved.store(true, Relaxed);
                let due = timeout.map(|it| runtime::Instant::after(it - BEFORE_DEADLINE.min(it / 4)));
                let report = move || runtime::spawn(async move { supervisor.report_unsaved(sandbox) });
                _before_deadline = due.map(|due| runtime::Timer::new(due, report));
            }
            (Command::OutliveFirstProcess, _) => supervisor.outlives_first_process.store(true, Relaxed),
            (Command::Start, _) => {
                if is_restored {
                    sandbox.thaw().await;
                }
                children.get(ProcessId::FIRST).iter().for_each(|child| child.start())
            }
            (Command::Control(id, control), _) => {
                children.get(id).iter().for_each(|child| control_child(child, control));
                if matches!(control, ProcessControl::Signal { number: libc::SIGCONT, whole_group: true }) {
                    supervisor.report(Report::Notice(id, TerminalNotice::Continued));
                }
            }
            (Command::SignalAll(number), _) => {
                Signal::new(number).into_iter().for_each(|signal| sandbox.signal_all(signal))
            }
            (Command::MeasureDisk, _) => {
                supervisor.report(Report::Disk(sandbox.root_space().unwrap_or_default()))
            }
            (Command::SetLimits(limits), _) => sandbox.set_resource_limits(limits),
            (Command::EnableMemoryHeadroom, _) => {
                platform.enable_headroom().context("cannot prepare for the memory limit")?
            }
            (Command::SetFrozen(number, true), _) => {
                let outcome = sandbox.freeze().await;
                is_held = outcome.is_ok();
                supervisor.report(Report::Freezer(number, outcome))
            }
            (Command::SetFrozen(number, false), _) => {
                is_held = false;
                sandbox.thaw().await;
                supervisor.report(Report::Freezer(number, Ok(())));
            }
            (Command::File(id, command), mut fds) => runtime::spawn(async move {
                let FileCommand { access, path, operation } = *command;
                let reply = sandbox.access_file(&access, &path, operation, fds.pop()).await;
                supervisor.report(Report::FileResult(id, reply.map_err(|error| error.raw())));
            }),
            (Command::Held(number, command), mut fds) => {
                serve_held(sandbox, *command, fds.pop(), move |reply| {
                    supervisor.report(Report::HeldResult(number, reply))
                })
                .await
            }
            (Command::Connect(number, port, reaches_loopback), mut fds) => {
                let stream = fds.pop().ok_or(abi::errno::EMFILE);
                let outcome = stream.and_then(|stream| sandbox.connect(port, reaches_loopback, stream));
                let reply = outcome.map(|()| sentry::FileReply::Done).map_err(|error| error.raw());
                supervisor.report(Report::FileResult(number, reply));
            }
            (Command::ListProcesses, _) => {
                supervisor.report(Report::Processes(sandbox.list_processes().await))
            }
        }
    }
}

/// As for any other process, no later command is read until a program has been loaded.
async fn serve_held(
    sandbox: Sandbox,
    command: HeldCommand,
    socket: Option<OwnedFd>,
    reply: impl FnOnce(HeldReply) + Send + 'static,
) {
    match command {
        HeldCommand::Start(hold) => reply(HeldReply::Started(match socket {
            Some(socket) => sandbox.hold(*hold, socket).await.map_err(spawn_failure),
            None => Err(anyhow!("the sandbox has too many open files").into()),
        })),
        HeldCommand::List => reply(HeldReply::List(sandbox.list_held())),
        HeldCommand::Access(pid, operation) => runtime::spawn(async move {
            let outcome = sandbox.access_held(pid, operation, socket).await;
            reply(HeldReply::Accessed(outcome.map_err(|error| error.raw())))
        }),
    }
}

fn control_child(child: &Child, control: ProcessControl) {
    match control {
        ProcessControl::Resize(size) => child.resize_terminal(window_size(size)),
        ProcessControl::Signal { number, whole_group } => {
            let Ok(signal) = Signal::new(number) else { return };
            if whole_group { child.signal_group(signal) } else { child.signal(signal) }
        }
    }
}

fn window_size(protocol::WindowSize { rows, columns }: protocol::WindowSize) -> WindowSize {
    WindowSize { rows, columns }
}

fn terminal_notice(notice: Notice) -> TerminalNotice {
    match notice {
        Notice::Stopped => TerminalNotice::Stopped,
        Notice::Continued => TerminalNotice::Continued,
        Notice::Wants(Input::None) => TerminalNotice::Wants(protocol::Input::None),
        Notice::Wants(Input::Line) => TerminalNotice::Wants(protocol::Input::Line),
        Notice::Wants(Input::Keys) => TerminalNotice::Wants(protocol::Input::Keys),
    }
}

/// Pairs each stream that needs a descriptor with its own.
fn join_streams(
    kinds: Vec<protocol::Stream>,
    terminal: Option<Terminal>,
    fds: Vec<OwnedFd>,
) -> Result<Streams> {
    let mut fds = fds.into_iter();
    let mut next = || fds.next().context("a stream's descriptor is missing");
    let descriptors = kinds.into_iter().map(|kind| match kind {
        protocol::Stream::Null => Ok(Stream::Null),
        protocol::Stream::Descriptor => next().map(Stream::Host),
        protocol::Stream::SameAs(earlier) => Ok(Stream::SameAs(earlier)),
        protocol::Stream::Terminal => Ok(Stream::Terminal),
    });
    let descriptors = descriptors.collect::<Result<_>>()?;
    let terminal = terminal.map(|Terminal { size, is_shared, is_job, is_redirected }| {
        next().map(|relay| HostTerminal { relay, size: window_size(size), is_shared, is_job, is_redirected })
    });
    Ok(Streams { descriptors, terminal: terminal.transpose()? })
}

fn spawn_failure(error: SpawnError) -> Failure {
    match error {
        SpawnError::NotFound(message) => Failure { status: NOT_FOUND, message },
        SpawnError::NotExecutable(message) => Failure { status: NOT_EXECUTABLE, message },
        SpawnError::Other(message) => Failure { status: OWN_FAILURE, message },
    }
}
