//! Processes and files, as E2B's agent serves them.

mod signature;

pub use signature::Signature;

use super::{Error, Sandbox};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use std::sync::Arc;

pub const PORT: u16 = 49983;
/// The version of E2B's agent whose features are served.
pub const VERSION: &str = "0.6.4";

pub async fn serve(_sandbox: Arc<Sandbox>, request: Request) -> Response {
    match request.uri().path() {
        "/health" => StatusCode::NO_CONTENT.into_response(),
        path => Error::not_implemented(path).into_response(),
    }
}
