//! Blanking secrets out of a server's WebSocket messages. Frames keep their bounds, and a secret may span several.

use super::mask::{Filter, Mask, blank};
use super::{Secrets, fault};
use std::collections::VecDeque;
use std::io;

const FINAL: u8 = 0x80;
/// Set by extensions, of which none was offered.
const RESERVED: u8 = 0x70;
const CONTROL: u8 = 0x08;
const MASKED: u8 = 0x80;
const MAX_CONTROL: u8 = 125;
/// How many frames may wait behind the end of a fragment.
const MAX_WAITING: usize = 8192;

pub struct Frames {
    mask: Mask,
    /// The header that is being read, or the control frame.
    header: Vec<u8>,
    /// The bytes left of the payload that is being read.
    left: u64,
    is_final: bool,
    /// Headers and control frames that have yet to go, each with the length of the data that follows it.
    waiting: VecDeque<(Vec<u8>, u64)>,
    /// Payload data that has been searched and masked.
    clear: VecDeque<u8>,
}

impl Frames {
    pub fn new(secrets: &Secrets) -> Self {
        let (header, waiting, clear) = Default::default();
        Self { mask: Mask::new(secrets), header, left: 0, is_final: false, waiting, clear }
    }

    /// Queues the header, if it is whole.
    fn take_header(&mut self) -> io::Result<()> {
        let [first, second, rest @ ..] = &mut self.header[..] else { return Ok(()) };
        let is_control = *first & CONTROL != 0;
        if *first & RESERVED != 0 || *second & MASKED != 0 || is_control && *second > MAX_CONTROL {
            return Err(fault("a WebSocket frame is malformed, or uses an extension that was not offered"));
        }
        self.left = match (*second, rest.len()) {
            (length, read) if is_control && read == length.into() => {
                blank(rest, &self.mask.secrets);
                0
            }
            _ if is_control => return Ok(()),
            (length @ ..=125, _) => length.into(),
            (126, 2) | (127, 8) => rest.iter().fold(0, |length, byte| length << 8 | u64::from(*byte)),
            _ => return Ok(()),
        };
        self.is_final = *first & FINAL != 0 && !is_control;
        self.waiting.push_back((std::mem::take(&mut self.header), self.left));
        Ok(())
    }

    fn release(&mut self) -> Vec<u8> {
        let mut output = Vec::new();
        while let Some((header, length)) = self.waiting.front_mut() {
            output.append(header);
            let count = self.clear.len().min(*length as usize);
            output.extend(self.clear.drain(..count));
            *length -= count as u64;
            if *length > 0 {
                break;
            }
            self.waiting.pop_front();
        }
        output
    }
}

impl Filter for Frames {
    fn feed(&mut self, mut piece: &[u8]) -> io::Result<Vec<u8>> {
        while !piece.is_empty() {
            if self.left == 0 {
                self.header.extend(piece.split_off_first());
                self.take_header()?;
            } else {
                let part = piece.split_off(..piece.len().min(self.left as usize)).unwrap_or_default();
                self.left -= part.len() as u64;
                self.clear.extend(self.mask.pass(part));
            }
            if self.left == 0 && std::mem::take(&mut self.is_final) {
                self.clear.extend(self.mask.flush());
            }
        }
        let mut output = self.release();
        if self.waiting.len() > MAX_WAITING {
            output.extend(self.flush());
        }
        Ok(output)
    }

    fn flush(&mut self) -> Vec<u8> {
        self.clear.extend(self.mask.flush());
        self.release()
    }

    fn is_holding(&self) -> bool {
        self.mask.is_holding()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_blanked_across_fragments_and_a_whole_message_does_not_wait() {
        let stream = |[start, end, whole]: [&[u8]; 3]| {
            let long = [b"\x82\x7e\x01\0", &[b'x'; 250][..], whole].concat();
            [b"\x01\x05a ", start, b"\x89\x06", whole, b"\0\0\x80\x05", end, b" b", &long].concat()
        };
        let input = stream([b"sec", b"ret", b"secret"]);
        for size in 1..=input.len() {
            let mut frames = Frames::new(&vec![b"secret".into()]);
            let shown: Vec<u8> = input.chunks(size).flat_map(|piece| frames.feed(piece).unwrap()).collect();
            assert_eq!(shown, stream([b"***", b"***", b"******"]));
        }
        assert!(Frames::new(&Vec::new()).feed(b"\xc1\x01x").is_err());
    }
}
