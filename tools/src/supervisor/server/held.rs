//! Translates a client's requests about held processes for the Sentry, and checks and translates the Sentry's replies.

use super::exec::{check_socket, config};
use super::files::os_error;
use super::invalid;
use crate::control::{HeldCommand, HeldReply};
use crate::failure::for_client;
use client::protocol::{HeldOperation, HeldProcess, Hold, WindowSize};
use client::{Error, ErrorKind, Result};
use sentry::config::ProcessConfig;
use serde_json::{Value, json};
use std::os::fd::OwnedFd;
use std::time::Duration;

/// Each costs the Sentry more than this much of `MAX_HELD_BYTES`, besides its label.
const MIN_COST: usize = 256;

fn size(WindowSize { rows, columns }: WindowSize) -> sentry::config::WindowSize {
    sentry::config::WindowSize { rows, columns }
}

/// `defaults` is how the sandbox's first process is configured.
pub fn start(hold: Hold, fds: &[OwnedFd], defaults: &ProcessConfig) -> Result<sentry::Hold> {
    check_socket(fds)?;
    let Hold { process, label, stdin, terminal, timeout_ms } = hold;
    let (terminal, timeout) = (terminal.map(size), timeout_ms.map(Duration::from_millis));
    Ok(sentry::Hold { config: config(process, defaults)?, label, has_input: stdin, terminal, timeout })
}

pub fn access(pid: i32, operation: HeldOperation, fds: &[OwnedFd]) -> Result<HeldCommand> {
    match operation {
        HeldOperation::Attach | HeldOperation::Input => check_socket(fds)?,
        _ if !fds.is_empty() => return Err(invalid("only attach and input take a descriptor")),
        _ => {}
    }
    let operation = match operation {
        HeldOperation::Attach => sentry::HeldOperation::Attach,
        HeldOperation::Input => sentry::HeldOperation::Input,
        HeldOperation::CloseInput => sentry::HeldOperation::CloseInput,
        HeldOperation::Resize(new) => sentry::HeldOperation::Resize(size(new)),
        HeldOperation::Signal(number) => sentry::HeldOperation::Signal(number),
    };
    Ok(HeldCommand::Access(pid, operation))
}

pub fn result(reply: HeldReply) -> Result<Value> {
    match reply {
        HeldReply::Started(pid) => pid.map(Value::from).map_err(|failure| for_client(failure.into())),
        HeldReply::List(all) => {
            // As JSON a reply takes many times its size, so a broken Sentry's must be no larger than a true one.
            if all.iter().map(|it| MIN_COST + it.1.len()).sum::<usize>() as u64 > sentry::MAX_HELD_BYTES {
                return Err(os_error(libc::EOVERFLOW));
            }
            Ok(json!(Vec::from_iter(all.into_iter().map(|(pid, label)| HeldProcess { pid, label }))))
        }
        HeldReply::Accessed(Err(libc::ESRCH)) => {
            Err(Error::new(ErrorKind::NoSuchProcess, "no held process has this pid"))
        }
        HeldReply::Accessed(count) => count.map(Value::from).map_err(os_error),
    }
}
