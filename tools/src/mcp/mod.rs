//! `cloison mcp`: one sandbox, as tools for a client of the Model Context Protocol. docs/use/mcp.md describes it.
//!
//! No tool has a say in the policy. The modules are declared lowest first.

/// Output that is too long for one reply.
mod output;

/// The sandbox and its snapshots.
mod session;

/// Runs commands.
mod command;

/// Reads, writes and lists files.
mod files;

/// The tools, as a client sees them.
mod tools;

use crate::launcher::Launcher;
use crate::policy::Policy;
use anyhow::{Context, Result};
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use session::Session;
use std::sync::Arc;
use tokio::signal::unix::{SignalKind, signal};
use tools::Tools;

/// Serves standard input and output until the input ends or a signal comes.
pub fn run(launcher: Launcher, policy: Policy) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let session = Arc::new(Session::start(launcher, policy)?);
    let outcome = runtime.block_on(serve(Tools::new(session.clone())));
    session.end();
    // A read of standard input cannot be cancelled.
    runtime.shutdown_background();
    outcome
}

async fn serve(tools: Tools) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let (mut interrupt, mut hangup) = (signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    let service = async {
        match tools.serve(rmcp::transport::stdio()).await {
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            service => {
                Ok(service.context("the client did not start a session")?.waiting().await.map(drop)?)
            }
        }
    };
    tokio::select! {
        outcome = service => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    }
}
