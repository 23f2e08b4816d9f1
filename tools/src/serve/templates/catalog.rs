//! All templates. Each is a file, written before a change is answered. A replica writes it to the registry first.

use super::names;
use super::pins::{Pin, Pins};
use super::record::{Build, Built, Reason, Record, Status, not_found, too_many};
use super::{sharing, source};
use crate::image::Artifact;
use crate::serve::registry::{Kind, Registry};
use crate::serve::{Error, Result, state, tokens};
use crate::text::now;
use parking_lot::Mutex;
use std::path::PathBuf;
use std::sync::Arc;

const VERSION: u32 = 1;
const MAX_TEMPLATES: usize = 10_000;
/// How often a change is made anew because another replica's has come first.
const ATTEMPTS: usize = 8;

pub struct Catalog {
    directory: PathBuf,
    pub registry: Option<Arc<Registry>>,
    /// Held through a change, and taken before `records`.
    writer: Mutex<()>,
    /// Oldest first.
    records: Mutex<Vec<Record>>,
    pins: Pins,
}

impl Catalog {
    /// Builds that the last server left unfinished have failed. A replica leaves those of the others alone.
    pub fn open(directory: PathBuf, registry: Option<Arc<Registry>>) -> anyhow::Result<Self> {
        state::make_directory(&directory)?;
        let mut records = Vec::new();
        for entry in std::fs::read_dir(&directory)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                records.extend(state::read::<Record>(&path, VERSION)?);
            }
        }
        records.sort_by(|one, other| one.created.cmp(&other.created));
        let (writer, pins) = Default::default();
        let catalog = Self { directory, registry, writer, records: Mutex::new(records), pins };
        for record in catalog.list() {
            for build in record.builds.iter().filter(|build| build.status == Status::Building) {
                source::remove_build(&build.id);
                if catalog.registry.is_none() {
                    catalog.abandon(&record.id, &build.id)?;
                }
            }
        }
        Ok(catalog)
    }

    /// Fails a build that no server is working on, unless it has ended.
    pub fn abandon(&self, name: &str, build: &str) -> Result<()> {
        self.change(name, |record| {
            let reason =
                Reason { message: "the server stopped during the build".into(), step: "base".into() };
            let is_open = record.build(build)?.status == Status::Building;
            if is_open { record.finish(build, Err(reason)) } else { Ok(()) }
        })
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

    /// Like `get`. What the build with this tag has made stays in the stores until the pin is dropped.
    pub fn get_pinned(&self, name: &str, tag: Option<&str>) -> Result<(Record, Arc<Pin>)> {
        let records = self.records.lock();
        let record = records.iter().find(|record| record.is_called(name)).ok_or_else(|| not_found(name))?;
        Ok((record.clone(), self.pins.pin(&record.tagged(tag)?.0.id)))
    }

    pub fn count_spawn(&self, id: &str) {
        if let Some(record) = self.records.lock().iter_mut().find(|record| record.id == id) {
            (record.spawn_count, record.last_spawned) = (record.spawn_count + 1, Some(now()));
        }
    }

    /// Adds a build, and first the template unless one has the name. With a result, it is a snapshot. Returns the template's id.
    pub fn add(&self, name: Option<String>, build: Build, result: Option<Built>) -> Result<String> {
        let id =
            name.as_deref().filter(|_| self.registry.is_some()).map_or_else(tokens::new_id, names::id_for);
        let new = Record::new(id.clone(), name.clone(), result.is_some());
        let add = || {
            self.update(name.as_deref().unwrap_or(&id), Some(new), |record| {
                if record.is_snapshot != result.is_some() {
                    let kind = if record.is_snapshot { "snapshot" } else { "template" };
                    return Err(Error::conflict(format!("a {kind} has that name")));
                }
                record.builds.push(build.clone());
                record.build_count += 1;
                result.clone().map(|result| record.finish(&build.id, Ok(result))).transpose()?;
                Ok(record.id.clone())
            })
        };
        self.with_result(&build.id, result.as_ref(), add)
    }

    /// Records how a build has ended.
    pub fn finish(&self, name: &str, build: &str, outcome: Result<Built, Reason>) -> Result<()> {
        let finish = || self.change(name, |record| record.finish(build, outcome.clone()));
        self.with_result(build, outcome.as_ref().ok(), finish)
    }

    /// A replica sends what a build has made before `change` lets the others know of it.
    fn with_result<T>(
        &self,
        build: &str,
        result: Option<&Built>,
        change: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some((registry, built)) = self.registry.as_ref().zip(result) else { return change() };
        sharing::upload(registry, build, built)?;
        // After any other failure, the change may have been made.
        change()
            .inspect_err(|error| _ = error.status.is_client_error().then(|| sharing::delete(registry, build)))
    }

    /// Nothing changes if `change` fails, and it may be called again. A record that is left with no build is removed.
    pub fn change<T>(&self, name: &str, change: impl Fn(&mut Record) -> Result<T>) -> Result<T> {
        self.update(name, None, change)
    }

    fn update<T>(
        &self,
        name: &str,
        new: Option<Record>,
        change: impl Fn(&mut Record) -> Result<T>,
    ) -> Result<T> {
        let _writer = self.writer.lock();
        for _ in 0..ATTEMPTS {
            let (artifact, known) = (self.copy(name)?, self.get(name).ok());
            if known.is_none() && new.is_some() && self.records.lock().len() >= MAX_TEMPLATES {
                return Err(too_many("templates and snapshots", MAX_TEMPLATES));
            }
            let old = known.or(new.clone()).ok_or_else(|| not_found(name))?;
            let mut record = old.clone();
            let value = change(&mut record)?;
            record.trim();
            if let Some(registry) = &self.registry {
                if !sharing::write(registry, artifact.as_ref(), &mut record)? {
                    continue;
                }
                dropped(&old, &record).for_each(|(build, _)| sharing::delete(registry, build));
            }
            return self.replace(&old, record).and(Ok(value));
        }
        Err(Error::unavailable("other replicas keep changing the template: try again"))
    }

    /// Brings a replica's copy of a record up to date. It blocks.
    pub fn refresh(&self, name: &str) -> Result<()> {
        let Some(registry) = &self.registry else { return Ok(()) };
        let id = names::id_for(name);
        let known = self.get(&id).ok().and_then(|record| record.artifact);
        if registry.get(Kind::Template, &id)?.map(|it| it.digest()) != known {
            let _writer = self.writer.lock();
            self.copy(&id)?;
        }
        Ok(())
    }

    /// `refresh`, for one that holds `writer`.
    fn copy(&self, name: &str) -> Result<Option<Artifact>> {
        let Some(registry) = &self.registry else { return Ok(None) };
        let id = names::id_for(name);
        let (artifact, old) = (registry.get(Kind::Template, &id)?, self.get(&id).ok());
        let old = old.unwrap_or_else(|| Record::new(id.clone(), None, false));
        if artifact.as_ref().map(Artifact::digest) != old.artifact {
            let record =
                artifact.as_ref().map(|artifact| sharing::read(registry, &id, artifact)).transpose()?;
            self.replace(&old, record.unwrap_or_else(|| Record::new(id, None, false)))?;
        }
        Ok(artifact)
    }

    /// Stores a record, and removes from this host what only the old one had.
    fn replace(&self, old: &Record, record: Record) -> Result<()> {
        if record.builds.is_empty() {
            state::remove(&self.path(&record.id))?;
            // What it names goes next, and must not be missed after a crash of the host.
            std::fs::File::open(&self.directory)?.sync_all()?;
        } else {
            state::write(&self.path(&record.id), VERSION, &record)?;
        }
        let (mut records, mut kept) = (self.records.lock(), record.clone());
        if let Some(index) = records.iter().position(|it| it.id == record.id) {
            let Record { spawn_count, last_spawned, .. } = records.remove(index);
            (kept.spawn_count, kept.last_spawned) =
                (spawn_count, last_spawned).max((kept.spawn_count, kept.last_spawned));
        }
        let place = records.partition_point(|it| it.created <= record.created);
        records.splice(place..place, (!record.builds.is_empty()).then_some(kept));
        drop(records);
        for (build, built) in dropped(old, &record) {
            let (id, snapshot) = (build.to_owned(), old.is_snapshot.then(|| built.source.clone()));
            let remove = move || snapshot.map_or_else(|| source::remove_build(&id), |it| it.remove());
            self.pins.when_free(build, remove);
        }
        for build in old.builds.iter().filter(|build| record.build(&build.id).is_err()) {
            // A snapshot has no log.
            let _ = std::fs::remove_file(self.log_path(&build.id));
        }
        Ok(())
    }
}

/// The builds that have lost their results, with those.
fn dropped<'a>(old: &'a Record, new: &'a Record) -> impl Iterator<Item = (&'a str, &'a Built)> {
    let is_dropped = |build: &&Build| new.build(&build.id).ok().is_none_or(|now| now.result.is_none());
    old.builds.iter().filter(is_dropped).filter_map(|build| Some((build.id.as_str(), build.result.as_ref()?)))
}
