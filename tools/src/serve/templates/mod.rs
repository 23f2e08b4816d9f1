//! What sandboxes start from: images, built templates and snapshots. docs/use/templates.md describes them.
//!
//! The modules are declared lowest first.

mod names;
mod source;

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

pub use routes::{public_routes, routes};
pub use snapshots::{NewSnapshot, SnapshotInfo};
pub use source::{Source, commit};

use super::{Defaults, Result, Settings};
use catalog::Catalog;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use std::collections::HashMap;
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
    running_builds: Semaphore,
    accepted_builds: Arc<Semaphore>,
}

impl Templates {
    pub fn open(settings: Arc<Settings>) -> anyhow::Result<Self> {
        Ok(Self {
            catalog: Catalog::open(settings.directory.join("templates"))?,
            settings,
            uploads: Uploads::default(),
            jobs: Mutex::default(),
            has_user: Mutex::default(),
            imported: OnceLock::new(),
            running_builds: Semaphore::new(builds::MAX_RUNNING),
            accepted_builds: Semaphore::new(builds::MAX_ACCEPTED).into(),
        })
    }
}
