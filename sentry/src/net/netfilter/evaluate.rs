//! Runs a chain on a packet.

use super::Stop;
use super::conntrack::{STATUS_DESTINATION_NAT, STATUS_SEEN_REPLY, STATUS_SOURCE_NAT};
use super::expression::{Action, Field, Found, Nat, NatKind, Operand, REGISTERS, Span, Verdict};
use super::ruleset::{Chain, Rule, Table};
use super::set::Value;
use super::xtables::Test;
use crate::auth::UserNamespace;
use crate::net::device::{Interfaces, Link};
use crate::net::packet::{Packet, Tuple};
use abi::netfilter::{FAMILY_INET, FAMILY_IPV4, FAMILY_IPV6};
use std::net::IpAddr;
use std::ops::RangeInclusive;

/// A packet at a hook.
pub struct Evaluation<'a> {
    pub packet: &'a mut Packet,
    pub interfaces: &'a Interfaces,
    /// The owner of the network namespace, in whose terms rules name users.
    pub users: &'a UserNamespace,
    pub input: Option<&'a Link>,
    pub output: Option<&'a Link>,
    /// Of the packet's flow.
    pub status: u32,
    pub is_reply: bool,
}

/// What a NAT rule asks for.
pub struct Translation {
    pub kind: NatKind,
    pub address: Option<IpAddr>,
    pub ports: Option<RangeInclusive<u16>>,
}

enum Step {
    Verdict(Verdict),
    End(Result<Option<Translation>, Stop>),
}

struct Registers([u8; REGISTERS]);

impl Registers {
    /// The rest of the last register is zeroed.
    fn store(&mut self, span: &Span, value: &[u8]) {
        self.0[span.start..span.end.next_multiple_of(4)].fill(0);
        self.0[span.clone()].iter_mut().zip(value).for_each(|(byte, value)| *byte = *value);
    }

    fn array<const N: usize>(&self, span: &Span) -> [u8; N] {
        std::array::from_fn(|index| self.0[span.start + index])
    }

    fn translation(&self, nat: &Nat) -> Translation {
        let address = nat.address.as_ref().map(|address| match address {
            Operand::Given(address) => *address,
            Operand::Register(span) if span.len() == 4 => self.array::<4>(span).into(),
            Operand::Register(span) => self.array::<16>(span).into(),
        });
        let port = |port: &Operand<u16>| match port {
            Operand::Given(port) => *port,
            Operand::Register(span) => u16::from_be_bytes(self.array(span)),
        };
        let ports =
            nat.ports.as_ref().map(|[first, last]| port(first).min(port(last))..=port(first).max(port(last)));
        Translation { kind: nat.kind, address, ports }
    }
}

pub fn applies(family: u8, tuple: &Tuple) -> bool {
    family == FAMILY_INET || family == family_of(tuple)
}

fn family_of(tuple: &Tuple) -> u8 {
    if tuple.is_ipv6() { FAMILY_IPV6 } else { FAMILY_IPV4 }
}

impl Evaluation<'_> {
    /// The `NF_CT_STATE_BIT` of established or of new.
    fn state(&self) -> u16 {
        if self.status & STATUS_SEEN_REPLY != 0 { 1 << 1 } else { 1 << 3 }
    }

    fn address_type(&self, is_destination: bool) -> u8 {
        let Tuple { from, to, .. } = self.packet.tuple;
        self.interfaces.type_of(if is_destination { to } else { from }.ip())
    }

    fn owner(&self) -> Option<u32> {
        self.packet.owner.map(|uid| self.users.uids.show(uid))
    }

    /// `None` if the packet has no such field.
    fn field(&self, field: &Field, length: usize) -> Option<Vec<u8>> {
        let (packet, link) =
            (&*self.packet, |is_output: &bool| if *is_output { self.output } else { self.input });
        let part = |header: Vec<u8>, offset: &usize| Some(header.get(*offset..)?.get(..length)?.to_vec());
        let number = match field {
            Field::Constant(value) => return Some(value.clone()),
            Field::NetworkHeader(offset) => return part(packet.network_header(), offset),
            Field::TransportHeader(offset) => return part(packet.transport_header(), offset),
            Field::LinkName(side) => {
                return Some(link(side).map_or(Vec::new(), |link| link.name.clone().into()));
            }
            Field::LinkIndex(side) => link(side).map_or(0, |link| link.index),
            Field::Length => packet.length() as u32,
            Field::EtherType => u16::to_be(if packet.tuple.is_ipv6() { 0x86dd } else { 0x0800 }).into(),
            Field::Mark => packet.mark,
            Field::Owner => self.owner()?,
            Field::Family => family_of(&packet.tuple).into(),
            Field::Protocol => packet.tuple.protocol().into(),
            Field::ConntrackState => self.state().into(),
            Field::ConntrackDirection => self.is_reply.into(),
            Field::ConntrackStatus => self.status,
            Field::AddressType(side) => self.address_type(*side).into(),
        };
        Some(number.to_le_bytes().into())
    }

    fn holds(&self, test: &Test) -> bool {
        let (packet, Tuple { transport, from, to }) = (&*self.packet, self.packet.tuple);
        match test {
            Test::Transport(wanted) => transport == *wanted,
            Test::Ports { source, destination, ranges } => ranges.iter().any(|range| {
                *source && range.contains(&from.port()) || *destination && range.contains(&to.port())
            }),
            Test::TcpFlags { mask, value } => packet.tcp_flags() & mask == *value,
            Test::IcmpType(kind) => packet.icmp_type() == *kind,
            Test::AddressType(side, types) => types >> self.address_type(*side) & 1 != 0,
            // The bits for SNAT and DNAT lie two above those of the status.
            Test::ConntrackState(states) => {
                let translated = (self.status & (STATUS_SOURCE_NAT | STATUS_DESTINATION_NAT)) << 2;
                states & (self.state() | translated as u16) != 0
            }
            Test::Mark { value, mask } => packet.mark & mask == *value,
            Test::Owner(uids) => self.owner().is_some_and(|uid| uids.contains(&uid)),
        }
    }

    fn run_rule(&mut self, table: &Table, rule: &Rule, registers: &mut Registers) -> Step {
        for expression in &rule.expressions {
            let goes_on = match &expression.action {
                Action::Load(span, field) => {
                    self.field(field, span.len()).map(|value| registers.store(span, &value)).is_some()
                }
                Action::Compare(span, operation, value) => {
                    let order = registers.0[span.clone()].cmp(value);
                    [order.is_eq(), order.is_ne(), order.is_lt(), order.is_le(), order.is_gt(), order.is_ge()]
                        [*operation as usize]
                }
                Action::Within { source, from, to, is_inverted } => {
                    (&**from..=&**to).contains(&&registers.0[source.clone()]) != *is_inverted
                }
                Action::Bitwise { source, destination, mask, xor } => {
                    let bytes = registers.0[source.clone()].iter().zip(mask).zip(xor);
                    registers.store(
                        destination,
                        &Vec::from_iter(bytes.map(|((byte, mask), xor)| byte & mask ^ xor)),
                    );
                    true
                }
                Action::Lookup { set, source, outcome } => {
                    let element = table.sets[set].find(&registers.0[source.clone()]);
                    match (outcome, element.and_then(|element| element.value.as_ref())) {
                        (Found::Test { is_inverted }, _) => element.is_some() != *is_inverted,
                        (Found::Verdict, Some(Value::Verdict(verdict))) => return Step::Verdict(*verdict),
                        (Found::Store(span), Some(Value::Bytes(value))) => {
                            registers.store(span, value);
                            true
                        }
                        _ => false,
                    }
                }
                Action::Count(counter) => {
                    counter.add(self.packet.length());
                    true
                }
                Action::Match(tests) => {
                    tests.0.iter().all(|(test, is_inverted)| self.holds(test) != *is_inverted)
                }
                Action::SetMark { value, mask } => {
                    let value = match value {
                        Operand::Given(value) => *value,
                        Operand::Register(span) => u32::from_le_bytes(registers.array(span)),
                    };
                    self.packet.mark = self.packet.mark & !mask ^ value;
                    true
                }
                Action::Verdict(verdict) => return Step::Verdict(*verdict),
                Action::Nat(nat) if applies(nat.family, &self.packet.tuple) => {
                    return Step::End(Ok(Some(registers.translation(nat))));
                }
                Action::Nat(_) => true,
                Action::Reject(errors) => {
                    return Step::End(Err(Stop::Reject(errors[usize::from(self.packet.tuple.is_ipv6())])));
                }
            };
            if !goes_on {
                break;
            }
        }
        Step::Verdict(Verdict::Break)
    }

    pub fn spend(&mut self, steps: usize) -> Result<(), Stop> {
        self.packet.steps_left = self.packet.steps_left.checked_sub(steps).ok_or(Stop::Drop)?;
        Ok(())
    }

    /// `Ok` if the chain, which is on a hook, accepts the packet.
    pub fn run(&mut self, table: &Table, chain: &Chain) -> Result<Option<Translation>, Stop> {
        let (mut rules, mut callers, mut registers) =
            (chain.rules.iter(), Vec::new(), Registers([0; REGISTERS]));
        loop {
            let rule = rules.next();
            self.spend(1 + rule.map_or(0, |rule| rule.expressions.len()))?;
            match rule
                .map_or(Step::Verdict(Verdict::Return), |rule| self.run_rule(table, rule, &mut registers))
            {
                Step::End(outcome) => return outcome,
                Step::Verdict(Verdict::Accept) => return Ok(None),
                Step::Verdict(Verdict::Drop) => break,
                Step::Verdict(Verdict::Break) => {}
                Step::Verdict(Verdict::Jump(next)) => {
                    callers.push(std::mem::replace(&mut rules, table.chains[&next].rules.iter()))
                }
                Step::Verdict(Verdict::Goto(next)) => rules = table.chains[&next].rules.iter(),
                Step::Verdict(Verdict::Return) if let Some(caller) = callers.pop() => rules = caller,
                Step::Verdict(Verdict::Return) => {
                    let Some(base) = &chain.base else { break };
                    base.counter.as_ref().inspect(|counter| counter.add(self.packet.length()));
                    return if base.drops { Err(Stop::Drop) } else { Ok(None) };
                }
            }
        }
        Err(Stop::Drop)
    }
}
