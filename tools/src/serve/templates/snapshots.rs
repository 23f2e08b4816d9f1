//! The snapshots that clients ask for. Each is a build of a template, which need not have a name.

use super::names::{self, DEFAULT_TAG};
use super::record::{Build, Built};
use super::{Source, Templates};
use crate::serve::{Defaults, Result};

pub struct NewSnapshot {
    /// It has been saved, or made into an image. The templates own it from now on, even if adding it fails.
    pub source: Source,
    /// The id of the image that `source` is, or that it has below it.
    pub image: String,
    /// The client's name for it, not yet checked.
    pub name: Option<String>,
    pub sandbox_id: String,
    pub defaults: Defaults,
    pub cpu_count: Option<u32>,
    pub memory_mb: Option<u64>,
}

pub struct SnapshotInfo {
    /// It serves as a `templateID`.
    pub id: String,
    pub names: Vec<String>,
}

impl SnapshotInfo {
    fn new(id: &str, name: Option<&str>, tag: &str) -> Self {
        let names = Vec::from_iter(name.map(|name| format!("{name}:{tag}")));
        Self { id: format!("{}:{tag}", name.unwrap_or(id)), names }
    }
}

impl Templates {
    /// It replaces one that has the same name and tag. It blocks.
    pub fn add_snapshot(&self, snapshot: NewSnapshot) -> Result<SnapshotInfo> {
        let source = snapshot.source.clone();
        self.record_snapshot(snapshot).inspect_err(|_| source.remove())
    }

    fn record_snapshot(&self, snapshot: NewSnapshot) -> Result<SnapshotInfo> {
        let NewSnapshot { source, image, name, sandbox_id, defaults, cpu_count, memory_mb } = snapshot;
        let (name, tags) = name.map(|name| self.names_for_build(&name, &[])).transpose()?.unzip();
        let tag = tags.into_iter().flatten().next().unwrap_or(DEFAULT_TAG.into());
        let build =
            Build { sandbox_id: Some(sandbox_id), ..Build::new(vec![tag.clone()], cpu_count, memory_mb) };
        let id =
            self.catalog.add(name.clone(), build, Some(Built { source, image, defaults, start: None }))?;
        Ok(SnapshotInfo::new(&id, name.as_deref(), &tag))
    }

    /// Newest first. The caller does the paging.
    pub fn list_snapshots(&self, sandbox_id: Option<&str>, name: Option<&str>) -> Vec<SnapshotInfo> {
        let ((name, wanted_tag), mut found) = (name.map(names::split).unzip(), Vec::new());
        for record in self
            .catalog
            .list()
            .iter()
            .filter(|it| it.is_snapshot && name.is_none_or(|name| it.is_called(name)))
        {
            for build in record
                .builds
                .iter()
                .filter(|it| sandbox_id.is_none() || it.sandbox_id.as_deref() == sandbox_id)
            {
                let tags = record.tags_of(&build.id).into_iter();
                let tags =
                    tags.filter(|tag| wanted_tag.flatten().is_none_or(|it| it.eq_ignore_ascii_case(tag)));
                let info = |tag: &String| SnapshotInfo::new(&record.id, record.name.as_deref(), tag);
                found.extend(tags.map(|tag| (build.created.clone(), info(tag))));
            }
        }
        found.sort_by(|one, other| other.0.cmp(&one.0));
        found.into_iter().map(|(_, info)| info).collect()
    }
}
