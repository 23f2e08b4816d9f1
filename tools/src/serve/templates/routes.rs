//! The routes of templates, builds, tags and uploads.

use super::names::{self, DEFAULT_TAG};
use super::record::{Build, Record, Status, not_found};
use super::{Templates, build_log, uploads};
use crate::image::Store;
use crate::policy::DEFAULT_DISK;
use crate::serve::ceiling::Size;
use crate::serve::{Error, Result, Server, blocking, envd};
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::sync::Arc;

/// The most items or log entries in one reply.
const PAGE: usize = 100;

/// The routes that need the key, which the router has checked.
pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v3/templates", post(request_build))
        .route("/v2/templates", get(list))
        .route("/v2/templates/{name}", get(describe))
        .route("/v2/templates/{name}/builds/{build}", post(start_build))
        .route("/templates/{name}", delete(remove))
        .route("/templates/{name}/builds", get(list_builds))
        .route("/templates/{name}/builds/{build}/status", get(build_status))
        .route("/templates/{name}/files/{hash}", get(offer_upload))
        .route("/templates/{name}/tags", get(list_tags))
        .route("/templates/tags", post(assign_tags).delete(remove_tags))
        .route("/templates/aliases/{name}", get(find_alias))
}

/// The routes that get no key, since the URL is the secret. They limit their own bodies.
pub fn public_routes() -> Router<Arc<Server>> {
    Router::new().route("/uploads", put(upload))
}

struct With(Arc<Templates>);

impl FromRequestParts<Arc<Server>> for With {
    type Rejection = Error;

    async fn from_request_parts(_: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        Ok(Self(server.templates.clone()))
    }
}

type Reply = Result<(StatusCode, Json<Value>)>;

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body)
        .map_err(|error| Error::bad_request(format!("invalid body: {:.400}", error.to_string())))
}

fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    Query::try_from_uri(uri).map(|Query(query)| query).map_err(|error| Error::bad_request(error.body_text()))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Paging {
    limit: Option<usize>,
    /// How many items have been given.
    next_token: usize,
    logs_offset: usize,
}

impl Paging {
    fn limit(&self) -> usize {
        self.limit.unwrap_or(PAGE).clamp(1, PAGE)
    }

    fn reply(&self, items: impl Iterator<Item = Value>) -> Response {
        let mut items = items.skip(self.next_token);
        let page = Vec::from_iter(items.by_ref().take(self.limit()));
        let next = items.next().map(|_| ("x-next-token", (self.next_token + page.len()).to_string()));
        (AppendHeaders(next), Json(page)).into_response()
    }
}

fn merged(mut one: Value, other: Value) -> Value {
    other.as_object().into_iter().flatten().for_each(|(key, value)| one[key] = value.clone());
    one
}

fn updated(build: &Build) -> &str {
    build.finished.as_ref().unwrap_or(&build.created)
}

/// The build that the name alone stands for, or else the latest.
fn main_build(record: &Record) -> Option<&Build> {
    record.tagged(None).map(|(build, _)| build).ok().or(record.builds.last())
}

fn build_json(templates: &Templates, build: &Build) -> Value {
    let ceiling = &templates.settings.ceiling.policy;
    let cores = || std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
    let finished = build.finished.iter().map(|time| ("finishedAt", time.as_str())).collect();
    let fields = json!({
        "buildID": build.id, "status": build.status, "createdAt": build.created, "updatedAt": updated(build),
        "cpuCount": build.cpu_count.or(ceiling.cpus.map(|cores| cores.ceil() as u32)).unwrap_or_else(cores),
        "memoryMB": build.memory_mb.unwrap_or(templates.settings.ceiling.memory() >> 20),
        "diskSizeMB": ceiling.disk.unwrap_or(DEFAULT_DISK) >> 20, "envdVersion": envd::VERSION,
    });
    merged(fields, finished)
}

fn record_json(record: &Record) -> Value {
    let names = record.name.as_slice();
    json!({
        "templateID": record.id, "names": names, "aliases": names, "public": false, "createdBy": null,
        "isDefault": record.name.as_deref().is_some_and(names::is_default),
        "createdAt": record.created, "updatedAt": record.builds.iter().map(updated).max(),
        "lastSpawnedAt": record.last_spawned, "spawnCount": record.spawn_count, "buildCount": record.build_count,
        "buildStatus": main_build(record).map(|build| build.status),
    })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    #[serde(default)]
    tags: Vec<String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
}

async fn request_build(With(templates): With, body: Bytes) -> Reply {
    let NewBuild { name, tags, cpu_count, memory_mb } = parse(&body)?;
    let (name, tags) = templates.names_for_build(&name, &tags)?;
    templates.settings.ceiling.check_size(Size { cpu_count, memory_mb })?;
    let build = Build::new(tags.clone(), cpu_count, memory_mb);
    let mut reply =
        json!({"buildID": build.id, "public": false, "names": [name], "aliases": [name], "tags": tags});
    reply["templateID"] = blocking(move || templates.catalog.add(Some(name), build, None)).await?.into();
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

async fn offer_upload(With(templates): With, Path((name, hash)): Path<(String, String)>) -> Reply {
    templates.current(&name).await?;
    let url = format!("{}/uploads?token={}", templates.settings.url, templates.uploads.offer(hash.clone())?);
    let is_present = blocking(move || uploads::find(&Store::open()?, &hash)).await?.is_some();
    Ok((StatusCode::CREATED, Json(json!({"present": is_present, "url": url}))))
}

#[derive(Deserialize)]
struct Token {
    token: String,
}

async fn upload(With(templates): With, uri: Uri, body: Body) -> Result<StatusCode> {
    templates.uploads.receive(&query::<Token>(&uri)?.token, body).await
}

async fn start_build(
    With(templates): With,
    Path((name, build)): Path<(String, String)>,
    body: Bytes,
) -> Result<StatusCode> {
    templates.start_build(name, build, parse(&body)?).await.map(|()| StatusCode::ACCEPTED)
}

async fn build_status(With(templates): With, Path((name, build)): Path<(String, String)>, uri: Uri) -> Reply {
    // The status is read first, so the log of a build that has ended is whole.
    let (mut record, paging) = (templates.current(&name).await?, query::<Paging>(&uri)?);
    // Had any other replica been working on it, the request would have gone there.
    if record.build(&build)?.status == Status::Building && !templates.is_building(&build) {
        let (this, id, build) = (templates.clone(), record.id, build.clone());
        record =
            blocking(move || this.catalog.abandon(&id, &build).and_then(|()| this.catalog.get(&id))).await?;
    }
    let Build { id, status, reason, .. } = record.build(&build)?;
    let path = templates.catalog.log_path(id);
    let entries = blocking(move || build_log::read(&path, paging.logs_offset, paging.limit())).await?;
    let reply =
        json!({"templateID": record.id, "buildID": id, "status": status, "logs": [], "logEntries": entries});
    Ok((StatusCode::OK, Json(merged(reply, reason.iter().map(|reason| ("reason", json!(reason))).collect()))))
}

async fn list(With(templates): With, uri: Uri) -> Result<Response> {
    templates.refresh_all().await?;
    let records = templates.catalog.list();
    let describe = |record| Some(merged(build_json(&templates, main_build(record)?), record_json(record)));
    Ok(query::<Paging>(&uri)?.reply(records.iter().filter(|record| !record.is_snapshot).filter_map(describe)))
}

async fn describe(With(templates): With, Path(name): Path<String>) -> Reply {
    let record = templates.current(&name).await?;
    let default = record
        .tagged(None)
        .iter()
        .map(|(build, _)| ("defaultBuild", build_json(&templates, build)))
        .collect();
    Ok((StatusCode::OK, Json(merged(record_json(&record), default))))
}

async fn list_builds(With(templates): With, Path(name): Path<String>, uri: Uri) -> Result<Response> {
    let record = templates.current(&name).await?;
    // A list comes with commas, or as a repeated key.
    let passes = |key: &str, values: &[&str]| {
        let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let lists = Vec::from_iter(pairs.filter(|(name, _)| name == key).map(|(_, list)| list));
        lists.is_empty()
            || lists.iter().flat_map(|list| list.split(',')).any(|wanted| values.contains(&wanted))
    };
    let describe = |build: &Build| {
        let (fields, tags) = (build_json(&templates, build), record.tags_of(&build.id));
        let is_wanted = passes("statuses", fields["status"].as_str().as_slice())
            && passes("tags", &Vec::from_iter(tags.iter().map(|tag| tag.as_str())));
        is_wanted.then(|| merged(fields, json!({"tags": tags})))
    };
    Ok(query::<Paging>(&uri)?.reply(record.builds.iter().rev().filter_map(describe)))
}

/// With a tag, only that goes, unless it is the last one and no build is under way.
async fn remove(With(templates): With, Path(text): Path<String>) -> Result<StatusCode> {
    blocking(move || {
        let (name, tag) = names::split(&text);
        templates.catalog.change(name, |record| {
            if let Some(tag) = tag {
                record.tags.remove(&tag.to_ascii_lowercase()).ok_or_else(|| not_found(&text))?;
            }
            if tag.is_none()
                || record.tags.is_empty() && record.builds.iter().all(|it| it.status != Status::Building)
            {
                record.builds.clear();
            }
            Ok(StatusCode::NO_CONTENT)
        })
    })
    .await
}

async fn find_alias(With(templates): With, Path(text): Path<String>) -> Reply {
    let (name, tag) = names::split(&text);
    let id = match templates.current(name).await {
        // It is made when it is first used.
        _ if names::is_default(name) && tag.is_none_or(|tag| tag == DEFAULT_TAG) => name.into(),
        // A caller that is told that it exists will not build it.
        Ok(record) if tag.is_some() || record.tags.is_empty() => {
            record.tagged(tag).map(|_| record.id.clone())?
        }
        record => record?.id,
    };
    Ok((StatusCode::OK, Json(json!({"templateID": id, "public": false}))))
}

#[derive(Deserialize)]
struct Tags {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

impl Tags {
    fn parse(body: &[u8]) -> Result<Self> {
        let Self { name, tags } = parse(body)?;
        if names::is_default(names::split(&name).0) {
            return Err(Error::forbidden(format!("the tags of {name:.200} are the operator's")));
        }
        Ok(Self { name, tags: tags.iter().map(|tag| names::tag(tag)).collect::<Result<_>>()? })
    }
}

async fn assign_tags(With(templates): With, body: Bytes) -> Reply {
    let Tags { name, tags } = Tags::parse(&body)?;
    blocking(move || {
        let (name, tag) = names::split(&name);
        templates.catalog.change(name, |record| {
            let build = record.tagged(tag)?.0.id.clone();
            record.assign(&build, tags.clone())?;
            Ok((StatusCode::CREATED, Json(json!({"buildID": build, "tags": tags}))))
        })
    })
    .await
}

async fn remove_tags(With(templates): With, body: Bytes) -> Result<StatusCode> {
    let Tags { name, tags } = Tags::parse(&body)?;
    blocking(move || {
        templates.catalog.change(&name, |record| {
            record.tags.retain(|tag, _| !tags.contains(tag));
            Ok(StatusCode::NO_CONTENT)
        })
    })
    .await
}

async fn list_tags(With(templates): With, Path(name): Path<String>) -> Reply {
    let record = templates.current(&name).await?;
    let tags = record
        .tags
        .iter()
        .map(|(name, tag)| json!({"tag": name, "buildID": tag.build, "createdAt": tag.created}));
    Ok((StatusCode::OK, Json(tags.collect())))
}
