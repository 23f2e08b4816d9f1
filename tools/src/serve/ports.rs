//! The proxy to guests' ports. Each request has a connection of its own, so an idle sandbox holds none.

use super::relay::Relay;
use super::{Error, Result, Sandbox, blocking};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{self, HeaderValue};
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
    let relay = Relay::begin(&mut request)?;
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
    let response = response.map_err(|error| failed(&format!("{error:#}")))?;
    relay.finish(response).ok_or_else(|| failed("no upgrade was asked for"))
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
