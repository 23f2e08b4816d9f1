//! Adding images to the store, and opening and listing them.

use super::records::{Record, Table};
use super::{IMAGES, INDEXES, LAYERS, Store, create, if_present, open_stored, sync_directory, write_synced};
use crate::image::digest::{Digest, is_hex};
use crate::image::jailed::Job;
use crate::image::manifest::{self, Descriptor};
use crate::image::{config, limits};
use anyhow::{Context, Result, bail, ensure};
use oci_spec::image::ImageConfiguration;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// An image in the store. Nothing removes it while this lives, here or in a fork.
pub struct Image {
    /// The digest of its configuration.
    pub id: Digest,
    /// The digest of the manifest, or the index of manifests, that it came with. An image that came with none has that of
    /// the manifest which `save` writes.
    pub digest: Digest,
    summary: Summary,
    root: PathBuf,
    _lock: File,
}

/// All that a run reads.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    digest: Digest,
    pub index: Digest,
    pub layers: Vec<Digest>,
    config: ImageConfiguration,
}

pub struct Listed {
    pub id: Digest,
    pub names: Vec<Record>,
    pub is_build_step: bool,
    pub created: Option<String>,
    /// What its index and layers take on disk, shared or not.
    pub size: u64,
}

impl Image {
    /// The configuration without its history, its labels and Docker's own fields. `raw_config` has everything.
    pub fn config(&self) -> &ImageConfiguration {
        &self.summary.config
    }

    /// The JSON of which `id` is the digest.
    pub fn raw_config(&self) -> Result<Vec<u8>> {
        let bytes = manifest::read_json(open_stored(
            &self.root.join(IMAGES).join(self.id.hex()).join("config.json"),
        )?)?;
        self.id.check(&Digest::of(&bytes)).context("the stored configuration is damaged")?;
        Ok(bytes)
    }

    /// The diff_ids, lowest first.
    pub fn layers(&self) -> &[Digest] {
        &self.summary.layers
    }

    /// The index and each layer's blob, read-only. The blob at `n` is the index's device `n + 1`.
    pub fn open_files(&self) -> Result<(OwnedFd, Vec<OwnedFd>)> {
        let open = |path: PathBuf| open_stored(&path).map(OwnedFd::from);
        let blobs = self.layers().iter().map(|id| open(self.root.join(LAYERS).join(id.hex()).join("blob")));
        Ok((open(self.root.join(INDEXES).join(self.summary.index.hex()))?, blobs.collect::<Result<_>>()?))
    }

    pub fn with_digest(self, digest: Digest) -> Self {
        Self { digest, ..self }
    }
}

impl Store {
    pub(super) fn summary(&self, id: &Digest) -> Result<Option<Summary>> {
        let path = self.path(IMAGES, id).join("summary.json");
        let summary = if_present(fs::read(&path))?.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        summary.with_context(|| format!("the stored image {} is damaged: remove it", id.short()))
    }

    pub fn image(&self, id: &Digest) -> Result<Option<Image>> {
        let path = self.path(IMAGES, id).join("lock");
        while let Some(lock) = if_present(File::open(&path))? {
            lock.lock_shared()?;
            // The image may have been removed, and even added again, before the lock was had.
            if if_present(fs::metadata(&path))?.map(|it| it.ino()) == Some(lock.metadata()?.ino()) {
                let summary =
                    self.summary(id)?.context("a stored image has lost its summary.json: remove it")?;
                let (id, digest, root) = (id.clone(), summary.digest.clone(), self.root.clone());
                return Ok(Some(Image { id, digest, summary, root, _lock: lock }));
            }
        }
        Ok(None)
    }

    /// Keeps the image for as long as this `Store`'s lease lasts.
    pub fn hold_image(&self, image: &Image) -> Result<()> {
        self.hold(IMAGES, &image.id).map(drop)
    }

    /// The id that `text` is, or is the start of.
    pub fn complete_id(&self, text: &str) -> Result<Option<Digest>> {
        let start = text.strip_prefix("sha256:").unwrap_or(text);
        if start.len() < 4 || !is_hex(start) {
            return Ok(None);
        } else if let Ok(id) = Digest::from_hex(start) {
            return Ok(self.path(IMAGES, &id).exists().then_some(id));
        }
        let mut ids = self.digests(IMAGES)?.into_iter().filter(|id| id.hex().starts_with(start));
        match (ids.next(), ids.next()) {
            (_, Some(_)) => bail!("more than one image has an id that starts with {start}"),
            (id, None) => Ok(id),
        }
    }

    /// Stores a configuration, in JSON, whose `rootfs.diff_ids` name stored layers.
    pub fn add_image(&self, config: &[u8]) -> Result<Image> {
        self.add_image_from(config, None)
    }

    /// `digest` is that of the manifest which the image came with.
    pub fn add_image_from(&self, raw: &[u8], digest: Option<&Digest>) -> Result<Image> {
        let most = limits::JSON_SIZE;
        ensure!(raw.len() as u64 <= most, "the configuration is larger than {} MiB", most >> 20);
        let (id, config) = (Digest::of(raw), config::reduce(raw)?);
        let layers = config::diff_ids(&config)?;
        if !self.hold(IMAGES, &id)? {
            for layer in &layers {
                ensure!(self.hold_layer(layer)?, "the layer {layer} is not in the store");
            }
            let index = self.add_index(&layers)?;
            let digest =
                digest.cloned().map_or_else(|| self.manifest(raw, &layers).map(|it| Digest::of(&it)), Ok)?;
            let directory = self.lease()?.new_directory()?;
            let summary = serde_json::to_vec(&Summary { digest, index, layers, config })?;
            write_synced(&directory.path().join("config.json"), raw)?;
            write_synced(&directory.path().join("summary.json"), &summary)?;
            File::create(directory.path().join("lock"))?;
            self.publish(directory.path(), IMAGES, &id)?;
        }
        let image = self.image(&id)?.context("the stored image has lost its lock file: remove it")?;
        Ok(if let Some(digest) = digest { image.with_digest(digest.clone()) } else { image })
    }

    fn add_index(&self, layers: &[Digest]) -> Result<Digest> {
        let chain_id = config::chain_id(layers);
        if !self.hold(INDEXES, &chain_id)? {
            let directory = self.lease()?.new_directory()?;
            let path = directory.path().join("index");
            let mut files = vec![create(&path)?];
            for layer in layers {
                files.push(self.open_layer(layer, "headers")?);
            }
            Job::Index.start(&files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?.finish::<()>()?;
            files[0].sync_all()?;
            fs::rename(path, self.path(INDEXES, &chain_id))?;
            sync_directory(&self.root.join(INDEXES))?;
        }
        Ok(chain_id)
    }

    /// The manifest of an image with its layers uncompressed.
    pub fn manifest(&self, config: &[u8], layers: &[Digest]) -> Result<Vec<u8>> {
        let describe = |id: &Digest| Ok(Descriptor::new(manifest::LAYER, id.clone(), self.tar_size(id)?));
        let layers: Vec<_> = layers.iter().map(describe).collect::<Result<_>>()?;
        Ok(manifest::write(&Descriptor::of(manifest::CONFIG, config), &layers))
    }

    /// Newest first. A damaged image is listed all the same, so that it can be removed.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let (mut names, steps) = (self.records(Table::Names)?, self.records(Table::Steps)?);
        names.sort_by(|a, b| a.key.cmp(&b.key));
        let describe = |id: Digest| {
            let summary = self.summary(&id).map_err(|error| log::warn!("{error}")).ok().flatten();
            Listed {
                names: names.iter().filter(|name| name.id == id).cloned().collect(),
                is_build_step: steps.iter().any(|step| step.id == id),
                size: summary.as_ref().map_or(0, |summary| self.size(summary)),
                created: summary.and_then(|summary| summary.config.created().clone()),
                id,
            }
        };
        let mut images: Vec<_> = self.digests(IMAGES)?.into_iter().map(describe).collect();
        images.sort_by(|a, b| (&b.created, a.id.hex()).cmp(&(&a.created, b.id.hex())));
        Ok(images)
    }

    fn size(&self, Summary { index, layers, .. }: &Summary) -> u64 {
        let layers: std::collections::HashSet<_> = layers.iter().collect();
        let paths = layers.into_iter().map(|id| self.path(LAYERS, id)).chain([self.path(INDEXES, index)]);
        paths.map(|path| disk_usage(&path)).sum()
    }
}

/// Of a file, or of the files in a directory.
pub(super) fn disk_usage(path: &std::path::Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_usage(&entry.path())).sum(),
        Err(_) => fs::symlink_metadata(path).map_or(0, |it| it.blocks() * 512),
    }
}
