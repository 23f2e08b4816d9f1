//! Netfilter: nf_tables for IPv4 and IPv6, the extensions of iptables that container engines use, connection tracking
//! and NAT. It filters what guests send among themselves. What may leave the sandbox is for the network gofer to say.

mod checkpoint;
mod conntrack;
mod dump;
mod evaluate;
mod expression;
mod pass;
mod ruleset;
mod set;
mod transaction;
mod xtables;

pub use checkpoint::NetfilterRecord;
pub use conntrack::{Conntrack, Flow};
pub use dump::get;
pub use pass::Pass;
pub use ruleset::Ruleset;
pub use transaction::Transaction;
pub use xtables::revisions;

use crate::prelude::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// `NF_INET_*`, in the order of their numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

/// Why a packet goes no further.
#[derive(Clone, Copy)]
pub enum Stop {
    Drop,
    /// With what its sender is told.
    Reject(Errno),
}

/// That of one network namespace.
#[derive(Default)]
pub struct Netfilter {
    /// Held through a transaction.
    writer: Mutex<()>,
    ruleset: RwLock<Arc<Ruleset>>,
    /// Some chain is on a hook.
    is_in_use: AtomicBool,
    /// The flows of UDP and ping.
    pub conntrack: Mutex<Conntrack>,
}

impl Netfilter {
    pub fn ruleset(&self) -> Arc<Ruleset> {
        self.ruleset.read().clone()
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    pub fn ruleset_in_use(&self) -> Option<Arc<Ruleset>> {
        self.is_in_use().then(|| self.ruleset())
    }

    /// Puts the ruleset that `change` makes from the present one in its place, unless that fails.
    pub fn replace<E>(&self, change: impl FnOnce(&Ruleset) -> Result<Ruleset, E>) -> Result<(), E> {
        let _writer = self.writer.lock();
        let ruleset = change(&self.ruleset())?;
        self.is_in_use.store(!ruleset.hooked.is_empty(), Relaxed);
        *self.ruleset.write() = Arc::new(ruleset);
        Ok(())
    }
}
