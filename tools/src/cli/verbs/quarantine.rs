//! `cloison quarantine`

use super::output::print;
use super::review::{DiffArguments, write_diff};
use crate::cli::Global;
use crate::container::Container;
use crate::text::{escape, escape_json};
use anyhow::{Context, Result, bail};
use client::protocol::QuarantineReport;
use serde_json::json;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cloison quarantine fix --to ~/incident")]
pub struct Arguments {
    /// The name of a sandbox, or the id of a container
    name: String,
    /// The directory for its process list, logs and changes, which is made if need be
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
}

pub fn run(global: &Global, Arguments { name, to }: Arguments) -> Result<u8> {
    let container = Container::open(&global.state_root(), &name)?;
    // The sandbox is frozen first, even if nothing can be saved.
    let report = container.connect()?.quarantine()?;
    let saved = save(&name, &report, &to);
    if let Some(failure) = report.isolation_error {
        container.destroy()?;
        saved?;
        bail!("{name} was saved and then killed, since it could not be stopped and cut off: {failure}");
    }
    saved.with_context(|| format!("{name} is frozen and cut off, but not saved"))?;
    let place = escape(&to.to_string_lossy());
    print(format_args!(
        "{name} is frozen, cut off and saved in {place}; `cloison delete --force {name}` ends it"
    ))
}

fn save(name: &str, report: &QuarantineReport, directory: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    made.with_context(|| format!("cannot make {}", directory.display()))?;
    // No file is replaced, and so no link is followed that a guest may have left.
    let write = |file: &str, fill: &dyn Fn(&mut File) -> Result<()>| {
        let path = directory.join(file);
        let attempt = || {
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
            fill(&mut file).and_then(|()| Ok(file.sync_all()?))
        };
        attempt().with_context(|| format!("cannot write {}", path.display()))
    };
    let write_lines = |file: &str, lines: &[String]| {
        write(file, &|file| lines.iter().try_for_each(|line| Ok(writeln!(file, "{}", escape(line))?)))
    };
    let processes = report.processes.iter().map(|it| {
        json!({"pid": it.pid, "parent": it.parent, "uid": it.uid, "host_pid": it.host_pid, "command": it.command})
    });
    let (time, processes) = (crate::text::now(), processes.collect::<Vec<_>>());
    let all = json!({"version": JSON_VERSION, "name": name, "time": time, "processes": processes});
    write("processes.json", &|file| Ok(writeln!(file, "{}", escape_json(&format!("{all:#}")))?))?;
    write_lines("messages.log", &report.messages)?;
    if let Some(changes) = &report.changes {
        write_lines("changes.txt", changes)?;
    }
    if let Some(log) = &report.audit_log {
        write("audit.jsonl", &|file| Ok(std::io::copy(&mut File::open(log.as_os_str())?, file).map(drop)?))?;
    }
    if report.has_review {
        crate::review::bypass_own_modes();
        write("changes.patch", &|file| write_diff(DiffArguments::patch_of(name)?, file, false))?;
    }
    Ok(())
}
