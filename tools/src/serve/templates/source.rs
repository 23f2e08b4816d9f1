//! What a sandbox starts from, in the stores of images and snapshots. Every call here blocks.

use crate::failure::Failure;
use crate::image::{Digest, Image, Pull, Reference, Store};
use crate::policy::values::Name;
use crate::serve::tokens;
use crate::{build, snapshot};
use anyhow::Result;
use client::Client;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The server's own images have names, so that `cloison image prune` leaves them.
const REPOSITORY: &str = "localhost/cloison-serve:";
const TEMPLATE_PREFIX: &str = "template-";
/// Of the snapshots that clients ask for.
pub const SNAPSHOT_PREFIX: &str = "serve-snapshot-";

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
    Name(format!("{TEMPLATE_PREFIX}{build}"))
}

impl Source {
    pub fn snapshot(&self) -> Option<&Name> {
        if let Self::Snapshot(name) = self { Some(name) } else { None }
    }

    /// Whether it has a name that a server gives to the result of a build, or to a client's snapshot.
    pub fn is_of_a_build(&self) -> bool {
        match self {
            Self::Snapshot(Name(name)) => {
                [TEMPLATE_PREFIX, SNAPSHOT_PREFIX].iter().any(|it| name.starts_with(it))
            }
            Self::Image(name) => name.starts_with(REPOSITORY) || Digest::try_from(name.clone()).is_ok(),
        }
    }

    /// Removes a snapshot, or an image that the server has made. Sandboxes that use it run on.
    pub fn remove(&self) {
        self.try_remove().unwrap_or_else(|error| log::warn!("{}", Failure::from(error)));
    }

    fn try_remove(&self) -> Result<()> {
        let (snapshots, images) = (snapshot::Store::open()?, Store::open()?);
        match self {
            Self::Snapshot(name) if snapshots.has(name) => snapshots.remove(name),
            Self::Image(name)
                if name.starts_with(REPOSITORY) && images.named(&Reference::parse(name)?)?.is_some() =>
            {
                images.remove(name, true).map(drop)
            }
            // A replica may never have fetched it.
            _ => Ok(()),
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
    let store = Store::open()?;
    let image = image_of(&store, sandbox, &store.get(below, Pull::Never)?)?;
    Ok((keep(&image)?, image.id.to_string()))
}

/// Gives an image a name of the server's, so that it stays until the result is removed.
pub fn keep(image: &Image) -> Result<Source> {
    let name = image_name(&tokens::new_id());
    Store::open()?.tag(&name, image).map(|()| Source::Image(name))
}
