//! The error that reaches the user: one line that names the cause, and an exit status.

use abi::errno::Errno;
use client::ErrorKind;
use serde::{Deserialize, Serialize};
use std::fmt;

pub const TIMED_OUT: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
pub const NOT_EXECUTABLE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub status: u8,
    pub message: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            let causes: Vec<_> = error.chain().map(describe).collect();
            let status = match error.downcast_ref().map(|error: &client::Error| error.kind) {
                Some(ErrorKind::CommandNotFound) => NOT_FOUND,
                Some(ErrorKind::NotExecutable) => NOT_EXECUTABLE,
                _ => OWN_FAILURE,
            };
            Self { status, message: causes.join(": ") }
        })
    }
}

/// The same error as the client protocol has it.
pub fn for_client(error: anyhow::Error) -> client::Error {
    error.downcast().unwrap_or_else(|error| {
        let Failure { status, message } = error.into();
        let kind = match status {
            NOT_FOUND => ErrorKind::CommandNotFound,
            NOT_EXECUTABLE => ErrorKind::NotExecutable,
            _ => ErrorKind::Failed,
        };
        client::Error::new(kind, message)
    })
}

/// Formats `std` and rustix errors in the same way, without "(os error N)".
fn describe(cause: &(dyn std::error::Error + 'static)) -> String {
    let number = cause.downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error);
    let number = number.or(cause.downcast_ref::<rustix::io::Errno>().map(|error| error.raw_os_error()));
    number.map_or_else(|| cause.to_string(), |number| Errno::from_raw(number).to_string())
}
