//! A second check on what the policy allows. It can change while the sandbox runs, and never allows anything by itself.

use super::policy::{NAT64, Permit, SIX_TO_FOUR};
use super::{Cidr, Refusal, Rule};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// These say where a request goes or how it is framed.
const RESERVED_HEADERS: [&str; 8] =
    ["connection", "content-length", "expect", "host", "te", "trailer", "transfer-encoding", "upgrade"];

/// The default lets everything pass.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Filter {
    /// Exceptions to `deny`.
    pub allow: Vec<Rule>,
    /// A block with a prefix of 0 stands for every address, of both families.
    pub deny: Vec<Cidr>,
    /// Addresses and blocks that are refused whatever `allow` says.
    pub never: Vec<Rule>,
    pub headers: Vec<HeaderRule>,
}

/// Headers to set on each HTTPS request to one host.
#[derive(Clone, Serialize, Deserialize)]
pub struct HeaderRule {
    /// One host, with its port.
    pub host: Rule,
    pub(super) fields: Vec<(String, String)>,
}

impl HeaderRule {
    /// `host` is `HOST[:PORT]`. No error quotes a value.
    pub fn new(host: &str, fields: Vec<(String, String)>) -> Result<Self, String> {
        let single = host.parse::<Rule>()?.single(super::secret::HTTPS);
        let (host, ..) = single.ok_or("headers are for one host, not for a wildcard or a block")?;
        for (name, value) in &fields {
            let parsed = http::HeaderName::try_from(name).map_err(|_| format!("{name:?} is not a header"))?;
            if RESERVED_HEADERS.contains(&parsed.as_str()) {
                return Err(format!("the header {name} cannot be set"));
            }
            http::HeaderValue::try_from(value).map_err(|_| format!("{name} has a control character"))?;
        }
        Ok(Self { host, fields })
    }
}

impl Filter {
    pub fn denies_all(&self) -> bool {
        self.deny.iter().any(|block| block.prefix == 0)
    }

    pub(super) fn may_look_up(&self, name: &str) -> bool {
        !self.denies_all() || self.allow.iter().any(|rule| rule.has_name(name))
    }

    pub(super) fn allows_name(&self, name: &str, port: u16) -> bool {
        self.allow.iter().any(|rule| rule.has_name(name) && rule.has_port(port))
    }

    /// As `Policy::decide`. A synthetic address stands for one that only a proxy knows, which may be a denied one.
    pub(super) fn decide(
        &self,
        to: SocketAddr,
        names: &[&str],
        is_synthetic: bool,
    ) -> Result<Permit, Refusal> {
        let address = to.ip().to_canonical();
        let has_address =
            |rule: &Rule| rule.has_port(to.port()) && rule.block().is_some_and(|it| it.contains(address));
        // A gateway could turn one of these into a denied address, too.
        let is_unknown = is_synthetic || NAT64.contains(address) || SIX_TO_FOUR.contains(address);
        let is_denied = self.deny.iter().any(|it| it.prefix == 0 || is_unknown || it.contains(address));
        let refusal = || Refusal::Filtered(names.first().map(|name| name.to_string()), Some(to));
        if self.never.iter().any(has_address) {
            Err(refusal())
        } else if !is_denied || !is_synthetic && self.allow.iter().any(has_address) {
            Ok(Permit::Unconditional)
        } else if names.iter().any(|name| self.allows_name(name, to.port())) {
            Ok(Permit::ByName)
        } else {
            Err(refusal())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(allow: &[&str], deny: &[&str], never: &[&str]) -> Filter {
        let rules = |texts: &[&str]| Vec::from_iter(texts.iter().map(|it| it.parse::<Rule>().unwrap()));
        let deny = rules(deny).iter().map(|rule| rule.block().unwrap()).collect();
        Filter { allow: rules(allow), deny, never: rules(never), headers: Vec::new() }
    }

    fn decide(filter: &Filter, to: &str, names: &[&str]) -> Option<Permit> {
        filter.decide(to.parse().unwrap(), names, false).ok()
    }

    #[test]
    fn allow_beats_deny_and_never_beats_allow() {
        let filter = filter(&["192.0.2.0/30", "a.test"], &["192.0.2.0/24"], &["192.0.2.1:80"]);
        assert_eq!(decide(&filter, "198.51.100.1:80", &[]), Some(Permit::Unconditional));
        assert_eq!(decide(&filter, "192.0.2.1:81", &[]), Some(Permit::Unconditional));
        assert_eq!(decide(&filter, "192.0.2.9:80", &["b.test", "a.test"]), Some(Permit::ByName));
        assert_eq!(decide(&filter, "192.0.2.1:80", &["a.test"]), None);
        for to in ["192.0.2.9:80", "[::ffff:192.0.2.9]:80", "[64:ff9b::192.0.2.9]:80"] {
            assert_eq!(decide(&filter, to, &["b.test"]), None, "{to}");
        }
        assert!(filter.decide("198.19.0.1:80".parse().unwrap(), &["b.test"], true).is_err());
    }

    #[test]
    fn denying_every_address_covers_ipv6_and_lookups() {
        let filter = filter(&["*.a.test"], &["0.0.0.0/0"], &[]);
        assert_eq!(decide(&filter, "[2001:db8::1]:80", &[]), None);
        assert!(filter.may_look_up("x.a.test") && !filter.may_look_up("b.test"));
    }

    #[test]
    fn a_header_cannot_redirect_or_split_a_request() {
        let rule = |host, name: &str, value: &str| HeaderRule::new(host, vec![(name.into(), value.into())]);
        assert_eq!(rule("a.test", "X-Key", "1").unwrap().host.to_string(), "a.test:443");
        for (host, name, value) in [
            ("*.test", "A", ""),
            ("a.test", "HOST", "b"),
            ("a.test", "A: b", ""),
            ("a.test", "A", "1\r\nB: 2"),
        ] {
            assert!(rule(host, name, value).is_err(), "{host} {name}");
        }
    }
}
