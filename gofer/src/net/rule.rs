//! The rules of `--allow-host`.

use super::{Cidr, dns};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    host: Host,
    /// `None` for every port.
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Host {
    Name(String),
    /// Every name with this suffix, which starts with a dot.
    Suffix(String),
    Cidr(Cidr),
}

/// Unlike `str::parse`, it takes no sign.
fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn parse_block(text: &str) -> Result<Option<Cidr>, &'static str> {
    let (address, prefix) =
        text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    let Ok(address) = address.parse::<IpAddr>() else { return Ok(None) };
    let width = Cidr::single(address).prefix;
    let prefix = prefix.map_or(Some(width), number).filter(|prefix| *prefix <= width);
    let block = Cidr { address, prefix: prefix.ok_or("the length of the prefix is out of range")? };
    if block != block.network() {
        return Err("the address has bits set beyond its prefix");
    }
    let address = address.to_canonical();
    Ok(Some(Cidr { address, prefix: block.prefix - (width - Cidr::single(address).prefix) }))
}

fn parse_host(text: &str) -> Result<Host, &'static str> {
    if let Some(inner) = text.strip_prefix('[') {
        let block = parse_block(&inner.replacen(']', "", 1))?.filter(|_| inner.contains(']'));
        return block.map(Host::Cidr).ok_or("brackets must hold an IPv6 address or block");
    }
    if let Some(block) = parse_block(text)? {
        return Ok(Host::Cidr(block));
    }
    let parent = text.strip_prefix("*.");
    // A name that ends in a number is an address in some other spelling, such as 127.1 or 0x7f000001.
    let is_name = |name: &String| {
        !name
            .rsplit('.')
            .next()
            .is_some_and(|last| last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit()))
    };
    let name = dns::normal_name(parent.unwrap_or(text)).filter(is_name);
    let name = name.ok_or("expected a name, *.name, an address or a CIDR block, with an optional :PORT")?;
    Ok(if parent.is_some() { Host::Suffix(format!(".{name}")) } else { Host::Name(name) })
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("://") {
            return Err("give the host alone, not a URL");
        }
        // The colons of a bare IPv6 address are its own.
        let with_port =
            text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.contains([']', '/']));
        let Some((host, port)) = with_port else { return Ok(Self { host: parse_host(text)?, port: None }) };
        let port = number(port).filter(|port| *port != 0).ok_or("the port must be from 1 to 65535")?;
        Ok(Self { host: parse_host(host)?, port: Some(port) })
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.host {
            Host::Name(name) => write!(f, "{name}"),
            Host::Suffix(suffix) => write!(f, "*{suffix}"),
            Host::Cidr(block) if *block != Cidr::single(block.address) => {
                write!(f, "{}/{}", block.address, block.prefix)
            }
            Host::Cidr(Cidr { address: IpAddr::V6(address), .. }) => write!(f, "[{address}]"),
            Host::Cidr(block) => write!(f, "{}", block.address),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// Whether anyone can register a name directly below `domain`.
fn is_public_suffix(domain: &str) -> bool {
    const REGISTRIES: [&str; 9] = ["co", "com", "org", "net", "ac", "gov", "edu", "ne", "or"];
    const HOSTING: &str = "amazonaws.com s3.amazonaws.com cloudfront.net azurewebsites.net appspot.com run.app \
        github.io herokuapp.com vercel.app netlify.app workers.dev pages.dev ngrok.io trycloudflare.com";
    domain.split_once('.').is_none_or(|(first, rest)| REGISTRIES.contains(&first) && rest.len() == 2)
        || HOSTING.split(' ').any(|known| known == domain)
}

impl Rule {
    /// What the rule grants that its author is unlikely to want, as the rest of a sentence.
    pub fn danger(&self) -> Option<&'static str> {
        match &self.host {
            Host::Suffix(suffix) if is_public_suffix(&suffix[1..]) => {
                Some("covers a whole domain in which anyone can get a name")
            }
            _ if self.is_localhost() => Some("is in a private, loopback or cloud metadata range"),
            Host::Name(name) if name.starts_with("metadata.") => Some("is a cloud's metadata service"),
            Host::Cidr(block) if block.prefix < 7 => Some("covers much of the internet"),
            Host::Cidr(block) if super::policy::internal_prefix(block.address).is_some() => {
                Some("is in a private, loopback or cloud metadata range")
            }
            Host::Cidr(block) if block.prefix <= 8 => Some("covers much of the internet"),
            _ => None,
        }
    }

    /// If the rule names one host: the rule with a port, that host, and the port.
    pub(super) fn single(self, default_port: u16) -> Option<(Self, String, u16)> {
        let host = match &self.host {
            Host::Name(name) => name.clone(),
            Host::Cidr(block) if *block == Cidr::single(block.address) => block.address.to_string(),
            _ => return None,
        };
        let port = self.port.unwrap_or(default_port);
        Some((Self { port: Some(port), ..self }, host, port))
    }

    /// Whether the rules have a destination in common.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let covers = |wide: &Self, narrow: &Self| match &narrow.host {
            Host::Name(name) | Host::Suffix(name) => wide.has_name(name),
            Host::Cidr(block) => wide.block().is_some_and(|it| it.contains(block.address)),
        };
        self.port.is_none_or(|port| other.has_port(port)) && (covers(self, other) || covers(other, self))
    }

    pub(super) fn is_localhost(&self) -> bool {
        matches!(&self.host, Host::Name(name) | Host::Suffix(name) if dns::is_localhost(name))
    }

    /// Whether the rule allows this address by the name `localhost`, which programs resolve without a DNS query.
    pub(super) fn gives_loopback(&self, to: SocketAddr) -> bool {
        self.is_localhost() && self.has_port(to.port()) && dns::LOCALHOST.contains(&to.ip().to_canonical())
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    pub(super) fn has_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }

    /// `name` is as `normal_name` returns it.
    pub(super) fn has_name(&self, name: &str) -> bool {
        match &self.host {
            Host::Name(own) => own == name,
            Host::Suffix(suffix) => name.ends_with(suffix),
            Host::Cidr(_) => false,
        }
    }

    pub fn block(&self) -> Option<Cidr> {
        if let Host::Cidr(block) = self.host { Some(block) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_understood() {
        let unique_local = || Host::Cidr(Cidr::v6([0xfd00, 0, 0, 0, 0, 0, 0, 0], 8));
        for (text, host, port) in [
            ("PyPI.org.", Host::Name("pypi.org".into()), None),
            ("*.Example.com:443", Host::Suffix(".example.com".into()), Some(443)),
            ("10.0.0.0/8:22", Host::Cidr(Cidr::v4([10, 0, 0, 0], 8)), Some(22)),
            ("::ffff:10.0.0.0/104", Host::Cidr(Cidr::v4([10, 0, 0, 0], 8)), None),
            ("::1", Host::Cidr(Cidr::v6([0, 0, 0, 0, 0, 0, 0, 1], 128)), None),
            ("[::1]:80", Host::Cidr(Cidr::v6([0, 0, 0, 0, 0, 0, 0, 1], 128)), Some(80)),
            ("fd00::/8:80", unique_local(), Some(80)),
            ("[fd00::/8]:80", unique_local(), Some(80)),
            ("[fd00::]/8", unique_local(), None),
        ] {
            assert_eq!(text.parse(), Ok(Rule { host, port }), "{text}");
        }
    }

    #[test]
    fn malformed_rules_are_refused() {
        let names =
            ["", ".", "*", "*.", "a*.com", "a.*.com", "a..b", "a b", "https://a.com", "a.com/path", "é.com"];
        let ports = ["a.com:", "a.com:0", "a.com:65536", "a.com:+1", ":80"];
        let addresses = ["127.1", "2130706433", "0x7f000001", "010.0.0.1", "1.2.3.256", "[::1", "[a.com]"];
        for text in
            [&names[..], &ports, &addresses, &["10.0.0.0/33", "10.0.0.1/8", "::/129", "10.0.0.0/"]].concat()
        {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
