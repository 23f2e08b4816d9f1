//! Decides who answers a request, and checks its credentials.

use super::{Error, Result, Server, api, envd, interpreter, ports, templates, tokens};
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use std::sync::Arc;

pub fn new(server: Arc<Server>) -> Router {
    let control =
        api::routes().merge(templates::routes()).layer(from_fn_with_state(server.clone(), check_key));
    control
        .merge(templates::public_routes())
        .layer(from_fn_with_state(server.clone(), route))
        .with_state(server)
}

fn header<'a>(request: &'a Request, name: &str) -> &'a str {
    request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

async fn check_key(State(server): State<Arc<Server>>, request: Request, next: Next) -> Result<Response> {
    match tokens::is_equal(header(&request, "x-api-key"), &server.settings.key) {
        true => Ok(next.run(request).await),
        false => Err(Error::unauthorized("the API key is missing or wrong")),
    }
}

async fn route(State(server): State<Arc<Server>>, request: Request, next: Next) -> Result<Response> {
    if let Some(signature) = envd::Signature::of(&request) {
        let found = server.sandboxes.lock().values().find(|(_, token)| signature.is_by(token)).cloned();
        let (sandbox, _) = found.ok_or(Error::unauthorized("invalid signature"))?;
        signature.check_expiration()?;
        return Ok(envd::serve(sandbox, request).await);
    }
    let id = header(&request, "e2b-sandbox-id");
    if id.is_empty() {
        return Ok(next.run(request).await);
    }
    let (sandbox, token) = server.sandboxes.lock().get(id).cloned().ok_or_else(Error::sandbox_gone)?;
    let is_allowed =
        tokens::is_equal(header(&request, "x-access-token"), &token) || request.uri().path() == "/health";
    Ok(match header(&request, "e2b-sandbox-port").parse().unwrap_or(envd::PORT) {
        envd::PORT if !is_allowed => return Err(Error::unauthorized("the access token is missing or wrong")),
        envd::PORT => envd::serve(sandbox, request).await,
        interpreter::PORT => interpreter::serve(sandbox, request).await,
        port => ports::proxy(sandbox, port, request).await,
    })
}
