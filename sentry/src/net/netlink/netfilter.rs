//! `NETLINK_NETFILTER`: batches of changes to nf_tables, questions about it, and the tracked flows.

use super::Reply;
use crate::net::NetNamespace;
use crate::net::netfilter::{self, Flow, Ruleset, Transaction};
use crate::net::packet::Tuple;
use crate::prelude::*;
use abi::netfilter::conntrack::*;
use abi::netfilter::expression::{XT_IS_TARGET, XT_NAME, XT_REVISION};
use abi::netfilter::*;
use abi::netlink::{self, Attributes, Header, Message, flag};
use gofer_protocol::net::protocol::Transport;
use std::net::SocketAddr;

/// `IPS_CONFIRMED`
const CONFIRMED: u32 = 1 << 3;

/// Applies all of a batch, whose first message is `begin`, or none. Returns each message that is to be answered.
pub fn serve_batch<'a>(
    network: &NetNamespace,
    begin: (Header, &'a [u8]),
    bytes: &'a [u8],
) -> Vec<(Header, &'a [u8], SysResult<()>)> {
    let mut answers = Vec::new();
    // An error is the whole batch's, or `None` if a message has its own.
    let apply = |ruleset: &Ruleset| {
        let (fixed, attributes) = Attributes::after::<NetfilterMessage>(begin.1).ok_or(EINVAL)?;
        // Old versions of nft give the subsystem in the host's byte order.
        if ![[0, SUBSYSTEM_TABLES], [SUBSYSTEM_TABLES, 0]].contains(&fixed.resource) {
            return Err(Some(EOPNOTSUPP));
        }
        if attributes.be32(BATCH_GENERATION).is_some_and(|seen| ![0, ruleset.generation].contains(&seen)) {
            return Err(Some(ERESTART));
        }
        let mut transaction = Transaction::new(ruleset, &network.stack.budget);
        for (request, body) in netlink::messages(bytes).skip(1) {
            let outcome = match request.kind.to_be_bytes() {
                _ if request.kind == BATCH_END => {
                    answers
                        .iter()
                        .all(|(_, _, outcome): &(_, _, SysResult<()>)| outcome.is_ok())
                        .then_some(())
                        .ok_or(None)?;
                    return transaction
                        .commit()
                        .inspect(|_| answers.push((request, body, Ok(()))))
                        .map_err(Some);
                }
                [SUBSYSTEM_TABLES, kind] => transaction.apply(kind, request.flags, body),
                _ => err(EINVAL),
            };
            answers.push((request, body, outcome));
        }
        Err(None)
    };
    let outcome = network.netfilter.replace(apply).or_else(|error| error.map_or(Ok(()), Err));
    answers.insert(0, (begin.0, begin.1, outcome));
    answers
}

pub fn serve(network: &NetNamespace, request: Header, body: &[u8]) -> SysResult<Reply> {
    let (fixed, attributes) = Attributes::after::<NetfilterMessage>(body).or_errno(EINVAL)?;
    let is_dump = request.flags & flag::DUMP != 0;
    let flows = || {
        let flows = network.netfilter.conntrack.lock().flows().into_iter();
        flows.filter(|flow| [0, family_of(flow)].contains(&fixed.family))
    };
    match request.kind.to_be_bytes() {
        [SUBSYSTEM_TABLES, kind] => match netfilter::get(&network.netfilter.ruleset(), kind, body)? {
            found if is_dump => Ok(Reply::Dump(found)),
            found => found.into_iter().next().map(Reply::One).or_errno(ENOENT),
        },
        [SUBSYSTEM_COMPAT, 0] => {
            let (name, is_target) =
                attributes.text(XT_NAME).zip(attributes.be32(XT_IS_TARGET)).or_errno(EINVAL)?;
            let known = netfilter::revisions(is_target != 0, name)?;
            let answer = Message::new(request.kind, &fixed)
                .with_text(XT_NAME, name)
                .with_be32(XT_REVISION, *known.end());
            let is_known = attributes.be32(XT_REVISION).is_some_and(|revision| known.contains(&revision));
            is_known.then(|| Reply::One(answer.with_be32(XT_IS_TARGET, is_target))).or_errno(EPROTONOSUPPORT)
        }
        // Netlink has no ports for an echo, and engines ask only about UDP.
        [SUBSYSTEM_CONNTRACK, GET] if is_dump => Ok(Reply::Dump(
            flows().filter(|flow| flow.original.transport == Transport::Udp).map(flow_message).collect(),
        )),
        [SUBSYSTEM_CONNTRACK, DELETE] => {
            let doomed = match attributes.nested(ORIGINAL).or(attributes.nested(REPLY)) {
                Some(tuple) => vec![parse_tuple(tuple).or_errno(ENOENT)?],
                None => flows().map(|flow| flow.original).collect(),
            };
            let table = &mut *network.netfilter.conntrack.lock();
            let missing = doomed.iter().filter(|tuple| table.remove(**tuple).is_none()).count();
            if missing == 1 && doomed.len() == 1 { err(ENOENT) } else { Ok(Reply::Done) }
        }
        _ => Err(unsupported("a request of netfilter's", EINVAL)),
    }
}

fn family_of(flow: &Flow) -> u8 {
    if flow.original.is_ipv6() { FAMILY_IPV6 } else { FAMILY_IPV4 }
}

fn encode_tuple(tuple: Tuple) -> Message {
    let source = if tuple.is_ipv6() { IPV6_SOURCE } else { IPV4_SOURCE };
    let addresses = Message::nest()
        .with_address(source, Some(tuple.from.ip()))
        .with_address(source + 1, Some(tuple.to.ip()));
    let ports = (Message::nest().with(PROTOCOL_NUMBER, &tuple.protocol()))
        .with(SOURCE_PORT, &tuple.from.port().to_be_bytes())
        .with(SOURCE_PORT + 1, &tuple.to.port().to_be_bytes());
    Message::nest().with_flagged_nest(TUPLE_IP, addresses).with_flagged_nest(TUPLE_PROTOCOL, ports)
}

fn parse_tuple(tuple: Attributes<'_>) -> Option<Tuple> {
    let (addresses, ports) = (tuple.nested(TUPLE_IP)?, tuple.nested(TUPLE_PROTOCOL)?);
    let side = |side: u16| {
        let address = addresses.address(IPV4_SOURCE + side).or(addresses.address(IPV6_SOURCE + side))?;
        Some(SocketAddr::new(address, u16::from_be_bytes(ports.get(SOURCE_PORT + side)?.try_into().ok()?)))
    };
    Some(Tuple { transport: Transport::Udp, from: side(0)?, to: side(1)? })
        .filter(|tuple| ports.get(PROTOCOL_NUMBER) == Some(&[tuple.protocol()]))
}

fn flow_message(flow: Flow) -> Message {
    let fixed = NetfilterMessage { family: family_of(&flow), version: 0, resource: [0; 2] };
    Message::new(u16::from_be_bytes([SUBSYSTEM_CONNTRACK, NEW]), &fixed)
        .with_flagged_nest(ORIGINAL, encode_tuple(flow.original))
        .with_flagged_nest(REPLY, encode_tuple(flow.reply))
        .with_be32(STATUS, flow.status() | CONFIRMED)
        .with_be32(TIMEOUT, flow.expires.remaining().as_secs() as u32)
}
