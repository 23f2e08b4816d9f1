//! Checking a log, and saying what is in it. Nothing in the file is trusted.

use super::{VERSION, chain};
use anyhow::{Result, ensure};
use serde_json::Value;
use std::collections::HashMap;
use std::io::{BufRead, Read};

/// How many lines a section has, and how many characters each, unless all are asked for.
const USUAL_LINES: usize = 40;
const USUAL_WIDTH: usize = 200;
const SECTIONS: [&str; 7] = [
    "Commands from outside",
    "Programs run",
    "Files changed",
    "Network",
    "Denied",
    "Limits hit",
    "Snapshots",
];

/// Distinct lines in the order of their first occurrence, each with its count.
#[derive(Default)]
struct Tally(HashMap<String, (usize, u64)>);

#[derive(Default)]
struct Run {
    start: Value,
    exit: Option<Value>,
    sections: [Tally; SECTIONS.len()],
}

#[derive(Default)]
pub struct Summary {
    runs: Vec<Run>,
    records: u64,
    last_hash: String,
    /// How the log was altered or cut short. What follows an alteration is not read.
    pub faults: Vec<String>,
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| if value.is_null() { String::new() } else { value.to_string() }, Into::into)
}

fn command_line(record: &Value) -> String {
    let quote = |argument: &Value| match text(argument) {
        odd if odd.is_empty() || odd.contains([' ', '"', '\'']) => format!("{odd:?}"),
        plain => plain,
    };
    let words = record["arguments"].as_array().into_iter().flatten().map(quote);
    words.chain(record.get("truncated").map(|_| "...".into())).collect::<Vec<_>>().join(" ")
}

impl Run {
    fn add(&mut self, record: &Value) {
        let field = |name: &str| text(&record[name]);
        let words = |names: &[&str]| {
            names.iter().map(|name| field(name)).filter(|it| !it.is_empty()).collect::<Vec<_>>().join(" ")
        };
        let target = || format!("{} ({})", words(&["event", "transport", "name", "address"]), field("rule"));
        let (section, line) = match (&*field("event"), record["verdict"] == "denied") {
            ("enter", _) => (0, command_line(record)),
            ("exec", _) => (1, format!("{}: {}", field("program"), command_line(record))),
            ("file", false) => (2, words(&["act", "path"])),
            ("file", true) => (4, format!("{} ({})", words(&["act", "path"]), field("rule"))),
            ("filter", _) => (3, words(&["event", "filter"])),
            ("limit", _) => (5, field("limit")),
            ("save" | "fork", _) => {
                let failure = record.get("error").map(|error| format!(" (failed: {})", text(error)));
                (6, words(&["event", "snapshot"]) + &failure.unwrap_or_default())
            }
            (_, false) => (3, target()),
            (_, true) => (4, target()),
        };
        let mark = if record["source"] == "sentry" { '*' } else { ' ' };
        let lines = &mut self.sections[section].0;
        let next = lines.len();
        lines.entry(format!("{mark} {line}")).or_insert((next, 0)).1 += 1;
    }

    fn describe(&self, is_whole: bool, lines: &mut Vec<String>) {
        let field = |name: &str| text(&self.start[name]);
        let policy = match field("policy_file") {
            none if none.is_empty() => format!("flags, whose grants have SHA-256 {}", field("grants_sha256")),
            file => format!("{file}, SHA-256 {}", field("policy_sha256")),
        };
        let end = self.exit.as_ref().map_or("not recorded".into(), |exit| {
            let status = exit.get("status").map(|status| format!(", status {status}")).unwrap_or_default();
            let mark = if exit["source"] == "sentry" { " *" } else { "" };
            format!("{}, {}{status}{mark}", text(&exit["time"]), text(&exit["reason"]))
        });
        let origin = self.start.get("restored_from").map(|origin| {
            let [snapshot, sandbox, created] =
                ["snapshot", "sandbox", "created"].map(|key| text(&origin[key]));
            format!("{} of {sandbox}, made {created}", if snapshot.is_empty() { "a fork" } else { &snapshot })
        });
        let facts = [
            ("Started", format!("{}, by cloison {}", field("time"), field("cloison"))),
            ("Task", field("task_id")),
            ("Name", field("name")),
            ("From", origin.unwrap_or_default()),
            ("Command", command_line(&self.start)),
            ("Workspace", field("workspace")),
            ("Commit", field("commit")),
            ("Policy", policy),
            ("Ended", end),
        ];
        lines.extend(
            facts.iter().filter(|it| !it.1.is_empty()).map(|(name, fact)| format!("{name:10} {fact}")),
        );
        let (most, width) = if is_whole { (usize::MAX, usize::MAX) } else { (USUAL_LINES, USUAL_WIDTH) };
        for (title, Tally(tally)) in SECTIONS.iter().zip(&self.sections).filter(|it| !it.1.0.is_empty()) {
            let mut entries: Vec<_> = tally.iter().collect();
            entries.sort_by_key(|(_, (order, _))| *order);
            lines.extend([String::new(), format!("{title}:")]);
            lines.extend(entries.iter().take(most).map(|(line, (_, count))| {
                let (shown, rest) = line.split_at(line.floor_char_boundary(width));
                let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
                format!("{shown}{}{times}", if rest.is_empty() { "" } else { "..." })
            }));
            if entries.len() > most {
                lines.push(format!("  and {} more, which --all shows", entries.len() - most));
            }
        }
        lines.push(String::new());
    }
}

impl Summary {
    pub fn read(mut log: impl BufRead) -> Result<Self> {
        let (mut summary, mut line) = (Self::default(), Vec::new());
        while log.by_ref().take(chain::MAX_LINE).read_until(b'\n', &mut line)? > 0 {
            let number = summary.records + 1;
            if !line.ends_with(b"\n") && log.fill_buf()?.is_empty() && summary.link(&line).is_none() {
                summary.faults.push(format!("it was cut short, within line {number}"));
                return Ok(summary);
            }
            // An editor or git may have changed how lines end, and nothing else.
            let bare = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii_end();
            let (record, hash) = (serde_json::from_slice(bare).unwrap_or(Value::Null), summary.link(bare));
            if let Some(version) = record["version"].as_u64().filter(|_| hash.is_some() || number == 1) {
                ensure!(version <= VERSION, "it has format {version}, and this cloison reads {VERSION}");
            }
            if hash.is_none() || !summary.take(record) {
                summary.faults.push(format!("it was altered: line {number} does not match its hash"));
                return Ok(summary);
            }
            (summary.records, summary.last_hash) = (number, hash.unwrap_or_default());
            line.clear();
        }
        if summary.runs.last().is_none_or(|run| run.exit.is_none()) {
            summary.faults.push("it was cut short, or is still being written: no exit is recorded".into());
        }
        Ok(summary)
    }

    /// The hash of a line, given without its line feed, if it continues the chain.
    fn link(&self, line: &[u8]) -> Option<String> {
        let line = [line, b"\n"].concat();
        let (body, claimed) = chain::split(&line)?;
        Some(crate::text::sha256(&[self.last_hash.as_bytes(), body])).filter(|hash| hash == claimed)
    }

    /// False if the record belongs to no run.
    fn take(&mut self, record: Value) -> bool {
        match (self.runs.last_mut().filter(|run| run.exit.is_none()), record["event"].as_str()) {
            (unfinished, Some("start")) => {
                let fault = format!("a run was cut short: no exit is recorded after line {}", self.records);
                self.faults.extend(unfinished.map(|_| fault));
                self.runs.push(Run { start: record, ..Run::default() });
            }
            (Some(run), Some("exit")) => run.exit = Some(record),
            (Some(run), Some(_)) => run.add(&record),
            _ => return false,
        }
        true
    }

    /// The lines to print. They may quote a guest, so escape them.
    pub fn lines(&self, is_whole: bool) -> Vec<String> {
        let mut lines = Vec::new();
        self.runs.iter().for_each(|run| run.describe(is_whole, &mut lines));
        lines.extend((!self.runs.is_empty()).then(|| "* Only the Sentry vouches for this.".into()));
        if self.faults.is_empty() {
            lines.push(format!("The log is whole: {} records, ending in {}", self.records, self.last_hash));
        }
        lines.extend(self.faults.iter().map(|fault| format!("The log is NOT whole: {fault}.")));
        lines
    }
}
