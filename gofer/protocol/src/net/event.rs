//! Audit events for connections and lookups that were allowed or refused. As with `log`, a process has at most one
//! listener.

use super::Refusal;
use super::protocol::Transport;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::sync::OnceLock;

static LISTENER: OnceLock<Box<dyn Fn(Event) + Send + Sync>> = OnceLock::new();

#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    pub act: Action,
    pub name: Option<String>,
    pub address: Option<SocketAddr>,
    pub is_allowed: bool,
    /// The rule that allowed the action, or why the action was refused.
    pub rule: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Action {
    Lookup,
    /// The transport is unknown for a refused connection.
    Connect(Option<Transport>),
    /// A connection from outside.
    Accept,
    UseSecret,
}

pub fn listen(listener: impl Fn(Event) + Send + Sync + 'static) {
    LISTENER.get_or_init(|| Box::new(listener));
}

/// `event` is called only if there is a listener.
pub fn report(event: impl FnOnce() -> Option<Event>) {
    if let Some(listener) = LISTENER.get() {
        event().into_iter().for_each(listener);
    }
}

impl Event {
    /// An event for an allowed action. No rule means that the network is open.
    pub fn allowed(
        act: Action,
        name: Option<&str>,
        to: Option<SocketAddr>,
        rule: Option<&impl std::fmt::Display>,
    ) -> Self {
        let rule = rule.map_or("--network open".into(), |rule| format!("--allow-host {rule}"));
        Self { act, name: name.map(String::from), address: to, is_allowed: true, rule }
    }

    pub fn refused(refusal: &Refusal) -> Self {
        let connect = Action::Connect(None);
        let (act, name, address, rule) = match refusal.clone() {
            Refusal::Lookup(name) => (Action::Lookup, Some(name), None, "no rule has this name".into()),
            Refusal::Address(to) => (connect, None, Some(to), "no rule has this address".into()),
            Refusal::Port(name, port) => (connect, Some(name), None, format!("no rule has its port {port}")),
            Refusal::Internal(name, to) => (connect, name, Some(to), "it is not a public address".into()),
            Refusal::OtherName(name, to) => (connect, Some(name), Some(to), "no rule has this name".into()),
            Refusal::Unchecked(what, to) => (connect, None, Some(to), format!("{what} cannot be checked")),
            Refusal::Filtered(name, to) => {
                (to.map_or(Action::Lookup, |_| connect), name, to, "the filter denies it".into())
            }
            Refusal::Secret(host, reason) => (Action::UseSecret, Some(host), None, reason),
            Refusal::Proxy(host, variable, reason) => {
                (connect, Some(host), None, format!("{variable}: {reason}"))
            }
        };
        Self { act, name, address, is_allowed: false, rule }
    }
}
