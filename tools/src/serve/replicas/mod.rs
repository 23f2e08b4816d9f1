//! The server as one of several replicas. docs/use/replicas.md describes them.
//!
//! The replica that gets a client's request finds the one that is to answer it. That one passes nothing on, so a request
//! makes at most one hop. The modules are declared lowest first.

/// What this replica answers to the others' calls.
mod answers;

/// Finds the replica that has something, or that is to take it.
mod find;

/// Decides where a client's request goes.
mod route;

/// Follows the list, takes over what no replica has, and hands everything over at the end.
mod upkeep;

use super::Server;
use super::peers::Peers;
use super::registry::Registry;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use tokio::sync::{Notify, Semaphore};

pub use route::Forwarded;

pub struct Replicas {
    server: Arc<Server>,
    registry: Arc<Registry>,
    pub peers: Arc<Peers>,
    /// Where sandboxes were last found. It only says whom to ask first.
    owners: Mutex<HashMap<String, SocketAddr>>,
    /// Bounds the searches of all replicas, which a request with no credentials can begin.
    searches: Semaphore,
    sweep_is_due: Notify,
}

impl Replicas {
    /// `None` for a server that is alone.
    pub fn of(server: &Arc<Server>) -> Option<Arc<Self>> {
        let registry = server.settings.registry.clone()?;
        Some(Arc::new(Self {
            server: server.clone(),
            peers: registry.peers.clone(),
            registry,
            owners: Mutex::default(),
            searches: Semaphore::new(find::MAX_SEARCHES),
            sweep_is_due: Notify::new(),
        }))
    }
}
