//! Messages for the user. The standard error of gofer and Sentry is a pipe that the supervisor relays.

use crate::cli::Global;
use crate::cli::LogFormat;
use crate::failure::Failure;
use anyhow::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

const MAX_LINE: u64 = 16 << 10;

/// The terminal is raw, so a line feed does not return the cursor.
static NEEDS_CARRIAGE_RETURN: AtomicBool = AtomicBool::new(false);

/// Where messages go instead of standard error, which under an engine is the container's.
static FILES: OnceLock<Files> = OnceLock::new();
/// This process has closed the descriptors in `FILES`.
static IS_JAILED: AtomicBool = AtomicBool::new(false);

/// The last messages, and how many there have been. `None` unless they are wanted.
static TRANSCRIPT: Mutex<Option<(VecDeque<String>, usize)>> = Mutex::new(None);
const MAX_TRANSCRIPT_LINES: usize = 2048;
const MAX_TRANSCRIPT_LINE: usize = 1024;

struct Files {
    log: Option<(File, LogFormat)>,
    debug_log: Option<File>,
}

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
            emit(record.level(), prefix, &record.args().to_string());
        }
    }

    fn flush(&self) {}
}

pub fn start(global: &Global) -> Result<()> {
    let level = if global.debug { Level::Debug } else { Level::Warn };
    if log::set_logger(Box::leak(Box::new(Logger { level }))).is_ok() {
        log::set_max_level(if global.strace { LevelFilter::Trace } else { level.to_level_filter() });
    }
    let open = |path: &Path| {
        File::options()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("cannot open {}", path.display()))
    };
    let log = global.log.as_deref().map(open).transpose()?.map(|file| (file, global.log_format));
    let debug_log = global.debug_log.as_deref().map(|pattern| open(&debug_log_path(pattern))).transpose()?;
    FILES.get_or_init(|| Files { log, debug_log });
    Ok(())
}

/// As runsc reads it: with variables, or a directory if it ends in a slash.
fn debug_log_path(pattern: &str) -> PathBuf {
    let name = if pattern.ends_with('/') { "cloison.log.%TIMESTAMP%" } else { "" };
    let path = format!("{pattern}{name}").replace("%TIMESTAMP%", &now()).replace("%COMMAND%", "cloison");
    let path = PathBuf::from(path);
    // If this fails, so does opening the file.
    let _ = path.parent().map(std::fs::create_dir_all);
    path
}

pub fn now() -> String {
    humantime::format_rfc3339_nanos(SystemTime::now()).to_string()
}

pub fn forget_files() {
    IS_JAILED.store(true, Relaxed);
}

/// False if there is no file to take it.
fn write_to_files(level: Level, message: &str) -> bool {
    let Some(Files { log, debug_log }) = FILES.get().filter(|_| !IS_JAILED.load(Relaxed)) else {
        return false;
    };
    let name = if level == Level::Warn { "warning".into() } else { level.as_str().to_lowercase() };
    let write = |mut file: &File, format| {
        let line = match format {
            LogFormat::Json => serde_json::json!({"level": name, "msg": message, "time": now()}).to_string(),
            LogFormat::Text => format!("time=\"{}\" level={name} msg={message:?}", now()),
        };
        // There is nowhere left to say that this failed.
        let _ = file.write_all(format!("{line}\n").as_bytes());
    };
    debug_log.iter().for_each(|file| write(file, LogFormat::Text));
    if let Some((file, format)) = log.as_ref().filter(|_| debug_log.is_none() || level <= Level::Warn) {
        write(file, *format);
    }
    log.is_some() || debug_log.is_some()
}

pub fn keep_transcript() {
    let _ = TRANSCRIPT.lock().map(|mut transcript| *transcript = Some(Default::default()));
}

/// What is kept of the messages after the first `seen`, which then counts these too.
pub fn transcript(seen: &mut usize) -> Vec<String> {
    let Ok(transcript) = TRANSCRIPT.lock() else { return Vec::new() };
    let Some((lines, count)) = &*transcript else { return Vec::new() };
    let new = count - std::mem::replace(seen, *count);
    lines.range(lines.len().saturating_sub(new)..).cloned().collect()
}

fn emit(level: Level, prefix: &str, message: &str) {
    if let Ok(Some((lines, count))) = TRANSCRIPT.lock().as_deref_mut() {
        lines.push_back([prefix, &message[..message.floor_char_boundary(MAX_TRANSCRIPT_LINE)]].concat());
        lines.drain(..lines.len().saturating_sub(MAX_TRANSCRIPT_LINES));
        *count += 1;
    }
    if !write_to_files(level, message) {
        print_line(&format!("{prefix}{message}"));
    }
}

/// Says why this process ends, and returns its exit status.
pub fn fail(error: anyhow::Error) -> u8 {
    let failure = Failure::from(error);
    write_to_files(Level::Error, &failure.message);
    print_line(&format!("cloison: {failure}"));
    failure.status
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

/// JSON itself lets some control characters through.
pub fn escape_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for it in json.chars() {
        if is_unprintable(it) && it != '\n' {
            text += &format!("\\u{:04x}", it as u32)
        } else {
            text.push(it)
        }
    }
    text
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
    relay_to(pipe, |line| emit(Level::Info, "", line));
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
