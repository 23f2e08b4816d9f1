//! One packet's way through the hooks of one network namespace: filtering, tracking and NAT.

use super::conntrack::{Conntrack, Flow};
use super::evaluate::{Evaluation, Translation, applies};
use super::expression::NatKind;
use super::ruleset::{BaseChain, Ruleset};
use super::{Hook, Stop};
use crate::net::NetNamespace;
use crate::net::device::{Interfaces, LOOPBACK, Link, Path};
use crate::net::packet::{Packet, Tuple};
use crate::prelude::*;
use gofer_protocol::net::protocol::Transport;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

/// `NF_IP_PRI_NAT_DST` and `NF_IP_PRI_NAT_SRC`: where among a hook's chains those of NAT run, whatever their own priorities.
const NAT_PRIORITIES: [i32; 2] = [-100, 100];

pub struct Pass<'a> {
    network: &'a NetNamespace,
    interfaces: &'a Interfaces,
    ruleset: Arc<Ruleset>,
    /// Where the flow is tracked, if not in the namespace's table.
    own_table: Option<&'a mut Conntrack>,
    flow: Flow,
    is_reply: bool,
    /// The flow is new, and in no table yet.
    is_unconfirmed: bool,
    /// Whether NAT has decided on the destination, and on the source.
    is_decided: [bool; 2],
    /// Where to find another source port, if the flow's is taken.
    source_ports: RangeInclusive<u16>,
}

impl<'a> Pass<'a> {
    pub fn new(
        network: &'a NetNamespace,
        interfaces: &'a Interfaces,
        ruleset: Arc<Ruleset>,
        mut own_table: Option<&'a mut Conntrack>,
        tuple: Tuple,
    ) -> Self {
        let known = match &mut own_table {
            Some(table) => table.track(tuple),
            None => network.netfilter.conntrack.lock().track(tuple),
        };
        let flow = known.unwrap_or_else(|| Flow::new(tuple));
        Self {
            network,
            interfaces,
            ruleset,
            own_table,
            flow,
            is_reply: tuple != flow.original,
            is_unconfirmed: known.is_none(),
            is_decided: [known.is_some(); 2],
            source_ports: 1024..=u16::MAX,
        }
    }

    /// Runs those of a hook's chains that `is_due` chooses, up to the first that asks for NAT.
    fn run(
        &self,
        hook: Hook,
        evaluation: &mut Evaluation<'_>,
        is_due: impl Fn(&BaseChain) -> bool,
    ) -> Result<Option<Translation>, Stop> {
        evaluation.status = self.flow.status();
        evaluation.spend(self.ruleset.hooked.len())?;
        for (place, handle) in &self.ruleset.hooked {
            let table = &self.ruleset.tables[*place];
            let chain = &table.chains[handle];
            if chain.base.as_ref().is_some_and(|base| base.hook == hook && is_due(base))
                && applies(table.family, &evaluation.packet.tuple)
                && let Some(translation) = evaluation.run(table, chain)?
            {
                return Ok(Some(translation));
            }
        }
        Ok(None)
    }

    pub fn hook(
        &mut self,
        hook: Hook,
        packet: &mut Packet,
        input: Option<&Link>,
        output: Option<(&Link, Path)>,
    ) -> Result<(), Stop> {
        let (interfaces, users, is_reply) = (self.interfaces, &**self.network.ns.owner(), self.is_reply);
        let (output, path) = output.unzip();
        let evaluation = &mut Evaluation { packet, interfaces, users, input, output, status: 0, is_reply };
        if hook == Hook::Forward {
            return self.run(hook, evaluation, |_| true).map(drop);
        }
        let is_source = matches!(hook, Hook::Input | Hook::Postrouting);
        let priority = NAT_PRIORITIES[usize::from(is_source)];
        self.run(hook, evaluation, |chain| !chain.is_nat() && chain.priority < priority)?;
        if !std::mem::replace(&mut self.is_decided[usize::from(is_source)], true) {
            if let Some(translation) = self.run(hook, evaluation, BaseChain::is_nat)? {
                self.translate(translation, input, path)?;
            }
            if is_source {
                self.find_free_port();
            }
        }
        let translated = if is_reply { self.flow.original } else { self.flow.reply }.reversed();
        let tuple = &mut evaluation.packet.tuple;
        *tuple = if is_source { translated } else { Tuple { to: translated.to, ..*tuple } };
        self.run(hook, evaluation, |chain| !chain.is_nat() && chain.priority >= priority)?;
        if is_source && std::mem::take(&mut self.is_unconfirmed) {
            let (budget, flow) = (&self.network.stack.budget, self.flow);
            // Two threads may both have sent a flow's first packet.
            let confirm =
                |table: &mut Conntrack| table.is_taken(&flow.original) || table.insert(budget, flow);
            return self.with_table(confirm).then_some(()).ok_or(Stop::Drop);
        }
        Ok(())
    }

    fn with_table<T>(&mut self, work: impl FnOnce(&mut Conntrack) -> T) -> T {
        match &mut self.own_table {
            Some(table) => work(table),
            None => work(&mut self.network.netfilter.conntrack.lock()),
        }
    }

    fn translate(
        &mut self,
        translation: Translation,
        input: Option<&Link>,
        path: Option<Path>,
    ) -> Result<(), Stop> {
        let (Translation { kind, address, ports }, reply) = (translation, &mut self.flow.reply);
        let (source, destination) = (reply.to.ip(), reply.from.ip());
        let address = match (kind, input.map(|link| link.index).filter(|link| *link != LOOPBACK), path) {
            (NatKind::Masquerade, _, Some(path)) => {
                Some(self.interfaces.source_for(path.link, path.gateway.unwrap_or(destination), destination))
            }
            (NatKind::Redirect, Some(link), _) => Some(self.interfaces.source_for(link, source, source)),
            (NatKind::Redirect, ..) if destination.is_ipv4() => Some(Ipv4Addr::LOCALHOST.into()),
            (NatKind::Redirect, ..) => Some(Ipv6Addr::LOCALHOST.into()),
            _ => address,
        };
        let is_source = matches!(kind, NatKind::Source | NatKind::Masquerade);
        let changed = if is_source { &mut reply.to } else { &mut reply.from };
        if let Some(address) = address {
            changed
                .set_ip(Some(address).filter(|address| !IpAddr::is_unspecified(address)).ok_or(Stop::Drop)?);
        }
        if let Some(ports) = ports.filter(|_| reply.transport != Transport::Ping) {
            if !ports.contains(&changed.port()) {
                changed.set_port(*ports.start());
            }
            if is_source {
                self.source_ports = ports;
            }
        }
        Ok(())
    }

    /// Changes the source port if answers to it would be taken for another flow's.
    fn find_free_port(&mut self) {
        let (Flow { original, reply, .. }, ports) = (self.flow, self.source_ports.clone());
        let with_port = |port| Tuple { to: (reply.to.ip(), port).into(), ..reply };
        let free = self.with_table(|table| {
            let is_clash = table.is_taken(&reply) && !table.is_taken(&original);
            is_clash.then(|| ports.map(with_port).find(|reply| !table.is_taken(reply)))?
        });
        self.flow.reply = free.unwrap_or(reply);
    }
}
