//! Runs one cell, and streams its output.

use super::context::Context;
use super::jupyter::Connection;
use super::language;
use super::output::{self, Output};
use crate::serve::{Error, Result, Sandbox};
use axum::body::Body;
use bytes::Bytes;
use serde_json::json;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
/// A kernel ignores a signal that comes before the cell has begun, so it is repeated.
const INTERRUPT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERRUPTS: usize = 5;

struct Execution {
    sandbox: Arc<Sandbox>,
    context: Arc<Context>,
    connection: Connection,
    lines: mpsc::Sender<Result<Bytes>>,
}

/// The body's lines are the cell's output. The cell is interrupted if the body is dropped.
pub async fn execute(
    sandbox: Arc<Sandbox>,
    context: Arc<Context>,
    code: String,
    variables: BTreeMap<String, String>,
) -> Result<Body> {
    let [before, after] = language::set_variables(&context.description.language, &variables)?;
    let (turn, connection) = context.connect(&sandbox).await?;
    let (lines, mut receiver) = mpsc::channel(1);
    let mut execution = Execution { sandbox, context, connection, lines };
    tokio::spawn(async move {
        if let Err(error) = execution.run(&before, &code, &after).await {
            let last = execution.explain(error).await;
            let _ = execution.lines.send(last).await;
        }
        drop(turn);
    });
    Ok(Body::from_stream(futures_util::stream::poll_fn(move |context| receiver.poll_recv(context))))
}

impl Execution {
    async fn run(&mut self, before: &str, code: &str, after: &str) -> io::Result<()> {
        tokio::select! {
            subscribed = self.connection.wait_until_subscribed() => subscribed?,
            () = self.lines.closed() => return Ok(()),
        }
        if !before.is_empty() {
            self.connection.execute(before, true).await?;
        }
        let id = self.connection.execute(code, false).await?;
        // It is queued now, so that it runs whatever becomes of this connection.
        if !after.is_empty() {
            self.connection.execute(after, true).await?;
        }
        let lines = self.lines.clone();
        tokio::select! {
            biased;
            relayed = self.relay(&id) => return relayed,
            () = lines.closed() => {}
        }
        for _ in 0..MAX_INTERRUPTS {
            self.context.signal(&self.sandbox, libc::SIGINT).await.map_err(io::Error::other)?;
            if timeout(INTERRUPT_INTERVAL, self.relay(&id)).await.is_ok() {
                break;
            }
        }
        Ok(())
    }

    /// Returns when the cell has ended. Once the client has gone, the lines are discarded.
    async fn relay(&mut self, id: &str) -> io::Result<()> {
        let (mut has_replied, mut quiet_at) = (false, Instant::now() + KEEPALIVE_INTERVAL);
        loop {
            let line = tokio::select! {
                message = self.connection.receive() => {
                    let Some(message) = Some(message?).filter(|message| message.parent == id) else { continue };
                    has_replied |= message.kind == "execute_reply";
                    match output::of(&message)? {
                        Output::Line(line) => line,
                        Output::Idle => return Ok(()),
                        Output::Other => continue,
                    }
                }
                () = sleep_until(quiet_at) => match has_replied {
                    // A kernel drops what it publishes while a thousand messages wait for a slow client.
                    true => return Err(io::Error::new(ErrorKind::InvalidData, "the kernel has dropped output")),
                    false => output::line(&json!({"type": "keepalive"})),
                },
            };
            tokio::select! {
                _ = self.lines.send(Ok(line)) => quiet_at = Instant::now() + KEEPALIVE_INTERVAL,
                () = self.sandbox.ended() => return Err(ErrorKind::UnexpectedEof.into()),
            }
        }
    }

    /// The last line. If the sandbox has gone it is an error, which cuts the connection, as the SDKs expect.
    async fn explain(&self, error: io::Error) -> Result<Bytes> {
        self.context.signal(&self.sandbox, libc::SIGINT).await.map_err(|_| Error::sandbox_gone())?;
        Ok(match error.kind() {
            ErrorKind::InvalidData => output::error("UnexpectedEndOfExecution", &error.to_string(), ""),
            _ => output::error(
                "ContextRestarting",
                "the kernel has ended, so the next cell runs in a new one",
                "",
            ),
        })
    }
}
