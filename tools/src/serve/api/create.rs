//! Making sandboxes: from a template, or from another sandbox.

use super::request::{self, Body, DEFAULT_TIMEOUT, seconds};
use super::{describe, in_turn};
use crate::policy::values::Name;
use crate::serve::ceiling::Size;
use crate::serve::network::Network;
use crate::serve::record::{Options, Record};
use crate::serve::sandboxes::FORK_PREFIX;
use crate::serve::templates::Source;
use crate::serve::{Error, Result, Server, blocking, tokens};
use crate::snapshot::Store;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The server holds each in memory for as long as the sandbox exists.
const MAX_METADATA: usize = 64 << 10;
const MAX_VARIABLES: usize = 256 << 10;
const MAX_KEY: usize = 256;
const MAX_FORKS: u32 = 100;
const FORK_TIMEOUT: u32 = 15;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template_id: Option<String>,
    timeout: Option<u32>,
    metadata: BTreeMap<String, String>,
    env_vars: BTreeMap<String, String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Network,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: AutoResume,
    paused_retention_seconds: Option<u64>,
    /// Every sandbox has an access token.
    #[serde(rename = "secure")]
    _secure: IgnoredAny,
    /// The SDK starts the gateway itself, and reports a template that has none.
    #[serde(rename = "mcp")]
    _mcp: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    count: Option<u32>,
    timeout: Option<u32>,
}

impl NewSandbox {
    fn check(&self, idempotency_key: Option<&str>) -> Result<(), String> {
        let size =
            |map: &BTreeMap<String, String>| map.iter().map(|(key, value)| key.len() + value.len() + 2).sum();
        for (what, size, most) in [
            ("metadata", size(&self.metadata), MAX_METADATA),
            ("envVars", size(&self.env_vars), MAX_VARIABLES),
            ("Idempotency-Key", idempotency_key.map_or(0, str::len), MAX_KEY),
        ] {
            (size <= most).then_some(()).ok_or_else(|| format!("{what} may have at most {most} bytes"))?;
        }
        let is_valid = |(name, value): (&String, &String)| {
            !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
        };
        if !self.env_vars.iter().all(is_valid) {
            return Err("envVars: a variable needs a name without =, and cannot hold a NUL".into());
        }
        if self.auto_resume.enabled && self.auto_pause && self.auto_pause_memory == Some(false) {
            return Err("autoResume cannot be combined with autoPauseMemory: false".into());
        }
        Ok(())
    }
}

pub fn idempotency_key(headers: &HeaderMap) -> Option<String> {
    headers.get("idempotency-key").map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned())
}

pub async fn create(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    Body(new): Body<NewSandbox>,
) -> Result<(StatusCode, Json<Value>)> {
    let (ceiling, timeout) = (&server.settings.ceiling, seconds(new.timeout.unwrap_or(DEFAULT_TIMEOUT)));
    let idempotency_key = idempotency_key(&headers);
    new.check(idempotency_key.as_deref()).map_err(Error::bad_request)?;
    new.timeout.map(|_| ceiling.check_lifetime(timeout)).transpose()?;
    new.network.check(new.allow_internet_access, ceiling)?;
    let retention = request::retention(new.paused_retention_seconds, ceiling)?;
    let template = server.templates.resolve(new.template_id.as_deref().unwrap_or("base")).await?;
    let size = Size { cpu_count: new.cpu_count, memory_mb: new.memory_mb };
    let mut record = Record::new(Options {
        template_id: template.id,
        alias: template.alias,
        image: template.image,
        defaults: template.defaults,
        metadata: new.metadata,
        size: ceiling.grant(size, Size { cpu_count: template.cpu_count, memory_mb: template.memory_mb })?,
        network: new.network,
        allows_internet: new.allow_internet_access,
        timeout: timeout.min(ceiling.lifetime()),
        auto_pause: new.auto_pause,
        auto_pause_memory: new.auto_pause_memory.unwrap_or(true),
        auto_resume: new.auto_resume.enabled,
        retention,
    });
    record.idempotency_key = idempotency_key;
    record.options.defaults.env.extend(new.env_vars);
    let sandboxes = server.sandboxes.clone();
    let (source, pin) = (template.source, template.pin);
    let record = blocking(move || (sandboxes.create(record, &source), pin).0).await?;
    Ok((StatusCode::CREATED, Json(describe::summary(&record, &server.settings))))
}

pub async fn fork(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
    Body(Fork { count, timeout }): Body<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let count = Some(count.unwrap_or(1)).filter(|count| (1..=MAX_FORKS).contains(count));
    let count = count.ok_or_else(|| Error::bad_request(format!("count must be from 1 to {MAX_FORKS}")))?;
    let (timeout, shared) = (seconds(timeout.unwrap_or(FORK_TIMEOUT)), server.clone());
    server.settings.ceiling.check_lifetime(timeout)?;
    let results = in_turn(&server, &id, move |turn| {
        let name = Name(format!("{FORK_PREFIX}{}", tokens::new_id()));
        Store::open()?.save(&turn.running()?.client, &name, false)?;
        turn.note("forked");
        let (source, options) =
            (Source::Snapshot(name), Options { timeout, ..turn.record().options.clone() });
        let start = |_| match shared.sandboxes.create(Record::new(options.clone()), &source) {
            Ok(record) => json!({"sandbox": describe::summary(&record, &shared.settings)}),
            Err(error) => json!({"error": error.to_json()}),
        };
        let results = (0..count).map(start).collect();
        source.remove();
        Ok(results)
    });
    Ok((StatusCode::CREATED, Json(results.await?)))
}
