//! The ioctls of terminals. Settings belong to the slave, whichever side is asked.

use super::Terminal;
use super::ends::{Master, Slave};
use super::output::Stop;
use crate::fd::report_count;
use crate::kernel::prelude::*;
use crate::vfs::File;
use abi::raw::general::*;
use abi::raw::ioctl::*;
use abi::terminal::{PacketStatus, Termios};
use abi::{file::OpenFlags, signal::Signal};
use zerocopy::IntoBytes;

/// `N_TTY`, the only line discipline.
const STANDARD_DISCIPLINE: i32 = 0;

/// The size of the structure that a request for settings passes.
fn settings_size(request: u32) -> usize {
    match request {
        TCGETS2 | TCSETS2 | TCSETSW2 | TCSETSF2 => size_of::<Termios>(),
        _ => Termios::SIZE_WITHOUT_SPEEDS,
    }
}

/// Whether this request stops a background process with `SIGTTOU`.
fn needs_foreground(request: u32) -> bool {
    matches!(request, TCSETS | TCSETSW | TCSETSF | TCSETS2 | TCSETSW2 | TCSETSF2 | TCSETA | TCSETAW | TCSETAF)
        || matches!(request, TCFLSH | TCXONC | TCSBRK | TCSBRKP | TIOCSBRK | TIOCCBRK | TIOCSETD)
}

/// Which of a side's input and output `TCFLSH` is to discard.
fn flushed_directions(argument: UserAddr) -> SysResult<(bool, bool)> {
    match argument.0.try_into() {
        Ok(which @ (TCIFLUSH | TCOFLUSH | TCIOFLUSH)) => Ok((which != TCOFLUSH, which != TCIFLUSH)),
        _ => err(EINVAL),
    }
}

impl Terminal {
    /// A pty has nothing to wait for before its settings change: what is written has arrived.
    fn change_settings(&self, task: &Task, request: u32, argument: UserAddr) -> SysResult<()> {
        let mut termios = self.state.lock().line.termios();
        match request {
            TCSETA | TCSETAW | TCSETAF => termios.apply_termio(task.read(argument.cast())?),
            _ => task.read_bytes(argument, &mut termios.as_mut_bytes()[..settings_size(request)])?,
        }
        termios.control = termios.control & !(CSIZE | PARENB) | CS8 | CREAD;
        termios.sync_speeds_with_cflag();
        self.update(|state| {
            if matches!(request, TCSETSF | TCSETSF2 | TCSETAF) {
                state.line.flush_input();
            }
            state.line.set_termios(termios);
        });
        self.slave_queue.notify(abi::poll::Events::READABLE);
        self.input_waiters.get().inspect(|input_waiters| input_waiters.changes.notify_all());
        Ok(())
    }

    /// The requests that mean the same on both sides.
    fn control(self: &Arc<Self>, task: &Task, request: u32, argument: UserAddr) -> SysResult<u64> {
        let report = |number: i32| task.write(argument.cast(), &number);
        let (termios, size, is_exclusive) = {
            let state = self.state.lock();
            (state.line.termios(), state.size, state.is_exclusive)
        };
        match request {
            TCGETS | TCGETS2 => task.write_bytes(argument, &termios.as_bytes()[..settings_size(request)])?,
            TCGETA => task.write(argument.cast(), &termios.to_termio())?,
            TCSETS | TCSETSW | TCSETSF | TCSETS2 | TCSETSW2 | TCSETSF2 | TCSETA | TCSETAW | TCSETAF => {
                self.change_settings(task, request, argument)?
            }
            TIOCGWINSZ => task.write(argument.cast(), &size)?,
            TIOCSWINSZ => self.resize(task.read(argument.cast())?),
            // There is no line to break, and no output that has yet to leave.
            TCSBRK | TCSBRKP | TIOCSBRK | TIOCCBRK => {}
            TIOCOUTQ => report(0)?,
            TIOCGETD => report(STANDARD_DISCIPLINE)?,
            TIOCSETD if task.read::<i32>(argument.cast())? == STANDARD_DISCIPLINE => {}
            TIOCSETD => return Err(unsupported("other line disciplines", EINVAL)),
            TIOCEXCL | TIOCNXCL => self.state.lock().is_exclusive = request == TIOCEXCL,
            TIOCGEXCL => report(is_exclusive.into())?,
            TIOCGDEV => report(self.device().encode() as i32)?,
            TIOCGSOFTCAR => report((termios.control & CLOCAL != 0).into())?,
            TIOCSPGRP => self.set_foreground(task, argument.cast())?,
            TIOCVHANGUP => task.credentials().require(Caps::SYS_ADMIN).map(|()| self.hang_up())?,
            _ => return err(ENOTTY),
        }
        Ok(0)
    }
}

impl Master {
    pub fn control(&self, task: &Task, request: u32, argument: UserAddr) -> SysResult<u64> {
        let terminal = &self.0;
        let report = |number: i32| task.write(argument.cast(), &number);
        let switch = || task.read::<i32>(argument.cast()).map(|number| number != 0);
        match request {
            TIOCGPTN => report(terminal.number as i32)?,
            TIOCSPTLCK => terminal.state.lock().is_locked = switch()?,
            TIOCGPTLCK => report(terminal.state.lock().is_locked.into())?,
            TIOCPKT => {
                let (is_on, mut state) = (switch()?, terminal.state.lock());
                if !std::mem::replace(&mut state.is_in_packet_mode, is_on) {
                    state.line.status = PacketStatus::empty();
                }
            }
            TIOCGPKT => report(terminal.state.lock().is_in_packet_mode.into())?,
            TIOCGPTPEER => {
                let flags = OpenFlags::from_bits_retain(argument.0 as u32);
                let slave = terminal.open_slave(task, flags)?;
                return Ok(task.files().insert(task, slave, flags.contains(OpenFlags::CLOEXEC))?.0 as u64);
            }
            TIOCSIG => match Signal::new(argument.0 as i32)? {
                signal @ (Signal::INT | Signal::QUIT | Signal::TSTP) => terminal.signal_foreground(signal),
                _ => return err(EINVAL),
            },
            FIONREAD => return report_count(task, argument, terminal.state.lock().line.output.available()),
            TCFLSH if flushed_directions(argument)?.0 => terminal.update(|state| state.line.output.clear()),
            TCFLSH => {}
            TIOCGPGRP => report(task.pid_to_user(terminal.foreground_id()))?,
            TIOCGSID => report(task.pid_to_user(terminal.session_id().or_errno(ENOTTY)?))?,
            TIOCSCTTY => terminal.become_controlling(task, argument.0 as i32 == 1)?,
            _ => return terminal.control(task, request, argument),
        }
        Ok(0)
    }
}

impl Slave {
    pub fn control(&self, task: &Task, file: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        let terminal = &self.terminal;
        let report = |number: i32| task.write(argument.cast(), &number);
        if needs_foreground(request) {
            terminal.check_foreground(task, Signal::TTOU)?;
        }
        match request {
            FIONREAD => return report_count(task, argument, terminal.state.lock().line.available()),
            TCFLSH => {
                let (input, output) = flushed_directions(argument)?;
                terminal.update(|state| {
                    if input {
                        state.line.flush_input();
                    }
                    // What was written has reached the master, which is told that it may discard it.
                    if output {
                        state.line.status |= PacketStatus::FLUSHED_OUTPUT;
                    }
                });
            }
            TCXONC => terminal.update(|state| {
                let line = &mut state.line;
                match argument.0.try_into() {
                    Ok(TCOOFF) => line.stop_output(Stop::ByProgram),
                    Ok(TCOON) => line.start_output(Stop::ByProgram),
                    Ok(action @ (TCIOFF | TCION)) => {
                        match line.termios().character(if action == TCION { VSTART } else { VSTOP }) {
                            0 => {}
                            key => line.output.put_raw(&[key]),
                        }
                    }
                    _ => return err(EINVAL),
                }
                Ok(())
            })?,
            TIOCSTI => {
                // As with `dev.tty.legacy_tiocsti` off.
                task.credentials().require(Caps::SYS_ADMIN).or_errno(EIO)?;
                let key: u8 = task.read(argument.cast())?;
                terminal.update(|state| state.line.receive_input(&[key][..state.line.receive_room().min(1)]));
            }
            TIOCGPGRP if terminal.controls(&task.process) => {
                report(task.pid_to_user(terminal.foreground_id()))?
            }
            TIOCGSID if terminal.controls(&task.process) => {
                report(task.pid_to_user(terminal.session_id().or_errno(ENOTTY)?))?
            }
            TIOCNOTTY if terminal.controls(&task.process) => terminal.stop_controlling(&task.process),
            TIOCSCTTY => {
                if !file.flags().readable() && !terminal.controls(&task.process) {
                    task.credentials().require(Caps::SYS_ADMIN)?;
                }
                terminal.become_controlling(task, argument.0 as i32 == 1)?
            }
            _ => return terminal.control(task, request, argument),
        }
        Ok(0)
    }
}
