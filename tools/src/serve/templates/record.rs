//! The record of a template, with its builds and tags.

use super::names::DEFAULT_TAG;
use super::source::Source;
use crate::image::Digest;
use crate::serve::{Defaults, Error, Result, tokens};
use crate::text::now;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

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
    /// The manifest in the registry of which a replica's record is a copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<Digest>,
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

/// A random UUID, which the SDKs expect of a build's id.
fn new_uuid() -> String {
    let hex = tokens::new_token();
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..30])
}

pub fn not_found(name: &str) -> Error {
    Error::not_found(format!("template '{name:.200}' not found"))
}

pub fn too_many(what: &str, most: usize) -> Error {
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
    pub fn new(id: String, name: Option<String>, is_snapshot: bool) -> Self {
        let (builds, build_count, tags, spawn_count, last_spawned) = Default::default();
        Self {
            id,
            name,
            is_snapshot,
            created: now(),
            builds,
            build_count,
            tags,
            spawn_count,
            last_spawned,
            artifact: None,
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
    pub fn trim(&mut self) {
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
