//! Connections that go through the caller's proxy. The firewall has admitted each, as it does any other.

use super::firewall::{Firewall, Handling};
use super::streams::{IO_TIMEOUT, dial};
use crate::net::http::{Denial, Editor, MIN_SECRET, Request, Secrets};
use crate::net::inspect::Violation;
use crate::net::proxy::{Proxy, Stream, Traffic};
use crate::net::sniff::SniffedProtocol;
use crate::net::tls::Error;
use crate::net::{Refusal, dns};
use abi::errno::*;
use http::StatusCode;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::time::timeout;

const HTTP: u16 = 80;
const HTTPS: u16 = 443;
const OTHER_HOST: &str = "the request names another host";
/// How long to wait for a client's first bytes on a port other than 80 and 443, before assuming that the server speaks
/// first.
const CLIENT_FIRST_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a direct connection is tried, where a proxy could be asked instead.
pub const DIRECT_ATTEMPT: Duration = Duration::from_secs(3);

/// A connection for which there may be a proxy.
#[derive(Clone, Copy)]
pub struct ProxyRoute {
    firewall: &'static Firewall,
    to: SocketAddr,
    handling: Handling,
}

pub enum Upstream {
    /// A stream to the server.
    Stream(Box<dyn Stream>),
    /// A stream to the proxy, which takes HTTP requests.
    Requests(Box<dyn Stream>, Forwarder),
}

/// Addresses each request of plain HTTP to the proxy.
pub struct Forwarder {
    proxy_route: ProxyRoute,
    proxy: &'static Proxy,
}

impl ProxyRoute {
    pub fn find(firewall: &'static Firewall, to: SocketAddr, handling: Handling) -> Option<Self> {
        let (proxies, names) = (firewall.proxies(), firewall.allowed_names(to));
        let is_served = match &names[..] {
            [] => proxies.serve(None, to),
            names => names.iter().any(|name| proxies.serve(Some(name), to)),
        };
        let has_proxy = match to.port() {
            HTTP => proxies.for_traffic(Traffic::Http).is_some(),
            HTTPS => proxies.for_traffic(Traffic::Tls).is_some(),
            _ => true,
        };
        (is_served && (has_proxy || firewall.is_synthetic(to.ip()))).then_some(Self {
            firewall,
            to,
            handling,
        })
    }

    /// Whether the destination is a private address on a non-web port, such as a database. Its client should learn at
    /// once whether it is up.
    pub fn is_internal_service(&self) -> bool {
        !self.is_web()
            && !self.firewall.is_synthetic(self.to.ip())
            && !crate::net::policy::is_public(self.to.ip())
    }

    fn is_web(&self) -> bool {
        matches!(self.to.port(), HTTP | HTTPS)
    }

    /// How long to wait for the client's first bytes.
    pub fn sniff_timeout(&self) -> Duration {
        if self.is_web() { IO_TIMEOUT } else { CLIENT_FIRST_TIMEOUT }
    }

    /// The host name to give the proxy. The proxy resolves it again, so it must be a name that the firewall has
    /// resolved to this address, whatever the client asks for.
    fn name(&self, asked: Option<&str>) -> Option<String> {
        let names = self.firewall.allowed_names(self.to);
        names.iter().find(|name| asked == Some(name)).or(names.first()).cloned()
    }

    fn target(&self, asked: Option<&str>) -> String {
        self.name(asked).map_or(self.to.to_string(), |name| format!("{name}:{}", self.to.port()))
    }

    pub async fn open(self, sniffed: &SniffedProtocol) -> SysResult<Upstream> {
        let (proxies, target) = (self.firewall.proxies(), self.target(sniffed.name()));
        let traffic = match sniffed {
            SniffedProtocol::Http { .. } => Traffic::Http,
            SniffedProtocol::Other if self.to.port() != HTTPS => Traffic::Other,
            SniffedProtocol::Tls { .. } | SniffedProtocol::Other => Traffic::Tls,
        };
        let is_served = proxies.serve(self.name(sniffed.name()).as_deref(), self.to);
        let proxy = match proxies.for_traffic(traffic).filter(|_| is_served) {
            Some(proxy) => proxy,
            None if self.firewall.is_synthetic(self.to.ip()) => {
                proxies.each().find(|_| is_served).ok_or(EHOSTUNREACH)?
            }
            None if is_served && traffic == Traffic::Other => {
                match timeout(DIRECT_ATTEMPT, dial(self.to)).await {
                    Ok(Ok(server)) => return Ok(Upstream::Stream(Box::new(server))),
                    _ => proxies.each().next().ok_or(EHOSTUNREACH)?,
                }
            }
            None => return Ok(Upstream::Stream(Box::new(dial(self.to).await?))),
        };
        let opening = async {
            let stream = self.reach(proxy).await?;
            Ok::<_, Error>(match sniffed {
                SniffedProtocol::Http { wants_upgrade: false, .. } if proxy.speaks_http() => {
                    Upstream::Requests(stream, Forwarder { proxy_route: self, proxy })
                }
                _ => Upstream::Stream(proxy.tunnel(stream, &target).await?),
            })
        };
        let upstream = timeout(IO_TIMEOUT, opening).await.unwrap_or(Err("it did not answer".into()));
        upstream.map_err(|error| {
            self.firewall.refuse(&Refusal::Proxy(target, proxy.variable.clone(), error.to_string()))
        })
    }

    async fn reach(&self, proxy: &Proxy) -> Result<Box<dyn Stream>, Error> {
        let mut failure = format!("its name {} is unknown", proxy.host);
        for address in self.firewall.resolver().await.addresses_of(&proxy.host).await {
            let address = SocketAddr::new(address, proxy.port);
            match timeout(IO_TIMEOUT / 4, dial(address)).await.unwrap_or(Err(ETIMEDOUT)) {
                Ok(stream) => return self.firewall.proxies().greet(proxy, stream).await,
                Err(error) => failure = format!("{address}: {error}"),
            }
        }
        Err(failure.into())
    }
}

impl Editor for Forwarder {
    fn edit(&self, request: &mut Request) -> Result<Secrets, Denial> {
        let ProxyRoute { firewall, to, handling } = self.proxy_route;
        let denial = Denial { status: StatusCode::FORBIDDEN, reason: OTHER_HOST };
        let Some(named) = request.authorities() else { return Err(denial) };
        let asked = named.last().map(|authority| authority.host());
        let name = asked.and_then(dns::normal_name);
        let mut hosts = named.iter().map(|authority| Some(authority.host())).chain([asked]);
        if let Some(host) =
            hosts.find(|host| handling == Handling::Inspected && !firewall.allows_host(*host, to))
        {
            let unnamed = Violation::Unchecked("an HTTP request without a Host");
            firewall.refuse_stream(host.map_or(unnamed, |host| Violation::Host(host.into())), to);
            return Err(denial);
        }
        let url = request.target.parse::<http::Uri>().ok().filter(|url| url.authority().is_some());
        let path = match &url {
            Some(url) => url.path_and_query().map_or("/", |path| path.as_str()),
            None => request.target.trim_start_matches('*'),
        };
        let target = self.proxy_route.target(name.as_deref());
        request.target = format!("http://{}{path}", target.strip_suffix(":80").unwrap_or(&target));
        request.fields.remove("proxy-authorization");
        let Some(credentials) = self.proxy.credentials() else { return Ok(Secrets::new()) };
        let header = format!("Basic {credentials}");
        request.fields.set("Proxy-Authorization", &*header);
        // A proxy's error page may quote the request.
        let password = self.proxy.password().filter(|it| crate::net::http::can_be_masked(it.as_bytes()));
        let encoded = if credentials.len() < MIN_SECRET { header } else { credentials };
        Ok([&*encoded].into_iter().chain(password).map(Vec::from).collect())
    }

    fn admit(&self, status: u16) -> Result<(), Denial> {
        if status != StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Ok(());
        }
        Err(Denial {
            status: StatusCode::BAD_GATEWAY,
            reason: "it answered 407 Proxy Authentication Required",
        })
    }

    fn report_error(&self, reason: &str) {
        // The firewall has reported that already.
        if reason == OTHER_HOST {
            return;
        }
        let (target, variable) = (self.proxy_route.target(None), self.proxy.variable.clone());
        self.proxy_route.firewall.refuse(&Refusal::Proxy(target, variable, reason.into()));
    }
}
