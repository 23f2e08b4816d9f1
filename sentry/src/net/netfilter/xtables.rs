//! The matches and targets of iptables, which iptables-nft puts in rules with their old structures.

use super::expression::{Action, Nat, NatKind, Operand, unreachable_error};
use crate::prelude::*;
use abi::netfilter::{FAMILY_IPV4, FAMILY_IPV6};
use gofer_protocol::net::protocol::Transport;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use zerocopy::FromBytes;

/// Each with its latest revision, and whether it is a target.
const EXTENSIONS: [(&str, u32, bool); 16] = [
    ("addrtype", 1, false),
    ("comment", 0, false),
    ("conntrack", 3, false),
    ("icmp", 0, false),
    ("icmp6", 0, false),
    ("mark", 1, false),
    ("multiport", 1, false),
    ("owner", 1, false),
    ("tcp", 0, false),
    ("udp", 0, false),
    ("DNAT", 2, true),
    ("MARK", 2, true),
    ("MASQUERADE", 0, true),
    ("REDIRECT", 0, true),
    ("REJECT", 0, true),
    ("SNAT", 2, true),
];

/// `NF_NAT_RANGE_*`
const MAP_IPS: u32 = 1;
const PROTO_SPECIFIED: u32 = 2;
const PROTO_OFFSET: u32 = 32;

/// Tests that must all hold, each with whether it is inverted.
pub struct Match(pub Vec<(Test, bool)>);

pub enum Test {
    Transport(Transport),
    /// One of the ranges has the source port or the destination port, of those two that are asked about.
    Ports {
        source: bool,
        destination: bool,
        ranges: Vec<RangeInclusive<u16>>,
    },
    TcpFlags {
        mask: u8,
        value: u8,
    },
    IcmpType(u8),
    /// A bit for each `RTN_*`, of the destination if true.
    AddressType(bool, u16),
    /// `NF_CT_STATE_BIT`s, and those for SNAT and DNAT.
    ConntrackState(u16),
    Mark {
        value: u32,
        mask: u32,
    },
    Owner(RangeInclusive<Uid>),
}

/// `ENOENT` if there is no such extension.
pub fn revisions(is_target: bool, name: &str) -> SysResult<RangeInclusive<u32>> {
    let known = EXTENSIONS.iter().find(|known| (known.0, known.2) == (name, is_target));
    let Some(&(_, latest, _)) = known else {
        log::debug!("iptables has asked for the extension {:?}", &name[..name.floor_char_boundary(32)]);
        return Err(unsupported("an extension of iptables", ENOENT));
    };
    // iptables still uses the first for some of these.
    Ok(if name.ends_with("NAT") { 0 } else { latest }..=latest)
}

/// An extension's structure.
#[derive(Clone, Copy)]
struct Info<'a>(&'a [u8]);

impl Info<'_> {
    fn at<T: FromBytes>(self, offset: usize) -> SysResult<T> {
        crate::net::options::parse(self.0.get(offset..).unwrap_or_default())
    }

    /// `struct xt_tcp` and `struct xt_udp` start with two ranges.
    fn ports(self, transport: Transport, inverted: u8) -> SysResult<Vec<(Test, bool)>> {
        let side = |source: bool, [first, last]: [u16; 2]| Test::Ports {
            source,
            destination: !source,
            ranges: vec![first..=last],
        };
        Ok(vec![
            (Test::Transport(transport), false),
            (side(true, self.at(0)?), inverted & 1 != 0),
            (side(false, self.at(4)?), inverted & 2 != 0),
        ])
    }

    /// `struct xt_multiport_v1`. A port whose flag is set starts a range.
    fn multiport(self) -> SysResult<Vec<(Test, bool)>> {
        let ([sides, count], ports, flags): ([u8; 2], [u16; 15], [u8; 15]) =
            (self.at(0)?, self.at(2)?, self.at(32)?);
        let mut ports = ports.into_iter().zip(flags).take(count.into());
        let ranges = std::iter::from_fn(|| {
            let (first, flag) = ports.next()?;
            Some(first..=if flag != 0 { ports.next()?.0 } else { first })
        });
        let test = Test::Ports { source: sides != 1, destination: sides != 0, ranges: ranges.collect() };
        Ok(vec![(test, self.at::<u8>(47)? != 0)])
    }

    /// `None` for an option that is not supported.
    fn tests(self, name: &str) -> SysResult<Option<Vec<(Test, bool)>>> {
        Ok(match name {
            "comment" => Some(Vec::new()),
            "udp" => Some(self.ports(Transport::Udp, self.at(8)?)?),
            "multiport" => Some(self.multiport()?),
            "tcp" => {
                let [option, mask, value, inverted]: [u8; 4] = self.at(8)?;
                let mut tests = self.ports(Transport::Tcp, inverted)?;
                tests.push((Test::TcpFlags { mask, value }, inverted & 4 != 0));
                (option == 0).then_some(tests)
            }
            "icmp" | "icmp6" => {
                let [kind, least_code, _, inverted]: [u8; 4] = self.at(0)?;
                let is_any = kind == u8::MAX && name == "icmp";
                // An echo's code is 0, so no packet has a type with another.
                let kind = if least_code == 0 { kind } else { u8::MAX };
                Some(vec![(
                    if is_any { Test::Transport(Transport::Ping) } else { Test::IcmpType(kind) },
                    inverted != 0,
                )])
            }
            "addrtype" => {
                let (types, flags): ([u16; 2], u32) = (self.at(0)?, self.at(4)?);
                let sides = (0..2).filter(|side| types[*side] != 0);
                let tests =
                    sides.map(|side| (Test::AddressType(side == 1, types[side]), flags >> side & 1 != 0));
                (flags < 4).then(|| tests.collect())
            }
            "conntrack" => {
                // `XT_CONNTRACK_STATE`, and the flag which says that it was written as `-m state`.
                let [asked, inverted, states]: [u16; 3] = self.at(146)?;
                (asked & !(1 << 13) == 1).then(|| vec![(Test::ConntrackState(states), inverted & 1 != 0)])
            }
            "mark" => {
                Some(vec![(Test::Mark { value: self.at(0)?, mask: self.at(4)? }, self.at::<u8>(8)? != 0)])
            }
            _ => {
                let ([first, last], [asked, inverted]): ([Uid; 2], [u8; 2]) = (self.at(0)?, self.at(16)?);
                (asked == 1).then(|| vec![(Test::Owner(first..=last), inverted & 1 != 0)])
            }
        })
    }

    /// `struct nf_nat_range`, or for IPv4's first revisions `struct nf_nat_ipv4_multi_range_compat`.
    fn nat(self, kind: NatKind, family: u8, revision: u32) -> SysResult<Action> {
        let has_address = matches!(kind, NatKind::Source | NatKind::Destination);
        let (start, ports) = if (family, revision) == (FAMILY_IPV4, 0) { (4, 16) } else { (0, 36) };
        let (flags, ports): (u32, [[u8; 2]; 2]) = (self.at(start)?, self.at(ports)?);
        if flags & PROTO_OFFSET != 0 {
            return Err(unsupported("a shifted range of ports in NAT", EOPNOTSUPP));
        }
        let address = match family {
            _ if !has_address || flags & MAP_IPS == 0 => None,
            FAMILY_IPV4 => Some(IpAddr::from(self.at::<[u8; 4]>(start + 4)?)),
            _ => Some(IpAddr::from(self.at::<[u8; 16]>(4)?)),
        };
        let ports = (flags & PROTO_SPECIFIED != 0)
            .then(|| ports.map(|port| Operand::Given(u16::from_be_bytes(port))));
        Ok(Action::Nat(Nat { kind, family, address: address.map(Operand::Given), ports }))
    }

    /// `enum ipt_reject_with` or `enum ip6t_reject_with`.
    fn reject(self, is_ipv6: bool) -> SysResult<Action> {
        let code = match (is_ipv6, self.at::<u32>(0)?) {
            (false, with @ 0..=3) | (true, with @ 0..=4) => with,
            (false, with @ (5 | 6)) => with + 4,
            (false, 7) => 3,
            (false, 8) => 13,
            (true, 6) => 4,
            (true, with @ (7 | 8)) => with - 2,
            _ => return err(EINVAL),
        };
        Ok(Action::Reject([unreachable_error(is_ipv6, code as u8); 2]))
    }
}

pub fn parse(is_target: bool, name: &str, revision: u32, family: u8, info: &[u8]) -> SysResult<Action> {
    if !revisions(is_target, name)?.contains(&revision) || ![FAMILY_IPV4, FAMILY_IPV6].contains(&family) {
        return err(ENOENT);
    }
    let info = Info(info);
    match name {
        "DNAT" => info.nat(NatKind::Destination, family, revision),
        "SNAT" => info.nat(NatKind::Source, family, revision),
        "MASQUERADE" => info.nat(NatKind::Masquerade, family, revision),
        "REDIRECT" => info.nat(NatKind::Redirect, family, revision),
        "REJECT" => info.reject(family == FAMILY_IPV6),
        "MARK" => Ok(Action::SetMark { value: Operand::Given(info.at(0)?), mask: info.at(4)? }),
        _ => Ok(Action::Match(Match(
            info.tests(name)?.ok_or_else(|| unsupported("an option of a match of iptables", EOPNOTSUPP))?,
        ))),
    }
}
