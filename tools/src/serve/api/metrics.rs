//! What a sandbox uses, and what the server has done.

use super::describe;
use crate::serve::counters::Gauges;
use crate::serve::usage::Sample;
use crate::serve::{Error, Result, Server, blocking, lifecycle};
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// A request takes a sample, unless the last is younger.
const FRESH: Duration = Duration::from_secs(1);

/// In seconds since 1970.
#[derive(Deserialize)]
pub struct Window {
    start: Option<u64>,
    end: Option<u64>,
}

fn unix_time(sample: &Sample) -> u64 {
    sample.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub async fn of_sandbox(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
    Query(Window { start, end }): Query<Window>,
) -> Result<Json<Vec<Value>>> {
    let lifecycle = server.sandboxes.get(&id).ok_or_else(|| Error::no_sandbox(&id))?;
    let age = lifecycle.samples.lock().0.back().and_then(|last| last.time.elapsed().ok());
    if age.is_none_or(|age| age >= FRESH) {
        let lifecycle = lifecycle.clone();
        blocking(move || lifecycle.sample()).await;
    }
    let (cores, memory) = describe::limits(&lifecycle.record(), &server.settings);
    let describe = |sample: &Sample| {
        json!({
            "timestamp": describe::format_time(sample.time),
            "timestampUnix": unix_time(sample),
            "cpuCount": cores,
            "cpuUsedPct": (sample.cores / f64::from(cores) * 1e4).round().min(1e4) / 100.0,
            "memUsed": sample.usage.memory,
            "memTotal": memory,
            "memCache": sample.usage.cache,
            "diskUsed": sample.usage.disk,
            "diskTotal": sample.usage.disk_limit,
        })
    };
    let (window, samples) = (start.unwrap_or(0)..=end.unwrap_or(u64::MAX), lifecycle.samples.lock());
    Ok(Json(samples.0.iter().filter(|it| window.contains(&unix_time(it))).map(describe).collect()))
}

pub async fn of_server(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let [running, paused] =
        [lifecycle::State::Running, lifecycle::State::Paused].map(|it| server.sandboxes.count(it));
    let text =
        server.counters.render(Gauges { running, paused, capacity: server.settings.ceiling.sandboxes });
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}
