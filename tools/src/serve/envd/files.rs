//! `/files`: downloads and uploads. The data passes between the connection and the Sentry a chunk at a time.

use super::body::{self, IDLE_TIMEOUT, RequestBody, Transfer, header_text};
use super::entry::{METADATA_PREFIX, base_name, text};
use super::errors::at;
use super::multipart::Multipart;
use super::user::User;
use crate::serve::{Error, Result, Sandbox, blocking};
use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, Uri, header, request::Parts};
use axum::response::{IntoResponse, Response};
use client::Bytes;
use client::protocol::FileKind;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;

const METADATA_HEADER: &str = "x-metadata-";
/// For all of a file's names and values.
const MAX_METADATA: usize = 4096;
/// In one request, since the reply lists them.
const MAX_FILES: usize = 10_000;

type Metadata = BTreeMap<String, String>;

fn parameter(uri: &Uri, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into()).filter(|value: &String| !value.is_empty())
}

fn no_path() -> Error {
    Error::bad_request("the request names no path")
}

pub async fn download(sandbox: Arc<Sandbox>, request: Request) -> Result<Response> {
    let (name, path) = (parameter(request.uri(), "username"), parameter(request.uri(), "path"));
    let own = sandbox.clone();
    let open = move || {
        let user = User::look_up(&own, name.as_deref())?;
        let path = user.resolve(&path.ok_or_else(no_path)?)?;
        let info = user.files().stat(path.clone()).map_err(at(&path))?;
        if info.kind != FileKind::File {
            return Err(Error::bad_request(format!("{path:?} is not a regular file")));
        }
        // A file that grows must not make the reply endless. Those of /proc have the size 0.
        let end = if info.size == 0 { u64::MAX } else { info.size };
        Ok((user.files().download(path.clone(), 0..end)?, path))
    };
    let (download, path) = blocking(open).await?;
    let mut transfer = Transfer::new(download.into_parts())?;
    // The first read tells whether the file could be opened.
    let body = match transfer.read().await.map_err(at(&path))? {
        None => Body::empty(),
        mut next => body::reply(sandbox, |chunks| async move {
            while let Some(chunk) = next {
                let sent = chunks.send_timeout(chunk, IDLE_TIMEOUT).await;
                sent.map_err(|_| Error::internal("the client has stopped reading"))?;
                next = transfer.read().await?;
            }
            Ok(())
        }),
    };
    // A browser must not show a guest's file as a page of this server's.
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, body).into_response())
}

fn metadata(headers: &HeaderMap) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    for (name, value) in headers {
        let Some(key) = name.as_str().strip_prefix(METADATA_HEADER) else { continue };
        let value = value.to_str().ok().filter(|_| (1..=255 - METADATA_PREFIX.len()).contains(&key.len()));
        metadata.insert(
            key.into(),
            value.ok_or_else(|| Error::bad_request(format!("{name} is not valid")))?.into(),
        );
    }
    match metadata.iter().map(|(key, value)| METADATA_PREFIX.len() + key.len() + value.len()).sum() {
        ..=MAX_METADATA => Ok(metadata),
        _ => Err(Error::bad_request(format!("metadata may have at most {MAX_METADATA} bytes"))),
    }
}

/// A file that is being written.
struct Upload {
    user: Arc<User>,
    path: Bytes,
    transfer: Transfer,
}

impl Upload {
    async fn begin(user: Arc<User>, path: Option<&str>) -> Result<Self> {
        let path = user.resolve(path.filter(|path| !path.is_empty()).ok_or_else(no_path)?)?;
        blocking(move || {
            user.make_parents(&path)?;
            let transfer =
                Transfer::new(user.files().create(path.clone(), 0o644).map_err(at(&path))?.into_parts())?;
            Ok(Self { user, path, transfer })
        })
        .await
    }

    async fn write(&mut self, chunk: &[u8]) -> Result<()> {
        self.transfer.write(chunk).await.map_err(at(&self.path))
    }

    /// Gives the file to the user, replaces its metadata, and describes it.
    async fn finish(self, metadata: Metadata) -> Result<Value> {
        let Self { user, path, transfer } = self;
        transfer.finish().await.map_err(at(&path))?;
        let mut entry = json!({"name": base_name(&path), "type": "file", "path": text(&path)});
        if !metadata.is_empty() {
            entry["metadata"] = json!(metadata);
        }
        let label = move |path: &Bytes| {
            let files = user.files();
            files.chown(path.clone(), user.uid, user.gid)?;
            for (name, _) in files.with_xattrs(METADATA_PREFIX).stat(path.clone())?.xattrs {
                files.set_xattr(path.clone(), name, None)?;
            }
            metadata.iter().try_for_each(|(key, value)| {
                files.set_xattr(path.clone(), format!("{METADATA_PREFIX}{key}"), Some(value.into()))
            })
        };
        blocking(move || label(&path).map_err(at(&path))).await.map(|()| entry)
    }
}

pub async fn upload(sandbox: Arc<Sandbox>, request: Request) -> Result<Json<Vec<Value>>> {
    let (head, body) = request.into_parts();
    let mut body = RequestBody::new(&head.headers, body)?;
    // A pause waits for the transfers that are open.
    let written = tokio::select! {
        written = upload_body(sandbox.clone(), &head, &mut body) => written,
        () = sandbox.ended() => Err(Error::sandbox_gone()),
    };
    body.discard().await;
    written.map(Json)
}

async fn upload_body(sandbox: Arc<Sandbox>, head: &Parts, body: &mut RequestBody) -> Result<Vec<Value>> {
    let (name, path) = (parameter(&head.uri, "username"), parameter(&head.uri, "path"));
    let metadata = metadata(&head.headers)?;
    let user = Arc::new(blocking(move || User::look_up(&sandbox, name.as_deref())).await?);
    match body::media_type(&head.headers).as_str() {
        "application/octet-stream" => {
            let mut upload = Upload::begin(user, path.as_deref()).await?;
            while let Some(chunk) = body.next_in_time().await? {
                upload.write(&chunk).await?;
            }
            Ok(vec![upload.finish(metadata).await?])
        }
        "multipart/form-data" => {
            let parts = Multipart::new(header_text(&head.headers, header::CONTENT_TYPE), body)?;
            upload_parts(user, path.as_deref(), parts, metadata).await
        }
        other => Err(body::unsupported_media(format!(
            "{other:?} is neither multipart/form-data nor application/octet-stream"
        ))),
    }
}

async fn upload_parts(
    user: Arc<User>,
    path: Option<&str>,
    mut parts: Multipart<'_>,
    metadata: Metadata,
) -> Result<Vec<Value>> {
    let mut written = Vec::new();
    while let Some(mut part) = parts.next_part().await? {
        if part.name() != Some("file") {
            while parts.next_chunk(&mut part).await?.is_some() {}
            continue;
        }
        if written.len() == if path.is_some() { 1 } else { MAX_FILES } {
            return Err(Error::bad_request(format!(
                "a request may have one file with a path, or {MAX_FILES} without"
            )));
        }
        // multer leaves a quoted backslash as it is.
        let name = part.file_name().map(|name| name.replace(r"\\", r"\"));
        let mut upload = Upload::begin(user.clone(), path.or(name.as_deref())).await?;
        while let Some(chunk) = parts.next_chunk(&mut part).await? {
            upload.write(&chunk).await?;
        }
        written.push(upload.finish(metadata.clone()).await?);
    }
    Ok(written)
}
