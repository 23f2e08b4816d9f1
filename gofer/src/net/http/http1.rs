//! Relaying an HTTP/1 connection. Requests and replies flow independently, so neither side is made to wait where it
//! would not for the other, and each sees the other's own framing, interim replies and trailers.

use super::framing::{Framing, Reader, Writer};
use super::mask::{blank, blank_fields};
use super::message::{Fields, Sink, copy};
use super::websocket::Frames;
use super::{Denial, Editor, Secrets, fault, prepare, reply, report_fault};
use http::StatusCode;
use std::io;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

/// How many requests may be ahead of their replies.
const MAX_PIPELINED: usize = 16;
const SUBPROTOCOL: &str = "Sec-WebSocket-Protocol";

/// What the reply to a request needs to know of it.
struct PendingRequest {
    secrets: Secrets,
    is_head: bool,
    minor_version: u8,
    upgrade: Option<Upgrade>,
}

struct Upgrade {
    /// Each subprotocol as the server was offered it, and as the client did. Some clients put their token there.
    subprotocols: Vec<(Vec<u8>, Vec<u8>)>,
    accepted: oneshot::Sender<()>,
}

/// After an error, the client must not take the end of the connection for that of a reply.
pub async fn relay(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    editor: &dyn Editor,
) -> io::Result<()> {
    let ((from_client, mut to_client), (from_server, mut to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    let (pending_sender, pending) = mpsc::channel(MAX_PIPELINED);
    let upward = async {
        // The server may have answered before it stopped reading.
        if let Err(error) =
            pass_requests(Reader::new(from_client), &mut to_server, pending_sender, editor).await
        {
            report_fault(&error, editor);
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = pass_replies(Reader::new(from_server), &mut to_client, pending, editor) => outcome,
        never = upward => never,
    };
    outcome.inspect_err(|error| report_fault(error, editor))?;
    to_client.shutdown().await
}

async fn pass_requests(
    mut client: Reader<impl AsyncRead + Unpin>,
    server: &mut (impl AsyncWrite + Unpin),
    pending_sender: mpsc::Sender<Result<PendingRequest, Denial>>,
    editor: &dyn Editor,
) -> io::Result<()> {
    let passing = async {
        while client.has_more().await? {
            let (mut request, minor_version) = client.request().await?;
            let framing = Framing::of_request(&request.fields, minor_version)?;
            // What follows any other upgrade could not be searched.
            if !request.fields.all("upgrade").all(|it| it.eq_ignore_ascii_case(b"websocket")) {
                request.fields.remove("upgrade");
            }
            let offers = |fields: &Fields| Vec::from_iter(fields.list(SUBPROTOCOL).map(Vec::from));
            let (own_offers, (accepted, acceptance)) = (offers(&request.fields), oneshot::channel());
            let verdict = prepare(editor, &mut request).map(|secrets| {
                let subprotocols = offers(&request.fields).into_iter().zip(own_offers).collect();
                let upgrade = request.fields.has("upgrade").then_some(Upgrade { subprotocols, accepted });
                PendingRequest { secrets, is_head: request.method == "HEAD", minor_version, upgrade }
            });
            let is_denied = verdict.is_err();
            if pending_sender.send(verdict).await.is_err() || is_denied {
                return std::future::pending().await;
            }
            let first_line = format!("{} {} HTTP/1.{minor_version}", request.method, request.target).into();
            let mut writer = Writer { stream: &mut *server, first_line, framing, may_chunk: false };
            writer.begin(request.fields).await?;
            copy(&mut client.body(framing), &mut writer).await?;
            if acceptance.await.is_ok() {
                writer.framing = Framing::Close;
                return copy(&mut client.body(Framing::Close), &mut writer).await;
            }
        }
        Ok(())
    };
    let outcome = passing.await;
    let _ = server.shutdown().await;
    outcome
}

async fn pass_replies(
    mut server: Reader<impl AsyncRead + Unpin>,
    client: &mut (impl AsyncWrite + Unpin),
    mut pending: mpsc::Receiver<Result<PendingRequest, Denial>>,
    editor: &dyn Editor,
) -> io::Result<()> {
    loop {
        let next = tokio::select! {
            biased;
            next = pending.recv() => next,
            // A server that sends data with no request pending is about to close.
            _ = server.has_more() => None,
        };
        let PendingRequest { secrets, is_head, minor_version, mut upgrade } = match next {
            Some(Ok(pending)) => pending,
            Some(Err(denial)) => return deny(client, denial, editor).await,
            None => return Ok(()),
        };
        loop {
            if !server.has_more().await? {
                return Ok(());
            }
            let mut head = server.reply().await?;
            if let Err(denial) = editor.admit(head.status) {
                return deny(client, denial, editor).await;
            }
            blank(&mut head.reason, &secrets);
            let start = format!("HTTP/1.{} {:03} ", head.minor_version, head.status);
            let (first_line, may_chunk) =
                ([start.as_bytes(), &head.reason].concat(), minor_version.min(head.minor_version) > 0);
            let mut writer = Writer { stream: &mut *client, first_line, framing: Framing::Close, may_chunk };
            if head.status == StatusCode::SWITCHING_PROTOCOLS {
                let upgrade = upgrade.take().ok_or_else(|| fault("the server switched protocols unasked"))?;
                return pass_messages(&mut server, writer, head.fields, upgrade, &secrets).await;
            }
            let is_interim = head.status < 200;
            if is_interim || is_head || matches!(head.status, 204 | 304) {
                blank_fields(&mut head.fields, &secrets);
                writer.begin(head.fields).await?;
                if is_interim { continue } else { break }
            }
            writer.framing = Framing::of_reply(&head.fields)?;
            if head.fields.has("transfer-encoding") {
                head.fields.remove("content-length");
            }
            reply::pass(head.fields, &mut server.body(writer.framing), &mut writer, &secrets).await?;
            if writer.framing == Framing::Close { return Ok(()) } else { break }
        }
    }
}

async fn pass_messages(
    server: &mut Reader<impl AsyncRead + Unpin>,
    mut client: Writer<'_, impl AsyncWrite + Unpin>,
    mut headers: Fields,
    Upgrade { subprotocols, accepted }: Upgrade,
    secrets: &Secrets,
) -> io::Result<()> {
    let chosen = subprotocols.into_iter().find(|(sent, _)| headers.all(SUBPROTOCOL).any(|it| it == sent));
    blank_fields(&mut headers, secrets);
    chosen.into_iter().for_each(|(_, own)| headers.set(SUBPROTOCOL, own));
    client.begin(headers).await?;
    let _ = accepted.send(());
    let mut frames = server.body(Framing::Close);
    if secrets.is_empty() {
        return copy(&mut frames, &mut client).await;
    }
    reply::filter(&mut frames, &mut client, &mut Frames::new(secrets), true).await
}

async fn deny(client: &mut (impl AsyncWrite + Unpin), denial: Denial, editor: &dyn Editor) -> io::Result<()> {
    editor.report_error(denial.reason);
    let (status, body) = (denial.status, denial.body());
    let answer =
        format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    client.write_all(answer.as_bytes()).await
}
