//! The record of each template, with its builds and tags. Each is a file, written before a change is answered.

use super::names::DEFAULT_TAG;
use super::source::{self, Source};
use crate::serve::{Defaults, Error, Result, state, tokens};
use crate::text::now;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;

const VERSION: u32 = 1;
const MAX_TEMPLATES: usize = 10_000;
const MAX_TAGS: usize = 1000;
/// Of a template's builds that have no tag, the latest ones stay listed.
const MAX_UNTAGGED: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub name: Option<String>,
    pub is_snapshot: bool,
    pub created: String,
    /// Oldest first.
    pub builds: Vec<Build>,
    pub build_count: u64,
    pub tags: BTreeMap<String, Tag>,
    /// These two are written only with another change.
    pub spawn_count: u64,
    pub last_spawned: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Tag {
    pub build: String,
    pub created: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Build {
    pub id: String,
    pub status: Status,
    pub created: String,
    pub finished: Option<String>,
    /// The tags that it gets once it is ready.
    pub wanted_tags: Vec<String>,
    pub cpu_count: Option<u32>,
    pub memory_mb: Option<u64>,
    /// For a snapshot.
    pub sandbox_id: Option<String>,
    pub reason: Option<Reason>,
    /// It is removed when the build loses its last tag.
    pub result: Option<Built>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

/// Why a build has failed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reason {
    pub message: String,
    /// `base`, a step's number from 1, or `finalize`.
    pub step: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Built {
    pub source: Source,
    /// The id of the image that `source` is, or that it has below it.
    pub image: String,
    pub defaults: Defaults,
    /// With it, `image` has the files from before it ran.
    pub start: Option<Start>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Start {
    pub command: Option<String>,
    pub ready_command: Option<String>,
}

pub struct Catalog {
    directory: PathBuf,
    records: Mutex<Vec<Record>>,
}

/// A random UUID, which the SDKs expect of a build's id.
fn new_uuid() -> String {
    let hex = tokens::new_token();
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..30])
}

pub fn not_found(name: &str) -> Error {
    Error::not_found(format!("template '{name:.200}' not found"))
}

fn too_many(what: &str, most: usize) -> Error {
    Error::conflict(format!("there would be more than {most} {what}: delete some"))
}

impl Build {
    pub fn new(wanted_tags: Vec<String>, cpu_count: Option<u32>, memory_mb: Option<u64>) -> Self {
        let (id, status, created) = (new_uuid(), Status::Waiting, now());
        let (finished, sandbox_id, reason, result) = Default::default();
        Self { id, status, created, finished, wanted_tags, cpu_count, memory_mb, sandbox_id, reason, result }
    }
}

impl Record {
    fn new(name: Option<String>, is_snapshot: bool) -> Self {
        let (builds, build_count, tags, spawn_count, last_spawned) = Default::default();
        Self {
            id: tokens::new_id(),
            name,
            is_snapshot,
            created: now(),
            builds,
            build_count,
            tags,
            spawn_count,
            last_spawned,
        }
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.id == name || self.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name))
    }

    pub fn build(&self, id: &str) -> Result<&Build> {
        self.builds
            .iter()
            .find(|build| build.id == id)
            .ok_or_else(|| Error::not_found("the build was not found"))
    }

    pub fn build_mut(&mut self, id: &str) -> Result<&mut Build> {
        self.builds
            .iter_mut()
            .find(|build| build.id == id)
            .ok_or_else(|| Error::not_found("the build was not found"))
    }

    /// A build's id serves as a tag too.
    pub fn tagged(&self, tag: Option<&str>) -> Result<(&Build, &Built)> {
        let tag = tag.unwrap_or(DEFAULT_TAG).to_ascii_lowercase();
        let build = self.build(self.tags.get(&tag).map_or(&tag, |tag| &tag.build)).ok();
        build.and_then(|build| Some((build, build.result.as_ref()?))).ok_or_else(|| {
            let name = self.name.as_ref().unwrap_or(&self.id);
            Error::not_found(format!("template '{name}' has no finished build with the tag '{tag:.200}'"))
        })
    }

    pub fn tags_of(&self, build: &str) -> Vec<&String> {
        self.tags.iter().filter(|(_, tag)| tag.build == build).map(|(name, _)| name).collect()
    }

    pub fn assign(&mut self, build: &str, tags: Vec<String>) -> Result<()> {
        self.tags.extend(tags.into_iter().map(|tag| (tag, Tag { build: build.into(), created: now() })));
        (self.tags.len() <= MAX_TAGS).then_some(()).ok_or_else(|| too_many("tags", MAX_TAGS))
    }

    pub fn finish(&mut self, id: &str, outcome: Result<Built, Reason>) -> Result<()> {
        let build = self.build_mut(id)?;
        let tags = std::mem::take(&mut build.wanted_tags);
        build.finished = Some(now());
        match outcome {
            Ok(built) => (build.status, build.result) = (Status::Ready, Some(built)),
            Err(reason) => (build.status, build.reason) = (Status::Error, Some(reason)),
        }
        if build.status == Status::Ready { self.assign(id, tags) } else { Ok(()) }
    }

    /// Forgets what no tag keeps.
    fn trim(&mut self) {
        let mut untagged = 0;
        for index in (0..self.builds.len()).rev() {
            if self.tags_of(&self.builds[index].id).is_empty()
                && self.builds[index].status != Status::Building
            {
                self.builds[index].result = None;
                untagged += 1;
                if untagged > MAX_UNTAGGED {
                    self.builds.remove(index);
                }
            }
        }
    }
}

impl Catalog {
    /// Builds that the last server left unfinished have failed.
    pub fn open(directory: PathBuf) -> anyhow::Result<Self> {
        state::make_directory(&directory)?;
        let mut records = Vec::new();
        for entry in std::fs::read_dir(&directory)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                records.extend(state::read::<Record>(&path, VERSION)?);
            }
        }
        records.sort_by(|one, other| one.created.cmp(&other.created));
        let catalog = Self { directory, records: Mutex::new(records) };
        for record in catalog.list() {
            for build in record.builds.iter().filter(|build| build.status == Status::Building) {
                source::remove_build(&build.id);
                let reason =
                    Reason { message: "the server stopped during the build".into(), step: "base".into() };
                catalog.change(&record.id, |record| record.finish(&build.id, Err(reason)))?;
            }
        }
        Ok(catalog)
    }

    fn path(&self, id: &str) -> PathBuf {
        self.directory.join(format!("{id}.json"))
    }

    pub fn log_path(&self, build: &str) -> PathBuf {
        self.directory.join(format!("{build}.log"))
    }

    /// Newest first.
    pub fn list(&self) -> Vec<Record> {
        self.records.lock().iter().rev().cloned().collect()
    }

    /// By its name or its id.
    pub fn get(&self, name: &str) -> Result<Record> {
        self.records
            .lock()
            .iter()
            .find(|record| record.is_called(name))
            .cloned()
            .ok_or_else(|| not_found(name))
    }

    pub fn count_spawn(&self, id: &str) {
        if let Some(record) = self.records.lock().iter_mut().find(|record| record.id == id) {
            (record.spawn_count, record.last_spawned) = (record.spawn_count + 1, Some(now()));
        }
    }

    /// Adds a build, and first the template unless one has the name. With a result, it is a snapshot. Returns the template's id.
    pub fn add(&self, name: Option<String>, build: Build, result: Option<Built>) -> Result<String> {
        let new = Record::new(name.clone(), result.is_some());
        self.update(name.as_deref().unwrap_or_default(), Some(new), |record| {
            if record.is_snapshot != result.is_some() {
                let kind = if record.is_snapshot { "snapshot" } else { "template" };
                return Err(Error::conflict(format!("a {kind} has that name")));
            }
            let id = build.id.clone();
            record.builds.push(build);
            record.build_count += 1;
            result.map(|result| record.finish(&id, Ok(result))).transpose()?;
            Ok(record.id.clone())
        })
    }

    /// Nothing changes if `change` fails. A record that is left with no build is removed.
    pub fn change<T>(&self, name: &str, change: impl FnOnce(&mut Record) -> Result<T>) -> Result<T> {
        self.update(name, None, change)
    }

    fn update<T>(
        &self,
        name: &str,
        new: Option<Record>,
        change: impl FnOnce(&mut Record) -> Result<T>,
    ) -> Result<T> {
        let mut records = self.records.lock();
        let index = records.iter().position(|record| record.is_called(name));
        if index.is_none() && new.is_some() && records.len() >= MAX_TEMPLATES {
            return Err(too_many("templates and snapshots", MAX_TEMPLATES));
        }
        let old = index.map(|index| records[index].clone()).or(new).ok_or_else(|| not_found(name))?;
        let mut record = old.clone();
        let value = change(&mut record)?;
        record.trim();
        if record.builds.is_empty() {
            std::fs::remove_file(self.path(&record.id))?;
            // What it names goes next, and must not be missed after a crash of the host.
            std::fs::File::open(&self.directory)?.sync_all()?;
        } else {
            state::write(&self.path(&record.id), VERSION, &record)?;
        }
        let place = index.map_or(records.len()..records.len(), |index| index..index + 1);
        records.splice(place, (!record.builds.is_empty()).then(|| record.clone()));
        drop(records);
        for build in &old.builds {
            let now = record.build(&build.id).ok();
            match build.result.as_ref().filter(|_| now.is_none_or(|now| now.result.is_none())) {
                Some(result) if old.is_snapshot => result.source.remove(),
                Some(_) => source::remove_build(&build.id),
                None => {}
            }
            if now.is_none() {
                // A snapshot has no log.
                let _ = std::fs::remove_file(self.log_path(&build.id));
            }
        }
        Ok(value)
    }
}
