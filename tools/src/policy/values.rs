//! Parsers for the values of flags and policy keys, which have the same syntax.

use gofer::rules::Pattern;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

type Parsed<T> = Result<T, &'static str>;

/// `SRC[:DST]`
#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Share {
    pub source: PathBuf,
    pub target: Option<PathBuf>,
}

pub fn goes_up(path: &Path) -> bool {
    path.components().any(|part| part == Component::ParentDir)
}

/// Expands a leading `~`, and drops `.` and trailing slashes.
pub fn expand(path: &Path) -> Parsed<PathBuf> {
    let path = match path.strip_prefix("~") {
        Ok(rest) => {
            std::env::home_dir().ok_or("it starts with ~, but there is no home directory")?.join(rest)
        }
        Err(_) if path.as_os_str().is_empty() => return Err("the path is empty"),
        Err(_) => path.into(),
    };
    Ok(path.components().collect())
}

impl Share {
    /// A colon starts the destination only if an absolute path follows it, so a source may have colons in its name.
    pub fn parse(text: OsString) -> Parsed<Self> {
        let bytes = text.as_bytes();
        let path = |bytes| expand(OsStr::from_bytes(bytes).as_ref());
        let starts_target = |at: &usize| matches!(bytes[*at..], [b':', b'/', ..] | [b':', b'~', b'/', ..]);
        let Some(colon) = (0..bytes.len()).rfind(starts_target) else {
            return Ok(Self { source: path(bytes)?, target: None });
        };
        let target = Some(path(&bytes[colon + 1..])?).filter(|target| !goes_up(target));
        Ok(Self { source: path(&bytes[..colon])?, target: Some(target.ok_or("the destination has \"..\"")?) })
    }
}

/// `NAME[=VALUE]`
#[derive(Clone)]
pub struct Variable {
    pub name: OsString,
    /// `None` passes the caller's value in.
    pub value: Option<OsString>,
}

impl Variable {
    pub fn parse(text: OsString) -> Parsed<Self> {
        if text.as_bytes().contains(&0) {
            return Err("a variable cannot hold a NUL");
        }
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().filter(|name| !name.is_empty()).ok_or("a variable needs a name")?;
        Ok(Self { name: name.into(), value: parts.next().map(OsString::from) })
    }
}

/// A pattern, with the text that the user gave.
#[derive(Clone)]
pub struct Glob {
    pub text: String,
    pub pattern: Pattern,
    /// The text began with `~/`, which `pattern` leaves out.
    pub is_from_home: bool,
}

impl Glob {
    pub fn is_exception(&self) -> bool {
        self.text.starts_with('!')
    }

    /// Whether the pattern starts with a slash. It may then be relative to the workspace or to the host's root.
    pub fn is_absolute(&self) -> bool {
        self.text.strip_prefix('!').unwrap_or(&self.text).starts_with('/')
    }
}

impl FromStr for Glob {
    type Err = &'static str;

    fn from_str(text: &str) -> Parsed<Self> {
        let (sign, rest) = text.split_at(text.starts_with('!').into());
        let from_home = rest.strip_prefix("~/").map(|rest| format!("{sign}/{rest}"));
        Ok(Self {
            text: text.into(),
            pattern: from_home.as_deref().unwrap_or(text).parse()?,
            is_from_home: from_home.is_some(),
        })
    }
}

/// The name of a sandbox or a review. Its syntax makes it safe as a file name.
#[derive(Clone)]
pub struct Name(pub String);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Parsed<Self> {
        let is_valid = text.len() <= 128
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
        let expected =
            "expected a letter or digit, then up to 127 letters, digits, dots, dashes and underscores";
        is_valid.then(|| Self(text.into())).ok_or(expected)
    }
}

pub fn parse_guest_path(text: &str) -> Parsed<PathBuf> {
    let is_valid = text.starts_with('/') && !text.contains('\0');
    is_valid.then(|| text.into()).ok_or("expected an absolute path in the sandbox")
}

/// Units are powers of 1,024, however they are spelled.
pub fn parse_size(text: &str) -> Parsed<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix("ib").or(unit.strip_suffix(['b', 'i'])).unwrap_or(&unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1024f64.powi(power as i32));
    let bytes = bytes.filter(|bytes| (1048576.0..i64::MAX as f64).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or("expected a size of at least 1M, such as 512M or 4G")
}

pub const LONGEST_TIME: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// A bare number is seconds, as for timeout(1).
pub fn parse_duration(text: &str) -> Parsed<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // humantime would read 10M as ten months.
    let duration = seconds.or_else(|| humantime::parse_duration(&text.to_ascii_lowercase()).ok());
    duration
        .filter(|it| !it.is_zero() && *it <= LONGEST_TIME)
        .ok_or("expected a time, such as 90s, 10m or 1h30m")
}

pub fn parse_cores(text: &str) -> Parsed<f64> {
    text.parse()
        .ok()
        .filter(|cores| (0.01..=8192.0).contains(cores))
        .ok_or("expected a number of cores, such as 0.5 or 2")
}

pub fn parse_count(text: &str) -> Parsed<u64> {
    text.parse()
        .ok()
        .filter(|count| (1..=1 << 22).contains(count))
        .ok_or("expected a whole number from 1 to 4194304")
}
