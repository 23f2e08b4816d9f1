//! The server name in a TLS ClientHello.
//!
//! Many other protocols can start as a record does, and servers ignore a record's version and some kinds of record.
//! So records are followed, and pass, until they carry the start of a ClientHello or stop being records.

use super::{Check, MAX_HELD, Progress, Violation, require};

pub const RECORD_KINDS: std::ops::RangeInclusive<u8> = 20..=23;
const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
/// The kind, the version and the length.
const RECORD_HEADER: usize = 5;
const MAX_RECORD: usize = (1 << 14) + 2048;
/// The kind and the length.
const MESSAGE_HEADER: usize = 4;
/// No server takes a ClientHello of another length.
const HELLO_LENGTHS: std::ops::Range<usize> = 38..1 << 18;
const SERVER_NAME: &[u8] = &[0, 0];
const MALFORMED: Violation = Violation::Unchecked("a malformed TLS handshake");

#[derive(Default)]
pub struct Hello {
    /// The header of the record that is being read.
    header: Vec<u8>,
    /// How many bytes of the record are still to be read, once its header is complete.
    left: usize,
    /// What the handshake records so far carry.
    message: Vec<u8>,
    /// The message has turned out to be a ClientHello.
    is_known: bool,
    held: Vec<u8>,
    /// The length of `held` when `is_known` was set.
    early: usize,
}

fn number(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |number, byte| number << 8 | usize::from(*byte))
}

/// Takes a field whose length comes first, in `width` bytes.
fn sized<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = number(bytes.split_off(..width)?);
    bytes.split_off(..length)
}

/// The outer `None` is for a hello that is malformed, or has more names than one.
fn server_name(mut hello: &[u8]) -> Option<Option<&str>> {
    // The version and the random bytes; the session, the cipher suites and the compression methods.
    hello.split_off(..34)?;
    for width in [1, 2, 1] {
        sized(&mut hello, width)?;
    }
    let (mut extensions, mut found) = (if hello.is_empty() { hello } else { sized(&mut hello, 2)? }, None);
    while !extensions.is_empty() {
        let (kind, mut data) = (extensions.split_off(..2)?, sized(&mut extensions, 2)?);
        if kind == SERVER_NAME {
            let mut list = sized(&mut data, 2)?.strip_prefix(&[0])?;
            let name = str::from_utf8(sized(&mut list, 2)?).ok()?;
            if found.replace(name).is_some() || !list.is_empty() {
                return None;
            }
        }
    }
    Some(found)
}

impl Hello {
    pub fn is_holding(&self) -> bool {
        self.is_known
    }

    /// Takes some of `input`: at most the rest of a header, or of a record.
    pub fn step(
        &mut self,
        input: &mut &[u8],
        output: &mut Vec<u8>,
        check: Check<'_>,
    ) -> Result<Progress, Violation> {
        let mut take = |most: usize| input.split_off(..most.min(input.len())).unwrap_or_default();
        let is_sound = if self.left == 0 {
            let part = take(RECORD_HEADER - self.header.len());
            self.held.extend_from_slice(part);
            self.read_header(part)
        } else if self.header[0] == HANDSHAKE {
            let part = take(self.left.min(self.message_length() - self.message.len()));
            self.held.extend_from_slice(part);
            self.read_message(part)
        } else {
            let part = take(self.left);
            self.held.extend_from_slice(part);
            self.left -= part.len();
            true
        };
        if self.left == 0 && self.header.len() == RECORD_HEADER {
            self.header.clear();
        }
        if !self.is_known {
            output.append(&mut self.held);
            return Ok(if is_sound { Progress::Reading } else { Progress::Done });
        }
        if !is_sound || self.is_too_long() {
            return Err(MALFORMED);
        }
        if self.message.len() < self.message_length() {
            return Ok(Progress::Reading);
        }
        let name = server_name(&self.message[MESSAGE_HEADER..]).ok_or(MALFORMED)?;
        require(check, name, "TLS without a server name")?;
        output.append(&mut self.held);
        Ok(Progress::Done)
    }

    /// The length of the handshake message with its header, or of the header alone until that is complete.
    fn message_length(&self) -> usize {
        MESSAGE_HEADER + self.message.get(1..MESSAGE_HEADER).map_or(0, number)
    }

    /// The verdict must not depend on how the stream is split.
    fn is_too_long(&self) -> bool {
        self.held.len() - self.early > MAX_HELD
    }

    /// Appends to the record's header, and returns whether that can still be a valid one.
    fn read_header(&mut self, part: &[u8]) -> bool {
        self.header.extend_from_slice(part);
        self.left = self.header.get(3..RECORD_HEADER).map_or(0, number);
        let kind = self.header[0];
        self.left <= MAX_RECORD && (kind == HANDSHAKE || !self.is_known && RECORD_KINDS.contains(&kind))
    }

    /// Appends to the handshake message, and returns whether that can still be a ClientHello.
    fn read_message(&mut self, part: &[u8]) -> bool {
        self.message.extend_from_slice(part);
        self.left -= part.len();
        if self.is_known || self.message[0] != CLIENT_HELLO || self.message.len() < MESSAGE_HEADER {
            return self.message[0] == CLIENT_HELLO;
        }
        self.is_known = HELLO_LENGTHS.contains(&(self.message_length() - MESSAGE_HEADER))
            || matches!(self.header[..], [_, 3, 1..=4, ..]);
        if self.is_known {
            self.early = self.held.len();
        }
        self.is_known
    }
}
