//! Reading and writing the messages of HTTP/1.

use super::message::{Fields, Request, Sink, Source};
use super::{MAX_HEAD, fault};
use bytes::{Buf, Bytes, BytesMut};
use memchr::memmem;
use std::io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const PIECE: usize = 32 << 10;
const MALFORMED_REQUEST: &str = "a request is malformed, or its length is ambiguous";
const MALFORMED_REPLY: &str = "a reply is malformed";
const MALFORMED_CHUNK: &str = "a chunked body is malformed";

/// How the end of a body is marked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
    Close,
}

pub struct ReplyHead {
    pub minor_version: u8,
    pub status: u16,
    pub reason: Vec<u8>,
    pub fields: Fields,
}

fn fields_of(headers: &[httparse::Header<'_>]) -> Fields {
    Fields(headers.iter().map(|header| (header.name.into(), header.value.into())).collect())
}

fn room_for_fields(head: &[u8]) -> Vec<httparse::Header<'static>> {
    vec![httparse::EMPTY_HEADER; memchr::memchr_iter(b'\n', head).count()]
}

fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok().filter(|text| !text.starts_with('+'))?.parse().ok()
}

impl Framing {
    /// Refuses whatever two servers might frame differently.
    pub fn of_request(fields: &Fields, minor_version: u8) -> io::Result<Self> {
        let [codings, lengths] =
            ["transfer-encoding", "content-length"].map(|it| Vec::from_iter(fields.all(it)));
        match (&codings[..], &lengths[..]) {
            ([], []) => Some(Self::Length(0)),
            ([], [length]) => number(length).map(Self::Length),
            ([coding], []) if coding.eq_ignore_ascii_case(b"chunked") && minor_version > 0 => {
                Some(Self::Chunked)
            }
            _ => None,
        }
        .ok_or_else(|| fault(MALFORMED_REQUEST))
    }

    /// For a reply that may have a body.
    pub fn of_reply(fields: &Fields) -> io::Result<Self> {
        if let Some(coding) = fields.list("transfer-encoding").last() {
            return Ok(if coding.eq_ignore_ascii_case(b"chunked") { Self::Chunked } else { Self::Close });
        }
        let mut lengths = fields.list("content-length").map(number);
        match lengths.next() {
            None => Ok(Self::Close),
            Some(Some(length)) if lengths.all(|other| other == Some(length)) => Ok(Self::Length(length)),
            Some(_) => Err(fault(MALFORMED_REPLY)),
        }
    }
}

pub struct Reader<R> {
    stream: R,
    buffer: BytesMut,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(stream: R) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    /// Returns the stream, and the bytes that were read from it and not used.
    pub fn into_parts(self) -> (R, BytesMut) {
        (self.stream, self.buffer)
    }

    /// Reads more input. Returns false at the end of the stream.
    async fn fill(&mut self) -> io::Result<bool> {
        self.buffer.reserve(PIECE);
        match self.stream.read_buf(&mut self.buffer).await {
            // Many servers close without TLS's close_notify, and clients let them.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            count => Ok(count? > 0),
        }
    }

    /// Waits for the start of a message. False at the end.
    pub async fn has_more(&mut self) -> io::Result<bool> {
        loop {
            self.buffer.advance(self.buffer.iter().take_while(|byte| b"\r\n".contains(byte)).count());
            if !self.buffer.is_empty() || !self.fill().await? {
                return Ok(!self.buffer.is_empty());
            }
        }
    }

    async fn take(&mut self, find_end: impl Fn(&[u8]) -> Option<usize>) -> io::Result<BytesMut> {
        loop {
            if let Some(end) = find_end(&self.buffer) {
                return Ok(self.buffer.split_to(end));
            } else if self.buffer.len() > MAX_HEAD {
                return Err(fault("the head of a message is longer than 128 KiB"));
            } else if !self.fill().await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    async fn line(&mut self) -> io::Result<BytesMut> {
        self.take(|text| Some(memchr::memchr(b'\n', text)? + 1)).await
    }

    /// The lines up to an empty one.
    async fn section(&mut self) -> io::Result<BytesMut> {
        self.take(|text| {
            let ends = [&b"\n\r\n"[..], b"\n\n"].map(|end| match text.starts_with(&end[1..]) {
                true => Some(end.len() - 1),
                false => Some(memmem::find(text, end)? + end.len()),
            });
            ends.into_iter().flatten().min()
        })
        .await
    }

    /// Reads a request's head, and also returns its minor HTTP version.
    pub async fn request(&mut self) -> io::Result<(Request, u8)> {
        let head = self.section().await?;
        let mut fields = room_for_fields(&head);
        let mut parsed = httparse::Request::new(&mut fields);
        match (parsed.parse(&head), parsed.method, parsed.path, parsed.version) {
            (Ok(httparse::Status::Complete(_)), Some(method), Some(target), Some(version)) => Ok((
                Request { method: method.into(), target: target.into(), fields: fields_of(parsed.headers) },
                version,
            )),
            _ => Err(fault(MALFORMED_REQUEST)),
        }
    }

    pub async fn reply(&mut self) -> io::Result<ReplyHead> {
        let head = self.section().await?;
        let mut fields = room_for_fields(&head);
        let mut parsed = httparse::Response::new(&mut fields);
        let outcome = httparse::ParserConfig::default()
            .allow_multiple_spaces_in_response_status_delimiters(true)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .parse_response(&mut parsed, &head);
        match (outcome, parsed.version, parsed.code) {
            (Ok(httparse::Status::Complete(_)), Some(minor_version), Some(status)) => {
                let reason = parsed.reason.unwrap_or_default().into();
                Ok(ReplyHead { minor_version, status, reason, fields: fields_of(parsed.headers) })
            }
            _ => Err(fault(MALFORMED_REPLY)),
        }
    }

    pub fn body(&mut self, framing: Framing) -> Body<'_, R> {
        let state = match framing {
            Framing::Length(length) => BodyState::Data(length),
            Framing::Chunked => BodyState::ChunkSize,
            Framing::Close => BodyState::Data(u64::MAX),
        };
        Body { reader: self, framing, state }
    }
}

pub struct Body<'a, R> {
    reader: &'a mut Reader<R>,
    framing: Framing,
    state: BodyState,
}

#[derive(Clone, Copy)]
enum BodyState {
    ChunkSize,
    /// This many bytes are left of the body, or of the chunk.
    Data(u64),
    End,
}

impl<R: AsyncRead + Unpin> Source for Body<'_, R> {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            self.state = match self.state {
                BodyState::End => return Ok(None),
                BodyState::ChunkSize => {
                    let line = self.reader.line().await?;
                    match httparse::parse_chunk_size(&[line.trim_ascii_end(), b"\r\n"].concat()) {
                        Ok(httparse::Status::Complete((_, 0))) => BodyState::End,
                        Ok(httparse::Status::Complete((_, size))) => BodyState::Data(size),
                        _ => return Err(fault(MALFORMED_CHUNK)),
                    }
                }
                BodyState::Data(0) if self.framing != Framing::Chunked => BodyState::End,
                BodyState::Data(0) if self.reader.line().await?.trim_ascii().is_empty() => {
                    BodyState::ChunkSize
                }
                BodyState::Data(0) => return Err(fault(MALFORMED_CHUNK)),
                BodyState::Data(left) if !self.reader.buffer.is_empty() || self.reader.fill().await? => {
                    let count = self.reader.buffer.len().min(left as usize);
                    self.state = BodyState::Data(left - count as u64);
                    return Ok(Some(self.reader.buffer.split_to(count).freeze()));
                }
                BodyState::Data(_) if self.framing == Framing::Close => BodyState::End,
                BodyState::Data(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
            };
        }
    }

    async fn trailers(&mut self) -> io::Result<Fields> {
        if self.framing != Framing::Chunked {
            return Ok(Fields::default());
        }
        let section = self.reader.section().await?;
        match httparse::parse_headers(&section, &mut room_for_fields(&section)) {
            Ok(httparse::Status::Complete((_, trailers))) => Ok(fields_of(trailers)),
            _ => Err(fault(MALFORMED_CHUNK)),
        }
    }
}

pub struct Writer<'a, W> {
    pub stream: &'a mut W,
    /// The request line or status line, without its CRLF.
    pub first_line: Vec<u8>,
    /// The framing as received. A body whose length changes is chunked if `may_chunk` is set, and otherwise ends by
    /// closing.
    pub framing: Framing,
    pub may_chunk: bool,
}

impl<W: AsyncWrite + Unpin> Writer<'_, W> {
    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    async fn send_section(&mut self, mut text: Vec<u8>, fields: Fields) -> io::Result<()> {
        for (name, value) in fields.0 {
            text.extend([b"\r\n", name.as_bytes(), b": ", &value].concat());
        }
        text.extend(b"\r\n\r\n");
        self.send(&text).await
    }
}

impl<W: AsyncWrite + Unpin> Sink for Writer<'_, W> {
    async fn begin(&mut self, mut headers: Fields) -> io::Result<()> {
        if matches!(self.framing, Framing::Length(1..)) && !headers.has("content-length") {
            let (framing, name, value) = match self.may_chunk {
                true => (Framing::Chunked, "Transfer-Encoding", "chunked"),
                false => (Framing::Close, "Connection", "close"),
            };
            self.framing = framing;
            headers.set(name, value);
        }
        let line = std::mem::take(&mut self.first_line);
        self.send_section(line, headers).await
    }

    async fn write(&mut self, data: Bytes) -> io::Result<()> {
        match self.framing {
            _ if data.is_empty() => Ok(()),
            Framing::Chunked => {
                self.send(&[format!("{:x}\r\n", data.len()).as_bytes(), &data, b"\r\n"].concat()).await
            }
            _ => self.send(&data).await,
        }
    }

    async fn end(&mut self, trailers: Fields) -> io::Result<()> {
        if self.framing == Framing::Chunked { self.send_section(b"0".into(), trailers).await } else { Ok(()) }
    }
}
