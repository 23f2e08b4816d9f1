//! Decides who answers a request, and checks its credentials.

use super::ceiling::Size;
use super::lifecycle::Lifecycle;
use super::record::Record;
use super::replicas::{Forwarded, Replicas};
use super::signature::Signature;
use super::target::{ID_HEADER, KEY_HEADER, PORT_HEADER, Target, has_key, text};
use super::{
    Error, Result, Sandbox, Server, api, blocking, envd, interpreter, logging, ports, templates, tokens,
};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::FutureExt;
use serde_json::json;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::watch;
use tower::ServiceExt;

const ACCESS_HEADER: &str = "x-access-token";
const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

/// The least that a sandbox runs for when traffic has resumed it.
const RESUMED_TIMEOUT: Duration = Duration::from_secs(300);
const FINISH_TIMEOUT: Duration = Duration::from_secs(10);
const WRITE_TIME: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Router {
    server: Arc<Server>,
    control: axum::Router,
    /// It has a receiver for each request whose reply has not begun.
    open: watch::Sender<()>,
    /// Without them, every request is answered here.
    replicas: Option<Arc<Replicas>>,
}

async fn check_key(State(server): State<Arc<Server>>, request: Request, next: Next) -> Result<Response> {
    match has_key(request.headers(), &server.settings.key) {
        true => Ok(next.run(request).await),
        false => Err(Error::unauthorized("the API key is missing or wrong")),
    }
}

/// A load balancer sends a replica that is stopping no more requests.
async fn health(State(server): State<Arc<Server>>) -> StatusCode {
    if server.sandboxes.is_stopping() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::NO_CONTENT }
}

/// The SDKs would take a 404 to mean that what they have named does not exist.
async fn unknown(method: Method, uri: Uri) -> Error {
    Error::not_implemented(&format!("{method} {:.200}", uri.path()))
}

/// axum's extractors refuse a request in plain text.
async fn as_json(response: Response) -> Response {
    let status = response.status();
    if !status.is_client_error()
        || !text(response.headers(), header::CONTENT_TYPE.as_str()).starts_with("text/")
    {
        return response;
    }
    let message = axum::body::to_bytes(response.into_body(), api::MAX_BODY).await.unwrap_or_default();
    Error::new(status, String::from_utf8_lossy(&message)).into_response()
}

impl Router {
    pub fn new(server: Arc<Server>) -> Self {
        let control = (api::routes().merge(templates::routes()))
            .fallback(unknown)
            .method_not_allowed_fallback(unknown)
            .layer(DefaultBodyLimit::max(api::MAX_BODY))
            .layer(from_fn_with_state(server.clone(), check_key))
            .route("/health", get(health))
            .merge(templates::public_routes())
            .layer(map_response(as_json));
        Self {
            control: control.with_state(server.clone()),
            server,
            open: watch::Sender::new(()),
            replicas: None,
        }
    }

    /// A router that sends each request to the replica that is to answer it.
    pub fn among(&self, replicas: Option<Arc<Replicas>>) -> Self {
        Self { replicas, ..self.clone() }
    }

    /// Waits for a moment at which every request has been answered, though not for long.
    pub async fn finish_requests(&self) {
        let _ = tokio::time::timeout(FINISH_TIMEOUT, self.open.closed()).await;
        // The last reply has yet to be written.
        tokio::time::sleep(WRITE_TIME).await;
    }

    pub async fn answer(self, request: Request) -> Response {
        let _open = self.open.subscribe();
        let (started, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());
        let mut target = None;
        let response = self.dispatch(request, &mut target).await.into_response();
        let target = response.extensions().get().cloned().or(target);
        let forwarded = response.extensions().get().map(|Forwarded(replica)| replica);
        let (status, port) = (response.status(), target.as_ref().map(|it: &Target| it.port));
        let service = match port {
            None => "control",
            Some(envd::PORT) => "envd",
            Some(interpreter::PORT) => "interpreter",
            Some(_) => "port",
        };
        // The replica that has answered it counts it by its service.
        self.server.counters.add_request(forwarded.map_or(service, |_| "forwarded"), status.as_u16());
        // A query may hold a credential, and so may the path of a guest's own server.
        let fields = json!({
            "service": service,
            "sandbox": target.map(|it| format!("{:.64}", it.id)),
            "port": port.filter(|_| service == "port"),
            "method": method.as_str(),
            "path": (service != "port").then(|| format!("{:.200}", uri.path())),
            "replica": forwarded,
            "status": status.as_u16(),
            "ms": started.elapsed().as_micros() as f64 / 1e3,
            "error": response.extensions().get::<Error>().map(|error| format!("{:.1000}", error.message)),
        });
        let has_failed = status == StatusCode::INTERNAL_SERVER_ERROR && service != "port";
        logging::write(if has_failed { "error" } else { "info" }, "request", fields);
        response
    }

    /// Sets `target`, unless the request is for the server itself.
    async fn dispatch(&self, request: Request, target: &mut Option<Target>) -> Result<Response> {
        *target = Target::of(request.headers(), &self.server.settings.domain)?;
        let target = target.as_ref();
        let Some(replicas) = &self.replicas else { return self.answer_here(request, target).await };
        let here = |request| {
            let (router, target) = (self.clone(), target.cloned());
            async move { router.answer_here(request, target.as_ref()).await.into_response() }.boxed()
        };
        replicas.route(request, target, &here).await
    }

    /// The reply to a signed URL has its `Target`, for the log.
    async fn answer_here(&self, mut request: Request, target: Option<&Target>) -> Result<Response> {
        let may_be_signed = target.is_none_or(|target| target.port == envd::PORT);
        if let Some(signature) = Signature::of(&request).filter(|_| may_be_signed) {
            let is_named = |id: &str| target.is_none_or(|target| target.id == id);
            let mut all = self.server.sandboxes.list().into_iter();
            let signer = all.find(|it| is_named(&it.id) && signature.is_by(&it.record().access_token));
            let signer = signer.ok_or(Error::unauthorized("invalid signature"))?;
            let target = axum::Extension(Target { id: signer.id.clone(), port: envd::PORT });
            let serve = async {
                signature.check_expiration()?;
                Result::<_>::Ok(envd::serve(run_of(signer, true).await?, request).await)
            };
            return Ok((target, serve.await).into_response());
        }
        let Some(Target { id, port }) = target else {
            return Ok(self.control.clone().oneshot(request).await.into_response());
        };
        let lifecycle = self.server.sandboxes.get(id).ok_or_else(Error::sandbox_gone)?;
        let has_access = check_tokens(&mut request, &lifecycle.record(), *port, &self.server.settings.key)?;
        let sandbox = run_of(lifecycle, has_access || *port != envd::PORT).await?;
        Ok(match *port {
            envd::PORT => envd::serve(sandbox, request).await,
            interpreter::PORT => interpreter::serve(sandbox, request).await,
            port => ports::proxy(sandbox, port, request).await,
        })
    }
}

/// Removes the server's own headers too. Returns whether the request had the access token.
fn check_tokens(request: &mut Request, record: &Record, port: u16, key: &str) -> Result<bool> {
    let path = request.uri().path();
    let has = |name, token| tokens::is_equal(text(request.headers(), name), token);
    let has_access = has(ACCESS_HEADER, &record.access_token);
    // The SDKs send no token with these.
    let needs_access = match port {
        envd::PORT => path != "/health",
        interpreter::PORT => !matches!(path.split('/').nth(1), Some("health" | "contexts")),
        _ => false,
    };
    if needs_access && !has_access {
        return Err(Error::unauthorized("the access token is missing or wrong"));
    }
    if port != envd::PORT && !record.is_public() && !has(TRAFFIC_HEADER, &record.traffic_token) {
        return Err(Error::forbidden("the traffic access token is missing or wrong"));
    }
    // A guest must not learn these. Its own server may use the same names for credentials of its own.
    let is_ours = [(ACCESS_HEADER, has_access), (KEY_HEADER, has(KEY_HEADER, key))];
    let own = is_ours.into_iter().filter_map(|(name, is_ours)| is_ours.then_some(name));
    own.chain([ID_HEADER, PORT_HEADER, TRAFFIC_HEADER])
        .for_each(|name| _ = request.headers_mut().remove(name));
    Ok(has_access)
}

async fn run_of(lifecycle: Arc<Lifecycle>, may_resume: bool) -> Result<Arc<Sandbox>> {
    if let Some(sandbox) = lifecycle.for_request() {
        return Ok(sandbox);
    }
    let record = lifecycle.record();
    let is_asked = may_resume && record.options.auto_resume;
    if !is_asked && record.time_left_after_eviction().is_none() {
        return Err(Error::sandbox_gone());
    }
    blocking(move || {
        let turn = lifecycle.turn().map_err(|_| Error::sandbox_gone())?;
        turn.resume_if_evicted()?;
        let record = turn.record();
        // Only a client that asks for it gets a sandbox without its processes.
        if is_asked && !record.reboots {
            turn.resume(record.options.timeout.max(RESUMED_TIMEOUT), true, Size::default())?;
        }
        lifecycle.for_request().ok_or_else(Error::sandbox_gone)
    })
    .await
}
