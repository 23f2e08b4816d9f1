//! Names of images, by Docker's rules: `[HOST/]REPOSITORY[:TAG][@DIGEST]`.

use super::digest::{Digest, is_hex};
use anyhow::{Context, Result, ensure};
use std::fmt;

pub const DOCKER_HUB: &str = "docker.io";
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// With its port, if it has one.
    pub host: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

/// Whether a source is a layout or an archive on the host.
pub fn is_file(source: &str) -> bool {
    ["oci:", "oci-archive:", "docker-archive:"].iter().any(|start| source.starts_with(start))
}

/// Whether a source can only be an id, or the start of one.
pub fn is_id(source: &str) -> bool {
    source.starts_with("sha256:") || Digest::from_hex(source).is_ok()
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_parts(text).with_context(|| format!("{text:.400} is not a name for an image"))
    }

    /// Like `parse`, for a name that is to be given to an image.
    pub fn parse_tag(text: &str) -> Result<Self> {
        ensure!(!text.contains('@'), "{text:.400} has a digest, so it cannot be given to an image");
        let is_taken = |name: &str| is_file(name) || is_id(name);
        let reference = Self::parse(text);
        ensure!(
            !is_taken(text) && !reference.as_ref().is_ok_and(|it| is_taken(&it.familiar())),
            "{text:.400} would be taken for a source or an id, so it cannot be a name"
        );
        reference
    }

    fn parse_parts(text: &str) -> Result<Self> {
        ensure!(!(text.len() == 64 && is_hex(text)), "it has the form of an id");
        let (text, digest) = text.split_once('@').map_or((text, None), |(name, it)| (name, Some(it)));
        let (name, tag) =
            text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((text, "latest"));
        ensure!(is_tag(tag), "a tag has up to {MAX_TAG} letters, digits, `_`, `.` and `-`");
        let names_host = |first: &str| {
            first == "localhost" || first.contains(|it: char| matches!(it, '.' | ':' | 'A'..='Z'))
        };
        let (host, path) =
            name.split_once('/').filter(|(first, _)| names_host(first)).unwrap_or((DOCKER_HUB, name));
        ensure!(is_host(host), "its registry is not a host with an optional port");
        ensure!(
            path.split('/').all(is_component),
            "a repository has lower-case letters and digits, with `.`, `_`, `-` or `/` between them"
        );
        ensure!(name.len() <= MAX_NAME, "it is longer than {MAX_NAME} characters");
        let host = if host == "index.docker.io" { DOCKER_HUB } else { host };
        let library = if host == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let version = match digest {
            Some(digest) => Version::Digest(digest.to_string().try_into()?),
            None => Version::Tag(tag.into()),
        };
        Ok(Self { host: host.into(), repository: format!("{library}{path}"), version })
    }

    /// The manifest with this digest in the same repository.
    pub fn at(&self, digest: Digest) -> Self {
        Self { version: Version::Digest(digest), ..self.clone() }
    }

    /// The host and the repository, without what Docker leaves out.
    pub fn familiar_repository(&self) -> String {
        let short = self.repository.strip_prefix("library/").filter(|rest| !rest.contains('/'));
        let short = short.unwrap_or(&self.repository);
        let is_same = |it: Self| it.host == self.host && it.repository == self.repository;
        if Self::parse_parts(short).is_ok_and(is_same) {
            short.into()
        } else {
            format!("{}/{}", self.host, self.repository)
        }
    }

    pub fn familiar(&self) -> String {
        format!("{}{}{}", self.familiar_repository(), self.version.separator(), self.version.as_str())
    }
}

impl Version {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Tag(tag) => tag,
            Self::Digest(digest) => digest.as_str(),
        }
    }

    fn separator(&self) -> char {
        if matches!(self, Self::Tag(_)) { ':' } else { '@' }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}{}{}", self.host, self.repository, self.version.separator(), self.version.as_str())
    }
}

fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn is_component(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_separator)
}

fn is_host(text: &str) -> bool {
    let (host, port) = text.rsplit_once(':').filter(|(_, port)| !port.contains(']')).unwrap_or((text, "1"));
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_valid = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_valid && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_and_shortened_as_by_docker() {
        for (given, full, familiar) in [
            ("python", "docker.io/library/python:latest", "python:latest"),
            ("python:3.12", "docker.io/library/python:3.12", "python:3.12"),
            ("index.docker.io/library/a", "docker.io/library/a:latest", "a:latest"),
            ("user/a__b.c--d", "docker.io/user/a__b.c--d:latest", "user/a__b.c--d:latest"),
            ("library/a/b", "docker.io/library/a/b:latest", "library/a/b:latest"),
            ("docker.io/a.b/c", "docker.io/a.b/c:latest", "docker.io/a.b/c:latest"),
            ("localhost/a", "localhost/a:latest", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000", "localhost:5000"),
            ("host:5000/a/b:V_1", "host:5000/a/b:V_1", "host:5000/a/b:V_1"),
            ("[::1]:5000/a", "[::1]:5000/a:latest", "[::1]:5000/a:latest"),
        ] {
            let reference = Reference::parse(given).unwrap();
            assert_eq!((reference.to_string().as_str(), reference.familiar().as_str()), (full, familiar));
        }
    }

    #[test]
    fn a_digest_overrides_a_tag() {
        let digest = Digest::of(b"");
        assert_eq!(Reference::parse(&format!("a:1@{digest}")).unwrap().familiar(), format!("a@{digest}"));
    }

    #[test]
    fn bad_names_are_refused() {
        let (id, long) = ("a".repeat(64), "z".repeat(256));
        let names =
            ["", "A", "a/", "/a", "a//b", "a..b", "a/../b", "a:", "a:-b", "a b", "a@sha256:0", "a___b"];
        for name in names.into_iter().chain(["u:p@h/a", "h:x/a", "h:99999/a", "-h.x/a", "a?b", &id, &long]) {
            assert!(Reference::parse(name).is_err(), "{name}");
        }
    }

    #[test]
    fn no_name_can_stand_in_for_an_id_or_a_file() {
        let id = Digest::of(b"").to_string();
        for name in [&id, "oci:dir", "oci-archive:file", "docker-archive:file"] {
            for start in ["", "library/", "docker.io/", "index.docker.io/library/"] {
                assert!(Reference::parse_tag(&format!("{start}{name}")).is_err(), "{start}{name}");
            }
        }
    }

    proptest::proptest! {
        #[test]
        fn both_forms_of_a_name_mean_the_same(text in proptest::collection::vec(0..10usize, 0..8)) {
            let parts = ["a", "B", "0", "/", ":", ".", "-", "library/", "docker.io/", "localhost"];
            if let Ok(reference) = Reference::parse(&text.iter().map(|it| parts[*it]).collect::<String>()) {
                assert_eq!(Reference::parse(&reference.to_string()).unwrap(), reference);
                assert_eq!(Reference::parse(&reference.familiar()).unwrap(), reference);
            }
        }
    }
}
