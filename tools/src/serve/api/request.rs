//! Reading the bodies and queries of control requests.

use crate::serve::ceiling::Ceiling;
use crate::serve::{Error, Result};
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::time::{Duration, SystemTime};

pub const DEFAULT_TIMEOUT: u32 = 300;
const MAX_RETENTION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// A body in JSON, which may be absent. `T` must deny unknown fields, so that nothing that is asked for is ignored.
pub struct Body<T>(pub T);

/// The SDKs send null or an empty collection for what they do not ask for.
fn drop_empty(members: &mut Map<String, Value>) {
    members.retain(|_, it| {
        !(it.is_null() || *it == Value::Array(Vec::new()) || *it == Value::Object(Map::new()))
    });
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(|it| Error::new(it.status(), it.body_text()))?;
        let parse = || {
            let mut members: Map<_, _> =
                if bytes.is_empty() { Map::new() } else { serde_json::from_slice(&bytes)? };
            members.get_mut("network").and_then(Value::as_object_mut).map(drop_empty);
            drop_empty(&mut members);
            serde_json::from_value(members.into())
        };
        parse().map(Self).map_err(|error| {
            let cause = error.to_string();
            Error::bad_request(
                match cause.strip_prefix("unknown field `").and_then(|it| it.split_once('`')) {
                    Some((field, _)) => format!("cloison does not serve {field:.100}"),
                    None => format!("invalid body: {cause:.400}"),
                },
            )
        })
    }
}

pub fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// Checks a `pausedRetentionSeconds`.
pub fn retention(seconds: Option<u64>, ceiling: &Ceiling) -> Result<Option<Duration>> {
    match (seconds.map(Duration::from_secs), ceiling.retention) {
        (Some(asked), _) if asked > MAX_RETENTION => {
            Err(Error::bad_request("a retention is at most 100 years"))
        }
        (Some(asked), Some(most)) if asked > most => Err(Error::forbidden(format!(
            "the operator keeps a paused sandbox for at most {} (--retention)",
            humantime::format_duration(most)
        ))),
        (asked, _) => Ok(asked),
    }
}

pub fn page_size(limit: Option<usize>) -> Result<usize> {
    let size = Some(limit.unwrap_or(DEFAULT_PAGE)).filter(|size| (1..=MAX_PAGE).contains(size));
    size.ok_or_else(|| Error::bad_request(format!("limit must be from 1 to {MAX_PAGE}")))
}

/// RFC 3339. humantime reads no offset.
pub fn parse_time(text: &str) -> Option<SystemTime> {
    let split = text.len().checked_sub("+00:00".len()).and_then(|at| text.split_at_checked(at));
    let Some((local, offset)) = split.filter(|(_, offset)| offset.starts_with(['+', '-'])) else {
        return humantime::parse_rfc3339_weak(text).ok();
    };
    let (hours, minutes) = offset[1..].split_once(':')?;
    let shift =
        seconds((u32::from(hours.parse::<u8>().ok()?) * 60 + u32::from(minutes.parse::<u8>().ok()?)) * 60);
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    if offset.starts_with('+') { local.checked_sub(shift) } else { local.checked_add(shift) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_may_have_an_offset() {
        let noon = parse_time("2026-01-02T12:00:00.5Z").unwrap();
        for text in
            ["2026-01-02T12:00:00.5+00:00", "2026-01-02T13:30:00.5+01:30", "2026-01-02T07:00:00.5-05:00"]
        {
            assert_eq!(parse_time(text), Some(noon), "{text}");
        }
        for text in ["", "+00:00", "2026-01-02", "2026-01-02T12:00:00+0é:0", "ééé"] {
            assert_eq!(parse_time(text), None, "{text}");
        }
    }
}
