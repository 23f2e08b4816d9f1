//! Text for terminals, logs and records: escaping, timestamps and digests.

use ring::digest::{Context, SHA256};
use std::time::SystemTime;

/// The current time in RFC 3339 form, with nanoseconds.
pub fn now() -> String {
    humantime::format_rfc3339_nanos(SystemTime::now()).to_string()
}

/// The SHA-256 of the concatenated parts, in hexadecimal.
pub fn sha256(parts: &[&[u8]]) -> String {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether a character is a control character, or one that reorders the text around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the characters that a terminal would act on.
pub fn escape(text: &str) -> String {
    let mut line = String::with_capacity(text.len() + 2);
    for character in text.chars() {
        if is_unprintable(character) { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line
}

/// Escapes the unprintable characters that a JSON encoder leaves as they are.
pub fn escape_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for it in json.chars() {
        if is_unprintable(it) && it != '\n' {
            text += &format!("\\u{:04x}", it as u32)
        } else {
            text.push(it)
        }
    }
    text
}

/// Quotes text for a shell, since the user may copy it from a message.
pub fn shell_quote(text: &[u8]) -> String {
    let (text, is_plain) =
        (String::from_utf8_lossy(text), |it: char| it.is_alphanumeric() || "/._-@+:,".contains(it));
    if text.chars().all(is_plain) { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
