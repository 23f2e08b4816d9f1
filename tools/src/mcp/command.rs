//! Runs a shell command, and gathers its output.

use super::output::{Output, Outputs, add_note};
use super::session::Session;
use crate::serve::blocking;
use anyhow::{Result, ensure};
use client::protocol::{ExitStatus, ProcessSpec, Stream};
use client::{Client, ErrorKind, Process, Streams};
use parking_lot::Mutex;
use rmcp::schemars::{self, JsonSchema};
use rustix::io::Errno;
use serde::Deserialize;
use std::io::PipeReader;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

const MAX_SECONDS: f64 = 3600.0;
const CHUNK_SIZE: usize = 64 << 10;
/// What a pipe can hold, with the host's default limit.
const MAX_PIPE_SIZE: usize = 1 << 20;
/// How many of the supervisor's messages go with one result.
const MAX_MESSAGES: usize = 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// A script for bash, or for sh if the sandbox has no bash.
    command: String,
    /// The absolute path of the directory to start in.
    cwd: Option<String>,
    /// After how many seconds the command is killed.
    #[serde(default = "default_timeout")]
    #[schemars(range(min = 0.001, max = MAX_SECONDS))]
    timeout: f64,
}

fn default_timeout() -> f64 {
    60.0
}

/// Standard output and standard error share the pipe.
fn start(client: &Client, run: &Run) -> client::Result<(Process, PipeReader)> {
    let start_with = |shell: &str| {
        let (mut streams, pipes) = Streams::pipes()?;
        streams.kinds = vec![Stream::Null, Stream::Descriptor, Stream::SameAs(1)];
        streams.fds = vec![streams.fds.swap_remove(1)];
        let cwd = run.cwd.as_ref().map(Into::into);
        let spec = ProcessSpec { cwd, ..ProcessSpec::new([shell, "-c", &run.command]) };
        Ok((client.exec(spec, streams)?, pipes.stdout))
    };
    start_with("bash").or_else(|error: client::Error| match error.kind {
        ErrorKind::CommandNotFound => start_with("/bin/sh"),
        _ => Err(error),
    })
}

/// Takes what the pipe has now, and says whether it still has a writer.
fn drain(pipe: &Receiver, buffer: &mut [u8], output: &mut Output) -> Result<bool> {
    let most = output.size() + MAX_PIPE_SIZE as u64;
    while output.size() <= most {
        // tokio may not have seen yet that it is readable.
        match rustix::io::read(pipe, &mut *buffer) {
            Ok(0) => return Ok(false),
            Err(Errno::AGAIN) => break,
            count => output.push(&buffer[..count?]),
        }
    }
    Ok(true)
}

/// Reads on, so that a process in the background neither blocks nor gets SIGPIPE.
async fn follow(mut pipe: Receiver, mut buffer: Vec<u8>, output: Weak<Mutex<Output>>) {
    while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
        output.upgrade().inspect(|output| output.lock().push(&buffer[..count]));
    }
}

/// Returns the text of the result, and whether the command has succeeded.
pub async fn run(
    session: Arc<Session>,
    outputs: &Outputs,
    run: Run,
    cancelled: impl Future<Output = ()>,
) -> Result<(String, bool)> {
    let seconds = run.timeout;
    ensure!(
        seconds > 0.0 && seconds <= MAX_SECONDS,
        "the timeout must be above 0, and at most {MAX_SECONDS} seconds"
    );
    let client = blocking({
        let session = session.clone();
        move || session.client()
    })
    .await;
    let (process, pipe) = blocking({
        let client = client.clone();
        move || start(&client, &run)
    })
    .await?;
    let (id, mut pipe) = (process.id, Receiver::from_owned_fd(pipe.into())?);
    let mut exit = pin!(blocking(move || process.wait()));
    let mut stop = pin!(tokio::time::timeout(Duration::from_secs_f64(seconds), cancelled));
    let (mut output, mut buffer) = (Output::default(), vec![0; CHUNK_SIZE]);
    let (mut is_open, mut is_stopped) = (true, false);
    let exit = loop {
        tokio::select! {
            exit = &mut exit => break exit,
            count = pipe.read(&mut buffer), if is_open => match count? {
                0 => is_open = false,
                count => output.push(&buffer[..count]),
            },
            _ = &mut stop, if !is_stopped => {
                is_stopped = true;
                let client = client.clone();
                // It may have just ended.
                let _ = blocking(move || client.signal_group(id, libc::SIGKILL)).await;
            }
        }
    }?;
    let mut text = if drain(&pipe, &mut buffer, &mut output)? && !is_stopped {
        let offset = output.size();
        let (mut text, id, output) = outputs.keep(output);
        tokio::spawn(follow(pipe, buffer, output));
        let how = format!("call read_output with id {id} and offset {offset}");
        add_note(&mut text, format_args!("a process runs on in the background: for its later output, {how}"));
        text
    } else {
        outputs.show(output)
    };
    let messages = blocking(move || session.take_messages()).await;
    for line in messages.iter().take(MAX_MESSAGES) {
        add_note(&mut text, format_args!("sandbox: {line:.500}"));
    }
    let status = match exit.status {
        ExitStatus::Exited(code) => format!("exit status {code}"),
        _ if exit.timed_out => "killed: the sandbox has reached its time limit".into(),
        _ if is_stopped => format!("killed after the timeout of {seconds} seconds"),
        ExitStatus::Signaled { signal, .. } => format!("killed by signal {signal}"),
    };
    add_note(&mut text, status);
    Ok((text, exit.status == ExitStatus::Exited(0)))
}
