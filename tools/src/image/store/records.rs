//! Small files that lead from a key to an image.

use super::images::Image;
use super::{IMAGES, Store, file_names, if_present};
use crate::image::digest::Digest;
use crate::image::reference::{Reference, Version};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    /// By a whole reference.
    Names,
    /// By a build step's key.
    Steps,
    /// By what was imported: a repository or a layout with a manifest's digest, or an archive's identity. These keep no
    /// image from being removed.
    Sources,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Names, Self::Steps, Self::Sources];

    pub(super) fn directory(self) -> &'static str {
        match self {
            Self::Names => "names",
            Self::Steps => "steps",
            Self::Sources => "sources",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub key: String,
    pub id: Digest,
    /// Of the manifest, or the index of manifests, that the image came with.
    pub digest: Digest,
}

fn read(path: &Path) -> Result<Option<Record>> {
    let bytes = if_present(std::fs::read(path))?;
    let record = bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose();
    record.with_context(|| format!("{} is damaged, and can be deleted", path.display()))
}

impl Store {
    pub(super) fn record_path(&self, table: Table, key: &str) -> PathBuf {
        self.path(table.directory(), &Digest::of(key.as_bytes()))
    }

    pub(super) fn records(&self, table: Table) -> Result<Vec<Record>> {
        let directory = self.root.join(table.directory());
        file_names(&directory)?.iter().filter_map(|name| read(&directory.join(name)).transpose()).collect()
    }

    pub(super) fn record(&self, table: Table, key: &str) -> Result<Option<Record>> {
        read(&self.record_path(table, key))
    }

    pub fn look_up(&self, table: Table, key: &str) -> Result<Option<Image>> {
        let mut missing = None;
        // If the image has gone, the key may have moved to another since it was read.
        while let Some(Record { id, digest, .. }) = self.record(table, key)?
            && missing.as_ref() != Some(&id)
        {
            if let Some(image) = self.image(&id)? {
                return Ok(Some(image.with_digest(digest)));
            }
            missing = Some(id);
        }
        Ok(None)
    }

    pub fn set(&self, table: Table, key: &str, image: &Image) -> Result<()> {
        let record = Record { key: key.into(), id: image.id.clone(), digest: image.digest.clone() };
        let lease = self.lease()?;
        let _lock = self.lock()?;
        ensure!(self.path(IMAGES, &image.id).exists(), "the image {} has been removed", image.id.short());
        lease.replace(&self.record_path(table, key), &serde_json::to_vec(&record)?)
    }

    /// Gives an image a name, which any other image loses.
    pub fn tag(&self, name: &str, image: &Image) -> Result<()> {
        self.set(Table::Names, &Reference::parse_tag(name)?.to_string(), image)
    }

    pub fn named(&self, reference: &Reference) -> Result<Option<Image>> {
        let key = reference.to_string();
        match (self.look_up(Table::Names, &key)?, &reference.version) {
            (None, Version::Digest(_)) => self.look_up(Table::Sources, &key),
            (found, _) => Ok(found),
        }
    }

    /// The image that a build step gave. The key is any text that tells the step and its inputs from all others.
    pub fn cached_step(&self, key: &str) -> Result<Option<Image>> {
        self.look_up(Table::Steps, Digest::of(key.as_bytes()).as_str())
    }

    pub fn cache_step(&self, key: &str, image: &Image) -> Result<()> {
        self.set(Table::Steps, Digest::of(key.as_bytes()).as_str(), image)
    }
}
