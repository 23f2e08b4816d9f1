//! The code interpreter.

use super::{Sandbox, ports};
use axum::extract::Request;
use axum::response::Response;
use std::sync::Arc;

pub const PORT: u16 = 49999;

/// The router has checked the access token, but for `/contexts` and `/health`, to which the SDKs send none.
pub async fn serve(sandbox: Arc<Sandbox>, request: Request) -> Response {
    ports::proxy(sandbox, PORT, request).await
}
