//! Watches of directories. Events wait in the Sentry until they are asked for.

use super::body::Events;
use super::connect::{Context, Sender};
use super::entry::{Entry, text};
use super::errors::{at, exhausted};
use super::filesystem::locate;
use super::user::User;
use crate::serve::{Error, Result, blocking, tokens};
use client::{Bytes, Change, Client, EventStream, WatchEvent};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

/// For each sandbox. A client that goes away leaves its watchers behind.
const MAX_WATCHERS: usize = 128;
/// The most that a batch of events may take.
const MAX_BATCH: usize = 32 << 20;
/// What an event takes besides its path and its entry.
const EVENT_WEIGHT: usize = 512;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatchRequest {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatcherRequest {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

#[derive(Serialize)]
struct Event {
    name: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Entry>,
}

#[derive(Serialize)]
pub struct EventList {
    events: Vec<Event>,
}

struct Watched {
    user: User,
    directory: Bytes,
    include_entry: bool,
}

#[derive(Default)]
struct Watchers(Mutex<HashMap<String, Arc<Watcher>>>);

struct Watcher {
    watched: Watched,
    stream: Mutex<EventStream<WatchEvent>>,
}

#[derive(Default)]
struct Batch {
    changes: Vec<(Change, Bytes)>,
    weight: usize,
    has_overflowed: bool,
}

impl Batch {
    /// Returns whether more is to come.
    fn add(&mut self, event: WatchEvent) -> Result<bool> {
        match event {
            WatchEvent::EndOfBatch => return Ok(false),
            WatchEvent::Overflow => self.has_overflowed = true,
            WatchEvent::Changed(change, path) => {
                self.weight += path.0.len();
                self.changes.push((change, path));
            }
        }
        self.weigh(EVENT_WEIGHT).map(|()| true)
    }

    fn weigh(&mut self, more: usize) -> Result<()> {
        self.weight += more;
        if self.weight > MAX_BATCH { Err(lost()) } else { Ok(()) }
    }

    /// It blocks.
    fn describe(mut self, Watched { user, directory, include_entry }: &Watched) -> Result<Vec<Event>> {
        if self.has_overflowed {
            return Err(lost());
        }
        let changes = std::mem::take(&mut self.changes);
        let describe = |(change, name): (Change, Bytes)| {
            let (r#type, still_exists) = match change {
                Change::Create | Change::MovedTo => ("EVENT_TYPE_CREATE", true),
                Change::Modify => ("EVENT_TYPE_WRITE", true),
                Change::Attrib => ("EVENT_TYPE_CHMOD", true),
                Change::Delete => ("EVENT_TYPE_REMOVE", false),
                Change::MovedFrom => ("EVENT_TYPE_RENAME", false),
            };
            let path =
                Bytes::from(Path::new(directory.as_os_str()).join(name.as_os_str()).components().as_path());
            let entry = (*include_entry && still_exists).then(|| Entry::of(user, &path).ok()).flatten();
            self.weigh(entry.as_ref().map_or(0, Entry::weight))?;
            Ok(Event { name: if name.0.is_empty() { ".".into() } else { text(&name) }, r#type, entry })
        };
        changes.into_iter().map(describe).collect()
    }
}

fn lost() -> Error {
    exhausted("there were too many changes, and events have been lost")
}

fn begin(context: &Context, request: WatchRequest) -> Result<(Watched, EventStream<WatchEvent>)> {
    let (user, directory) = locate(context, &request.path)?;
    let stream = user.files().watch(directory.clone(), request.recursive).map_err(at(&directory))?;
    Ok((Watched { user, directory, include_entry: request.include_entry }, stream))
}

pub async fn watch_dir(context: Context, request: WatchRequest, sender: Sender) -> Result<()> {
    let (watched, stream) = blocking(move || begin(&context, request)).await?;
    let (watched, mut events) = (Arc::new(watched), Events::new(stream)?);
    sender.send(json!({"start": {}})).await;
    loop {
        events.stream.ask(true)?;
        let (mut batch, watched) = (Batch::default(), watched.clone());
        while batch.add(sender.keep_alive(|| json!({"keepalive": {}}), events.next()).await?)? {}
        for event in blocking(move || batch.describe(&watched)).await? {
            sender.send(json!({"filesystem": event})).await;
        }
    }
}

pub fn create_watcher(context: &Context, request: WatchRequest) -> Result<Value> {
    let (watched, stream) = begin(context, request)?;
    stream.socket().set_read_timeout(Some(Client::DEFAULT_TIMEOUT))?;
    stream.socket().set_write_timeout(Some(Client::DEFAULT_TIMEOUT))?;
    let (watchers, id) = (context.sandbox.local::<Watchers>(), tokens::new_id());
    let mut watchers = watchers.0.lock();
    if watchers.len() == MAX_WATCHERS {
        return Err(exhausted(format!("a sandbox may have at most {MAX_WATCHERS} watchers")));
    }
    watchers.insert(id.clone(), Arc::new(Watcher { watched, stream: stream.into() }));
    Ok(json!({"watcherId": id}))
}

fn no_such_watcher() -> Error {
    Error::not_found("no watcher has this id")
}

pub fn get_watcher_events(
    context: &Context,
    WatcherRequest { watcher_id }: WatcherRequest,
) -> Result<EventList> {
    let watchers = context.sandbox.local::<Watchers>();
    let watcher = watchers.0.lock().get(&watcher_id).cloned().ok_or_else(no_such_watcher)?;
    let read = || {
        let (mut stream, mut batch) = (watcher.stream.lock(), Batch::default());
        stream.ask(false)?;
        while batch.add(stream.read().map_err(client::Error::from)?)? {}
        Ok::<_, Error>(batch)
    };
    // After a part of a batch, later ones could not be told apart.
    let batch = read().inspect_err(|_| drop(watchers.0.lock().remove(&watcher_id)))?;
    Ok(EventList { events: batch.describe(&watcher.watched)? })
}

pub fn remove_watcher(context: &Context, request: WatcherRequest) -> Result<Value> {
    let removed = context.sandbox.local::<Watchers>().0.lock().remove(&request.watcher_id);
    removed.map(|_| json!({})).ok_or_else(no_such_watcher)
}
