//! The expressions that rules are made of, and their netlink attributes.

use super::Hook;
use super::ruleset::Table;
use super::set::{Set, Values};
use super::xtables::{self, Match};
use crate::prelude::*;
use abi::netfilter::expression::*;
use abi::netfilter::{FAMILY_INET, FAMILY_IPV4, FAMILY_IPV6};
use abi::netlink::{Attributes, Message};
use std::net::IpAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The size of all the data registers.
pub const REGISTERS: usize = 64;

/// Some bytes of the registers.
pub type Span = Range<usize>;

pub struct Expression {
    name: String,
    /// Its attributes as they came, which is how they are listed.
    data: Vec<u8>,
    pub action: Action,
}

pub enum Action {
    Load(Span, Field),
    /// The operation is `NFT_CMP_*`.
    Compare(Span, u32, Vec<u8>),
    Within {
        source: Span,
        from: Vec<u8>,
        to: Vec<u8>,
        is_inverted: bool,
    },
    Bitwise {
        source: Span,
        destination: Span,
        mask: Vec<u8>,
        xor: Vec<u8>,
    },
    /// With a set's handle.
    Lookup {
        set: u64,
        source: Span,
        outcome: Found,
    },
    Count(Counter),
    Match(Match),
    /// Clears the bits of the mask, and then flips those of the value.
    SetMark {
        value: Operand<u32>,
        mask: u32,
    },
    Verdict(Verdict),
    Nat(Nat),
    /// With the error for IPv4 and for IPv6.
    Reject([Errno; 2]),
}

/// What a lookup does with the element that it finds.
pub enum Found {
    Test { is_inverted: bool },
    Verdict,
    Store(Span),
}

pub enum Field {
    Constant(Vec<u8>),
    /// With the offset in it.
    NetworkHeader(usize),
    TransportHeader(usize),
    Length,
    EtherType,
    Mark,
    /// Of the link that the packet leaves by if true, and else of the one that it came by.
    LinkIndex(bool),
    LinkName(bool),
    Owner,
    Family,
    Protocol,
    ConntrackState,
    ConntrackDirection,
    ConntrackStatus,
    /// Of the destination if true, and else of the source.
    AddressType(bool),
}

#[derive(Clone, Copy)]
pub enum Verdict {
    Accept,
    Drop,
    /// On to the next rule.
    Break,
    Return,
    /// With a chain's handle.
    Jump(u64),
    Goto(u64),
}

impl Verdict {
    pub fn parse(verdict: Attributes<'_>, table: &Table) -> SysResult<Self> {
        let target = || {
            let handle = table.chain_named(verdict.text(VERDICT_CHAIN))?;
            Some(handle).filter(|handle| table.chains[handle].base.is_none()).or_errno(EOPNOTSUPP)
        };
        Ok(match verdict.be32(VERDICT_CODE).or_errno(EINVAL)? as i32 {
            ACCEPT => Self::Accept,
            DROP => Self::Drop,
            CONTINUE | BREAK => Self::Break,
            RETURN => Self::Return,
            JUMP => Self::Jump(target()?),
            GOTO => Self::Goto(target()?),
            _ => return err(EINVAL),
        })
    }

    pub fn target(self) -> Option<u64> {
        if let Self::Jump(chain) | Self::Goto(chain) = self { Some(chain) } else { None }
    }

    pub fn encode(self, table: &Table) -> Message {
        let code = match self {
            Self::Accept => ACCEPT,
            Self::Drop => DROP,
            Self::Break => CONTINUE,
            Self::Return => RETURN,
            Self::Jump(_) => JUMP,
            Self::Goto(_) => GOTO,
        };
        let (verdict, names) =
            (Message::nest().with_be32(VERDICT_CODE, code as u32), self.target().into_iter());
        let verdict =
            names.fold(verdict, |nest, chain| nest.with_text(VERDICT_CHAIN, &table.chains[&chain].name));
        Message::nest().with_nest(DATA_VERDICT, verdict)
    }
}

pub enum Operand<T> {
    Given(T),
    Register(Span),
}

pub struct Nat {
    pub kind: NatKind,
    /// The family of the packets that it applies to, or `FAMILY_INET` for both.
    pub family: u8,
    /// Of a range of addresses, only the first is used.
    pub address: Option<Operand<IpAddr>>,
    pub ports: Option<[Operand<u16>; 2]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NatKind {
    Source,
    Destination,
    Masquerade,
    Redirect,
}

#[derive(Default)]
pub struct Counter {
    packets: AtomicU64,
    bytes: AtomicU64,
}

impl Counter {
    pub fn parse(data: Attributes<'_>) -> Self {
        let [packets, bytes] =
            [COUNTER_PACKETS, COUNTER_BYTES].map(|kind| data.be64(kind).unwrap_or(0).into());
        Self { packets, bytes }
    }

    pub fn add(&self, length: usize) {
        self.packets.fetch_add(1, Relaxed);
        self.bytes.fetch_add(length as u64, Relaxed);
    }

    pub fn encode(&self, resets: bool) -> Message {
        let read = |count: &AtomicU64| if resets { count.swap(0, Relaxed) } else { count.load(Relaxed) };
        Message::nest()
            .with_be64(COUNTER_BYTES, read(&self.bytes))
            .with_be64(COUNTER_PACKETS, read(&self.packets))
    }
}

impl Action {
    /// A bit for each `Hook` that it works on.
    pub fn hooks(&self) -> u8 {
        use Hook::*;
        let hooks: &[Hook] = match self {
            Self::Nat(Nat { kind: NatKind::Source, .. }) => &[Input, Postrouting],
            Self::Nat(Nat { kind: NatKind::Masquerade, .. }) => &[Postrouting],
            Self::Nat(_) => &[Prerouting, Output],
            Self::Reject(_) => &[Prerouting, Input, Forward, Output],
            _ => return u8::MAX,
        };
        hooks.iter().map(|hook| 1 << *hook as u8).sum()
    }
}

/// The error that an ICMP destination-unreachable message with this code gives a socket.
pub fn unreachable_error(is_ipv6: bool, code: u8) -> Errno {
    match (is_ipv6, code) {
        (false, 0 | 6 | 9 | 11) | (true, 0) => ENETUNREACH,
        (false, 2) => ENOPROTOOPT,
        (false, 3) | (true, 4) => ECONNREFUSED,
        (true, 1 | 5 | 6) => EACCES,
        _ => EHOSTUNREACH,
    }
}

fn missing<T>(what: &'static str) -> SysResult<T> {
    Err(unsupported(what, EOPNOTSUPP))
}

/// The attributes of one expression.
#[derive(Clone, Copy)]
struct Reader<'a>(Attributes<'a>);

impl Reader<'_> {
    fn number(self, kind: u16) -> SysResult<u32> {
        self.0.be32(kind).or_errno(EINVAL)
    }

    /// The `length` bytes from the start of the register that this attribute names.
    fn span(self, kind: u16, length: usize) -> SysResult<Span> {
        let start = match self.number(kind)? as usize {
            register @ 1..=4 => (register - 1) * 16,
            register @ 8..=23 => (register - 8) * 4,
            _ => return err(ERANGE),
        };
        Some(start..start + length).filter(|span| !span.is_empty() && span.end <= REGISTERS).or_errno(ERANGE)
    }

    fn value(self, kind: u16) -> SysResult<Vec<u8>> {
        Ok(self.0.nested(kind).and_then(|data| data.get(DATA_VALUE)).or_errno(EINVAL)?.into())
    }

    fn load(self, kind: u16, length: usize, field: Field) -> SysResult<Action> {
        Ok(Action::Load(self.span(kind, length)?, field))
    }

    fn immediate(self, table: &Table) -> SysResult<Action> {
        let Some(verdict) = self.0.nested(IMMEDIATE_DATA).and_then(|data| data.nested(DATA_VERDICT)) else {
            let value = self.value(IMMEDIATE_DATA)?;
            return self.load(IMMEDIATE_DREG, value.len(), Field::Constant(value));
        };
        Verdict::parse(verdict, table).map(Action::Verdict)
    }

    fn lookup(self, table: &Table) -> SysResult<Action> {
        let set = table.set_named(self.0, [LOOKUP_SET, LOOKUP_SET_ID])?;
        let (Set { key_length, values, .. }, is_inverted) =
            (&table.sets[&set], self.0.be32(LOOKUP_FLAGS) == Some(1));
        let outcome = match (self.0.be32(LOOKUP_DREG), values) {
            (None, _) => Found::Test { is_inverted },
            (Some(0), Some(Values::Verdicts)) if !is_inverted => Found::Verdict,
            (Some(_), Some(Values::Bytes(length))) if !is_inverted => {
                Found::Store(self.span(LOOKUP_DREG, *length)?)
            }
            _ => return err(EINVAL),
        };
        Ok(Action::Lookup { set, source: self.span(LOOKUP_SREG, *key_length)?, outcome })
    }

    fn payload(self) -> SysResult<Action> {
        let offset = self.number(PAYLOAD_OFFSET)? as usize;
        let field = match self.number(PAYLOAD_BASE)? {
            _ if self.0.get(PAYLOAD_DREG).is_none() => {
                return missing("an nf_tables rule that changes a header");
            }
            1 => Field::NetworkHeader(offset),
            2 => Field::TransportHeader(offset),
            _ => return missing("an nf_tables rule that reads a frame's header or a payload"),
        };
        self.load(PAYLOAD_DREG, self.number(PAYLOAD_LEN)? as usize, field)
    }

    /// The keys are `NFT_META_*`.
    fn meta(self) -> SysResult<Action> {
        let (length, field) = match (self.number(META_KEY)?, self.0.get(META_SREG).is_some()) {
            (3, true) => {
                return Ok(Action::SetMark { value: Operand::Register(self.span(META_SREG, 4)?), mask: !0 });
            }
            (0, false) => (4, Field::Length),
            (1, false) => (2, Field::EtherType),
            (3, false) => (4, Field::Mark),
            (key @ (4 | 5), false) => (4, Field::LinkIndex(key == 5)),
            (key @ (6 | 7), false) => (16, Field::LinkName(key == 7)),
            (10, false) => (4, Field::Owner),
            (15, false) => (1, Field::Family),
            (16, false) => (1, Field::Protocol),
            _ => return missing("a key of nf_tables' meta expression"),
        };
        self.load(META_DREG, length, field)
    }

    /// The keys are `NFT_CT_*`.
    fn conntrack(self) -> SysResult<Action> {
        match self.number(CT_KEY)? {
            0 => self.load(CT_DREG, 4, Field::ConntrackState),
            1 => self.load(CT_DREG, 1, Field::ConntrackDirection),
            2 => self.load(CT_DREG, 4, Field::ConntrackStatus),
            _ => missing("a key of nf_tables' ct expression"),
        }
    }

    fn bitwise(self) -> SysResult<Action> {
        if self.0.be32(BITWISE_OP).is_some_and(|operation| operation != 0) {
            return missing("a shift in an nf_tables rule");
        }
        let (length, mask, xor) =
            (self.number(BITWISE_LEN)? as usize, self.value(BITWISE_MASK)?, self.value(BITWISE_XOR)?);
        if mask.len() != length || xor.len() != length {
            return err(EINVAL);
        }
        let (source, destination) = (self.span(BITWISE_SREG, length)?, self.span(BITWISE_DREG, length)?);
        Ok(Action::Bitwise { source, destination, mask, xor })
    }

    fn ports(self, first: u16, last: u16) -> SysResult<Option<[Operand<u16>; 2]>> {
        let last = if self.0.get(last).is_some() { last } else { first };
        let ports = |_| Ok([self.span(first, 2)?, self.span(last, 2)?].map(Operand::Register));
        self.0.get(first).map(ports).transpose()
    }

    fn nat(self, table: &Table) -> SysResult<Action> {
        let kind = *[NatKind::Source, NatKind::Destination]
            .get(self.number(NAT_TYPE)? as usize)
            .or_errno(EOPNOTSUPP)?;
        let family = u8::try_from(self.number(NAT_FAMILY)?).or_errno(EAFNOSUPPORT)?;
        let length = match family {
            _ if ![FAMILY_INET, family].contains(&table.family) => err(EOPNOTSUPP),
            FAMILY_IPV4 => Ok(4),
            FAMILY_IPV6 => Ok(16),
            _ => err(EAFNOSUPPORT),
        };
        let address = self.0.get(NAT_ADDRESS).map(|_| self.span(NAT_ADDRESS, length?)).transpose()?;
        let ports = self.ports(NAT_PORT_MIN, NAT_PORT_MAX)?;
        Ok(Action::Nat(Nat { kind, family, address: address.map(Operand::Register), ports }))
    }

    /// The types are `NFT_REJECT_*`.
    fn reject(self) -> SysResult<Action> {
        let code = self.0.get(REJECT_CODE).and_then(|code| code.first().copied()).or_errno(EINVAL);
        Ok(Action::Reject(match self.number(REJECT_TYPE)? {
            0 => [unreachable_error(false, code?), unreachable_error(true, code?)],
            1 => [ECONNREFUSED; 2],
            2 => *[[ENETUNREACH; 2], [ECONNREFUSED; 2], [EHOSTUNREACH; 2], [EHOSTUNREACH, EACCES]]
                .get(usize::from(code?))
                .or_errno(EINVAL)?,
            _ => return err(EINVAL),
        }))
    }

    fn action(self, name: &str, table: &Table) -> SysResult<Action> {
        let own_address = |kind, ports| Action::Nat(Nat { kind, family: FAMILY_INET, address: None, ports });
        match name {
            "immediate" => self.immediate(table),
            "lookup" => self.lookup(table),
            "payload" => self.payload(),
            "meta" => self.meta(),
            "ct" => self.conntrack(),
            "bitwise" => self.bitwise(),
            "nat" => self.nat(table),
            "reject" => self.reject(),
            "counter" => Ok(Action::Count(Counter::parse(self.0))),
            "masq" => Ok(own_address(NatKind::Masquerade, self.ports(MASQ_PORT_MIN, MASQ_PORT_MAX)?)),
            "redir" => Ok(own_address(NatKind::Redirect, self.ports(REDIR_PORT_MIN, REDIR_PORT_MAX)?)),
            "cmp" => {
                let (operation, value) =
                    (Some(self.number(CMP_OP)?).filter(|it| *it <= 5), self.value(CMP_DATA)?);
                Ok(Action::Compare(self.span(CMP_SREG, value.len())?, operation.or_errno(EINVAL)?, value))
            }
            "range" => {
                let (from, to, is_inverted) =
                    (self.value(RANGE_FROM)?, self.value(RANGE_TO)?, self.number(RANGE_OP)? != 0);
                Ok(Action::Within { source: self.span(RANGE_SREG, from.len())?, from, to, is_inverted })
            }
            // `NFT_FIB_RESULT_ADDRTYPE`, of the source or the destination.
            "fib" => match (self.number(FIB_RESULT)?, self.number(FIB_FLAGS)?) {
                (3, flags @ (1 | 2)) => self.load(FIB_DREG, 4, Field::AddressType(flags == 2)),
                _ => missing("a result of nf_tables' fib expression"),
            },
            "match" | "target" => {
                let (extension, info) = self.0.text(XT_NAME).zip(self.0.get(XT_INFO)).or_errno(EINVAL)?;
                xtables::parse(name == "target", extension, self.number(XT_REVISION)?, table.family, info)
            }
            _ => {
                log::debug!("a rule has the expression {:?}", &name[..name.floor_char_boundary(32)]);
                Err(unsupported("an expression of nf_tables", ENOENT))
            }
        }
    }
}

impl Expression {
    pub fn parse(element: Attributes<'_>, table: &Table) -> SysResult<Self> {
        let (name, data) = (element.text(NAME).or_errno(EINVAL)?, element.nested(DATA).unwrap_or_default());
        Ok(Self { action: Reader(data).action(name, table)?, name: name.into(), data: data.0.into() })
    }

    /// `resets` zeroes a counter.
    pub fn encode(&self, table: &Table, resets: bool) -> Message {
        let data = match &self.action {
            Action::Count(counter) => counter.encode(resets),
            // Its chain may have been renamed, and an anonymous set is given its name here.
            Action::Verdict(verdict) if verdict.target().is_some() => {
                Message::nest().with_be32(IMMEDIATE_DREG, 0).with_nest(IMMEDIATE_DATA, verdict.encode(table))
            }
            Action::Lookup { set, .. } => Attributes(&self.data)
                .filter(|(kind, _)| ![LOOKUP_SET, LOOKUP_SET_ID].contains(kind))
                .fold(Message::nest().with_text(LOOKUP_SET, &table.sets[set].name), |nest, (kind, value)| {
                    nest.with(kind, value)
                }),
            _ => Message::new(0, &self.data[..]),
        };
        Message::nest().with_text(NAME, &self.name).with_nest(DATA, data)
    }
}
