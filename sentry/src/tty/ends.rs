//! The two sides of a pty, as open files.

use super::{State, Terminal};
use crate::base::{Sink, Source, Watch, Watcher, with_scratch};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::prelude::*;
use crate::vfs::{self, ByteStream, File, FileOps, Io, Lookup, Pollable, VfsPath};
use abi::raw::general::{TOSTOP, VMIN, VTIME};
use abi::{file::OpenFlags, poll::Events, signal::Signal};
use platform::runtime::{Instant, Timer};
use std::time::Duration;

/// The unit of `VTIME`.
const DECISECOND: Duration = Duration::from_millis(100);

/// The master side of a pty.
pub struct Master(pub Arc<Terminal>);

impl Master {
    pub fn receive_input(&self, source: &mut dyn Source) -> SysResult<usize> {
        self.0.update(|state| match source.remaining().min(state.line.receive_room()) {
            0 if source.remaining() > 0 => err(EAGAIN),
            room => with_scratch(room, |keys| {
                let count = source.take(keys)?;
                state.line.receive_input(&keys[..count]);
                Ok(count)
            }),
        })
    }
}

impl Terminal {
    /// Opens the slave without a path, under the name that it has in /dev/pts if that is mounted.
    pub fn open_slave(self: &Arc<Self>, task: &Task, flags: OpenFlags) -> SysResult<Arc<File>> {
        let path = format!("/dev/pts/{}", self.number);
        let location = vfs::resolve(task, Fd::CWD, path.as_bytes(), Lookup::NO_FOLLOW)
            .ok()
            .filter(|location| location.inode().id() == self.node.id)
            .unwrap_or_else(|| VfsPath::detached(task.vfs(), self.clone(), path.into()));
        let slave = Slave::open(task, self.clone(), flags)?;
        Ok(File::new(location, flags & (OpenFlags::ACCESS_MODE | OpenFlags::NONBLOCK), Box::new(slave)))
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.0.state.lock().has_master = false;
        self.0.hang_up();
    }
}

impl FileOps for Master {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn ioctl(&self, task: &dyn VfsCaller, _file: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        let task = Task::of(task);
        self.control(task, request, argument)
    }

    fn describe(&self, text: &mut String) {
        *text += &format!("tty-index:\t{}\n", self.0.number);
    }
}

impl ByteStream for Master {
    fn read(&self, _task: &dyn VfsCaller, _file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        if sink.free_space() == 0 {
            return Ok(0);
        }
        self.0.update(|state| {
            if !state.packet_status().is_empty() {
                return sink.put(&[std::mem::take(&mut state.line.status).bits()]);
            }
            if state.line.output.available() == 0 {
                return err(if state.is_abandoned { EIO } else { EAGAIN });
            }
            let header = if state.is_in_packet_mode { sink.put(&[0])? } else { 0 };
            let count = sink.put(state.line.output.front())?;
            state.line.output.consume(count);
            Ok(header + count)
        })
    }

    fn write(&self, _task: &dyn VfsCaller, _file: &File, source: &mut dyn Source) -> SysResult<usize> {
        self.receive_input(source)
    }
}

impl Pollable for Master {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        let state = self.0.state.lock();
        let [(available, has_room), _] = state.levels();
        let mut events = Events::empty();
        events.set(Events::READABLE, available > 0);
        events.set(Events::PRI, !state.packet_status().is_empty());
        events.set(Events::WRITABLE, has_room);
        events.set(Events::HUP, state.is_abandoned);
        events
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.0.master_queue.watch(events, watcher)
    }
}

/// The slave side of a pty.
pub struct Slave {
    pub terminal: Arc<Terminal>,
    /// How many hang-ups came before it was opened.
    pub(super) generation: u64,
}

/// The `VTIME` of a read that is waiting.
pub struct ReadTimer {
    /// How much input was available when the timer started. The timer restarts when more arrives.
    pub(super) available: usize,
    pub(super) due: Instant,
    _timer: Timer,
}

impl ReadTimer {
    pub(super) fn new(terminal: &Terminal, available: usize, due: Instant) -> Self {
        let queue = terminal.slave_queue.clone();
        Self { available, due, _timer: Timer::new(due, move || queue.notify(Events::READABLE)) }
    }
}

impl Slave {
    pub fn open(task: &Task, terminal: Arc<Terminal>, flags: OpenFlags) -> SysResult<Self> {
        let is_privileged = task.credentials().has(Caps::SYS_ADMIN);
        let mut state = terminal.state.lock();
        if state.is_locked || !state.has_master {
            return err(EIO);
        }
        if state.is_exclusive && !is_privileged {
            return err(EBUSY);
        }
        state.open_slaves += 1;
        state.is_abandoned = false;
        let generation = state.hang_ups;
        drop(state);
        if !flags.contains(OpenFlags::NOCTTY) && flags.readable() {
            // The open succeeds even if the terminal cannot become the controlling one.
            let _ = terminal.become_controlling(task, false);
        }
        Ok(Self { terminal, generation })
    }

    pub(super) fn is_hung_up(&self) -> bool {
        self.terminal.state.lock().hang_ups != self.generation
    }

    /// Whether a raw read of up to `room` bytes that may wait has waited enough, by `VMIN` and `VTIME`.
    fn has_waited_enough(&self, state: &mut State, room: usize) -> bool {
        let (termios, available) = (state.line.termios(), state.line.available());
        let (minimum, time) = (usize::from(termios.character(VMIN)), termios.character(VTIME));
        if available >= minimum.clamp(1, room) {
            return true;
        }
        // With a minimum, the time counts only from the first byte.
        if time == 0 || minimum > 0 && available == 0 {
            return false;
        }
        if let Some(timer) = state.read_timer.as_ref().filter(|timer| timer.available == available) {
            return timer.due <= Instant::now();
        }
        state.read_timer =
            Some(ReadTimer::new(&self.terminal, available, Instant::after(DECISECOND * time.into())));
        false
    }
}

impl Drop for Slave {
    fn drop(&mut self) {
        let mut state = self.terminal.state.lock();
        state.open_slaves -= 1;
        if state.open_slaves == 0 {
            state.is_abandoned = true;
            self.terminal.master_queue.notify_all();
        }
    }
}

impl FileOps for Slave {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn ioctl(&self, task: &dyn VfsCaller, file: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        let task = Task::of(task);
        if self.is_hung_up() {
            return err(if request == abi::raw::ioctl::TIOCSPGRP { ENOTTY } else { EIO });
        }
        self.control(task, file, request, argument)
    }
}

impl ByteStream for Slave {
    fn read(&self, task: &dyn VfsCaller, file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        let task = Task::of(task);
        if self.is_hung_up() {
            return Ok(0);
        }
        self.terminal.check_foreground(task, Signal::TTIN)?;
        if sink.free_space() == 0 {
            return Ok(0);
        }
        let may_wait = !file.flags().contains(OpenFlags::NONBLOCK) && !task.is_interrupted();
        let outcome = self.terminal.update(|state| {
            let termios = state.line.termios();
            let is_ready = match state.line.is_canonical() {
                true => state.line.has_line(),
                false if state.line.has_input_ended() => true,
                false if termios.character(VMIN) == 0 && termios.character(VTIME) == 0 => true,
                false if may_wait => self.has_waited_enough(state, sink.free_space()),
                false => state.line.available() > 0,
            };
            if is_ready || !may_wait {
                state.read_timer = None;
            }
            if is_ready { state.line.read(sink) } else { err(EAGAIN) }
        });
        match (self.terminal.input_waiters.get(), outcome) {
            (Some(input_waiters), Err(EAGAIN)) if file.flags().contains(OpenFlags::NONBLOCK) => {
                input_waiters.note_miss()
            }
            // An epoll entry stays, and now waits for the next line.
            (Some(input_waiters), Ok(_)) => input_waiters.changes.notify_all(),
            _ => {}
        }
        outcome
    }

    fn write(&self, task: &dyn VfsCaller, _file: &File, source: &mut dyn Source) -> SysResult<usize> {
        let task = Task::of(task);
        if self.is_hung_up() {
            return err(EIO);
        }
        if self.terminal.state.lock().line.termios().local & TOSTOP != 0 {
            self.terminal.check_foreground(task, Signal::TTOU)?;
        }
        self.terminal.update(|state| {
            if !state.line.output.has_room() && source.remaining() > 0 {
                return err(EAGAIN);
            }
            with_scratch(source.remaining().min(super::output::CAPACITY), |bytes| {
                let offered = source.peek(bytes)?;
                let count = state.line.write(&bytes[..offered]);
                source.advance(count);
                Ok(count)
            })
        })
    }
}

impl Pollable for Slave {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        let State { line, hang_ups, .. } = &*self.terminal.state.lock();
        if *hang_ups != self.generation {
            return Events::READABLE | Events::WRITABLE | Events::ALWAYS;
        }
        let termios = line.termios();
        let enough = if termios.character(VTIME) == 0 { termios.character(VMIN).max(1) } else { 1 };
        let mut events = Events::empty();
        events.set(
            Events::READABLE,
            if line.is_canonical() || line.has_input_ended() {
                line.has_line()
            } else {
                line.available() >= enough.into()
            },
        );
        events.set(Events::WRITABLE, line.output.has_room());
        events
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        let watcher = match self.terminal.input_waiters.get() {
            Some(input_waiters) if events.intersects(Events::READABLE) => input_waiters.count(watcher),
            _ => watcher,
        };
        self.terminal.slave_queue.watch(events, watcher)
    }
}
