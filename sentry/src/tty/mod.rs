//! Terminals: ptys, their line discipline, job control, and /dev/pts.
//!
//! No lock here is held while another is taken, but for wait queues under a terminal's `state`, and no signal
//! is sent under any.

mod checkpoint;
mod console;
mod devpts;
mod discipline;
mod ends;
mod input_waiters;
mod ioctl;
mod jobs;
mod output;
mod stream_relay;

pub use checkpoint::{TerminalsRecord, TtyRestorer, restore_terminal};
pub use console::{Console, is_pty_master, open_pty, resize_pty};
pub use devpts::new_devpts;
pub use jobs::controlling_terminal;

use crate::base::{Charge, WaitQueue};
use crate::kernel::prelude::*;
use crate::vfs::{CharDriver, FileOps, Vfs, VfsPath};
use abi::file::{DeviceId, OpenFlags};
use abi::poll::Events;
use abi::signal::Signal;
use abi::terminal::{PacketStatus, Termios, Winsize};
use discipline::Discipline;
use ends::{Master, Slave};
use std::collections::BTreeMap;
use std::sync::OnceLock;

const CURRENT_TERMINAL: DeviceId = DeviceId::new(5, 0);
const CONSOLE: DeviceId = DeviceId::new(5, 1);
const MULTIPLEXER: DeviceId = DeviceId::new(5, 2);
const SLAVE_MAJOR: u32 = 136;
/// `kernel.pty.max`
pub const MAX_PTYS: u32 = 4096;
/// What a pty's buffers can grow to, in rings that double.
const PTY_COST: u64 = 2 * (output::CAPACITY + discipline::BACKLOG_CAPACITY) as u64;

/// The driver of ptys, /dev/tty and /dev/console.
pub struct Terminals {
    /// A number is free again once nothing refers to its terminal.
    ptys: Mutex<BTreeMap<u32, Weak<Terminal>>>,
    /// The device number of /dev/pts.
    device: Mutex<DeviceId>,
    /// What /dev/console stands for: the terminal of the first process that was given one.
    console: OnceLock<Weak<Terminal>>,
}

impl Terminals {
    pub fn new(vfs: &Vfs) -> Self {
        Self { ptys: Mutex::default(), device: vfs.new_device_id().into(), console: OnceLock::new() }
    }

    pub fn of(task: &Task) -> &'static Self {
        task.vfs().char_driver()
    }

    /// The ptys whose master is open.
    fn all(&self) -> Vec<Arc<Terminal>> {
        let mut all: Vec<_> = self.ptys.lock().values().filter_map(Weak::upgrade).collect();
        all.retain(|terminal| terminal.state.lock().has_master);
        all
    }

    fn find(&self, number: u32) -> Option<Arc<Terminal>> {
        let terminal = self.ptys.lock().get(&number)?.upgrade();
        terminal.filter(|terminal| terminal.state.lock().has_master)
    }

    pub fn count(&self) -> usize {
        self.all().len()
    }
}

/// A pty.
pub struct Terminal {
    kernel: &'static Kernel,
    number: u32,
    node: devpts::Node,
    control: Mutex<Option<jobs::Control>>,
    state: Mutex<State>,
    master_queue: WaitQueue,
    slave_queue: WaitQueue,
    /// Only for a console whose keyboard is shared.
    input_waiters: OnceLock<Arc<input_waiters::InputWaiters>>,
    _charge: Charge,
}

struct State {
    line: Discipline,
    size: Winsize,
    has_master: bool,
    open_slaves: usize,
    /// Whether the slave has been opened and then closed by all.
    is_abandoned: bool,
    /// Slaves that were opened before the latest hang-up are dead.
    hang_ups: u64,
    is_locked: bool,
    is_exclusive: bool,
    is_in_packet_mode: bool,
    read_timer: Option<ends::ReadTimer>,
}

impl State {
    fn new(line: Discipline) -> Self {
        Self {
            line,
            size: Winsize::default(),
            has_master: true,
            open_slaves: 0,
            is_abandoned: false,
            hang_ups: 0,
            is_locked: true,
            is_exclusive: false,
            is_in_packet_mode: false,
            read_timer: None,
        }
    }

    fn packet_status(&self) -> PacketStatus {
        if self.is_in_packet_mode { self.line.status } else { PacketStatus::empty() }
    }

    /// What each side could read, and whether it could write: the master's, then the slave's.
    fn levels(&self) -> [(usize, bool); 2] {
        let line = &self.line;
        [
            (line.output.available() + usize::from(self.packet_status().bits()), line.receive_room() > 0),
            (line.available() + usize::from(line.has_line()), line.output.has_room()),
        ]
    }
}

impl Terminal {
    fn new(task: &Task, instance: DeviceId, termios: Termios) -> SysResult<Arc<Self>> {
        let charge = task.kernel.budget.charge(PTY_COST).or_errno(ENOMEM)?;
        let mut ptys = Terminals::of(task).ptys.lock();
        let is_free = |number: &u32| ptys.get(number).is_none_or(|terminal| terminal.strong_count() == 0);
        let number = (0..MAX_PTYS).find(is_free).or_errno(ENOSPC)?;
        let (node, state) = (devpts::Node::new(task, instance, number), State::new(Discipline::new(termios)));
        let terminal = Self::build(task.kernel, number, node, state, charge);
        ptys.insert(number, Arc::downgrade(&terminal));
        Ok(terminal)
    }

    fn build(
        kernel: &'static Kernel,
        number: u32,
        node: devpts::Node,
        state: State,
        charge: Charge,
    ) -> Arc<Self> {
        Arc::new(Self {
            kernel,
            number,
            node,
            control: Mutex::default(),
            state: Mutex::new(state),
            master_queue: WaitQueue::default(),
            slave_queue: WaitQueue::default(),
            input_waiters: OnceLock::new(),
            _charge: charge,
        })
    }

    /// No key will come any more.
    fn end_input(&self) {
        self.update(|state| state.line.end_input());
        self.slave_queue.notify(Events::READABLE);
    }

    pub fn device(&self) -> DeviceId {
        DeviceId::new(SLAVE_MAJOR, self.number)
    }

    /// Changes the state, then sends the signals and wakes the waiters that the change calls for.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let before = state.levels();
        let result = change(&mut state);
        let (after, signals) = (state.levels(), std::mem::take(&mut state.line.signals));
        drop(state);
        // A signal comes with a flush, after which any level must be reported again.
        let was_flushed = !signals.is_empty();
        signals.into_iter().for_each(|signal| self.signal_foreground(signal));
        for (queue, (before, after)) in
            [&self.master_queue, &self.slave_queue].into_iter().zip(before.into_iter().zip(after))
        {
            let mut events = Events::empty();
            events.set(Events::READABLE | Events::PRI, after.0 > before.0 || was_flushed);
            events.set(Events::WRITABLE, after.1 && !before.1);
            if !events.is_empty() {
                queue.notify(events);
            }
        }
        result
    }

    fn resize(&self, size: Winsize) {
        if std::mem::replace(&mut self.state.lock().size, size) != size {
            self.signal_foreground(Signal::WINCH);
        }
    }

    /// Cuts off every open slave, and the session.
    pub fn hang_up(&self) {
        let mut state = self.state.lock();
        state.hang_ups += 1;
        state.line.flush_input();
        state.line.set_termios(Termios::STANDARD);
        drop(state);
        self.hang_up_session();
        self.slave_queue.notify_all();
        self.master_queue.notify_all();
    }
}

impl CharDriver for Terminals {
    fn open(
        &self,
        task: &dyn VfsCaller,
        location: &VfsPath,
        device: DeviceId,
        flags: OpenFlags,
    ) -> SysResult<Option<Box<dyn FileOps>>> {
        let task = Task::of(task);
        Ok(Some(match device {
            MULTIPLEXER => Box::new(Master(Terminal::new(
                task,
                self.instance_of(&**location.inode()),
                Termios::STANDARD,
            )?)),
            CURRENT_TERMINAL => Box::new(Slave::open(
                task,
                crate::tty::controlling_terminal(&task.process).or_errno(ENXIO)?,
                OpenFlags::NOCTTY,
            )?),
            CONSOLE => Box::new(Slave::open(
                task,
                self.console.get().and_then(Weak::upgrade).or_errno(ENODEV)?,
                OpenFlags::NOCTTY,
            )?),
            DeviceId { major: SLAVE_MAJOR, minor } => {
                // A node with the same numbers made elsewhere is not the pty.
                let terminal = self.find(minor).filter(|terminal| terminal.node.id == location.inode().id());
                Box::new(Slave::open(task, terminal.or_errno(EIO)?, flags)?)
            }
            _ => return Ok(None),
        }))
    }
}
