//! Relays the caller's terminal. The Sentry never gets its descriptor.

use crate::host::signals::{group_and_session, never_stop_for_input};
use crate::messages;
use anyhow::{Context, Result};
use client::protocol::{Input, WindowSize};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Signal;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// No signal tells a running job that it has moved to the foreground, so a background job checks this often.
const BACKGROUND_POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// ^D, the initial end-of-file character of the sandbox's terminal.
const END_OF_FILE: u8 = 4;

/// Copies keys from the caller's terminal to the sandbox's, while the guest wants them and the job is in the
/// foreground. Dropping it restores the terminal's mode.
pub struct TerminalInput(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// An eventfd that wakes the relay thread when `state` changes.
    changed: OwnedFd,
}

struct State {
    terminal: Arc<OwnedFd>,
    wanted: Input,
    /// Other commands of a pipeline may read the terminal too.
    is_shared: bool,
    /// Standard output goes to another command of the pipeline, which may write to the terminal.
    is_piped: bool,
    is_suspended: bool,
    is_dropped: bool,
    /// The mode to restore. `None` unless the terminal is raw.
    original: Option<Termios>,
}

impl State {
    /// Sets the terminal's mode to suit this state, and returns what may be read now.
    fn apply(&mut self) -> Input {
        let is_ours = !is_in_background(self.terminal.as_fd());
        let input = if is_ours && !self.is_suspended && !self.is_dropped { self.wanted } else { Input::None };
        // Each call fails only for a terminal that has hung up.
        if input != Input::Keys {
            // In the background, the shell owns the mode, so leave it alone.
            if let Some(original) = self.original.take().filter(|_| is_ours) {
                let _ = termios::tcsetattr(&self.terminal, OptionalActions::Now, &original);
            }
        } else if self.original.is_none() {
            self.original = termios::tcgetattr(&self.terminal).ok();
            self.make_raw();
        }
        messages::set_terminal_is_raw(self.original.is_some() && !self.is_piped);
        input
    }

    fn make_raw(&self) {
        let Some(original) = &self.original else { return };
        let mut raw = original.clone();
        raw.make_raw();
        if self.is_piped {
            raw.output_modes = original.output_modes;
        }
        let _ = termios::tcsetattr(&self.terminal, OptionalActions::Now, &raw);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn relay(&self, mut sandbox: File) {
        never_stop_for_input();
        let terminal = self.state().terminal.clone();
        let terminal = terminal.as_fd();
        let (mut keys, mut was_in_background) = ([0; 4097], false);
        loop {
            let mut state = self.state();
            if state.is_dropped {
                return;
            }
            let (input, wanted) = (state.apply(), state.wanted);
            let is_in_background = wanted != input && !state.is_suspended;
            drop(state);
            if std::mem::replace(&mut was_in_background, is_in_background) && !is_in_background {
                // The window may have changed meanwhile.
                let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::WINCH);
            }
            let mut polled =
                [PollFd::new(&self.changed, PollFlags::IN), PollFd::new(&terminal, PollFlags::IN)];
            let count = if input == Input::None { 1 } else { 2 };
            let _ = rustix::event::poll(
                &mut polled[..count],
                is_in_background.then_some(&BACKGROUND_POLL_INTERVAL),
            );
            let events = polled[1].revents();
            if rustix::io::read(&self.changed, &mut [0; 8]).is_ok() || events.is_empty() {
                continue;
            }
            let is_cooked =
                termios::tcgetattr(terminal).is_ok_and(|it| it.local_modes.contains(LocalModes::ICANON));
            let mut count = match rustix::io::read(terminal, &mut keys[..4096]) {
                Ok(count) if count > 0 || is_cooked && !events.contains(PollFlags::HUP) => count,
                Err(Errno::AGAIN | Errno::INTR) => continue,
                Err(Errno::IO) if self::is_in_background(terminal) => continue,
                _ => return,
            };
            // The caller's terminal consumed the ^D that ended this line, so send one.
            if is_cooked && !keys[..count].ends_with(b"\n") {
                (keys[count], count) = (END_OF_FILE, count + 1);
            }
            // Read no further line until the guest asks again: another command may want it.
            let mut state = self.state();
            if state.wanted == Input::Line {
                state.wanted = Input::None;
            }
            drop(state);
            if sandbox.write_all(&keys[..count]).is_err() {
                return;
            }
        }
    }
}

impl TerminalInput {
    /// A terminal that `is_shared` is left alone until a guest wants input. Any other becomes raw at once.
    pub fn start(terminal: OwnedFd, sandbox: OwnedFd, is_shared: bool) -> Result<Self> {
        let wanted = if is_shared { Input::None } else { Input::Keys };
        let (terminal, is_piped) = (Arc::new(terminal), is_shared && !termios::isatty(stdout()));
        let state = State {
            terminal,
            wanted,
            is_shared,
            is_piped,
            is_suspended: false,
            is_dropped: false,
            original: None,
        };
        let changed = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let keyboard = Self(Arc::new(Shared { state: state.into(), changed }));
        keyboard.change(|_| {});
        let shared = keyboard.0.clone();
        std::thread::Builder::new()
            .spawn(move || shared.relay(sandbox.into()))
            .context("cannot start a thread")?;
        Ok(keyboard)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.state();
        change(&mut state);
        state.apply();
        // This cannot fail, since the eventfd's counter never overflows.
        let _ = rustix::io::write(&self.0.changed, &1u64.to_ne_bytes());
    }

    pub fn want(&self, wanted: Input) {
        self.change(|state| state.wanted = if state.is_shared { wanted } else { Input::Keys });
    }

    pub fn suspend(&self) {
        self.change(|state| state.is_suspended = true);
    }

    /// Call it after every stop, since the shell may have changed the terminal's mode meanwhile.
    pub fn resume(&self) {
        self.change(|state| {
            state.is_suspended = false;
            if !is_in_background(state.terminal.as_fd()) {
                state.make_raw();
            }
        });
    }

    pub fn is_raw(&self) -> bool {
        self.0.state().original.is_some()
    }
}

impl Drop for TerminalInput {
    fn drop(&mut self) {
        self.change(|state| state.is_dropped = true);
    }
}

/// Opens the descriptor from which the keys of the terminal `screen` can be read, if there is one. A pager or a prompt
/// reads /dev/tty when its standard input is something else.
pub fn open_keys(screen: BorrowedFd<'_>, is_input: bool, is_shared: bool) -> Result<Option<OwnedFd>> {
    // Non-blocking, since another reader may take a key between the poll and the read. The open fails for another
    // user's terminal.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let open = |path| rustix::fs::open(path, flags, Mode::empty()).ok();
    if !is_input {
        let is_controlling = termios::tcgetpgrp(screen) != Err(Errno::NOTTY);
        return Ok(is_controlling.then(|| open("/dev/tty")).flatten());
    }
    if !termios::isatty(stdin()) {
        return Ok(None);
    }
    let reopened = is_shared.then(|| open("/proc/self/fd/0")).flatten();
    Ok(Some(reopened.map_or_else(|| stdin().try_clone_to_owned(), Ok)?))
}

pub fn is_in_background(terminal: BorrowedFd<'_>) -> bool {
    termios::tcgetpgrp(terminal).is_ok_and(|foreground| foreground.as_raw_pid() != group_and_session().0)
}

/// Whether a shell could resume this process: it is not in the group that leads its session.
pub fn is_job() -> bool {
    let (group, session) = group_and_session();
    group != session
}

pub fn window_size(terminal: BorrowedFd<'_>) -> WindowSize {
    termios::tcgetwinsize(terminal)
        .map(|size| WindowSize { rows: size.ws_row, columns: size.ws_col })
        .unwrap_or_default()
}
