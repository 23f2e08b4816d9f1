//! Taking credentials out of git's settings.

use super::config::Setting;
use gix_ref::bstr::ByteSlice;

/// Substrings of the names of settings that hold a credential.
const NAMES: [&str; 10] = [
    "extraheader",
    "cookie",
    "token",
    "secret",
    "passw",
    "passphrase",
    "apikey",
    "api-key",
    "accesskey",
    "auth",
];
/// Substrings that mark a command or a header as holding a credential.
const CREDENTIAL_MARKERS: [&str; 9] =
    ["bearer ", "authorization:", "password=", "token=", "token:", "secret=", "sshpass", "ghp_", "glpat-"];

/// Each URL in `text` loses its login and its query. The user of an SSH address is no secret, and is needed.
fn without_logins(mut text: &[u8]) -> Vec<u8> {
    let mut clean = Vec::new();
    while let Some((scheme, rest)) = text.split_once_str("://") {
        let (url, after) = rest.split_at(rest.find_byteset(" \t\n").unwrap_or(rest.len()));
        // A password may have a slash that nobody escaped.
        let first_slash = url.find_byte(b'/').unwrap_or(url.len());
        let has_password = url[..first_slash]
            .split_once_str(":")
            .is_some_and(|(host, port)| !host.starts_with(b"[") && !port.iter().all(u8::is_ascii_digit));
        let at = if has_password { url } else { &url[..first_slash] }.rfind_byte(b'@');
        let start = at.filter(|_| has_password || !scheme.ends_with(b"ssh")).map_or(0, |at| at + 1);
        let url = &url[start..];
        clean.extend([scheme, b"://", &url[..url.find_byte(b'?').unwrap_or(url.len())]].concat());
        text = after;
    }
    clean.extend(text);
    clean
}

fn cleaned(Setting { key, value }: &Setting) -> Option<Setting> {
    let (mut key, mut value) = (key.clone(), without_logins(value));
    key.subsection = key.subsection.map(|subsection| without_logins(&subsection));
    if key.name.ends_with("proxy") && !value.contains_str("://") {
        value.drain(..value.rfind_byte(b'@').map_or(0, |at| at + 1));
    }
    let (name, lower) = (key.name.replace("author", ""), value.to_ascii_lowercase());
    let is_secret = key.section == "credential"
        || name.ends_with("pass")
        || key.section != "alias" && NAMES.iter().any(|part| name.contains(part))
        || CREDENTIAL_MARKERS.iter().any(|sign| lower.contains_str(sign));
    (!is_secret).then_some(Setting { key, value })
}

pub fn without_credentials(settings: &[Setting]) -> Vec<Setting> {
    settings.iter().filter_map(cleaned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::git::config::{parse, write};

    fn shown(text: &str) -> String {
        let text = write(&without_credentials(&parse(text.as_bytes()).unwrap())).unwrap();
        String::from_utf8(text).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn credentials_go_wherever_they_are() {
        for (text, rest) in [
            ("[remote \"a\"] url = https://u:XX@h/r", "[remote \"a\"] url = https://h/r"),
            ("[remote \"a\"] pushurl = https://XX@h:8/@r?t=XX", "[remote \"a\"] pushurl = https://h:8/@r"),
            ("[remote \"a\"] url = https://u:X/X@h/r", "[remote \"a\"] url = https://h/r"),
            ("[url \"https://XX@h/\"] insteadOf = h:", "[url \"https://h/\"] insteadof = h:"),
            ("[http \"https://h/\"] extraHeader = AUTHORIZATION: basic XX", ""),
            ("[http] proxy = u:XX@h:1", "[http] proxy = h:1"),
            ("[credential] helper = !echo XX\n[sendemail] smtpPass = XX\n[github] token = XX", ""),
            (
                "# https://u:XX@h\n[alias] up = push https://u:XX@h/r main",
                "[alias] up = push https://h/r main",
            ),
        ] {
            assert_eq!(shown(text), rest);
        }
    }

    #[test]
    fn other_settings_stay() {
        for text in ["[remote \"a\"] url = ssh://git@h:22/r url = git@h:r", "[am] authorname = a"] {
            assert_eq!(shown(&text.replace(" url", "\nurl")), text);
        }
    }
}
