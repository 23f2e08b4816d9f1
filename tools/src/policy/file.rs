//! Reading a policy from TOML. Whatever is not understood is refused, with its line.

use super::Policy;
use super::network::NetworkMode;
use super::toolchain::Toolchain;
use super::values::{self, Share, Variable};
use anyhow::{Context, Result, anyhow, ensure};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const VERSION: u64 = 1;
const MAX_SIZE: u64 = 1 << 20;
/// Characters that come with pasted text, and look like a space, like nothing or like a quote.
const INVISIBLE: [char; 6] = ['\u{a0}', '\u{ad}', '\u{200b}', '\u{202f}', '\u{2060}', '\u{feff}'];
const CURLY_QUOTES: [char; 4] = ['“', '”', '‘', '’'];

/// The byte offset of a mistake, and a message.
type ParseError = (usize, String);

/// Returns the reason why a key is not allowed, or `None` if it is.
type KeyFilter<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The keys of a policy file. All but the last are also the flags of `cloison do`.
pub const KEYS: [&str; 31] = [
    "workspace",
    "no-workspace",
    "workdir",
    "ro",
    "rw",
    "with",
    "env",
    "user",
    "rootfs",
    "image",
    "entrypoint",
    "disk",
    "hide",
    "protect",
    "writable-git",
    "review",
    "scope",
    "timeout",
    "detach",
    "name",
    "audit",
    "audit-limit",
    "task-id",
    "memory",
    "cpus",
    "pids",
    "allow-host",
    "network",
    "publish",
    "secret",
    "version",
];

fn suggest(wrong: &str, choices: &[&str]) -> String {
    let scored = choices.iter().map(|choice| (strsim::jaro_winkler(&wrong.to_lowercase(), choice), choice));
    match scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, choice)) => format!("did you mean \"{choice}\"?"),
        None => format!("expected one of {}", choices.join(", ")),
    }
}

fn choice<T: Copy>(text: &str, all: &[T], name: fn(T) -> &'static str) -> Result<T, String> {
    let names: Vec<_> = all.iter().copied().map(name).collect();
    all.iter().copied().find(|it| name(*it) == text).ok_or_else(|| suggest(text, &names))
}

/// A key of the file, with its value.
struct Entry<'a>(&'a str, &'a Spanned<DeValue<'a>>);

impl Entry<'_> {
    fn error<T>(&self, message: impl std::fmt::Display) -> Result<T, ParseError> {
        Err((self.1.span().start, format!("{}: {message}", self.0)))
    }

    fn text(&self) -> Result<String, ParseError> {
        match self.1.get_ref() {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Float(number) => Ok(number.to_string()),
            DeValue::Integer(number) => Ok(number.to_string()),
            other => self.error(format_args!("expected a string or a number, not this {}", other.type_str())),
        }
    }

    fn one<T, E: std::fmt::Display>(&self, parse: impl Fn(&str) -> Result<T, E>) -> Result<T, ParseError> {
        let text = self.text()?;
        parse(&text).or_else(|error| self.error(format_args!("invalid value {text:?}: {error}")))
    }

    /// A lone value is a list of one.
    fn list<T, E: std::fmt::Display>(
        &self,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Vec<T>, ParseError> {
        match self.1.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| Entry(self.0, item).one(&parse)).collect(),
            DeValue::Table(_) => self.error(format_args!("expected a list, as in {} = [\"...\"]", self.0)),
            _ => Ok(vec![self.one(parse)?]),
        }
    }

    /// Refuses a pattern with an invisible character or a line break, which would silently match no file.
    fn patterns<T: FromStr<Err: std::fmt::Display>>(&self) -> Result<Vec<T>, ParseError> {
        self.list(|text| match text.chars().find(|it| INVISIBLE.contains(it) || matches!(it, '\n' | '\r')) {
            Some('\n' | '\r') => Err("it has a line break; write a list, as in [\"a\", \"b\"]".into()),
            Some(odd) => {
                Err(format!("it has the character U+{:04X}; if a name has too, write * for it", odd as u32))
            }
            None => text.parse().map_err(|error: T::Err| error.to_string()),
        })
    }

    fn switch(&self) -> Result<bool, ParseError> {
        self.1.get_ref().as_bool().map_or_else(|| self.error("expected true or false, without quotes"), Ok)
    }
}

/// Makes a path absolute. `directory` has no symbolic links, so a leading `..` can be resolved lexically.
fn absolute_from(path: &Path, directory: &Path) -> PathBuf {
    let (mut start, mut rest) = (directory.to_owned(), path.components().peekable());
    while let Some(part) = rest.next_if(|part| matches!(part, Component::CurDir | Component::ParentDir)) {
        if part == Component::ParentDir {
            start.pop();
        }
    }
    start.extend(rest);
    start
}

/// Makes the path of an image that is a directory or an archive absolute, as other paths in a policy file are.
fn image_from(text: &str, directory: &Path) -> Result<String, &'static str> {
    match text.split_once(':') {
        Some((transport @ ("oci" | "docker-archive"), path)) => {
            let path = absolute_from(&values::expand(path.as_ref())?, directory);
            Ok(format!("{transport}:{}", path.to_str().ok_or("the path is not UTF-8")?))
        }
        _ => Ok(text.into()),
    }
}

impl Policy {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_unless(path, &|_| None)
    }

    pub fn read_unless(path: &Path, refusal: KeyFilter) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read the policy {}", path.display()))?;
        ensure!(bytes.len() as u64 <= MAX_SIZE, "{}: a policy may have at most 1 MiB", path.display());
        let absolute = std::path::absolute(path)?;
        let directory = absolute.parent().unwrap_or(&absolute).canonicalize()?;
        let text =
            str::from_utf8(&bytes).map_err(|error| (error.valid_up_to(), "save the file as UTF-8".into()));
        let policy =
            text.and_then(|text| Self::parse(text, &directory, refusal)).map_err(|(at, message)| {
                let line = 1 + bytes.iter().take(at).filter(|byte| **byte == b'\n').count();
                anyhow!("{}:{line}: {message}", path.display())
            })?;
        let file = Some(absolute_from(path, &std::env::current_dir().unwrap_or_default()));
        Ok(Self { file, digest: Some(crate::text::sha256(&[&bytes])), ..policy })
    }

    pub fn parse(text: &str, directory: &Path, refusal: KeyFilter) -> Result<Self, ParseError> {
        let table = DeTable::parse(text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let lines = text.strip_prefix('\u{feff}').unwrap_or(text);
            let line = lines.split('\n').nth(text.bytes().take(at).filter(|byte| *byte == b'\n').count());
            let line = line.unwrap_or_default();
            if line.trim_start().starts_with("```") {
                return (at, "this is a code fence of Markdown: remove it, and the one at the end".into());
            }
            match line.chars().find(|it| INVISIBLE.contains(it) || CURLY_QUOTES.contains(it)) {
                Some(odd) => {
                    (at, format!("{}; the line has the character U+{:04X}", error.message(), odd as u32))
                }
                None => (at, error.message().into()),
            }
        })?;
        let mut entries: Vec<_> = table.get_ref().iter().collect();
        // Check `version` first, so that a newer file gets an error about its version and not about its keys.
        entries.sort_by_key(|(key, _)| (key.get_ref() != "version", key.span().start));
        let mut policy = Self::default();
        for (key, value) in &entries {
            let entry = Entry(key.get_ref(), value);
            policy.set(&entry, directory)?;
            refusal(entry.0).map_or(Ok(()), |reason| entry.error(reason))?;
        }
        match entries.first() {
            Some((key, _)) if key.get_ref() == "version" => Ok(policy),
            _ => Err((0, format!("the policy has no version; start it with the line: version = {VERSION}"))),
        }
    }

    fn set(&mut self, entry: &Entry, directory: &Path) -> Result<(), ParseError> {
        let path = |text: &str| values::expand(text.as_ref()).map(|path| absolute_from(&path, directory));
        let share = |text: &str| {
            Share::parse(text.into()).map(|it| Share { source: absolute_from(&it.source, directory), ..it })
        };
        match entry.0 {
            "version" => match entry.one(values::parse_count)? {
                VERSION => {}
                newer => {
                    return entry
                        .error(format_args!("{newer} needs a newer cloison; this one reads {VERSION}"));
                }
            },
            "workspace" => self.workspace = Some(entry.one(path)?),
            "no-workspace" => self.no_workspace = entry.switch()?,
            "workdir" => self.workdir = Some(entry.one(values::parse_guest_path)?),
            "ro" => self.ro = entry.list(share)?,
            "rw" => self.rw = entry.list(share)?,
            "with" => {
                let several = |text: &str| {
                    text.split(',')
                        .map(|it| choice(it.trim(), &Toolchain::ALL, Toolchain::name))
                        .collect::<Result<Vec<_>, _>>()
                };
                self.with = entry.list(several)?.concat();
            }
            "env" => self.env = entry.list(|text| Variable::parse(text.into()))?,
            "user" => self.user = Some(entry.one(str::parse)?),
            "rootfs" => self.rootfs = Some(entry.one(path)?),
            "image" => self.image = Some(entry.one(|text| image_from(text, directory))?),
            "entrypoint" => self.entrypoint = Some(entry.text()?),
            "disk" => self.disk = Some(entry.one(values::parse_size)?),
            "hide" => self.hide = entry.patterns()?,
            "protect" => self.protect = entry.patterns()?,
            "writable-git" => self.writable_git = entry.switch()?,
            "review" => self.review = entry.switch()?,
            "name" => self.name = Some(entry.one(str::parse)?),
            "scope" => self.scope = entry.patterns()?,
            "timeout" => self.timeout = Some(entry.one(values::parse_duration)?),
            "detach" => self.detach = entry.switch()?,
            "audit" => self.audit = Some(entry.one(path)?),
            "audit-limit" => self.audit_limit = Some(entry.one(values::parse_size)?),
            "task-id" => self.task_id = Some(entry.text()?),
            "memory" => self.memory = Some(entry.one(values::parse_size)?),
            "cpus" => self.cpus = Some(entry.one(values::parse_cores)?),
            "pids" => self.pids = Some(entry.one(values::parse_count)?),
            "allow-host" => self.allow_host = entry.list(str::parse)?,
            "network" if !entry.1.get_ref().is_table() => {
                self.network = Some(entry.one(|text| choice(text, &NetworkMode::ALL, NetworkMode::name))?)
            }
            "secret" => self.secret = entry.list(str::parse)?,
            "publish" => self.publish = entry.list(str::parse)?,
            _ if entry.1.get_ref().is_table() => {
                return entry
                    .error("a policy has no sections: put each key at the top, named as its flag is");
            }
            key => {
                return Err((entry.1.span().start, format!("unknown key {key:?}; {}", suggest(key, &KEYS))));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_read() {
        for key in KEYS {
            let error =
                Policy::parse(&format!("{key} = 1979-05-27"), "/".as_ref(), &|_| None).err().unwrap().1;
            assert!(error.starts_with(&format!("{key}: expected")), "{error}");
        }
    }
}
