//! A pty whose master is the supervisor, at the other end of a socket.

use super::Terminal;
use super::ends::Master;
use crate::base::{Notify, Watch, with_scratch};
use crate::config::{HostTerminal, Input, WindowSize};
use crate::kernel::prelude::*;
use crate::tty::Terminals;
use crate::vfs::File;
use abi::terminal::{Termios, Winsize};
use abi::{file::OpenFlags, poll::Events, raw::general::IUTF8};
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

impl Console {
    /// Makes it the controlling terminal of `task`, a session leader, and returns its open slave side.
    pub fn attach(task: &Task, host: HostTerminal) -> SysResult<(Self, Arc<File>)> {
        let terminal = Terminal::new(
            task,
            Terminals::of(task).first_instance(),
            Termios { input: Termios::STANDARD.input | IUTF8, ..Termios::STANDARD },
        )?;
        terminal.state.lock().is_locked = false;
        if host.is_shared {
            terminal.input_waiters.get_or_init(Arc::default);
        }
        Terminals::of(task).console.get_or_init(|| Arc::downgrade(&terminal));
        let (master, console) = (Master(terminal.clone()), Self { terminal, wakeup: Arc::default() });
        console.resize(host.size);
        let slave = master.open_slave(task, OpenFlags::RDWR)?;
        let wakeup = console.wakeup.clone();
        let watch = HostWatch::new(host.relay.as_fd(), Events::IN | Events::OUT, move |events| {
            wakeup.has_keys.fetch_or(events.intersects(Events::IN | Events::ALWAYS), SeqCst);
            wakeup.notify.wake();
        })?;
        runtime::spawn(
            Relay { _watch: watch, socket: host.relay, master, wakeup: console.wakeup.clone() }.run(),
        );
        Ok((console, slave))
    }

    pub fn resize(&self, WindowSize { rows, columns }: WindowSize) {
        self.terminal.resize(Winsize { rows, columns, ..Default::default() });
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
const RELAYED: Events = Events::MSG;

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
                        self.master.0.update(|state| state.line.end_input());
                        self.master.0.slave_queue.notify(Events::READABLE);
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
