//! One line of gitignore syntax, split into the names of an absolute host path.

use unicode_normalization::UnicodeNormalization;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pattern {
    pub(super) parts: Vec<Part>,
    /// The pattern began with `!`, and cancels the matches of earlier patterns.
    pub(super) negated: bool,
    pub(super) directories_only: bool,
    /// The pattern starts at a fixed directory, and does not match at every depth.
    pub(super) anchored: bool,
    /// How many `..` the pattern began with.
    pub(super) parent_steps: usize,
    pub(super) ignores_case: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Name(Vec<u8>),
    /// With its text, which it matches too: whoever writes `app[v2]` may well mean a directory of that name.
    Glob(Vec<Token>, Vec<u8>),
    /// `**`: any number of directories.
    AnyDepth,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Token {
    Byte(u8),
    /// A bracket expression, as a bitmap of the 256 byte values.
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

/// Folds case through upper case, so that letters such as the long s become their usual forms. File systems that ignore
/// case also treat composed and decomposed accents as equal.
fn fold(name: &[u8]) -> Vec<u8> {
    String::from_utf8_lossy(name).to_uppercase().to_lowercase().nfd().collect::<String>().into_bytes()
}

impl Part {
    fn parse(mut text: &[u8]) -> Result<Self, &'static str> {
        if text == b"**" {
            return Ok(Self::AnyDepth);
        }
        if !text.iter().any(|byte| b"*?[\\".contains(byte)) {
            return Ok(Self::Name(text.into()));
        }
        let (mut tokens, whole) = (Vec::new(), text);
        while let Some(first) = text.split_off_first() {
            tokens.push(match first {
                b'*' => Token::Star,
                b'?' => Token::Set([u128::MAX; 2]),
                b'[' => parse_set(&mut text)?,
                b'\\' => Token::Byte(*text.split_off_first().ok_or("a name ends in a backslash")?),
                byte => Token::Byte(*byte),
            });
        }
        Ok(Self::Glob(tokens, whole.into()))
    }

    /// The name that it stands for, if it has no wildcard.
    pub(super) fn plain(&self) -> Option<Vec<u8>> {
        match self {
            Self::Name(name) => Some(name.clone()),
            Self::Glob(tokens, _) => tokens
                .iter()
                .map(|token| if let Token::Byte(byte) = token { Some(*byte) } else { None })
                .collect(),
            Self::AnyDepth => None,
        }
    }

    /// The names that it spells out.
    pub(super) fn spellings(&self) -> impl Iterator<Item = Vec<u8>> {
        self.plain().into_iter().chain(if let Self::Glob(_, text) = self { Some(text.clone()) } else { None })
    }

    pub(super) fn matches(&self, name: &[u8], ignores_case: bool) -> bool {
        match self {
            Self::AnyDepth => true,
            Self::Name(text) | Self::Glob(_, text)
                if text == name || ignores_case && fold(text) == fold(name) =>
            {
                true
            }
            Self::Name(_) => false,
            Self::Glob(tokens, text) => {
                let fits_folded = || match Self::parse(&fold(text)) {
                    Ok(Self::Glob(tokens, _)) => Self::fit(&tokens, &fold(name)),
                    _ => false,
                };
                Self::fit(tokens, name) || ignores_case && fits_folded()
            }
        }
    }

    fn fit(tokens: &[Token], name: &[u8]) -> bool {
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
        let parent_steps = std::iter::from_fn(|| names.next_if_eq(&"..")).count();
        let part = |name: &str| match name {
            ".." => Err("a pattern can have .. only at its start"),
            _ => Part::parse(name.as_bytes()),
        };
        let mut parts = names.map(part).collect::<Result<Vec<_>, _>>()?;
        match parts.last() {
            None => return Err("the pattern names nothing; * matches every file"),
            Some(Part::AnyDepth) => parts.push(Part::Glob(vec![Token::Star], b"*".into())),
            Some(_) => {}
        }
        if !anchored {
            parts.insert(0, Part::AnyDepth);
        }
        parts.dedup_by(|one, other| *one == Part::AnyDepth && *other == Part::AnyDepth);
        Ok(Self {
            parts,
            negated,
            directories_only: text.ends_with('/'),
            anchored,
            parent_steps,
            ignores_case: false,
        })
    }
}

impl Pattern {
    pub fn is_anchored(&self) -> bool {
        self.anchored
    }

    /// Makes the pattern case-insensitive if `wanted`, for a file system that ignores case.
    pub fn ignoring_case(self, wanted: bool) -> Self {
        Self { ignores_case: wanted, ..self }
    }
}
