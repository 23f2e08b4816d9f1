//! Signed URLs of `/files`, which stand in for the access token.

use super::{Error, Result, tokens};
use axum::extract::Request;
use axum::http::Method;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::time::{Duration, SystemTime};

#[derive(Clone, Serialize, Deserialize)]
pub struct Signature {
    given: String,
    /// `PATH:OPERATION:USER`
    subject: String,
    expiration: Option<String>,
}

impl Signature {
    /// `None` if the request is not for a signed URL.
    pub fn of(request: &Request) -> Option<Self> {
        let query = request.uri().query().filter(|_| request.uri().path() == "/files")?;
        let mut fields = HashMap::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()).into_owned() {
            // Of two paths, one could be signed and the other served.
            fields.insert(name, value).is_none().then_some(())?;
        }
        let operation = if request.method() == Method::GET { "read" } else { "write" };
        let [path, user] = ["path", "username"].map(|name| fields.remove(name).unwrap_or_default());
        Some(Self {
            given: fields.remove("signature")?,
            subject: format!("{path}:{operation}:{user}"),
            expiration: fields.remove("signature_expiration"),
        })
    }

    pub fn is_by(&self, token: &str) -> bool {
        let expiration = self.expiration.as_ref().map(|it| format!(":{it}")).unwrap_or_default();
        let text = format!("{}:{token}{expiration}", self.subject);
        let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
        tokens::is_equal(&self.given, &format!("v1_{}", STANDARD_NO_PAD.encode(digest)))
    }

    pub fn check_expiration(&self) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        match self
            .expiration
            .as_ref()
            .is_none_or(|it| it.parse().is_ok_and(|it| now <= Duration::from_secs(it)))
        {
            true => Ok(()),
            false => Err(Error::unauthorized("signature is already expired")),
        }
    }
}
