//! One line of gitignore syntax, split into the names of an absolute host path.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub(super) parts: Vec<Part>,
    /// It began with `!`, and takes back what earlier patterns gave.
    pub(super) negated: bool,
    pub(super) directories_only: bool,
    /// It says where it starts, and does not match at every depth.
    anchored: bool,
    /// How many `..` it began with.
    ascents: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Name(Vec<u8>),
    Glob(Vec<Token>),
    /// `**`: any number of directories.
    AnyDepth,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Token {
    Byte(u8),
    /// One of these 256 bits.
    Set([u128; 2]),
    Star,
}

fn class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"digit" => u8::is_ascii_digit,
        b"lower" => u8::is_ascii_lowercase,
        b"punct" => u8::is_ascii_punctuation,
        b"space" => u8::is_ascii_whitespace,
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}

/// Reads what follows a `[`.
fn parse_set(text: &mut &[u8]) -> Result<Token, &'static str> {
    let inverted = matches!(text, [b'!' | b'^', ..]);
    *text = &text[usize::from(inverted)..];
    let mut bits = [0u128; 2];
    loop {
        let is_empty = bits == [0; 2];
        let mut add = |byte: u8| bits[usize::from(byte >> 7)] |= 1 << (byte & 127);
        *text = match *text {
            [] => return Err("a [ is never closed"),
            [b']', rest @ ..] if !is_empty => {
                *text = rest;
                return Ok(Token::Set(if inverted { bits.map(|half| !half) } else { bits }));
            }
            [b'[', b':', rest @ ..] => {
                let end = rest.windows(2).position(|pair| pair == b":]").ok_or("a [: is never closed")?;
                (0..=u8::MAX).filter(class(&rest[..end]).ok_or("no such character class")?).for_each(add);
                &rest[end + 2..]
            }
            [low, b'-', high, rest @ ..] if *high != b']' => {
                (*low..=*high).for_each(add);
                rest
            }
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                add(*byte);
                rest
            }
        };
    }
}

impl Part {
    fn parse(mut text: &[u8]) -> Result<Self, &'static str> {
        if text == b"**" {
            return Ok(Self::AnyDepth);
        }
        let mut tokens = Vec::new();
        while let Some(first) = text.split_off_first() {
            tokens.push(match first {
                b'*' => Token::Star,
                b'?' => Token::Set([u128::MAX; 2]),
                b'[' => parse_set(&mut text)?,
                b'\\' => Token::Byte(*text.split_off_first().ok_or("a name ends in a backslash")?),
                byte => Token::Byte(*byte),
            });
        }
        let bytes = tokens.iter().map(|token| if let Token::Byte(byte) = token { Some(*byte) } else { None });
        Ok(bytes.collect::<Option<_>>().map_or(Self::Glob(tokens), Self::Name))
    }

    pub(super) fn matches(&self, name: &[u8]) -> bool {
        let tokens = match self {
            Self::Name(own) => return own == name,
            Self::AnyDepth => return true,
            Self::Glob(tokens) => tokens,
        };
        // Only the last star is ever tried again, so no name makes this slow.
        let (mut token, mut at, mut star) = (0, 0, None);
        while let Some(&byte) = name.get(at) {
            let fits = match tokens.get(token) {
                Some(Token::Star) => {
                    token += 1;
                    star = Some((token, at));
                    continue;
                }
                Some(Token::Byte(own)) => *own == byte,
                Some(Token::Set(bits)) => bits[usize::from(byte >> 7)] >> (byte & 127) & 1 == 1,
                None => false,
            };
            (token, at) = match &mut star {
                _ if fits => (token + 1, at + 1),
                Some((after, from)) => {
                    *from += 1;
                    (*after, *from)
                }
                None => return false,
            };
        }
        tokens[token..].iter().all(|token| *token == Token::Star)
    }
}

impl std::str::FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let trimmed = text.trim_end_matches([' ', '\r']);
        let text = if trimmed.ends_with('\\') { text.get(..=trimmed.len()).unwrap_or(text) } else { trimmed };
        let (negated, text) = text.strip_prefix('!').map_or((false, text), |rest| (true, rest));
        let anchored = text.trim_end_matches('/').contains('/') && !text.starts_with("**/");
        let mut names = text.split('/').filter(|name| !matches!(*name, "" | ".")).peekable();
        let ascents = std::iter::from_fn(|| names.next_if_eq(&"..")).count();
        let part = |name: &str| match name {
            ".." => Err("a pattern can have .. only at its start"),
            _ => Part::parse(name.as_bytes()),
        };
        let mut parts = names.map(part).collect::<Result<Vec<_>, _>>()?;
        match parts.last() {
            None => return Err("the pattern names nothing; * matches every file"),
            Some(Part::AnyDepth) => parts.push(Part::Glob(vec![Token::Star])),
            Some(_) => {}
        }
        if !anchored {
            parts.insert(0, Part::AnyDepth);
        }
        parts.dedup_by(|one, other| *one == Part::AnyDepth && *other == Part::AnyDepth);
        Ok(Self { parts, negated, directories_only: text.ends_with('/'), anchored, ascents })
    }
}

fn names_of(path: &Path) -> Vec<Part> {
    let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
    names.map(|name| Part::Name(name.as_os_str().as_bytes().into())).collect()
}

impl Pattern {
    /// Matches this absolute path, whatever characters it has.
    pub fn exactly(path: &Path) -> Self {
        Self { parts: names_of(path), negated: false, directories_only: false, anchored: true, ascents: 0 }
    }

    /// What it would mean in a .gitignore in this directory.
    pub fn below(&self, directory: &Path) -> Self {
        let mut parts = names_of(directory);
        parts.truncate(parts.len().saturating_sub(self.ascents));
        parts.extend_from_slice(&self.parts);
        Self { parts, anchored: true, ascents: 0, ..*self }
    }

    pub fn is_anchored(&self) -> bool {
        self.anchored
    }

    /// The one path that it matches, or the topmost if only its depth is free.
    pub fn plain_path(&self) -> Option<std::path::PathBuf> {
        let names = self.parts.iter().filter(|part| **part != Part::AnyDepth).map(|part| match part {
            Part::Name(name) if !self.negated => Some(std::ffi::OsStr::from_bytes(name)),
            _ => None,
        });
        [Some("/".as_ref())].into_iter().chain(names).collect()
    }
}
