//! Keeps out of an image what a sandbox has only for its secrets: their placeholders, and its certificate authority.
//!
//! The files that cloison writes are not among a layer's changes. This finds the copies that a command makes of them.

use super::sandbox::Sandbox;
use crate::planner::trust;
use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use gofer::net::PLACEHOLDER_PREFIX;

/// The hexadecimal digits that follow a placeholder's prefix.
const PLACEHOLDER_DIGITS: usize = 32;
/// A whole line of PEM. Nothing that is searched for is longer.
const LINE: usize = 64;
/// `update-ca-certificates`, which installing ca-certificates runs, would add this file to the bundle that it writes.
const DEBIAN_ANCHOR: &str = "/usr/local/share/ca-certificates/cloison.crt";

pub struct SecretLeakScanner {
    /// A part of the authority's signature, as PEM and as DER.
    signatures: [Vec<u8>; 2],
    /// The end of what has been checked, and then what is being checked.
    window: Vec<u8>,
}

impl SecretLeakScanner {
    /// Must be called before the command runs.
    pub fn of(sandbox: &Sandbox) -> Result<Self> {
        match sandbox.files().remove(DEBIAN_ANCHOR) {
            Err(error) if error.errno == Some(libc::ENOENT) => {}
            result => result.context(DEBIAN_ANCHOR)?,
        }
        let mut bundle = Vec::new();
        sandbox.files().read(trust::BUNDLE, 0..8192, &mut bundle).context(trust::BUNDLE)?;
        let first = bundle.split(|byte| *byte == b'\n').take_while(|line| !line.starts_with(b"-----END"));
        let line = first
            .filter(|line| line.len() == LINE)
            .last()
            .context("the sandbox has no certificate authority")?;
        Ok(Self { signatures: [line.into(), BASE64_STANDARD.decode(line)?], window: Vec::new() })
    }

    /// Checks the next bytes of a layer.
    pub fn check(&mut self, bytes: &[u8]) -> Result<()> {
        self.window.drain(..self.window.len().saturating_sub(LINE));
        self.window.extend_from_slice(bytes);
        let ([pem, der], prefix) = (&self.signatures, PLACEHOLDER_PREFIX.as_bytes());
        let starts = self
            .window
            .iter()
            .enumerate()
            .filter(|(_, byte)| **byte == prefix[0] || **byte == pem[0] || **byte == der[0]);
        for rest in starts.map(|(start, _)| &self.window[start..]) {
            let digits = rest.strip_prefix(prefix).and_then(|rest| rest.get(..PLACEHOLDER_DIGITS));
            if digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit)) {
                bail!(
                    "it left a secret's placeholder in a file, where it would be of no use: remove the file in the same step"
                );
            } else if rest.starts_with(pem) || rest.starts_with(der) {
                bail!(
                    "it left the sandbox's certificate authority in a file: add --network=none to this RUN, or build without --secret"
                );
            }
        }
        Ok(())
    }
}
