//! The bodies of requests and replies, and the sockets to a Sentry behind them. Each holds a few chunks at most.

use crate::serve::{Error, Result, Sandbox, blocking};
use axum::body::{Body, BodyDataStream};
use axum::http::{HeaderMap, StatusCode, header};
use bytes::{Buf, Bytes};
use client::{EventStream, Pending};
use flate2::write::MultiGzDecoder;
use futures_util::{StreamExt, stream::Fuse};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

/// How long a client may leave a file's transfer standing. A pause waits for transfers.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(10);
const CHUNK_SIZE: usize = 64 << 10;

pub fn header_text(headers: &HeaderMap, name: impl header::AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// `Content-Type` without its parameters.
pub fn media_type(headers: &HeaderMap) -> String {
    header_text(headers, header::CONTENT_TYPE).split(';').next().unwrap_or_default().trim().to_lowercase()
}

pub fn unsupported_media(message: String) -> Error {
    Error::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message)
}

/// A request's body, with its `Content-Encoding` undone.
pub struct RequestBody {
    chunks: Fuse<BodyDataStream>,
    /// With the bytes that it has yet to take.
    gzip: Option<(MultiGzDecoder<Vec<u8>>, Bytes)>,
}

impl RequestBody {
    pub fn new(headers: &HeaderMap, body: Body) -> Result<Self> {
        let gzip = match header_text(headers, header::CONTENT_ENCODING) {
            "" | "identity" => None,
            "gzip" => Some((MultiGzDecoder::new(Vec::new()), Bytes::new())),
            other => return Err(unsupported_media(format!("the encoding {other:?} is not gzip"))),
        };
        Ok(Self { chunks: body.into_data_stream().fuse(), gzip })
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let broken =
            |error: &dyn std::fmt::Display| Error::bad_request(format!("cannot read the body: {error}"));
        loop {
            // A write decodes only as much as fits in the decoder's own buffer.
            if let Some((decoder, input)) = self.gzip.as_mut().filter(|(_, input)| !input.is_empty()) {
                input.advance(decoder.write(input).map_err(|error| broken(&error))?);
                tokio::task::yield_now().await;
            } else {
                let chunk = self.chunks.next().await.transpose().map_err(|error| broken(&error))?;
                match (chunk, &mut self.gzip) {
                    (chunk, None) => return Ok(chunk),
                    (Some(chunk), Some((_, input))) => *input = chunk,
                    (None, gzip) => {
                        let rest = gzip.take().map(|(decoder, _)| decoder.finish()).transpose();
                        return Ok(rest.map_err(|error| broken(&error))?.map(Bytes::from));
                    }
                }
            }
            if let Some((decoder, _)) = self.gzip.as_mut().filter(|it| !it.0.get_ref().is_empty()) {
                return Ok(Some(std::mem::take(decoder.get_mut()).into()));
            }
        }
    }

    /// Reads the rest, for a while. A client that is still sending would see a reset in place of the reply.
    pub async fn discard(mut self) {
        let read = async { while let Some(Ok(_)) = self.chunks.next().await {} };
        let _ = tokio::time::timeout(LINGER, read).await;
    }

    /// Like `next`, but a client that stalls is given up.
    pub async fn next_in_time(&mut self) -> Result<Option<Bytes>> {
        let late = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the body has stalled");
        tokio::time::timeout(IDLE_TIMEOUT, self.next()).await.map_err(late)?
    }
}

/// A body of what `produce` sends. That is dropped when the client goes. If it fails, or the sandbox ends, the connection is
/// cut, so that the client cannot take the body for whole.
pub fn reply<F>(sandbox: Arc<Sandbox>, produce: impl FnOnce(mpsc::Sender<Bytes>) -> F) -> Body
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let production = produce(sender.clone());
    let task = tokio::spawn(async move {
        tokio::select! {
            biased;
            outcome = production => outcome,
            () = sandbox.ended() => Err(Error::sandbox_gone()),
            () = sender.closed() => Ok(()),
        }
    });
    Body::from_stream(futures_util::stream::try_unfold((receiver, task), async |(mut receiver, task)| {
        match receiver.recv().await {
            Some(chunk) => Ok(Some((chunk, (receiver, task)))),
            None => task.await.unwrap_or_else(|_| Err(Error::sandbox_gone())).map(|()| None),
        }
    }))
}

/// The data of a client's `Download` or `Upload`, with no thread waiting for it.
pub struct Transfer {
    socket: UnixStream,
    reply: Arc<Pending<u64>>,
    copied: u64,
}

impl Transfer {
    pub fn new((socket, reply): (std::os::unix::net::UnixStream, Pending<u64>)) -> client::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UnixStream::from_std(socket)?, reply: reply.into(), copied: 0 })
    }

    /// `None` once all has come and the sandbox has confirmed that.
    pub async fn read(&mut self) -> client::Result<Option<Bytes>> {
        let mut chunk = Vec::with_capacity(CHUNK_SIZE);
        match self.socket.read_buf(&mut chunk).await {
            Ok(count @ 1..) => self.copied += count as u64,
            _ => return self.outcome().await.map(|()| None),
        }
        Ok(Some(chunk.into()))
    }

    pub async fn write(&mut self, bytes: &[u8]) -> client::Result<()> {
        self.copied += bytes.len() as u64;
        match self.socket.write_all(bytes).await {
            Ok(()) => Ok(()),
            // The sandbox has closed its end, and its reply says why.
            Err(_) => self.outcome().await,
        }
    }

    /// Ends what has been written, and waits until the sandbox has taken it all.
    pub async fn finish(mut self) -> client::Result<()> {
        // Whatever comes of these, the reply says.
        let _ = self.socket.shutdown().await;
        let _ = self.socket.read(&mut [0]).await;
        self.outcome().await
    }

    async fn outcome(&self) -> client::Result<()> {
        let reply = self.reply.clone();
        match blocking(move || reply.wait(Some(client::Client::DEFAULT_TIMEOUT))).await? {
            Some(count) if count == self.copied => Ok(()),
            _ => {
                Err(client::Error::new(client::ErrorKind::Failed, "the sandbox did not confirm the transfer"))
            }
        }
    }
}

/// An `EventStream` with no thread waiting for it.
pub struct Events<T> {
    pub stream: EventStream<T>,
    /// A copy of its socket, which tokio polls.
    readiness: UnixStream,
}

impl<T> Events<T> {
    pub fn new(stream: EventStream<T>) -> Result<Self> {
        stream.socket().set_nonblocking(true)?;
        Ok(Self { readiness: UnixStream::from_std(stream.socket().try_clone()?)?, stream })
    }

    pub async fn next(&mut self) -> Result<T> {
        let event = self.readiness.async_io(Interest::READABLE, || self.stream.read()).await;
        Ok(event.map_err(client::Error::from)?)
    }
}
