//! What this replica answers to the others' calls. The handshake has shown that the caller has the peer key.

use super::Replicas;
use crate::serve::peers::MAX_MESSAGE;
use crate::serve::peers::calls::{Call, Envelope, Found, Has, Subject};
use crate::serve::signature::Signature;
use crate::serve::{Error, Result, blocking};
use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::Arc;

impl Replicas {
    pub async fn answer_call(self: Arc<Self>, request: Request) -> Response {
        Json(self.perform(request).await.map_err(|error| error.message)).into_response()
    }

    async fn perform(&self, request: Request) -> Result<Value> {
        let body = axum::body::to_bytes(request.into_body(), MAX_MESSAGE).await.unwrap_or_default();
        let Envelope { from, call } = serde_json::from_slice(&body).map_err(|error| {
            Error::bad_request(format!("the replica {} cannot read a call: {error}", self.peers.own))
        })?;
        self.peers.add(from);
        Ok(match call {
            Call::Find(subject) => json!(self.find_here(&subject).await),
            Call::ListHeld => json!(self.held()),
            Call::Adopt(id) => json!(self.adopt(id).await?),
            Call::Release(id) => self.release(&id).await.map(|()| Value::Null)?,
            Call::Swap(swap) => {
                let registry = self.registry.clone();
                json!(blocking(move || registry.swap_here(swap)).await?)
            }
            Call::Sweep => {
                self.sweep_is_due.notify_one();
                json!(self.peers.others())
            }
        })
    }

    pub(super) async fn find_here(&self, subject: &Subject) -> Found {
        let (sandboxes, templates) = (&self.server.sandboxes, &self.server.templates);
        let plain = |has| if has { Has::Yes } else { Has::No };
        let has = match subject {
            Subject::Nothing => Has::No,
            Subject::Build(id) => plain(templates.is_building(id)),
            Subject::Upload(token) => plain(templates.expects_upload(token)),
            Subject::IdempotencyKey(key) => plain(sandboxes.with_idempotency_key(key).is_some()),
            Subject::Signer(url) => plain(self.signer(url).await),
            Subject::Sandbox(id) => self.presence(id).await,
        };
        Found { has, room: sandboxes.room() }
    }

    async fn presence(&self, id: &str) -> Has {
        match self.server.sandboxes.get(id) {
            Some(lifecycle) if lifecycle.is_published() => {
                blocking(move || {
                    lifecycle.end_if_void();
                    lifecycle.presence()
                })
                .await
            }
            Some(lifecycle) => lifecycle.presence(),
            None => Has::No,
        }
    }

    async fn signer(&self, url: &Signature) -> bool {
        let signer = self.server.sandboxes.list().into_iter().find(|it| url.is_by(&it.record().access_token));
        let Some(signer) = signer else { return false };
        self.presence(&signer.id).await != Has::No
    }

    pub(super) fn held(&self) -> BTreeSet<String> {
        self.server.sandboxes.list().iter().map(|it| it.id.clone()).collect()
    }

    pub(super) async fn adopt(&self, id: String) -> Result<bool> {
        let (sandboxes, registry) = (self.server.sandboxes.clone(), self.registry.clone());
        blocking(move || sandboxes.adopt(&registry, &id)).await
    }

    pub(super) async fn release(&self, id: &str) -> Result<()> {
        let Some(lifecycle) = self.server.sandboxes.get(id) else { return Ok(()) };
        blocking(move || lifecycle.turn()?.release()).await
    }
}
