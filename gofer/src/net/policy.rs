//! The network policy: which names may be looked up, and which addresses reached. Nothing here does any I/O.

use super::{Cidr, Refusal, Rule};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// What is not the public internet, in IPv4.
const INTERNAL: [Cidr; 12] = [
    Cidr::v4([0, 0, 0, 0], 8),
    Cidr::v4([10, 0, 0, 0], 8),
    // Carriers' own networks, and Alibaba Cloud's metadata.
    Cidr::v4([100, 64, 0, 0], 10),
    Cidr::v4([127, 0, 0, 0], 8),
    // Azure's host agent.
    Cidr::v4([168, 63, 129, 16], 32),
    // Link-local, and most clouds' metadata.
    Cidr::v4([169, 254, 0, 0], 16),
    Cidr::v4([172, 16, 0, 0], 12),
    // Protocol assignments, and Oracle Cloud's metadata.
    Cidr::v4([192, 0, 0, 0], 24),
    Cidr::v4([192, 168, 0, 0], 16),
    Cidr::v4([198, 18, 0, 0], 15),
    Cidr::v4([224, 0, 0, 0], 4),
    Cidr::v4([240, 0, 0, 0], 4),
];
const GLOBAL_UNICAST: Cidr = Cidr::v6([0x2000, 0, 0, 0, 0, 0, 0, 0], 3);
/// The widest of IPv6's internal blocks, that of unique local addresses.
const WIDEST_INTERNAL_PREFIX: u8 = 7;
/// Addresses that a gateway turns into IPv4 ones.
pub(super) const NAT64: Cidr = Cidr::v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96);
pub(super) const SIX_TO_FOUR: Cidr = Cidr::v6([0x2002, 0, 0, 0, 0, 0, 0, 0], 16);
const TEREDO: Cidr = Cidr::v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 32);

#[derive(Clone, Debug)]
pub struct Policy {
    pub reach: Reach,
    pub rules: Vec<Rule>,
}

/// What is allowed without a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Nothing,
    Public,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    /// Allowed whatever is sent.
    Unconditional,
    /// Allowed by a host name, so the traffic must not name another host.
    ByName,
}

/// `None` for a public address. Otherwise the shortest prefix that a rule may have and still allow the address.
pub(super) fn internal_prefix(address: IpAddr) -> Option<u8> {
    let within = |bits: u128, start: u8| {
        internal_prefix(Ipv4Addr::from_bits(bits as u32).into()).map(|prefix| start + prefix)
    };
    match address {
        IpAddr::V4(_) => INTERNAL.iter().find(|block| block.contains(address)).map(|block| block.prefix),
        IpAddr::V6(own) if NAT64.contains(address) => within(own.to_bits(), NAT64.prefix),
        IpAddr::V6(own) if SIX_TO_FOUR.contains(address) => within(own.to_bits() >> 80, SIX_TO_FOUR.prefix),
        IpAddr::V6(_) if TEREDO.contains(address) => Some(TEREDO.prefix),
        IpAddr::V6(_) => (!GLOBAL_UNICAST.contains(address)).then_some(WIDEST_INTERNAL_PREFIX),
    }
}

pub(super) fn is_public(address: IpAddr) -> bool {
    internal_prefix(address).is_none()
}

impl Policy {
    /// Whether this allows any of what `rule` names.
    pub fn overlaps(&self, rule: &Rule) -> bool {
        let is_internal = |block: Cidr| internal_prefix(block.address).is_some_and(|it| it <= block.prefix);
        let is_public = !rule.is_localhost() && !rule.block().is_some_and(is_internal);
        self.reach == Reach::Everything
            || self.reach == Reach::Public && is_public
            || self.rules.iter().any(|own| own.overlaps(rule))
    }

    pub(super) fn may_look_up(&self, name: &str) -> bool {
        self.reach != Reach::Nothing || self.rules.iter().any(|rule| rule.has_name(name))
    }

    pub(super) fn allows_name(&self, name: &str, port: u16) -> bool {
        self.rules.iter().any(|rule| rule.has_name(name) && rule.has_port(port))
    }

    /// Whether a proxy may be asked for a name whose address the host cannot find, and so cannot check. Without a
    /// rule, the name must look like a public one.
    pub(super) fn may_pass_unresolved(&self, name: &str) -> bool {
        const PRIVATE: [&str; 8] =
            ["arpa", "corp", "home", "internal", "lan", "local", "localdomain", "localhost"];
        let is_public = |last: &str| last.starts_with(char::is_alphabetic) && !PRIVATE.contains(&last);
        self.rules.iter().any(|rule| rule.has_name(name))
            || self.reach != Reach::Nothing && name.rsplit_once('.').is_some_and(|(_, last)| is_public(last))
    }

    /// A block as wide as 0.0.0.0/0 is taken to mean its public addresses.
    pub(super) fn gives_address(&self, to: SocketAddr) -> bool {
        let address = to.ip().to_canonical();
        let mut blocks = self.rules.iter().filter(|rule| rule.has_port(to.port())).filter_map(Rule::block);
        blocks.any(|block| block.contains(address) && Some(block.prefix) >= internal_prefix(address))
            || self.rules.iter().any(|rule| rule.gives_loopback(to))
    }

    /// The rule by which `to` was allowed, with the name that it is for.
    pub(super) fn matching_rule<'a>(
        &self,
        to: SocketAddr,
        names: &[&'a str],
    ) -> (Option<&Rule>, Option<&'a str>) {
        let mut rules = self.rules.iter().filter(|rule| rule.has_port(to.port()));
        let named = |rule| Some((Some(rule), Some(*names.iter().find(|name| Rule::has_name(rule, name))?)));
        rules.clone().find_map(named).unwrap_or_else(|| {
            let has_address = |rule: &&Rule| {
                rule.gives_loopback(to) || rule.block().is_some_and(|it| it.contains(to.ip().to_canonical()))
            };
            (rules.find(has_address), names.first().copied())
        })
    }

    /// Whether `to` may be reached. `names` are those that the gofer has itself resolved to that address.
    pub(super) fn decide(&self, to: SocketAddr, names: &[&str]) -> Result<Permit, Refusal> {
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let (is_public, is_given) = (is_public(to.ip()), self.gives_address(to));
        let allowed_name = names.iter().find(|name| self.allows_name(name, to.port()));
        let shown_name = allowed_name.or(names.first()).map(|name| name.to_string());
        match self.reach {
            Reach::Everything => Ok(Permit::Unconditional),
            Reach::Public if is_public || is_given => Ok(Permit::Unconditional),
            _ if !is_public && !is_given => Err(Refusal::Internal(shown_name, to)),
            _ if is_public && is_given => Ok(Permit::Unconditional),
            _ if allowed_name.is_some() => Ok(Permit::ByName),
            _ if is_given => Ok(Permit::Unconditional),
            _ => Err(shown_name.map_or(Refusal::Address(to), |name| Refusal::Port(name, to.port()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(reach: Reach, rules: &[&str]) -> Policy {
        Policy { reach, rules: rules.iter().map(|rule| rule.parse().unwrap()).collect() }
    }

    fn at(address: &str, port: u16) -> SocketAddr {
        SocketAddr::new(address.parse().unwrap(), port)
    }

    #[test]
    fn internal_addresses_need_a_rule_of_their_own_in_every_spelling() {
        let plain = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 169.254.170.2 \
                     172.31.255.255 192.0.0.192 192.168.1.1 224.0.0.251 255.255.255.255";
        let spellings = plain.split(' ').flat_map(|address| {
            let [a, b, c, d] = address.parse::<Ipv4Addr>().unwrap().octets();
            let prefixed = ["", "::ffff:", "::", "64:ff9b::", "64:ff9b:1::", "::ffff:0:"]
                .map(|start| format!("{start}{address}"));
            prefixed.into_iter().chain([format!("2002:{a:x}{b:02x}:{c:x}{d:02x}::1")])
        });
        let native =
            ["::", "::1", "fe80::1", "fec0::1", "fd00:ec2::254", "fd20:ce::254", "ff02::1", "2001::1"];
        for address in spellings.chain(native.map(String::from)) {
            for reach in [Reach::Nothing, Reach::Public] {
                let verdict =
                    policy(reach, &["a.test", "0.0.0.0/0", "::/0"]).decide(at(&address, 80), &["a.test"]);
                assert!(matches!(verdict, Err(Refusal::Internal(..))), "{address}");
                assert_eq!(
                    policy(reach, &[&address]).decide(at(&address, 80), &[]),
                    Ok(Permit::Unconditional),
                    "{address}"
                );
            }
        }
    }

    #[test]
    fn a_rule_overlaps_a_policy_that_allows_a_part_of_it() {
        let (open, listed) =
            (policy(Reach::Public, &[]), policy(Reach::Nothing, &["*.a.test:443", "10.1.0.0/16"]));
        for (rule, overlaps_open, overlaps_listed) in [
            ("x.a.test", true, true),
            ("*.test", true, true),
            ("x.a.test:80", true, false),
            ("a.test", true, false),
            ("0.0.0.0/0", true, true),
            ("10.1.2.3", false, true),
            ("10.2.0.0/16", false, false),
            ("localhost", false, false),
        ] {
            let parsed = rule.parse().unwrap();
            assert_eq!(
                (open.overlaps(&parsed), listed.overlaps(&parsed)),
                (overlaps_open, overlaps_listed),
                "{rule}"
            );
        }
    }

    #[test]
    fn localhost_is_both_loopback_addresses() {
        let policy = policy(Reach::Nothing, &["LocalHost:80"]);
        for address in ["127.0.0.1", "::1", "::ffff:127.0.0.1"] {
            assert_eq!(policy.decide(at(address, 80), &[]), Ok(Permit::Unconditional));
            assert!(policy.decide(at(address, 81), &[]).is_err());
        }
        assert!(policy.decide(at("127.0.0.2", 80), &[]).is_err());
    }

    #[test]
    fn only_a_public_looking_name_goes_to_a_proxy_unresolved() {
        let policy = policy(Reach::Public, &["git.corp"]);
        assert!(policy.may_pass_unresolved("a.test") && policy.may_pass_unresolved("git.corp"));
        for name in ["10.0.0.1", "0x7f.0x1", "intranet", "wiki.corp", "a.localhost"] {
            assert!(!policy.may_pass_unresolved(name), "{name}");
        }
    }

    #[test]
    fn open_allows_public_addresses() {
        for address in ["1.1.1.1", "172.32.0.1", "::ffff:9.9.9.9", "64:ff9b::1.1.1.1", "2606:4700::1"] {
            let to = at(address, 443);
            assert_eq!(policy(Reach::Public, &[]).decide(to, &[]), Ok(Permit::Unconditional), "{address}");
            assert!(matches!(policy(Reach::Nothing, &[]).decide(to, &[]), Err(Refusal::Address(_))));
        }
    }

    #[test]
    fn a_name_allows_its_own_addresses_and_ports() {
        let policy = policy(Reach::Nothing, &["a.test:443", "*.b.test", "10.0.0.0/8:22"]);
        assert_eq!(policy.decide(at("192.0.2.1", 443), &["a.test"]), Ok(Permit::ByName));
        assert_eq!(policy.decide(at("192.0.2.1", 80), &["a.test"]), Err(Refusal::Port("a.test".into(), 80)));
        assert_eq!(policy.decide(at("::ffff:10.1.1.1", 22), &[]), Ok(Permit::Unconditional));
        assert!(policy.decide(at("10.1.1.1", 443), &["a.test"]).is_err());
        let with_address = self::policy(Reach::Nothing, &["a.test", "1.1.1.1:443"]);
        assert_eq!(with_address.decide(at("1.1.1.1", 443), &["a.test"]), Ok(Permit::Unconditional));
        assert!(policy.may_look_up("a.test") && policy.may_look_up("x.y.b.test"));
        assert!(!["b.test", "xb.test", "x.a.test", "a.test.x"].iter().any(|name| policy.may_look_up(name)));
    }
}
