//! Connections to other replicas, which are kept for the next request.

use super::tls::{Protocol, Tls};
use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::Request;
use hyper::Response;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::net::sockopt;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::net::TcpStream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Well below the time after which the other end closes a connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// For each replica and protocol.
const MAX_IDLE: usize = 16;
/// A stream from a machine that has vanished ends after `PROBES` unanswered probes, this far apart.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const PROBES: u32 = 3;

type Idle = HashMap<(SocketAddr, Protocol), Vec<(SendRequest<Body>, Instant)>>;

pub struct Pool {
    pub tls: Tls,
    idle: Arc<Mutex<Idle>>,
}

impl Pool {
    pub fn new(tls: Tls) -> Self {
        Self { tls, idle: Arc::default() }
    }

    async fn connect(&self, peer: SocketAddr, protocol: Protocol) -> Result<SendRequest<Body>> {
        let stream = TcpStream::connect(peer).await?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(&stream, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&stream, PROBES)?;
        if protocol == Protocol::Calls {
            // No probe is sent while a call is unacknowledged. A forwarded body may wait for long for its reader.
            sockopt::set_tcp_user_timeout(&stream, (PROBE_INTERVAL * PROBES).as_millis() as u32)?;
        }
        let stream = self.tls.connector(protocol).connect(peer.ip().into(), stream).await;
        let stream = stream.context("it has another peer key, or is no replica")?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }

    pub async fn send(
        &self,
        peer: SocketAddr,
        protocol: Protocol,
        mut request: Request,
    ) -> Result<Response<Incoming>> {
        let (response, mut sender) = loop {
            let kept = self.idle.lock().get_mut(&(peer, protocol)).and_then(Vec::pop);
            let Some((mut sender, _)) = kept else {
                let connected = tokio::time::timeout(CONNECT_TIMEOUT, self.connect(peer, protocol)).await;
                let mut sender = connected.ok().context("it does not answer")??;
                break (sender.send_request(request).await?, sender);
            };
            match sender.try_send_request(request).await {
                Ok(response) => break (response, sender),
                // A request is repeated only if none of it has been sent.
                Err(mut error) => request = error.take_message().ok_or_else(|| error.into_error())?,
            }
        };
        let idle = self.idle.clone();
        tokio::spawn(async move {
            if sender.ready().await.is_ok() {
                let mut idle = idle.lock();
                let kept = idle.entry((peer, protocol)).or_default();
                kept.extend((kept.len() < MAX_IDLE).then(|| (sender, Instant::now())));
            }
        });
        Ok(response)
    }

    pub fn close_all_to(&self, peer: SocketAddr) {
        self.idle.lock().retain(|(address, _), _| *address != peer);
    }

    pub fn close_old(&self) {
        self.idle.lock().retain(|_, kept| {
            kept.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
            !kept.is_empty()
        });
    }
}
