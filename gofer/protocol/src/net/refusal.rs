//! The line that tells the user what was refused, and which flag would allow it.

use super::event::{self, Event};
use std::collections::HashSet;
use std::fmt;
use std::net::SocketAddr;

/// After this many lines, the guest is only filling the terminal.
const MAX_LINES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Refusal {
    Lookup(String),
    /// No rule allows this address.
    Address(SocketAddr),
    /// The address is that of an allowed name, but the rule is for another port.
    Port(String, u16),
    /// The address is not public, and only a rule for a name or `--network open` would allow it.
    Internal(Option<String>, SocketAddr),
    /// A connection that was allowed by one host name asked for this other name.
    OtherName(String, SocketAddr),
    /// A connection was allowed by a host name, but the host that it asks for cannot be checked, for this reason.
    Unchecked(&'static str, SocketAddr),
    /// The policy allows this lookup or address, but the sandbox's filter does not.
    Filtered(Option<String>, Option<SocketAddr>),
    /// A connection or a request to this host, which has a secret, failed for this reason.
    Secret(String, String),
    /// A connection or a request to this host failed at the proxy that this variable names, and why.
    Proxy(String, String, String),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, rule) = match self {
            Self::Secret(host, reason) => return write!(f, "refused to use a secret with {host}: {reason}"),
            Self::Proxy(host, variable, reason) => {
                return write!(f, "cannot reach {host} through the proxy in {variable}: {reason}");
            }
            Self::Filtered(name, to) => {
                let what = to.map(|to| to.to_string()).or(name.clone()).unwrap_or_default();
                return write!(f, "refused to reach {what}, which the sandbox's filter denies");
            }
            Self::Lookup(name) => (format!("to look up {name}"), name.clone()),
            Self::Address(to) => (format!("to reach {to}"), to.to_string()),
            Self::Port(name, port) => (format!("to reach {name}:{port}"), format!("{name}:{port}")),
            Self::Internal(None, to) => {
                (format!("to reach {to}, which is not a public address"), to.to_string())
            }
            Self::Internal(Some(name), to) => {
                (format!("to reach {name} at {to}, which is not a public address"), to.to_string())
            }
            Self::OtherName(name, to) => {
                (format!("a request for {name} sent to {to}"), format!("{name}:{}", to.port()))
            }
            Self::Unchecked(what, to) => (format!("{what} sent to {to}"), to.to_string()),
        };
        // Ping has no ports.
        let rule = rule.strip_suffix(":0").unwrap_or(&rule);
        write!(f, "refused {what}; to allow it, add --allow-host {rule}")
    }
}

/// Prints each refusal once.
#[derive(Default)]
pub struct Refusals(parking_lot::Mutex<HashSet<Refusal>>);

impl Refusals {
    pub fn report(&self, refusal: &Refusal) {
        event::report(|| Some(Event::refused(refusal)));
        let mut reported = self.0.lock();
        if reported.len() < MAX_LINES && reported.insert(refusal.clone()) {
            log::warn!("{refusal}");
            if reported.len() == MAX_LINES {
                log::warn!("further refusals will not be shown");
            }
        }
    }
}
