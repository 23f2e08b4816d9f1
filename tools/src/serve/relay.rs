//! What every proxy does to an HTTP request and its reply: it drops the headers of one hop, and joins an upgrade's two ends.

use super::{Error, Result};
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{StatusCode, Version};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

/// They are about one connection, as are those that `Connection` names.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// With the client's end of the upgrade, if it has asked for one.
pub struct Relay(Option<OnUpgrade>);

impl Relay {
    pub fn begin(request: &mut Request) -> Result<Self> {
        let path =
            request.uri().path_and_query().cloned().ok_or_else(|| Error::not_implemented("CONNECT"))?;
        (*request.uri_mut(), *request.version_mut()) = (path.into(), Version::HTTP_11);
        Ok(Self(remove_hop_by_hop(request.headers_mut()).then(|| hyper::upgrade::on(request))))
    }

    /// `None` if the reply is an upgrade that was not asked for.
    pub fn finish(self, mut response: Response<Incoming>) -> Option<Response> {
        remove_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let (outer, inner) = (self.0?, hyper::upgrade::on(&mut response));
            tokio::spawn(async move {
                let Ok((outer, inner)) = tokio::try_join!(outer, inner) else { return };
                // Either side learns of a failure as its connection closes.
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(outer), &mut TokioIo::new(inner)).await;
            });
        }
        Some(response.map(Body::new))
    }
}

/// It keeps an upgrade, and returns whether there is one.
fn remove_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let values = headers.get_all(header::CONNECTION).into_iter().filter_map(|value| value.to_str().ok());
    let named = values.flat_map(|value| value.split(',')).filter_map(|name| name.trim().parse().ok());
    let named: Vec<HeaderName> = named.collect();
    let upgrade = headers.get(header::UPGRADE).filter(|_| named.contains(&header::UPGRADE)).cloned();
    // A length beside a transfer coding is not that of the body.
    let length = headers.contains_key(header::TRANSFER_ENCODING).then_some(header::CONTENT_LENGTH);
    for name in named.into_iter().chain(length).chain(HOP_BY_HOP.map(HeaderName::from_static)) {
        headers.remove(name);
    }
    let Some(protocol) = upgrade else { return false };
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
    true
}
