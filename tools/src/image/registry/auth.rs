//! Answers a registry's challenge, with a password or with a token from the server that the registry names.

use super::http::{Body, Http, Request, Response};
use super::settings::Credential;
use super::url::{self, Url};
use anyhow::{Context, Result};
use base64::Engine;
use std::io::Read;
use ureq::http::{Method, header};

const MAX_TOKEN_REPLY: u64 = 256 << 10;

fn basic(credential: Option<&Credential>) -> Option<String> {
    let Credential::Password { user, password } = credential? else { return None };
    Some(format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(format!("{user}:{password}"))))
}

/// The `Authorization` that may get past a 401, if there is one. `scopes` are asked for besides the challenge's.
pub fn answer(
    http: &Http<'_>,
    refusal: &Response,
    credential: Option<&Credential>,
    scopes: &[String],
) -> Result<Option<String>> {
    let values = refusal.headers(header::WWW_AUTHENTICATE);
    let challenges: Vec<_> =
        values.filter_map(|value| http_auth::parse_challenges(value).ok()).flatten().collect();
    let find = |scheme| challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
    let Some(bearer) = find("Bearer") else { return Ok(find("Basic").and(basic(credential))) };
    let parameter = |name| {
        bearer
            .params
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.to_unescaped())
    };
    let realm = Url::parse(&parameter("realm").unwrap_or_default()).context("the registry's token server")?;
    let (service, asked) = (parameter("service"), parameter("scope").unwrap_or_default());
    let mut scopes: Vec<_> = scopes.iter().map(String::as_str).chain(asked.split_whitespace()).collect();
    scopes.sort_unstable();
    scopes.dedup();
    let token =
        fetch_token(http, realm, service.as_deref(), &scopes, credential).context("cannot get a token")?;
    Ok(Some(format!("Bearer {token}")))
}

fn fetch_token(
    http: &Http<'_>,
    realm: Url,
    service: Option<&str>,
    scopes: &[&str],
    credential: Option<&Credential>,
) -> Result<String> {
    let mut fields = Vec::from_iter(service.map(|service| ("service", service)));
    let response = if let Some(Credential::IdentityToken(token)) = credential {
        let scope = scopes.join(" ");
        fields.extend([("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "cloison")]);
        fields.push(("scope", &scope));
        let form = url::form(&fields);
        let request = Request::new(Method::POST, realm);
        http.send(&request.body("application/x-www-form-urlencoded", Body::Bytes(form.as_bytes())), None)?
    } else {
        fields.extend(scopes.iter().map(|scope| ("scope", *scope)));
        let request = Request::new(Method::GET, realm.with_query(&fields)?);
        http.send(&request, basic(credential).as_deref().map(|value| (value, &realm)))?
    };
    let mut reply = Vec::new();
    response.success()?.into_reader().take(MAX_TOKEN_REPLY).read_to_end(&mut reply)?;
    let reply: serde_json::Value = serde_json::from_slice(&reply).unwrap_or_default();
    let token =
        ["token", "access_token"].iter().find_map(|key| reply[key].as_str().filter(|it| !it.is_empty()));
    token.map(String::from).context("the server's reply has none")
}
