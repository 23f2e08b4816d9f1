//! A repository at a registry or at one of its mirrors: its URLs, and requests that log in when they are asked to.

use super::auth;
use super::http::{self, Http, Request, Response};
use super::settings::{self, Credential};
use super::url::Url;
use crate::image::digest::Digest;
use crate::image::progress::Progress;
use crate::image::reference::{DOCKER_HUB, Reference};
use anyhow::{Result, anyhow};
use std::io::ErrorKind;
use std::sync::Mutex;
use ureq::http::Method;

pub struct Repository<'a> {
    pub http: Http<'a>,
    /// Ends with the repository's name and a slash.
    base: Url,
    /// The registry that a mirror is asked to stand for.
    mirrored: Option<String>,
    /// The registry's name for `docker login`.
    login: String,
    /// A failure to read it matters only if the registry wants it.
    credential: Result<Option<Credential>>,
    scope: String,
    authorization: Mutex<Option<String>>,
}

impl<'a> Repository<'a> {
    /// `actions` is `pull` or `pull,push`. A mirror gets its own credential, never the registry's.
    pub fn open(
        reference: &Reference,
        mirror: Option<&Url>,
        actions: &str,
        progress: &'a Progress,
    ) -> Result<Self> {
        let Reference { host, repository, .. } = reference;
        let root = match mirror {
            Some(mirror) => mirror.clone(),
            None if host == DOCKER_HUB => Url::parse("https://registry-1.docker.io")?,
            None => root_of(host, progress)?,
        };
        let prefix = root.uri().path().trim_end_matches('/').trim_end_matches("/v2");
        let login = mirror.map_or(host.as_str(), Url::authority).to_string();
        Ok(Self {
            http: Http::new(&root, progress),
            base: root.join(&format!("{prefix}/v2/{repository}/"))?,
            mirrored: mirror.map(|_| host.clone()),
            credential: settings::credential(&login),
            login,
            scope: format!("repository:{repository}:{actions}"),
            authorization: Mutex::default(),
        })
    }

    /// `path` is `manifests/...` or `blobs/...`.
    pub fn url(&self, path: &str) -> Result<Url> {
        let url = self.base.join(path)?;
        self.mirrored.as_ref().map_or(Ok(url.clone()), |registry| url.with_query(&[("ns", registry)]))
    }

    pub fn send(&self, request: &Request<'_>) -> Result<Response> {
        self.send_with_scope(request, None)
    }

    pub fn has_blob(&self, digest: &Digest) -> Result<bool> {
        let request = Request::new(Method::HEAD, self.url(&format!("blobs/{digest}"))?);
        Ok(self.send(&request)?.status() == 200)
    }

    /// Logs in at most once, which also replaces a token that has expired.
    pub fn send_with_scope(&self, request: &Request<'_>, other_scope: Option<String>) -> Result<Response> {
        let shared = || self.authorization.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let send =
            |value: &Option<String>| self.http.send(request, value.as_deref().map(|it| (it, &self.base)));
        // A host that the registry has redirected to is told nothing, whatever it asks.
        let is_challenge =
            |response: &Response| response.status() == 401 && response.url.origin() == self.base.origin();
        let known = shared().clone();
        let mut response = send(&known)?;
        if !is_challenge(&response) {
            return Ok(response);
        }
        let credential = self.credential.as_ref().ok().and_then(Option::as_ref);
        let scopes: Vec<_> = [self.scope.clone()].into_iter().chain(other_scope).collect();
        let answer =
            auth::answer(&self.http, &response, credential, &scopes).map_err(|error| self.explain(error))?;
        if answer.is_some() {
            response = send(&answer)?;
        }
        if is_challenge(&response) {
            return Err(self.explain(response.into_error()));
        }
        *shared() = answer;
        Ok(response)
    }

    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let (error, login) = (crate::failure::Failure::from(error), &self.login);
        match &self.credential {
            Ok(Some(_)) => anyhow!("{error} (with your login to {login})"),
            Ok(None) => anyhow!("{error} (the name may be wrong, or may need `docker login {login}`)"),
            Err(cause) => anyhow!("{error} (your login could not be had: {cause})"),
        }
    }
}

/// A registry on loopback may speak plain HTTP. One that speaks TLS answers that with a 400, or with no HTTP at all.
fn root_of(host: &str, progress: &Progress) -> Result<Url> {
    let (plain, secure) = (Url::parse(&format!("http://{host}"))?, Url::parse(&format!("https://{host}"))?);
    if !plain.is_loopback() {
        return Ok(secure);
    }
    let ping = Request::new(Method::GET, plain.join("/v2/")?);
    match Http::new(&plain, progress).send_once(&ping, &ping.url, None)? {
        Ok(response) if !matches!(response.status(), 300..=400) => Ok(plain),
        Err(ureq::Error::Io(error))
            if error.kind() == ErrorKind::ConnectionRefused && plain.port() == secure.port() =>
        {
            Err(http::describe(error.into(), &plain))
        }
        _ => Ok(secure),
    }
}
