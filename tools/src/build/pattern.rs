//! The wildcards of a Dockerfile: in sources, in .dockerignore and in `${name#pattern}`.

use anyhow::{Context, Result, ensure};
use std::iter::Peekable;
use std::ops::RangeInclusive;
use std::str::Chars;

enum Token {
    Literal(char),
    /// One character that is, or is not, in the ranges.
    Class {
        is_negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    /// Any text without a slash.
    Name,
    /// Nothing, or any text that ends in a slash.
    Directories,
    Anything,
}

pub struct Pattern(Vec<Token>);

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

fn any_but(excluded: &[char]) -> Token {
    Token::Class { is_negated: true, ranges: excluded.iter().map(|it| *it..=*it).collect() }
}

/// Reads what follows `[`.
fn class(chars: &mut Peekable<Chars>) -> Option<Token> {
    let (is_negated, mut ranges) = (chars.next_if_eq(&'^').is_some(), Vec::new());
    let member = |chars: &mut Peekable<Chars>| match chars.next()? {
        '\\' => chars.next(),
        '-' | ']' => None,
        plain => Some(plain),
    };
    while ranges.is_empty() || chars.next_if_eq(&']').is_none() {
        let low = member(chars)?;
        ranges.push(low..=if chars.next_if_eq(&'-').is_some() { member(chars)? } else { low });
    }
    Some(Token::Class { is_negated, ranges })
}

impl Pattern {
    /// As Go's `filepath.Match`, and with .dockerignore's `**`.
    pub fn of_path(text: &str) -> Result<Self> {
        let (mut chars, mut tokens) = (text.chars().peekable(), Vec::new());
        let malformed = || format!("{text} is not a valid pattern");
        while let Some(next) = chars.next() {
            tokens.push(match next {
                '*' if chars.next_if_eq(&'*').is_some() => {
                    let has_slash = chars.next_if_eq(&'/').is_some();
                    // Docker takes `**.txt` for a suffix.
                    let is_suffix = tokens.is_empty() && !has_slash && !has_wildcard(&text[2..]);
                    if is_suffix || chars.peek().is_none() { Token::Anything } else { Token::Directories }
                }
                '*' => Token::Name,
                '?' => any_but(&['/']),
                '[' => class(&mut chars).with_context(malformed)?,
                '\\' => Token::Literal(chars.next().with_context(malformed)?),
                plain => Token::Literal(plain),
            });
        }
        Ok(Self(tokens))
    }

    /// For a variable's value: only `*` and `?` are special, and they match slashes too.
    pub fn of_text(text: &str) -> Result<Self> {
        ensure!(text.len() <= 4096, "a pattern is too long");
        let (mut chars, mut tokens) = (text.chars(), Vec::new());
        while let Some(next) = chars.next() {
            tokens.push(match next {
                '*' => Token::Anything,
                '?' => any_but(&[]),
                '\\' => Token::Literal(chars.next().unwrap_or('\\')),
                plain => Token::Literal(plain),
            });
        }
        Ok(Self(tokens))
    }

    /// The lengths of the prefixes of `text` that match, shortest first. It never backtracks.
    pub fn prefixes(&self, text: &[char]) -> Vec<usize> {
        let mut ends = vec![0];
        for token in &self.0 {
            let Some(&first) = ends.first() else { break };
            let step = |accepts: &dyn Fn(&char) -> bool| {
                ends.iter().filter(|end| text.get(**end).is_some_and(accepts)).map(|end| end + 1).collect()
            };
            let is_end = |at: usize| ends.binary_search(&at).is_ok();
            let rest = first..=text.len();
            ends = match token {
                Token::Literal(wanted) => step(&|it| it == wanted),
                Token::Class { is_negated, ranges } => {
                    step(&|it| ranges.iter().any(|range| range.contains(it)) != *is_negated)
                }
                Token::Name => {
                    let mut is_open = false;
                    rest.filter(|at| {
                        is_open = is_end(*at) || is_open && text[at - 1] != '/';
                        is_open
                    })
                    .collect()
                }
                Token::Directories => rest.filter(|at| is_end(*at) || text[at - 1] == '/').collect(),
                Token::Anything => rest.collect(),
            };
        }
        ends
    }

    pub fn matches(&self, text: &[char]) -> bool {
        self.prefixes(text).last() == Some(&text.len())
    }
}

pub fn chars(bytes: &[u8]) -> Vec<char> {
    String::from_utf8_lossy(bytes).chars().collect()
}

/// Makes a path absolute, from `base` if it is relative, and takes `.`, `..` and spare slashes out of it.
pub fn absolute(base: &str, path: &str) -> String {
    let mut names = Vec::new();
    for name in if path.starts_with('/') { "" } else { base }.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}
