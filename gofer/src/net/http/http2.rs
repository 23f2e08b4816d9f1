//! Relaying an HTTP/2 connection, stream by stream. Flow control and resets carry through.

use super::mask::blank_fields;
use super::message::{Fields, Request, Sink, Source, copy};
use super::{Editor, MAX_HEAD, prepare, reply, report_fault};
use bytes::Bytes;
use h2::client::SendRequest;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use parking_lot::Mutex;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;

const MAX_STREAMS: u32 = 256;
/// What a server may send ahead, on a stream and on a connection. A few streams that stall must not stop the rest.
const REPLY_WINDOWS: (u32, u32) = (1 << 20, 16 << 20);
/// The flow-control windows for the guest, which are smaller since its latency is low.
const REQUEST_WINDOWS: (u32, u32) = (64 << 10, 1 << 20);

/// h2 charges up to 256 bytes for each small frame that waits, and ends a connection that is over its budget. This
/// lets a stream fill its window with the smallest messages of gRPC.
fn frame_budget(stream_window: u32) -> usize {
    stream_window as usize / 4 * 256
}

fn fields_of(headers: &HeaderMap) -> Fields {
    Fields(headers.iter().map(|(name, value)| (name.as_str().into(), value.as_bytes().into())).collect())
}

fn headers_of(fields: Fields) -> io::Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in fields.0 {
        let name = HeaderName::try_from(name).map_err(io::Error::other)?;
        let value = HeaderValue::try_from(value).map_err(io::Error::other)?;
        headers.try_append(name, value).map_err(io::Error::other)?;
    }
    Ok(headers)
}

fn response(status: StatusCode, headers: Fields) -> io::Result<Response<()>> {
    let mut response = Response::new(());
    (*response.status_mut(), *response.headers_mut()) = (status, headers_of(headers)?);
    Ok(response)
}

/// The RST_STREAM code that one side gets when the other has failed.
fn reason_of(error: &io::Error) -> Reason {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<h2::Error>()) {
        // The server never looked at the request, so it may be sent again.
        Some(error) if error.is_go_away() && error.reason() == Some(Reason::NO_ERROR) => {
            Reason::REFUSED_STREAM
        }
        error => error.and_then(h2::Error::reason).unwrap_or(Reason::INTERNAL_ERROR),
    }
}

/// A server that has answered in full may stop the rest of the request with a reset that is no error.
fn unless_finished<T>(outcome: Result<Option<T>, h2::Error>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.is_reset() && error.reason() == Some(Reason::NO_ERROR) => Ok(None),
        outcome => outcome.map_err(io::Error::other),
    }
}

impl Source for RecvStream {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let Some(piece) = unless_finished(self.data().await.transpose())? else { return Ok(None) };
        self.flow_control().release_capacity(piece.len()).map_err(io::Error::other)?;
        Ok(Some(piece))
    }

    async fn trailers(&mut self) -> io::Result<Fields> {
        Ok(unless_finished(RecvStream::trailers(self).await)?.as_ref().map(fields_of).unwrap_or_default())
    }
}

/// A message that is being sent. A request's head has gone already. It is shared with what watches for a reset.
struct Outgoing {
    head: Option<SendResponse<Bytes>>,
    status: StatusCode,
    body: Option<SendStream<Bytes>>,
}

impl Sink for &Mutex<Outgoing> {
    async fn begin(&mut self, headers: Fields) -> io::Result<()> {
        self.lock().respond(headers, false)
    }

    async fn write(&mut self, mut data: Bytes) -> io::Result<()> {
        while !data.is_empty() {
            poll_fn(|context| {
                let mut outgoing = self.lock();
                let body = outgoing.body.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
                body.reserve_capacity(data.len());
                while body.capacity() == 0 {
                    let room = std::task::ready!(body.poll_capacity(context));
                    room.ok_or(io::ErrorKind::BrokenPipe)?.map_err(io::Error::other)?;
                }
                let piece = data.split_to(data.len().min(body.capacity()));
                body.send_data(piece, false).map_err(io::Error::other).into()
            })
            .await?;
        }
        Ok(())
    }

    async fn end(&mut self, trailers: Fields) -> io::Result<()> {
        let mut outgoing = self.lock();
        let body = outgoing.body.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let sent = match trailers.0.is_empty() {
            true => body.send_data(Bytes::new(), true),
            false => body.send_trailers(headers_of(trailers)?),
        };
        sent.map_err(io::Error::other)
    }
}

impl Outgoing {
    fn respond(&mut self, headers: Fields, is_whole: bool) -> io::Result<()> {
        let (response, head) =
            (response(self.status, headers)?, self.head.as_mut().ok_or(io::ErrorKind::BrokenPipe)?);
        if self.status.is_informational() {
            return head.send_informational(response).map_err(io::Error::other);
        }
        self.body = Some(head.send_response(response, is_whole).map_err(io::Error::other)?);
        Ok(())
    }

    fn poll_reset(&mut self, context: &mut std::task::Context<'_>) -> std::task::Poll<Reason> {
        match (&mut self.body, &mut self.head) {
            (Some(body), _) => body.poll_reset(context),
            (None, Some(head)) => head.poll_reset(context),
            (None, None) => std::task::Poll::Pending,
        }
        .map(|reason| reason.unwrap_or(Reason::CANCEL))
    }

    fn reset(&mut self, reason: Reason) {
        match (&mut self.body, &mut self.head) {
            (Some(body), _) => body.send_reset(reason),
            (None, head) => head.iter_mut().for_each(|head| head.send_reset(reason)),
        }
    }
}

pub async fn relay(
    client: impl AsyncRead + AsyncWrite + Unpin,
    server: impl AsyncRead + AsyncWrite + Unpin,
    editor: Arc<dyn Editor>,
) -> Result<(), h2::Error> {
    let (sender, upstream) = h2::client::Builder::new()
        .enable_push(false)
        .initial_window_size(REPLY_WINDOWS.0)
        .initial_connection_window_size(REPLY_WINDOWS.1)
        .data_frame_budget(frame_budget(REPLY_WINDOWS.0))
        .max_header_list_size(MAX_HEAD as u32)
        .handshake(server)
        .await?;
    let mut downstream = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_window_size(REQUEST_WINDOWS.0)
        .initial_connection_window_size(REQUEST_WINDOWS.1)
        .data_frame_budget(frame_budget(REQUEST_WINDOWS.0))
        .max_header_list_size(MAX_HEAD as u32)
        .handshake(client)
        .await?;
    // Dropping the set aborts the streams' tasks.
    let mut streams = JoinSet::new();
    let (mut upstream, mut is_server_gone) = (pin!(upstream), false);
    loop {
        tokio::select! {
            accepted = downstream.accept() => {
                let Some((request, answer)) = accepted.transpose()? else { return Ok(()) };
                streams.spawn(pass_stream(request, answer, sender.clone(), editor.clone()));
            }
            _ = &mut upstream, if !is_server_gone => {
                is_server_gone = true;
                downstream.graceful_shutdown();
            }
            // A server that has said GOAWAY refuses every new stream.
            Some(ended) = streams.join_next() => if matches!(ended, Ok(Some(Reason::REFUSED_STREAM))) {
                downstream.graceful_shutdown();
            },
        }
    }
}

/// Why the client's stream was reset, if it was.
async fn pass_stream(
    request: http::Request<RecvStream>,
    answer: SendResponse<Bytes>,
    sender: SendRequest<Bytes>,
    editor: Arc<dyn Editor>,
) -> Option<Reason> {
    let client = Mutex::new(Outgoing { head: Some(answer), status: StatusCode::OK, body: None });
    let error = tokio::select! {
        outcome = exchange(request, &client, sender, &*editor) => outcome.err()?,
        // To drop the server's stream cancels it.
        _ = poll_fn(|context| client.lock().poll_reset(context)) => return None,
    };
    report_fault(&error, &*editor);
    client.lock().reset(reason_of(&error));
    Some(reason_of(&error))
}

async fn exchange(
    request: http::Request<RecvStream>,
    mut client: &Mutex<Outgoing>,
    sender: SendRequest<Bytes>,
    editor: &dyn Editor,
) -> io::Result<()> {
    let (mut head, mut upload) = request.into_parts();
    let (method, target) = (head.method.to_string(), head.uri.to_string());
    let mut request = Request { method, target, fields: fields_of(&head.headers) };
    let secrets = match prepare(editor, &mut request) {
        Ok(secrets) => secrets,
        Err(denial) => {
            editor.report_error(denial.reason);
            client.lock().status = denial.status;
            client.begin(Fields::default()).await?;
            client.write(denial.body().into()).await?;
            return client.end(Fields::default()).await;
        }
    };
    head.headers = headers_of(request.fields)?;
    // In an HPACK table that the guest's own values share, a secret would show in the size of a request.
    let has_secret = |value: &HeaderValue| super::mask::blank(&mut value.as_bytes().to_vec(), &secrets);
    head.headers.values_mut().for_each(|value| value.set_sensitive(has_secret(value)));
    let is_whole = upload.is_end_stream();
    let sending = async { sender.ready().await?.send_request(http::Request::from_parts(head, ()), is_whole) };
    let (mut answer, body) =
        sending.await.map_err(|_| io::Error::other(h2::Error::from(Reason::REFUSED_STREAM)))?;
    let server = Mutex::new(Outgoing { head: None, status: StatusCode::OK, body: Some(body) });
    let upward = async {
        // If this fails, so does one of the two streams, or the server has answered early.
        if !is_whole {
            let _ = copy(&mut upload, &mut &server).await;
        }
        std::future::pending().await
    };
    let downward = async {
        let send_head = |status, headers: &HeaderMap| {
            let (mut client, mut headers) = (client.lock(), fields_of(headers));
            blank_fields(&mut headers, &secrets);
            client.status = status;
            client.respond(headers, true)
        };
        while let Some(interim) = poll_fn(|context| answer.poll_informational(context)).await {
            let interim = interim.map_err(io::Error::other)?;
            send_head(interim.status(), interim.headers())?;
        }
        let (head, mut body) = answer.await.map_err(io::Error::other)?.into_parts();
        // gRPC tells an error by headers that end the stream.
        if body.is_end_stream() {
            return send_head(head.status, &head.headers);
        }
        client.lock().status = head.status;
        reply::pass(fields_of(&head.headers), &mut body, &mut { client }, &secrets).await
    };
    tokio::select! {
        outcome = downward => outcome,
        never = upward => never,
    }
}
