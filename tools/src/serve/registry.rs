//! What replicas keep in the registry. docs/use/replicas.md has the format. Every call here blocks.
//!
//! A registry has no conditional write. So a tag that several replicas may change is changed only by its arbiter, under a lock.

use super::peers::Peers;
use super::peers::calls::{Call, Swap};
use super::{Error, Result, tokens};
use crate::failure::Failure;
use crate::image::{self, Artifact, Artifacts, Descriptor, Digest, Image, Pull};
use crate::policy::values::Name;
use crate::snapshot;
use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

const VERSION: u32 = 1;
const SNAPSHOT: &str = "application/vnd.cloison.snapshot.v1+zstd";
/// The sandbox is frozen meanwhile, and a replica that is stopping has little time.
const COMPRESSION_LEVEL: i32 = 1;
const LOCKS: usize = 64;

#[derive(Clone, Copy)]
pub enum Kind {
    /// A paused sandbox: its record, its image and its snapshot.
    Sandbox,
    /// The record of a template or of a client's snapshots, with its builds and tags.
    Template,
    /// What one build has made: an image, and perhaps a snapshot.
    Build,
    /// Nothing. It shows that the registry can delete.
    Trial,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Template => "template",
            Self::Build => "build",
            Self::Trial => "trial",
        }
    }

    pub fn tag(self, id: &str) -> String {
        format!("{}-{id}", self.name())
    }

    /// The ids that these tags have of this kind.
    pub fn ids(self, tags: &BTreeSet<String>) -> BTreeSet<&str> {
        let prefix = self.tag("");
        tags.iter().filter_map(|tag| tag.strip_prefix(&prefix)).filter(|id| tokens::is_id(id)).collect()
    }

    fn media_type(self) -> String {
        format!("application/vnd.cloison.{}.v{VERSION}+json", self.name())
    }
}

pub struct Registry {
    pub peers: Arc<Peers>,
    artifacts: Artifacts,
    /// For the tags of which this replica is the arbiter, by their hashes.
    locks: (RandomState, [Mutex<()>; LOCKS]),
}

fn failed(error: anyhow::Error) -> Error {
    Error::unavailable(format!("the registry: {}", Failure::from(error)))
}

impl Registry {
    /// No other thread may be running.
    pub fn open(repository: &str, peers: Peers) -> anyhow::Result<Self> {
        let (artifacts, locks) = (Artifacts::open(repository)?, [const { Mutex::new(()) }; LOCKS]);
        Ok(Self { peers: peers.into(), artifacts, locks: (RandomState::new(), locks) })
    }

    /// Fails unless artifacts can be written and deleted. Without the second, no paused sandbox could be resumed.
    pub fn check(&self) -> anyhow::Result<()> {
        let id = tokens::new_id();
        let artifact = self.compose(Kind::Trial, &id, Vec::new())?;
        self.put(Kind::Trial, &id, &artifact)?;
        self.artifacts.delete(&artifact.digest()).context("it must allow manifests to be deleted")?;
        ensure!(self.get(Kind::Trial, &id)?.is_none(), "it still has a manifest that has been deleted");
        self.discard(&artifact, None);
        Ok(())
    }

    pub fn tags(&self) -> Result<BTreeSet<String>> {
        self.artifacts.tags().map_err(failed)
    }

    pub fn get(&self, kind: Kind, id: &str) -> Result<Option<Artifact>> {
        self.artifacts.get(&kind.tag(id)).map_err(failed)
    }

    /// The record that an artifact has as its configuration.
    pub fn read<T: DeserializeOwned>(&self, kind: Kind, artifact: &Artifact) -> Result<T> {
        let read = || {
            let (found, known) = (&artifact.config.media_type, kind.media_type());
            ensure!(*found == known, "it has the type {found:.200}, and this cloison reads only {known}");
            Ok(serde_json::from_slice(&self.artifacts.read_bytes(&artifact.config)?)?)
        };
        read().map_err(failed)
    }

    /// Sends a record, and makes the artifact that has it. Nothing refers to it until `put` or `swap`.
    pub fn compose(&self, kind: Kind, record: &impl Serialize, layers: Vec<Descriptor>) -> Result<Artifact> {
        let send = || self.artifacts.add_bytes(&kind.media_type(), &serde_json::to_vec(record)?);
        Ok(Artifact::new(send().map_err(failed)?, layers))
    }

    /// For a tag that no other replica can be changing.
    pub fn put(&self, kind: Kind, id: &str, artifact: &Artifact) -> Result<()> {
        self.artifacts.put(&kind.tag(id), &artifact.manifest).map_err(failed)
    }

    /// Likewise.
    pub fn delete(&self, kind: Kind, id: &str) -> Result<()> {
        let Some(artifact) = self.get(kind, id)? else { return Ok(()) };
        self.artifacts.delete(&artifact.digest()).map_err(failed)?;
        self.discard(&artifact, None);
        Ok(())
    }

    /// Replaces or deletes an artifact, unless another replica has done so. Of several that try, one gets true.
    pub fn swap(&self, kind: Kind, id: &str, old: Option<&Artifact>, new: Option<&Artifact>) -> Result<bool> {
        let (tag, manifest) = (kind.tag(id), new.map(|it| it.manifest.clone()));
        let (arbiter, swap) =
            (self.peers.arbiter(&tag)?, Swap { tag, old: old.map(Artifact::digest), new: manifest });
        match arbiter == self.peers.own {
            true => self.swap_here(swap),
            false => tokio::runtime::Handle::current().block_on(self.peers.call(arbiter, &Call::Swap(swap))),
        }
    }

    /// The arbiter's part of `swap`.
    pub fn swap_here(&self, Swap { tag, old, new }: Swap) -> Result<bool> {
        let _lock = self.locks.1[self.locks.0.hash_one(&tag) as usize % LOCKS].lock();
        let swap = || {
            if self.artifacts.get(&tag)?.map(|it| it.digest()) != old {
                return Ok(false);
            }
            let Some(new) = new else {
                // If two replicas each take themselves for the arbiter, the registry has the last word.
                return old.map_or(Ok(true), |old| self.artifacts.delete(&old));
            };
            self.artifacts.put(&tag, &new)?;
            // It has no tag now, so a failure leaves only garbage.
            let _ =
                old.filter(|old| *old != Digest::of(new.as_bytes())).map(|old| self.artifacts.delete(&old));
            Ok(true)
        };
        swap().map_err(failed)
    }

    /// Deletes the record and the snapshot of an artifact that has gone, unless its successor has them. Images are shared, and
    /// are left to the registry's garbage collection, as is whatever it refuses to delete.
    pub fn discard(&self, old: &Artifact, new: Option<&Artifact>) {
        let kept = Vec::from_iter(
            new.iter().flat_map(|it| it.layers.iter().chain([&it.config])).map(|it| &it.digest),
        );
        let own = [&old.config].into_iter().chain(old.layer(SNAPSHOT));
        own.filter(|it| !kept.contains(&&it.digest))
            .for_each(|it| _ = self.artifacts.delete_blob(&it.digest));
    }

    /// Sends an image and a snapshot of the stores, and gives the layers for `compose`.
    pub fn upload(&self, image: &str, snapshot: Option<&Name>) -> Result<Vec<Descriptor>> {
        let upload = || {
            let store = image::Store::open()?;
            let mut layers = self.artifacts.add_image(&store, &store.get(image, Pull::Never)?)?;
            if let Some(name) = snapshot {
                let snapshot = snapshot::Store::open()?.get(name)?;
                layers.push(self.artifacts.add_stream(&store, SNAPSHOT, |output| {
                    let mut encoder = zstd::Encoder::new(output, COMPRESSION_LEVEL)?;
                    snapshot.export(&mut encoder)?;
                    Ok(encoder.do_finish()?)
                })?);
            }
            Ok(layers)
        };
        upload().map_err(failed)
    }

    /// The inverse of `upload`. The image has no name, so it lasts as long as the result or the snapshot.
    pub fn download(&self, artifact: &Artifact, snapshot: Option<&Name>) -> Result<Image> {
        let download = || {
            let image = self.artifacts.read_image(&image::Store::open()?, artifact)?;
            if let Some(name) = snapshot {
                let layer = artifact.layer(SNAPSHOT).context("the artifact has no snapshot")?;
                let store = snapshot::Store::open()?;
                self.artifacts
                    .read_stream(layer, |blob| store.import(zstd::Decoder::new(blob)?, name, true))?;
            }
            Ok(image)
        };
        download().map_err(failed)
    }
}
