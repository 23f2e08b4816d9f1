//! The proxy to guests' ports. Each request has a connection of its own, so an idle sandbox holds none.

use super::{Error, Result, Sandbox, blocking};
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{StatusCode, Version};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;

/// They are about one connection, as are those that `Connection` names.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// A connection to a guest's TCP port, whichever address the guest listens on.
pub async fn connect(sandbox: &Sandbox, port: u16) -> Result<UnixStream> {
    open(sandbox, port, true).await
}

async fn open(sandbox: &Sandbox, port: u16, loopback: bool) -> Result<UnixStream> {
    let client = sandbox.client.clone();
    let stream = blocking(move || client.connect_port(port, loopback)).await.map_err(|error| {
        // The SDKs match on these words.
        let message = format!("The sandbox is running but port is not open: {port}");
        let is_closed = error.errno == Some(libc::ECONNREFUSED);
        if is_closed { Error::new(StatusCode::BAD_GATEWAY, message) } else { error.into() }
    })?;
    stream.set_nonblocking(true)?;
    Ok(UnixStream::from_std(stream)?)
}

/// The router has removed its own headers.
pub async fn proxy(sandbox: Arc<Sandbox>, port: u16, request: Request) -> Response {
    tokio::select! {
        biased;
        response = forward(&sandbox, port, request) => response.into_response(),
        () = sandbox.ended() => Error::sandbox_gone().into_response(),
    }
}

async fn forward(sandbox: &Sandbox, port: u16, mut request: Request) -> Result<Response> {
    let ingress = &sandbox.ingress;
    let path = request.uri().path_and_query().cloned().ok_or_else(|| Error::not_implemented("CONNECT"))?;
    (*request.uri_mut(), *request.version_mut()) = (path.into(), Version::HTTP_11);
    let upgrade = remove_hop_by_hop(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));
    if let Some(mask) = &ingress.mask_request_host {
        let host = HeaderValue::try_from(mask.replace("${PORT}", &port.to_string()));
        let host = host.map_err(|_| Error::bad_request("maskRequestHost is not a valid host"))?;
        let headers = request.headers_mut();
        headers.insert(header::HOST, host).and_then(|given| headers.insert("x-forwarded-host", given));
    }
    let loopback = !ingress.hides_loopback;
    let stream = open(sandbox, port, loopback).await?;
    let response = match ingress.https_ports.contains(&port) {
        true => async { exchange(start_tls(stream).await?, request).await }.await,
        false => exchange(stream, request).await,
    };
    let failed = |cause: &str| {
        Error::new(StatusCode::BAD_GATEWAY, format!("port {port} gave no valid reply: {cause}"))
    };
    let mut response = response.map_err(|error| failed(&format!("{error:#}")))?;
    remove_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let (outer, inner) =
            (upgrade.ok_or_else(|| failed("no upgrade was asked for"))?, hyper::upgrade::on(&mut response));
        tokio::spawn(async move {
            let Ok((outer, inner)) = tokio::try_join!(outer, inner) else { return };
            // Either side learns of a failure as its connection closes.
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(outer), &mut TokioIo::new(inner)).await;
        });
    }
    Ok(response.map(Body::new))
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request,
) -> anyhow::Result<Response<Incoming>> {
    // Some servers know a header only in its usual case.
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = builder.title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await?)
}

/// It keeps an upgrade, and returns whether there is one.
fn remove_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let values = headers.get_all(header::CONNECTION).into_iter().filter_map(|value| value.to_str().ok());
    let named = values.flat_map(|value| value.split(',')).filter_map(|name| name.trim().parse().ok());
    let named: Vec<HeaderName> = named.collect();
    let upgrade = headers.get(header::UPGRADE).filter(|_| named.contains(&header::UPGRADE)).cloned();
    // A length beside a transfer coding is not that of the body.
    let length = headers.contains_key(header::TRANSFER_ENCODING).then_some(header::CONTENT_LENGTH);
    for name in named.into_iter().chain(length).chain(HOP_BY_HOP.map(HeaderName::from_static)) {
        headers.remove(name);
    }
    let Some(protocol) = upgrade else { return false };
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
    true
}

async fn start_tls(stream: UnixStream) -> anyhow::Result<tokio_rustls::client::TlsStream<UnixStream>> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
    let config =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = config.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
    Ok(tokio_rustls::TlsConnector::from(Arc::new(config)).connect("localhost".try_into()?, stream).await?)
}

/// The connection leads to the sandbox and crosses no network, so a certificate has nothing to prove.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

type Verdict<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
