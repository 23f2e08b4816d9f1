//! The URLs of a registry, of its token server, and of the places that it redirects to.

use anyhow::{Context, Result};
use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};
use ureq::http::Uri;

/// An absolute http or https URL with no login. It is shown without its path and query, which may hold a signature.
#[derive(Clone)]
pub struct Url(Uri);

impl Url {
    pub fn parse(text: &str) -> Result<Self> {
        let has_port =
            |uri: &Uri| uri.port().is_some() || uri.authority().map(|it| it.as_str()) == uri.host();
        let is_valid = |uri: &Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.authority().is_some_and(|it| !it.as_str().contains('@') && !it.host().is_empty())
                && has_port(uri)
        };
        text.parse().ok().filter(is_valid).map(Self).context("a URL is not http[s]://HOST[:PORT][/PATH]")
    }

    /// Resolves a `Location`.
    pub fn join(&self, location: &str) -> Result<Self> {
        let (scheme, path) = (self.0.scheme_str().unwrap_or_default(), self.0.path());
        let base = format!("{scheme}://{}", self.authority());
        Self::parse(&match location.find([':', '/', '?']).map(|at| location.split_at(at)) {
            Some((_, rest)) if rest.starts_with(':') => location.into(),
            Some(("", rest)) if rest.starts_with("//") => format!("{scheme}:{location}"),
            Some(("", rest)) if rest.starts_with('/') => format!("{base}{location}"),
            Some(("", _)) => format!("{base}{path}{location}"),
            _ => format!("{base}{}/{location}", path.rsplit_once('/').unwrap_or_default().0),
        })
    }

    pub fn with_query(&self, pairs: &[(&str, &str)]) -> Result<Self> {
        Self::parse(&format!("{}{}{}", self.0, if self.0.query().is_some() { '&' } else { '?' }, form(pairs)))
    }

    pub fn uri(&self) -> &Uri {
        &self.0
    }

    pub fn is_tls(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }

    /// The host, and the port if the URL has one.
    pub fn authority(&self) -> &str {
        self.0.authority().map_or("", |it| it.as_str())
    }

    /// In lower case, and without the brackets of an IPv6 address.
    pub fn host(&self) -> String {
        self.0.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase()
    }

    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or(if self.is_tls() { 443 } else { 80 })
    }

    pub fn origin(&self) -> (bool, String, u16) {
        (self.is_tls(), self.host(), self.port())
    }

    pub fn is_loopback(&self) -> bool {
        match self.host().as_str() {
            "localhost" => {
                ("localhost", 0).to_socket_addrs().is_ok_and(|mut all| all.all(|it| it.ip().is_loopback()))
            }
            host => host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()),
        }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{:.300}", self.0.scheme_str().unwrap_or_default(), self.authority())
    }
}

/// `application/x-www-form-urlencoded`
pub fn form(pairs: &[(&str, &str)]) -> String {
    let encode = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'~' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    let pair =
        |(key, value): &(&str, &str)| format!("{key}={}", value.bytes().map(encode).collect::<String>());
    pairs.iter().map(pair).collect::<Vec<_>>().join("&")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_resolve_against_the_request() {
        let base = Url::parse("https://a.test:5/v2/x/y?q").unwrap();
        for (location, expected) in [
            ("http://b.test/c?d", "http://b.test/c?d"),
            ("//b.test/c", "https://b.test/c"),
            ("/c?d=e:f", "https://a.test:5/c?d=e:f"),
            ("?r", "https://a.test:5/v2/x/y?r"),
            ("z/sha256:0", "https://a.test:5/v2/x/z/sha256:0"),
        ] {
            assert_eq!(base.join(location).unwrap().uri().to_string(), expected);
        }
        for location in ["file:///etc/passwd", "https://a.test@b.test/", "https://a.test:99999/", "/a b"] {
            assert!(base.join(location).is_err(), "{location}");
        }
    }

    #[test]
    fn only_loopback_addresses_are_loopback() {
        let is_loopback = |host| Url::parse(&format!("http://{host}/")).unwrap().is_loopback();
        assert!(["127.0.0.1", "127.8.0.1:5000", "[::1]:5000"].into_iter().all(is_loopback));
        assert!(
            !["127.0.0.1.a.test", "localhost.a.test", "0.0.0.0", "192.0.2.1"].into_iter().any(is_loopback)
        );
    }
}
