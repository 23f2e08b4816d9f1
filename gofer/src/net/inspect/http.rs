//! Extracts the host from each request on an HTTP/1 connection.
//!
//! Bodies are followed to find the next request. Whatever two servers might frame differently is refused.

use super::{Check, MAX_HELD, Progress, Violation, require};

const MAX_HEADERS: usize = 256;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";
const MALFORMED: Violation = Violation::Unchecked("an HTTP request that is malformed or not HTTP/1");

#[derive(Default)]
pub struct Requests {
    state: State,
    /// The line or the head that is being read.
    held: Vec<u8>,
    /// How much of `held` has been sent to the server.
    sent: usize,
    /// The last request asked for another protocol, which may be what follows it.
    may_switch: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// A line that may not be HTTP at all. Its protocol may have no lines, so all but its end passes at once.
    #[default]
    FirstLine,
    Head,
    Body(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
}

fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

/// What the most lenient servers split a request line at.
fn is_blank(byte: &u8) -> bool {
    matches!(byte, 9..=13 | 28..=32 | 0x85 | 0xa0)
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(is_blank).filter(|word| !word.is_empty())
}

fn contains(text: &[u8], part: &[u8]) -> bool {
    text.windows(part.len()).any(|window| window.eq_ignore_ascii_case(part))
}

/// The host of `host[:port]`.
fn host_of(authority: &str) -> &str {
    let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
    authority.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(authority, |(host, _)| host)
}

fn digits(text: &str, radix: u32) -> Result<u64, Violation> {
    u64::from_str_radix(text, radix).ok().filter(|_| !text.starts_with('+')).ok_or(MALFORMED)
}

impl Requests {
    pub fn is_holding(&self) -> bool {
        self.held.len() > self.sent
    }

    /// Takes some of `input`: at most a line, or the rest of a body.
    pub fn step(
        &mut self,
        input: &mut &[u8],
        output: &mut Vec<u8>,
        check: Check<'_>,
    ) -> Result<Progress, Violation> {
        if let State::Body(left) | State::Chunk(left) = &mut self.state {
            let part = input.split_off(..input.len().min(*left as usize)).unwrap_or_default();
            output.extend_from_slice(part);
            *left -= part.len() as u64;
            self.finish_body_part();
            return Ok(Progress::Reading);
        }
        let end = input.iter().position(|byte| *byte == b'\n').map_or(input.len(), |end| end + 1);
        // What lies beyond the limit must not count, or the verdict would depend on how the stream is split.
        let part = input.split_off(..end.min(MAX_HELD + 1 - self.held.len())).unwrap_or_default();
        self.held.extend_from_slice(part);
        let is_whole = part.ends_with(b"\n");
        if self.state == State::FirstLine {
            if self.is_not_http(is_whole) {
                self.release(output);
                return Ok(Progress::Done);
            }
            let passing = self.held.len() - usize::from(is_whole);
            output.extend_from_slice(&self.held[self.sent..passing]);
            self.sent = passing;
        }
        if self.held.len() > MAX_HELD {
            return Err(MALFORMED);
        }
        if is_whole && let Some(next) = self.after_line(check)? {
            self.release(output);
            self.state = next;
            self.finish_body_part();
        }
        Ok(Progress::Reading)
    }

    /// Whether no server would take the first line for a request.
    fn is_not_http(&self, is_whole: bool) -> bool {
        let line = &self.held[..];
        if line.first().is_some_and(|first| !is_token(*first) && !is_blank(first)) {
            return true;
        }
        if !is_whole && line.len() <= MAX_HELD {
            return false;
        }
        let text = line.split(|byte| *byte == 0).next().unwrap_or_default();
        let has_target =
            words(text).nth(1).is_some_and(|word| word.starts_with(b"/") || contains(word, b"://"));
        // A binary protocol may carry any text, so there only the last word can count as a version.
        let versioned = if text.len() == line.len() { line } else { words(line).last().unwrap_or_default() };
        // A line without a version, or with another protocol's, is a request to some servers.
        !(line.iter().all(is_blank) || has_target || is_whole && contains(versioned, b"HTTP/"))
    }

    fn release(&mut self, output: &mut Vec<u8>) {
        output.extend(self.held.drain(..).skip(std::mem::take(&mut self.sent)));
    }

    /// Moves on from a body or a chunk that has ended.
    fn finish_body_part(&mut self) {
        self.state = match self.state {
            State::Body(0) if self.may_switch => State::FirstLine,
            State::Body(0) => State::Head,
            State::Chunk(0) => State::ChunkEnd,
            state => state,
        };
    }

    /// Call when a line has ended. Returns the next state, if the held bytes may now be sent.
    fn after_line(&mut self, check: Check<'_>) -> Result<Option<State>, Violation> {
        let line = self
            .held
            .strip_suffix(b"\r\n")
            .filter(|line| self.state != State::Head && !line.contains(&b'\r'));
        Ok(Some(match (self.state, line) {
            (State::FirstLine | State::Head, _) if matches!(&self.held[..], b"\n" | b"\r\n") => self.state,
            (State::FirstLine, _) if self.held.iter().all(is_blank) => self.state,
            (State::FirstLine | State::Head, _) => {
                self.state = State::Head;
                let has_ended = self.held.ends_with(b"\n\r\n") || self.held.ends_with(b"\n\n");
                return has_ended.then(|| self.check_head(check)).transpose();
            }
            (State::ChunkSize, Some(line)) => {
                let size = str::from_utf8(line).ok().and_then(|line| line.split(';').next());
                match digits(size.ok_or(MALFORMED)?, 16)? {
                    0 => State::Trailers,
                    size => State::Chunk(size),
                }
            }
            (State::ChunkEnd, Some([])) => State::ChunkSize,
            (State::Trailers, Some([])) => State::Body(0),
            (State::Trailers, Some(line)) if line.iter().find(|byte| !is_token(**byte)) == Some(&b':') => {
                State::Trailers
            }
            _ => return Err(MALFORMED),
        }))
    }

    /// Checks a whole head, and says how its body is framed.
    fn check_head(&mut self, check: Check<'_>) -> Result<State, Violation> {
        if self.held == HTTP2_PREFACE {
            return require(check, None, "HTTP/2 without TLS").and(Ok(State::Body(u64::MAX)));
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&self.held) != Ok(httparse::Status::Complete(self.held.len())) {
            return Err(MALFORMED);
        }
        let only = |name: &str| {
            let mut values = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            let value = values.next().map(|header| str::from_utf8(header.value).or(Err(MALFORMED)));
            if values.next().is_some() { Err(MALFORMED) } else { value.transpose() }
        };
        require(check, only("host")?.map(host_of), "an HTTP request without a Host")?;
        if let Some(target) = request.path.filter(|target| !target.starts_with('/') && *target != "*") {
            let rest = target
                .split_once("://")
                .filter(|(scheme, _)| scheme.bytes().all(|byte| byte.is_ascii_alphabetic()))
                .map_or(target, |(_, rest)| rest);
            require(check, rest.split(['/', '?']).next().map(host_of), "an HTTP request without a Host")?;
        }
        self.may_switch = only("upgrade")?.is_some() || request.method == Some("CONNECT");
        match (only("transfer-encoding")?, only("content-length")?) {
            (None, length) => Ok(State::Body(length.map_or(Ok(0), |length| digits(length, 10))?)),
            (Some(coding), None) if coding.eq_ignore_ascii_case("chunked") && request.version == Some(1) => {
                Ok(State::ChunkSize)
            }
            _ => Err(MALFORMED),
        }
    }
}
