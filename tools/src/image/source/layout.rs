//! An OCI image layout: `index.json`, and blobs by their digests.

use super::open_regular;
use crate::image::digest::Digest;
use crate::image::import::{Source, Stream};
use crate::image::manifest::{self, Descriptor, Document, IMAGE_NAME, REF_NAME};
use crate::image::reference::Reference;
use anyhow::{Result, bail, ensure};
use std::io::Read;
use std::path::Path;

pub struct Layout<'a>(pub &'a Path);

impl Layout<'_> {
    pub fn find(&self, name: Option<&str>) -> Result<Descriptor> {
        select(read_index(open_regular(&self.0.join("index.json"))?)?, name)
    }
}

impl Source for Layout<'_> {
    fn open_blob(&self, descriptor: &Descriptor) -> Result<Stream<'_>> {
        Ok(Box::new(open_regular(&self.0.join(blob_path(&descriptor.digest)))?))
    }
}

pub fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

pub fn read_index(file: impl Read) -> Result<Vec<Descriptor>> {
    match Document::parse(&manifest::read_json(file)?)? {
        Document::Index(manifests) => Ok(manifests),
        Document::Manifest { .. } => bail!("its index.json is not an index"),
    }
}

/// The whole name that an entry of `index.json` gives its image. A bare tag is none.
pub fn name_of(descriptor: &Descriptor) -> Option<Reference> {
    let whole = descriptor.annotation(REF_NAME).filter(|name| name.contains([':', '/']));
    Reference::parse_tag(descriptor.annotation(IMAGE_NAME).or(whole)?).ok()
}

/// With no name there must be just one image, perhaps for several platforms.
pub fn select(mut manifests: Vec<Descriptor>, name: Option<&str>) -> Result<Descriptor> {
    let mut tags: Vec<_> = manifests.iter().filter_map(|it| it.annotation(REF_NAME)).collect();
    tags.dedup();
    let tags = format!("{:.300}", tags.join(", "));
    if let Some(name) = name {
        let whole = Reference::parse(name).ok();
        manifests
            .retain(|it| it.annotation(REF_NAME) == Some(name) || whole.is_some() && name_of(it) == whole);
        ensure!(!manifests.is_empty(), "it has no tag {name}, only: {tags}");
    }
    ensure!(!manifests.is_empty(), "it has no image");
    let chosen = manifest::choose(&manifests)?;
    let is_rival = |it: &Descriptor| {
        it.can_run()
            && it.digest != chosen.digest
            && (it.platform.is_none() || it.annotation(REF_NAME) != chosen.annotation(REF_NAME))
    };
    ensure!(
        !manifests.iter().any(is_rival),
        "it has several images, so add one of these after a colon: {tags}"
    );
    Ok(chosen.clone())
}
