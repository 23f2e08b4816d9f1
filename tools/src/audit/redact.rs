//! Keeping secrets out of the log: the values that are known, and what in a command line looks like one.

use super::keys::without_keys;
use crate::policy::secrets::{has_secret_prefix, is_secret_name, looks_secret};
use std::collections::BTreeSet;

const MARK: &str = "[redacted]";
/// A shorter value would match too much unrelated text.
const MIN_LENGTH: usize = 6;
const MAX_VALUES: usize = 1024;
/// Words of HTTP that come before a credential.
const SCHEMES: [&str; 3] = ["bearer", "basic", "token"];

#[derive(Default)]
pub struct Redactor {
    /// The known secrets, in lower case, so that they also match within a DNS name.
    values: BTreeSet<String>,
    /// Secrets from files in the workspace. They are redacted only in arguments, since a guest could write such a file
    /// to blank a gofer's reports.
    in_arguments: BTreeSet<String>,
}

/// What the previous words say the next one is.
#[derive(Clone, Copy, Default, PartialEq)]
enum Expected {
    #[default]
    Anything,
    Secret,
    /// `NAME:PASSWORD`
    Login,
}

fn add(values: &mut BTreeSet<String>, value: &[u8]) {
    let value = value.trim_ascii();
    if value.len() >= MIN_LENGTH && values.len() < MAX_VALUES {
        values.insert(String::from_utf8_lossy(value).to_ascii_lowercase());
    }
}

impl Redactor {
    pub fn learn(&mut self, value: &[u8]) {
        add(&mut self.values, value);
    }

    /// Collects the secrets in a file such as `.env`.
    pub fn learn_file(&mut self, text: &[u8]) {
        for (name, value) in String::from_utf8_lossy(text).lines().filter_map(|line| line.split_once('=')) {
            let (name, value) = (name.split_whitespace().last().unwrap_or_default(), value.trim());
            let value = match value.chars().next() {
                Some(quote @ ('"' | '\'')) => value[1..].split(quote).next(),
                _ => value.split(" #").next(),
            };
            for secret in secrets_in(name, value.unwrap_or_default()) {
                add(&mut self.in_arguments, secret.as_bytes());
            }
        }
    }

    /// Collects the secrets in `NAME=value` entries.
    pub fn learn_environment(&mut self, environment: &[Vec<u8>]) {
        for entry in environment.iter().map(|entry| String::from_utf8_lossy(entry)) {
            for secret in entry.split_once('=').into_iter().flat_map(|(name, value)| secrets_in(name, value))
            {
                self.learn(secret.as_bytes());
            }
        }
    }

    pub fn text(&self, bytes: &[u8]) -> String {
        Self::without(self.values.iter(), bytes)
    }

    fn without<'a>(values: impl Iterator<Item = &'a String>, bytes: &[u8]) -> String {
        let text = String::from_utf8_lossy(bytes);
        let lower = text.to_ascii_lowercase();
        // All are found before any is replaced, since one may overlap another.
        let places = values.flat_map(|value| lower.match_indices(value));
        let mut places: Vec<_> = places.map(|(start, value)| (start, start + value.len())).collect();
        places.sort_unstable();
        let (mut shown, mut done) = (String::new(), 0);
        for (start, end) in places {
            if start >= done {
                shown.extend([&text[done..start], MARK]);
            }
            done = done.max(end);
        }
        shown + &text[done..]
    }

    /// An argument may be a whole script, so each is searched word by word.
    pub fn arguments<'a>(&self, arguments: impl Iterator<Item = &'a [u8]>) -> impl Iterator<Item = String> {
        let mut expected = Expected::Anything;
        let is_gap = |it: char| it.is_whitespace() || "\"'&;,".contains(it);
        arguments.map(move |argument| {
            let mut shown = String::new();
            let known = self.values.iter().chain(&self.in_arguments);
            for piece in Self::without(known, argument).split_inclusive(is_gap) {
                let word = piece.trim_end_matches(is_gap);
                if !word.is_empty() {
                    expected = redact_word(word, expected, &mut shown);
                }
                shown.push_str(&piece[word.len()..]);
            }
            without_keys(&shown, MARK)
        })
    }
}

/// A variable's value if it looks like a secret, and the password of a URL in it.
fn secrets_in<'a>(name: &str, value: &'a str) -> impl Iterator<Item = &'a str> {
    let password = || Some(value.split_once("://")?.1.rsplit_once('@')?.0.split_once(':')?.1);
    looks_secret(name, value).then_some(value).into_iter().chain(password())
}

/// Appends a word to `shown` with any secret redacted, and returns what the next word is expected to be.
fn redact_word(word: &str, expected: Expected, shown: &mut String) -> Expected {
    let is_scheme = SCHEMES.iter().any(|scheme| word.eq_ignore_ascii_case(scheme));
    let names_secret = |name: &str| is_secret_name(name) || name.eq_ignore_ascii_case("authorization");
    let setting = word.match_indices(['=', ':']).map(|(at, _)| at).take(8).find(|at| {
        word[..*at].rsplit(['=', ':', '?', '/']).next().is_some_and(names_secret)
            || has_secret_prefix(&word[at + 1..])
    });
    let login = word.find("://").map(|at| at + 3).and_then(|start| {
        let authority = word[start..].split('/').next()?;
        Some(start..start + authority.rfind('@')?)
    });
    let secret = match (expected, word.find(':')) {
        (Expected::Secret, _) if !is_scheme && !word.starts_with('-') => Some(0..word.len()),
        (Expected::Login, Some(at)) if !word.contains("://") => Some(at + 1..word.len()),
        _ if has_secret_prefix(word) => Some(0..word.len()),
        _ => login.or(setting.map(|at| at + 1..word.len())),
    };
    // A variable's name is no secret.
    match secret.clone().filter(|it| !it.is_empty() && !word[it.clone()].starts_with('$')) {
        Some(secret) => shown.extend([&word[..secret.start], MARK, &word[secret.end..]]),
        None => shown.push_str(word),
    }
    match word {
        "-u" | "--user" => Expected::Login,
        _ if is_scheme && expected == Expected::Secret => Expected::Secret,
        _ if secret.is_some_and(|it| it.is_empty()) && !word.ends_with('=') => Expected::Secret,
        _ if word.starts_with("--") && !word.contains('=') && is_secret_name(word) => Expected::Secret,
        _ => Expected::Anything,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_and_the_rest_stays() {
        let mut redactor = Redactor::default();
        redactor.learn_environment(&[b"DB_PASSWORD=Known-Value".into(), b"PLAIN=ordinary".into()]);
        ["postgres", "my-postgres-9f3K", "9f3K-tail"]
            .iter()
            .for_each(|value| redactor.learn(value.as_bytes()));
        for (command, expected) in [
            ("echo|my-postgres-9f3K|(my-postgres-9f3K-tail)", "echo|#|(#)"),
            ("echo|é known-value.test|xKnown-Valuex ordinary", "echo|é #.test|x#x ordinary"),
            (
                "curl|-H|Authorization: Bearer abc|-H|X-Api-Key:abc",
                "curl|-H|Authorization: Bearer #|-H|X-Api-Key:#",
            ),
            ("curl|-u|me:abc|https://me:abc@a.test/x", "curl|-u|me:#|https://#@a.test/x"),
            ("curl|https://a.test/?access_token=abc&b=c", "curl|https://a.test/?access_token=#&b=c"),
            ("tool|--password|abc|--api-key=abc|file", "tool|--password|#|--api-key=#|file"),
            ("sh|-c|A_TOKEN=abc B=ghp_0123456789abcdef run; x $TOKEN", "sh|-c|A_TOKEN=# B=# run; x $TOKEN"),
            ("grep|-u|token|secret.txt|sk-learn", "grep|-u|token|secret.txt|sk-learn"),
        ] {
            let shown: Vec<_> = redactor.arguments(command.split('|').map(str::as_bytes)).collect();
            assert_eq!(shown.join("|").replace(MARK, "#"), expected);
        }
    }
}
