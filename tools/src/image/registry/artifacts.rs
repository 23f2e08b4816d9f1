//! A repository of OCI artifacts, for a program that has threads and runs for long.
//!
//! An artifact can carry an image among its layers, so the registry keeps the image for just as long as the artifact.

use super::http::{Body, Request};
use super::pull::Remote;
use super::push::{self, Pusher};
use super::repository::Repository;
use crate::image::digest::{Digest, Hashing};
use crate::image::import::{Importer, Source};
use crate::image::layer::BUFFER_SIZE;
use crate::image::manifest::{self, Descriptor};
use crate::image::progress::Progress;
use crate::image::reference::Reference;
use crate::image::store::{Image, Store};
use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::Deserialize;
use std::collections::BTreeSet;
use std::io::{self, BufWriter, Read, Write};
use std::sync::LazyLock;
use ureq::http::{Method, header};

/// Some two million tags.
const MAX_TAG_LISTS: u64 = 64 << 20;

static NO_PROGRESS: LazyLock<Progress> = LazyLock::new(|| Progress::new(false));

pub struct Artifacts {
    reference: Reference,
    repository: Repository<'static>,
    /// Held to compress and send a layer, which other threads may be about to send too.
    sending: Mutex<()>,
}

#[derive(Deserialize)]
pub struct Artifact {
    pub config: Descriptor,
    #[serde(default)]
    pub layers: Vec<Descriptor>,
    #[serde(skip)]
    pub manifest: String,
}

impl Artifact {
    pub fn new(config: Descriptor, mut layers: Vec<Descriptor>) -> Self {
        // Some registries refuse a manifest that has no layer.
        layers.extend(layers.is_empty().then(|| config.clone()));
        let manifest = String::from_utf8_lossy(&manifest::write(&config, &layers)).into();
        Self { config, layers, manifest }
    }

    pub fn digest(&self) -> Digest {
        Digest::of(self.manifest.as_bytes())
    }

    pub fn layer(&self, media_type: &str) -> Option<&Descriptor> {
        self.layers.iter().find(|layer| layer.media_type == media_type)
    }
}

/// A blob whose last read fails if it has another digest.
struct Verified<'a, R>(Hashing<R>, &'a Digest);

impl<R: Read> Read for Verified<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => self.1.check(&self.0.digest()).map(|()| 0).map_err(io::Error::other),
            count => Ok(count),
        }
    }
}

impl Artifacts {
    /// It reads the user's login, so no other thread may be running.
    pub fn open(name: &str) -> Result<Self> {
        let has_version = name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
        let reference = Reference::parse(name)?;
        ensure!(
            !has_version && name.starts_with(&format!("{}/", reference.host)),
            "expected HOST[:PORT]/REPOSITORY"
        );
        let repository = Repository::open(&reference, None, "pull,push,delete", &NO_PROGRESS)?;
        Ok(Self { reference, repository, sending: Mutex::default() })
    }

    fn remote(&self) -> Remote<'_> {
        Remote { repository: &self.repository, reference: &self.reference, may_cancel: false }
    }

    pub fn get(&self, tag: &str) -> Result<Option<Artifact>> {
        let response = self.remote().request_manifest(Method::GET, tag)?;
        if response.status() == 404 {
            return Ok(None);
        }
        let manifest = String::from_utf8(manifest::read_json(response.success()?.into_reader())?)?;
        let parsed: Artifact = manifest::parse_json(manifest.as_bytes(), "manifest")?;
        Ok(Some(Artifact { manifest, ..parsed }))
    }

    pub fn put(&self, tag: &str, manifest: &str) -> Result<()> {
        let request = Request::new(Method::PUT, self.repository.url(&format!("manifests/{tag}"))?);
        self.repository
            .send(&request.body(manifest::MANIFEST, Body::Bytes(manifest.as_bytes())))?
            .success()
            .map(drop)
    }

    /// Deletes a manifest with its tags. Returns false if there is none.
    pub fn delete(&self, digest: &Digest) -> Result<bool> {
        self.delete_at(&format!("manifests/{digest}"))
    }

    pub fn delete_blob(&self, digest: &Digest) -> Result<bool> {
        self.delete_at(&format!("blobs/{digest}"))
    }

    fn delete_at(&self, path: &str) -> Result<bool> {
        let response = self.repository.send(&Request::new(Method::DELETE, self.repository.url(path)?))?;
        if response.status() == 404 { Ok(false) } else { response.success().map(|_| true) }
    }

    pub fn tags(&self) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Page {
            tags: Option<Vec<String>>,
        }
        let (mut tags, mut next, mut left) =
            (BTreeSet::new(), Some(self.repository.url("tags/list")?), MAX_TAG_LISTS);
        while let Some(url) = next {
            let response = self.repository.send(&Request::new(Method::GET, url))?;
            // A repository begins with its first push.
            if response.status() == 404 {
                break;
            }
            let link =
                response.headers(header::LINK).find_map(|it| Some(it.strip_prefix('<')?.split_once('>')?.0));
            next = link.map(|link| response.url.join(link)).transpose()?;
            let mut bytes = Vec::new();
            left -= response.success()?.into_reader().take(left).read_to_end(&mut bytes)? as u64;
            ensure!(left > 0, "the repository has too many tags");
            tags.extend(manifest::parse_json::<Page>(&bytes, "list of tags")?.tags.into_iter().flatten());
        }
        Ok(tags)
    }

    pub fn add_bytes(&self, media_type: &str, bytes: &[u8]) -> Result<Descriptor> {
        let descriptor = Descriptor::of(media_type, bytes);
        push::upload(&self.repository, &descriptor.digest, Body::Bytes(bytes)).map(|_| descriptor)
    }

    /// The blob is written to a file of the store first, since its digest goes ahead of it.
    pub fn add_stream(
        &self,
        store: &Store,
        media_type: &str,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Descriptor> {
        let file = store.lease()?.new_file()?;
        let mut output = Hashing::new(BufWriter::with_capacity(BUFFER_SIZE, &file));
        write(&mut output)?;
        output.flush()?;
        let descriptor = Descriptor::new(media_type, output.digest(), output.size);
        push::upload(&self.repository, &descriptor.digest, Body::File(&file)).map(|_| descriptor)
    }

    /// Gives the layers by which an artifact carries the image: its configuration, and then its own layers.
    pub fn add_image(&self, store: &Store, image: &Image) -> Result<Vec<Descriptor>> {
        let pusher = Pusher { store, reference: &self.reference, repository: &self.repository };
        let mut layers = vec![self.add_bytes(manifest::CONFIG, &image.raw_config()?)?];
        for diff_id in image.layers() {
            let (origin, _) = match pusher.find_layer(diff_id)? {
                Some(found) => found,
                None => {
                    let _sending = self.sending.lock();
                    let sent = pusher.push_layer(diff_id)?;
                    store.add_origin(diff_id, sent.0.clone()).map(|()| sent)?
                }
            };
            layers.push(push::describe(&origin));
        }
        Ok(layers)
    }

    /// A blob that has at most the size of a manifest.
    pub fn read_bytes(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.read_stream(descriptor, |blob| manifest::read_json(blob))
    }

    /// `read` must read to the end, where a wrong digest shows.
    pub fn read_stream<T>(
        &self,
        descriptor: &Descriptor,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        read(&mut Verified(Hashing::new(self.remote().open_blob(descriptor)?), &descriptor.digest))
    }

    /// Brings the image that an artifact carries into the store, unless it is there.
    pub fn read_image(&self, store: &Store, artifact: &Artifact) -> Result<Image> {
        let config = artifact.layer(manifest::CONFIG).context("the artifact has no image")?;
        if let Some(image) = store.image(&config.digest)? {
            return Ok(image);
        }
        let layers = artifact.layers.iter().filter(|layer| layer.media_type.starts_with(manifest::LAYER));
        let manifest = manifest::write(config, &Vec::from_iter(layers.cloned()));
        Importer::new(store, &NO_PROGRESS).import_manifest(&self.remote(), &manifest)
    }
}
