//! Brings an image from a source into the store, and verifies all of it.

use super::digest::{Digest, Hashing};
use super::jailed::{self, Job, Running};
use super::layer::BUFFER_SIZE;
use super::layer::compression::{Compression, MAGIC_SIZE};
use super::manifest::{self, Descriptor, Document};
use super::progress::{self, Progress};
use super::reference::Reference;
use super::store::{Image, Origin, Store};
use super::{config, limits, parallel};
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashSet;
use std::io::{ErrorKind, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub type Stream<'a> = Box<dyn Read + 'a>;

/// Where blobs come from. It verifies nothing.
pub trait Source: Sync {
    fn open_blob(&self, descriptor: &Descriptor) -> Result<Stream<'_>>;

    fn open_manifest(&self, descriptor: &Descriptor) -> Result<Stream<'_>> {
        self.open_blob(descriptor)
    }

    /// Where the blobs are, if in a registry.
    fn repository(&self) -> Option<&Reference> {
        None
    }

    /// Whether it has been seen to have this blob. `origins` are those of the stored layer that the blob is said to be.
    fn is_known_to_have(&self, _digest: &Digest, _origins: &[Origin]) -> bool {
        false
    }

    /// Makes every stream fail at once.
    fn cancel(&self) {}
}

/// A layer as its source has it, compressed or not.
pub struct Layer<'a> {
    /// Docker's own archives give none.
    pub digest: Option<&'a Digest>,
    pub size: u64,
    pub open: Box<dyn Fn() -> Result<Stream<'a>> + Sync + 'a>,
}

pub struct Importer<'a> {
    pub store: &'a Store,
    pub progress: &'a Progress,
    /// How much of `limits::expansion` the finished layers have used.
    expanded: AtomicU64,
    /// The layers of the images that have been imported, which several images of an archive may share.
    supplied: Mutex<HashSet<Digest>>,
}

fn read_verified(stream: Result<Stream<'_>>, descriptor: &Descriptor, what: &str) -> Result<Vec<u8>> {
    let bytes = stream.and_then(manifest::read_json);
    bytes
        .and_then(|bytes| descriptor.digest.check(&Digest::of(&bytes)).map(|()| bytes))
        .with_context(|| format!("the {what} {}", descriptor.digest.short()))
}

impl<'a> Importer<'a> {
    pub fn new(store: &'a Store, progress: &'a Progress) -> Self {
        Self { store, progress, expanded: AtomicU64::new(0), supplied: Mutex::default() }
    }

    pub fn import(&self, source: &dyn Source, top: &Descriptor) -> Result<Image> {
        self.import_manifest(source, &read_verified(source.open_manifest(top), top, "manifest")?)
    }

    /// `top` is a manifest, or an index of manifests.
    pub fn import_manifest(&self, source: &dyn Source, top: &[u8]) -> Result<Image> {
        let (config, layers) = Self::descend(source, Document::parse(top)?)?;
        let config = read_verified(source.open_blob(&config), &config, "configuration")?;
        let layers = layers.iter().map(|layer| Layer {
            digest: Some(&layer.digest),
            size: layer.size,
            open: Box::new(move || source.open_blob(layer)),
        });
        self.import_layers(source, &config, layers.collect(), Some(&Digest::of(top)))
    }

    fn descend(source: &dyn Source, mut document: Document) -> Result<(Descriptor, Vec<Descriptor>)> {
        for _ in 0..=limits::INDEX_DEPTH {
            match document {
                Document::Manifest { config, layers } => return Ok((config, layers)),
                Document::Index(manifests) => {
                    let chosen = manifest::choose(&manifests)?;
                    document =
                        Document::parse(&read_verified(source.open_manifest(chosen), chosen, "manifest")?)?;
                }
            }
        }
        bail!("it has more than {} indexes, one inside another", limits::INDEX_DEPTH)
    }

    /// A digest is no secret, so an image gets a stored layer only if its source supplies that layer, or has done so before.
    pub fn import_layers(
        &self,
        source: &dyn Source,
        config: &[u8],
        layers: Vec<Layer<'_>>,
        digest: Option<&Digest>,
    ) -> Result<Image> {
        let diff_ids = config::diff_ids(&config::reduce(config)?)?;
        let counts = (layers.len(), diff_ids.len());
        ensure!(
            counts.0 == counts.1,
            "its manifest has {} layers, and its configuration {}",
            counts.0,
            counts.1
        );
        let mut missing: Vec<(&Digest, Layer<'_>)> = Vec::new();
        let mut supplied = self.supplied.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        for (diff_id, layer) in diff_ids.iter().zip(layers) {
            let is_known = |digest| source.is_known_to_have(digest, &self.store.origins(diff_id));
            let is_had = self.store.hold_layer(diff_id)?
                && (supplied.contains(diff_id) || layer.digest.is_some_and(is_known));
            if !is_had && missing.iter().all(|(other, _)| *other != diff_id) {
                missing.push((diff_id, layer));
            }
        }
        // The largest layer decides when the import ends, so it starts first.
        missing.sort_by_key(|(_, layer)| std::cmp::Reverse(layer.size));
        self.progress.expect(missing.iter().map(|(_, layer)| layer.size));
        let cancel = || source.cancel();
        parallel::for_each(&missing, cancel, |(diff_id, layer), has_failed| {
            let name = layer.digest.unwrap_or(diff_id);
            self.import_layer(source, diff_id, layer, has_failed)
                .with_context(|| format!("the layer {}", name.short()))?;
            self.progress.finish_layer(name, &format!("{} stored", progress::size(layer.size)));
            Ok(())
        })?;
        supplied.extend(diff_ids.iter().cloned());
        self.store.add_image_from(config, digest)
    }

    /// This thread reads, one jailed process decompresses, and another hashes and writes.
    fn import_layer(
        &self,
        source: &dyn Source,
        diff_id: &Digest,
        layer: &Layer<'_>,
        has_failed: &dyn Fn() -> bool,
    ) -> Result<()> {
        ensure!(layer.size <= limits::LAYER_SIZE, "it is larger than {} GiB", limits::LAYER_SIZE >> 30);
        let (format, stream) = detect(self.progress.counting((layer.open)()?.take(layer.size)))?;
        let (tar, mut input) = jailed::pipe()?;
        let new = self.store.start_layer(tar.into())?;
        let mut decompressor = None;
        if let Some(format) = format {
            let expansion = limits::expansion()?.saturating_sub(self.expanded.load(Relaxed));
            let (job, compressed) = start_decompressor(format, expansion, input.as_fd())?;
            (decompressor, input) = (Some(job), compressed);
        }
        // An uncompressed layer is hashed once, in the jail.
        let (size, digest) = if format.is_some() && layer.digest.is_some() {
            let mut stream = Hashing::new(stream);
            (feed(&mut stream, input, has_failed)?, Some(stream.digest()))
        } else {
            (feed(stream, input, has_failed)?, None)
        };
        if let Some(size) = size {
            ensure!(size == layer.size, "it is truncated: it has {size} of {} bytes", layer.size);
            layer.digest.zip(digest).map_or(Ok(()), |(stated, found)| stated.check(&found))?;
        }
        let written = new.finish();
        // When either job fails the other does too, with a broken pipe or a truncated tar.
        match decompressor.map_or(Ok(()), Running::finish) {
            Err(error) if written.is_ok() || !error.to_string().contains(&abi::errno::EPIPE.to_string()) => {
                return Err(error);
            }
            _ => {}
        }
        let written = written?;
        self.expanded.fetch_add(written.summary.size.saturating_sub(layer.size * limits::RATIO), Relaxed);
        ensure!(size.is_some(), "it has bytes after its end");
        layer
            .digest
            .filter(|_| format.is_none())
            .map_or(Ok(()), |stated| stated.check(&written.summary.diff_id))?;
        diff_id
            .check(&written.summary.diff_id)
            .context("it is not the layer that the configuration names")?;
        self.store.publish_layer(written)?;
        let origin = source
            .repository()
            .zip(layer.digest)
            .map(|(at, digest)| Origin::new(at, digest.clone(), layer.size, format));
        origin.map_or(Ok(()), |origin| self.store.add_origin(diff_id, origin))
    }
}

/// Returns the stream whole.
fn detect(mut stream: impl Read) -> Result<(Option<Compression>, impl Read)> {
    let mut start = Vec::new();
    stream.by_ref().take(MAGIC_SIZE).read_to_end(&mut start)?;
    Ok((Compression::detect(&start)?, std::io::Cursor::new(start).chain(stream)))
}

fn start_decompressor(
    format: Compression,
    expansion: u64,
    output: BorrowedFd<'_>,
) -> Result<(Running, PipeWriter)> {
    let (reader, writer) = jailed::pipe()?;
    let job = Job::Decompress { format, expansion };
    Ok((job.start(&[reader.as_fd(), output])?, writer))
}

/// Returns the stream's size, or `None` if the job that reads `sink` has ended first.
fn feed(mut stream: impl Read, mut sink: impl Write, has_failed: &dyn Fn() -> bool) -> Result<Option<u64>> {
    let (mut buffer, mut size) = (vec![0; BUFFER_SIZE], 0);
    loop {
        ensure!(!has_failed(), "another layer has failed");
        let count = match stream.read(&mut buffer) {
            Ok(0) => return Ok(Some(size)),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            outcome => outcome?,
        };
        size += count as u64;
        ensure!(size <= limits::LAYER_SIZE, "it is larger than {} GiB", limits::LAYER_SIZE >> 30);
        match sink.write_all(&buffer[..count]) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(None),
            outcome => outcome?,
        }
    }
}

/// Copies a stream to a file. If it is in gzip or zstd, a jailed process decompresses it, within the limits on layers.
pub fn decompress(stream: impl Read, output: &std::fs::File) -> Result<()> {
    match detect(stream)? {
        (None, stream) => feed(stream, output, &|| false).map(drop),
        (Some(format), stream) => {
            let (job, input) = start_decompressor(format, limits::expansion()?, output.as_fd())?;
            feed(stream, input, &|| false).and_then(|_| job.finish())
        }
    }
}
