//! The records of one run.

use super::file::LogFile;
use super::redact::Redactor;
use super::{AuditPlan, VERSION};
use crate::failure::{Failure, OWN_FAILURE};
use anyhow::{Context, Result, anyhow};
use gofer::net::event::{Action as NetworkAction, Event as NetworkEvent};
use gofer::net::protocol::Transport;
use sentry::config::ProcessConfig;
use sentry::events::AuditEvent;
use serde_json::{Value, json};
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// This many bytes, both under the size limit and on the disk, are reserved for the records that end a run.
const RESERVE: u64 = 8192;
/// After a failure, the change that was under way is recorded in the reserve, but for this much of it,
const EXIT_RESERVE: u64 = 1024;
/// and with at most this many bytes of each path, once it is escaped. A change has up to three records.
const MAX_LAST_PATH: usize = 2000;
/// The most that a record has of a command line, and of any other text.
const MAX_TEXT: usize = 32 << 10;

const ENV_FILES: [&str; 7] =
    [".env", ".env.local", ".env.development", ".env.production", ".env.test", ".envrc", ".npmrc"];
const MAX_ENV_FILE: u64 = 64 << 10;

/// The process that a record comes from. The Sentry's records are untrusted.
#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Supervisor,
    Gofer,
    Sentry,
}

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Exited,
    Killed,
    Timeout,
    Quarantined,
    Failed,
}

pub struct Log {
    path: PathBuf,
    /// `None` once the run has ended.
    file: Option<LogFile>,
    limit: u64,
    redactor: Redactor,
    limits_hit: Vec<&'static str>,
    /// Why a record could not be written. The run must then stop, and only its last change and its end are recorded.
    failure: Option<Failure>,
}

impl Log {
    /// Opens the log and records the start. This reads the values of secrets, so every process of the sandbox must have
    /// been forked already.
    pub fn begin(plan: AuditPlan, first: &ProcessConfig) -> Result<Self> {
        let AuditPlan { path, limit, mut start_record, confidential, workspace } = plan;
        let file = LogFile::open(&path).with_context(|| write_error(&path))?;
        start_record["dropped_bytes"] = Some(file.dropped_bytes).filter(|count| *count > 0).into();
        let mut redactor = Redactor::default();
        confidential.iter().filter_map(std::env::var_os).for_each(|value| redactor.learn(value.as_bytes()));
        // A clone has its parent's values, which need not be the caller's.
        let inherited = first.environment.iter().filter_map(|entry| {
            confidential.iter().find_map(|name| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        });
        let is_placeholder = |value: &[u8]| value.starts_with(gofer::net::PLACEHOLDER_PREFIX.as_bytes());
        inherited.filter(|value| !is_placeholder(value)).for_each(|value| redactor.learn(value));
        // The caller's shell may have expanded any of its variables into the command line.
        let entry = |(name, value): (OsString, OsString)| [name.as_bytes(), b"=", value.as_bytes()].concat();
        redactor.learn_environment(&std::env::vars_os().map(entry).collect::<Vec<_>>());
        workspace.iter().flat_map(|top| env_files(top)).for_each(|text| redactor.learn_file(&text));
        let mut log = Self { path, file: Some(file), limit, redactor, limits_hit: Vec::new(), failure: None };
        log.describe_process(first, &mut start_record);
        log.add("start", Source::Supervisor, start_record);
        if log.failure.is_some() {
            // A run that has no start gets no end.
            log.file = None;
        }
        log.check().map(|()| log)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails once a record has been lost.
    pub fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(anyhow!("{failure}")))
    }

    /// Whether no record has been lost. A quarantine ends the log, and nothing can be done after it.
    pub fn is_whole(&self) -> bool {
        self.failure.is_none() || self.file.is_none()
    }

    fn fail(&mut self, error: anyhow::Error) {
        self.failure.get_or_insert(error.context(write_error(&self.path)).into());
    }

    /// Writes a record. Returns false if that would exceed the size limit.
    fn write(&mut self, event: &str, source: Source, fields: Value, spare: u64) -> bool {
        let Some(file) = &mut self.file else { return true };
        let time = crate::text::now();
        let mut record = json!({"version": VERSION, "time": time, "event": event, "source": source});
        if let (Some(record), Value::Object(fields)) = (record.as_object_mut(), fields) {
            record.extend(fields.into_iter().filter(|(_, value)| !value.is_null()));
        }
        file.append(&record, self.limit, spare).unwrap_or_else(|error| {
            self.fail(error);
            true
        })
    }

    fn add(&mut self, event: &str, source: Source, fields: Value) {
        if self.failure.is_none() && !self.write(event, source, fields, RESERVE) {
            self.fail(anyhow!("it has reached its limit of {} MiB (see --audit-limit)", self.limit >> 20));
            self.limits_hit.push("audit-limit");
        }
    }

    fn text(&self, bytes: &[u8]) -> String {
        let mut text = self.redactor.text(bytes);
        text.truncate(text.floor_char_boundary(MAX_TEXT));
        text
    }

    fn describe_arguments<'a>(&self, arguments: impl Iterator<Item = &'a [u8]>, record: &mut Value) {
        let (mut shown, mut room) = (Vec::new(), MAX_TEXT);
        for mut argument in self.redactor.arguments(arguments) {
            let left = room.checked_sub(argument.len() + 1);
            argument.truncate(argument.floor_char_boundary(room));
            shown.push(argument);
            let Some(left) = left else {
                record["truncated"] = true.into();
                break;
            };
            room = left;
        }
        record["arguments"] = shown.into();
    }

    fn describe_process(&mut self, config: &ProcessConfig, record: &mut Value) {
        self.redactor.learn_environment(&config.environment);
        self.describe_arguments(config.arguments.iter().map(Vec::as_slice), record);
    }

    /// Records a process that a client starts.
    pub fn enter(&mut self, config: &ProcessConfig) {
        let mut record = json!({"uid": config.uid});
        self.describe_process(config, &mut record);
        self.add("enter", Source::Supervisor, record);
    }

    /// Records a save, or an attempt at one.
    pub fn save(&mut self, snapshot: Option<&str>, is_fork: bool, error: Option<&anyhow::Error>) {
        let error = error.map(|error| self.text(format!("{error:#}").as_bytes()));
        let record = json!({"snapshot": snapshot.map(|name| self.text(name.as_bytes())), "error": error});
        self.add(if is_fork { "fork" } else { "save" }, Source::Supervisor, record);
    }

    /// Records a new network filter, without its headers.
    pub fn filter(&mut self, filter: client::protocol::NetworkFilter) {
        self.add("filter", Source::Supervisor, json!({"filter": filter.without_headers()}));
    }

    pub fn audit_event(&mut self, audit_event: AuditEvent) {
        let AuditEvent::Exec { pid, uid, program, arguments } = audit_event else {
            return self.limit("pids", Source::Sentry);
        };
        let mut record = json!({"pid": pid, "uid": uid, "program": self.text(&program)});
        let arguments = arguments.strip_suffix(&[0]).unwrap_or(&arguments);
        self.describe_arguments(arguments.split(|byte| *byte == 0), &mut record);
        self.add("exec", Source::Sentry, record);
    }

    pub fn file(&mut self, gofer::Event { act, path, denied_by }: &gofer::Event) {
        let verdict = verdict(denied_by.is_none());
        let mut path = self.text(path);
        let mut record = json!({"act": act.name(), "path": path, "verdict": verdict, "rule": denied_by});
        self.add("file", Source::Gofer, record.clone());
        if self.failure.is_some() && denied_by.is_none() {
            while record["path"].to_string().len() > MAX_LAST_PATH {
                path.truncate(path.floor_char_boundary(path.len() * 7 / 8));
                (record["path"], record["truncated"]) = (path.as_str().into(), true.into());
            }
            self.write("file", Source::Gofer, record, EXIT_RESERVE);
        }
    }

    pub fn network(
        &mut self,
        NetworkEvent { act, name, address, is_allowed, rule }: NetworkEvent,
        source: Source,
    ) {
        let (event, transport) = match act {
            NetworkAction::Lookup => ("lookup", None),
            NetworkAction::Connect(transport) => ("connect", transport),
            NetworkAction::Accept => ("accept", None),
            NetworkAction::UseSecret => ("secret", None),
        };
        let transport = transport.map(|transport| match transport {
            Transport::Tcp => "tcp",
            Transport::Udp => "udp",
            Transport::Ping => "ping",
        });
        let record = json!({
            "name": name.map(|name| self.text(name.as_bytes())),
            "address": address,
            "transport": transport,
            "verdict": verdict(is_allowed),
            "rule": self.text(rule.as_bytes()),
        });
        self.add(event, source, record);
    }

    /// Records that a limit was reached, once for each limit. `key` is the limit's policy key.
    pub fn limit(&mut self, key: &'static str, source: Source) {
        if !self.limits_hit.contains(&key) {
            self.limits_hit.push(key);
            self.add("limit", source, json!({"limit": key}));
        }
    }

    /// Closes the log, unless it is closed.
    pub fn end(&mut self, reason: Ending, status: Option<u8>) {
        if self.limits_hit.contains(&"audit-limit") {
            self.write("limit", Source::Supervisor, json!({"limit": "audit-limit"}), 0);
        }
        let (reason, status) =
            if self.failure.is_some() { (Ending::Failed, Some(OWN_FAILURE)) } else { (reason, status) };
        // The supervisor knows that the run has ended, but a program's exit status comes from the Sentry.
        let source = if matches!(reason, Ending::Exited) { Source::Sentry } else { Source::Supervisor };
        self.write("exit", source, json!({"reason": reason, "status": status}), 0);
        if let Some(Err(error)) = self.file.take().map(LogFile::close) {
            self.fail(error);
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.end(Ending::Failed, None);
    }
}

/// The contents of those of `ENV_FILES` that are regular files in the workspace.
fn env_files(workspace: &Path) -> impl Iterator<Item = Vec<u8>> {
    ENV_FILES.iter().map(|name| workspace.join(name)).filter_map(|path| {
        path.symlink_metadata().ok().filter(|it| it.is_file())?;
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let (file, mut text) =
            (std::fs::File::options().read(true).custom_flags(flags).open(path).ok()?, Vec::new());
        file.take(MAX_ENV_FILE).read_to_end(&mut text).ok().map(|_| text)
    })
}

fn verdict(is_allowed: bool) -> &'static str {
    if is_allowed { "allowed" } else { "denied" }
}

fn write_error(path: &Path) -> String {
    format!("cannot write the audit log {}", path.display())
}
