//! Decides where a client's request goes. The replica that answers it checks its credentials, as if it were alone.

use super::Replicas;
use crate::serve::api::{self, MAX_BODY};
use crate::serve::peers::calls::{Has, Subject};
use crate::serve::registry::Kind;
use crate::serve::relay::Relay;
use crate::serve::signature::Signature;
use crate::serve::target::{Target, has_key, text};
use crate::serve::{Error, Result, templates};
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::future::{BoxFuture, join_all};
use std::net::SocketAddr;
use std::time::Duration;

/// A page of a list can have a thousand sandboxes, each with its metadata and rules.
const MAX_PAGE_SIZE: usize = 128 << 20;
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// Marks a reply that another replica has made.
#[derive(Clone, Copy)]
pub struct Forwarded(pub SocketAddr);

/// Answers a request on this replica.
pub type Here<'a> = &'a (dyn Fn(Request) -> BoxFuture<'static, Response> + Sync);

enum Route {
    Here,
    Sandbox(String),
    /// To the replica that has it, or else here.
    Holder(Subject),
    Create,
    List,
    /// With the template's name, and a build's id.
    Template(String, Option<String>),
}

/// A request that can be sent more than once.
struct Buffered(Parts, Bytes);

impl Buffered {
    async fn read(request: Request) -> Result<Self> {
        let (head, body) = request.into_parts();
        let refusal = |_| Error::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is too large, or is cut short");
        Ok(Self(head, axum::body::to_bytes(body, MAX_BODY).await.map_err(refusal)?))
    }

    fn request(&self) -> Request {
        Request::from_parts(self.0.clone(), Body::from(self.1.clone()))
    }
}

impl Route {
    fn of(request: &Request, target: Option<&Target>, key: &str) -> Self {
        if let Some(target) = target {
            return Self::Sandbox(target.id.clone());
        } else if let Some(signature) = Signature::of(request) {
            return Self::Holder(Subject::Signer(signature));
        }
        let decode = |part| percent_encoding::percent_decode_str(part).decode_utf8_lossy();
        let path = request.uri().path();
        let parts = Vec::from_iter(path.strip_prefix("/v2").unwrap_or(path).split('/').skip(1).map(decode));
        match (request.method().as_str(), &Vec::from_iter(parts.iter().map(AsRef::as_ref))[..]) {
            ("PUT", ["uploads"]) => {
                let mut query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
                let token = query.find(|(name, _)| name == "token");
                token.map_or(Self::Here, |(_, token)| Self::Holder(Subject::Upload(token.into())))
            }
            _ if !has_key(request.headers(), key) => Self::Here,
            ("POST", ["sandboxes"]) => Self::Create,
            ("GET", ["sandboxes"]) => Self::List,
            (_, ["sandboxes", id, ..]) => Self::Sandbox((*id).into()),
            ("GET", ["templates", name, "builds", build, _]) => {
                Self::Template((*name).into(), Some((*build).into()))
            }
            (_, ["templates", name, "builds" | "files", _]) => Self::Template((*name).into(), None),
            _ => Self::Here,
        }
    }
}

impl Replicas {
    pub async fn route(&self, request: Request, target: Option<&Target>, here: Here<'_>) -> Result<Response> {
        let route = Route::of(&request, target, &self.server.settings.key);
        let replica = match route {
            Route::Here => self.peers.own,
            Route::Sandbox(id) => return self.send_to_owner(&id, request, here).await,
            Route::Holder(subject) => self.search(subject).await.owner()?.unwrap_or(self.peers.own),
            Route::Template(name, build) => self.builder_of(&name, build).await?,
            Route::Create => return self.create(Buffered::read(request).await?, here).await,
            Route::List => return self.list(Buffered::read(request).await?, here).await,
        };
        self.send(replica, request, here).await
    }

    async fn send_to_owner(&self, id: &str, request: Request, here: Here<'_>) -> Result<Response> {
        let Some(owner) = self.owner_of(id).await? else { return Ok(here(request).await) };
        let response = self.send(owner, request, here).await?;
        // An SDK takes either status to mean that the sandbox has ended.
        if matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::BAD_GATEWAY)
            && self.has_moved(id, owner).await?
        {
            return Err(Error::unavailable("the sandbox has just moved to another replica: try again"));
        }
        Ok(response)
    }

    async fn send(&self, replica: SocketAddr, mut request: Request, here: Here<'_>) -> Result<Response> {
        if replica == self.peers.own {
            return Ok(here(request).await);
        }
        let relay = Relay::begin(&mut request)?;
        let response = relay.finish(self.peers.forward(replica, request).await?);
        let mut response =
            response.ok_or_else(|| Error::internal(format!("the replica {replica} gave no valid reply")))?;
        response.extensions_mut().insert(Forwarded(replica));
        Ok(response)
    }

    /// A build's uploads, cache and log are on one replica: the one that is building the template, or else its arbiter.
    async fn builder_of(&self, name: &str, build: Option<String>) -> Result<SocketAddr> {
        let id = templates::id_for(name);
        let builder = self.search(Subject::Build(build.unwrap_or_else(|| id.clone()))).await.owner()?;
        builder.map_or_else(|| self.peers.arbiter(&Kind::Template.tag(&id)), Ok)
    }

    async fn create(&self, create: Buffered, here: Here<'_>) -> Result<Response> {
        let (own, key) = (self.peers.own, api::idempotency_key(&create.0.headers));
        let is_full = |response: &Response| response.status() == StatusCode::TOO_MANY_REQUESTS;
        if key.is_none() && self.server.sandboxes.room() > 0 {
            let response = here(create.request()).await;
            if !is_full(&response) {
                return Ok(response);
            }
        }
        let mut search = self.search(key.clone().map_or(Subject::Nothing, Subject::IdempotencyKey)).await;
        search.answers.sort_by_key(|(_, found)| std::cmp::Reverse(found.room));
        let candidates = match (search.that(Has::Yes), &key) {
            (Some(earlier), _) => vec![earlier],
            // Two that come at once meet on the same replica.
            (None, Some(key)) => search.with_room(key),
            (None, None) => Vec::from_iter(search.answers.iter().filter(|it| it.1.room > 0).map(|it| it.0)),
        };
        let mut refusal = None;
        for replica in candidates.iter().copied().chain(candidates.is_empty().then_some(own)) {
            let response = self.send(replica, create.request(), here).await?;
            if !is_full(&response) {
                return Ok(response);
            }
            refusal = Some(response);
        }
        refusal.ok_or_else(|| Error::at_capacity("every replica is full"))
    }

    async fn list(&self, list: Buffered, here: Here<'_>) -> Result<Response> {
        let own = here(list.request()).await;
        if own.status() != StatusCode::OK {
            return Ok(own);
        }
        self.peers.arbiter("")?;
        let ask = async |peer| {
            let page = async { read_page(self.send(peer, list.request(), here).await?).await };
            let silent = |_| Error::unavailable(format!("the replica {peer} does not answer"));
            self.peers
                .if_listed(peer, tokio::time::timeout(LIST_TIMEOUT, page).await.map_err(silent).flatten())
        };
        let mut pages = vec![read_page(own).await?];
        for page in join_all(self.peers.others().into_iter().map(ask)).await {
            pages.extend(page?);
        }
        api::merge_pages(&list.0.uri, pages)
    }
}

async fn read_page(response: Response) -> Result<api::Page> {
    let (has_more, status) = (!text(response.headers(), api::NEXT_HEADER).is_empty(), response.status());
    let body = axum::body::to_bytes(response.into_body(), MAX_PAGE_SIZE).await.unwrap_or_default();
    let unreadable =
        |_| Error::unavailable(format!("a replica has answered a list with {status}, and no page"));
    Ok(api::Page { sandboxes: serde_json::from_slice(&body).map_err(unreadable)?, has_more })
}
