//! Uploads an image. A layer that the registry has already, in any repository that is known, is not sent again.

use super::http::{Body, Request};
use super::repository::Repository;
use super::url::Url;
use crate::image::digest::{Digest, Hashing};
use crate::image::layer::BUFFER_SIZE;
use crate::image::layer::compression::Compression;
use crate::image::manifest::{self, Descriptor};
use crate::image::parallel;
use crate::image::progress::{self, Progress};
use crate::image::reference::{Reference, Version};
use crate::image::store::{Image, Origin, Store, Table};
use anyhow::{Context, Result, ensure};
use std::io::{BufWriter, Write};
use std::sync::OnceLock;
use ureq::http::Method;

pub struct Pusher<'a> {
    pub store: &'a Store,
    pub reference: &'a Reference,
    pub repository: &'a Repository<'a>,
}

/// Returns the digest of the manifest. No other thread may be running.
pub fn push(store: &Store, image: &Image, reference: &Reference, progress: &Progress) -> Result<Digest> {
    ensure!(matches!(reference.version, Version::Tag(_)), "a push needs a tag, not a digest");
    progress.say(format!("pushing {reference}"));
    let repository = &Repository::open(reference, None, "pull,push", progress)?;
    let pusher = Pusher { store, reference, repository };
    // The configuration goes first, so that a refusal comes before any layer is compressed.
    let config = image.raw_config()?;
    let descriptor = Descriptor::of(manifest::CONFIG, &config);
    upload(repository, &descriptor.digest, Body::Bytes(&config))?;

    let mut distinct: Vec<(&Digest, OnceLock<Descriptor>)> = Vec::new();
    for diff_id in image.layers() {
        if distinct.iter().all(|(other, _)| *other != diff_id) {
            distinct.push((diff_id, OnceLock::new()));
        }
    }
    progress.expect(distinct.iter().map(|(diff_id, _)| store.tar_size(diff_id).unwrap_or(0)));
    let cancel = || pusher.repository.http.cancel();
    parallel::for_each(&distinct, cancel, |(diff_id, pushed), _| {
        let (origin, how) =
            pusher.push_layer(diff_id).with_context(|| format!("the layer {}", diff_id.short()))?;
        progress.advance(store.tar_size(diff_id)?);
        progress.finish_layer(&origin.digest, &how);
        pushed.get_or_init(|| describe(&origin));
        store.add_origin(diff_id, origin)
    })?;
    let pushed = |diff_id| distinct.iter().find(|(other, _)| *other == diff_id)?.1.get().cloned();
    let bytes = manifest::write(&descriptor, &image.layers().iter().filter_map(pushed).collect::<Vec<_>>());
    let url = pusher.repository.url(&format!("manifests/{}", reference.version.as_str()))?;
    pusher
        .repository
        .send(&Request::new(Method::PUT, url).body(manifest::MANIFEST, Body::Bytes(&bytes)))?
        .success()?;
    let digest = Digest::of(&bytes);
    store.set(
        Table::Sources,
        &reference.at(digest.clone()).to_string(),
        &store.image(&image.id)?.context("the image has gone")?.with_digest(digest.clone()),
    )?;
    Ok(digest)
}

pub fn describe(origin: &Origin) -> Descriptor {
    let suffix = origin.compression.map_or("", |it| if it == Compression::Gzip { "+gzip" } else { "+zstd" });
    Descriptor::new(&format!("{}{suffix}", manifest::LAYER), origin.digest.clone(), origin.size)
}

impl Pusher<'_> {
    /// A layer that need not be sent, with how it got there.
    pub fn find_layer(&self, diff_id: &Digest) -> Result<Option<(Origin, String)>> {
        let here = |it: Origin| Origin::new(self.reference, it.digest, it.size, it.compression);
        for origin in self.store.origins(diff_id) {
            if self.repository.has_blob(&origin.digest)? {
                return Ok(Some((here(origin), "already there".into())));
            } else if origin.host == self.reference.host && self.mount(&origin) {
                let how = format!("mounted from {}", origin.repository);
                return Ok(Some((here(origin), how)));
            }
        }
        Ok(None)
    }

    /// Also says how the layer got there.
    pub fn push_layer(&self, diff_id: &Digest) -> Result<(Origin, String)> {
        if let Some(found) = self.find_layer(diff_id)? {
            return Ok(found);
        }
        let file = self.store.lease()?.new_file()?;
        let output = Hashing::new(BufWriter::with_capacity(BUFFER_SIZE, &file));
        let mut encoder = flate2::write::GzEncoder::new(output, flate2::Compression::default());
        self.store.write_tar(diff_id, &mut encoder)?;
        let mut output = encoder.finish()?;
        output.flush()?;
        let origin = Origin::new(self.reference, output.digest(), output.size, Some(Compression::Gzip));
        let was_sent = upload(self.repository, &origin.digest, Body::File(&file))?;
        Ok((
            origin,
            if was_sent { format!("{} sent", progress::size(output.size)) } else { "already there".into() },
        ))
    }

    /// A failure only means that the layer is sent.
    fn mount(&self, Origin { digest, repository, .. }: &Origin) -> bool {
        let url = self.repository.url("blobs/uploads/");
        let url = url.and_then(|url| url.with_query(&[("mount", digest.as_str()), ("from", repository)]));
        let scope = format!("repository:{repository}:pull");
        url.and_then(|url| self.repository.send_with_scope(&post(url), Some(scope)))
            .is_ok_and(|response| response.status() == 201)
    }
}

fn post(url: Url) -> Request<'static> {
    Request::new(Method::POST, url).body("application/octet-stream", Body::Bytes(&[]))
}

/// Returns false if the registry has the blob already.
pub fn upload(repository: &Repository<'_>, digest: &Digest, body: Body<'_>) -> Result<bool> {
    if repository.has_blob(digest)? {
        return Ok(false);
    }
    let mut attempt = 0;
    loop {
        attempt += 1;
        let session = repository.send(&post(repository.url("blobs/uploads/")?))?.success()?;
        let url = session.location()?.with_query(&[("digest", digest.as_str())])?;
        let response =
            repository.send(&Request::new(Method::PUT, url).body("application/octet-stream", body))?;
        // This is how a registry answers when an upload that broke off is sent to the same session again.
        if !matches!(response.status(), 404 | 416) {
            return response.success().map(|_| true);
        }
        repository.http.wait(attempt, None, response.into_error())?;
    }
}
