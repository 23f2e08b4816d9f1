//! The error that a request is answered with: `{"code": 404, "message": "…"}`.

use crate::failure::Failure;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use client::ErrorKind;
use serde_json::{Value, json};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Error {
    pub status: StatusCode,
    pub message: String,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    /// For what the operator has not allowed.
    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// For what may work later.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn not_implemented(what: &str) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("cloison does not serve {what}"))
    }

    /// For a call into a sandbox that is dead, paused or unknown. The SDKs match on the status and the words.
    pub fn sandbox_gone() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "The sandbox was not found, or is paused")
    }

    /// For a control call.
    pub fn no_sandbox(id: &str) -> Self {
        Self::not_found(format!("the sandbox {id:.64} was not found"))
    }

    pub fn at_capacity(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("the server is at capacity: {cause}"))
    }

    pub fn to_json(&self) -> Value {
        json!({"code": self.status.as_u16(), "message": self.message})
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.to_json())).into_response();
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            // The request has waited for most of an SDK's timeout. A repeat would end in that, and hide the message.
            response.headers_mut().insert("should-retry", axum::http::HeaderValue::from_static("false"));
        }
        // For the log.
        response.extensions_mut().insert(self);
        response
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::internal(Failure::from(error).message))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<client::Error> for Error {
    fn from(error: client::Error) -> Self {
        match error.kind {
            ErrorKind::NotRunning => Self::sandbox_gone(),
            ErrorKind::InvalidRequest => Self::bad_request(error.message),
            ErrorKind::WrongState => Self::conflict(error.message),
            ErrorKind::TimedOut => Self::new(StatusCode::GATEWAY_TIMEOUT, error.message),
            _ => Self::internal(error.message),
        }
    }
}

/// Runs a call that blocks. It runs to its end even if the future is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        // A panic ends the process, so the runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}
