//! The proxy to guests' ports.

use super::{Error, Sandbox};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use std::sync::Arc;

/// The router has removed its own headers. The request can be upgraded with `hyper::upgrade::on`.
pub async fn proxy(_sandbox: Arc<Sandbox>, _port: u16, _request: Request) -> Response {
    Error::not_implemented("guests' ports").into_response()
}
