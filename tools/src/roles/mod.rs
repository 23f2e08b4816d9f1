//! The main functions of the processes that the supervisor starts.

pub mod gofer;
pub mod network;
pub mod sentry;

use crate::control::Report;
use crate::failure::Failure;
use std::os::fd::BorrowedFd;

/// Tells the supervisor why this process cannot go on, and returns its exit status.
fn report_failure(supervisor: BorrowedFd<'_>, error: anyhow::Error) -> u8 {
    let failure = Failure::from(error);
    let status = failure.status;
    // This fails only if the supervisor has exited, and then there is nobody to tell.
    let _ = ::gofer::wire::send(supervisor, &Report::Failed(failure), &[]);
    status
}
