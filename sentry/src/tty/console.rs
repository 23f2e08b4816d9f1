//! A pty for a process that is started from outside. Its master is the supervisor, at the other end of a socket, or a file.

use super::Terminal;
use super::ends::Master;
use super::stream_relay::StreamRelay;
use crate::base::{Notify, Watch, with_scratch};
use crate::checkpoint::{self, Loader, Ref, Saver};
use crate::config::{HostTerminal, Input, WindowSize};
use crate::kernel::prelude::*;
use crate::tty::Terminals;
use crate::vfs::File;
use abi::terminal::{Termios, Winsize};
use abi::{
    file::OpenFlags,
    poll::Events,
    raw::general::{IUTF8, ONLCR},
};
use platform::runtime::{self, HostWatch};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Dropping it hangs the terminal up.
pub struct Console {
    terminal: Arc<Terminal>,
    wakeup: Arc<RelayWakeup>,
}

/// What wakes the relay.
#[derive(Default)]
struct RelayWakeup {
    notify: Arc<Notify>,
    has_keys: AtomicBool,
    is_dropped: AtomicBool,
}

fn winsize(WindowSize { rows, columns }: WindowSize) -> Winsize {
    Winsize { rows, columns, ..Default::default() }
}

fn new_master(task: &Task) -> SysResult<Master> {
    let termios = Termios { input: Termios::STANDARD.input | IUTF8, ..Termios::STANDARD };
    let terminal = Terminal::new(task, Terminals::of(task).first_instance(), termios)?;
    terminal.state.lock().is_locked = false;
    Ok(Master(terminal))
}

/// The master and the slave of a new pty, which becomes the controlling terminal of `task`, a session leader.
pub fn open_pty(task: &Task, size: WindowSize) -> SysResult<[Arc<File>; 2]> {
    let master = new_master(task)?;
    master.0.resize(winsize(size));
    let slave = master.0.open_slave(task, OpenFlags::RDWR)?;
    Ok([File::anonymous(task, "/dev/ptmx", OpenFlags::RDWR, master), slave])
}

pub fn is_pty_master(file: &File) -> bool {
    file.downcast::<Master>().is_some()
}

pub fn resize_pty(master: &File, size: WindowSize) -> SysResult<()> {
    master.downcast::<Master>().map(|master| master.0.resize(winsize(size))).or_errno(ENOTTY)
}

impl Console {
    /// Makes it the controlling terminal of `task`, a session leader, and returns its open slave side.
    pub fn attach(task: &Task, host: HostTerminal) -> SysResult<(Self, Arc<File>)> {
        let master = Self::new_pty(task)?;
        let console = Self::new(&master, Some(&host));
        console.resize(host.size);
        if host.is_redirected {
            master.0.state.lock().line.termios.output &= !ONLCR;
        }
        let slave = console.terminal.open_slave(task, OpenFlags::RDWR)?;
        Relay::start(master, host.relay, console.wakeup.clone())?;
        Ok((console, slave))
    }

    fn new_pty(task: &Task) -> SysResult<Master> {
        let master = new_master(task)?;
        Terminals::of(task).console.get_or_init(|| Arc::downgrade(&master.0));
        Ok(master)
    }

    fn new(master: &Master, host: Option<&HostTerminal>) -> Self {
        if host.is_some_and(|host| host.is_shared) {
            master.0.input_waiters.get_or_init(Arc::default);
        }
        Self { terminal: master.0.clone(), wakeup: Arc::default() }
    }

    pub fn save(&self, saver: &mut Saver) -> Ref {
        saver.object(&self.terminal)
    }

    /// Relays what `save` saved to `host`, or else to an input and an output. If nothing was saved, or it had hung up,
    /// `host` gets a new terminal, which controls the session of `leader`.
    pub fn restore(
        saved: Option<Ref>,
        leader: Arc<Task>,
        host: Option<HostTerminal>,
        [input, output]: [Option<Arc<File>>; 2],
        loader: &mut Loader,
    ) -> checkpoint::Result<Option<Self>> {
        let failed = |error| checkpoint::Error(format!("cannot set up the terminal: {error}"));
        let saved = loader.optional::<Terminal>(saved)?.and_then(|terminal| terminal.take_master(loader));
        let (is_new, master) = match (saved, &host) {
            (Some(master), _) => (false, master),
            (None, Some(_)) => (true, Self::new_pty(&leader).map_err(failed)?),
            (None, None) => return Ok(None),
        };
        master.0.state.lock().line.has_input_ended = false;
        let console = Self::new(&master, host.as_ref());
        let wakeup = console.wakeup.clone();
        loader.finally(move |loader| {
            let Some(host) = host else {
                StreamRelay::start(loader.context.get(), master, input, output);
                return Ok(());
            };
            master.0.resize(winsize(host.size));
            if is_new {
                // The streams work even if the session has another terminal.
                let _ = master.0.become_controlling(&leader, false);
            }
            Relay::start(master, host.relay, wakeup).map_err(failed)
        });
        Ok(Some(console))
    }

    pub fn open_slave(&self, task: &Task) -> SysResult<Arc<File>> {
        self.terminal.open_slave(task, OpenFlags::RDWR | OpenFlags::NOCTTY)
    }

    pub fn resize(&self, size: WindowSize) {
        self.terminal.resize(winsize(size));
    }

    pub fn is_shared(&self) -> bool {
        self.terminal.input_waiters.get().is_some()
    }

    pub fn watch_wanted_input(&self, notify: Arc<Notify>) -> Watch {
        self.terminal
            .input_waiters
            .get()
            .map(|input_waiters| input_waiters.changes.watch(Events::all(), notify))
            .unwrap_or_default()
    }

    /// What guests want of a shared keyboard. The number tells one request for a line from the next.
    pub fn wanted_input(&self) -> (Input, u64) {
        let Some(input_waiters) = self.terminal.input_waiters.get() else { return Default::default() };
        let (deliveries, line) = (input_waiters.deliveries.load(SeqCst), &self.terminal.state.lock().line);
        match line.is_cooked() {
            false => (Input::Keys, 0),
            // A reader leaves the queue only after it has taken its line, so this can ask in vain for a moment.
            true if input_waiters.exists() && !line.has_line() => (Input::Line, deliveries),
            true => (Input::None, 0),
        }
    }

    /// Waits until what was written so far has been relayed.
    pub async fn drain(&self) {
        let notify = Arc::new(Notify::default());
        let _watch = self.terminal.master_queue.watch(RELAYED, notify.clone());
        let progress = || {
            let state = self.terminal.state.lock();
            (state.line.output.consumed, state.line.output.available() as u64 * u64::from(state.has_master))
        };
        let (relayed, waiting) = progress();
        while let (now_relayed, 1..) = progress()
            && now_relayed < relayed + waiting
        {
            notify.notified().await;
        }
    }
}

/// An event that no guest's file reports, borrowed to say that output has left.
pub(super) const RELAYED: Events = Events::MSG;

impl Drop for Console {
    fn drop(&mut self) {
        self.wakeup.is_dropped.store(true, SeqCst);
        self.wakeup.notify.wake();
    }
}

struct Relay {
    _watch: HostWatch,
    socket: OwnedFd,
    master: Master,
    wakeup: Arc<RelayWakeup>,
}

impl Relay {
    fn start(master: Master, socket: OwnedFd, wakeup: Arc<RelayWakeup>) -> SysResult<()> {
        let woken = wakeup.clone();
        let watch = HostWatch::new(socket.as_fd(), Events::IN | Events::OUT, move |events| {
            woken.has_keys.fetch_or(events.intersects(Events::IN | Events::ALWAYS), SeqCst);
            woken.notify.wake();
        })?;
        runtime::spawn(Self { _watch: watch, socket, master, wakeup }.run());
        Ok(())
    }

    async fn run(self) {
        let _watch = self.master.0.master_queue.watch(Events::IN | Events::OUT, self.wakeup.notify.clone());
        while !self.wakeup.is_dropped.load(SeqCst)
            && self.relay_input().and_then(|()| self.relay_output()).is_ok()
        {
            self.wakeup.notify.notified().await;
        }
    }

    fn relay_input(&self) -> SysResult<()> {
        let receive_room = || self.master.0.state.lock().line.receive_room();
        while let room @ 1.. = receive_room()
            && self.wakeup.has_keys.swap(false, SeqCst)
        {
            with_scratch(room, |keys| {
                match rustix::io::read(&self.socket, &mut *keys).map_err(Errno::from) {
                    // Only the input has ended if the other end still takes output.
                    Ok(0) => {
                        rustix::io::write(&self.socket, &[])?;
                        self.master.0.end_input();
                        Ok(())
                    }
                    Ok(count) => {
                        self.wakeup.has_keys.store(true, SeqCst);
                        let input_waiters = self.master.0.input_waiters.get();
                        self.master.0.update(|state| {
                            match input_waiters.is_some() && state.line.is_cooked() {
                                true => state.line.receive_without_echo(&keys[..count]),
                                false => state.line.receive_input(&keys[..count]),
                            }
                        });
                        input_waiters.inspect(|input_waiters| input_waiters.note_delivery());
                        Ok(())
                    }
                    Err(EAGAIN) => Ok(()),
                    Err(error) => Err(error),
                }
            })?;
        }
        Ok(())
    }

    fn relay_output(&self) -> SysResult<()> {
        let outcome = self.master.0.update(|state| {
            let output = &mut state.line.output;
            while output.available() > 0 {
                let count = rustix::io::write(&self.socket, output.front())?;
                output.consume(count);
            }
            Ok(())
        });
        self.master.0.master_queue.notify(RELAYED);
        if outcome == Err(EAGAIN) { Ok(()) } else { outcome }
    }
}
