//! The server name in a TLS ClientHello.

use super::{Check, MAX_HELD, Progress, Violation, require};

pub const RECORD_KINDS: std::ops::RangeInclusive<u8> = 20..=23;
const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: &[u8] = &[0, 0];
const MALFORMED: Violation = Violation::Unchecked("a malformed TLS handshake");

#[derive(Default)]
pub struct Hello {
    held: Vec<u8>,
    /// Where in `held` the next record starts.
    next_record: usize,
    /// What the records so far carry.
    message: Vec<u8>,
}

/// Takes a field whose length comes first, in `width` bytes.
fn sized<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = bytes.split_off(..width)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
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
    pub fn feed(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        check: Check<'_>,
    ) -> Result<Progress, Violation> {
        self.held.extend_from_slice(input);
        // Servers ignore a record's version, so it cannot mark another protocol.
        if !self.is_checked(check)? {
            return if self.held.len() > MAX_HELD { Err(MALFORMED) } else { Ok(Progress::Reading) };
        }
        output.append(&mut self.held);
        Ok(Progress::Done)
    }

    /// False until the hello is whole.
    fn is_checked(&mut self, check: Check<'_>) -> Result<bool, Violation> {
        let end = self.held.len().min(MAX_HELD);
        while let [kind, _, _, rest @ ..] = &self.held[self.next_record..end]
            && let mut rest = rest
            && let Some(fragment) = sized(&mut rest, 2)
        {
            self.message.extend_from_slice(fragment);
            self.next_record = end - rest.len();
            let (HANDSHAKE, [CLIENT_HELLO, body @ ..]) = (*kind, &self.message[..]) else {
                return Err(MALFORMED);
            };
            if let Some(hello) = sized(&mut &*body, 3) {
                return require(check, server_name(hello).ok_or(MALFORMED)?, "TLS without a server name")
                    .and(Ok(true));
            }
        }
        Ok(false)
    }
}
