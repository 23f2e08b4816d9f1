//! What clients are told of sandboxes.

use super::request;
use crate::policy::DEFAULT_DISK;
use crate::serve::lifecycle::{self, Lifecycle};
use crate::serve::record::Record;
use crate::serve::{Error, Result, Server, Settings, blocking, envd};
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::Uri;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::SystemTime;

pub const NEXT_HEADER: &str = "x-next-token";

/// One replica's answer to a list.
pub struct Page {
    pub sandboxes: Vec<Value>,
    pub has_more: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<Order>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

pub fn format_time(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time).to_string()
}

/// Its cores, and its memory in bytes.
pub fn limits(record: &Record, settings: &Settings) -> (u32, u64) {
    let policy = settings.ceiling.policy_for(record.options.size);
    let hosts = || std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
    let cores = policy.cpus.map_or_else(hosts, |cores| cores.ceil() as u32);
    (cores, policy.memory.unwrap_or_else(|| settings.ceiling.memory()))
}

/// What a client needs to use a sandbox.
pub fn summary(record: &Record, settings: &Settings) -> Value {
    let mut summary = json!({
        "sandboxID": record.id,
        "templateID": record.options.template_id,
        "clientID": "cloison",
        "envdVersion": envd::VERSION,
        "envdAccessToken": record.access_token,
        "trafficAccessToken": (!record.is_public()).then_some(&record.traffic_token),
        "domain": settings.domain,
    });
    record.options.alias.iter().for_each(|alias| summary["alias"] = json!(alias));
    summary
}

fn detail(record: &Record, is_paused: bool, settings: &Settings) -> Value {
    let (options, ceiling, (cores, memory)) = (&record.options, &settings.ceiling, limits(record, settings));
    let on_timeout = if options.auto_pause { "pause" } else { "kill" };
    let mut detail = summary(record, settings);
    for (key, value) in [
        ("startedAt", json!(format_time(record.started_at))),
        ("endAt", json!(format_time(record.end_at))),
        ("cpuCount", json!(cores)),
        ("memoryMB", json!(memory >> 20)),
        ("diskSizeMB", json!(ceiling.policy.disk.unwrap_or(DEFAULT_DISK) >> 20)),
        ("state", json!(if is_paused { "paused" } else { "running" })),
        ("metadata", json!(options.metadata)),
        ("allowInternetAccess", json!(options.allows_internet)),
        ("network", json!(options.network)),
        ("lifecycle", json!({"onTimeout": on_timeout, "autoResume": options.auto_resume})),
        ("pausedRetentionSeconds", json!(record.retention(ceiling).map(|it| it.as_secs()))),
        ("expiresAt", json!(record.expires_at(ceiling).filter(|_| is_paused).map(format_time))),
    ] {
        detail[key] = value;
    }
    if is_paused {
        detail["pauseMode"] = json!(if record.reboots { "filesystem" } else { "full" });
    }
    detail
}

/// Its record, and whether it is paused. `None` if it has ended. It blocks only if the sandbox is overdue.
fn look_at(lifecycle: &Arc<Lifecycle>) -> Option<(Arc<Record>, bool)> {
    lifecycle.is_overdue().then(|| lifecycle.catch_up());
    let state = Some(lifecycle.state()).filter(|state| *state != lifecycle::State::Ended)?;
    Some((lifecycle.record(), state == lifecycle::State::Paused))
}

pub async fn get(State(server): State<Arc<Server>>, Path(id): Path<String>) -> Result<Json<Value>> {
    let lifecycle = server.sandboxes.get(&id);
    let (record, is_paused) =
        blocking(move || look_at(&lifecycle?)).await.ok_or_else(|| Error::no_sandbox(&id))?;
    Ok(Json(detail(&record, is_paused, &server.settings)))
}

/// The SDKs escape each key and value, and then put those in a query string.
fn parse_metadata(query: &str) -> Vec<(String, String)> {
    let unescape = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(query.as_bytes()).map(|(key, value)| (unescape(&key), unescape(&value))).collect()
}

/// Sorts as the sandboxes started. A page's token is that of its last, so it holds whatever comes and goes.
fn position(record: &Record) -> String {
    format!("{}_{}", format_time(record.started_at), record.id)
}

pub async fn list(State(server): State<Arc<Server>>, Query(listing): Query<Listing>) -> Result<Response> {
    let Listing { metadata, state, template, started_after, order, limit, next_token } = listing;
    let (limit, metadata) = (request::page_size(limit)?, parse_metadata(&metadata.unwrap_or_default()));
    let states =
        Vec::from_iter(state.as_deref().filter(|it| !it.is_empty()).unwrap_or("running,paused").split(','));
    if !states.iter().all(|state| matches!(*state, "running" | "paused")) {
        return Err(Error::bad_request("a state is running or paused"));
    }
    let parse_time =
        |text: String| request::parse_time(&text).ok_or(Error::bad_request("startedAfter is not a time"));
    let (started_after, is_ascending) =
        (started_after.map(parse_time).transpose()?, order == Some(Order::Asc));
    let sandboxes = server.sandboxes.list();
    let mut found = blocking(move || Vec::from_iter(sandboxes.iter().filter_map(look_at))).await;
    found.retain(|(record, is_paused)| {
        let options = &record.options;
        states.contains(if *is_paused { &"paused" } else { &"running" })
            && metadata.iter().all(|(key, value)| options.metadata.get(key) == Some(value))
            && template
                .as_ref()
                .is_none_or(|it| *it == options.template_id || Some(it) == options.alias.as_ref())
            && started_after.is_none_or(|time| record.started_at >= time)
            && next_token
                .as_ref()
                .map(|it| position(record).cmp(it))
                .is_none_or(|it| it.is_ne() && it.is_gt() == is_ascending)
    });
    found.sort_by_cached_key(|(record, _)| position(record));
    if !is_ascending {
        found.reverse();
    }
    let next = (found.len() > limit).then(|| (NEXT_HEADER, position(&found[limit - 1].0)));
    let page =
        found.iter().take(limit).map(|(record, is_paused)| detail(record, *is_paused, &server.settings));
    Ok((AppendHeaders(next), Json(Vec::from_iter(page))).into_response())
}

/// The page that one server with all the replicas' sandboxes would give for the same request.
pub fn merge_pages(uri: &Uri, pages: Vec<Page>) -> Result<Response> {
    let Query(Listing { order, limit, .. }) =
        Query::try_from_uri(uri).map_err(|it| Error::bad_request(it.body_text()))?;
    let (limit, has_more) = (request::page_size(limit)?, pages.iter().any(|page| page.has_more));
    let field = |detail: &Value, name| detail[name].as_str().unwrap_or_default().to_owned();
    let position = |detail: &Value| format!("{}_{}", field(detail, "startedAt"), field(detail, "sandboxID"));
    let (mut found, mut ids) =
        (Vec::from_iter(pages.into_iter().flat_map(|it| it.sandboxes)), std::collections::HashSet::new());
    // Of a sandbox that is moving, two replicas may have a record. The later start is the true one.
    found.sort_by_cached_key(|detail| std::cmp::Reverse(position(detail)));
    found.retain(|detail| ids.insert(field(detail, "sandboxID")));
    if order == Some(Order::Asc) {
        found.reverse();
    }
    let has_more = has_more || found.len() > limit;
    found.truncate(limit);
    let next = found.last().filter(|_| has_more).map(|last| (NEXT_HEADER, position(last)));
    Ok((AppendHeaders(next), Json(found)).into_response())
}
