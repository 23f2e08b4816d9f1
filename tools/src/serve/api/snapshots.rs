//! Snapshots that serve as templates.

use super::in_turn;
use super::request::{self, Body};
use crate::policy::values::Name;
use crate::serve::templates::{self, NewSnapshot, SNAPSHOT_PREFIX, SnapshotInfo, Source};
use crate::serve::{Error, Result, Server, tokens};
use crate::snapshot::Store;
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    /// How many to skip.
    next_token: Option<usize>,
}

fn describe(SnapshotInfo { id, names }: &SnapshotInfo) -> Value {
    json!({"snapshotID": id, "names": names})
}

pub async fn create(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
    Body(Request { name, memory }): Body<Request>,
) -> Result<(StatusCode, Json<Value>)> {
    let templates = server.templates.clone();
    let snapshot = in_turn(&server, &id, move |turn| {
        let (sandbox, options) = (turn.running()?, &turn.record().options);
        let (source, image) = if memory.unwrap_or(true) {
            let stored = Name(format!("{SNAPSHOT_PREFIX}{}", tokens::new_id()));
            Store::open()?.save(&sandbox.client, &stored, false)?;
            (Source::Snapshot(stored), options.image.clone())
        } else {
            templates::commit(&sandbox.client, &options.image)?
        };
        turn.note("saved");
        let snapshot = NewSnapshot {
            source,
            image,
            name,
            sandbox_id: sandbox.id.clone(),
            defaults: options.defaults.clone(),
            cpu_count: options.size.cpu_count,
            memory_mb: options.size.memory_mb,
        };
        // Within the turn, so that a client that goes away leaves no snapshot without an owner.
        templates.add_snapshot(snapshot)
    });
    Ok((StatusCode::CREATED, Json(describe(&snapshot.await?))))
}

pub async fn list(
    State(server): State<Arc<Server>>,
    Query(listing): Query<Listing>,
) -> Result<Response, Error> {
    let (start, limit) = (listing.next_token.unwrap_or(0), request::page_size(listing.limit)?);
    server.templates.refresh_all().await?;
    let all = server.templates.list_snapshots(listing.sandbox_id.as_deref(), listing.name.as_deref());
    let next =
        Some(start.saturating_add(limit)).filter(|end| *end < all.len()).map(|end| ("x-next-token", end));
    Ok((AppendHeaders(next), Json(Vec::from_iter(all.iter().skip(start).take(limit).map(describe))))
        .into_response())
}
