//! The TLS-intercepting proxy that puts secrets into requests. It terminates the guest's TLS, and opens its own to the
//! real server.

use super::{Entry, SecretConfig};
use crate::net::event::{self, Action, Event};
use crate::net::http::{Denial, Editor, Request, Secrets, http1, http2};
use crate::net::proxy::Stream;
use crate::net::sniff::SniffedProtocol;
use crate::net::tls::Error;
use crate::net::{HeaderRule, Refusal, Refusals};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use http::uri::Authority;
use memchr::memmem;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// For each handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// How much the values may add to one request.
const MAX_GROWTH: usize = 128 << 10;
const HTTP_2: &[u8] = b"h2";
const PROTOCOLS: [&[u8]; 3] = [HTTP_2, b"http/1.1", b"http/1.0"];
/// What is escaped in a URL.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The `SecretConfig`, with the secrets' values.
pub struct SecretInjector {
    secret_config: SecretConfig,
    /// The value of each secret. Empty until the supervisor sends the values, and once they are revoked.
    values: Mutex<Vec<Vec<u8>>>,
    headers: Mutex<Vec<HeaderRule>>,
    refusals: Refusals,
}

/// One connection of the guest's.
pub struct Session {
    injector: &'static SecretInjector,
    entry: &'static Entry,
    to: SocketAddr,
    /// The client's ALPN protocols that the relay supports.
    protocols: Vec<Vec<u8>>,
}

/// Replaces the placeholders in `text`. `None` if it has none. The values use up `room`.
fn replace(text: &[u8], pairs: &[(&Entry, Vec<u8>)], room: &mut usize) -> Option<Vec<u8>> {
    let (mut result, mut rest) = (Vec::new(), text);
    let next = |rest| {
        let positions =
            pairs.iter().filter_map(|it| Some((memmem::find(rest, it.0.placeholder.as_bytes())?, it)));
        positions.min_by_key(|(at, _)| *at)
    };
    while let Some((at, (entry, value))) = next(rest)
        && let Some(left) = room.checked_sub(value.len())
    {
        result.extend([&rest[..at], value].concat());
        (rest, *room) = (&rest[at + entry.placeholder.len()..], left);
    }
    (rest.len() < text.len()).then(|| [&result, rest].concat())
}

/// The forms in which a server is likely to quote `value`: bare, in a URL, or in JSON.
fn spellings(value: &[u8]) -> [Vec<u8>; 4] {
    let escape = |special: &[u8]| {
        value
            .iter()
            .flat_map(|byte| special.contains(byte).then_some(b'\\').into_iter().chain([*byte]))
            .collect()
    };
    [value.into(), percent_encode(value, RESERVED).to_string().into(), escape(b"\"\\"), escape(b"\"\\/")]
}

impl SecretInjector {
    pub fn new(secret_config: SecretConfig) -> Self {
        Self {
            secret_config,
            values: Mutex::default(),
            headers: Mutex::default(),
            refusals: Refusals::default(),
        }
    }

    /// An empty list revokes the secrets: no placeholder is replaced any more.
    pub fn set_values(&self, values: Vec<Vec<u8>>) {
        *self.values.lock() = values;
    }

    pub fn set_headers(&self, headers: Vec<HeaderRule>) {
        *self.headers.lock() = headers;
    }

    /// Whether a connection could be for a secret's host. The guest finds names for loopback by itself.
    pub fn may_concern(&self, to: SocketAddr, names: &[String]) -> bool {
        let hosts = || names.iter().cloned().chain([to.ip().to_string()]);
        self.secret_config.entries.iter().any(|Entry { secret, .. }| {
            hosts().any(|host| secret.is_for(&host, to)) || secret.rule.gives_loopback(to)
        })
    }

    /// `None` unless the connection is TLS for a secret's host.
    pub fn session(&'static self, sniffed: &SniffedProtocol, to: SocketAddr) -> Option<Session> {
        let SniffedProtocol::Tls { name, protocols } = sniffed else { return None };
        let host = name.clone().unwrap_or_else(|| to.ip().to_string());
        let entry = self.secret_config.entries.iter().find(|it| it.secret.is_for(&host, to))?;
        let protocols = protocols.iter().filter(|it| PROTOCOLS.contains(&&it[..])).cloned().collect();
        Some(Session { injector: self, entry, to, protocols })
    }
}

impl Session {
    /// The server chooses among the client's protocols, and both sides then speak that one.
    pub async fn serve(self, client: &mut UnixStream, server: Box<dyn Stream>) -> Result<(), Error> {
        let (mut outward, mut inward) =
            (self.injector.secret_config.client.clone(), self.entry.server.clone());
        outward.alpn_protocols = self.protocols.clone();
        let name = self.entry.secret.host.clone().try_into()?;
        let server = timeout(HANDSHAKE_TIMEOUT, TlsConnector::from(Arc::new(outward)).connect(name, server))
            .await?
            .inspect_err(|error| self.report_error(&error.to_string()))?;
        inward.alpn_protocols = server.get_ref().1.alpn_protocol().map(Vec::from).into_iter().collect();
        let is_http2 = inward.alpn_protocols == [HTTP_2];
        let client = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(Arc::new(inward)).accept(client)).await??;
        if is_http2 {
            Ok(http2::relay(client, server, Arc::new(self)).await?)
        } else {
            Ok(http1::relay(client, server, &self).await?)
        }
    }

    /// A server that fronts for many sites would take the secret to whichever is named.
    fn asks_for_own_host(&self, request: &Request) -> bool {
        let is_own = |named: &Authority| {
            self.entry.secret.is_for(named.host(), self.to)
                && named.port_u16().is_none_or(|port| port == self.to.port())
        };
        request.authorities().is_some_and(|named| !named.is_empty() && named.iter().all(is_own))
    }
}

impl Editor for Session {
    fn edit(&self, request: &mut Request) -> Result<Secrets, Denial> {
        if !self.asks_for_own_host(request) {
            return Err(Denial {
                status: StatusCode::MISDIRECTED_REQUEST,
                reason: "the request names another host",
            });
        }
        let (secret, values) = (&self.entry.secret, self.injector.values.lock().clone());
        let all = self.injector.secret_config.entries.iter().zip(values);
        let pairs: Vec<_> = all.filter(|(entry, _)| entry.secret.rule == secret.rule).collect();
        let mut forms: Secrets = pairs.iter().flat_map(|(_, value)| spellings(value)).collect();
        let mut room = MAX_GROWTH;
        for (name, value) in &mut request.fields.0 {
            let is_basic = name.eq_ignore_ascii_case("authorization")
                && value.get(..6).is_some_and(|it| it.eq_ignore_ascii_case(b"basic "));
            let login =
                is_basic.then(|| replace(&BASE64_STANDARD.decode(&value[6..]).ok()?, &pairs, &mut room));
            if let Some(encoded) = login.flatten().map(|login| BASE64_STANDARD.encode(login)) {
                forms.push(encoded.trim_end_matches('=').into());
                *value = format!("Basic {encoded}").into();
            } else if let Some(revealed) = replace(value, &pairs, &mut room) {
                *value = revealed;
            }
        }
        for rule in self.injector.headers.lock().iter().filter(|rule| rule.host == secret.rule) {
            rule.fields.iter().for_each(|(name, value)| request.fields.set(name, &**value));
        }
        event::report(|| {
            (room < MAX_GROWTH).then(|| Event {
                rule: format!("--secret {}@{}", secret.name, secret.rule),
                ..Event::allowed(
                    Action::UseSecret,
                    Some(&secret.host),
                    Some(self.to),
                    None::<&crate::net::Rule>,
                )
            })
        });
        forms.sort();
        forms.dedup();
        Ok(forms)
    }

    fn report_error(&self, reason: &str) {
        self.injector.refusals.report(&Refusal::Secret(self.entry.secret.rule.to_string(), reason.into()));
    }
}
