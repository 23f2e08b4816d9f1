//! The state behind messages for the user. They all go through the `log` crate, and the program's logger prints them.
//!
//! The standard error of the Sentry and the gofers is a pipe, whose lines the supervisor logs in turn.

use log::{Level, Record};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The log target of a line that another process has formatted and filtered by level already.
pub const RELAYED: &str = "relayed";

const MAX_LINE: u64 = 16 << 10;

/// The terminal is raw, so a line feed does not return the cursor.
static NEEDS_CARRIAGE_RETURN: AtomicBool = AtomicBool::new(false);
/// This process has closed the descriptors of the log files.
static IS_JAILED: AtomicBool = AtomicBool::new(false);

/// The last messages, and how many there have been. `None` until `keep_transcript` is called.
static TRANSCRIPT: Mutex<Option<(VecDeque<String>, usize)>> = Mutex::new(None);
const MAX_TRANSCRIPT_LINES: usize = 2048;
const MAX_TRANSCRIPT_LINE: usize = 1024;

/// Tells the logger that this process has closed the log files, and must write to standard error.
pub fn set_jailed() {
    IS_JAILED.store(true, Relaxed);
}

pub fn is_jailed() -> bool {
    IS_JAILED.load(Relaxed)
}

pub fn set_terminal_is_raw(is_raw: bool) {
    NEEDS_CARRIAGE_RETURN.store(is_raw && rustix::termios::isatty(std::io::stderr()), Relaxed);
}

pub fn needs_carriage_return() -> bool {
    NEEDS_CARRIAGE_RETURN.load(Relaxed)
}

/// Starts to keep the last messages, for clients and for a quarantine.
pub fn keep_transcript() {
    let _ = TRANSCRIPT.lock().map(|mut transcript| _ = transcript.get_or_insert_default());
}

/// Returns the kept messages without the first `seen`, and sets `seen` to the number of all messages so far.
pub fn transcript(seen: &mut usize) -> Vec<String> {
    let Ok(transcript) = TRANSCRIPT.lock() else { return Vec::new() };
    let Some((lines, count)) = &*transcript else { return Vec::new() };
    let new = count.saturating_sub(std::mem::replace(seen, *count));
    lines.range(lines.len().saturating_sub(new)..).cloned().collect()
}

/// Adds a message to the transcript, if one is kept. The logger calls this.
pub fn record(prefix: &str, message: &str) {
    if let Ok(Some((lines, count))) = TRANSCRIPT.lock().as_deref_mut() {
        lines.push_back([prefix, &message[..message.floor_char_boundary(MAX_TRANSCRIPT_LINE)]].concat());
        lines.drain(..lines.len().saturating_sub(MAX_TRANSCRIPT_LINES));
        *count += 1;
    }
}

/// Logs the lines that jailed processes have written to a pipe so far, and not those that they add meanwhile.
pub fn relay(pipe: &File) {
    relay_to(pipe, relay_line);
}

/// Logs a line that another process has formatted.
pub fn relay_line(line: &str) {
    // The `log` macros would apply this process's level filter a second time.
    log::logger()
        .log(&Record::builder().target(RELAYED).level(Level::Info).args(format_args!("{line}")).build())
}

fn relay_to(pipe: &File, mut print_line: impl FnMut(&str)) {
    let mut source = BufReader::new(pipe.take(rustix::io::ioctl_fionread(pipe).unwrap_or(0)));
    loop {
        let mut line = Vec::new();
        let outcome = source.by_ref().take(MAX_LINE).read_until(b'\n', &mut line);
        if !line.is_empty() {
            print_line(&String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line)));
        }
        if !matches!(outcome, Ok(1..)) {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_that_never_stops_does_not_hold_the_relay() {
        let (reader, writer) = rustix::pipe::pipe().unwrap();
        let write = || assert_eq!(rustix::io::write(&writer, b"line\n"), Ok(5));
        (0..3).for_each(|_| write());
        let mut count = 0;
        relay_to(&reader.into(), |line| {
            count += 1;
            assert!(line == "line" && count <= 3);
            write();
        });
        assert_eq!(count, 3);
    }
}
