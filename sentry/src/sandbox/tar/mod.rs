//! Tar streams in and out of a sandbox's files.

mod extract;
mod mount;
mod pack;
mod stream;

pub use extract::{Extraction, ModeChange, extract};
pub use mount::{NewMount, mount};
pub use pack::{archive, changes};

use super::FileReply;
use crate::archive::Malformed;
use crate::prelude::*;

/// An errno alone would not say which of many files it is about.
pub struct Failure {
    errno: Errno,
    message: String,
}

type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    fn new(errno: Errno, path: &[u8], why: impl std::fmt::Display) -> Self {
        Self { errno, message: format!("{}: {why}", String::from_utf8_lossy(path)) }
    }

    fn at(path: &[u8]) -> impl Fn(Errno) -> Self {
        move |errno| Self::new(errno, path, errno)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self { errno, message: errno.to_string() }
    }
}

impl From<Malformed> for Failure {
    fn from(Malformed(why): Malformed) -> Self {
        Self { errno: EINVAL, message: why.into() }
    }
}

/// `outcome` has the length of the stream.
pub fn reply(outcome: Outcome<u64>) -> FileReply {
    outcome.map_or_else(
        |Failure { errno, message }| FileReply::Failed { errno: errno.raw(), message },
        FileReply::Copied,
    )
}
