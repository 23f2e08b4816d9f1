//! Standing between a guest and a secret's host: TLS ends here, and starts again towards the real server.

use super::mask::{MaskedBody, blank, find};
use super::{Entry, Vault};
use crate::net::event::{self, Act, Event};
use crate::net::{Refusal, Refusals};
use base64::{Engine, prelude::BASE64_STANDARD};
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::net::RecvFlags;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::Interest;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// For each handshake.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_HELLO: usize = 64 << 10;
/// The most of a request's or a reply's head.
const MAX_HEAD: usize = 128 << 10;

type Answer = Response<Either<MaskedBody, Full<Bytes>>>;

/// A vault with its values.
pub struct Keeper {
    vault: Vault,
    /// One for each entry; or none, before they arrive and once they are revoked.
    values: Mutex<Vec<Vec<u8>>>,
    refusals: Refusals,
}

/// One connection of the guest's.
struct Session {
    keeper: &'static Keeper,
    entry: &'static Entry,
    to: SocketAddr,
    server: tokio::sync::Mutex<SendRequest<Incoming>>,
}

fn replace(text: &[u8], pairs: &[(&[u8], Vec<u8>)]) -> Option<Vec<u8>> {
    let (mut result, mut rest) = (Vec::new(), text);
    let next =
        |rest| pairs.iter().filter_map(|pair| Some((find(rest, pair.0)?, pair))).min_by_key(|(at, _)| *at);
    while let Some((at, (placeholder, value))) = next(rest).filter(|_| result.len() < MAX_HEAD) {
        result.extend([&rest[..at], value].concat());
        rest = &rest[at + placeholder.len()..];
    }
    (rest.len() < text.len()).then(|| [&result, rest].concat())
}

/// What a client has sent so far, which stays unread, names this server. `None` if it is not TLS.
async fn peek_server_name(client: &UnixStream) -> Option<Option<String>> {
    let mut buffer = vec![0; MAX_HELLO];
    let look = || {
        let count = rustix::net::recv(client, &mut buffer[..], RecvFlags::PEEK)?.0;
        let (mut acceptor, mut rest) = (rustls::server::Acceptor::default(), &buffer[..count]);
        while !rest.is_empty() {
            acceptor.read_tls(&mut rest)?;
            if let Some(accepted) = acceptor.accept().map_err(|(error, _)| std::io::Error::other(error))? {
                return Ok(accepted.client_hello().server_name().map(String::from));
            }
        }
        Err(if count == 0 { std::io::ErrorKind::UnexpectedEof } else { std::io::ErrorKind::WouldBlock }
            .into())
    };
    timeout(PATIENCE, client.async_io(Interest::READABLE, look)).await.ok()?.ok()
}

impl Keeper {
    pub fn new(vault: Vault) -> Self {
        Self { vault, values: Mutex::default(), refusals: Refusals::default() }
    }

    /// With none, no placeholder is replaced any more.
    pub fn set_values(&self, values: Vec<Vec<u8>>) {
        *self.values.lock() = values;
    }

    /// Whether a connection could be for a secret's host. The guest finds names for loopback by itself.
    pub fn may_concern(&self, to: SocketAddr, names: &[String]) -> bool {
        let hosts = || {
            names
                .iter()
                .cloned()
                .chain([to.ip().to_string()])
                .chain(to.ip().is_loopback().then(|| "localhost".into()))
        };
        self.vault.entries.iter().any(|entry| hosts().any(|host| entry.secret.is_for(&host, to)))
    }

    /// Serves the connection if it is TLS for a secret's host, and otherwise gives it back untouched.
    pub async fn serve(
        &'static self,
        client: UnixStream,
        server: TcpStream,
        to: SocketAddr,
    ) -> Option<(UnixStream, TcpStream)> {
        let host = peek_server_name(&client).await.map(|name| name.unwrap_or_else(|| to.ip().to_string()));
        let Some(entry) =
            host.and_then(|host| self.vault.entries.iter().find(|it| it.secret.is_for(&host, to)))
        else {
            return Some((client, server));
        };
        // A connection that fails is the guest's to notice.
        let _ = self.stand_between(entry, client, server, to).await;
        None
    }

    fn refuse(&self, entry: &Entry, reason: String) {
        self.refusals.report(&Refusal::Secret(entry.secret.rule.to_string(), reason));
    }

    async fn stand_between(
        &'static self,
        entry: &'static Entry,
        client: UnixStream,
        server: TcpStream,
        to: SocketAddr,
    ) -> Result<(), super::Error> {
        let connecting = TlsConnector::from(self.vault.client.clone())
            .connect(entry.secret.host.clone().try_into()?, server);
        let server = timeout(PATIENCE, connecting)
            .await?
            .inspect_err(|error| self.refuse(entry, error.to_string()))?;
        let client = timeout(PATIENCE, TlsAcceptor::from(entry.server.clone()).accept(client)).await??;
        let (sender, upstream) = hyper::client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(MAX_HEAD)
            .handshake(TokioIo::new(server))
            .await?;
        let session = Arc::new(Session { keeper: self, entry, to, server: sender.into() });
        let service = hyper::service::service_fn(move |request| session.clone().answer(request));
        let mut downstream = pin!(
            hyper::server::conn::http1::Builder::new()
                .preserve_header_case(true)
                .auto_date_header(false)
                .max_buf_size(MAX_HEAD)
                .serve_connection(TokioIo::new(client), service)
        );
        tokio::select! {
            outcome = &mut downstream => return Ok(outcome?),
            _ = upstream => downstream.as_mut().graceful_shutdown(),
        }
        Ok(downstream.await?)
    }
}

impl Session {
    fn refuse(&self, status: StatusCode, reason: &str) -> Answer {
        self.keeper.refuse(self.entry, reason.into());
        let mut answer = Response::new(Either::Right(Full::from(format!("cloison: {reason}\n"))));
        *answer.status_mut() = status;
        answer.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        answer
    }

    /// A server that fronts for many sites would take the secret to whichever is named.
    fn asks_for_own_host(&self, request: &Request<Incoming>) -> bool {
        let is_own = |named: &Authority| {
            self.entry.secret.is_for(named.host(), self.to)
                && !named.as_str().contains('@')
                && named.port_u16().is_none_or(|port| port == self.to.port())
        };
        let hosts: Vec<_> = request.headers().get_all(header::HOST).iter().collect();
        matches!(hosts[..], [host] if Authority::try_from(host.as_bytes()).is_ok_and(|it| is_own(&it)))
            && request.uri().authority().is_none_or(is_own)
    }

    /// Puts the values in. Returns every form of them that the reply must not show, and whether any was sent.
    fn reveal(&self, request: &mut Request<Incoming>) -> (Vec<Vec<u8>>, bool) {
        let values = self.keeper.values.lock().clone();
        let own = self
            .keeper
            .vault
            .entries
            .iter()
            .zip(values)
            .filter(|(it, _)| it.secret.rule == self.entry.secret.rule);
        let pairs: Vec<_> = own.map(|(entry, value)| (entry.placeholder.as_bytes(), value)).collect();
        let (mut forms, mut is_sent): (Vec<_>, _) =
            (pairs.iter().map(|pair| pair.1.clone()).collect(), false);
        for (name, value) in request.headers_mut() {
            let is_basic = name == header::AUTHORIZATION
                && value.as_bytes().get(..6).is_some_and(|it| it.eq_ignore_ascii_case(b"basic "));
            let login = is_basic
                .then(|| replace(&BASE64_STANDARD.decode(&value.as_bytes()[6..]).ok()?, &pairs))
                .flatten();
            let encoded = login.map(|login| BASE64_STANDARD.encode(login));
            forms.extend(encoded.iter().map(|encoded| encoded.trim_end_matches('=').into()));
            let text = encoded
                .map(|encoded| format!("Basic {encoded}").into())
                .or_else(|| replace(value.as_bytes(), &pairs));
            if let Some(text) = text.and_then(|text| HeaderValue::from_bytes(&text).ok()) {
                (*value, is_sent) = (text, true);
            }
        }
        (forms, is_sent)
    }

    async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> hyper::Result<Answer> {
        if !self.asks_for_own_host(&request) {
            return Ok(self.refuse(StatusCode::MISDIRECTED_REQUEST, "the request names another host"));
        }
        if [Method::CONNECT, Method::TRACE].contains(request.method())
            || request.headers().contains_key(header::UPGRADE)
        {
            return Ok(
                self.refuse(StatusCode::NOT_IMPLEMENTED, "CONNECT, TRACE and upgrades are not passed on")
            );
        }
        let (forms, is_sent) = self.reveal(&mut request);
        event::report(|| {
            let secret = &self.entry.secret;
            is_sent.then(|| Event {
                rule: format!("--secret {}@{}", secret.name, secret.rule),
                ..Event::allowed(Act::UseSecret, Some(&secret.host), Some(self.to), None)
            })
        });
        // A compressed reply could not be searched.
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        request.headers_mut().remove(header::TE);
        let mut server = self.server.lock().await;
        server.ready().await?;
        let (mut head, body) = server.send_request(request).await?.into_parts();

        let is_only = |name, plain: &str| {
            head.headers.get_all(name).iter().all(|it| it.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
        };
        if is_sent
            && !(is_only(header::CONTENT_ENCODING, "identity")
                && is_only(header::TRANSFER_ENCODING, "chunked"))
        {
            return Ok(
                self.refuse(StatusCode::BAD_GATEWAY, "the reply is compressed, and could hold the secret")
            );
        }
        head.extensions.remove::<hyper::ext::ReasonPhrase>();
        let lower: Vec<_> = forms.iter().map(|form| form.to_ascii_lowercase()).collect();
        let names =
            head.headers.keys().filter(|name| lower.iter().any(|form| find(name.as_ref(), form).is_some()));
        for name in names.cloned().collect::<Vec<_>>() {
            head.headers.remove(name);
        }
        for value in head.headers.values_mut() {
            let mut text = value.as_bytes().to_vec();
            blank(&mut text, &forms);
            *value = HeaderValue::from_bytes(&text).unwrap_or(HeaderValue::from_static(""));
        }
        Ok(Response::from_parts(head, Either::Left(MaskedBody::new(body, forms))))
    }
}
