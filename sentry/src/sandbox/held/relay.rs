//! Copies between a held process's streams and clients' sockets.

use super::{Held, State, Table};
use crate::base::{Notify, SCRATCH_SIZE};
use crate::kernel::prelude::*;
use crate::sandbox::files::{CHUNK_SIZE, yield_now};
use crate::sandbox::peer::Peer;
use crate::vfs::File;
use abi::process::WaitStatus;
use abi::{file::IoFlags, poll::Events};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;

/// The kinds of events.
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const TERMINAL: u8 = 3;
const EXIT: u8 = 4;

enum Progress {
    Copied,
    Blocked,
    Ended,
}

/// Runs until the process and its output have ended. With no client attached, the output is discarded.
pub async fn output(table: &Table, held: Arc<Held>) {
    let task = Task::for_kernel(held.process.kernel);
    let mut watch = held.process.ended.watch(Events::all(), held.notify.clone());
    {
        let ends = &held.state.lock().ends;
        for file in ends.stdout.iter().chain(&ends.stderr) {
            watch = watch.and(file.watch(&*task, Events::READABLE, held.notify.clone()));
        }
    }
    loop {
        match held.step(&task) {
            Progress::Copied => yield_now().await,
            Progress::Blocked => held.notify.notified().await,
            Progress::Ended => break,
        }
    }
    table.entries.lock().retain(|other| !Arc::ptr_eq(other, &held));
    // The files close with no lock held, since a terminal then sends signals.
    let State { ends, mut attached, deadline, .. } =
        std::mem::replace(&mut *held.state.lock(), State { has_ended: true, ..State::default() });
    drop((ends, deadline));
    held.input_closed.notify_all();
    loop {
        attached.retain_mut(|peer| peer.flush() && !peer.is_flushed());
        if attached.is_empty() {
            return;
        }
        held.notify.notified().await;
    }
}

/// Reads until nothing is left or there are `limit` bytes. The flag says that nothing more will come.
fn read(task: &Task, file: &File, limit: usize) -> (Vec<u8>, bool) {
    if !file.readiness(task).intersects(Events::READABLE | Events::HUP) {
        return (Vec::new(), false);
    }
    crate::base::with_scratch(limit, |buffer| {
        let mut length = 0;
        let has_ended = loop {
            match file.try_read(task, None, &mut &mut buffer[length..]) {
                Ok(0) => break length < buffer.len(),
                Ok(count) => length += count,
                // A terminal gives `EIO` while no slave is open, but one may be opened again.
                Err(_) => break false,
            }
        };
        (buffer[..length].to_vec(), has_ended)
    })
}

impl Held {
    fn step(&self, task: &Task) -> Progress {
        let status = self.process.exit_status();
        // Other processes may still have the streams, so this takes what is there and no more.
        let is_last = status.is_some() && (self.has_terminal || self.is_killed.load(SeqCst));
        let State { ends, attached, has_ended, .. } = &mut *self.state.lock();
        attached.retain_mut(Peer::flush);
        // The slowest client sets the pace.
        if !is_last && !attached.iter().all(Peer::is_flushed) {
            return Progress::Blocked;
        }
        let mut progress = Progress::Blocked;
        let first = if self.has_terminal { TERMINAL } else { STDOUT };
        for (kind, end) in [(first, &mut ends.stdout), (STDERR, &mut ends.stderr)] {
            let Some(file) = end else { continue };
            let (bytes, is_closed) = read(task, file, if is_last { SCRATCH_SIZE } else { CHUNK_SIZE });
            if !bytes.is_empty() {
                attached.iter_mut().for_each(|peer| peer.push(kind, &bytes));
                progress = Progress::Copied;
            }
            end.take_if(|_| is_closed);
        }
        let Some(status) = status.filter(|_| is_last || ends.stdout.is_none() && ends.stderr.is_none())
        else {
            return progress;
        };
        let [code, signal, has_dumped] = match status {
            WaitStatus::Exited(code) => [code, 0, 0],
            WaitStatus::Dumped(signal) => [0, signal.number() as u8, 1],
            WaitStatus::Killed(signal) => [0, signal.number() as u8, 0],
            _ => [u8::MAX, 0, 0],
        };
        let exit = [code, signal, has_dumped, self.has_timed_out.load(SeqCst).into()];
        attached.iter_mut().for_each(|peer| peer.push(EXIT, &exit));
        *has_ended = true;
        Progress::Ended
    }
}

/// Returns how many bytes there were. It gives up if the client does while the process is not reading.
pub async fn input(kernel: &'static Kernel, held: &Held, socket: OwnedFd) -> SysResult<u64> {
    let (task, notify) = (Task::for_kernel(kernel), Arc::new(Notify::default()));
    // It is not kept, since that would keep it from being closed.
    let stdin = || held.state.lock().ends.stdin.clone().ok_or(EPIPE);
    let peer = Peer::new(socket, Events::IN, &notify)?;
    let _watch = held.input_closed.watch(Events::all(), notify.clone());
    let _watch = stdin()?.watch(&*task, Events::WRITABLE, notify.clone());
    let (mut buffer, mut total) = (vec![0; CHUNK_SIZE], 0);
    loop {
        let mut rest = match peer.read(&mut buffer) {
            Ok(0) => return Ok(total),
            Err(EAGAIN) => {
                notify.notified().await;
                continue;
            }
            count => &buffer[..count?],
        };
        while !rest.is_empty() {
            let written = stdin()?.try_write(&*task, None, &mut rest, IoFlags::empty());
            match written {
                Err(EAGAIN) if !peer.has_hung_up() => notify.notified().await,
                count => total += count? as u64,
            }
        }
        yield_now().await;
    }
}
