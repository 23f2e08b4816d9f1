//! Connection tracking: which packets belong together, and how NAT has changed their addresses.

use crate::base::{Budget, Quota};
use crate::net::packet::Tuple;
use crate::prelude::*;
use platform::runtime::Instant;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// `nf_conntrack_max`. When there are so many, the one that would end first makes room.
const MAX_FLOWS: usize = 16_384;
/// `nf_conntrack_udp_timeout`, and the same for a flow that has gone on after its first reply.
const TIMEOUT: Duration = Duration::from_secs(30);
const STREAM_TIMEOUT: Duration = Duration::from_secs(120);

/// `IPS_*`
pub const STATUS_SEEN_REPLY: u32 = 1 << 1;
pub const STATUS_SOURCE_NAT: u32 = 1 << 4;
pub const STATUS_DESTINATION_NAT: u32 = 1 << 5;

#[derive(Clone, Copy)]
pub struct Flow {
    /// As its first packet came.
    pub original: Tuple,
    /// As an answer comes.
    pub reply: Tuple,
    pub has_seen_reply: bool,
    pub expires: Instant,
}

impl Flow {
    pub fn new(original: Tuple) -> Self {
        Self { original, reply: original.reversed(), has_seen_reply: false, expires: Instant::after(TIMEOUT) }
    }

    /// `IPS_*`
    pub fn status(&self) -> u32 {
        let bit = |is_set: bool, bit| if is_set { bit } else { 0 };
        bit(self.has_seen_reply, STATUS_SEEN_REPLY)
            | bit(self.original.from != self.reply.to, STATUS_SOURCE_NAT)
            | bit(self.original.to != self.reply.from, STATUS_DESTINATION_NAT)
    }
}

#[derive(Default)]
pub struct Conntrack {
    /// Each under both of its tuples.
    flows: BTreeMap<Tuple, Flow>,
    /// The original tuples, by when their flows end.
    by_expiry: BTreeSet<(Instant, Tuple)>,
    quota: Quota<4, 1024>,
}

impl Conntrack {
    fn expire(&mut self, room: usize) {
        let now = Instant::now();
        while let Some(&(expires, tuple)) = self.by_expiry.first()
            && (expires <= now || self.by_expiry.len() + room > MAX_FLOWS)
        {
            self.remove(tuple);
        }
    }

    pub fn flows(&mut self) -> Vec<Flow> {
        self.expire(0);
        self.by_expiry.iter().filter_map(|(_, tuple)| self.flows.get(tuple).copied()).collect()
    }

    pub fn remove(&mut self, tuple: Tuple) -> Option<Flow> {
        let flow = self.flows.remove(&tuple)?;
        [flow.original, flow.reply].iter().for_each(|tuple| _ = self.flows.remove(tuple));
        self.by_expiry.remove(&(flow.expires, flow.original));
        self.quota.shrink(self.by_expiry.len());
        Some(flow)
    }

    pub(super) fn is_taken(&self, tuple: &Tuple) -> bool {
        self.flows.contains_key(tuple)
    }

    /// False if another flow has one of its tuples, or there is no memory.
    pub(super) fn insert(&mut self, budget: &Arc<Budget>, flow: Flow) -> bool {
        self.expire(1);
        let is_free = !self.is_taken(&flow.original) && !self.is_taken(&flow.reply);
        if !is_free || !self.quota.cover(budget, self.by_expiry.len() + 1) {
            return false;
        }
        self.put(flow);
        true
    }

    fn put(&mut self, flow: Flow) {
        self.flows.extend([(flow.original, flow), (flow.reply, flow)]);
        self.by_expiry.insert((flow.expires, flow.original));
    }

    /// The flow of a packet, which the packet prolongs.
    pub(super) fn track(&mut self, tuple: Tuple) -> Option<Flow> {
        self.expire(0);
        let mut flow = *self.flows.get(&tuple)?;
        self.by_expiry.remove(&(flow.expires, flow.original));
        flow.expires = Instant::after(if flow.has_seen_reply { STREAM_TIMEOUT } else { TIMEOUT });
        flow.has_seen_reply |= tuple != flow.original;
        self.put(flow);
        Some(flow)
    }
}
