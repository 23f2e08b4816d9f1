//! The key, tokens and ids. All come from the host's `getrandom`.

use anyhow::{Context, Result, ensure};
use ring::rand::{SecureRandom, SystemRandom};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use subtle::ConstantTimeEq;

const MIN_KEY_LENGTH: usize = 20;
const ID_LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyz234567";
const ID_LENGTH: usize = 24;

/// `alphabet` must have a power of two of letters.
fn random(alphabet: &[u8], length: usize) -> String {
    let mut bytes = vec![0; length];
    SystemRandom::new().fill(&mut bytes).expect("the host has getrandom");
    spell(alphabet, &bytes)
}

fn spell(alphabet: &[u8], bytes: &[u8]) -> String {
    bytes.iter().map(|byte| char::from(alphabet[usize::from(*byte) % alphabet.len()])).collect()
}

/// 120 random bits that are valid in a host name and a file name.
pub fn new_id() -> String {
    random(ID_LETTERS, ID_LENGTH)
}

/// An id that is no secret, since anyone who knows the text can make it.
pub fn id_of(text: &str) -> String {
    spell(ID_LETTERS, &ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref()[..ID_LENGTH])
}

pub fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| ID_LETTERS.contains(&byte))
}

/// 256 random bits, in hexadecimal.
pub fn new_token() -> String {
    random(b"0123456789abcdef", 64)
}

/// Compares in constant time.
pub fn is_equal(given: impl AsRef<[u8]>, secret: &str) -> bool {
    given.as_ref().ct_eq(secret.as_bytes()).into()
}

/// Reads the key, and makes the file first if it is missing.
pub fn load_key(path: &Path) -> Result<String> {
    let make = || {
        // A temporary file has mode 0600.
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        // Older SDKs send only a key of this form.
        writeln!(file, "e2b_{}", new_token())?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist_noclobber(path).map(drop)?)
    };
    if !path.exists() {
        make().with_context(|| format!("the key file {}", path.display()))?;
    }
    read_key_unless(path, 0o077)
}

/// Reads a key that the operator has given. Its group may read it, since that is how a pod's user gets a Secret.
pub fn read_key(path: &Path) -> Result<String> {
    read_key_unless(path, 0o027)
}

fn read_key_unless(path: &Path, forbidden_mode: u32) -> Result<String> {
    let load = || {
        let file = std::fs::File::open(path)?;
        ensure!(!file.metadata()?.is_dir(), "it is a directory");
        ensure!(
            file.metadata()?.mode() & forbidden_mode == 0,
            "other users have access to it: run chmod 600 on it"
        );
        let key = std::io::read_to_string(file.take(1024))?.trim().to_owned();
        let is_plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        ensure!(
            is_plain && key.len() >= MIN_KEY_LENGTH,
            "a key needs at least {MIN_KEY_LENGTH} letters, digits, dashes and underscores, and nothing else"
        );
        Ok(key)
    };
    load().with_context(|| format!("the key file {}", path.display()))
}
