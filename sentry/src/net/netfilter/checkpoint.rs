//! The record of a network namespace's rules and flows.

use super::{Flow, Ruleset, Transaction};
use crate::checkpoint::*;
use crate::net::NetNamespace;
use crate::net::packet::Tuple;
use crate::prelude::*;
use abi::netlink::flag;
use gofer_protocol::net::protocol::Transport;
use std::net::SocketAddr;

#[derive(Default, Serialize, Deserialize)]
pub struct NetfilterRecord {
    generation: u32,
    /// The netlink messages that list the ruleset, each as its `NFT_MSG_*` and its body.
    nf_tables: Vec<(u8, ByteBuf)>,
    conntrack: Vec<FlowRecord>,
}

#[derive(Serialize, Deserialize)]
struct FlowRecord {
    is_ping: bool,
    /// Each as its source and its destination.
    original: [Text<SocketAddr>; 2],
    reply: [Text<SocketAddr>; 2],
    has_seen_reply: bool,
    expires: i64,
}

impl NetfilterRecord {
    pub fn new(network: &NetNamespace, saver: &Saver) -> Self {
        let (ruleset, flows) = (network.netfilter.ruleset(), network.netfilter.conntrack.lock().flows());
        let messages = ruleset.tables.iter().flat_map(|table| {
            let (chains, rules) =
                (ruleset.chain_messages(table, |_| true), ruleset.rule_messages(table, false, |_, _| true));
            let sets = table.sets.iter().flat_map(|set| {
                [ruleset.set_message(table, set)].into_iter().chain(ruleset.element_messages(table, set.1))
            });
            [ruleset.table_message(table)].into_iter().chain(chains).chain(sets).chain(rules)
        });
        let save_flow = |flow: Flow| FlowRecord {
            is_ping: flow.original.transport == Transport::Ping,
            original: [flow.original.from, flow.original.to].map(Text),
            reply: [flow.reply.from, flow.reply.to].map(Text),
            has_seen_reply: flow.has_seen_reply,
            expires: saver.instant(flow.expires),
        };
        Self {
            generation: ruleset.generation,
            nf_tables: messages.map(|message| (message.kind as u8, message.body.into())).collect(),
            conntrack: flows.into_iter().map(save_flow).collect(),
        }
    }

    pub fn restore(self, network: &Arc<NetNamespace>, loader: &mut Loader) -> Result<()> {
        let replay = |empty: &Ruleset| {
            let mut transaction = Transaction::new(empty, &network.stack.budget);
            transaction.keeps_handles = true;
            for (kind, body) in &self.nf_tables {
                transaction.apply(*kind, flag::CREATE | flag::APPEND, body)?;
            }
            SysResult::Ok(Ruleset { generation: self.generation.max(1), ..transaction.commit()? })
        };
        network.netfilter.replace(replay).map_err(|error| match error {
            ENOMEM => out_of_memory(),
            _ => damaged("its netfilter rules are not valid"),
        })?;
        let is_of_one_family = |flow: &FlowRecord| {
            flow.original
                .iter()
                .chain(&flow.reply)
                .all(|address| address.0.is_ipv4() == flow.reply[0].0.is_ipv4())
        };
        check(self.conntrack.iter().all(is_of_one_family), "a tracked connection is not valid")?;
        let network = network.clone();
        loader.when_clocks_start(move |_, epoch| {
            for FlowRecord { is_ping, original, reply, has_seen_reply, expires } in self.conntrack {
                let transport = if is_ping { Transport::Ping } else { Transport::Udp };
                let [original, reply] =
                    [original, reply].map(|[Text(from), Text(to)]| Tuple { transport, from, to });
                let flow = Flow { original, reply, has_seen_reply, expires: epoch.instant(expires) };
                network.netfilter.conntrack.lock().insert(&network.stack.budget, flow);
            }
        });
        Ok(())
    }
}
