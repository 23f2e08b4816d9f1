//! The service `filesystem.Filesystem`, but for watches. All of this blocks.

use super::connect::Context;
use super::entry::{Entry, METADATA_PREFIX};
use super::errors::{at, exhausted};
use super::user::User;
use crate::serve::{Error, Result};
use client::Bytes;
use client::protocol::{DirEntry, FileKind};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::path::Path;

/// The most that a listing may take. It has room for some 100,000 entries.
const MAX_LISTING: usize = 32 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PathRequest {
    path: String,
    /// Only for a listing.
    depth: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MoveRequest {
    source: String,
    destination: String,
}

#[derive(Serialize)]
pub struct Listing {
    entries: Vec<Entry>,
}

pub fn locate(context: &Context, path: &str) -> Result<(User, Bytes)> {
    let user = User::look_up(&context.sandbox, context.user.as_deref())?;
    user.resolve(path).map(|path| (user, path))
}

/// An empty path stands for home, which nobody means to remove or move by leaving a field out.
fn required(path: &str) -> Result<&str> {
    Some(path).filter(|path| !path.is_empty()).ok_or_else(|| Error::bad_request("the path is empty"))
}

fn reply(user: &User, path: &Bytes) -> Result<Value> {
    Ok(json!({"entry": Entry::of(user, path)?}))
}

pub fn stat(context: &Context, request: PathRequest) -> Result<Value> {
    let (user, path) = locate(context, &request.path)?;
    reply(&user, &path)
}

pub fn make_dir(context: &Context, request: PathRequest) -> Result<Value> {
    let (user, path) = locate(context, &request.path)?;
    user.make_parents(&path)?;
    let is_directory = || user.files().stat(path.clone()).is_ok_and(|info| info.kind == FileKind::Directory);
    match user.files().mkdir(path.clone(), 0o755) {
        Err(error) if error.errno == Some(libc::EEXIST) && !is_directory() => {
            Err(Error::bad_request(format!("{path:?} exists, and is not a directory")))
        }
        made => made.map_err(at(&path)).and_then(|()| reply(&user, &path)),
    }
}

pub fn rename(context: &Context, request: MoveRequest) -> Result<Value> {
    let (user, source) = locate(context, required(&request.source)?)?;
    let destination = user.resolve(required(&request.destination)?)?;
    user.files().lstat(source.clone()).map_err(at(&source))?;
    user.make_parents(&destination)?;
    user.files().rename(source, destination.clone()).map_err(at(&destination))?;
    reply(&user, &destination)
}

pub fn remove(context: &Context, request: PathRequest) -> Result<Value> {
    let (user, path) = locate(context, required(&request.path)?)?;
    match user.files().remove_all(path.clone()) {
        Err(error) if error.errno != Some(libc::ENOENT) => Err(at(&path)(error)),
        _ => Ok(json!({})),
    }
}

/// By name, and depth first. It follows a symbolic link only at the top.
pub fn list_dir(context: &Context, request: PathRequest) -> Result<Listing> {
    let (user, top) = locate(context, &request.path)?;
    let (files, mut entries, mut weight) = (user.files().with_xattrs(METADATA_PREFIX), Vec::new(), 0);
    // The entries that are still to come, last first, with their depths.
    let mut pending = Vec::new();
    let mut next = Some((top, 0));
    loop {
        if let Some((directory, depth)) = next.take() {
            let start = pending.len();
            for child in files.list(directory.clone()) {
                let (name, info) = match child {
                    Ok(DirEntry { name, info: Some(info) }) => (name, info),
                    Ok(_) => continue,
                    // It has been removed or replaced since its parent was listed.
                    Err(error) if depth > 0 && matches!(error.errno, Some(libc::ENOENT | libc::ENOTDIR)) => {
                        break;
                    }
                    Err(error) => return Err(at(&directory)(error)),
                };
                let path = Bytes::from(Path::new(directory.as_os_str()).join(name.as_os_str()));
                let descends = info.kind == FileKind::Directory && depth + 1 < request.depth;
                let entry = Entry::new(&user, &path, info);
                weight += entry.weight();
                if weight > MAX_LISTING {
                    return Err(exhausted(format!("a listing may have at most {} MiB", MAX_LISTING >> 20)));
                }
                pending.push((entry, descends.then_some((path, depth + 1))));
            }
            pending[start..].reverse();
        }
        let Some((entry, directory)) = pending.pop() else { return Ok(Listing { entries }) };
        entries.push(entry);
        next = directory;
    }
}
