//! What a sandbox starts from, in the stores of images and snapshots. Every call here blocks.

use crate::failure::Failure;
use crate::image::{Digest, Image, Pull, Store};
use crate::policy::values::Name;
use crate::serve::tokens;
use crate::{build, snapshot};
use anyhow::Result;
use client::Client;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The server's own images have names, so that `cloison image prune` leaves them.
const REPOSITORY: &str = "localhost/cloison-serve:";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The name or id of an image that is in the store.
    Image(String),
    /// A snapshot of the store.
    Snapshot(#[serde(with = "crate::policy::serialize")] Name),
}

pub fn image_name(tag: &str) -> String {
    format!("{REPOSITORY}{tag}")
}

pub fn snapshot_name(build: &str) -> Name {
    Name(format!("template-{build}"))
}

impl Source {
    /// Removes a snapshot, or an image that the server has made. Sandboxes that use it run on.
    pub fn remove(&self) {
        self.try_remove().unwrap_or_else(|error| log::warn!("{}", Failure::from(error)));
    }

    fn try_remove(&self) -> Result<()> {
        match self {
            Self::Snapshot(name) => snapshot::Store::open()?.remove(name),
            Self::Image(name) if name.starts_with(REPOSITORY) => Store::open()?.remove(name, true).map(drop),
            Self::Image(_) => Ok(()),
        }
    }
}

/// Removes the snapshot and the image of a build, which need not have made either.
pub fn remove_build(build: &str) {
    let _ = Source::Snapshot(snapshot_name(build)).try_remove();
    let _ = Source::Image(image_name(build)).try_remove();
}

/// The `config` of an image's configuration.
pub fn config_of(image: &Image) -> Result<Value> {
    Ok(serde_json::to_value(image.config().config())?)
}

pub fn add_image(store: &Store, layers: &[Digest], config: Value) -> Result<Image> {
    let mut whole = build::configuration(Some(&crate::text::now()), layers);
    whole["config"] = config;
    store.add_image(whole.to_string().as_bytes())
}

/// An image of the files of a sandbox that runs in `below`, with the same `config`.
pub fn image_of(store: &Store, sandbox: &Client, below: &Image) -> Result<Image> {
    sandbox.freeze()?;
    let changes = sandbox.files_as(0, 0).privileged().changes("/");
    let layers =
        changes.map_err(Into::into).and_then(|tar| build::add_layer(store, below.layers(), tar, None));
    sandbox.thaw()?;
    add_image(store, &layers?, config_of(below)?)
}

/// Stores the files of a sandbox that runs in the image with the id `below`. It also returns the new image's id.
pub fn commit(sandbox: &Client, below: &str) -> Result<(Source, String)> {
    let (store, name) = (Store::open()?, image_name(&tokens::new_id()));
    let image = image_of(&store, sandbox, &store.get(below, Pull::Never)?)?;
    store.tag(&name, &image)?;
    Ok((Source::Image(name), image.id.to_string()))
}
