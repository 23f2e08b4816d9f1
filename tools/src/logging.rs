//! Messages for the user. The standard error of gofer and Sentry is a pipe that the supervisor relays.

use crate::cli::Global;
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const MAX_LINE: u64 = 16 << 10;

/// The terminal is raw, so a line feed does not return the cursor.
static NEEDS_CARRIAGE_RETURN: AtomicBool = AtomicBool::new(false);

struct Logger {
    level: Level,
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= self.level || metadata.target() == "strace"
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let prefix = if record.target() == "strace" { "" } else { "cloison: " };
            print_line(&format!("{prefix}{}", record.args()));
        }
    }

    fn flush(&self) {}
}

pub fn start(global: &Global) {
    let level = if global.debug { Level::Debug } else { Level::Warn };
    if log::set_logger(Box::leak(Box::new(Logger { level }))).is_ok() {
        log::set_max_level(if global.strace { LevelFilter::Trace } else { level.to_level_filter() });
    }
}

pub fn set_terminal_is_raw(is_raw: bool) {
    NEEDS_CARRIAGE_RETURN.store(is_raw && rustix::termios::isatty(std::io::stderr()), Relaxed);
}

/// Whether a terminal would act on it, or reorder the text around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn escape(text: &str) -> String {
    let mut line = String::with_capacity(text.len() + 2);
    for character in text.chars() {
        if is_unprintable(character) { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line
}

/// Writes one line to standard error, with control characters escaped: it may quote a guest.
pub fn print_line(text: &str) {
    let mut line = escape(text);
    line.push_str(if NEEDS_CARRIAGE_RETURN.load(Relaxed) { "\r\n" } else { "\n" });
    // With standard error closed, there is nobody left to tell.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Prints what jailed processes have written to a pipe so far, and not what they add meanwhile.
pub fn relay(pipe: &File) {
    relay_to(pipe, print_line);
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
