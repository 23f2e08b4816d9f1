//! The other replicas: where they are, and how to ask them.
//!
//! The operator's list, which is usually a DNS name, is the only membership. A replica that is not on it, as Kubernetes
//! has one while it starts or stops, is asked too for as long as it answers.

pub mod calls;
mod tls;

mod pool;

pub use tls::Protocol;

use super::{Error, Result, logging};
use crate::failure::Failure;
use anyhow::Context;
use axum::body::Body;
use axum::extract::Request;
use calls::{Call, Envelope};
use futures_util::stream::FuturesUnordered;
use hyper::body::Incoming;
use parking_lot::Mutex;
use pool::Pool;
use serde::de::DeserializeOwned;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// A call may wait for the registry.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A caller that gives up on a swap cannot tell who has deleted the artifact, and so loses the sandbox.
const SWAP_TIMEOUT: Duration = Duration::from_secs(600);
/// Of a call, and of its reply.
pub const MAX_MESSAGE: usize = 16 << 20;

pub struct Peers {
    /// Where this replica listens for the others.
    pub own: SocketAddr,
    pool: Pool,
    members: Mutex<Members>,
}

struct Members {
    /// For each `HOST:PORT` of the list, its addresses at the last lookup that succeeded.
    listed: BTreeMap<String, BTreeSet<SocketAddr>>,
    /// Those that have called or have been listed, and have not failed since.
    known: BTreeSet<SocketAddr>,
}

/// Rendezvous hashing: of any replicas, the one with the highest rank for a key is chosen. So when one comes or goes, only its
/// own keys move.
pub fn rank(key: &str, replica: SocketAddr) -> String {
    crate::text::sha256(&[key.as_bytes(), b"\0", replica.to_string().as_bytes()])
}

fn unreachable(peer: SocketAddr, error: anyhow::Error) -> Error {
    Error::unavailable(format!("the replica {peer} cannot be asked: {}", Failure::from(error)))
}

impl Peers {
    pub fn new(own: SocketAddr, names: &[String], peer_key: &str) -> anyhow::Result<Self> {
        let listed = names.iter().map(|name| (name.clone(), BTreeSet::new())).collect();
        let members = Mutex::new(Members { listed, known: BTreeSet::new() });
        Ok(Self { own, pool: Pool::new(tls::Tls::new(peer_key)?), members })
    }

    pub fn acceptor(&self) -> tokio_rustls::TlsAcceptor {
        self.pool.tls.acceptor.clone()
    }

    /// Looks up the list again, and returns whether it has changed.
    pub async fn refresh(&self) -> bool {
        let (before, names) = (self.listed(), Vec::from_iter(self.members.lock().listed.keys().cloned()));
        for name in names {
            if let Ok(Ok(found)) =
                tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(name.clone())).await
            {
                // With both families, each replica would be there twice.
                let found = BTreeSet::from_iter(found.filter(|it| it.is_ipv4() == self.own.is_ipv4()));
                self.members.lock().listed.insert(name, found);
            }
        }
        self.pool.close_old();
        let now = self.listed();
        if now != before {
            logging::info("the peers have changed", json!({"peers": now}));
            self.members.lock().known.extend(&before);
        }
        now != before
    }

    /// With this one, if it is listed.
    pub fn listed(&self) -> BTreeSet<SocketAddr> {
        self.members.lock().listed.values().flatten().copied().collect()
    }

    pub fn others(&self) -> BTreeSet<SocketAddr> {
        let mut all = self.listed();
        all.extend(&self.members.lock().known);
        all.remove(&self.own);
        all
    }

    pub fn add(&self, caller: SocketAddr) {
        self.members.lock().known.insert(caller);
    }

    /// The listed replica that decides about a key.
    pub fn arbiter(&self, key: &str) -> Result<SocketAddr> {
        let arbiter = self.listed().into_iter().max_by_key(|replica| rank(key, *replica));
        arbiter.ok_or_else(|| Error::unavailable("no replica is listed yet (--peer)"))
    }

    /// Returns once the head of the reply has come.
    pub async fn forward(&self, peer: SocketAddr, request: Request) -> Result<hyper::Response<Incoming>> {
        self.pool.send(peer, Protocol::Forwarded, request).await.map_err(|error| unreachable(peer, error))
    }

    pub async fn call<T: DeserializeOwned>(&self, peer: SocketAddr, call: &Call) -> Result<T> {
        let exchange = async {
            let body = Body::from(serde_json::to_vec(&Envelope { from: self.own, call })?);
            let response = self.pool.send(peer, Protocol::Calls, Request::post("/").body(body)?).await?;
            let reply = axum::body::to_bytes(Body::new(response.into_body()), MAX_MESSAGE).await?;
            anyhow::Ok(serde_json::from_slice::<Result<T, String>>(&reply)?)
        };
        let limit = if matches!(call, Call::Swap(_)) { SWAP_TIMEOUT } else { CALL_TIMEOUT };
        let outcome = tokio::time::timeout(limit, exchange).await.ok().context("it does not answer");
        let reply = outcome.flatten().map_err(|error| {
            self.pool.close_all_to(peer);
            self.members.lock().known.remove(&peer);
            unreachable(peer, error)
        });
        reply?.map_err(Error::unavailable)
    }

    /// Makes a call of every other replica. The failure of one that is not listed gives `None`.
    pub fn call_all<T: DeserializeOwned>(
        &self,
        call: &Call,
    ) -> FuturesUnordered<impl Future<Output = Result<Option<(SocketAddr, T)>>>> {
        let ask = |peer| async move {
            self.if_listed(peer, self.call(peer, call).await).map(|it| Some((peer, it?)))
        };
        self.others().into_iter().map(ask).collect()
    }

    /// Passes on the failure only of a listed replica. Any other has most likely ended.
    pub fn if_listed<T>(&self, peer: SocketAddr, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(_) if !self.listed().contains(&peer) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}
