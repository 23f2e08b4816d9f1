//! Held processes: those whose pipes or terminal are inside the sandbox, with the other ends held by the Sentry. They depend
//! on no client, and a snapshot has them.
//!
//! Lock order: the table, a process's `state`, and then whatever its files and signals take.

mod checkpoint;
mod relay;

pub use checkpoint::HeldRecord;

use super::peer::Peer;
use super::{Sandbox, SpawnError, spawn};
use crate::base::{Budget, Charge, Notify, WaitQueue};
use crate::config::{ProcessConfig, WindowSize};
use crate::kernel::prelude::*;
use crate::kernel::task::Process;
use crate::vfs::File;
use crate::{fd, tty};
use abi::signal::{SigInfo, Signal, code};
use abi::{file::OpenFlags, poll::Events};
use platform::runtime::{self, Instant, Timer};
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// For all labels, and `COST` for each process. So a list of them fits in a message.
pub const MAX_HELD_BYTES: u64 = 4 << 20;
const COST: u64 = 1024;
const MAX_ATTACHED: usize = 64;
/// How long the reply to `SIGKILL` waits for the process to end. A frozen one does not.
const MAX_KILL: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub struct Hold {
    pub config: ProcessConfig,
    pub label: String,
    /// Standard input is a pipe, and not /dev/null.
    pub has_input: bool,
    /// A terminal takes the place of all three streams.
    pub terminal: Option<WindowSize>,
    pub timeout: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HeldOperation {
    /// Sends its output from now on, and then its status, to the request's socket.
    Attach,
    /// Copies the request's socket, up to its end, to its input.
    Input,
    CloseInput,
    Resize(WindowSize),
    Signal(i32),
}

pub(super) struct Table {
    /// Oldest first. A process stays until its output has ended, by when its pid may have been used again.
    entries: Mutex<Vec<Arc<Held>>>,
    budget: Arc<Budget>,
}

struct Held {
    process: Arc<Process>,
    label: String,
    has_terminal: bool,
    state: Mutex<State>,
    /// Wakes the relay of its output.
    notify: Arc<Notify>,
    /// Tells of the closing of its input.
    input_closed: WaitQueue,
    /// It ends without waiting for the other processes that have its pipes.
    is_killed: AtomicBool,
    has_timed_out: AtomicBool,
    _charge: Charge,
}

#[derive(Default)]
struct State {
    ends: Ends,
    attached: Vec<Peer>,
    deadline: Option<(Instant, Timer)>,
    has_ended: bool,
}

/// The Sentry's ends of the streams that are still open. A terminal's master is `stdin` and `stdout`.
#[derive(Default)]
struct Ends {
    stdin: Option<Arc<File>>,
    stdout: Option<Arc<File>>,
    stderr: Option<Arc<File>>,
}

impl Table {
    pub fn new(kernel: &Kernel) -> Self {
        Self { entries: Mutex::default(), budget: kernel.budget.part(MAX_HELD_BYTES) }
    }

    fn charge(&self, label: &str) -> Option<Charge> {
        self.budget.charge(COST + label.len() as u64)
    }

    fn add(&'static self, held: Arc<Held>, deadline: Option<Instant>) {
        let weak = Arc::downgrade(&held);
        let time_out = move || {
            let Some(held) = weak.upgrade() else { return };
            held.has_timed_out.store(true, SeqCst);
            held.signal(Signal::KILL);
        };
        let deadline = deadline.map(|due| (due, Timer::new(due, time_out)));
        held.state.lock().deadline = deadline;
        self.entries.lock().push(held.clone());
        runtime::spawn(relay::output(self, held));
    }
}

impl Held {
    fn new(process: Arc<Process>, label: String, has_terminal: bool, ends: Ends, charge: Charge) -> Self {
        Self {
            process,
            label,
            has_terminal,
            state: Mutex::new(State { ends, ..State::default() }),
            notify: Arc::default(),
            input_closed: WaitQueue::default(),
            is_killed: false.into(),
            has_timed_out: false.into(),
            _charge: charge,
        }
    }

    fn attach(&self, socket: OwnedFd) -> SysResult<()> {
        let peer = Peer::new(socket, Events::OUT, &self.notify)?;
        let mut state = self.state.lock();
        match state.attached.len() {
            _ if state.has_ended => return Err(ESRCH),
            MAX_ATTACHED.. => return Err(EUSERS),
            _ => state.attached.push(peer),
        }
        Ok(())
    }

    fn signal(&self, signal: Signal) {
        // It fails if the process has ended, and only its pipes are still open.
        let _ = self.process.send_signal(SigInfo::from_sender(signal, code::USER, 0, 0));
        self.is_killed.fetch_or(signal == Signal::KILL, SeqCst);
        self.notify.wake();
    }

    async fn wait_until_dead(&self) {
        let (notify, deadline) = (Arc::new(Notify::default()), Instant::after(MAX_KILL));
        let _watch = self.process.ended.watch(Events::all(), notify.clone());
        let waker = notify.clone();
        let _timer = Timer::new(deadline, move || waker.wake());
        while self.process.exit_status().is_none() && Instant::now() < deadline {
            notify.notified().await;
        }
    }
}

fn open_streams(task: &Task, has_input: bool, terminal: Option<WindowSize>) -> SysResult<Ends> {
    let (given, ends) = if let Some(size) = terminal {
        let [master, slave] = tty::open_pty(task, size)?;
        (
            [(); 3].map(|()| slave.clone()),
            Ends { stdin: Some(master.clone()), stdout: Some(master), stderr: None },
        )
    } else {
        let pipe = || fd::new_pipe(task, OpenFlags::empty());
        let (input, stdin) = match has_input.then(pipe) {
            Some([reader, writer]) => (reader, Some(writer)),
            None => (crate::fs::dev::open_null(&task.kernel.memory_files, task), None),
        };
        let ([stdout, output], [stderr, errors]) = (pipe(), pipe());
        ([input, output, errors], Ends { stdin, stdout: Some(stdout), stderr: Some(stderr) })
    };
    given.into_iter().try_for_each(|file| task.files().insert(task, file, false).map(drop))?;
    Ok(ends)
}

impl Sandbox {
    /// Starts a held process, with `socket` attached to it.
    pub async fn hold(self, hold: Hold, socket: OwnedFd) -> Result<Pid, SpawnError> {
        let Hold { config, label, has_input, terminal, timeout } = hold;
        let charge = self.held.charge(&label).ok_or_else(|| {
            SpawnError::Other("too many processes are held, or their labels are too long".into())
        })?;
        let (new_task, ends) = self.load(config, |task| open_streams(task, has_input, terminal)).await?;
        let process = new_task.task.process.clone();
        let held = Arc::new(Held::new(process, label, terminal.is_some(), ends, charge));
        // Only a running task can exit, so it starts even if it is not wanted.
        let attached = held.attach(socket).inspect_err(|_| held.signal(Signal::KILL));
        self.held.add(held.clone(), timeout.map(Instant::after));
        crate::syscalls::start(new_task);
        attached.map(|()| held.process.pid).map_err(spawn::failed("cannot attach to the process"))
    }

    /// The pid and the label of each, oldest first.
    pub fn list_held(self) -> Vec<(Pid, String)> {
        self.held.entries.lock().iter().map(|held| (held.process.pid, held.label.clone())).collect()
    }

    /// Returns how many bytes it has copied. `ESRCH` if no process with that pid is held.
    pub async fn access_held(
        self,
        pid: Pid,
        operation: HeldOperation,
        socket: Option<OwnedFd>,
    ) -> SysResult<u64> {
        let held = self.held.entries.lock().iter().rfind(|held| held.process.pid == pid).cloned();
        let held = held.ok_or(ESRCH)?;
        match operation {
            HeldOperation::Attach => held.attach(socket.ok_or(EMFILE)?)?,
            HeldOperation::Input => return relay::input(self.kernel, &held, socket.ok_or(EMFILE)?).await,
            HeldOperation::CloseInput if held.has_terminal => return Err(EINVAL),
            HeldOperation::CloseInput => {
                held.state.lock().ends.stdin = None;
                held.input_closed.notify_all();
            }
            HeldOperation::Resize(size) => {
                let master = held.state.lock().ends.stdout.clone().ok_or(ENOTTY)?;
                tty::resize_pty(&master, size)?
            }
            HeldOperation::Signal(0) => {}
            HeldOperation::Signal(number) => {
                let signal = Signal::new(number)?;
                held.signal(signal);
                if signal == Signal::KILL {
                    held.wait_until_dead().await;
                }
            }
        }
        Ok(0)
    }
}
