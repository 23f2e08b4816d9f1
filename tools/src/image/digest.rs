//! SHA-256 digests, which name every layer, index, configuration and manifest.

use anyhow::{Result, ensure};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io::{self, Read, Write};

const PREFIX: &str = "sha256:";

/// `sha256:` and 64 hexadecimal digits, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("{PREFIX}{}", crate::text::sha256(&[bytes])))
    }

    pub fn from_hex(hex: &str) -> Result<Self> {
        format!("{PREFIX}{hex}").try_into()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn hex(&self) -> &str {
        &self.0[PREFIX.len()..]
    }

    /// The digits that Docker shows.
    pub fn short(&self) -> &str {
        &self.hex()[..12]
    }

    pub fn check(&self, found: &Self) -> Result<()> {
        ensure!(self == found, "its digest is {found}, and should be {self}");
        Ok(())
    }
}

pub fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let is_valid = text.strip_prefix(PREFIX).is_some_and(|hex| hex.len() == 64 && is_hex(hex));
        ensure!(is_valid, "{text:.140} is not a SHA-256 digest");
        Ok(Self(text))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A reader or writer that hashes and counts what passes through it.
pub struct Hashing<T> {
    pub inner: T,
    pub size: u64,
    context: Context,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, size: 0, context: Context::new(&SHA256) }
    }

    pub fn digest(&self) -> Digest {
        let sum = self.context.clone().finish();
        Digest(sum.as_ref().iter().fold(PREFIX.into(), |text, byte| format!("{text}{byte:02x}")))
    }

    fn add(&mut self, bytes: &[u8]) -> usize {
        self.context.update(bytes);
        self.size += bytes.len() as u64;
        bytes.len()
    }
}

impl<T: Read> Read for Hashing<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        Ok(self.add(&buffer[..count]))
    }
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        Ok(self.add(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
