//! A running sandbox, as the services for its ports see it.

use client::Client;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::watch;

/// One run of a sandbox: a resume, or a restart of the server, makes a new one. The router has checked the request's token.
pub struct Sandbox {
    pub id: String,
    pub client: Client,
    pub defaults: Defaults,
    pub ingress: Ingress,
    locals: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    has_ended: watch::Sender<bool>,
}

/// What a command has unless it says otherwise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    /// A name, or what an image's `USER` may be. If it is empty, the image's own user.
    pub user: String,
    pub workdir: Option<String>,
    /// A sandbox's has its template's variables, the `E2B_` ones and those of the request that made it.
    pub env: BTreeMap<String, String>,
}

/// How requests reach the guest's ports.
#[derive(Clone, Debug, Default)]
pub struct Ingress {
    /// `maskRequestHost`: it replaces `Host`, with the port's number for `${PORT}`.
    pub mask_request_host: Option<String>,
    /// `httpsPorts`: the guest speaks TLS on these.
    pub https_ports: Vec<u16>,
    /// `exposeLocalhostPorts: false`: a listener on loopback is not reached.
    pub hides_loopback: bool,
}

impl Sandbox {
    pub fn new(id: String, client: Client, defaults: Defaults, ingress: Ingress) -> Self {
        Self { id, client, defaults, ingress, locals: Mutex::default(), has_ended: watch::Sender::new(false) }
    }

    /// A service's own state for this run, by its type. It is dropped when the run ends.
    pub fn local<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut locals = self.locals.lock();
        locals.iter().find_map(|local| local.clone().downcast().ok()).unwrap_or_else(|| {
            let local = Arc::<T>::default();
            // It may refer to this sandbox, and nothing would break that cycle later.
            locals.extend((!self.has_ended()).then(|| local.clone() as _));
            local
        })
    }

    /// Returns once the sandbox has been killed or paused, or has died.
    pub async fn ended(&self) {
        let _ = self.has_ended.subscribe().wait_for(|has_ended| *has_ended).await;
    }

    pub fn has_ended(&self) -> bool {
        *self.has_ended.borrow()
    }

    pub fn end(&self) {
        self.has_ended.send_replace(true);
        let locals = std::mem::take(&mut *self.locals.lock());
        drop(locals);
    }
}
