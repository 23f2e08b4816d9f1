//! Accepts connections.

use super::router::Router;
use super::{Server, Settings, blocking};
use anyhow::{Context, Result};
use axum::body::Body;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, getrlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

/// Further connections wait in the listener's queue.
const MAX_CONNECTIONS: u64 = 16384;
/// A request may take a few descriptors besides its connection's.
const DESCRIPTORS_PER_CONNECTION: u64 = 4;
const MAX_HEAD: usize = 64 << 10;
/// For a client's first byte, and for its TLS handshake.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
/// For the head of each request. The SDKs reuse a connection that has been idle for up to 300 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(330);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Both files are in PEM.
pub fn load_tls(certificates: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificates).and_then(Iterator::collect);
    let chain = chain.with_context(|| format!("--tls-cert {}", certificates.display()))?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("--tls-key {}", key.display()))?;
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, as docs/use/serve.md says")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder =
        rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = builder.with_no_client_auth().with_single_cert(chain, key);
    Ok(Arc::new(config.context("cannot use --tls-cert with --tls-key")?).into())
}

/// Serves until the process is killed, which harms no sandbox. It calls `announce` once it is ready.
pub fn run(
    listener: std::net::TcpListener,
    tls: Option<TlsAcceptor>,
    settings: Settings,
    announce: impl FnOnce(&Settings) -> Result<()>,
) -> Result<Infallible> {
    crate::jail::raise_limits()?;
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let room = descriptors.saturating_sub(settings.ceiling.sandboxes as u64) / DESCRIPTORS_PER_CONNECTION;
    let connections = Arc::new(Semaphore::new(room.clamp(64, MAX_CONNECTIONS) as usize));
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
        listener.set_nonblocking(true)?;
        // The standard library's queue holds 128, and a client whose SYN is dropped waits for a second.
        rustix::net::listen(&listener, i32::MAX)?;
        let (listener, server) =
            (TcpListener::from_std(listener)?, blocking(|| Server::open(settings)).await?);
        announce(&server.settings)?;
        let router = Router::new(server);
        loop {
            let permit = connections.clone().acquire_owned().await?;
            match listener.accept().await {
                Ok((stream, _)) => {
                    let (tls, router) = (tls.clone(), router.clone());
                    tokio::spawn(async move { (open(stream, tls, router).await, permit) });
                }
                Err(error) => {
                    log::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    })
}

/// A connection that fails concerns only its client.
async fn open(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    rustix::net::sockopt::set_socket_keepalive(&stream, true).ok()?;
    timeout(OPENING_TIMEOUT, stream.readable()).await.ok()?.ok()?;
    let cut = match tls {
        Some(tls) => {
            serve(timeout(OPENING_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?, router)
                .await?
                .into_inner()
                .0
        }
        None => serve(stream, router).await?,
    };
    // Only after a reset do the SDKs ask whether the sandbox has ended, and tell their user.
    cut.set_zero_linger().ok()
}

/// Returns the stream if the body of a reply has failed.
async fn serve<S: AsyncRead + AsyncWrite + Send + Unpin + 'static>(stream: S, router: Router) -> Option<S> {
    let service = service_fn(move |request: hyper::Request<_>| {
        let answer = router.clone().answer(request.map(Body::new));
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD);
    let mut connection = builder.serve_connection(TokioIo::new(stream), service).with_upgrades();
    (&mut connection).await.err().filter(hyper::Error::is_user)?;
    Some(connection.into_parts()?.io.into_inner())
}
