//! Quotes, escapes and variables, as BuildKit treats them.

use crate::build::pattern::Pattern;
use anyhow::{Context, Result, bail, ensure};
use std::iter::Peekable;
use std::str::Chars;

const MAX_DEPTH: usize = 64;
/// A few lines can double a value again and again.
const MAX_LENGTH: usize = 1 << 20;
/// Matching a pattern at every place of a value takes quadratic time.
const MAX_MATCHED_LENGTH: usize = 4096;

/// In the order in which they were first set.
#[derive(Clone, Default)]
pub struct Variables(pub Vec<(String, String)>);

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub fn set(&mut self, name: &str, value: &str) {
        match self.0.iter_mut().find(|(known, _)| known == name) {
            Some((_, old)) => *old = value.into(),
            None => self.0.push((name.into(), value.into())),
        }
    }

    /// As `NAME=value`.
    pub fn entries(&self) -> Vec<String> {
        self.0.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }
}

/// Splits off the first word. Its quotes and escapes stay, and keep white space in it.
pub fn first_word(text: &str, escape: char) -> (&str, &str) {
    let (text, mut quote) = (text.trim_start(), None);
    let mut chars = text.char_indices();
    while let Some((at, next)) = chars.next() {
        match quote {
            None if next.is_whitespace() => return (&text[..at], text[at..].trim_start()),
            Some(open) if next == open => quote = None,
            None | Some('"') if next == escape => drop(chars.next()),
            None if matches!(next, '"' | '\'') => quote = Some(next),
            _ => {}
        }
    }
    (text, "")
}

pub fn split(mut text: &str, escape: char) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let word;
        (word, text) = first_word(text, escape);
        Some(word).filter(|word| !word.is_empty())
    })
}

#[derive(Clone, Copy)]
pub struct Expander<'a> {
    /// Without them, `$` is an ordinary character.
    pub variables: Option<&'a Variables>,
    pub escape: char,
    /// False in a here-document, where a quote is an ordinary character.
    pub has_quotes: bool,
}

struct Scan<'a> {
    rules: Expander<'a>,
    chars: Peekable<Chars<'a>>,
    depth: usize,
}

/// Takes quotes and escapes out of a word, and leaves its variables.
pub fn unquote(word: &str) -> Result<String> {
    Expander { variables: None, escape: '\\', has_quotes: true }.expand(word)
}

impl Expander<'_> {
    pub fn expand(self, word: &str) -> Result<String> {
        Scan { rules: self, chars: word.chars().peekable(), depth: 0 }.until(None, false)
    }
}

impl Scan<'_> {
    /// Expands up to `stop`, and skips that. A pattern keeps its escapes.
    fn until(&mut self, stop: Option<char>, is_pattern: bool) -> Result<String> {
        let mut text = String::new();
        loop {
            ensure!(text.len() <= MAX_LENGTH, "a value is longer than 1 MiB");
            match self.chars.next() {
                next if next == stop => return Ok(text),
                None => bail!("a {} is missing after ${{", stop.unwrap_or('}')),
                Some('\'') if self.rules.has_quotes => {
                    text.extend(std::iter::from_fn(|| self.chars.next_if(|it| *it != '\'')));
                    self.chars.next().context("a single quote is not closed")?;
                }
                Some('"') if self.rules.has_quotes => text += &self.double_quoted()?,
                Some('$') => text += &self.dollar()?,
                Some(next) if next == self.rules.escape => {
                    text.extend(is_pattern.then_some('\\').into_iter().chain(self.chars.next()));
                }
                Some(next) => text.push(next),
            }
        }
    }

    fn double_quoted(&mut self) -> Result<String> {
        let (mut text, escape) = (String::new(), self.rules.escape);
        loop {
            ensure!(text.len() <= MAX_LENGTH, "a value is longer than 1 MiB");
            match self.chars.next().context("a double quote is not closed")? {
                '"' => return Ok(text),
                '$' => text += &self.dollar()?,
                next if next == escape => {
                    text.push(self.chars.next_if(|it| ['"', '$', escape].contains(it)).unwrap_or(next))
                }
                next => text.push(next),
            }
        }
    }

    fn name(&mut self) -> String {
        let chars = &mut self.chars;
        match chars.peek() {
            Some('0'..='9') => std::iter::from_fn(|| chars.next_if(char::is_ascii_digit)).collect(),
            Some('@' | '*' | '#' | '?' | '-' | '$' | '!') => chars.next().into_iter().collect(),
            _ => std::iter::from_fn(|| chars.next_if(|it| it.is_alphanumeric() || *it == '_')).collect(),
        }
    }

    fn dollar(&mut self) -> Result<String> {
        let Some(variables) = self.rules.variables else { return Ok("$".into()) };
        let is_braced = self.chars.next_if_eq(&'{').is_some();
        let name = self.name();
        if !is_braced {
            return Ok(if name.is_empty() { "$" } else { variables.get(&name).unwrap_or_default() }.into());
        }
        ensure!(!name.is_empty(), "${{ needs the name of a variable");
        ensure!(self.depth < MAX_DEPTH, "more than {MAX_DEPTH} variables are nested");
        self.depth += 1;
        let value = self.modified(&name, variables.get(&name));
        self.depth -= 1;
        value
    }

    /// Reads what follows the name in `${name...}`.
    fn modified(&mut self, name: &str, value: Option<&str>) -> Result<String> {
        let has_colon = self.chars.next_if_eq(&':').is_some();
        let present = value.filter(|value| !has_colon || !value.is_empty());
        let (value, operator) =
            (value.unwrap_or_default(), self.chars.next().context("a } is missing after ${")?);
        match (operator, has_colon) {
            ('}', false) => Ok(value.into()),
            ('-', _) => self.until(Some('}'), false).map(|default| present.map_or(default, String::from)),
            ('+', _) => self.until(Some('}'), false).map(|other| present.map(|_| other).unwrap_or_default()),
            ('?', _) => {
                let message = self.until(Some('}'), false)?;
                let message = if message.is_empty() { "it needs a value" } else { &message };
                present.map(String::from).with_context(|| format!("{name}: {message}"))
            }
            ('#' | '%' | '/', false) => {
                let is_doubled = self.chars.next_if_eq(&operator).is_some();
                let pattern =
                    Pattern::of_text(&self.until(Some(if operator == '/' { '/' } else { '}' }), true)?)?;
                ensure!(value.len() <= MAX_MATCHED_LENGTH, "{name} is too long for a pattern");
                let value: Vec<_> = value.chars().collect();
                match operator {
                    '/' => replace(&value, &pattern, &self.until(Some('}'), false)?, is_doubled),
                    _ => Ok(trim(&value, &pattern, operator == '#', is_doubled).iter().collect()),
                }
            }
            _ => bail!("${{{name}{}{operator}...}} is not supported", if has_colon { ":" } else { "" }),
        }
    }
}

fn trim<'a>(value: &'a [char], pattern: &Pattern, at_start: bool, is_greedy: bool) -> &'a [char] {
    if at_start {
        let ends = pattern.prefixes(value);
        return &value[*if is_greedy { ends.last() } else { ends.first() }.unwrap_or(&0)..];
    }
    let mut starts = (0..=value.len()).filter(|start| pattern.matches(&value[*start..]));
    &value[..if is_greedy { starts.next() } else { starts.next_back() }.unwrap_or(value.len())]
}

fn replace(mut value: &[char], pattern: &Pattern, with: &str, every: bool) -> Result<String> {
    let mut text = String::new();
    while let Some((first, rest)) = value.split_first() {
        ensure!(text.len() <= MAX_LENGTH, "a value is longer than 1 MiB");
        let Some(end @ 1..) = pattern.prefixes(value).pop() else {
            text.push(*first);
            value = rest;
            continue;
        };
        text += with;
        value = &value[end..];
        if !every {
            break;
        }
    }
    Ok(text.chars().chain(value.iter().copied()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(word: &str) -> Result<String> {
        let variables = [("a", "one two"), ("empty", ""), ("s", "foobarbaz"), ("p", "/x/y.tar.gz")];
        let variables = Variables(variables.map(|(name, value)| (name.into(), value.into())).into());
        Expander { variables: Some(&variables), escape: '\\', has_quotes: true }.expand(word)
    }

    #[test]
    fn words_expand_as_dockers_reference_says() {
        for (word, expected) in [
            ("$a.${a}_$a_$none", "one two.one two_"),
            (r#"'$a\' "$a \$a \" \n '" \$a \\ \n"#, r#"$a\ one two $a " \n ' $a \ n"#),
            ("$ $. a$ $1x $$", "$ $. a$ x "),
            ("${none:-d}${empty:-d}${empty-d}${none-$s}${a:-d}", "ddfoobarbazone two"),
            ("${none:+x}${empty:+x}${empty+y}${a:+${none:-'}'}}", "y}"),
            ("${s#f*b} ${s##f*b} ${s%b*} ${s%%b*} ${s#x}", "arbaz az foobar foo foobarbaz"),
            ("${s/ba/fo} ${s//ba/fo} ${s/b*/} ${s//?/.}", "fooforbaz fooforfoz foo ........."),
            (r"${p##*/} ${p%.*} ${p//\//-} ${empty?}", "y.tar.gz /x/y.tar -x-y.tar.gz "),
        ] {
            assert_eq!(expand(word).unwrap(), expected);
        }
        for wrong in [
            "'a",
            "\"a",
            "${a",
            "${}",
            "${a:-b",
            "${a:1}",
            "${a^}",
            "${empty:?}",
            "${s/a}",
            &"${a:-".repeat(9999),
        ] {
            assert!(expand(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn quotes_and_escapes_hold_a_word_together() {
        let words: Vec<_> = split(r#" a="b \" c"  d='e \' f\ g"#, '\\').collect();
        assert_eq!(words, [r#"a="b \" c""#, r"d='e \'", r"f\ g"]);
    }
}
