//! Changing a sandbox that exists.

use super::request::{self, Body, DEFAULT_TIMEOUT, seconds};
use super::{describe, in_turn};
use crate::serve::ceiling::Size;
use crate::serve::network::{Network, Rules};
use crate::serve::{Error, Result, Server, blocking, record};
use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use std::sync::Arc;

type Shared = State<Arc<Server>>;

const DONE: Result<StatusCode> = Ok(StatusCode::NO_CONTENT);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
    /// A sandbox whose Sentry does not answer is never paused.
    #[serde(rename = "requireHealthyGuest")]
    _require_healthy_guest: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Egress {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    rules: Rules,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
}

pub async fn kill(State(server): Shared, Path(id): Path<String>) -> Result<StatusCode> {
    let lifecycle = server.sandboxes.get(&id).ok_or_else(|| Error::no_sandbox(&id))?;
    blocking(move || lifecycle.kill()).await.and(DONE)
}

/// The SDKs always send a timeout, so one that goes beyond the ceiling is shortened and not refused.
pub async fn connect(
    State(server): Shared,
    Path(id): Path<String>,
    Body(Connect { timeout, memory, cpu_count, memory_mb }): Body<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    let (timeout, settings) = (seconds(timeout.unwrap_or(DEFAULT_TIMEOUT)), server.settings.clone());
    in_turn(&server, &id, move |turn| {
        let has_resumed = turn.resume(timeout, memory.unwrap_or(true), Size { cpu_count, memory_mb })?;
        let (record, now) = (turn.record(), record::now());
        let end_at = (now + timeout).min(record.started_at + settings.ceiling.lifetime());
        if !has_resumed && end_at > record.end_at {
            turn.set_timeout(end_at.duration_since(now).unwrap_or_default())?;
        }
        let status = if has_resumed { StatusCode::CREATED } else { StatusCode::OK };
        Ok((status, Json(describe::summary(&record, &settings))))
    })
    .await
}

pub async fn set_timeout(
    State(server): Shared,
    Path(id): Path<String>,
    Body(body): Body<Timeout>,
) -> Result<StatusCode> {
    let (timeout, settings) = (seconds(body.timeout), server.settings.clone());
    in_turn(&server, &id, move |turn| {
        turn.running()?;
        settings.ceiling.check_lifetime(turn.record().started_at.elapsed().unwrap_or_default() + timeout)?;
        turn.set_timeout(timeout).and(DONE)
    })
    .await
}

pub async fn pause(
    State(server): Shared,
    Path(id): Path<String>,
    Body(body): Body<Pause>,
) -> Result<StatusCode> {
    in_turn(&server, &id, move |turn| turn.pause(body.memory.unwrap_or(true))).await.and(DONE)
}

pub async fn set_retention(
    State(server): Shared,
    Path(id): Path<String>,
    Body(body): Body<Retention>,
) -> Result<StatusCode> {
    let retention = request::retention(body.paused_retention_seconds, &server.settings.ceiling)?;
    in_turn(&server, &id, move |turn| turn.set_retention(retention)).await.and(DONE)
}

pub async fn set_network(
    State(server): Shared,
    Path(id): Path<String>,
    Body(Egress { allow_out, deny_out, rules, allow_internet_access }): Body<Egress>,
) -> Result<StatusCode> {
    in_turn(&server, &id, move |turn| {
        let network = Network { allow_out, deny_out, rules, ..turn.record().options.network.clone() };
        turn.set_network(network, allow_internet_access).and(DONE)
    })
    .await
}
