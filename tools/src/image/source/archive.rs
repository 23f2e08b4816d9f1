//! A tar of images: Docker's, with a `manifest.json`, or an OCI layout.

use super::layout;
use crate::image::digest::Digest;
use crate::image::import::{self, Importer, Layer, Source, Stream};
use crate::image::jailed::Job;
use crate::image::layer::compression::{Compression, MAGIC_SIZE};
use crate::image::layer::members::{self, Members};
use crate::image::manifest::{self, Descriptor};
use crate::image::reference::Reference;
use crate::image::store::{Image, Store};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::fs::{File, Metadata};
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

pub struct Archive {
    file: File,
    members: Members,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

struct Member<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Member<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|count| self.offset += *count as u64)
    }
}

/// A key that is another once the file has changed. A file that has just been written has none, since it could change again
/// within the same tick of the file system's clock.
pub fn identity(file: &Metadata) -> Option<String> {
    let tick = if file.ctime_nsec() == 0 { Duration::from_secs(2) } else { Duration::from_millis(20) };
    let changed =
        SystemTime::UNIX_EPOCH + Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec() as u32);
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    (file.is_file() && changed.elapsed().ok()? > tick)
        .then(|| format!("archive {} {} {} {times:?}", file.dev(), file.ino(), file.size()))
}

impl DockerImage {
    fn names(&self) -> Result<Vec<Reference>> {
        self.repo_tags.iter().flatten().map(|name| Reference::parse_tag(name)).collect()
    }
}

impl Archive {
    /// A pipe or a compressed file is first copied into the store, since members are read in any order.
    pub fn open(mut file: File, store: &Store) -> Result<Self> {
        let mut start = [0; MAGIC_SIZE as usize];
        let is_seekable = file.metadata()?.is_file() && file.stream_position()? == 0;
        if !is_seekable || file.read_at(&mut start, 0).is_ok() && Compression::detect(&start)?.is_some() {
            let copy = store.lease()?.new_file()?;
            import::decompress(&file, &copy)?;
            file = copy;
        }
        Ok(Self { members: Job::List.start(&[file.as_fd()])?.finish()?, file })
    }

    fn place(&self, path: &str) -> Result<(u64, u64)> {
        self.members
            .get(&members::normal(path))
            .copied()
            .with_context(|| format!("the archive has no {path:.200}"))
    }

    fn member(&self, path: &str) -> Result<Stream<'_>> {
        let (offset, size) = self.place(path)?;
        Ok(Box::new(Member { file: &self.file, offset }.take(size)))
    }

    /// An archive with both lists is read as Docker's, whose list has only the platforms that the archive holds.
    fn docker_images(&self) -> Result<Option<Vec<DockerImage>>> {
        match self.member("manifest.json") {
            Ok(list) => manifest::parse_json(&manifest::read_json(list)?, "manifest.json").map(Some),
            Err(_) if self.members.contains_key("index.json") => Ok(None),
            Err(_) => bail!("it is not an archive of images: it has no manifest.json and no index.json"),
        }
    }

    fn import_docker_image(&self, importer: &Importer<'_>, image: &DockerImage) -> Result<Image> {
        let config = manifest::read_json(self.member(&image.config)?)?;
        let stated = image.config.rsplit('/').next().unwrap_or_default();
        let stated = stated.trim_start_matches("sha256:").trim_end_matches(".json");
        if let Ok(stated) = Digest::from_hex(stated) {
            stated.check(&Digest::of(&config)).context("the configuration")?;
        }
        let layers = image.layers.iter().flatten().map(|path| {
            Ok(Layer { digest: None, size: self.place(path)?.1, open: Box::new(move || self.member(path)) })
        });
        importer.import_layers(self, &config, layers.collect::<Result<_>>()?, None)
    }

    /// The image with this name, or else the only one.
    pub fn import_one(&self, importer: &Importer<'_>, name: Option<&str>) -> Result<Image> {
        let Some(mut images) = self.docker_images()? else {
            return importer
                .import(self, &layout::select(layout::read_index(self.member("index.json")?)?, name)?);
        };
        let names: Vec<_> = images.iter().flat_map(|image| image.repo_tags.clone()).flatten().collect();
        let names = format!("{:.300}", names.join(", "));
        if let Some(name) = name {
            let wanted = Reference::parse(name)?;
            images.retain(|image| image.names().is_ok_and(|names| names.contains(&wanted)));
            ensure!(!images.is_empty(), "it has no image {name}, only: {names}");
        }
        match &images[..] {
            [] => bail!("it has no image"),
            [image] => self.import_docker_image(importer, image),
            _ => bail!("it has several images, so add one of these after a colon: {names}"),
        }
    }

    /// Calls `imported` for each image, with the names that the archive gives it.
    pub fn import_all(
        &self,
        importer: &Importer<'_>,
        mut imported: impl FnMut(Image, Vec<Reference>) -> Result<()>,
    ) -> Result<()> {
        if let Some(images) = self.docker_images()? {
            ensure!(!images.is_empty(), "it has no image");
            return images.iter().try_for_each(|image| {
                let names = image.names()?;
                imported(self.import_docker_image(importer, image)?, names)
            });
        }
        let manifests = layout::read_index(self.member("index.json")?)?;
        ensure!(!manifests.is_empty(), "it has no image");
        manifest::choose(&manifests)?;
        manifests
            .iter()
            .filter(|it| it.can_run())
            .try_for_each(|it| imported(importer.import(self, it)?, Vec::from_iter(layout::name_of(it))))
    }
}

impl Source for Archive {
    fn open_blob(&self, descriptor: &Descriptor) -> Result<Stream<'_>> {
        self.member(&layout::blob_path(&descriptor.digest))
    }
}
