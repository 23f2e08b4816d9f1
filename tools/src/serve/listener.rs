//! Accepts connections.

use super::peers::Protocol;
use super::replicas::Replicas;
use super::router::Router;
use super::{Server, Settings, blocking};
use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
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
use tokio::signal::unix::{SignalKind, signal};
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

pub struct Listeners {
    pub clients: std::net::TcpListener,
    /// For the clients.
    pub tls: Option<TlsAcceptor>,
    /// For the other replicas.
    pub peers: Option<std::net::TcpListener>,
}

/// Who answers the requests of a listener.
#[derive(Clone)]
enum Service {
    Clients(Option<TlsAcceptor>, Router),
    /// The router passes nothing on.
    Peers(Arc<Replicas>, Router),
}

/// Serves until the process is killed, which harms no sandbox. A replica returns once it has been told to stop, and has handed
/// its sandboxes over. It calls `announce` once it is ready.
pub fn run(
    listeners: Listeners,
    settings: Settings,
    announce: impl FnOnce(&Settings) -> Result<()>,
) -> Result<()> {
    crate::jail::raise_limits()?;
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let room = descriptors.saturating_sub(settings.ceiling.sandboxes as u64) / DESCRIPTORS_PER_CONNECTION;
    let most = (room / if listeners.peers.is_some() { 2 } else { 1 }).clamp(64, MAX_CONNECTIONS) as usize;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let (clients, server) = (register(listeners.clients)?, blocking(|| Server::open(settings)).await?);
        let router = Router::new(server.clone());
        let Some((replicas, peers)) = Replicas::of(&server).zip(listeners.peers) else {
            announce(&server.settings)?;
            return accept(clients, most, Service::Clients(listeners.tls, router)).await;
        };
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::spawn(accept(register(peers)?, most, Service::Peers(replicas.clone(), router.clone())));
        replicas.join().await;
        announce(&server.settings)?;
        tokio::spawn(accept(
            clients,
            most,
            Service::Clients(listeners.tls, router.among(Some(replicas.clone()))),
        ));
        let mut signalled =
            async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        signalled().await;
        let left = replicas.leave(signalled()).await;
        router.finish_requests().await;
        anyhow::ensure!(left == 0, "{left} of the sandboxes could not be handed over");
        Ok(())
    });
    // A build, or a call to a registry that hangs, must not put the end off.
    runtime.shutdown_background();
    outcome
}

fn register(listener: std::net::TcpListener) -> Result<TcpListener> {
    listener.set_nonblocking(true)?;
    // The standard library's queue holds 128, and a client whose SYN is dropped waits for a second.
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(TcpListener::from_std(listener)?)
}

async fn accept(listener: TcpListener, most: usize, service: Service) -> Result<()> {
    let connections = Arc::new(Semaphore::new(most));
    loop {
        let (permit, service) = (connections.clone().acquire_owned().await?, service.clone());
        match listener.accept().await {
            Ok((stream, _)) => _ = tokio::spawn(async move { (open(stream, service).await, permit) }),
            Err(error) => {
                log::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

/// A connection that fails concerns only its client.
async fn open(stream: TcpStream, service: Service) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    rustix::net::sockopt::set_socket_keepalive(&stream, true).ok()?;
    timeout(OPENING_TIMEOUT, stream.readable()).await.ok()?.ok()?;
    let (tls, router, replicas) = match service {
        Service::Clients(tls, router) => (tls, router, None),
        Service::Peers(replicas, router) => (Some(replicas.peers.acceptor()), router, Some(replicas)),
    };
    let route = move |request| router.clone().answer(request);
    let cut = match tls {
        Some(tls) => {
            let stream = timeout(OPENING_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?;
            let is_for_calls = stream.get_ref().1.alpn_protocol() == Some(Protocol::Calls.name());
            let cut = match replicas.filter(|_| is_for_calls) {
                Some(replicas) => serve(stream, move |request| replicas.clone().answer_call(request)).await,
                None => serve(stream, route).await,
            };
            cut?.into_inner().0
        }
        None => serve(stream, route).await?,
    };
    // Only after a reset do the SDKs ask whether the sandbox has ended, and tell their user.
    cut.set_zero_linger().ok()
}

/// Returns the stream if the body of a reply has failed.
async fn serve<S, F>(stream: S, answer: impl Fn(Request) -> F) -> Option<S>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    F: Future<Output = Response>,
{
    let service = service_fn(move |request: hyper::Request<_>| {
        let answer = answer(request.map(Body::new));
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD);
    let mut connection = builder.serve_connection(TokioIo::new(stream), service).with_upgrades();
    (&mut connection).await.err().filter(hyper::Error::is_user)?;
    Some(connection.into_parts()?.io.into_inner())
}
