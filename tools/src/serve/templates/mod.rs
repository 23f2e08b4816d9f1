//! What sandboxes start from: images, built templates and snapshots.

use super::{Defaults, Error, Result, Server, Settings};
use crate::policy::values::Name;
use axum::Router;
use std::sync::Arc;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub enum Source {
    /// The name or id of an image that is in the store.
    Image(String),
    /// A snapshot of the store.
    Snapshot(#[serde(with = "crate::policy::serialize")] Name),
}

impl Source {
    pub fn remove(&self) {
        if let Self::Snapshot(name) = self {
            let _ = crate::snapshot::Store::open().and_then(|store| store.remove(name));
        }
    }
}

pub fn commit(_client: &client::Client, _image: &str) -> anyhow::Result<(Source, String)> {
    Err(Error::not_implemented("images of sandboxes").into())
}

#[derive(Clone)]
pub struct Template {
    pub id: String,
    pub alias: Option<String>,
    pub image: String,
    pub source: Source,
    pub defaults: Defaults,
    /// What a sandbox has unless its request says, within the ceiling.
    pub cpu_count: Option<u32>,
    pub memory_mb: Option<u64>,
}

/// A snapshot that a client has asked for.
pub struct NewSnapshot {
    /// It has been saved, or made into an image. The templates own it from now on, even if adding it fails.
    pub source: Source,
    /// The client's name for it, not yet checked.
    pub name: Option<String>,
    pub sandbox_id: String,
    pub image: String,
    pub defaults: Defaults,
    pub cpu_count: Option<u32>,
    pub memory_mb: Option<u64>,
}

pub struct SnapshotInfo {
    /// It serves as a `templateID`.
    pub id: String,
    pub names: Vec<String>,
}

pub struct Templates {
    settings: Arc<Settings>,
}

impl Templates {
    pub fn open(settings: Arc<Settings>) -> anyhow::Result<Self> {
        Ok(Self { settings })
    }

    /// Finds what a `templateID` names, and pulls or makes it if need be.
    pub async fn resolve(self: &Arc<Self>, name: &str) -> Result<Template> {
        let image = match self.settings.default_template.as_deref().filter(|_| name == "base") {
            Some(image) => image,
            None => self.settings.ceiling.check_image(name).map(|()| name)?,
        };
        let (source, defaults) = (Source::Image(image.into()), Defaults::default());
        Ok(Template {
            id: name.into(),
            alias: None,
            image: image.into(),
            source,
            defaults,
            cpu_count: None,
            memory_mb: None,
        })
    }

    pub async fn add_snapshot(self: &Arc<Self>, _snapshot: NewSnapshot) -> Result<SnapshotInfo> {
        Err(Error::not_implemented("snapshots"))
    }

    /// Newest first. The caller does the paging.
    pub fn list_snapshots(&self, _sandbox_id: Option<&str>, _name: Option<&str>) -> Vec<SnapshotInfo> {
        Vec::new()
    }
}

/// The routes that need the key, which the router has checked. `DELETE /templates/ID` is among them.
pub fn routes() -> Router<Arc<Server>> {
    Router::new()
}

/// The routes that get no key, since the URL is the secret. They limit their own bodies.
pub fn public_routes() -> Router<Arc<Server>> {
    Router::new()
}
