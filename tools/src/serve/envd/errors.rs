//! The statuses of errors about a guest's files.

use crate::serve::Error;
use axum::http::StatusCode;
use client::Bytes;

/// For an operation on `path`.
pub fn at(path: &Bytes) -> impl Fn(client::Error) -> Error {
    move |error| {
        let Some(errno) = error.errno else { return error.into() };
        let status = match errno {
            libc::ENOENT => StatusCode::NOT_FOUND,
            libc::EEXIST => StatusCode::CONFLICT,
            libc::EACCES | libc::EPERM | libc::EROFS => StatusCode::FORBIDDEN,
            libc::ENOSPC | libc::EDQUOT | libc::EFBIG => StatusCode::INSUFFICIENT_STORAGE,
            libc::ENOMEM | libc::EMFILE => StatusCode::TOO_MANY_REQUESTS,
            libc::EIO | libc::EOVERFLOW => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Error::new(status, format!("{path:?}: {error}"))
    }
}

pub fn exhausted(message: impl Into<String>) -> Error {
    Error::new(StatusCode::TOO_MANY_REQUESTS, message)
}
