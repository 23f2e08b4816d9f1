//! Where each lookup, connection and datagram gets its verdict: the policy, applied to what has been resolved.

use crate::net::dns::{self, Code, Question};
use crate::net::event::{self, Act, Event};
use crate::net::inspect::Violation;
use crate::net::policy::Permit;
use crate::net::protocol::{NAME_SERVER, Transport};
use crate::net::{Policy, Reach, Refusal, Refusals, Resolver};
use abi::errno::*;
use parking_lot::Mutex;
use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use tokio::sync::Semaphore;

const MAX_LOOKUPS: usize = 256;
const MAX_RECENT: usize = 8192;

pub struct Gate {
    policy: Policy,
    resolver: Resolver,
    lookups: Semaphore,
    /// Programs keep an address for longer than DNS says, so it is forgotten only to make room.
    resolved: Mutex<Recent<(IpAddr, String)>>,
    /// Those who have sent a datagram to a server of the guest's, and so may be answered.
    callers: Mutex<Recent<SocketAddr>>,
    /// Where datagrams have been reported to go. Not each one is.
    reported: Mutex<Recent<(Transport, SocketAddr)>>,
    refusals: Refusals,
}

/// What to do with a connection or a datagram that is not refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passage {
    Direct,
    /// See that it asks for no other name.
    Inspected,
    /// It is for the name server, which the gofer stands in for.
    NameServer,
}

/// A set that forgets its oldest members.
pub struct Recent<T, const LIMIT: usize = MAX_RECENT> {
    pub members: BTreeSet<T>,
    order: VecDeque<T>,
}

impl<T: Ord + Clone, const LIMIT: usize> Recent<T, LIMIT> {
    pub fn new() -> Self {
        Self { members: BTreeSet::new(), order: VecDeque::new() }
    }

    /// Whether it is new.
    pub fn insert(&mut self, member: T) -> bool {
        let is_new = self.members.insert(member.clone());
        if is_new {
            self.order.push_back(member);
        }
        if self.order.len() > LIMIT {
            self.order.pop_front().map(|oldest| self.members.remove(&oldest));
        }
        is_new
    }
}

impl Gate {
    pub fn new(policy: Policy, resolver: Resolver) -> Self {
        let (resolved, callers) = (Recent::new().into(), Recent::new().into());
        Self {
            policy,
            resolver,
            lookups: Semaphore::new(MAX_LOOKUPS),
            resolved,
            callers,
            reported: Recent::new().into(),
            refusals: Refusals::default(),
        }
    }

    pub fn refuse(&self, refusal: &Refusal) -> Errno {
        self.refusals.report(refusal);
        EACCES
    }

    pub fn admit(&self, transport: Transport, to: SocketAddr) -> SysResult<Passage> {
        let to = if transport == Transport::Ping { SocketAddr::new(to.ip(), 0) } else { to };
        if self.policy.reach != Reach::Everything
            && (to == NAME_SERVER || self.resolver.servers.contains(&to))
        {
            return Ok(Passage::NameServer);
        }
        if transport == Transport::Udp && self.callers.lock().members.contains(&to) {
            return Ok(Passage::Direct);
        }
        let names = self.names_of(to.ip());
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let passage = match self.policy.decide(to, &names) {
            Ok(Permit::Outright) => Passage::Direct,
            Ok(Permit::ByName) => Passage::Inspected,
            // The guest has only found nobody on its own loopback.
            Err(Refusal::Internal(None, _)) if to.ip().is_loopback() => return Err(ECONNREFUSED),
            Err(refusal) => return Err(self.refuse(&refusal)),
        };
        event::report(|| {
            let (rule, name) = self.policy.ground(to, &names);
            (transport == Transport::Tcp || self.reported.lock().insert((transport, to)))
                .then(|| Event::allowed(Act::Connect(Some(transport)), name, Some(to), rule))
        });
        Ok(passage)
    }

    /// A guest that listened where the gofer sends its queries could give an allowed name any address.
    pub fn check_place(&self, place: SocketAddr) -> SysResult<()> {
        let place = super::canonical(place);
        let covers = |server: &SocketAddr| {
            server.port() == place.port()
                && (server.ip() == place.ip() || place.ip().is_unspecified() && server.ip().is_loopback())
        };
        if self.policy.reach != Reach::Everything && self.resolver.servers.iter().any(covers) {
            Err(EADDRINUSE)
        } else {
            Ok(())
        }
    }

    /// The names that the gofer has found this address for.
    pub fn names_of(&self, address: IpAddr) -> Vec<String> {
        let resolved = self.resolved.lock();
        let entries =
            resolved.members.range((address, String::new())..).take_while(|entry| entry.0 == address);
        entries.map(|entry| entry.1.clone()).collect()
    }

    pub fn note_caller(&self, from: SocketAddr) {
        self.callers.lock().insert(from);
    }

    /// Whether a client that is connected to `to` may ask for this host, or for none.
    pub fn allows_host(&self, host: Option<&str>, to: SocketAddr) -> bool {
        let is_own_address = |host: &str| {
            host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.to_canonical() == to.ip())
        };
        match host.filter(|host| !is_own_address(host)) {
            Some(host) => {
                dns::normal_name(host).is_some_and(|name| self.policy.allows_name(&name, to.port()))
            }
            None => self.policy.gives_address(to),
        }
    }

    pub fn refuse_stream(&self, violation: Violation, to: SocketAddr) {
        self.refuse(&match violation {
            Violation::Host(host) => match dns::normal_name(&host) {
                _ if host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() => {
                    Refusal::Unchecked("a request for an address", to)
                }
                Some(name) => Refusal::OtherName(name, to),
                None => Refusal::Unchecked("a request for a malformed name", to),
            },
            Violation::Unchecked(what) => Refusal::Unchecked(what, to),
        });
    }

    /// The response to a guest's query, of at most `limit` bytes. `None` if it is not even a query.
    pub async fn look_up(&self, query: &[u8], limit: usize) -> Option<Vec<u8>> {
        let Some(question) = Question::parse(query) else { return dns::complaint(query) };
        if !self.policy.may_look_up(&question.name) {
            if !question.is_reverse() {
                self.refuse(&Refusal::Lookup(question.name.clone()));
            }
            return Some(question.fail(Code::NoSuchName));
        }
        event::report(|| {
            let rule = self.policy.rules.iter().find(|rule| rule.has_name(&question.name));
            Some(Event::allowed(Act::Lookup, Some(&question.name), None, rule))
        });
        let Ok(_place) = self.lookups.try_acquire() else { return Some(question.fail(Code::Failure)) };
        let (response, addresses) = self.resolver.resolve(&question).await;
        let mut resolved = self.resolved.lock();
        for address in addresses {
            resolved.insert((address.to_canonical(), question.name.clone()));
        }
        Some(if response.len() > limit { question.truncate() } else { response })
    }
}
