//! The Connect protocol over HTTP/1.1, with protobuf's JSON. An `Error`'s status stands for its code.

use super::body::{self, RequestBody, header_text};
use crate::serve::{Error, Result, Sandbox, blocking};
use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;

const UNARY: &str = "application/json";
const STREAM: &str = "application/connect+json";
const MAX_MESSAGE: usize = 8 << 20;
/// The flag of a stream's last envelope.
const END_STREAM: u8 = 2;
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

pub struct Call {
    context: Context,
    headers: HeaderMap,
    body: Body,
}

/// What a call has besides its messages.
#[derive(Clone)]
pub struct Context {
    pub sandbox: Arc<Sandbox>,
    pub user: Option<String>,
    pub timeout: Option<Duration>,
}

/// The messages of a client's stream.
pub struct Receiver {
    body: RequestBody,
    received: BytesMut,
}

/// The messages of the server's stream.
pub struct Sender {
    chunks: mpsc::Sender<Bytes>,
    keepalive: Duration,
}

/// The protocol's code for a status, and the status that goes with that code.
fn code(status: StatusCode) -> (&'static str, StatusCode) {
    match status.as_u16() {
        400 | 415 => ("invalid_argument", status),
        401 => ("unauthenticated", status),
        403 => ("permission_denied", status),
        404 => ("not_found", status),
        408 | 504 => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
        409 => ("already_exists", status),
        412 => ("failed_precondition", StatusCode::BAD_REQUEST),
        413 | 429 | 507 => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
        501 => ("unimplemented", status),
        502 | 503 => ("unavailable", status),
        _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
    }
}

fn describe(error: &Error) -> Value {
    json!({"code": code(error.status).0, "message": error.message})
}

/// The reply to a unary call that has failed.
pub fn failure(error: Error) -> Response {
    let mut response = (code(error.status).1, Json(describe(&error))).into_response();
    // For the log.
    response.extensions_mut().insert(error);
    response
}

pub fn deadline_exceeded() -> Error {
    Error::new(StatusCode::GATEWAY_TIMEOUT, "context deadline exceeded")
}

async fn within<T>(timeout: Option<Duration>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(timeout) = timeout else { return work.await };
    tokio::time::timeout(timeout, work).await.map_err(|_| deadline_exceeded())?
}

fn too_large() -> Error {
    Error::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a message may have at most {} MiB", MAX_MESSAGE >> 20))
}

fn parse<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    serde_json::from_slice(message).map_err(|error| Error::bad_request(format!("invalid message: {error}")))
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flags][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into()
}

fn last_envelope(outcome: Result<()>) -> Bytes {
    envelope(END_STREAM, &outcome.map_or_else(|error| json!({"error": describe(&error)}), |()| json!({})))
}

fn stream_response(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, STREAM)], body.into()).into_response()
}

impl Call {
    pub fn new(sandbox: Arc<Sandbox>, request: Request) -> Self {
        let (head, body) = request.into_parts();
        Self { context: Context { sandbox, user: None, timeout: None }, headers: head.headers, body }
    }

    /// Checks the headers.
    fn open(self, media_type: &str) -> Result<(Context, Receiver)> {
        let Self { mut context, headers, body } = self;
        if body::media_type(&headers) != media_type {
            return Err(body::unsupported_media(format!("this call takes only {media_type}")));
        }
        if let Some(encoded) = header_text(&headers, header::AUTHORIZATION).strip_prefix("Basic ") {
            let text = STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            let text = text.ok_or_else(|| Error::unauthorized("the user's name is not valid"))?;
            context.user = text.split(':').next().map(Into::into);
        }
        context.timeout = match header_text(&headers, "connect-timeout-ms") {
            "" | "0" => None,
            // The protocol allows ten digits.
            text => match text.parse() {
                Ok(count @ ..10_000_000_000) => Some(Duration::from_millis(count)),
                _ => return Err(Error::bad_request("Connect-Timeout-Ms is not valid")),
            },
        };
        Ok((context, Receiver { body: RequestBody::new(&headers, body)?, received: BytesMut::new() }))
    }

    pub async fn unary<Q: DeserializeOwned, R: Serialize, F: Future<Output = Result<R>>>(
        self,
        method: impl FnOnce(Context, Q) -> F,
    ) -> Response {
        let run = async {
            let (context, mut receiver) = self.open(UNARY)?;
            within(context.timeout, async {
                if receiver.fill(MAX_MESSAGE + 1).await? {
                    return Err(too_large());
                }
                let request = parse(&receiver.received)?;
                drop(receiver);
                method(context, request).await
            })
            .await
        };
        run.await.map_or_else(failure, |reply| Json(reply).into_response())
    }

    /// A unary call whose method blocks.
    pub async fn blocking<Q: DeserializeOwned + Send + 'static, R: Serialize + Send + 'static>(
        self,
        method: fn(&Context, Q) -> Result<R>,
    ) -> Response {
        self.unary(|context, request| blocking(move || method(&context, request))).await
    }

    pub async fn client_stream<F: Future<Output = Result<Value>>>(
        self,
        method: impl FnOnce(Context, Receiver) -> F,
    ) -> Response {
        let (context, receiver) = match self.open(STREAM) {
            Ok(opened) => opened,
            Err(error) => return failure(error),
        };
        stream_response(match within(context.timeout, method(context, receiver)).await {
            Ok(reply) => [envelope(0, &reply), last_envelope(Ok(()))].concat().into(),
            Err(error) => last_envelope(Err(error)),
        })
    }

    pub async fn server_stream<Q: DeserializeOwned, F: Future<Output = Result<()>> + Send + 'static>(
        self,
        method: impl FnOnce(Context, Q, Sender) -> F,
    ) -> Response {
        let seconds = header_text(&self.headers, "keepalive-ping-interval").parse::<u16>().ok();
        let keepalive =
            seconds.map_or(DEFAULT_KEEPALIVE, |seconds| Duration::from_secs(seconds.max(1).into()));
        let (context, receiver) = match self.open(STREAM) {
            Ok(opened) => opened,
            Err(error) => return failure(error),
        };
        let timeout = context.timeout;
        let request = match within(Some(body::IDLE_TIMEOUT), receiver.only()).await {
            Ok(request) => request,
            Err(error) => return stream_response(last_envelope(Err(error))),
        };
        stream_response(body::reply(context.sandbox.clone(), |chunks| {
            let run = method(context, request, Sender { chunks: chunks.clone(), keepalive });
            async move {
                match within(timeout, run).await {
                    // The SDKs take a stream that is cut as the cue to ask whether the sandbox is alive.
                    Err(error) if error.status == StatusCode::BAD_GATEWAY => Err(error),
                    outcome => chunks.send(last_envelope(outcome)).await.or(Ok(())),
                }
            }
        }))
    }
}

impl Receiver {
    /// False if the body ends before there are `length` bytes.
    async fn fill(&mut self, length: usize) -> Result<bool> {
        while self.received.len() < length {
            let Some(chunk) = self.body.next().await? else { return Ok(false) };
            self.received.extend_from_slice(&chunk);
        }
        Ok(true)
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let cut_short = || Error::bad_request("a message is cut short");
        if !self.fill(5).await? {
            return if self.received.is_empty() { Ok(None) } else { Err(cut_short()) };
        }
        let (flags, length) = (self.received.get_u8(), self.received.get_u32() as usize);
        if flags != 0 {
            return Err(Error::not_implemented("compressed messages"));
        }
        if length > MAX_MESSAGE {
            return Err(too_large());
        }
        self.fill(length).await?.then_some(()).ok_or_else(cut_short)?;
        parse(&self.received.split_to(length)).map(Some)
    }

    /// The one message of a body. It reads to the end, without which the connection could not be used again.
    async fn only<T: DeserializeOwned>(mut self) -> Result<T> {
        let message = self.next().await?;
        let has_more = self.fill(1).await?;
        message.filter(|_| !has_more).ok_or_else(|| Error::bad_request("this call takes one message"))
    }
}

impl Sender {
    /// It waits while the client is not reading.
    pub async fn send(&self, message: Value) {
        // If the client has gone, the call is about to be dropped.
        let _ = self.chunks.send(envelope(0, &message)).await;
    }

    /// Waits for `work`, and meanwhile sends `keepalive` as often as the client has asked.
    pub async fn keep_alive<T>(&self, keepalive: fn() -> Value, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(self.keepalive, &mut work).await {
                Ok(result) => return result,
                Err(_) => self.send(keepalive()).await,
            }
        }
    }
}
