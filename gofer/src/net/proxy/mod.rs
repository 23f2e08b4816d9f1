//! The user's upstream proxies: parsing `HTTPS_PROXY` and related variables, and connecting to a proxy.
//!
//! A proxy's login is a secret. The supervisor reads it once the other processes exist, and sends it here alone.

mod tunnel;

use super::{Cidr, Rule, tls};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};

pub(super) use tunnel::Stream;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Scheme {
    Http,
    Https,
    Socks4,
    Socks5,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Proxy {
    /// The environment variable that names the proxy.
    pub variable: String,
    scheme: Scheme,
    /// A host name in lower case without the last dot, or an address.
    pub host: String,
    pub port: u16,
    login: Option<(String, String)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Proxies {
    https: Option<Proxy>,
    http: Option<Proxy>,
    all: Option<Proxy>,
    exempt: Vec<Rule>,
    /// The root certificates, for a proxy that is reached by TLS.
    authorities: Vec<Vec<u8>>,
    #[serde(skip)]
    client: std::sync::OnceLock<Result<std::sync::Arc<rustls::ClientConfig>, rustls::Error>>,
}

/// What a connection carries, which chooses the variable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Traffic {
    Tls,
    Http,
    Other,
}

impl Proxy {
    /// No error quotes the URL.
    fn parse(variable: &str, url: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (scheme, port) = match &*scheme.to_ascii_lowercase() {
            "http" => (Scheme::Http, 80),
            "https" => (Scheme::Https, 443),
            "socks4" | "socks4a" => (Scheme::Socks4, 1080),
            "socks" | "socks5" | "socks5h" => (Scheme::Socks5, 1080),
            _ => return Err("the scheme must be http, https, socks4, socks4a, socks5 or socks5h"),
        };
        let (login, authority) =
            rest.rsplit_once('@').map_or((None, rest), |(login, authority)| (Some(login), authority));
        let authority =
            authority.split('/').next().and_then(|authority| authority.parse::<Rule>().ok()?.single(port));
        let (_, host, port) = authority.ok_or("expected [SCHEME://][USER:PASSWORD@]HOST[:PORT]")?;
        let login = login.map(|login| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            [user, password].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()).into()
        });
        Ok(Self { variable: variable.into(), scheme, host, port, login })
    }

    /// Whether the proxy takes plain HTTP requests without a tunnel. Many such proxies allow tunnels only to port 443.
    pub fn speaks_http(&self) -> bool {
        matches!(self.scheme, Scheme::Http | Scheme::Https)
    }
}

/// A name stands for itself and all below it. As other programs do, this skips what it cannot read.
fn exemptions(entry: &str) -> Vec<Rule> {
    let block = entry.split_once('/').and_then(|(address, prefix)| {
        let Cidr { address, prefix } =
            Cidr { address: address.parse().ok()?, prefix: prefix.parse().ok()? }.network();
        Some(format!("{address}/{prefix}"))
    });
    let entry = block.as_deref().unwrap_or(entry.trim_start_matches(['*', '.']));
    [entry.into(), format!("*.{entry}")].iter().filter_map(|rule| rule.parse().ok()).collect()
}

impl Proxies {
    /// `read` gives a variable's value. As in curl, the name in lower case comes first.
    pub fn from_variables(read: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let find = |name: &str| {
            let set = |name: String| Some((read(&name).filter(|it| !it.trim().is_empty())?, name));
            set(name.to_ascii_lowercase()).or_else(|| set(name.into()))
        };
        let proxy = |name| {
            let parse = |(url, name): (String, String)| {
                Proxy::parse(&name, url.trim()).map_err(|cause| format!("your {name} is malformed: {cause}"))
            };
            find(name).map(parse).transpose()
        };
        let exempt = find("NO_PROXY").unwrap_or_default().0;
        let entries = exempt.split(|it: char| it == ',' || it.is_whitespace());
        if entries.clone().any(|entry| entry == "*") {
            return Ok(Self::default());
        }
        let mut proxies = Self {
            https: proxy("HTTPS_PROXY")?,
            http: proxy("HTTP_PROXY")?,
            all: proxy("ALL_PROXY")?,
            exempt: entries.flat_map(exemptions).collect(),
            ..Self::default()
        };
        if proxies.each().any(|proxy| proxy.scheme == Scheme::Https) {
            proxies.authorities = tls::host_authorities()
                .map_err(|error| format!("cannot check your proxy's certificate: {error}"))?;
        }
        Ok(proxies)
    }

    pub(super) fn each(&self) -> impl Iterator<Item = &Proxy> {
        [&self.all, &self.https, &self.http].into_iter().flatten()
    }

    pub(super) fn for_traffic(&self, traffic: Traffic) -> Option<&Proxy> {
        let own = match traffic {
            Traffic::Tls => self.https.as_ref(),
            Traffic::Http => self.http.as_ref(),
            Traffic::Other => None,
        };
        own.or(self.all.as_ref())
    }

    /// The variable that names the proxy for a TLS connection to a name or an address, unless that is exempt.
    pub fn variable_for_tls(&self, host: &str, port: u16) -> Option<&str> {
        let is_served = match host.parse() {
            Ok(address) => self.serve(None, SocketAddr::new(address, port)),
            Err(_) => self.serve(Some(host), SocketAddr::new(IpAddr::from([0; 4]), port)),
        };
        self.for_traffic(Traffic::Tls).filter(|_| is_served).map(|proxy| proxy.variable.as_str())
    }

    /// Whether there is a proxy, and the name is not exempt on every port.
    pub(super) fn may_serve(&self, name: &str) -> bool {
        self.serve(Some(name), SocketAddr::new(IpAddr::from([0; 4]), 0))
    }

    /// Whether there is a proxy, and it is for this destination. The host itself and the proxies are always exempt.
    pub(super) fn serve(&self, name: Option<&str>, to: SocketAddr) -> bool {
        let has_host = |rule: &Rule| {
            name.is_some_and(|name| rule.has_name(name))
                || rule.block().is_some_and(|it| it.contains(to.ip()))
        };
        let is_itself = |proxy: &Proxy| {
            proxy.port == to.port() && (name == Some(&proxy.host) || proxy.host.parse() == Ok(to.ip()))
        };
        self.each().next().is_some()
            && !(to.ip().is_loopback() || self.each().any(is_itself))
            && !self.exempt.iter().any(|rule| rule.has_port(to.port()) && has_host(rule))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(variables: &[(&str, &str)]) -> Result<Proxies, String> {
        Proxies::from_variables(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()))
    }

    #[test]
    fn a_url_is_read_as_people_write_it() {
        let set = [
            ("HTTPS_PROXY", "a.test:1"),
            ("https_proxy", " HTTP://me:p%40:s@s@[::1]:3128/ "),
            ("http_proxy", ""),
        ];
        let proxies = proxies(&[&set[..], &[("ALL_PROXY", "socks5h://b.test")]].concat()).unwrap();
        let [tls, http] = [Traffic::Tls, Traffic::Http].map(|it| proxies.for_traffic(it).unwrap());
        assert_eq!((&*tls.host, tls.port, &tls.login), ("::1", 3128, &Some(("me".into(), "p@:s@s".into()))));
        assert_eq!((http.scheme, &*http.host, http.port), (Scheme::Socks5, "b.test", 1080));
        for bad in ["ftp://me:hidden@a.test", "http://me:hidden@", "http://me:hidden@a.test:x"] {
            let error = self::proxies(&[("HTTP_PROXY", bad)]).err().unwrap();
            assert!(error.contains("HTTP_PROXY") && !error.contains("hidden"));
            assert_eq!(self::proxies(&[("HTTP_PROXY", bad), ("no_proxy", "*")]).unwrap().each().count(), 0);
        }
    }

    #[test]
    fn no_proxy_takes_names_blocks_and_ports() {
        let exempt = "a.test, .b.test *.c.test,d.test:8080,10.0.0.1/8,,<local>,1.1.1.1/99,::2";
        let proxies = proxies(&[("http_proxy", "192.0.2.9:80"), ("NO_PROXY", exempt)]).unwrap();
        let serves = |name, to: &str| proxies.serve(Some(name), to.parse().unwrap());
        for name in ["a.test", "x.a.test", "b.test", "x.b.test", "x.c.test", "d.test"] {
            assert!(!serves(name, "192.0.2.1:8080"), "{name}");
        }
        assert!(serves("xa.test", "192.0.2.1:80") && serves("d.test", "192.0.2.1:80"));
        assert!(
            !["10.9.9.9:80", "[::2]:80", "127.0.0.1:80", "192.0.2.9:80"]
                .iter()
                .any(|to| serves("e.test", to))
        );
    }
}
