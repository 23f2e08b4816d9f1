//! Masks secrets in a server's replies.
//!
//! Each becomes as many asterisks, so no length changes. What is held back at the end of a piece does not depend on
//! whether it begins a secret: a guest that could tell would guess the secret one byte at a time.

use super::Secrets;
use super::message::Fields;
use memchr::memmem;
use std::io;

/// Changes a stream piece by piece, and may hold back the end of a piece.
pub trait Filter: Send {
    fn feed(&mut self, piece: &[u8]) -> io::Result<Vec<u8>>;
    /// Returns what was held back in case a secret had begun in it.
    fn flush(&mut self) -> Vec<u8>;
    /// Whether bytes are held back, which should be flushed if the stream pauses.
    fn is_holding(&self) -> bool;
}

/// Overwrites each secret in `text` with asterisks, and returns whether there was one.
pub fn blank(text: &mut [u8], secrets: &Secrets) -> bool {
    blank_matches_of(&Vec::from(&*text), text, secrets)
}

pub fn blank_fields(fields: &mut Fields, secrets: &Secrets) {
    let lower: Secrets = secrets.iter().map(|secret| secret.to_ascii_lowercase()).collect();
    fields.0.retain(|(name, _)| !blank(&mut name.to_ascii_lowercase().into_bytes(), &lower));
    fields.0.iter_mut().for_each(|(_, value)| _ = blank(value, secrets));
}

/// Searches the unmasked `original`, since one secret may lie within another.
fn blank_matches_of(original: &[u8], text: &mut [u8], secrets: &Secrets) -> bool {
    let mut has_found = false;
    for secret in secrets {
        for start in memmem::find_iter(original, secret) {
            text[start..start + secret.len()].fill(b'*');
            has_found = true;
        }
    }
    has_found
}

pub struct Mask {
    pub secrets: Secrets,
    pub has_found: bool,
    /// The last bytes received, in which a secret may have begun.
    tail: Vec<u8>,
    /// `tail` before masking.
    original: Vec<u8>,
    /// How much of `tail` has been sent already.
    passed: usize,
}

impl Mask {
    pub fn new(secrets: &Secrets) -> Self {
        Self { secrets: secrets.clone(), has_found: false, tail: Vec::new(), original: Vec::new(), passed: 0 }
    }

    pub fn pass(&mut self, piece: &[u8]) -> Vec<u8> {
        self.tail.extend_from_slice(piece);
        self.original.extend_from_slice(piece);
        self.has_found |= blank_matches_of(&self.original, &mut self.tail, &self.secrets);
        let longest = self.secrets.iter().map(Vec::len).max().unwrap_or(1);
        let kept = self.tail.iter().rev().take(longest - 1).take_while(|it| !it.is_ascii_control()).count();
        let tail = self.tail.split_off(self.tail.len() - kept);
        self.original.drain(..self.original.len() - kept);
        let mut clear = std::mem::replace(&mut self.tail, tail);
        let old = self.passed.min(clear.len());
        self.passed -= old;
        clear.drain(..old);
        clear
    }
}

impl Filter for Mask {
    fn feed(&mut self, piece: &[u8]) -> io::Result<Vec<u8>> {
        Ok(self.pass(piece))
    }

    fn flush(&mut self) -> Vec<u8> {
        self.tail[std::mem::replace(&mut self.passed, self.tail.len())..].into()
    }

    fn is_holding(&self) -> bool {
        // Only a guest that knew most of a value already could learn from this.
        let most_missing = self.secrets.iter().map(Vec::len).min().unwrap_or(0) / 2;
        let is_nearly_whole = |secret: &Vec<u8>| {
            (secret.len() - most_missing..secret.len())
                .any(|length| self.original.ends_with(&secret[..length]))
        };
        self.passed < self.tail.len() && !self.secrets.iter().any(is_nearly_whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask() -> Mask {
        Mask::new(&vec![b"cre".into(), b"secret".into()])
    }

    #[test]
    fn a_secret_is_blanked_however_it_is_split() {
        let text = b"a secret\nsesecretsecret sec";
        for size in 1..=text.len() {
            let mut mask = mask();
            let mut shown: Vec<u8> = text.chunks(size).flat_map(|piece| mask.pass(piece)).collect();
            shown.extend(mask.flush());
            assert_eq!(shown, b"a ******\nse************ sec");
        }
    }

    #[test]
    fn a_pause_does_not_let_most_of_a_secret_out() {
        let is_flushed = |piece: &[u8]| {
            let mut mask = Mask::new(&vec![b"secret-value".into()]);
            mask.pass(piece);
            mask.is_holding()
        };
        assert_eq!(
            [&b"a secre"[..], b"a secret", b"a secret-valu", b"a secret-x"].map(is_flushed),
            [true, false, false, true]
        );
    }

    #[test]
    fn what_is_held_back_tells_nothing() {
        assert_eq!([b"guess: se", b"guess: xx"].map(|piece| mask().pass(piece)), [b"gues", b"gues"]);
        let mut mask = mask();
        assert_eq!(
            [mask.pass(b"line\nse"), mask.flush(), mask.pass(b"cret\n")],
            [&b"line\n"[..], b"se", b"****\n"]
        );
    }
}
