//! The records of ptys and of devpts.

use super::devpts::{DevPts, Node, Root};
use super::discipline::{BACKLOG_CAPACITY, Discipline, INPUT_CAPACITY};
use super::ends::{Master, ReadTimer, Slave};
use super::jobs::Control;
use super::output::{self, Output, Stop};
use super::stream_relay::StreamRelay;
use super::{MAX_PTYS, PTY_COST, State, Terminal, Terminals};
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::kernel::task::ControllingTerminal;
use crate::vfs::{AttributesRecord, FileOps, FileSystem, Inode, Restorer, VfsPath};
use abi::file::{DeviceId, OpenFlags};
use abi::terminal::{PacketStatus, Termios, Winsize};
use hashbrown::HashSet;

const MASTER: &str = "pty_master";
const SLAVE: &str = "pty_slave";

#[derive(Serialize, Deserialize)]
pub struct TerminalsRecord {
    /// The device number of the sandbox's own /dev/pts.
    dev: u64,
    ptys: Vec<Ref>,
    console: Option<Ref>,
}

impl Terminals {
    pub fn save(&self, saver: &mut Saver) -> TerminalsRecord {
        let ptys = Vec::from_iter(self.ptys.lock().values().cloned());
        TerminalsRecord {
            dev: self.first_instance().encode(),
            ptys: ptys.iter().filter_map(|pty| saver.weak(pty)).collect(),
            console: self.console.get().and_then(|pty| saver.weak(pty)),
        }
    }

    /// After this, a new pty takes no number that the snapshot uses.
    pub fn restore(&self, record: TerminalsRecord, loader: &mut Loader) -> Result<()> {
        *self.device.lock() = DeviceId::decode(record.dev);
        record.ptys.into_iter().try_for_each(|pty| loader.object::<Terminal>(pty).map(drop))?;
        if let Some(console) = loader.optional(record.console)? {
            self.console.get_or_init(|| Arc::downgrade(&console));
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct DisciplineRecord {
    termios: Wire<Termios>,
    /// Keys that have yet to be processed.
    backlog: ByteBuf,
    input: ByteBuf,
    /// In canonical mode, the lengths of the lines in `input`.
    lines: Vec<u16>,
    editing: ByteBuf,
    has_input_ended: bool,
    lnext: bool,
    erasing: bool,
    /// `TIOCPKT_*`
    packet_status: u8,
    output: ByteBuf,
    /// If output is stopped: how much of it came before that, and whether `TCOOFF` stopped it.
    stopped: Option<(u32, bool)>,
    column: u32,
    canon_column: u32,
}

impl DisciplineRecord {
    fn new(line: &Discipline) -> Self {
        let bytes = |queue: &std::collections::VecDeque<u8>| Vec::from(queue.clone()).into();
        Self {
            termios: Wire(line.termios),
            backlog: bytes(&line.backlog),
            input: bytes(&line.input),
            lines: line.lines.iter().map(|length| *length as u16).collect(),
            editing: line.editing.clone().into(),
            has_input_ended: line.has_input_ended,
            lnext: line.next_is_literal,
            erasing: line.is_printing_erasures,
            packet_status: line.status.bits(),
            output: bytes(&line.output.bytes),
            stopped: line.output.stop.map(|(by, before)| (before as u32, by == Stop::ByProgram)),
            column: line.output.column as u32,
            canon_column: line.output.line_start as u32,
        }
    }

    fn restore(self) -> Result<Discipline> {
        let is_valid = self.backlog.len() <= BACKLOG_CAPACITY
            && self.input.len() + self.lines.len() + self.editing.len() <= 3 * INPUT_CAPACITY
            && self.lines.iter().map(|length| usize::from(*length)).sum::<usize>() <= self.input.len()
            && self.output.len() <= 2 * output::CAPACITY
            && self.stopped.is_none_or(|(before, _)| before as usize <= self.output.len());
        check(is_valid, "a terminal's buffers are not valid")?;
        let stop =
            |(before, by_program)| (if by_program { Stop::ByProgram } else { Stop::ByKey }, before as usize);
        Ok(Discipline {
            termios: self.termios.0,
            output: Output {
                bytes: self.output.into_vec().into(),
                stop: self.stopped.map(stop),
                consumed: 0,
                column: self.column as usize,
                line_start: self.canon_column as usize,
            },
            backlog: self.backlog.into_vec().into(),
            has_input_ended: self.has_input_ended,
            input: self.input.into_vec().into(),
            lines: self.lines.into_iter().map(usize::from).collect(),
            editing: self.editing.into_vec(),
            next_is_literal: self.lnext,
            is_printing_erasures: self.erasing,
            signals: Vec::new(),
            status: PacketStatus::from_bits_truncate(self.packet_status),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct TerminalRecord {
    index: u32,
    attributes: AttributesRecord,
    /// The foreground group, and whether the terminal has hung up on its session.
    foreground: Option<(Ref, bool)>,
    discipline: DisciplineRecord,
    winsize: Wire<Winsize>,
    /// If no file is its master, that was outside the sandbox.
    has_master: bool,
    /// The slave has been opened, and then closed by all.
    is_abandoned: bool,
    is_locked: bool,
    is_exclusive: bool,
    is_in_packet_mode: bool,
    /// The `VTIME` of a waiting read: how much input there was when it started, and when it ends.
    read_timer: Option<(u32, i64)>,
}

/// In the context of a `Loader`: the numbers of the ptys whose master has been restored.
#[derive(Default)]
struct Masters(HashSet<u32>);

impl Terminal {
    /// `None` if it has no master, or that has been taken.
    pub(super) fn take_master(self: &Arc<Self>, loader: &mut Loader) -> Option<Master> {
        let has_master = self.state.lock().has_master;
        (has_master && loader.context.state::<Masters>().0.insert(self.number)).then(|| Master(self.clone()))
    }
}

impl Save for Terminal {
    const KIND: &'static str = "pty";
    type Record = TerminalRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let attributes = self.node.attributes()?.into();
        let foreground =
            self.control.lock().as_ref().map(|it| (saver.object(&it.foreground), it.has_hung_up));
        let state = self.state.lock();
        Ok(TerminalRecord {
            index: self.number,
            attributes,
            foreground,
            discipline: DisciplineRecord::new(&state.line),
            winsize: Wire(state.size),
            has_master: state.has_master,
            is_abandoned: state.is_abandoned,
            is_locked: state.is_locked,
            is_exclusive: state.is_exclusive,
            is_in_packet_mode: state.is_in_packet_mode,
            read_timer: state
                .read_timer
                .as_ref()
                .map(|timer| (timer.available as u32, saver.instant(timer.due))),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let (task, number) = (loader.context.get::<Arc<Task>>(), record.index);
        let charge = task.kernel.budget.charge(PTY_COST).ok_or_else(out_of_memory)?;
        let state = State {
            size: record.winsize.0,
            has_master: record.has_master,
            is_abandoned: record.is_abandoned,
            // A slave that has been hung up has the generation before this.
            hang_ups: 1,
            is_locked: record.is_locked,
            is_exclusive: record.is_exclusive,
            is_in_packet_mode: record.is_in_packet_mode,
            ..State::new(record.discipline.restore()?)
        };
        let terminal =
            Self::build(task.kernel, number, Node::of(record.attributes.restore()?), state, charge);
        let other = Terminals::of(&task).ptys.lock().insert(number, Arc::downgrade(&terminal));
        check(number < MAX_PTYS && other.is_none(), "a pty's number is not valid")?;
        if let Some((group, has_hung_up)) = record.foreground {
            let foreground = loader.object(group)?;
            *terminal.control.lock() = Some(Control { foreground, has_hung_up });
        }
        let this = terminal.clone();
        loader.when_clocks_start(move |_, epoch| {
            let timer = |(available, due)| ReadTimer::new(&this, available as usize, epoch.instant(due));
            let timer = record.read_timer.map(timer);
            this.state.lock().read_timer = timer;
        });
        let this = terminal.clone();
        loader.finally(move |loader| {
            // Whoever started a process on it has gone.
            if let Some(master) = this.take_master(loader) {
                this.end_input();
                StreamRelay::start(task, master, None, None);
            }
            Ok(())
        });
        Ok(terminal)
    }
}

pub fn restore_terminal(number: Ref, loader: &mut Loader) -> Result<Arc<dyn ControllingTerminal>> {
    Ok(loader.object::<Terminal>(number)?)
}

#[derive(Serialize, Deserialize)]
struct MasterRecord {
    pty: Ref,
}

impl Master {
    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let pty = saver.object(&self.0);
        saver.record(MASTER, &MasterRecord { pty })
    }

    fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        let MasterRecord { pty } = loader.record(number, MASTER)?;
        loader.object::<Terminal>(pty)?.take_master(loader).ok_or_else(|| damaged("a pty has two masters"))
    }
}

#[derive(Serialize, Deserialize)]
struct SlaveRecord {
    pty: Ref,
    is_hung_up: bool,
}

impl Slave {
    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let pty = saver.object(&self.terminal);
        saver.record(SLAVE, &SlaveRecord { pty, is_hung_up: self.is_hung_up() })
    }

    fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        let SlaveRecord { pty, is_hung_up } = loader.record(number, SLAVE)?;
        let terminal = loader.object::<Terminal>(pty)?;
        terminal.state.lock().open_slaves += 1;
        Ok(Self { terminal, generation: u64::from(!is_hung_up) })
    }
}

impl Save for Node {
    const KIND: &'static str = "ptmx";
    type Record = AttributesRecord;

    fn save(self: &Arc<Self>, _: &mut Saver) -> Result<Self::Record> {
        Ok(self.attributes()?.into())
    }

    fn restore(record: Self::Record, _: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self::of(record.restore()?)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct RootRecord {
    attributes: AttributesRecord,
    ptmx: Ref,
}

/// It stands for the file system too.
impl Save for Root {
    const KIND: &'static str = "devpts";
    type Record = RootRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(RootRecord { attributes: self.node.attributes()?.into(), ptmx: saver.object(&self.multiplexer) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            node: Node::of(record.attributes.restore()?),
            multiplexer: loader.object(record.ptmx)?,
        }))
    }
}

pub struct TtyRestorer;

impl Restorer for TtyRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        Ok(Some(match loader.kind(number)? {
            Terminal::KIND => loader.object::<Terminal>(number)?,
            Node::KIND => loader.object::<Node>(number)?,
            Root::KIND => loader.object::<Root>(number)?,
            _ => return Ok(None),
        }))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        Ok(loader.object_if(number)?.map(|root| Arc::new(DevPts(root)) as _))
    }

    fn file_ops(
        &self,
        number: Ref,
        _: (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        Ok(Some(match loader.kind(number)? {
            MASTER => Box::new(Master::restore(number, loader)?),
            SLAVE => Box::new(Slave::restore(number, loader)?),
            _ => return Ok(None),
        }))
    }
}
