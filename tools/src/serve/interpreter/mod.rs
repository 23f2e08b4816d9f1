//! The code interpreter: E2B's HTTP interface to Jupyter kernels in the guest. docs/use/templates.md describes it.
//!
//! The server is the kernels' client, so the guest needs no server of E2B's or Jupyter's. A connection lasts for one cell.
//! The modules are declared lowest first.

mod zmtp;

mod jupyter;
mod language;
mod output;

mod context;

mod execution;

use super::{Error, Result, Sandbox, ports};
use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use context::Context;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub const PORT: u16 = 49999;
const MAX_CELL: usize = 16 << 20;
/// Of a request that needs no token.
const MAX_OPEN_BODY: usize = 16 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct Cell {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

/// The router has checked the access token, but for `/contexts` and `/health`, to which the SDKs send none. Any other path
/// goes to the guest's own port.
pub async fn serve(sandbox: Arc<Sandbox>, request: Request) -> Response {
    let path = request.uri().path().to_owned();
    let reply = match (request.method(), &Vec::from_iter(path.split('/').skip(1))[..]) {
        (&Method::GET, ["health"]) => Ok(Json("OK").into_response()),
        (&Method::POST, ["execute"]) => execute(sandbox, request.into_body()).await,
        (&Method::GET, ["contexts"]) => list(sandbox).await,
        (&Method::POST, ["contexts"]) => create(sandbox, request.into_body()).await,
        (&Method::POST, ["contexts", id, "restart"]) => restart(sandbox, id).await,
        (&Method::DELETE, ["contexts", id]) => remove(sandbox, id).await,
        _ => Ok(ports::proxy(sandbox, PORT, request).await),
    };
    reply.into_response()
}

async fn parse<T: DeserializeOwned>(body: Body, limit: usize) -> Result<T> {
    let bytes = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, limit)).await;
    let bytes = bytes.map_err(|_| Error::new(StatusCode::REQUEST_TIMEOUT, "the body has stalled"))?;
    let bytes = bytes.map_err(|_| {
        Error::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a body has at most {limit} bytes"))
    })?;
    serde_json::from_slice(&bytes)
        .map_err(|error| Error::bad_request(format!("invalid body: {:.400}", error.to_string())))
}

async fn execute(sandbox: Arc<Sandbox>, body: Body) -> Result<Response> {
    let Cell { code, context_id, language, env_vars } = parse(body, MAX_CELL).await?;
    let context = match (context_id, language) {
        (Some(_), Some(_)) => return Err(Error::bad_request("give context_id or language, and not both")),
        (Some(id), None) => Context::find(&sandbox, id).await?,
        (None, language) => Context::default_for(&sandbox, language::normalize(language.as_deref())?).await?,
    };
    let body = execution::execute(sandbox, context, code, env_vars.unwrap_or_default()).await?;
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

async fn list(sandbox: Arc<Sandbox>) -> Result<Response> {
    Ok(Json(Vec::from_iter(Context::list(&sandbox).await?.iter().map(|it| it.to_json()))).into_response())
}

async fn create(sandbox: Arc<Sandbox>, body: Body) -> Result<Response> {
    let NewContext { language, cwd } = parse(body, MAX_OPEN_BODY).await?;
    let context = Context::create(&sandbox, language::normalize(language.as_deref())?, cwd).await?;
    Ok(Json(context.to_json()).into_response())
}

async fn restart(sandbox: Arc<Sandbox>, id: &str) -> Result<Response> {
    Context::find(&sandbox, id.into()).await?.restart(&sandbox).await.map(|()| Json(()).into_response())
}

async fn remove(sandbox: Arc<Sandbox>, id: &str) -> Result<Response> {
    Context::find(&sandbox, id.into()).await?.remove(&sandbox).await.map(|()| Json(()).into_response())
}
