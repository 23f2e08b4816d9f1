//! What links have carried.

use super::Link;
use crate::prelude::*;
use smallvec::SmallVec;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const ETHERNET_HEADER: usize = 14;

/// The first four fields of `struct rtnl_link_stats64`: packets received and sent, and then bytes.
#[derive(Default)]
pub struct Counters(pub(super) [AtomicU64; 4]);

/// A change of the counts is no change of a link.
impl PartialEq for Counters {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
pub struct Statistics {
    pub rx_packets: u64,
    pub tx_packets: u64,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
}

impl Counters {
    pub(super) fn read(&self) -> Statistics {
        let [rx_packets, tx_packets, rx_bytes, tx_bytes] = self.0.each_ref().map(|count| count.load(Relaxed));
        Statistics { rx_packets, tx_packets, rx_bytes, tx_bytes }
    }
}

/// The links that a packet crosses, each with whether it leaves by it.
#[derive(Clone, Default)]
pub struct Hops(pub(super) SmallVec<[(Arc<Counters>, bool); 2]>);

impl Hops {
    pub fn leave(&mut self, link: &Link) {
        self.0.push((link.counters.clone(), true));
    }

    pub fn enter(&mut self, link: &Link) {
        self.0.push((link.counters.clone(), false));
    }

    /// `bytes` includes the headers of IP and of the transport.
    pub fn count(&self, packets: usize, bytes: usize) {
        for (counters, is_leaving) in &self.0 {
            let column = usize::from(*is_leaving);
            counters.0[column].fetch_add(packets as u64, Relaxed);
            counters.0[2 + column].fetch_add((bytes + packets * ETHERNET_HEADER) as u64, Relaxed);
        }
    }
}
