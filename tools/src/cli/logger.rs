//! The logger, which prints the library's messages on standard error or appends them to the log files.

use super::{Global, LogFormat};
use crate::failure::{Failure, OWN_FAILURE};
use crate::messages;
use crate::text::{escape, now};
use anyhow::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Where messages go instead of standard error, which under an engine is the container's.
static FILES: OnceLock<Files> = OnceLock::new();

/// Lines on standard error are in the form of the server's log.
static PRINTS_JSON: AtomicBool = AtomicBool::new(false);

struct Files {
    log: Option<(File, LogFormat)>,
    debug_log: Option<File>,
}

struct Logger {
    level: Level,
}

/// Whether lines of this target are printed at any level, and without the program's name.
fn is_verbatim(target: &str) -> bool {
    matches!(target, "strace" | messages::RELAYED)
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= self.level || is_verbatim(metadata.target())
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let prefix = if is_verbatim(record.target()) { "" } else { "cloison: " };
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

/// Expands `--debug-log` as runsc does: it may have variables, and names a directory if it ends in a slash.
fn debug_log_path(pattern: &str) -> PathBuf {
    let name = if pattern.ends_with('/') { "cloison.log.%TIMESTAMP%" } else { "" };
    let path = format!("{pattern}{name}").replace("%TIMESTAMP%", &now()).replace("%COMMAND%", "cloison");
    let path = PathBuf::from(path);
    // If this fails, so does opening the file.
    let _ = path.parent().map(std::fs::create_dir_all);
    path
}

fn name_of(level: Level) -> String {
    if level == Level::Warn { "warning".into() } else { level.as_str().to_lowercase() }
}

pub fn print_json() {
    PRINTS_JSON.store(true, Relaxed);
}

/// Returns false if there is no log file.
fn write_to_files(level: Level, message: &str) -> bool {
    let Some(Files { log, debug_log }) = FILES.get().filter(|_| !messages::is_jailed()) else {
        return false;
    };
    let name = name_of(level);
    let write = |mut file: &File, format| {
        let line = match format {
            LogFormat::Json => serde_json::json!({"level": name, "msg": message, "time": now()}).to_string(),
            LogFormat::Text => format!("time=\"{}\" level={name} msg={message:?}", now()),
        };
        // There is nowhere to report a failure to write the log.
        let _ = file.write_all(format!("{line}\n").as_bytes());
    };
    debug_log.iter().for_each(|file| write(file, LogFormat::Text));
    if let Some((file, format)) = log.as_ref().filter(|_| debug_log.is_none() || level <= Level::Warn) {
        write(file, *format);
    }
    log.is_some() || debug_log.is_some()
}

fn emit(level: Level, prefix: &str, message: &str) {
    messages::record(prefix, message);
    match write_to_files(level, message) {
        true => {}
        false if PRINTS_JSON.load(Relaxed) => {
            crate::serve::logging::write(&name_of(level), message, ().into())
        }
        false => print_line(&format!("{prefix}{message}")),
    }
}

/// Prints the error that ends this process, and returns its exit status.
pub fn fail(error: anyhow::Error) -> u8 {
    let failure = Failure::from(error);
    write_to_files(Level::Error, &failure.message);
    print_line(&format!("cloison: {failure}"));
    failure.status
}

/// Writes one line to standard error, with control characters escaped: it may quote a guest.
pub fn print_line(text: &str) {
    let mut line = escape(text);
    line.push_str(if messages::needs_carriage_return() { "\r\n" } else { "\n" });
    // There is nowhere to report a failure to write to standard error.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Makes a panic on any thread end the process. `abort` would not, since PID 1 of a namespace ignores its own SIGABRT.
pub fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        print_line(&format!("cloison: {}", panic.to_string().replace('\n', " ")));
        crate::jail::process::exit(OWN_FAILURE)
    }));
}
