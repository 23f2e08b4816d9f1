//! Blanking secrets out of gRPC's messages, which gRPC-Web and Connect frame in the same way.
//!
//! The end of a message is never held back, and one that is compressed is searched as a whole.

use super::coding::{Coding, Decoder};
use super::mask::{Filter, Mask, blank};
use super::message::Fields;
use super::reply::HeldBytes;
use super::{Secrets, fault};
use std::io;

/// The flags, and the length.
const PREFIX: usize = 5;
const COMPRESSED: u8 = 1;
const MAX_DECODED: usize = 64 << 20;
const TOO_LARGE: &str = "a compressed gRPC message is too large to search";

pub struct Messages {
    mask: Mask,
    pub codings: Vec<Coding>,
    prefix: Vec<u8>,
    left: usize,
    compressed: HeldBytes,
}

impl Messages {
    /// `None` if these are not the headers of such a stream.
    pub fn new(headers: &Fields, secrets: &Secrets) -> Option<Self> {
        let is = |kind| headers.starts_with("content-type", kind);
        (is("application/grpc") && !is("application/grpc-web-text") || is("application/connect+")).then(
            || Self {
                mask: Mask::new(secrets),
                codings: Coding::listed(headers, &["grpc-encoding", "connect-content-encoding"]),
                prefix: Vec::new(),
                left: 0,
                compressed: HeldBytes::default(),
            },
        )
    }

    /// The compressed message that has just ended, with its prefix.
    fn search(&mut self) -> io::Result<Vec<u8>> {
        let mut message = std::mem::take(&mut self.compressed).into_bytes();
        let (mut decoder, mut text) = (Decoder::new(&self.codings), Vec::new());
        decoder.push(&message);
        let undecodable =
            |error: io::Error| if error.kind() == io::ErrorKind::InvalidData { Ok(None) } else { Err(error) };
        while let Some(piece) = decoder.pull().or_else(undecodable)? {
            text.extend(piece);
            if text.len() > MAX_DECODED {
                return Err(fault(TOO_LARGE));
            }
        }
        if blank(&mut text, &self.mask.secrets) {
            message = decoder.encoder()?.encode(text, true)?;
        }
        Ok([&self.prefix[..1], &(message.len() as u32).to_be_bytes(), &message].concat())
    }
}

impl Filter for Messages {
    fn feed(&mut self, mut piece: &[u8]) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        while !piece.is_empty() {
            let is_prefix = self.prefix.len() < PREFIX;
            let wanted = if is_prefix { PREFIX - self.prefix.len() } else { self.left };
            let part = piece.split_off(..piece.len().min(wanted)).unwrap_or_default();
            if is_prefix {
                self.prefix.extend_from_slice(part);
                self.left = self.prefix[1..].iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
            } else {
                self.left -= part.len();
            }
            let is_compressed = self.prefix[0] & COMPRESSED != 0 && !self.codings.is_empty();
            if !is_compressed {
                output.extend(self.mask.pass(part));
            } else if !is_prefix && !self.compressed.add(part) {
                return Err(fault(TOO_LARGE));
            }
            if self.prefix.len() == PREFIX && self.left == 0 {
                if is_compressed {
                    let message = self.search()?;
                    output.extend(self.mask.pass(&message));
                }
                self.prefix.clear();
            }
        }
        if self.prefix.is_empty() {
            output.extend(self.mask.flush());
        }
        Ok(output)
    }

    fn flush(&mut self) -> Vec<u8> {
        self.mask.flush()
    }

    fn is_holding(&self) -> bool {
        self.mask.is_holding()
    }
}
