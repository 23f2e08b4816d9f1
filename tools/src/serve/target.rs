//! Which sandbox a request is for, and whether a web page could have made it.

use super::{Error, Result, envd, tokens};
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderMap, header};
use std::net::IpAddr;

pub const KEY_HEADER: &str = "x-api-key";
pub const ID_HEADER: &str = "e2b-sandbox-id";
pub const PORT_HEADER: &str = "e2b-sandbox-port";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub id: String,
    pub port: u16,
}

/// It is empty if the header is absent or not ASCII.
pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub fn has_key(headers: &HeaderMap, key: &str) -> bool {
    // Prometheus sends it as a bearer token.
    let bearer = text(headers, "authorization").strip_prefix("Bearer ").unwrap_or_default();
    [text(headers, KEY_HEADER), bearer].iter().any(|it| tokens::is_equal(it, key))
}

impl Target {
    /// `PORT-ID.DOMAIN`
    fn of_host(host: &str, domain: &str) -> Option<Self> {
        let host = host.to_ascii_lowercase();
        let (port, id) = host.strip_suffix(domain)?.strip_suffix('.')?.split_once('-')?;
        Some(Self { id: id.into(), port: port.parse().ok()? })
    }

    /// `None` for a request to the server itself. `domain` may have a port.
    pub fn of(headers: &HeaderMap, domain: &str) -> Result<Option<Self>> {
        let domain = domain.split(':').next().unwrap_or_default();
        let authority = text(headers, "host").parse::<Authority>();
        let host = authority
            .map_err(|_| Error::bad_request("Host is missing or malformed"))?
            .host()
            .to_ascii_lowercase();
        let by_host = Self::of_host(&host, domain);
        // Anyone can point a name of their own at this server, and a page from that name could then read its replies.
        let is_own = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || host == "localhost"
            || matches!(host.strip_suffix(domain), Some("" | "api." | "sandbox."));
        if by_host.is_none() && !is_own {
            return Err(Error::forbidden(format!(
                "this server is not {host:.100}: the operator names it with --url"
            )));
        }
        check_page(headers, by_host.as_ref(), domain)?;
        // The host comes first, since a sandbox's own pages can set any header on requests to it.
        if by_host.is_some() || !headers.contains_key(ID_HEADER) {
            return Ok(by_host);
        }
        let port = if headers.contains_key(PORT_HEADER) {
            text(headers, PORT_HEADER).parse()
        } else {
            Ok(envd::PORT)
        };
        let port = port.map_err(|_| Error::bad_request("E2b-Sandbox-Port is not a port"))?;
        Ok(Some(Self { id: text(headers, ID_HEADER).into(), port }))
    }
}

/// A page may link to the server, and a sandbox's own pages may call its ports. Browsers mark all else that a page sends.
fn check_page(headers: &HeaderMap, target: Option<&Target>, domain: &str) -> Result<()> {
    let is_embedded = matches!(text(headers, "sec-fetch-site"), "cross-site" | "same-site")
        && text(headers, "sec-fetch-mode") != "navigate";
    let page = match headers.contains_key(header::ORIGIN) {
        true => text(headers, "origin"),
        false if is_embedded => text(headers, "referer"),
        false => return Ok(()),
    };
    let source = page.parse::<Uri>().ok().and_then(|page| Target::of_host(page.host()?, domain));
    match source.zip(target).is_some_and(|(source, target)| source.id == target.id) {
        true => Ok(()),
        false => Err(Error::forbidden("a web page cannot make this request")),
    }
}
