//! Templates in the registry, which is the truth for replicas: their catalogs are copies. Every call here blocks.

use super::record::{Built, Record};
use super::source::{self, Source};
use crate::image::{self, Artifact, Digest};
use crate::serve::registry::{Kind, Registry};
use crate::serve::{Error, Result};
use crate::snapshot;

/// The record in an artifact that has the tag of this id.
pub fn read(registry: &Registry, id: &str, artifact: &Artifact) -> Result<Record> {
    let record: Record = registry.read(Kind::Template, artifact)?;
    // These name files of this host.
    let is_plain =
        |id: &str| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let is_sound =
        |built: &Built| built.source.is_of_a_build() && Digest::try_from(built.image.clone()).is_ok();
    match record.id == id && record.builds.iter().all(|it| is_plain(&it.id) && it.result.iter().all(is_sound))
    {
        true => Ok(Record { artifact: Some(artifact.digest()), ..record }),
        false => Err(Error::internal(format!("the registry has a damaged record of the template {id}"))),
    }
}

/// Replaces `old`, and notes the new artifact in `record`. Returns false if another replica has come first.
pub fn write(registry: &Registry, old: Option<&Artifact>, record: &mut Record) -> Result<bool> {
    record.artifact = None;
    let new = (!record.builds.is_empty())
        .then(|| registry.compose(Kind::Template, record, Vec::new()))
        .transpose()?;
    let is_written = registry.swap(Kind::Template, &record.id, old, new.as_ref())?;
    old.filter(|_| is_written).inspect(|old| registry.discard(old, new.as_ref()));
    record.artifact = new.map(|it| it.digest());
    Ok(is_written)
}

pub fn upload(registry: &Registry, build: &str, built: &Built) -> Result<()> {
    let layers = registry.upload(&built.image, built.source.snapshot())?;
    registry.put(
        Kind::Build,
        build,
        &registry.compose(Kind::Build, &serde_json::json!({"id": build}), layers)?,
    )
}

/// A failure leaves an artifact that no template names.
pub fn delete(registry: &Registry, build: &str) {
    registry
        .delete(Kind::Build, build)
        .unwrap_or_else(|error| log::warn!("cannot delete the build {build}: {error}"));
}

/// The name that keeps the image of a build, if it has its own. A client's snapshot with memory keeps its image itself.
fn image_name(build: &str, built: &Built, is_snapshot: bool) -> Option<String> {
    match &built.source {
        _ if !is_snapshot => Some(source::image_name(build)),
        Source::Image(name) => Some(name.clone()),
        Source::Snapshot(_) => None,
    }
}

pub fn is_here(build: &str, built: &Built, is_snapshot: bool) -> Result<bool> {
    let name =
        image_name(build, built, is_snapshot).map(|name| image::Reference::parse(&name)).transpose()?;
    let has_image =
        name.map(|name| image::Store::open()?.named(&name)).transpose()?.is_none_or(|it| it.is_some());
    let snapshots = snapshot::Store::open()?;
    Ok(has_image && built.source.snapshot().is_none_or(|name| snapshots.has(name)))
}

/// It does nothing if the build has just been deleted.
pub fn download(registry: &Registry, build: &str, built: &Built, is_snapshot: bool) -> Result<()> {
    let Some(artifact) = registry.get(Kind::Build, build)? else { return Ok(()) };
    let image = registry.download(&artifact, built.source.snapshot())?;
    Ok(image_name(build, built, is_snapshot)
        .iter()
        .try_for_each(|name| image::Store::open()?.tag(name, &image))?)
}
