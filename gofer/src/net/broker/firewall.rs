//! Applies the network policy to each lookup, connection and datagram, using the names that the guest has resolved.

use crate::net::dns::{self, Code, Question};
use crate::net::event::{self, Action, Event};
use crate::net::inspect::Violation;
use crate::net::policy::Permit;
use crate::net::protocol::{GATEWAY_NAME_SERVER, NAME_SERVER, Transport};
use crate::net::{Cidr, Filter, Policy, Proxies, Reach, Refusal, Refusals, Resolver};
use abi::errno::*;
use parking_lot::Mutex;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

const MAX_LOOKUPS: usize = 256;
const MAX_RECENT: usize = 8192;
/// The addresses that stand for names which only a proxy can resolve. They are reserved for benchmarks.
const FIRST_SYNTHETIC: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
pub const SYNTHETIC_BLOCK: Cidr = Cidr::v4(FIRST_SYNTHETIC.octets(), 17);
/// The timeout of a DNS lookup, when a proxy could resolve the name instead.
const LOOKUP_TIMEOUT_WITH_PROXY: Duration = Duration::from_secs(2);

pub struct Firewall {
    pub(super) policy: Policy,
    pub(super) filter: Mutex<Filter>,
    resolver: Mutex<Arc<Resolver>>,
    /// As in `Settings`.
    resolver_updates: Option<tokio::sync::Mutex<UnixStream>>,
    proxies: OnceLock<Proxies>,
    pub(super) synthetic: Mutex<SyntheticAddresses>,
    lookups: Semaphore,
    /// Programs keep an address for longer than DNS says, so it is forgotten only to make room.
    pub(super) resolved: Mutex<Recent<(IpAddr, String)>>,
    /// What a snapshot says that the guest was given. It allows nothing.
    pub(super) restored: Mutex<Recent<(IpAddr, String)>>,
    /// The peers that have sent a datagram to a server of the guest's, and so may be answered.
    inbound_peers: Mutex<Recent<SocketAddr>>,
    /// The datagram destinations that have been reported, so that not every datagram is.
    reported: Mutex<Recent<(Transport, SocketAddr)>>,
    refusals: Refusals,
}

/// The addresses that were assigned to names which only a proxy can resolve.
#[derive(Default)]
pub(super) struct SyntheticAddresses {
    pub(super) addresses: HashMap<String, IpAddr>,
    names: HashMap<IpAddr, String>,
    /// The last one that is taken, counted from the start of the block.
    last: u32,
}

impl SyntheticAddresses {
    /// Keeps an address that a restored guest knows from going to another name.
    pub fn reserve(&mut self, address: IpAddr) {
        if let (IpAddr::V4(own), true) = (address, SYNTHETIC_BLOCK.contains(address)) {
            self.last = self.last.max(own.to_bits() - FIRST_SYNTHETIC.to_bits());
        }
    }

    /// `None` once all are taken.
    fn assign(&mut self, name: &str) -> Option<IpAddr> {
        if !self.addresses.contains_key(name) {
            let next = IpAddr::V4((FIRST_SYNTHETIC.to_bits() + self.last + 1).into());
            SYNTHETIC_BLOCK.contains(next).then_some(())?;
            self.last += 1;
            self.addresses.insert(name.into(), next);
            self.names.insert(next, name.into());
        }
        self.addresses.get(name).copied()
    }
}

/// What to do with a connection or a datagram that is not refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handling {
    Direct,
    /// Relay it, and check that its SNI or `Host` names only allowed hosts.
    Inspected,
    /// The destination is the guest's name server, for which the gofer answers.
    NameServer,
}

/// A set that forgets its oldest members.
pub struct Recent<T, const LIMIT: usize = MAX_RECENT> {
    pub members: BTreeSet<T>,
    /// Oldest first.
    pub order: VecDeque<T>,
}

impl<T: Ord + Clone, const LIMIT: usize> Recent<T, LIMIT> {
    pub fn new() -> Self {
        Self { members: BTreeSet::new(), order: VecDeque::new() }
    }

    /// Returns whether the member is new.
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

impl Recent<(IpAddr, String)> {
    pub fn names_of(&self, address: IpAddr) -> impl Iterator<Item = &String> {
        let entries = self.members.range((address, String::new())..);
        entries.take_while(move |entry| entry.0 == address).map(|entry| &entry.1)
    }
}

impl Firewall {
    pub fn new(policy: Policy, resolver: Resolver, resolver_updates: Option<UnixStream>) -> Self {
        let (resolved, inbound_peers) = (Recent::new().into(), Recent::new().into());
        Self {
            policy,
            filter: Mutex::default(),
            resolver: Arc::new(resolver).into(),
            resolver_updates: resolver_updates.map(Into::into),
            proxies: OnceLock::new(),
            synthetic: Mutex::default(),
            lookups: Semaphore::new(MAX_LOOKUPS),
            resolved,
            restored: Recent::new().into(),
            inbound_peers,
            reported: Recent::new().into(),
            refusals: Refusals::default(),
        }
    }

    pub fn set_proxies(&self, proxies: Proxies) {
        self.proxies.get_or_init(|| proxies);
    }

    pub fn proxies(&self) -> &Proxies {
        self.proxies.get_or_init(Proxies::default)
    }

    /// The resolver, updated if the host's files have changed.
    pub async fn resolver(&'static self) -> Arc<Resolver> {
        if let Some(link) = &self.resolver_updates {
            let update = async {
                let mut link = link.lock().await;
                link.write_u8(0).await?;
                if let Some(resolver) = super::receive::<Option<Resolver>>(&mut link).await? {
                    *self.resolver.lock() = resolver.into();
                }
                SysResult::Ok(())
            };
            // In a task of its own, the update cannot be cancelled halfway. It fails only if the supervisor has gone.
            let _ = tokio::spawn(update).await;
        }
        self.resolver.lock().clone()
    }

    pub fn is_synthetic(&self, address: IpAddr) -> bool {
        self.synthetic.lock().names.contains_key(&address)
    }

    /// Those of `names_of` that may be reached on this port.
    pub fn allowed_names(&self, to: SocketAddr) -> Vec<String> {
        let (mut names, is_synthetic) = (self.names_of(to.ip()), self.is_synthetic(to.ip()));
        names.retain(|name| self.filter.lock().decide(to, &[name], is_synthetic).is_ok());
        names.retain(|name| self.policy.reach != Reach::Nothing || self.policy.allows_name(name, to.port()));
        names
    }

    pub fn refuse(&self, refusal: &Refusal) -> Errno {
        self.refusals.report(refusal);
        EACCES
    }

    /// The policy's verdict, before the filter's.
    fn decide(&self, to: SocketAddr, names: &[&str]) -> Result<Permit, Refusal> {
        match *names {
            [name] if self.is_synthetic(to.ip()) => match self.policy.reach {
                Reach::Nothing if self.policy.allows_name(name, to.port()) => Ok(Permit::ByName),
                Reach::Nothing => Err(Refusal::Port(name.into(), to.port())),
                Reach::Public | Reach::Everything => Ok(Permit::Unconditional),
            },
            _ => self.policy.decide(to, names),
        }
    }

    pub fn admit(&self, transport: Transport, to: SocketAddr) -> SysResult<Handling> {
        let to = if transport == Transport::Ping { SocketAddr::new(to.ip(), 0) } else { to };
        if self.policy.reach != Reach::Everything
            && ([NAME_SERVER, GATEWAY_NAME_SERVER].contains(&to)
                || self.resolver.lock().servers.contains(&to))
        {
            return Ok(Handling::NameServer);
        }
        if transport == Transport::Udp && self.inbound_peers.lock().members.contains(&to) {
            return Ok(Handling::Direct);
        }
        let names = self.names_of(to.ip());
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let is_synthetic = self.is_synthetic(to.ip());
        // No proxy carries datagrams.
        if is_synthetic && transport != Transport::Tcp {
            return Err(ENETUNREACH);
        }
        let filter = |permit| Ok((permit, self.filter.lock().decide(to, &names, is_synthetic)?));
        let handling = match self.decide(to, &names).and_then(filter) {
            Ok((Permit::Unconditional, Permit::Unconditional)) => Handling::Direct,
            Ok(_) => Handling::Inspected,
            // The guest only tried a closed port on its own loopback.
            Err(Refusal::Internal(None, _)) if to.ip().is_loopback() => return Err(ECONNREFUSED),
            Err(refusal) => return Err(self.refuse(&refusal)),
        };
        event::report(|| {
            let (rule, name) = self.policy.matching_rule(to, &names);
            (transport == Transport::Tcp || self.reported.lock().insert((transport, to)))
                .then(|| Event::allowed(Action::Connect(Some(transport)), name, Some(to), rule))
        });
        Ok(handling)
    }

    /// A guest that listened where the gofer sends its queries could give an allowed name any address.
    pub fn check_bind_address(&self, bind_address: SocketAddr) -> SysResult<()> {
        let bind_address = super::canonical(bind_address);
        let covers = |server: &SocketAddr| {
            server.port() == bind_address.port()
                && (server.ip() == bind_address.ip()
                    || bind_address.ip().is_unspecified() && server.ip().is_loopback())
        };
        if self.policy.reach != Reach::Everything && self.resolver.lock().servers.iter().any(covers) {
            Err(EADDRINUSE)
        } else {
            Ok(())
        }
    }

    /// The names that the gofer has found this address for.
    pub fn names_of(&self, address: IpAddr) -> Vec<String> {
        if let Some(name) = self.synthetic.lock().names.get(&address) {
            return vec![name.clone()];
        }
        self.resolved.lock().names_of(address).cloned().collect()
    }

    pub fn note_inbound_peer(&self, from: SocketAddr) {
        self.inbound_peers.lock().insert(from);
    }

    /// Whether a client that is connected to `to` may ask for this host, or for none.
    pub fn allows_host(&self, host: Option<&str>, to: SocketAddr) -> bool {
        let is_own_address = |host: &str| {
            host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.to_canonical() == to.ip())
        };
        let host = host.filter(|host| !is_own_address(host));
        let (name, known) = (host.and_then(dns::normal_name), self.names_of(to.ip()));
        let known = Vec::from_iter(known.iter().map(String::as_str));
        // Either of the two may be the one that has allowed the connection by name.
        let policy_allows = self.decide(to, &known) == Ok(Permit::Unconditional)
            || host.is_none() && self.policy.gives_address(to)
            || name.as_ref().is_some_and(|name| self.policy.allows_name(name, to.port()));
        let (names, is_synthetic) = (name.as_deref(), self.is_synthetic(to.ip()));
        policy_allows && self.filter.lock().decide(to, names.as_slice(), is_synthetic).is_ok()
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
    pub async fn look_up(&'static self, query: &[u8], limit: usize) -> Option<Vec<u8>> {
        let Some(question) = Question::parse(query) else { return dns::error_reply(query) };
        let (name, policy_allows) = (question.name.clone(), self.policy.may_look_up(&question.name));
        if !policy_allows || !self.filter.lock().may_look_up(&name) {
            if !question.is_reverse() {
                self.refuse(&if policy_allows {
                    Refusal::Filtered(Some(name), None)
                } else {
                    Refusal::Lookup(name)
                });
            }
            return Some(question.fail(Code::NoSuchName));
        }
        event::report(|| {
            let rule = self.policy.rules.iter().find(|rule| rule.has_name(&question.name));
            Some(Event::allowed(Action::Lookup, Some(&question.name), None, rule))
        });
        let Ok(_permit) = self.lookups.try_acquire() else { return Some(question.fail(Code::Failure)) };
        let (response, addresses) = self.resolve(&question).await;
        let mut resolved = self.resolved.lock();
        for address in addresses {
            resolved.insert((address.to_canonical(), question.name.clone()));
        }
        Some(if response.len() > limit { question.truncate() } else { response })
    }

    /// The response, and the real addresses that it gives. A name that only a proxy may know gets a synthetic one.
    async fn resolve(&'static self, question: &Question<'_>) -> (Vec<u8>, Vec<IpAddr>) {
        let (resolver, name) = (self.resolver().await, &question.name);
        if !(question.is_for_addresses()
            && self.proxies().may_serve(name)
            && self.policy.may_pass_unresolved(name))
        {
            return resolver.resolve(question).await;
        }
        if !self.synthetic.lock().addresses.contains_key(name)
            && let Ok(found) =
                tokio::time::timeout(LOOKUP_TIMEOUT_WITH_PROXY, resolver.resolve(question)).await
            && !found.1.is_empty()
        {
            return found;
        }
        let address = question.is_for_ipv4().then(|| self.synthetic.lock().assign(name)).flatten();
        (question.answer(address.as_slice()), Vec::new())
    }
}
