//! What sandboxes start from: images, built templates and snapshots. docs/use/templates.md describes them.
//!
//! The modules are declared lowest first.

mod names;
mod source;

mod pins;
mod record;

mod sharing;

mod build_log;
mod catalog;
mod pull;
mod uploads;

mod accounts;
mod recipe;
mod start;

mod builder;
mod defaults;

/// Finds what a name stands for.
mod resolve;

/// Starts builds, and records how they end.
mod builds;

mod snapshots;

mod routes;

pub use names::id_for;
pub use routes::{public_routes, routes};
pub use snapshots::{NewSnapshot, SnapshotInfo};
pub use source::{SNAPSHOT_PREFIX, Source, commit, keep};

use super::registry::Kind;
use super::{Defaults, Result, Settings, blocking};
use catalog::Catalog;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use tokio::sync::Semaphore;
use uploads::Uploads;

#[derive(Clone)]
pub struct Template {
    pub id: String,
    pub alias: Option<String>,
    pub source: Source,
    /// The id of the image that `source` is, or that it has below it.
    pub image: String,
    pub defaults: Defaults,
    /// What a sandbox has unless its request says, within the ceiling.
    pub cpu_count: Option<u32>,
    pub memory_mb: Option<u64>,
    /// Until it is dropped, a new build of the template does not remove `source`.
    pub pin: Option<Arc<pins::Pin>>,
}

pub struct Templates {
    settings: Arc<Settings>,
    catalog: Catalog,
    uploads: Uploads,
    /// The pulls and default templates that are under way, by name.
    jobs: Mutex<HashMap<String, Shared<BoxFuture<'static, Result<()>>>>>,
    /// For each image's id, whether it has the account `user`.
    has_user: Mutex<HashMap<String, bool>>,
    /// The id of the operator's `--template`, if that is a file.
    imported: OnceLock<String>,
    /// The ids of each build that this server has taken on, and of its template.
    building: Mutex<Vec<[String; 2]>>,
    running_builds: Semaphore,
    accepted_builds: Arc<Semaphore>,
}

impl Templates {
    pub fn open(settings: Arc<Settings>) -> anyhow::Result<Self> {
        // The registry would disown the templates of a server that was alone.
        let directory = if settings.registry.is_some() { "shared-templates" } else { "templates" };
        Ok(Self {
            catalog: Catalog::open(settings.directory.join(directory), settings.registry.clone())?,
            building: Mutex::default(),
            settings,
            uploads: Uploads::default(),
            jobs: Mutex::default(),
            has_user: Mutex::default(),
            imported: OnceLock::new(),
            running_builds: Semaphore::new(builds::MAX_RUNNING),
            accepted_builds: Semaphore::new(builds::MAX_ACCEPTED).into(),
        })
    }

    /// Whether this server has taken on the build with this id, or one of the template with it.
    pub fn is_building(&self, id: &str) -> bool {
        self.building.lock().iter().flatten().any(|it| it == id)
    }

    pub fn expects_upload(&self, token: &str) -> bool {
        self.uploads.has_offered(token)
    }

    /// A record as the registry has it, if this is a replica.
    async fn current(self: &Arc<Self>, name: &str) -> Result<record::Record> {
        let (this, name) = (self.clone(), names::split(name).0.to_owned());
        blocking(move || this.catalog.refresh(&name).and_then(|()| this.catalog.get(&name))).await
    }

    /// Brings all of a replica's records up to date.
    pub async fn refresh_all(self: &Arc<Self>) -> Result<()> {
        let (this, Some(registry)) = (self.clone(), self.settings.registry.clone()) else { return Ok(()) };
        blocking(move || {
            let tags = registry.tags()?;
            this.forget_deleted(&tags);
            Kind::Template.ids(&tags).into_iter().try_for_each(|id| this.catalog.refresh(id))
        })
        .await
    }

    /// Removes a replica's copies of the templates that these tags of the registry lack. It blocks.
    pub fn forget_deleted(&self, tags: &BTreeSet<String>) {
        let ids = Kind::Template.ids(tags);
        // What fails is tried again by the next sweep.
        self.catalog
            .list()
            .iter()
            .filter(|it| !ids.contains(&*it.id))
            .for_each(|it| _ = self.catalog.refresh(&it.id));
    }
}
