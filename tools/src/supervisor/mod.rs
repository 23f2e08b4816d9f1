//! The supervisor: the process that starts a sandbox's Sentry and gofers, acts for its first process, and serves its
//! clients. Every process of the sandbox dies with it.

mod deadline;
mod disk;
mod events;
mod jailed;
mod limits;
mod memory_stats;
mod network;
mod pause;
mod processes;
mod quarantine;
mod resolver;
mod save;
mod server;
mod shutdown;
mod socket;
mod status;
mod usage;

pub use limits::{default_memory, default_pids_limit};
pub use server::ControlServer;
pub use status::Status;

use crate::audit::Log;
use crate::cgroup::{Cgroup, DefaultCgroup, Membership, Placement, Resources};
use crate::control::{Command, ProcessControl, Program, Report, StartOptions};
use crate::host::{self, rlimits, signals::Signals};
use crate::plan::{self, Limits, Plan, Supervision};
use crate::proxy::ProcessProxy;
use crate::{jail, messages, roles};
use anyhow::{Context, Result, bail};
use client::Streams;
use client::protocol::{ExitStatus, ProcessId};
use deadline::Deadline;
use disk::DiskServer;
use events::{Events, Role};
use gofer::wire;
use jailed::{JailedProcess, error_from_report};
use limits::LimitWarnings;
use network::NetworkGofer;
use processes::ProcessTable;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::process::Pid;
use save::Saves;
use sentry::config::{MountConfig, MountSource, ProcessConfig, ResourceLimits};
use sentry::events::Limit;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const GUEST_CGROUP: &str = "/sys/fs/cgroup";

pub struct Sandbox {
    /// `None` if nothing of the host's is mounted.
    gofer: Option<JailedProcess>,
    sentry: JailedProcess,
    network: Option<NetworkGofer>,
    /// The pipe that is the standard error of the Sentry and the gofers.
    log: File,
    memory_stats: Option<OwnedFd>,
    _image_lease: Option<Box<dyn Send>>,
    deadline: Option<Deadline>,
    proxy: ProcessProxy,
    /// How the first process is configured, and so how others are by default.
    process_defaults: ProcessConfig,
    processes: ProcessTable,
    status: Status,
    task_limit: Option<u64>,
    supervision: Supervision,
    /// The sandbox outlives its first process, and that has exited or never existed.
    is_idle: bool,
    /// A terminating signal has come, so the sandbox ends as soon as its first process has exited.
    is_terminating: bool,
    is_quarantined: bool,
    saves: Saves,
    events: Events,
    cgroup: Option<Cgroup>,
    warnings: Option<LimitWarnings>,
    /// The cgroups come last, so that the processes have been killed by the time that they are dropped.
    default_cgroup: Option<DefaultCgroup>,
    _own_cgroup: Option<Membership>,
}

/// What the caller has prepared for a sandbox.
#[derive(Default)]
pub struct HostSetup<'a> {
    /// The limits of a cgroup that this process has entered. They take the place of the plan's.
    pub resources: Option<&'a Resources>,
    pub cgroup: Option<Cgroup>,
    /// The first process's descriptors from 3 up.
    pub preserved: &'a [BorrowedFd<'static>],
    /// The `oom_score_adj` of guest processes on the host, if it is not to follow from this process's.
    pub guest_oom_score: Option<i32>,
}

impl Sandbox {
    /// Starts a sandbox and has it load the first process. No other thread may be running.
    pub fn create(plan: Plan) -> Result<Self> {
        if plan.limits == Limits::default() {
            return Self::create_in(plan, HostSetup::default());
        }
        let resources = Resources::default().within(plan.limits)?;
        let cgroup = Cgroup::enter(&Placement::Nearby, &resources, |_| Ok(()));
        if cgroup.is_err() && !plan.needs_cgroup() {
            return Self::create_in(plan, HostSetup::default());
        }
        let cgroup = cgroup.context("cannot enforce the limits")?;
        let setup =
            HostSetup { resources: Some(&resources), cgroup: Some(cgroup.0.clone()), ..HostSetup::default() };
        Ok(Self { _own_cgroup: Some(cgroup), ..Self::create_in(plan, setup)? })
    }

    pub fn create_in(
        mut plan: Plan,
        HostSetup { resources, cgroup, preserved, guest_oom_score }: HostSetup<'_>,
    ) -> Result<Self> {
        let signals = Signals::intercept()?;
        let lacks_memory_limit = plan.has_default_limits && plan.limits.memory.is_none();
        let defaults = lacks_memory_limit.then(|| limits::default_resources(plan.limits));
        // Declared before `sentry`, so that it is dropped after it: the drop waits for the Sentry's exit.
        let mut default_cgroup = None;
        let mut resource_limits =
            resources.map(|resources| host::resource_limits(resources.task_limit().flatten()));
        if let Some(bytes) = resource_limits.and_then(|resource_limits| resource_limits.memory_bytes) {
            plan.kernel.memory_bytes = bytes;
        }
        if plan.limits != Limits::default() || plan.has_default_limits {
            show_limits(&mut plan.kernel.mounts, !plan.has_default_limits);
        }
        let caller_limits = rlimits::raise();
        plan.kernel.limits = caller_limits.for_guests();
        jail::identity::gain_capabilities()?;
        let privileged = host::is_privileged();
        let ids = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let caller = Some(ids).filter(|_| !privileged);
        let (log, log_writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&log, OFlags::NONBLOCK)?;
        let (sentry_end, gofer_end) = (!plan.exports.list.is_empty()).then(wire::pair).transpose()?.unzip();
        let disk = plan.image.as_ref().map(|image| DiskServer::new(&image.disk_directory));
        let (disk_server, disk_files) = disk.transpose()?.unzip();
        let image = plan.image.as_ref().map(|image| &image.files).zip(disk_files.as_ref());
        let to_gofer = sentry_end.as_ref().map(AsFd::as_fd);
        let mut kept = Vec::from_iter(to_gofer);
        if let Some((image, disk)) = image {
            kept.extend(
                [&image.index, &disk.file, &disk.supervisor].into_iter().chain(&image.blobs).map(AsFd::as_fd),
            );
        }
        let snapshot = plan.restore.as_ref().map(|restore| &restore.snapshot);
        kept.extend(snapshot.iter().flat_map(|it| it.pages.iter().chain([&it.state])).map(AsFd::as_fd));
        let start_sentry = || {
            JailedProcess::start(Role::Sentry, true, &log_writer, &kept, |socket| {
                roles::sentry::main(
                    &plan.kernel,
                    caller,
                    socket.as_fd(),
                    to_gofer,
                    image,
                    snapshot,
                    guest_oom_score,
                )
            })
        };
        jail::process::trim_memory();
        let mut sentry;
        match defaults.as_ref().filter(|_| cgroup.is_none()) {
            Some(defaults) => {
                (sentry, default_cgroup) =
                    DefaultCgroup::with_process(defaults, start_sentry, |it| it.process.pid())?
            }
            None => sentry = start_sentry()?,
        }
        let start_gofer = |gofer_end: &OwnedFd| {
            JailedProcess::start(Role::FileGofer, !privileged, &log_writer, &[gofer_end.as_fd()], |socket| {
                roles::gofer::main(
                    &plan.exports,
                    plan.audit.is_some(),
                    caller,
                    socket.as_fd(),
                    gofer_end.as_fd(),
                )
            })
        };
        let gofer = gofer_end.as_ref().map(start_gofer).transpose()?;
        let is_idle = plan.supervision.outlives_first_process && !plan.has_first_process();
        let saves = Saves::new(&mut plan)?;
        plan.network.iter_mut().for_each(|network| network.is_audited = plan.audit.is_some());
        let network = plan.network.map(|plan| NetworkGofer::start(plan, caller, &log_writer)).transpose()?;
        let (mut network, network_socket) = network.unzip();
        drop((log_writer, sentry_end, gofer_end, caller_limits, disk_files));
        if privileged {
            jail::map_root(&sentry.process.pid().to_string(), host::NOBODY, host::NOBODY, true)?;
        }
        // If the Sentry has failed already, `poll_once` finds out why.
        let cpu_quota = resource_limits
            .map_or_else(host::cpu_quota, |resource_limits| resource_limits.cpu)
            .map(host::cores);
        let has_memory_limit =
            resource_limits.map_or_else(host::memory_limit, |it| it.memory_bytes).is_some();
        let warnings = plan.has_default_limits.then(|| {
            let resource_limits = resource_limits.get_or_insert_with(|| ResourceLimits {
                memory_bytes: host::memory_limit(),
                cpu: host::cpu_quota(),
                tasks: None,
            });
            let cgroup = cgroup.clone().or(default_cgroup.as_ref().map(|it: &DefaultCgroup| it.0.clone()));
            LimitWarnings::begin(plan.limits, resource_limits, cgroup, default_cgroup.is_some())
        });
        let Plan { backend, has_fast_paths, .. } = plan;
        let options = platform::Options { backend, cpu_quota, has_memory_limit, has_fast_paths };
        sentry.socket.send(&StartOptions(options), Vec::new())?;
        if let Some(resource_limits) = resource_limits {
            sentry.socket.send(&Command::SetLimits(resource_limits), Vec::new())?;
        }
        if let Some(socket) = network_socket {
            sentry.socket.send(&Command::AttachNetwork, vec![socket])?;
        }
        network.as_mut().map(NetworkGofer::wait_until_ready).transpose()?;

        let directory = plan.first_directory.unwrap_or_else(|| plan.process.directory.clone());
        let first = ProcessConfig { directory, ..plan.process.clone() };
        let audit = plan.audit.map(|audit| Log::begin(audit, &first)).transpose()?;
        if audit.is_some() {
            sentry.socket.send(&Command::EnableAudit, Vec::new())?;
        }
        if plan.supervision.reports_unsaved {
            sentry.socket.send(&Command::ReportUnsaved(plan.supervision.timeout), Vec::new())?;
        }
        if plan.supervision.outlives_first_process {
            sentry.socket.send(&Command::OutliveFirstProcess, Vec::new())?;
        }

        let (proxy, Streams { kinds, terminal, fds }) = ProcessProxy::new(signals, plan.terminal, preserved)?;
        let resumes_first_process = plan.restore.map(|restore| restore.resumes_first_process);
        if resumes_first_process == Some(false) {
            sentry.socket.send(&Command::Restore(None), Vec::new())?;
        }
        // The Sentry's reply to each of these commands shows that the sandbox has been built.
        let first_command = match resumes_first_process {
            Some(true) => Command::Restore(Some((kinds, terminal))),
            _ if is_idle => Command::ListProcesses,
            _ => Command::Create(Program { config: first, streams: kinds, terminal }.into()),
        };
        // A restore may ask for files before the sandbox runs.
        if let Some(server) = disk_server {
            std::thread::Builder::new().spawn(|| server.serve()).context("cannot start a thread")?;
        }
        sentry.socket.send(&first_command, fds)?;
        let (memory_stats, far_end) = wire::pair()?;
        sentry.socket.send(&Command::AttachMemoryStats, vec![far_end])?;
        Ok(Self {
            gofer,
            sentry,
            network,
            log: log.into(),
            memory_stats: Some(memory_stats),
            _image_lease: plan.image.map(|image| image.lease),
            deadline: None,
            proxy,
            process_defaults: plan.process,
            processes: ProcessTable::new(!is_idle),
            status: Status::Creating,
            task_limit: resource_limits.and_then(|resource_limits| resource_limits.tasks),
            supervision: plan.supervision,
            is_idle,
            is_terminating: false,
            is_quarantined: false,
            saves,
            events: Events::new(audit, plan.exports.report_changes),
            cgroup,
            warnings,
            default_cgroup,
            _own_cgroup: None,
        })
    }

    /// The cgroup that holds the guest's processes, whether or not a limit was asked for.
    fn any_cgroup(&self) -> Option<&Cgroup> {
        self.cgroup.as_ref().or(self.default_cgroup.as_ref().map(|it| &it.0))
    }

    /// A process in the container's network namespace, or `None` if the supervisor is in that itself.
    pub fn network_holder(&self) -> Option<Pid> {
        let holder = self.network.as_ref().filter(|network| network.holds_namespace);
        holder.map(|network| network.jailed.process.pid())
    }

    /// Waits until the mounts are in place and the first process is ready to start.
    pub fn wait_until_created(&mut self) -> Result<()> {
        while self.status == Status::Creating {
            let outcome = self.poll_once(None);
            if outcome.inspect_err(|_| messages::relay(&self.log))?.is_some() {
                bail!("the container was killed before it started");
            }
        }
        Ok(())
    }

    pub fn start(&mut self) -> Result<()> {
        // Before any guest runs, since this process could be stopped in between.
        self.start_deadline()?;
        self.status = Status::Running;
        self.send(Command::Start)
    }

    fn start_deadline(&mut self) -> Result<()> {
        if let (None, Some(timeout)) = (&self.deadline, self.supervision.timeout) {
            self.deadline = Some(Deadline::start(self.sentry.process.pid(), timeout, None)?);
        }
        Ok(())
    }

    fn is_past_deadline(&self) -> bool {
        self.deadline.as_ref().is_some_and(Deadline::has_passed)
    }

    /// Kills the Sentry, and so ends the sandbox in any state.
    fn kill(&mut self) {
        self.status = Status::Stopped;
        self.sentry.process.kill();
    }

    /// Runs the first process to its end, and returns its status as a shell would give it.
    pub fn run(mut self) -> Result<u8> {
        self.start()?;
        self.serve(None)
    }

    /// Like `run`, for a sandbox that has been started already or that a client of `server` will start.
    pub fn serve(mut self, mut server: Option<ControlServer<'_>>) -> Result<u8> {
        let sentry = self.sentry.process.pid();
        if let Some(socket) = self.memory_stats.take() {
            let serve = move || memory_stats::serve(socket, sentry);
            std::thread::Builder::new().spawn(serve).context("cannot start a thread")?;
        }
        self.start_deadline()?;
        let outcome = loop {
            if let Some(outcome) = self.poll_once(server.as_mut()).transpose() {
                break outcome;
            }
        };
        let has_timed_out = self.is_past_deadline();
        self.end(outcome, has_timed_out, server)
    }

    /// SIGTERM, SIGINT and SIGQUIT end a sandbox that outlives its first process, once that has exited.
    fn note_signal(&mut self, number: i32) {
        self.is_terminating |= matches!(number, libc::SIGTERM | libc::SIGINT | libc::SIGQUIT);
        if self.is_terminating && self.is_idle && !self.is_quarantined {
            self.kill();
        }
    }

    fn note_limit(&mut self, limit: Limit) -> Result<()> {
        let Some(warnings) = &mut self.warnings else { return Ok(()) };
        // Under a default limit the Sentry starts without memory headroom, which would slow its copies. It gets it
        // after the first OOM kill.
        if warnings.warn(limit, self.task_limit) && limit == Limit::Memory {
            self.send(Command::EnableMemoryHeadroom)?;
        }
        Ok(())
    }

    fn send(&mut self, command: Command) -> Result<()> {
        self.sentry.socket.send(&command, Vec::new())
    }

    /// Waits for an event and handles it, and returns the exit status if the sandbox has ended. No step waits for the
    /// Sentry or takes unbounded time, so signals and clients always get their turn.
    fn poll_once(&mut self, mut server: Option<&mut ControlServer<'_>>) -> Result<Option<u8>> {
        // A failed audit log must not end a sandbox in quarantine: it can do nothing more, and its report may not be
        // saved yet.
        self.events.audit.iter().filter(|_| !self.is_quarantined).try_for_each(Log::check)?;
        server
            .iter_mut()
            .filter(|_| self.supervision.outlives_first_process)
            .for_each(|server| server.relay_messages());
        server.iter_mut().for_each(|server| server.complete_filters(self.events.filters_set));
        let network = self.network.as_ref().map(|network| &network.jailed.socket);
        // The log stands in for a source that this sandbox lacks.
        let absent = || PollFd::new(&self.log, PollFlags::IN);
        let mut polled = vec![
            PollFd::new(&self.log, PollFlags::IN),
            PollFd::new(&self.proxy, PollFlags::IN),
            PollFd::new(&self.sentry.socket, self.sentry.socket.interest()),
            self.gofer.as_ref().map_or_else(absent, |gofer| PollFd::new(&gofer.socket, PollFlags::IN)),
            network.map_or_else(absent, |socket| PollFd::new(socket, socket.interest())),
            PollFd::from_borrowed_fd(self.saves.progress().unwrap_or(self.log.as_fd()), PollFlags::IN),
        ];
        polled.extend(server.iter().flat_map(|server| server.sources()));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))
            .context("cannot wait for the sandbox")?;
        let ready: Vec<_> = polled.iter().map(|source| !source.revents().is_empty()).collect();
        let [log, signal, sentry, gofer, network, save, ref clients @ ..] = ready[..] else {
            return Ok(None);
        };
        if log {
            messages::relay(&self.log);
        }
        if signal {
            let (socket, mut last) = (&mut self.sentry.socket, None);
            self.proxy.forward(|control| {
                last = Some(control);
                socket.send(&Command::Control(ProcessId::FIRST, control), Vec::new())
            })?;
            if let Some(ProcessControl::Signal { number, .. }) = last {
                self.note_signal(number);
            }
        }
        if let Some(server) = &mut server {
            if save && let Some(outcome) = self.advance_save()? {
                server.complete_save(outcome);
            }
            server.serve(self, clients);
        }
        if self.status == Status::Stopped {
            return Ok(Some(ExitStatus::KILLED.shell_code()));
        }
        self.sentry.socket.flush();
        self.network.iter_mut().for_each(|network| network.jailed.socket.flush());
        if network
            && let Some(failure) = self.network.as_mut().and_then(|it| it.jailed.failure(&mut self.events))
        {
            return Err(failure);
        }
        if !gofer && !sentry {
            return Ok(None);
        }
        // The gofer's failure comes first, since it makes the Sentry fail too.
        if let Some(failure) = self.gofer.as_mut().and_then(|gofer| gofer.failure(&mut self.events)) {
            return Err(failure);
        }
        match self.sentry.report(&mut self.events)? {
            Some(report) => self.handle_report(report, server),
            None => Ok(None),
        }
    }

    /// Acts on a report of the Sentry's, and returns the exit status if the sandbox has ended.
    fn handle_report(
        &mut self,
        report: Report,
        server: Option<&mut ControlServer<'_>>,
    ) -> Result<Option<u8>> {
        match report {
            Report::Spawned(id, pid) => self.processes.set_running(id, pid),
            Report::NotSpawned(id, _) => self.processes.remove_unloaded(id),
            Report::Exited(id, status) => self.processes.set_ended(id, status),
            _ => {}
        }
        match report {
            Report::Exited(ProcessId::FIRST, status)
                if !self.supervision.outlives_first_process || self.is_terminating =>
            {
                return Ok(Some(status.shell_code()));
            }
            Report::Exited(id, _) => {
                self.is_idle |= id == ProcessId::FIRST;
                self.check_git();
            }
            // While a process runs, git may be in the middle of a command. The check at its exit covers this request too.
            Report::FileResult(..) if !self.processes.any_running() => self.check_git(),
            Report::Freezing => self.note_freezing(),
            Report::Saved(report) => {
                self.saves.take_report(report);
                return Ok(None);
            }
            Report::Limit(limit) => self.note_limit(limit)?,
            Report::Notice(ProcessId::FIRST, notice) => self.proxy.handle_notice(notice),
            Report::Spawned(ProcessId::FIRST, _) | Report::Processes(_)
                if self.status == Status::Creating =>
            {
                self.status = Status::Created
            }
            Report::Ready | Report::Failed(_) | Report::NotSpawned(ProcessId::FIRST, _) => {
                return Err(error_from_report(report));
            }
            _ => {}
        }
        let Some(server) = server else { return Ok(None) };
        if self.supervision.outlives_first_process {
            // A client must get the denials of its process before the exit status.
            self.drain_reports();
            // The next `exec` gets the warning about the first process's files, since no client may be listening now.
            if !matches!(report, Report::Exited(ProcessId::FIRST, _)) {
                self.events.unsaved.warn();
            }
            server.relay_messages();
        }
        server.handle_report(self, report);
        Ok(None)
    }
}

/// Mounts /sys/fs/cgroup, where language runtimes look for their limits, unless /sys is missing or something is mounted
/// there. It is `read_only` in an OCI container, as engines mount it.
fn show_limits(mounts: &mut Vec<MountConfig>, read_only: bool) {
    let above =
        mounts.iter().rfind(|mount| std::path::Path::new(GUEST_CGROUP).starts_with(plan::target_of(mount)));
    if above.is_some_and(|mount| matches!(mount.source, MountSource::Sys)) {
        mounts.push(MountConfig { read_only, ..plan::mount(GUEST_CGROUP, MountSource::Cgroup) });
    }
}
