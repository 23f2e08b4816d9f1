//! What a sandbox costs on this host.

use super::probe::time_syscall;
use super::stage::{Extra, ProbeKind, Stage};
use anyhow::{Context, Result};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

const STARTS: usize = 9;
const NONE: [&str; 0] = [];

/// The proportional set size of a process and its descendants, in KiB.
fn memory_of(pid: u32) -> u64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let own =
        rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok());
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()).collect();
    own.unwrap_or(0) + children.split_whitespace().flat_map(str::parse).map(memory_of).sum::<u64>()
}

pub fn measure(stage: &Stage) -> Result<String> {
    stage.reset()?;
    let mut starts = Vec::new();
    for _ in 0..STARTS {
        let started = Instant::now();
        stage.probe(ProbeKind::Shell, "nothing", &NONE)?;
        starts.push(started.elapsed());
    }
    starts.sort();

    let mut idle = stage.command(Extra::default(), ProbeKind::Shell, "wait", &NONE);
    let mut idle = idle.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(idle.stdout.take().context("the probe has no output")?).lines();
    output.by_ref().map_while(Result::ok).find(|line| line == "waiting");
    let memory = memory_of(idle.id());
    let what = if stage.is_own() { "a sandbox" } else { "the command and its descendants," };
    idle.wait()?;

    let output = stage.probe(ProbeKind::Program, "time", &NONE)?;
    let inside: f64 = output.lines().next().unwrap_or_default().parse().context("the probe gave no time")?;
    Ok(format!(
        "start    {:.1} ms to run a shell, the median of {STARTS}\n\
         memory   {:.1} MiB for {what} with an idle shell\n\
         syscall  {inside:.2} µs, and {:.2} µs outside",
        starts[STARTS / 2].as_secs_f64() * 1e3,
        memory as f64 / 1024.0,
        time_syscall(),
    ))
}
