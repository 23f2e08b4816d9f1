//! Relays an HTTP reply with its secrets masked.
//!
//! A compressed body with no secret passes byte for byte. Only the whole body can show that, so it is buffered for a
//! while first. One that has a secret, or turns out to be a stream, is decoded and encoded again.

use super::coding::{Coding, Decoder, Encoder};
use super::grpc::Messages;
use super::mask::{Filter, Mask, blank_fields};
use super::message::{Fields, Sink, Source, copy};
use super::{Secrets, fault};
use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::io;
use std::time::Duration;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout, timeout_at};

/// How long the end of an unfinished line waits for the rest, and a compressed body of unknown length is buffered.
const PAUSE: Duration = Duration::from_millis(250);
/// How long a download is buffered. Some clients give up after five seconds of silence.
const BUFFER_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_HELD_BYTES: usize = 32 << 20;
/// The bytes that all `HeldBytes` together may have.
static BUFFER_BUDGET: Semaphore = Semaphore::const_new(4 * MAX_HELD_BYTES);
/// More than a block of zstd, of which a decoder shows nothing until it has all.
const UNSEARCHED: usize = 256 << 10;
/// Deflate is decoded as it comes, so this need only cover a block's tables and the start of a secret.
const UNSEARCHED_DEFLATE: usize = 8 << 10;
/// The fingerprints of the latest downloads that were aborted at a secret. The next attempt is
/// encoded again from its start.
static ABORTED_DOWNLOADS: Mutex<VecDeque<Vec<u8>>> = Mutex::new(VecDeque::new());
const MAX_ABORTED_DOWNLOADS: usize = 64;
/// The bytes that identify a body. They start after gzip's header, which has a timestamp.
const FINGERPRINT: std::ops::Range<usize> = 10..512;
/// How the media types of downloads start.
const FILE_TYPES: [&str; 8] = [
    "application/octet-stream",
    "binary/octet-stream",
    "application/gzip",
    "application/x-gzip",
    "application/x-tar",
    "application/x-gtar",
    "application/x-compressed",
    "application/zstd",
];
/// The headers that become wrong when a body is re-encoded.
const BODY_DEPENDENT_HEADERS: [&str; 5] =
    ["content-length", "content-md5", "digest", "content-digest", "repr-digest"];

/// Bytes of a reply that are held back until they have been searched for secrets.
#[derive(Default)]
pub struct HeldBytes {
    bytes: Vec<u8>,
    room: Option<SemaphorePermit<'static>>,
}

impl HeldBytes {
    /// Appends `piece` even if that exceeds the limit, and returns whether there is room for more.
    pub fn add(&mut self, piece: &[u8]) -> bool {
        self.bytes.extend_from_slice(piece);
        let Ok(mut room) = BUFFER_BUDGET.try_acquire_many(piece.len() as u32) else { return false };
        self.room.take().into_iter().for_each(|earlier| room.merge(earlier));
        self.room = Some(room);
        self.bytes.len() <= MAX_HELD_BYTES
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

/// A body whose start has been read already.
struct Replay<'a, S> {
    start: HeldBytes,
    given: usize,
    /// How `rest` ended, if it has.
    end: Option<io::Result<()>>,
    rest: &'a mut S,
}

impl<S: Source> Source for Replay<'_, S> {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        if let Some(piece) = self.start.bytes[self.given..].chunks(64 << 10).next() {
            self.given += piece.len();
            return Ok(Some(Bytes::copy_from_slice(piece)));
        }
        (self.start, self.given) = Default::default();
        match self.end.take() {
            Some(end) => end.map(|()| None),
            None => self.rest.next().await,
        }
    }

    async fn trailers(&mut self) -> io::Result<Fields> {
        self.rest.trailers().await
    }
}

/// Searches the decoded contents of a compressed body for secrets.
struct Search {
    decoder: Decoder,
    mask: Mask,
    /// The body does not match its declared coding, or is only a range of the coded data.
    is_undecodable: bool,
}

impl Search {
    fn new(codings: &[Coding], secrets: &Secrets) -> Self {
        Self { decoder: Decoder::new(codings), mask: Mask::new(secrets), is_undecodable: false }
    }

    /// Returns whether a secret has been found.
    async fn feed(&mut self, coded: &[u8]) -> io::Result<bool> {
        if !self.is_undecodable {
            self.decoder.push(coded);
        }
        while !self.is_undecodable && !self.mask.has_found {
            match self.decoder.pull() {
                Ok(Some(piece)) => drop(self.mask.pass(&piece)),
                Ok(None) => break,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => self.is_undecodable = true,
                Err(error) => return Err(error),
            }
            tokio::task::consume_budget().await;
        }
        Ok(self.mask.has_found)
    }
}

pub async fn pass(
    mut headers: Fields,
    source: &mut impl Source,
    sink: &mut impl Sink,
    secrets: &Secrets,
) -> io::Result<()> {
    if secrets.is_empty() {
        sink.begin(headers).await?;
        return copy(source, sink).await;
    }
    blank_fields(&mut headers, secrets);
    let codings = Coding::listed(&headers, &["content-encoding", "transfer-encoding"]);
    if !codings.is_empty() {
        pass_coded(headers, &codings, source, sink, secrets).await?;
    } else if let Some(mut messages) = Messages::new(&headers, secrets) {
        if !messages.codings.is_empty() {
            headers.remove("content-length");
        }
        sink.begin(headers).await?;
        filter(source, sink, &mut messages, true).await?;
    } else {
        let is_stream = !headers.has("content-length");
        sink.begin(headers).await?;
        filter(source, sink, &mut Mask::new(secrets), is_stream).await?;
    }
    let mut trailers = source.trailers().await?;
    blank_fields(&mut trailers, secrets);
    sink.end(trailers).await
}

/// `None` if the source pauses while something is held back.
async fn next_or_pause(source: &mut impl Source, is_holding: bool) -> Option<io::Result<Option<Bytes>>> {
    if is_holding { timeout(PAUSE, source.next()).await.ok() } else { Some(source.next().await) }
}

/// In a stream, nothing is held back through a pause.
pub async fn filter(
    source: &mut impl Source,
    sink: &mut impl Sink,
    filter: &mut dyn Filter,
    is_stream: bool,
) -> io::Result<()> {
    loop {
        match next_or_pause(source, is_stream && filter.is_holding()).await {
            Some(Ok(Some(piece))) => sink.write(filter.feed(&piece)?.into()).await?,
            None => sink.write(filter.flush().into()).await?,
            Some(end) => return sink.write(filter.flush().into()).await.and(end.map(drop)),
        }
    }
}

async fn pass_coded(
    mut headers: Fields,
    codings: &[Coding],
    source: &mut impl Source,
    sink: &mut impl Sink,
    secrets: &Secrets,
) -> io::Result<()> {
    // Such a body is likely to be a file, whose bytes someone will check.
    let is_stored = headers.has("content-length")
        || headers.has("content-range")
        || headers.starts_with("content-disposition", "attachment")
        || FILE_TYPES.iter().any(|kind| headers.starts_with("content-type", kind));
    let is_events = headers.starts_with("content-type", "text/event-stream");
    let deadline = Instant::now()
        + match (is_stored, is_events) {
            (true, _) => BUFFER_TIMEOUT,
            (false, false) => PAUSE,
            (false, true) => Duration::ZERO,
        };
    let mut body = Replay { start: HeldBytes::default(), given: 0, end: None, rest: source };
    let (mut search, mut is_found) = (Search::new(codings, secrets), false);
    while let Ok(next) = timeout_at(deadline, body.rest.next()).await {
        let Ok(Some(piece)) = next else {
            body.end = Some(next.map(drop));
            break;
        };
        let has_room = body.start.add(&piece);
        is_found = search.feed(&piece).await?
            || fingerprint_of(&body.start).is_some_and(|it| ABORTED_DOWNLOADS.lock().contains(&it));
        if is_found || !has_room || search.is_undecodable {
            break;
        }
    }
    let is_search_over = body.end.is_some() || search.is_undecodable;
    if is_found || !is_search_over && !is_stored {
        BODY_DEPENDENT_HEADERS.iter().for_each(|name| headers.remove(name));
        sink.begin(headers).await?;
        return reencode(&mut body, sink, Decoder::new(codings), Mask::new(secrets), !is_stored).await;
    }
    sink.begin(headers).await?;
    if is_search_over {
        return filter(&mut body, sink, &mut Mask::new(secrets), !is_stored).await;
    }
    let lag = if matches!(codings, [Coding::Gzip | Coding::Zlib]) { UNSEARCHED_DEFLATE } else { UNSEARCHED };
    let mark = fingerprint_of(&body.start);
    if pass_searching(&mut body, sink, Search::new(codings, secrets), Mask::new(secrets), lag).await? {
        return Ok(());
    }
    let mut marks = ABORTED_DOWNLOADS.lock();
    marks.extend(mark);
    if marks.len() > MAX_ABORTED_DOWNLOADS {
        marks.pop_front();
    }
    Err(fault(
        "a long compressed download holds the value, and was cut short; fetch it again to get it with the value blanked",
    ))
}

/// The fingerprint that identifies a body when it is downloaded again.
fn fingerprint_of(start: &HeldBytes) -> Option<Vec<u8>> {
    start.bytes.get(FINGERPRINT).map(Vec::from)
}

/// Passes the coded bytes as they are, which leaves no way to take a secret out. So the last `lag` of them wait.
/// Returns false if it has stopped at a secret.
async fn pass_searching(
    source: &mut impl Source,
    sink: &mut impl Sink,
    mut search: Search,
    mut mask: Mask,
    lag: usize,
) -> io::Result<bool> {
    let mut held = BytesMut::new();
    while let Some(piece) = source.next().await? {
        if search.feed(&piece).await? {
            return Ok(false);
        }
        held.extend_from_slice(&mask.pass(&piece));
        sink.write(held.split_to(held.len().saturating_sub(lag)).freeze()).await?;
    }
    held.extend_from_slice(&mask.flush());
    sink.write(held.freeze()).await.and(Ok(true))
}

fn describe_corruption(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::InvalidData { fault("a compressed reply is corrupt") } else { error }
}

async fn reencode(
    source: &mut impl Source,
    sink: &mut impl Sink,
    mut decoder: Decoder,
    mut mask: Mask,
    is_stream: bool,
) -> io::Result<()> {
    // The decoder knows the coding once it has given something.
    let mut encoder: Option<Encoder> = None;
    loop {
        let (clear, is_last) = match decoder.pull().map_err(describe_corruption)? {
            Some(piece) => (mask.pass(&piece), false),
            None => match next_or_pause(source, is_stream && mask.is_holding()).await.transpose()? {
                Some(Some(coded)) => {
                    decoder.push(&coded);
                    continue;
                }
                Some(None) => (mask.flush(), true),
                None => (mask.flush(), false),
            },
        };
        if is_last || !clear.is_empty() {
            // What the server left unfinished stays so.
            let is_whole = is_last && decoder.is_whole();
            let encoder = match &mut encoder {
                Some(encoder) => encoder,
                vacant => vacant.insert(decoder.encoder()?),
            };
            sink.write(encoder.encode(clear, is_whole)?.into()).await?;
        }
        if is_last {
            return Ok(());
        }
        tokio::task::consume_budget().await;
    }
}
