//! Runs a template's start command until it is ready, and saves the sandbox.

use crate::build::{Event, Sandbox, Settings};
use crate::policy::values::Name;
use crate::snapshot;
use anyhow::{Result, bail, ensure};
use client::protocol::{ExitStatus, ProcessSpec, Stream};
use client::{Process, Streams};
use std::io::{BufRead, BufReader, PipeReader, Read};
use std::time::{Duration, Instant};

const READY_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A longer line of output is split.
const MAX_LINE: u64 = 8192;

fn relay(settings: &Settings, output: PipeReader) {
    let (mut output, mut line) = (BufReader::new(output), Vec::new());
    while (&mut output).take(MAX_LINE).read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
        (settings.report)(Event::Output(String::from_utf8_lossy(&line).trim_end()));
        line.clear();
    }
}

/// It may end, as when it has started a daemon, but it must not fail.
fn check(start: Option<&Process>) -> Result<()> {
    match start.map(|start| start.wait_timeout(Duration::ZERO)).transpose()?.flatten().map(|exit| exit.status)
    {
        None | Some(ExitStatus::Exited(0)) => Ok(()),
        Some(status) => bail!("the start command exited with status {}", status.shell_code()),
    }
}

fn wait_until_ready(sandbox: &Sandbox, start: Option<&Process>, ready: ProcessSpec) -> Result<()> {
    let started = Instant::now();
    let mut attempt = sandbox.client.exec(ready.clone(), Streams::null())?;
    loop {
        let exit = attempt.wait_timeout(POLL_INTERVAL)?;
        check(start)?;
        if exit.is_some_and(|exit| exit.status == ExitStatus::Exited(0)) {
            return Ok(());
        }
        let seconds = READY_TIMEOUT.as_secs();
        ensure!(
            started.elapsed() < READY_TIMEOUT,
            "the ready command did not succeed within {seconds} seconds"
        );
        if exit.is_some() {
            std::thread::sleep(POLL_INTERVAL);
            attempt = sandbox.client.exec(ready.clone(), Streams::null())?;
        }
    }
}

/// The sandbox has ended when this returns.
pub fn start_and_save(
    settings: &Settings,
    sandbox: Sandbox,
    start: Option<ProcessSpec>,
    ready: ProcessSpec,
    name: &Name,
) -> Result<()> {
    let (mut streams, pipes) = Streams::pipes()?;
    streams.kinds = vec![Stream::Null, Stream::Descriptor, Stream::SameAs(1)];
    streams.fds = vec![streams.fds.swap_remove(1)];
    let start = start.map(|start| sandbox.client.exec(start, streams)).transpose()?;
    std::thread::scope(|scope| {
        scope.spawn(|| relay(settings, pipes.stdout));
        let saved = wait_until_ready(&sandbox, start.as_ref(), ready)
            .and_then(|()| snapshot::Store::open()?.save(&sandbox.client, name, true));
        // Its processes keep the output open.
        drop(sandbox);
        saved
    })
}
