//! Blanking secrets out of what a server sends back.
//!
//! Each becomes as many asterisks, so no length changes. What is held back at the end of a piece does not depend on
//! whether it begins a secret: a guest that could tell would guess the secret one byte at a time.

use hyper::body::{Body, Bytes, Frame, Incoming};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::time::Sleep;

/// How long the end of an unfinished line waits for the rest.
const PAUSE: Duration = Duration::from_millis(250);

/// None of `secrets` is empty.
pub fn blank(text: &mut [u8], secrets: &[Vec<u8>]) {
    let original = text.to_vec();
    blank_as_in(&original, text, secrets);
}

/// It searches an untouched copy, since one secret may lie within another.
fn blank_as_in(original: &[u8], text: &mut [u8], secrets: &[Vec<u8>]) {
    for secret in secrets {
        let mut from = 0;
        while let Some(at) = find(&original[from..], secret) {
            from += at + secret.len();
            text[from - secret.len()..from].fill(b'*');
        }
    }
}

pub fn find(text: &[u8], wanted: &[u8]) -> Option<usize> {
    text.windows(wanted.len()).position(|window| window[0] == wanted[0] && window == wanted)
}

struct Mask {
    secrets: Vec<Vec<u8>>,
    /// The end of what has come, in which a secret may have begun.
    tail: Vec<u8>,
    /// The same, with nothing blanked.
    original: Vec<u8>,
    /// How much of that has been passed on all the same.
    passed: usize,
}

impl Mask {
    fn new(secrets: Vec<Vec<u8>>) -> Self {
        Self { secrets, tail: Vec::new(), original: Vec::new(), passed: 0 }
    }

    fn feed(&mut self, piece: &[u8]) -> Bytes {
        self.tail.extend_from_slice(piece);
        self.original.extend_from_slice(piece);
        blank_as_in(&self.original, &mut self.tail, &self.secrets);
        let longest = self.secrets.iter().map(Vec::len).max().unwrap_or(1);
        // No secret has a line feed.
        let kept = self.tail.iter().rev().take(longest - 1).take_while(|byte| **byte != b'\n').count();
        let tail = self.tail.split_off(self.tail.len() - kept);
        self.original.drain(..self.original.len() - kept);
        let clear = Bytes::from(std::mem::replace(&mut self.tail, tail));
        let old = self.passed.min(clear.len());
        self.passed -= old;
        clear.slice(old..)
    }

    fn flush(&mut self) -> Bytes {
        Bytes::copy_from_slice(&self.tail[std::mem::replace(&mut self.passed, self.tail.len())..])
    }
}

pub struct MaskedBody {
    /// `None` once it has ended.
    source: Option<Incoming>,
    mask: Mask,
    pause: Option<Pin<Box<Sleep>>>,
}

impl MaskedBody {
    pub fn new(source: Incoming, secrets: Vec<Vec<u8>>) -> Self {
        Self { source: Some(source), mask: Mask::new(secrets), pause: None }
    }
}

impl Body for MaskedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while let Some(source) = &mut this.source {
            let piece = match Pin::new(source).poll_frame(context)? {
                Poll::Ready(Some(frame)) => {
                    this.pause = None;
                    // Trailers are dropped.
                    this.mask.feed(&frame.into_data().unwrap_or_default())
                }
                Poll::Ready(None) => {
                    this.source = None;
                    this.mask.flush()
                }
                Poll::Pending if this.mask.passed == this.mask.tail.len() => return Poll::Pending,
                Poll::Pending => {
                    ready!(
                        this.pause
                            .get_or_insert_with(|| Box::pin(tokio::time::sleep(PAUSE)))
                            .as_mut()
                            .poll(context)
                    );
                    this.mask.flush()
                }
            };
            if !piece.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
        Poll::Ready(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask() -> Mask {
        Mask::new(vec![b"cre".into(), b"secret".into()])
    }

    #[test]
    fn a_secret_is_blanked_however_it_is_split() {
        let text = b"a secret\nsesecretsecret sec";
        for size in 1..=text.len() {
            let mut mask = mask();
            let mut shown: Vec<u8> = text.chunks(size).flat_map(|piece| mask.feed(piece)).collect();
            shown.extend(mask.flush());
            assert_eq!(shown, b"a ******\nse************ sec");
        }
    }

    #[test]
    fn what_is_held_back_tells_nothing() {
        assert_eq!([b"guess: se", b"guess: xx"].map(|piece| mask().feed(piece)), ["gues", "gues"]);
        let mut mask = mask();
        assert_eq!([mask.feed(b"line\nse"), mask.flush(), mask.feed(b"cret\n")], ["line\n", "se", "****\n"]);
    }
}
