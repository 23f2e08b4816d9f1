//! The process that the user started. It starts a sandbox, stands in for its first process (streams, terminal,
//! signals, exit status), and takes every process of the sandbox with it when it ends.

mod events;
mod link;
mod meter;
mod network;
mod relay;
pub mod signals;
mod streams;
mod terminal;

use crate::control::{Command, Proceed, ProcessId, Report};
use crate::failure::{Failure, NOT_FOUND, OWN_FAILURE};
use crate::jail::process::{Inheritance, Process};
use crate::plan::Plan;
use crate::{host, jail, logging, roles};
use anyhow::{Context, Result, anyhow, bail};
use gofer::wire;
use link::{Arrival, Link};
use network::NetworkGofer;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::process::{Pid, Signal};
use signals::{Received, Signals};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use streams::Attachment;

pub struct Sandbox {
    gofer: Jailed,
    sentry: Jailed,
    network: Option<NetworkGofer>,
    /// What they write to their standard error.
    log: File,
    signals: Signals,
    attachment: Attachment,
}

struct Jailed {
    process: Process,
    link: Link,
    /// For the file gofer alone.
    events: Option<events::FileEvents>,
}

impl Jailed {
    /// `main` is given its end of the link, and may use `kept` too.
    fn start(
        new_user_namespace: bool,
        log: &OwnedFd,
        kept: &[BorrowedFd<'_>],
        main: impl FnOnce(&OwnedFd) -> u8,
    ) -> Result<Self> {
        let (link, far_end) = wire::pair()?;
        let inheritance = Inheritance { log: log.as_fd(), descriptors: &[&[far_end.as_fd()], kept].concat() };
        Ok(Self {
            process: Process::start(new_user_namespace, inheritance, || main(&far_end))?,
            link: Link::new(link)?,
            events: None,
        })
    }

    /// How the sandbox ends, if this process has said so or has gone.
    fn outcome(&mut self, role: &str) -> Option<Result<u8>> {
        match self.link.receive() {
            Arrival::Message(Report::File(event)) if self.events.is_some() => {
                self.events.as_mut()?.take(event);
                None
            }
            Arrival::Message(report) => Some(conclude(report)),
            Arrival::Nothing => None,
            Arrival::End => Some(Err(self.describe_end(role))),
        }
    }

    /// Takes the events that are still on their way.
    fn drain(&mut self) {
        while let Some(events) = &mut self.events
            && let Arrival::Message(Report::File(event)) = self.link.receive()
        {
            events.take(event);
        }
    }

    fn describe_end(&mut self, role: &str) -> anyhow::Error {
        self.process.kill();
        match self.process.wait().map(|status| (status.terminating_signal(), status.exit_status())) {
            Ok((Some(signal), _)) => anyhow!("the {role} was killed by signal {signal}"),
            Ok((_, status)) => anyhow!("the {role} exited unexpectedly with status {}", status.unwrap_or(0)),
            Err(error) => error,
        }
    }
}

impl Sandbox {
    /// Starts a sandbox and has it load the first process. No other thread may be running.
    pub fn create(plan: Plan) -> Result<Self> {
        anyhow::ensure!(plan.limits == Default::default(), "limits are not supported");
        let signals = Signals::intercept()?;
        let privileged = host::is_privileged();
        let ids = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let caller = Some(ids).filter(|_| !privileged);
        let (log, log_writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&log, OFlags::NONBLOCK)?;
        let (sentry_end, gofer_end) = wire::pair()?;
        let mut sentry = Jailed::start(true, &log_writer, &[sentry_end.as_fd()], |link| {
            roles::sentry::main(&plan.kernel, caller, link.as_fd(), sentry_end.as_fd())
        })?;
        let mut gofer = Jailed::start(!privileged, &log_writer, &[gofer_end.as_fd()], |link| {
            roles::gofer::main(&plan.exports, caller, link.as_fd(), gofer_end.as_fd())
        })?;
        gofer.events = Some(Default::default());
        let network = plan.network.map(|plan| NetworkGofer::start(plan, caller, &log_writer)).transpose()?;
        let (mut network, network_link) = network.unzip();
        drop((log_writer, sentry_end, gofer_end));
        if privileged {
            jail::map_root(&sentry.process.pid().to_string(), host::NOBODY, host::NOBODY, true)?;
        }
        // If the Sentry has failed already, `supervise` finds out why.
        let options = platform::Options { backend: plan.backend, cpu_quota: host::cpu_quota() };
        sentry.link.send(&Proceed(options), Vec::new())?;
        if let Some(link) = network_link {
            sentry.link.send(&Command::Network, vec![link])?;
        }
        network.as_mut().map(NetworkGofer::await_ready).transpose()?;

        let (attachment, lent) = Attachment::new(plan.terminal)?;
        let (config, terminal) = (Box::new(plan.process), attachment.window_size());
        let spawn = Command::Spawn { id: ProcessId::FIRST, config, streams: lent.kinds, terminal };
        sentry.link.send(&spawn, lent.fds)?;
        Ok(Self { gofer, sentry, network, log: log.into(), signals, attachment })
    }

    /// To kill this process is to end the sandbox. If a container has a network namespace, this process is in it,
    /// as an engine's hooks expect.
    pub fn pid(&self) -> Pid {
        let holder = self.network.as_ref().filter(|network| network.holds_namespace);
        holder.map_or(&self.sentry, |network| &network.jailed).process.pid()
    }

    /// Runs the first process to its end, and returns its status as a shell would give it.
    pub fn run(mut self) -> Result<u8> {
        let ((meter, far_end), sentry) = (wire::pair()?, self.sentry.process.pid());
        self.sentry.link.send(&Command::Meter, vec![far_end])?;
        self.send(Command::Start(ProcessId::FIRST))?;
        std::thread::Builder::new()
            .spawn(move || meter::serve(meter, sentry))
            .context("cannot start a thread")?;
        let outcome = self.supervise();
        self.sentry.process.kill();
        // It may have been reaped above. Nobody waits for the gofer, whose exit is slow.
        let _ = self.sentry.process.wait();
        self.network.iter_mut().for_each(NetworkGofer::stop);
        self.gofer.drain();
        logging::relay(&self.log);
        self.attachment.finish();
        outcome
    }

    fn send(&mut self, command: Command) -> Result<()> {
        self.sentry.link.send(&command, Vec::new())
    }

    /// No step waits for the Sentry or lasts as long as it likes, so signals always get their turn.
    fn supervise(&mut self) -> Result<u8> {
        loop {
            let network = self.network.as_ref().map_or(&self.gofer, |network| &network.jailed);
            let mut polled = [
                PollFd::new(&self.log, PollFlags::IN),
                PollFd::from_borrowed_fd(self.signals.as_fd(), PollFlags::IN),
                PollFd::new(&self.sentry.link, self.sentry.link.interest()),
                PollFd::new(&self.gofer.link, PollFlags::IN),
                PollFd::new(&network.link, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))
                .context("cannot wait for the sandbox")?;
            let [log, signal, sentry, gofer, network] = polled.map(|source| !source.revents().is_empty());
            if log {
                logging::relay(&self.log);
            }
            if signal && let Some(received) = self.signals.next() {
                self.forward(received)?;
            }
            self.sentry.link.flush();
            if network && let Some(outcome) = self.network.as_mut().and_then(NetworkGofer::outcome) {
                return outcome;
            }
            // The gofer's failure comes first, since it makes the Sentry fail too.
            if (gofer || sentry)
                && let Some(outcome) = self.gofer.outcome("gofer").or_else(|| self.sentry.outcome("Sentry"))
            {
                return outcome;
            }
        }
    }

    fn forward(&mut self, Received { number, from_terminal }: Received) -> Result<()> {
        let id = ProcessId::FIRST;
        let resize = |sandbox: &Self| sandbox.attachment.window_size().map(|size| Command::Resize(id, size));
        if number == libc::SIGTSTP {
            self.send(Command::Signal { id, number: libc::SIGSTOP, whole_group: true })?;
            // To signal oneself cannot fail. It returns once the caller's shell lets us go on.
            self.attachment.while_detached(|| {
                let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::STOP);
            });
            return resize(self).map_or(Ok(()), |command| self.send(command));
        }
        let signal = Command::Signal { id, number, whole_group: from_terminal || number == libc::SIGCONT };
        self.send((number == libc::SIGWINCH).then(|| resize(self)).flatten().unwrap_or(signal))
    }
}

fn conclude(report: Report) -> Result<u8> {
    match report {
        Report::Exited(_, status) => Ok(status),
        Report::Ready | Report::File(_) => bail!("a process of the sandbox spoke out of turn"),
        Report::Failed(failure) | Report::NotSpawned(_, failure) => {
            bail!(Failure { status: failure.status.clamp(OWN_FAILURE, NOT_FOUND), ..failure })
        }
    }
}
