//! The hash chain. Each line ends in a SHA-256 over the previous line's hash and the line's own text before that.

use crate::text::sha256;
use serde_json::Value;

const BEFORE_HASH: &str = ",\"hash\":\"";
const AFTER_HASH: &str = "\"}\n";
const HASH_LENGTH: usize = 64;
/// The longest line that is read, which is several times the longest that is written.
pub const MAX_LINE: u64 = 16 << 20;
/// How much of a line's end `split` needs.
pub const SEAL_LENGTH: usize = BEFORE_HASH.len() + HASH_LENGTH + AFTER_HASH.len();

/// Formats a record as a line that follows the hash `previous`. Also returns the line's hash.
pub fn seal(previous: &str, record: &Value) -> (String, String) {
    let mut body = crate::text::escape_json(&record.to_string());
    body.pop();
    let hash = sha256(&[previous.as_bytes(), body.as_bytes()]);
    ([&body, BEFORE_HASH, &hash, AFTER_HASH].concat(), hash)
}

/// Splits a line into the text that was hashed and the hash that it claims.
pub fn split(line: &[u8]) -> Option<(&[u8], &str)> {
    let (body, seal) = line.split_at(line.len().checked_sub(SEAL_LENGTH)?);
    Some((body, str::from_utf8(seal).ok()?.strip_prefix(BEFORE_HASH)?.strip_suffix(AFTER_HASH)?))
}
