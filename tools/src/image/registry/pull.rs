//! Downloads an image, from the registry's mirrors first.

use super::http::{Request, Response};
use super::repository::Repository;
use super::settings;
use super::url::Url;
use crate::failure::Failure;
use crate::image::digest::Digest;
use crate::image::import::{Importer, Source, Stream};
use crate::image::manifest::{self, Descriptor};
use crate::image::reference::{Reference, Version};
use crate::image::store::{Image, Origin, Table};
use anyhow::{Context, Result, anyhow};
use std::io::{self, Read};
use ureq::http::{Method, header};

const CONTENT_DIGEST: header::HeaderName = header::HeaderName::from_static("docker-content-digest");
const MANIFEST_TYPES: [&str; 4] = [
    manifest::INDEX,
    manifest::MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

/// No other thread may be running.
pub fn pull(importer: &Importer<'_>, reference: &Reference) -> Result<Image> {
    importer.progress.say(format!("pulling {reference}"));
    let from_mirror = |mirror: &Url| {
        let outcome = pull_from(importer, reference, Some(mirror));
        outcome.map_err(|error| log::warn!("the mirror {mirror} failed: {}", Failure::from(error))).ok()
    };
    let image = settings::mirrors(&reference.host)?.iter().find_map(from_mirror);
    let image = image.map_or_else(|| pull_from(importer, reference, None), Ok)?;
    importer.store.set(Table::Names, &reference.to_string(), &image)?;
    Ok(image)
}

fn pull_from(importer: &Importer<'_>, reference: &Reference, mirror: Option<&Url>) -> Result<Image> {
    let repository = &Repository::open(reference, mirror, "pull", importer.progress)?;
    let source = Remote { repository, reference, may_cancel: true };
    // Docker Hub counts each GET of a manifest against a user's limit, and no HEAD.
    if let Some(image) = importer.store.named(reference)?
        && source
            .request_manifest(Method::HEAD, reference.version.as_str())?
            .headers(CONTENT_DIGEST)
            .eq([image.digest.as_str()])
    {
        return Ok(image);
    }
    let top = manifest::read_json(source.manifest(reference.version.as_str())?)?;
    if let Version::Digest(digest) = &reference.version {
        digest.check(&Digest::of(&top)).context("the manifest")?;
    }
    let key = reference.at(Digest::of(&top)).to_string();
    if let Some(image) = importer.store.look_up(Table::Sources, &key)? {
        return Ok(image);
    }
    let image = importer.import_manifest(&source, &top)?;
    importer.store.set(Table::Sources, &key, &image).map(|()| image)
}

pub struct Remote<'a> {
    pub repository: &'a Repository<'a>,
    pub reference: &'a Reference,
    /// Nothing else uses the repository.
    pub may_cancel: bool,
}

impl Remote<'_> {
    pub fn request_manifest(&self, method: Method, version: &str) -> Result<Response> {
        let request = Request::new(method, self.repository.url(&format!("manifests/{version}"))?);
        self.repository.send(&request.header(header::ACCEPT, MANIFEST_TYPES.join(", ")))
    }

    fn manifest(&self, version: &str) -> Result<Stream<'_>> {
        Ok(Box::new(self.request_manifest(Method::GET, version)?.success()?.into_reader()))
    }
}

impl Source for Remote<'_> {
    fn open_manifest(&self, descriptor: &Descriptor) -> Result<Stream<'_>> {
        self.manifest(descriptor.digest.as_str())
    }

    /// A descriptor's `urls` are never followed.
    fn open_blob(&self, descriptor: &Descriptor) -> Result<Stream<'_>> {
        let (repository, size) = (self.repository, descriptor.size);
        let url = repository.url(&format!("blobs/{}", descriptor.digest))?;
        let body = request_from(repository, &url, 0)?;
        Ok(Box::new(Download { repository, url, size, offset: 0, body }))
    }

    fn repository(&self) -> Option<&Reference> {
        Some(self.reference)
    }

    /// Only a registry that has had the blob is believed when it says that another of its repositories has it.
    fn is_known_to_have(&self, digest: &Digest, origins: &[Origin]) -> bool {
        let here = || origins.iter().filter(|it| it.host == self.reference.host && it.digest == *digest);
        here().any(|it| it.repository == self.reference.repository)
            || here().next().is_some() && self.repository.has_blob(digest).unwrap_or(false)
    }

    fn cancel(&self) {
        if self.may_cancel {
            self.repository.http.cancel();
        }
    }
}

/// A blob, which is asked for again from where a connection broke.
struct Download<'a> {
    repository: &'a Repository<'a>,
    url: Url,
    size: u64,
    offset: u64,
    body: Stream<'static>,
}

fn request_from(repository: &Repository<'_>, url: &Url, offset: u64) -> Result<Stream<'static>> {
    let mut request = Request::new(Method::GET, url.clone());
    if offset > 0 {
        request = request.header(header::RANGE, format!("bytes={offset}-"));
    }
    let response = repository.send(&request)?.success()?;
    let start_of = |range: &str| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok();
    let start = if response.status() == 206 {
        response.headers(header::CONTENT_RANGE).find_map(start_of)
    } else {
        Some(0)
    };
    let surplus =
        start.and_then(|start| offset.checked_sub(start)).context("the registry sent another range")?;
    let mut body = response.into_reader();
    // If this breaks off too, the body is empty, and the next read counts as a failed attempt.
    let skipped = io::copy(&mut body.by_ref().take(surplus), &mut io::sink());
    Ok(if skipped.is_ok_and(|count| count == surplus) { Box::new(body) } else { Box::new(io::empty()) })
}

impl Download<'_> {
    fn read_some(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let cause = match self.body.read(buffer) {
                Ok(0) => anyhow!("it is truncated"),
                Ok(count) => return Ok(count),
                Err(error) => anyhow!("it is truncated: {error}"),
            };
            let error = cause.context(format!("after {} of {} bytes", self.offset, self.size));
            self.repository.http.wait(attempt, None, error)?;
            self.body = request_from(self.repository, &self.url, self.offset)?;
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = (self.size - self.offset).min(buffer.len() as u64) as usize;
        if room == 0 {
            return Ok(0);
        }
        let count =
            self.read_some(&mut buffer[..room]).map_err(|error| io::Error::other(Failure::from(error)))?;
        self.offset += count as u64;
        Ok(count)
    }
}
